// `computerd status`, `health` and `check`.

import assert from "node:assert/strict";
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { likeDocker } from "./support/confinement.ts";
import { Host } from "./support/host.ts";
import { BINARY, connect, Daemon, needs, run, sh, startDaemon, until } from "./support/index.ts";

const SECRET = "a-secret-for-status";

test("status shows backend, workers, restarts, protections, jobs and unsynced changes", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET });
  const env = { PORT: String(daemon.port), RPC_CLIENT_SECRET: SECRET };
  const status = async () => JSON.parse((await run([BINARY, "status", "--json"], { env })).stdout);
  await daemon.killWorker("execd");
  const client = await connect(t, daemon);
  await client.exec("echo 1 > one; echo 2 > two");
  await client.shell.exec({ source: "sleep 600" });

  const { workers } = await daemon.info();
  await until("the changes to be counted", async () => (await status()).unsyncedChanges === 2);
  assert.partialDeepStrictEqual(await status(), { backend: { kind: "shim" }, workers, jobs: { running: 1 } });
  const table = (await run([BINARY, "status"], { env })).stdout;
  const { pid, uid, protections } = workers.execd;
  assert.match(table, new RegExp(`^execd +${pid} +${uid} +1 +${protections.join(",")}$`, "m"));
  assert.match(table, /^backend +shim\n(.*\n)*jobs +1 running.*\nunsynced +2\n/m);

  await new Host(t, daemon).pull();
  await until("nothing to be left", async () => (await status()).unsyncedChanges === 0);
});

test("status finds the daemon by COMPUTERD_URL and the secret in a file, and names what is wrong", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET });
  const file = `${daemon.dir}/secret`;
  writeFileSync(file, `${SECRET}\n`);
  const status = (env) => run([BINARY, "status"], { env: { COMPUTERD_URL: daemon.url, ...env } });
  assert.equal((await status({ RPC_CLIENT_SECRET_FILE: file })).code, 0);
  const refused = await status({ RPC_CLIENT_SECRET: "wrong" });
  assert.notEqual(refused.code, 0);
  assert.match(refused.stderr, /RPC_CLIENT_SECRET/);
});

test("health exits 0 while the daemon answers, and 1 when it hangs or is gone", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET, env: { HEARTBEAT_TIMEOUT_MS: "600000" } });
  const env = { PORT: String(daemon.port), RPC_CLIENT_SECRET_FILE: "/not/readable/by/the/probe" };
  const health = () => run([BINARY, "health"], { env });
  assert.equal((await health()).code, 0);
  process.kill(await daemon.workerPid("rpcd"), "SIGSTOP");
  assert.match((await health()).stderr, /no answer/);
  await daemon.stop();
  const gone = await health();
  assert.equal(gone.code, 1);
  assert.match(gone.stderr, new RegExp(`127.0.0.1:${daemon.port}`));
});

const check = (daemon, env, wrapper = []) =>
  run([...wrapper, BINARY, "check"], { env: { ...daemon.env, MOUNT_POINT: daemon.mount, ...env } });

test("check passes on a good machine, and changes nothing", needs("root", "fuse"), async (t) => {
  const daemon = new Daemon(t, { backend: "fuse" });
  const { code, stdout } = await check(daemon);
  assert.equal(code, 0, stdout);
  assert.match(stdout, /^ok +fuse +a trial mount worked$/m);
  assert.ok(!existsSync(daemon.mount) && !existsSync(daemon.stateDir));
  assert.ok(!readFileSync("/proc/self/mounts", "utf8").includes(daemon.dir));
});

test("check reports every problem at once, each with its fix", needs("root", "fuse"), async (t) => {
  const running = await startDaemon(t);
  const daemon = new Daemon(t, { backend: "fuse" });
  await sh(`mkdir ${daemon.mount}; touch ${daemon.mount}/file ${daemon.dir}/sock; mkdir -m 700 ${daemon.stateDir}`);
  daemon.env.JOB_SOCKET = `${daemon.dir}/sock`;
  const { code, stdout } = await check(daemon, { PORT: String(running.port), EXEC_SHELL: "/no/sh" }, likeDocker());
  assert.equal(code, 1);
  assert.match(stdout, /^FAIL +port .*change PORT/m);
  assert.match(stdout, /^FAIL +state .*chmod o\+x/m);
  assert.match(stdout, /^FAIL +job socket .*not a socket/m);
  assert.match(stdout, /^warn +shell .*change EXEC_SHELL/m);
  assert.match(stdout, /^FAIL +workspace .*chown -R/m);
  assert.match(stdout, /^FAIL +fuse .*CAP_SYS_ADMIN/m);
  assert.match(stdout, /^warn +scheduling .*CAP_SYS_NICE/m);
  assert.match((await check(running)).stdout, /^FAIL +workspace +another computerd/m);
});
