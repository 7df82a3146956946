// The supervisor, while the disk of the state and the logs does not answer.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, Daemon, defer, needs, sh, until } from "./support/index.ts";

const TIMEOUT_MS = 1000;

/** Returns what thaws it. That also happens if this process dies. */
async function freeze(t, path) {
  const source = 'fsfreeze -f "$0" && echo frozen && read -r _; fsfreeze -u "$0"';
  const child = spawn("sh", ["-c", source, path], { detached: true, stdio: ["pipe", "pipe", "inherit"] });
  const exited = once(child, "exit");
  const thaw = () => child.stdin.end() && exited;
  defer(t, thaw);
  await once(child.stdout, "data");
  return thaw;
}

const LOOP_DISK = needs("root", "fsfreeze", "mkfs.ext4");

test("a start that waits for the disk goes on, and a stopped worker is replaced meanwhile", LOOP_DISK, async (t) => {
  const daemon = new Daemon(t, { env: { HEARTBEAT_TIMEOUT_MS: String(TIMEOUT_MS) } });
  await sh("truncate -s 64M disk; mkfs.ext4 -q disk; mkdir state; mount -o loop disk state", { cwd: daemon.dir });
  const log = `${daemon.stateDir}/all.log`;
  await daemon.start({ LOG_FILE: log });
  const { mountd, rpcd } = (await daemon.info()).workers;

  const thaw = await freeze(t, daemon.stateDir);
  process.kill(mountd.pid, "SIGKILL");
  process.kill(rpcd.pid, "SIGSTOP");
  await daemon.waitForLog(/rpcd is ready again/);
  // A start may take six timeouts.
  await sleep(8 * TIMEOUT_MS);
  assert.doesNotMatch(daemon.log, /mountd is ready again/, "the start did wait");
  await thaw();

  await daemon.waitForLog(/mountd is ready again/);
  assert.doesNotMatch(daemon.log, /took too long/);
  assert.match(daemon.log, /mountd is waiting for the disk/);
  assert.equal((await (await connect(t, daemon)).exec("echo ok > f; cat f")).stdout, "ok\n");
  await until("the log to catch up", () => readFileSync(log, "utf8").includes("rpcd is ready again"));
});
