// The log, in each of its places.

import assert from "node:assert/strict";
import { closeSync, constants, createReadStream, existsSync, openSync, readFileSync, renameSync } from "node:fs";
import { appendFile } from "node:fs/promises";
import { test } from "node:test";
import { connect, Daemon, defer, needs, sh, startDaemon, until } from "./support/index.ts";

const LINE = /^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z \[(error|warn|info|debug)\] (supervisor|mountd|execd|rpcd): \S/;
const lines = (text) => text.trimEnd().split("\n");
const read = (path) => readFileSync(path, "utf8");

/** Writes to a worker's standard error, as its panic would. */
async function printAs(daemon, name, text) {
  await appendFile(`/proc/${await daemon.workerPid(name)}/fd/2`, text);
}

/** Makes rpcd warn of a failed dial. Its own /health passes the probe. */
async function provoke(daemon) {
  const body = JSON.stringify({ base: daemon.url, health: "/health", api: "/nowhere" });
  assert.equal((await daemon.fetch("/connect", { method: "POST", body })).status, 200);
}

test("every line has time, level and worker, on the console and in LOG_FILE and LOG_DIR", async (t) => {
  const daemon = new Daemon(t);
  const [file, dir] = [`${daemon.dir}/new/all.log`, `${daemon.dir}/logs`];
  await daemon.start({ LOG_FILE: file, LOG_DIR: dir });
  await provoke(daemon);
  await daemon.waitForLog(/rpcd: cannot dial/);
  await daemon.killWorker("execd");
  await daemon.stop();

  const all = lines(read(file));
  for (const line of all) assert.match(line, LINE);
  const withLevel = (pattern) => all.filter((line) => pattern.test(LINE.exec(line)[1]));
  assert.deepEqual(lines(daemon.stdout), withLevel(/info|debug/));
  assert.deepEqual(lines(daemon.stderr), withLevel(/error|warn/));
  for (const name of ["supervisor", "mountd", "execd", "rpcd"]) {
    const own = all.filter((line) => LINE.exec(line)[2] === name).map((line) => `${line}\n`);
    assert.equal(read(`${dir}/${name}.log`), own.join(""));
  }
});

test("LOG_FORMAT=json, with a worker's own output as an error, and the secret blanked", needs("root"), async (t) => {
  const secret = "never-in-the-log";
  const daemon = await startDaemon(t, { secret, env: { LOG_FORMAT: "json", LOG_LEVEL: "debug,mountd=error" } });
  await printAs(daemon, "rpcd", `"quoted"\r${secret}\n`);
  await daemon.waitForLog(/"level":"error","worker":"rpcd".*quoted.*\[secret\]/);
  await daemon.stop();
  assert.ok(!daemon.log.includes(secret));
  for (const { time, level, worker, message } of lines(daemon.stdout + daemon.stderr).map((l) => JSON.parse(l))) {
    assert.match(`${time} [${level}] ${worker}: ${message}`, LINE);
    assert.ok(worker !== "mountd" || level === "error");
  }
});

test("LOG_LEVEL silences one worker and not the others", async (t) => {
  const [quiet, usual] = await Promise.all(
    ["rpcd=error", "mountd=error"].map((LOG_LEVEL) => startDaemon(t, { env: { LOG_LEVEL } })),
  );
  await provoke(quiet);
  await provoke(usual);
  await usual.waitForLog(/\[warn\] rpcd: cannot dial/);
  await quiet.stop();
  assert.doesNotMatch(quiet.log, /\] rpcd:/);
  assert.match(quiet.log, /\[info\] supervisor:/);
});

test("a refused start reaches LOG_FILE", async (t) => {
  const daemon = new Daemon(t);
  await assert.rejects(daemon.start({ LOG_FILE: `${daemon.dir}/all.log`, MOUNT_IGNORE: "unanchored" }));
  assert.match(read(`${daemon.dir}/all.log`), /\[error\] supervisor: MOUNT_IGNORE/);
});

test("SIGHUP reopens the files", async (t) => {
  const daemon = new Daemon(t);
  const files = [`${daemon.dir}/all.log`, `${daemon.dir}/logs/supervisor.log`];
  await daemon.start({ LOG_FILE: files[0], LOG_DIR: `${daemon.dir}/logs` });
  for (const file of files) renameSync(file, `${file}.1`);
  process.kill(daemon.pid, "SIGHUP");
  await until("new files", () => files.every(existsSync));
  await daemon.stop();
  for (const file of files) {
    assert.match(read(`${file}.1`), /listening on/);
    assert.match(read(file), /^\S+ \[info\] supervisor: stopping on SIGTERM\n/);
  }
});

test("a blocked console stalls nothing, and the lines that it missed are counted", needs("root"), async (t) => {
  const daemon = new Daemon(t, { wrapper: ["sh", "-c", 'exec "$@" > "$HOME/fifo" 2>&1', "sh"] });
  const [fifo, file] = [`${daemon.dir}/fifo`, `${daemon.dir}/all.log`];
  await sh(`mkfifo ${fifo}`);
  const idleReader = openSync(fifo, constants.O_RDONLY | constants.O_NONBLOCK);
  defer(t, () => closeSync(idleReader));
  daemon.spawn({ LOG_FILE: file });
  daemon.port = Number(await until("the port", () => /listening on \S+:(\d+)/.exec(read(file))?.[1]));

  while (read(file).length < 2 << 20) await printAs(daemon, "execd", `${"x".repeat(1000)}\n`.repeat(200));
  await daemon.killWorker("mountd");
  assert.equal((await (await connect(t, daemon)).exec("echo ok > f; cat f")).stdout, "ok\n");

  let text = "";
  createReadStream(fifo, "utf8").on("data", (chunk) => {
    text += chunk;
  });
  await until("the count", () => /dropped \d+ log lines/.test(text));
});
