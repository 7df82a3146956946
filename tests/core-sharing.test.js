// During a burst of requests, mountd's serving thread joins the command on its core.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { describe, test } from "node:test";
import { likeDocker, parseStatus, processStatus } from "./support/confinement.ts";
import { connect, needs, procFile, procStat, sh, startDaemon, until } from "./support/index.ts";

const [ORDINARY, IDLE] = ["0", "5"];
const ALL_CORES = processStatus("self").Cpus_allowed_list;
const CORES = [ALL_CORES.match(/^\d+/)[0], ALL_CORES.match(/\d+$/)[0]];

function threads(pid) {
  return readdirSync(`/proc/${pid}/task`).flatMap((id) => {
    const [status, stat] = [procFile(id, "status"), procStat(id)];
    if (!status || !stat) return [];
    const { Name: name, Cpus_allowed_list: cores } = parseStatus(status);
    return [{ id, name, cores, policy: stat[38] }];
  });
}

const isOrdinary = ({ policy, cores }) => policy === ORDINARY && cores === ALL_CORES;
const guestOn = (pid, core) => threads(pid).find(({ policy, cores }) => policy === IDLE && cores === core);

/** Writes byte after byte until the returned function is called. */
async function startBurst(t, daemon, core) {
  const { shell } = await connect(t, daemon);
  const { id, events } = await shell.exec({ source: `exec taskset -c ${core} dd if=/dev/zero of=burst bs=1` });
  return async () => {
    await shell.killExec({ id });
    await Array.fromAsync(events);
  };
}

describe("core sharing", needs("root", "fuse", "sys_nice", "taskset", "ionice"), () => {
  test("mountd follows a busy command from core to core, and is put back afterwards", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const mountd = await daemon.workerPid("mountd");
    for (const core of CORES) {
      const stop = await startBurst(t, daemon, core);
      const guest = await until(`mountd on core ${core}`, () => guestOn(mountd, core));
      assert.equal(await sh(`ionice -p ${guest.id}`), "best-effort: prio 4\n");
      await stop();
      await until("mountd to be put back", () => threads(mountd).every(isOrdinary));
    }
  });

  test("a thread that makes no progress is put back", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const mountd = await daemon.workerPid("mountd");
    await startBurst(t, daemon, CORES[0]);
    await until("a guest", () => guestOn(mountd, CORES[0]));
    process.kill(mountd, "SIGSTOP");
    await until("mountd to be put back", () => threads(mountd).every(isOrdinary));
    process.kill(mountd, "SIGCONT");
    await until("a guest again", () => guestOn(mountd, CORES[0]));
  });

  test("mountd stays on the cores that the operator gave it", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const mountd = await daemon.workerPid("mountd");
    await sh(`taskset --all-tasks --pid --cpu-list ${CORES[1]} ${mountd}`);
    for (const core of CORES) await daemon.sh(`taskset -c ${core} dd if=/dev/zero of=f bs=1 count=9000 status=none`);
    await until("mountd to be put back", () => threads(mountd).every(({ policy }) => policy === ORDINARY));
    assert.deepEqual([...new Set(threads(mountd).map(({ cores }) => cores))], [CORES[1]]);
  });

  test("the threads that wait for the disk do not inherit a burst's policy", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const mountd = await daemon.workerPid("mountd");
    await daemon.sh("for i in $(seq 20); do dd if=/dev/zero of=f$i bs=1 count=3000 conv=fsync status=none; done");
    assert.ok(threads(mountd).filter(({ name }) => name === "disk").length > 1);
    await until("every thread to be ordinary", () => threads(mountd).every(isOrdinary));
  });

  test("mountd's successors share too, and the supervisor keeps one thread for it", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    await startBurst(t, daemon, CORES[1]);
    for (let round = 0; round < 4; round++) {
      const mountd = await daemon.workerPid("mountd");
      await until("a guest", () => guestOn(mountd, CORES[1]));
      await daemon.killWorker("mountd");
    }
    await until("one thread", () => threads(daemon.pid).filter(({ name }) => name === "core-sharing").length === 1);
  });

  for (const [what, options, reason] of [
    ["without CAP_SYS_NICE", { wrapper: likeDocker("sys_admin") }, /it needs CAP_SYS_NICE/],
    ["without root", { unprivileged: true }, /it needs CAP_SYS_NICE/],
    ["under a policy of the operator's", { wrapper: ["chrt", "--batch", "0"] }, /a scheduling policy of its own/],
  ]) {
    test(`${what}, mountd's scheduling is left alone`, async (t) => {
      const daemon = await startDaemon(t, { backend: "fuse", env: { LOG_LEVEL: "debug" }, ...options });
      await daemon.waitForLog(reason);
      const mountd = await daemon.workerPid("mountd");
      const stop = await startBurst(t, daemon, CORES[0]);
      const { policy } = threads(daemon.pid)[0];
      await until("a long burst", async () => {
        for (const thread of threads(mountd)) assert.partialDeepStrictEqual(thread, { policy, cores: ALL_CORES });
        return (await daemon.stats()).fuse_requests_total > 20_000;
      });
      await stop();
    });
  }
});
