// Stopping, restarting, and what is left after a crash.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { existsSync, readFileSync, renameSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { procFile } from "./support/cleanup.ts";
import { freePort, likeDocker, mountsOf, WORKERS } from "./support/confinement.ts";
import {
  connect,
  Daemon,
  family,
  isRunning,
  killAtEnd,
  needs,
  outputOf,
  procStat,
  sh,
  startDaemon,
  until,
  within,
} from "./support/index.ts";

const FUSE = needs("root", "fuse");

/** Starts a command that keeps using the workspace, and waits until it does. */
async function keepBusy(t, daemon) {
  const client = await connect(t, daemon);
  await client.shell.exec({ source: "trap '' TERM; echo kept > file; while :; do echo x >> log; cat log; done >&-" });
  await until("the command to work", async () => (await daemon.trySh("test -s log")).code === 0);
}

/** A process in the workspace that is none of the daemon's. */
async function outsider(t, daemon) {
  const [program, ...args] = await daemon.shellCommand("echo in; read -r _; exec ls -l not-cached");
  const child = spawn(program, args, { stdio: ["pipe", "pipe", "ignore"] });
  killAtEnd(t, child.pid);
  await once(child.stdout, "data");
  return child;
}

test("/health waits for a mountd that is slow to start", needs("root", "fuse", "strace"), async (t) => {
  // Only mountd calls unshare.
  const wrapper = ["strace", "-Df", "-o/dev/null", "-etrace=unshare", "-einject=unshare:delay_exit=1s"];
  const daemon = new Daemon(t, { backend: "fuse", wrapper });
  daemon.port = await freePort();
  daemon.spawn({ PORT: String(daemon.port) });
  await until("/health", async () => (await daemon.fetch("/health")).ok);
  assert.deepEqual(Object.keys((await daemon.info()).workers).sort(), WORKERS.toSorted());
});

test("the mount covers what was there, and workers go by their names", FUSE, async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse", seed: "echo before > file" });
  const [mount] = mountsOf(daemon);
  assert.match(mount, /fuse\.computerd rw,nosuid,nodev,noatime,.*default_permissions,allow_other/);
  assert.equal(await daemon.sh("cat file"), "before\n");
  for (const name of WORKERS) {
    assert.equal(readFileSync(`/proc/${await daemon.workerPid(name)}/cmdline`, "utf8"), `computerd: ${name}\0`);
  }
});

for (const [signal, code] of [
  ["SIGTERM", 143],
  ["SIGINT", 130],
]) {
  test(`${signal} stops a busy daemon with ${code} and leaves nothing behind`, FUSE, async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    await keepBusy(t, daemon);
    const processes = daemon.processes();
    assert.equal((await daemon.stop(signal)).code, code);
    await until("every process to end", () => !processes.some(isRunning));
    assert.deepEqual(mountsOf(daemon), []);
    assert.equal(readFileSync(daemon.path("file"), "utf8"), "kept\n");
  });
}

test("a stop is not held up by a stranger in the mount, nor by hung workers", FUSE, async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const stranger = await outsider(t, daemon);
  const { workers } = await daemon.info();
  for (const name of WORKERS) process.kill(workers[name].pid, "SIGSTOP");
  stranger.stdin.end("\n");
  const ended = once(stranger, "exit");
  assert.equal((await daemon.stop()).code, 143);
  assert.deepEqual(mountsOf(daemon), []);
  assert.notEqual((await within("the stranger to get an error", ended))[0], 0);
});

test("a stop ends processes that lost their keeper, and spares an entry script's own", async (t) => {
  const daemon = await startDaemon(t, { wrapper: ["sh", "-c", 'sleep 601 >&- 2>&- & exec "$@"', "sh"] });
  const client = await connect(t, daemon);
  await client.shell.exec({ source: `echo $PPID > "$TMPDIR/keeper"; sh -c 'sleep 602; :'; :` });
  const sleeper = (seconds) => daemon.processes().find(({ pid }) => procFile(pid, "cmdline") === `sleep\0${seconds}\0`);
  const [sidecar, stray] = [
    await until("the script's", () => sleeper(601)),
    await until("the job's", () => sleeper(602)),
  ];
  process.kill(Number(readFileSync(`${daemon.tmp}/keeper`, "utf8")), "SIGKILL");
  await daemon.stop();
  await until("the job's process to end", () => !isRunning(stray));
  assert.ok(isRunning(sidecar));
});

test("a stop does not sit out its grace for processes that lost their keeper", async (t) => {
  const daemon = await startDaemon(t, { env: { STOP_GRACE_MS: "1h" } });
  const source = "echo $PPID > keeper; sleep 603 & wait";
  await (await connect(t, daemon)).shell.exec({ source });
  await until("the job", () => daemon.processes().some(({ pid }) => procFile(pid, "cmdline") === "sleep\x00603\0"));
  const processes = daemon.processes();
  // Stopped, execd cannot step in for the keeper.
  const execd = await daemon.workerPid("execd");
  process.kill(execd, "SIGSTOP");
  process.kill(Number(readFileSync(daemon.path("keeper"), "utf8")), "SIGKILL");
  process.kill(execd, "SIGKILL");
  assert.equal((await daemon.stop()).code, 143);
  await until("every process to end", () => !processes.some(isRunning));
});

test("workers and commands die with the supervisor, and the next start clears the mount", FUSE, async (t) => {
  const daemon = new Daemon(t, { backend: "fuse" });
  daemon.mount = `${daemon.dir}/my workspace`;
  await daemon.start();
  await keepBusy(t, daemon);
  const processes = daemon.processes();
  await daemon.stop("SIGKILL");
  await until("every process to end", () => !processes.some(isRunning));
  assert.equal(mountsOf(daemon).length, 1);

  await daemon.start();
  assert.match(daemon.stdout, /removed a stale mount/);
  assert.equal(mountsOf(daemon).length, 1);
  assert.equal(await daemon.sh("cat file"), "kept\n");
});

test("without root, fusermount3 mounts, unmounts and clears a stale mount", FUSE, async (t) => {
  const twice = `"$@" > "$HOME/first" & until grep -q listening "$HOME/first"; do sleep .05; done
    echo kept > "$MOUNT_POINT/file"; kill -KILL $!; wait; "$@" & echo $! > "$HOME/pid"; wait; cat /proc/self/mounts`;
  const daemon = await startDaemon(t, { backend: "fuse", unprivileged: true, wrapper: ["sh", "-c", twice, "sh"] });
  assert.match(daemon.stdout, /removed a stale mount/);
  assert.partialDeepStrictEqual(await daemon.info(), { fuseActive: true, privsep: false });
  assert.equal((await (await connect(t, daemon)).exec("cat file")).stdout, "kept\n");
  process.kill(Number(readFileSync(`${daemon.dir}/pid`, "utf8")), "SIGTERM");
  await within("the daemon to exit", daemon.exited);
  assert.match(daemon.stdout, /^proc /m);
  assert.ok(!daemon.stdout.includes(`computerd ${daemon.mount} fuse`));
});

test("auto falls back to the shim and says why, where fuse refuses", FUSE, async (t) => {
  const inner = (daemon) => {
    daemon.makeTree();
    return sh(`mkdir ${daemon.path("inner")}; mount -t tmpfs none ${daemon.path("inner")}`);
  };
  for (const [options, reason] of [
    [{ wrapper: likeDocker() }, /CAP_SYS_ADMIN/],
    [{ prepare: inner }, /would hide the mount at .*inner/],
  ]) {
    const daemon = await startDaemon(t, { backend: "auto", ...options });
    const info = await daemon.info();
    assert.partialDeepStrictEqual(info, { backend: { kind: "shim" }, fuseActive: false, privsep: true });
    assert.match(info.backend.reason, reason);
    await assert.rejects(daemon.restart({ FUSE_MOUNT: "fuse" }), reason);
  }
});

for (const name of WORKERS) {
  test(`a killed ${name} is replaced at once, however often`, FUSE, async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    for (let round = 0; round < 12; round++) await daemon.killWorker(name);
    assert.equal((await daemon.info()).workers[name].restarts, 12);
    await daemon.waitForLog(new RegExp(`\\[error\\] supervisor: ${name} .*; restart 12 in 0 ms`));
    assert.match(daemon.stderr, new RegExp(`${name} \\(pid \\d+\\) was killed by SIGKILL`));
    assert.equal((await (await connect(t, daemon)).exec("echo ok > f; cat f")).stdout, "ok\n");
  });

  test(`a hung ${name} is found by heartbeat and replaced`, FUSE, async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse", env: { HEARTBEAT_TIMEOUT_MS: "2000" } });
    const pid = await daemon.workerPid(name);
    process.kill(pid, "SIGSTOP");
    const result = await within("a command", (await connect(t, daemon)).exec("echo ok > f; cat f"));
    assert.equal(result.stdout, "ok\n");
    await daemon.waitForLog(new RegExp(`${name} \\(pid ${pid}\\) stopped answering heartbeats`));
    await until("its successor", async () => (await daemon.workerPid(name)) !== pid);
  });
}

test("a paused sandbox is not taken for a hang", async (t) => {
  const daemon = await startDaemon(t, { env: { HEARTBEAT_TIMEOUT_MS: "2000" } });
  const processes = daemon.processes();
  for (const { pid } of processes) process.kill(pid, "SIGSTOP");
  await sh("sleep 3");
  for (const { pid } of processes) process.kill(pid, "SIGCONT");
  await (await connect(t, daemon)).exec("sleep 1");
  assert.doesNotMatch(daemon.log, /heartbeats/);
});

test("a crash loop backs off, then frees the mount's users, unmounts and exits 1", FUSE, async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const stranger = await outsider(t, daemon);
  const ended = once(stranger, "exit");
  // execd cannot start without its directory.
  const jobs = (await sh(`ls -d ${daemon.stateDir}/*/jobs`)).trim();
  renameSync(jobs, `${dirname(jobs)}/gone`);
  process.kill(await daemon.workerPid("execd"), "SIGKILL");

  assert.equal((await within("the daemon to give up", daemon.exited)).code, 1);
  const delays = Array.from(daemon.stderr.matchAll(/restart \d+ in (\d+) ms/g), (match) => Number(match[1]));
  assert.deepEqual(delays, [0, 50, 100, 200, 400, 800, 1600]);
  assert.match(daemon.stderr, /\[error\] execd: cannot enter .*\n.*execd .* exited with status 1: giving up/);
  assert.deepEqual(mountsOf(daemon), []);
  stranger.stdin.end("\n");
  assert.notEqual((await within("the stranger to get an error", ended))[0], 0);
});

test("as PID 1 it reaps orphans, steals no status, and stops on SIGTERM", FUSE, async (t) => {
  const wrapper = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"];
  const daemon = await startDaemon(t, { backend: "fuse", wrapper });
  const init = family(daemon.pid)[1].pid;
  try {
    const client = await connect(t, daemon);
    assert.match((await client.exec("cat /proc/1/cmdline")).stdout, /computerd\0$/);
    const orphans = client.exec("for i in $(seq 200); do (sleep .05 &); done");
    const codes = Array.from({ length: 20 }, (_, code) => code);
    const results = await Promise.all(codes.map((code) => client.exec(`(sleep .1 &); sleep .05; exit ${code}`)));
    assert.deepEqual(
      results.map((result) => result.code),
      codes,
    );
    assert.equal((await orphans).code, 0);
    // What a container engine's `exec` leaves behind goes straight to PID 1.
    await sh(`nsenter -p -t ${init} sh -c 'for i in $(seq 50); do (sleep .05 &); done'`);
    const leftover = ({ pid }) => procStat(pid)?.[0] === "Z" || procFile(pid, "comm") === "sleep\n";
    await until("every orphan to be reaped", () => !family(init).some(leftover));
  } finally {
    process.kill(init, "SIGTERM");
  }
  assert.equal((await within("the daemon to exit", daemon.exited)).code, 143);
});

test("a signal that the daemon's parent ignored is not ignored in commands", async (t) => {
  const daemon = await startDaemon(t, { wrapper: ["sh", "-c", `trap '' HUP INT QUIT; exec "$@"`, "sh"] });
  const { events } = await (await connect(t, daemon)).shell.exec({ source: "exec grep ^Sig[BI] /proc/self/status" });
  assert.match((await outputOf(events)).stdout, /^SigBlk:\t0+\nSigIgn:\t0+\n$/);
  assert.equal((await daemon.stop("SIGINT")).code, 130);
  assert.ok(!existsSync(`/proc/${daemon.pid}`));
});
