// Privilege separation, checked on the live processes.

import assert from "node:assert/strict";
import { mkdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import {
  descriptors,
  likeDocker,
  parseStatus,
  processStatus,
  WORKERS,
  withCapabilities,
} from "./support/confinement.ts";
import { Host } from "./support/host.ts";
import { asUser, connect, Daemon, defer, isGvisor, needs, run, sh, startDaemon, until } from "./support/index.ts";

const SECRET = "5ec4e75ec4e75ec4e75ec4e75ec4e700";
const NONE = "0000000000000000";
const ROOT_MOUNTD_CAPABILITIES = "000000000000001b";

async function assertMainJob(t, daemon) {
  const host = new Host(t, daemon);
  await host.write("in", "quiet\n");
  await host.sh("tr a-z A-Z < in > out; touch ~/.probe; rm ~/.probe");
  assert.equal(await host.read("out"), "QUIET\n");
  assert.doesNotMatch(daemon.log, /seccomp refused/);
}

describe("with privilege separation", needs("root", "fuse"), () => {
  const start = (t, options) => startDaemon(t, { backend: "fuse", secret: SECRET, ...options });

  test("each worker has its own uid and only the privileges that it needs", async (t) => {
    const daemon = await start(t);
    await assertMainJob(t, daemon);
    const { workers, ...info } = await daemon.info();
    assert.partialDeepStrictEqual(info, { privsep: true, commandsConfined: true });
    const user = statSync(daemon.mount).uid;
    assert.equal(new Set([0, user, ...WORKERS.map((name) => workers[name].uid)]).size, 5);

    for (const name of WORKERS) {
      const { pid, uid, protections } = workers[name];
      const status = processStatus(pid);
      assert.ok(status.Uid.startsWith(`${uid} ${name === "rpcd" ? uid : user} ${uid} `), `${name}: ${status.Uid}`);
      assert.partialDeepStrictEqual(status, { NoNewPrivs: "1", CapBnd: NONE, CapInh: NONE, CapAmb: NONE });
      assert.partialDeepStrictEqual(status, { CapPrm: NONE, CapEff: NONE });
      assert.equal(status.Groups.split(" ").filter(Boolean).length, name === "mountd" ? 1 : 0);
      assert.equal(statSync(`/proc/${pid}/environ`).uid, 0, `${name} is not dumpable`);
      assert.ok(!readFileSync(`/proc/${pid}/environ`, "utf8").includes(SECRET));
      const filters = Number(status.Seccomp_filters) - Number(processStatus("self").Seccomp_filters);
      assert.equal(filters > 0, name !== "execd");
      assert.equal(protections.includes("seccomp"), name !== "execd");
      if (name !== "execd") assert.match(readFileSync(`/proc/${pid}/limits`, "utf8"), /core file size +0 +0 /);
      assert.match(daemon.stdout, new RegExp(`${name} is ready: .* protections=${protections.join(",")}\n`));
    }
  });

  test("a worker holds no descriptor of another's, nor one that the daemon inherited", async (t) => {
    const daemon = await start(t, { wrapper: ["sh", "-c", 'exec "$@" 7</etc/passwd', "sh"] });
    const { workers } = await daemon.info();
    const table = readFileSync("/proc/net/tcp", "utf8").split("\n");
    const port = daemon.port.toString(16).toUpperCase().padStart(4, "0");
    const listener = table.map((row) => row.trim().split(/ +/)).find((f) => f[1]?.endsWith(port) && f[3] === "0A")[9];
    const holders = (target) => WORKERS.filter((name) => descriptors(workers[name].pid).includes(target));
    assert.deepEqual(holders("/dev/fuse"), ["mountd"]);
    assert.deepEqual(holders(daemon.mount), ["mountd"]);
    assert.deepEqual(holders(`socket:[${listener}]`), ["rpcd"]);
    assert.deepEqual(holders("/etc/passwd"), []);
    assert.equal((await (await connect(t, daemon)).exec("ls /proc/$$/fd; :")).stdout, "0\n1\n2\n");
  });

  test("a command can neither signal the daemon, nor look into it, nor find the secret", async (t) => {
    const daemon = await start(t, { prepare: (d) => Object.assign(d.env, { LOG_DIR: `${d.dir}/logs` }) });
    const client = await connect(t, daemon);
    const pids = daemon.processes().map(({ pid }) => pid);
    // The kernel guards `mem` as it guards ptrace.
    const attempts = await client.exec(`for pid in ${pids.join(" ")} $PPID; do
      kill -0 $pid && echo signal $pid
      for entry in environ mem fd/0; do (exec < /proc/$pid/$entry) && echo $entry $pid; done
    done; echo tried`);
    assert.equal(attempts.stdout, "tried\n");
    const visible = await client.exec(`env; for pid in ${pids.join(" ")} $$; do cat /proc/$pid/cmdline; done
      find ${daemon.stateDir} ${daemon.stateDir}/*/* ${daemon.dir}/logs -type f -exec cat {} +`);
    assert.match(visible.stdout, /computerd: rpcd/);
    assert.ok(!visible.stdout.includes(SECRET));
  });

  test("commands keep what ordinary tools need", needs("strace"), async (t) => {
    const daemon = await start(t, { wrapper: ["prlimit", "--nofile=1024:4096", "--core=0:unlimited"] });
    const client = await connect(t, daemon);
    const status = parseStatus((await client.exec("cat /proc/self/status")).stdout);
    assert.equal(new Set(status.Uid.split(" ")).size, 1);
    assert.partialDeepStrictEqual(status, { CapPrm: NONE, Seccomp_filters: processStatus("self").Seccomp_filters });
    assert.equal((await client.exec("ulimit -Sn; ulimit -Hn; ulimit -Hc")).stdout, "1024\n4096\nunlimited\n");
    assert.match((await client.exec("strace -e trace=execve true")).stderr, /exited with 0/);
    const ownNamespaces = await run([...asUser(4242), "unshare", "-Urn", "true"]);
    assert.equal((await client.exec("unshare -Urn true")).code, ownNamespaces.code);
    const server = (await client.exec("sleep 600 > /dev/null 2>&1 & echo $!")).stdout;
    assert.equal((await client.exec(`kill ${server}`)).code, 0);
  });

  test("other users cannot read the workspace or the state", async (t) => {
    const daemon = await start(t);
    await assertMainJob(t, daemon);
    const read = () => run([...asUser(4242), "sh", "-c", `cat ${daemon.path("out")} ${daemon.stateDir}/*/*/*`]);
    assert.equal((await read()).stdout, "");
    await daemon.stop();
    assert.partialDeepStrictEqual(await read(), { stdout: "", code: 1 });
  });

  for (const backend of ["fuse", "shim"]) {
    test(`sync gives no more than the workspace user has (${backend})`, async (t) => {
      // Before the start, since what root creates through the mount is the workspace user's.
      const prepare = (daemon) => {
        daemon.makeTree();
        return daemon.sh(
          `echo open > open; echo old > tool; chmod 755 tool; mkdir -m 700 closed; echo hidden > closed/inner
           (umask 077; echo hidden > private)`,
          { root: true },
        );
      };
      const daemon = await start(t, { backend, prepare });
      const host = new Host(t, daemon);
      await host.pull();
      assert.equal(await host.read("open"), "open\n");
      await assert.rejects(host.read("private"), /no such/i);
      await assert.rejects(host.read("closed/inner"), /no such/i);

      await host.write("tool", "new\n", 0o6755);
      await host.write("fresh", "new\n", 0o6755);
      await host.push().catch(() => {});
      await daemon.stop();
      const foreign = "find . -type f -perm /6000 \\( ! -uid $(stat -c %u .) -o ! -gid $(stat -c %g .) \\)";
      assert.equal(await daemon.sh(foreign, { root: true }), "");
    });
  }

  test("a command that passes the memory limit dies alone", async (t) => {
    const group = memoryLimitedGroup(t, 200 << 20);
    const daemon = await start(t, { wrapper: ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group] });
    const client = await connect(t, daemon);
    assert.equal((await client.exec("cat /proc/self/oom_score_adj")).stdout, "1000\n");
    assert.equal((await client.exec("exec dd if=/dev/zero of=/dev/null bs=400M count=1")).code, 137);
    await assertMainJob(t, daemon);
    assert.doesNotMatch(daemon.log, /restart/);
  });
});

/** Below the test's own cgroup where version 1 allows that. */
function memoryLimitedGroup(t, bytes) {
  const own = /^\d+:memory:(.*)$/m.exec(readFileSync("/proc/self/cgroup", "utf8"))?.[1];
  const group = `/sys/fs/cgroup${own ? `/memory${own}` : ""}/computerd-test-${process.pid}`;
  mkdirSync(group);
  defer(t, () => until("the cgroup to empty", () => sh(`find ${group} -depth -type d -delete; echo gone`)));
  const limits = own
    ? { "memory.limit_in_bytes": bytes, "memory.swappiness": 0 }
    : { "memory.max": bytes, "memory.swap.max": 0 };
  for (const [file, value] of Object.entries(limits)) writeFileSync(`${group}/${file}`, String(value));
  return group;
}

describe("the main job works", needs("root", "fuse"), () => {
  const ANY_UID = [...withCapabilities(), "--reuid=4242", "--regid=0", "--clear-groups", "--no-new-privs"];
  const giveTreeToAnyUid = (daemon) => sh(`install -d -o 4242 ${daemon.mount}`);
  // Only the workspace and TMPDIR can be written.
  const READ_ONLY = `for dir in "$MOUNT_POINT" "$TMPDIR"; do mkdir -p "$dir"; mount --bind "$dir" "$dir"; done
    mount -o remount,bind,ro /; exec "$@"`;

  for (const [how, options, kind, privsep] of [
    ["with Docker's default capabilities", { wrapper: likeDocker() }, "shim", true],
    ["with SYS_ADMIN added", { wrapper: likeDocker("sys_admin") }, "fuse", true],
    ["as root without capabilities", { wrapper: withCapabilities() }, "shim", false],
    ["as root of a user namespace with one uid", { wrapper: ["unshare", "-Ur"] }, "shim", false],
    [
      "on a read-only root filesystem",
      { wrapper: ["unshare", "-m", "sh", "-ec", READ_ONLY, "sh"], env: { STATE_DIR: undefined } },
      "fuse",
      true,
    ],
    [
      "as an arbitrary uid with no home and no capabilities",
      { wrapper: ANY_UID, prepare: giveTreeToAnyUid, env: { HOME: "/", STATE_DIR: undefined } },
      "shim",
      false,
    ],
  ]) {
    test(how, async (t) => {
      const daemon = await startDaemon(t, { backend: "auto", secret: SECRET, ...options });
      assert.partialDeepStrictEqual(await daemon.info(), { backend: { kind }, privsep });
      assert.equal(/no privilege separation, because/.test(daemon.stderr), !privsep);
      await assertMainJob(t, daemon);
    });
  }

  test("without Landlock and seccomp, which info then leaves out", needs("strace"), async (t) => {
    const missing = "seccomp,landlock_create_ruleset";
    const wrapper = ["strace", "-Df", "-o/dev/null", `-etrace=${missing}`, `-einject=${missing}:error=ENOSYS`];
    const daemon = await startDaemon(t, { backend: "fuse", wrapper });
    const { workers } = await daemon.info();
    for (const name of WORKERS) {
      assert.deepEqual(workers[name].protections, ["not-dumpable", "empty-bounding-set", "no-new-privs", "own-uid"]);
    }
    await assertMainJob(t, daemon);
  });

  test("with EXEC_USER=root, whose commands are unconfined", async (t) => {
    const daemon = new Daemon(t, { backend: "fuse", env: { EXEC_USER: "root" } });
    const info = await (await daemon.start()).info();
    assert.partialDeepStrictEqual(info, { privsep: true, commandsConfined: false, workers: { execd: { uid: 0 } } });
    assert.notEqual(info.workers.rpcd.uid, 0);
    const { pid, uid } = info.workers.mountd;
    assert.partialDeepStrictEqual(processStatus(pid), { Uid: `${uid} 0 ${uid} 0`, CapPrm: ROOT_MOUNTD_CAPABILITIES });
    const status = parseStatus((await (await connect(t, daemon)).exec("cat /proc/self/status")).stdout);
    const { CapEff, NoNewPrivs } = processStatus("self");
    assert.partialDeepStrictEqual(status, { Uid: "0 0 0 0", CapEff, NoNewPrivs });
  });
});

test("without root, a command still cannot look into the daemon", async (t) => {
  const daemon = await startDaemon(t, { unprivileged: true, secret: SECRET });
  const pids = daemon.processes().map(({ pid }) => pid);
  const source = `for pid in ${pids.join(" ")}; do cat /proc/$pid/environ && echo $pid; done; echo tried`;
  const { stdout } = await (await connect(t, daemon)).exec(source);
  // gVisor shows every environment, so there they must hold nothing secret.
  assert.ok(isGvisor ? stdout.endsWith("tried\n") && !stdout.includes(SECRET) : stdout === "tried\n", stdout);
  assert.partialDeepStrictEqual(await daemon.info(), { privsep: false, commandsConfined: false });
});
