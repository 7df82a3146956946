// A mountd that waits for the disk is not hung, and one that is stuck is replaced.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { readdirSync } from "node:fs";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { defer, procFile } from "./support/cleanup.ts";
import { needs, run, startDaemon, until } from "./support/index.ts";
import { startWithRemote } from "./support/remote.ts";
import { trace } from "./support/tracing.ts";
import { MIB } from "./support/usage.ts";
import { background, eachBackend, ownDisk } from "./support/workspaces.ts";

const HEARTBEAT_MS = 2000;
const env = { HEARTBEAT_TIMEOUT_MS: `${HEARTBEAT_MS}` };

eachBackend((backend) => {
  test("writers and a push wait for a frozen disk, then go on", needs("root", "fsfreeze", "mkfs.ext4"), async (t) => {
    let disk;
    const { daemon, remote } = await startWithRemote(t, {
      backend,
      env,
      async prepare(daemon) {
        disk = await ownDisk(daemon);
        [daemon.mount, daemon.env.STATE_DIR] = [`${disk}/workspace`, `${disk}/state`];
      },
    });
    const mountd = await daemon.workerPid("mountd");
    const writer = await background(daemon, "echo 1 > log; echo ready; read _; echo 2 >> log; mkdir d; cat log");
    await writer.waitFor("ready");
    // It thaws the disk when its input closes, so also if this process dies.
    const freezer = spawn("sh", ["-c", 'fsfreeze -f "$0" && echo frozen; read _; fsfreeze -u "$0"', disk], {
      detached: true,
    });
    defer(t, () => run(["fsfreeze", "-u", disk]));
    await new Promise((frozen) => freezer.stdout.once("data", frozen));
    writer.proceed();
    const pushed = remote.push(remote.file("pushed", "3\n"));
    await sleep(3 * HEARTBEAT_MS);
    assert.deepEqual(writer.lines, ["ready"]);
    freezer.stdin.end();
    await pushed;
    assert.deepEqual(await writer.finish(), ["ready", "1", "2"]);
    assert.equal(await daemon.sh("cat pushed"), "3\n");
    assert.equal(await daemon.workerPid("mountd"), mountd);
    assert.doesNotMatch(daemon.log, /heartbeat/);
  });
});

describe("a mountd whose serving thread is stuck is replaced", needs("root", "fuse", "strace"), () => {
  for (const [where, call] of Object.entries({ "in a request": "mkdirat", "between requests": "read" })) {
    test(where, async (t) => {
      const daemon = await startDaemon(t, { backend: "fuse", env });
      const mountd = await daemon.workerPid("mountd");
      const threads = readdirSync(`/proc/${mountd}/task`).filter((id) => /^fuser-/.test(procFile(+id, "comm")));
      const tracers = await Promise.all(threads.map((id) => trace(t, +id, `-einject=${call}:delay_enter=600s`)));
      const made = daemon.sh("mkdir a b; ls");
      await daemon.waitForLog(/mountd.* heartbeats/);
      for (const tracer of tracers) await tracer.end();
      assert.equal(await made, "a\nb\n");
      await until("a new mountd", async () => (await daemon.workerPid("mountd")) !== mountd);
    });
  }
});

test("a mountd whose mount has been taken away is not stuck", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse", env });
  assert.equal((await run(["umount", daemon.mount])).code, 0);
  await sleep(2 * HEARTBEAT_MS);
  assert.doesNotMatch(daemon.log, /heartbeat/);
});

describe("other commands go on during one slow operation", needs("root", "fuse", "strace"), () => {
  const SIZE = 20 * MIB;
  const OPERATIONS = {
    "a large truncate": { call: "ftruncate", source: ": > big", size: 0 },
    "a large fallocate": { call: "fallocate", source: `fallocate -l ${2 * SIZE} big`, size: 2 * SIZE },
    "saving offered chunks from a write": { call: "pread64", source: "echo x 1<> big", size: SIZE, isOffered: true },
  };
  for (const [name, { call, source, size, isOffered }] of Object.entries(OPERATIONS)) {
    for (const crashes of [false, true]) {
      test(crashes ? `${name}, cut short by a crash` : name, async (t) => {
        const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
        await remote.fetch();
        await daemon.sh(`head -c ${SIZE} /dev/urandom > big`);
        const offered = isOffered ? (await remote.list()).entries : [];
        const mountd = await daemon.workerPid("mountd");
        const tracer = await trace(t, mountd, "-f", `-etrace=${call}`, `-einject=${call}:delay_enter=600s`);
        const slow = await background(daemon, source);
        await until("it to begin", () => tracer.output().includes(`${call}(`));
        assert.equal(
          await daemon.sh("mkdir d; echo other > d/f; cat d/f; ls", { timeoutMs: 20_000 }),
          "other\nbig\nd\n",
        );
        assert.equal(await daemon.workerPid("mountd"), mountd);
        if (crashes) process.kill(mountd, "SIGKILL");
        await tracer.end();
        await slow.finish();
        if (!crashes) await remote.download(offered);
        assert.partialDeepStrictEqual(await remote.fetch(), [{ path: daemon.path("big"), size }]);
      });
    }
  }
});
