// daemond's socket protocol and its events.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { createConnection } from "node:net";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { daemonSeedScript } from "daemond";
import { procFile } from "./support/cleanup.ts";
import { connect, defer, family, needs, procStat, run, startDaemon, until } from "./support/index.ts";
import { envelope, JobClient, Launcher, startJobs } from "./support/jobs.ts";
import { heap, MIB } from "./support/usage.ts";

const pick = (object, ...keys) => keys.map((key) => object[key]);
const workerOf = ({ pid }, name) => family(pid).find((process) => procFile(process.pid, "comm") === `${name}\n`).pid;

test("only health works without the token", async (t) => {
  const { launcher, client } = await startJobs(t);
  const { pid, token, ssePort } = launcher.state;
  client.token = undefined;
  const { uptime, ...health } = await client.ask("health");
  const sseUrl = `http://127.0.0.1:${ssePort}/events?token=${token}`;
  assert.deepEqual(health, { state: "running", version: "3", pid, sseUrl });
  assert.ok(uptime >= 0);
  await assert.rejects(client.sh("true"), { message: "unauthorized" });
  client.token = "wrong";
  await assert.rejects(client.ask("health"), { message: "unauthorized" });
  client.token = token;
  await assert.rejects(client.ask("dance"), { message: "seed daemon: unknown message type dance" });
});

test("an attached job answers with all of its output, and is then forgotten", async (t) => {
  const { launcher, client } = await startJobs(t, "--max-job-output-bytes=4");
  const { jobId, pid, ...result } = await client.sh("echo out; (sleep 0.2; echo late é >&2) & exit 3");
  assert.deepEqual(result, {
    ...{ status: "exited", exitCode: 3, signal: null, truncated: false },
    ...{ stdout: "out\n", stderr: "late é\n", combined: "out\nlate é\n", stdoutBytes: 4, stderrBytes: 8 },
  });
  assert.ok(pid > 1);
  await assert.rejects(client.ask("status", { jobId }), { message: `seed daemon: unknown job ${jobId}` });

  const env = { TEXT: "a b", NUMBER: 1, SKIPPED: null };
  const script = 'echo "$0 $1 $TEXT $NUMBER [$SKIPPED] $TMPDIR $PWD"; cat';
  const { stdout } = await client.ask("exec", { command: " sh ", args: ["-c", script, 7, true], env, cwd: "bin" });
  assert.equal(stdout, `7 true a b 1 [] ${launcher.dir} ${launcher.dir}/bin\n`);
  assert.deepEqual(pick(await client.sh("kill -SEGV $$"), "exitCode", "signal"), [null, "SIGSEGV"]);
  assert.equal((await client.sh("head -c 9000000 /dev/zero")).stdout, "\0".repeat(9e6));
});

test("a command that cannot start is a job that says why", async (t) => {
  const { client } = await startJobs(t);
  for (const payload of [{ command: "nope" }, { command: "nope", detach: true }, { command: "ls", cwd: "/nope" }]) {
    const result = await client.ask("exec", payload);
    const text = `Error: spawn ${payload.command} ENOENT`;
    assert.deepEqual(pick(result, "pid", "exitCode", "stderr", "combined"), [null, 127, text, text]);
    if (payload.detach) assert.deepEqual(await client.ask("wait", { jobId: result.jobId }), result);
  }
  const required = "seed daemon: command is required";
  assert.deepEqual(pick(await client.sh(" "), "exitCode", "stderr", "combined"), [1, required, `${required}\n`]);
  await assert.rejects(client.sh("cat", { stdin: true }), { message: "seed daemon: stdin requires detach: true" });
});

test("a timeout ends the job and says so on a line of its own", async (t) => {
  const { client } = await startJobs(t);
  const note = "seed daemon: command timed out\n";
  const [plain, stubborn] = await Promise.all([
    client.sh("sleep 600", { timeoutMs: 0 }),
    client.sh("trap '' TERM; printf part >&2; sleep 600", { timeoutMs: 3000 }),
  ]);
  assert.deepEqual(pick(plain, "exitCode", "signal", "stderr"), [null, "SIGTERM", note]);
  assert.deepEqual(pick(stubborn, "signal", "stderr", "combined"), ["SIGKILL", `part\n${note}`, `part\n${note}`]);
});

test("a detached job is watched, waited for and killed from any connection", async (t) => {
  const { launcher, client } = await startJobs(t);
  const first = await JobClient.open(t, launcher.state);
  const { jobId, status, exitCode } = await first.sh("echo ready; sleep 600", { detach: true });
  assert.deepEqual([status, exitCode], ["running", null]);
  first.socket.destroy();

  await client.untilOutput(jobId, /ready/);
  const waited = client.ask("wait", { wait: jobId });
  await assert.rejects(client.ask("kill", { kill: jobId, signal: "SIGNOPE" }), /'SIGNOPE' is not a signal/);
  assert.deepEqual(pick(await client.ask("wait", { jobId, timeoutMs: 50 }), "status", "exitCode"), ["running", null]);
  await client.ask("kill", { jobId });
  assert.deepEqual(pick(await waited, "status", "exitCode", "signal", "stdout"), [
    "exited",
    null,
    "SIGTERM",
    "ready\n",
  ]);
  assert.deepEqual(await client.ask("status", { status: jobId }), await waited);
});

test("kill reaches what an ended job left behind", async (t) => {
  const { client } = await startJobs(t);
  const { jobId } = await client.sh("setsid sleep 600 >/dev/null 2>&1 & echo $!", { detach: true });
  const left = Number((await client.ask("wait", { jobId })).stdout);
  assert.ok(procStat(left));
  assert.equal((await client.ask("kill", { jobId, signal: "SIGKILL" })).exitCode, 0);
  await until("the process to die", () => !procStat(left));
});

test("each string keeps its own tail, in whole characters, until the job expires", async (t) => {
  const { client } = await startJobs(t, "--max-job-output-bytes=1000", "--job-retention-ms=4000");
  const source = String.raw`printf 'early\377\342' >&2; sleep 0.1; printf '\202\254' >&2; sleep 0.1
    yes €€€€€€€€€€ | tr -d '\n' | head -c 6000000`;
  const { jobId } = await client.sh(source, { detach: true });
  const result = await client.ask("wait", { jobId });
  const tail = "€".repeat(333);
  assert.deepEqual(pick(result, "stdout", "stderr", "combined"), [tail, "early\ufffd€", tail]);
  assert.deepEqual(pick(result, "truncated", "stdoutBytes", "stderrBytes"), [true, 6e6, 11]);
  assert.deepEqual(await client.ask("status", { jobId }), result);
  await until("it to expire", async () => (await client.send("status", { jobId })).type === "error");
});

test("stdin takes writes in order, then closes", async (t) => {
  const { client } = await startJobs(t);
  const { jobId } = await client.sh("cat; sleep 600", { detach: true, stdin: true });
  const pieces = Array.from({ length: 40 }, (_, index) => `${index}é`.repeat(index % 8 ? 1 : 50_000));
  await Promise.all([
    ...pieces.map((data) => client.ask("stdin", { jobId, data })),
    client.ask("stdin", { jobId, data: btoa("end"), encoding: "base64" }),
    client.ask("stdin", { jobId, data: "\ud83d" }),
    client.ask("closeStdin", { jobId }),
  ]);
  assert.equal((await client.untilOutput(jobId, /^.*\ufffd$/s))[0], `${pieces.join("")}end\ufffd`);

  const refuses = (type, id, why) =>
    assert.rejects(client.ask(type, { jobId: id, data: "x" }), { message: `seed daemon: ${why.replace("ID", id)}` });
  await refuses("stdin", jobId, "stdin of job ID is closed");
  await client.ask("kill", { jobId });
  await client.ask("wait", { jobId });
  await refuses("stdin", jobId, "job ID has exited");
  assert.equal((await client.ask("closeStdin", { jobId })).status, "exited");
  const without = await client.sh("sleep 600", { detach: true });
  await refuses("closeStdin", without.jobId, "job ID was not started with stdin");
  await refuses("stdin", "nope", "unknown job ID");

  const deaf = await client.sh("exec <&-; echo closed; sleep 600", { detach: true, stdin: true });
  await client.untilOutput(deaf.jobId, /closed/);
  await assert.rejects(client.ask("stdin", { jobId: deaf.jobId, data: "x" }), /stdin write failed: Broken pipe/);
});

test("the socket and SSE carry all five events", async (t) => {
  const { launcher, client } = await startJobs(t);
  const { sseUrl } = await client.ask("health");
  assert.equal((await fetch(`${sseUrl}x`)).status, 401);
  assert.equal((await fetch(sseUrl.replace("events", "other"))).status, 404);
  const response = await fetch(sseUrl, { signal: t.signal });
  assert.equal(response.headers.get("content-type"), "text/event-stream");
  const exits = await JobClient.open(t, launcher.state);
  await exits.ask("subscribe", { channel: "daemon", type: "command.exit" });
  await exits.ask("subscribe", { channel: "other" });
  await client.ask("subscribe");

  const args = ["-c", "echo é; read x; echo $x >&2; cat"];
  const { jobId } = (await client.send("exec", { command: "sh", args, detach: true, stdin: true }, "mine")).payload;
  await until("stdout", () => client.events.length === 2);
  await client.ask("stdin", { jobId, data: "in\n" });
  await until("stderr", () => client.events.length === 3);
  await client.ask("closeStdin", { jobId });
  await until("the exit", () => client.events.length === 5 && exits.events.length === 1);
  const common = { channel: "daemon", requestId: "mine", jobId };
  assert.deepEqual(
    client.events.map(({ ts, ...event }) => ts > 0 && event),
    [
      { ...common, type: "command.started", command: "sh", args },
      { ...common, type: "command.stdout", chunk: "é\n" },
      { ...common, type: "command.stderr", chunk: "in\n" },
      { ...common, type: "command.stdin.closed" },
      { ...common, type: "command.exit", exitCode: 0, signal: null },
    ],
  );
  assert.deepEqual(exits.events, client.events.slice(4));

  let text = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    text += piece;
    if (text.split("\n\n").length > 6) break;
  }
  const [greeting, ...frames] = text.trimEnd().split("\n\n");
  assert.equal(greeting, ": connected");
  assert.deepEqual(
    frames.map((frame) => JSON.parse(frame.replace(/^data: /, ""))),
    client.events,
  );

  await client.sh("true");
  assert.deepEqual(
    client.messages.slice(-2).map(({ type, payload }) => payload.type ?? type),
    ["command.exit", "exec_result"],
  );
  await client.ask("unsubscribe");
  await client.sh("true");
  assert.equal(client.events.length, 7);
});

test("bad lines are skipped, and a client that half-closes gets its answer in ASCII", async (t) => {
  const { launcher } = await startJobs(t);
  const { socket: path, token } = launcher.state;
  const socket = createConnection({ path, allowHalfOpen: true });
  const request = JSON.stringify({ type: "exec", token, payload: { command: "echo", args: ["😀"] } });
  socket.write(`\n{oops\nnull\n${"[".repeat(100_000)}\n${"x".repeat(70 << 20)}\n`);
  for (const byte of Buffer.from(`${request}\r\n`)) socket.write(Uint8Array.of(byte));
  const lines = Buffer.concat(await socket.end().toArray())
    .toString("latin1")
    .trim()
    .split("\n");
  const [overlong, answer] = lines.map((line) => JSON.parse(line));
  assert.equal(lines.length, 2);
  assert.match(overlong.payload.message, /at most 33554432 bytes/);
  assert.equal(answer.payload.stdout, "😀\n");
});

test("a subscriber that stops reading is cut off, and the job goes on", async (t) => {
  const { launcher, client } = await startJobs(t, "--max-job-output-bytes=10");
  const stalled = await JobClient.open(t, launcher.state);
  await stalled.ask("subscribe");
  stalled.socket.pause();
  const sse = createConnection(launcher.state.ssePort, "127.0.0.1").on("error", () => {});
  defer(t, () => sse.destroy());
  sse.write(`GET /events?token=${client.token} HTTP/1.1\r\nHost: x\r\n\r\n`);
  await once(sse, "readable");

  const { jobId } = await client.sh("head -c 10000000 /dev/zero", { detach: true });
  assert.deepEqual(pick(await client.ask("wait", { jobId }), "exitCode", "stdoutBytes"), [0, 1e7]);
  stalled.socket.removeAllListeners("data").removeAllListeners("end");
  await Promise.all([once(stalled.socket.resume(), "close"), once(sse.resume(), "close")]);
});

test("attached output past the cap ends the job with an error that names the cap", async (t) => {
  const { launcher, client } = await startJobs(t);
  await assert.rejects(client.sh("echo $$ > pid; exec yes"), /output passed 67108864 bytes; use detach/);
  await until("the job to die", () => !procStat(Number(readFileSync(join(launcher.dir, "pid")))));
});

test("jobs and their events outlast both workers, and a stop", async (t) => {
  const { launcher, client } = await startJobs(t);
  const source = "echo one; read x; echo $x; until [ -e go ]; do sleep 0.05; done; exit 4";
  const { jobId } = (await client.send("exec", { command: source, shell: true, detach: true, stdin: true }, "old"))
    .payload;
  await client.untilOutput(jobId, /one/);
  for (const pid of ["execd", "rpcd"].map((name) => workerOf(launcher.state, name))) process.kill(pid, "SIGKILL");
  await once(client.socket, "close");

  const again = await JobClient.open(t, launcher.state);
  await again.ask("subscribe");
  await again.ask("stdin", { jobId, data: "two\n" });
  await until("an event", () => again.events.length);
  assert.deepEqual(pick(again.events[0], "chunk", "requestId"), ["two\n", "old"]);

  launcher.remember();
  assert.deepEqual(pick(await again.send("stop"), "type", "payload"), ["stopped", { ok: true }]);
  await until("the socket to go", () => !existsSync(launcher.state.socket));
  writeFileSync(join(launcher.dir, "go"), "");
  const { daemon, command } = await launcher.call({ wait: jobId }, "--sse-port=0");
  assert.deepEqual([daemon.reused, command.exitCode, command.stdout], [false, 4, "one\ntwo\n"]);
});

test("a job whose keeper is killed gets no invented status", async (t) => {
  const { client } = await startJobs(t);
  const { jobId, pid } = await client.sh("exec sleep 600", { detach: true });
  const waited = client.ask("wait", { jobId });
  await client.ask("status", { jobId });
  process.kill(Number(procStat(pid)[1]), "SIGKILL");
  assert.deepEqual(pick(await waited, "status", "exitCode", "signal"), ["exited", null, null]);
  await until("the job to die", () => !procStat(pid));
  assert.deepEqual(pick(await client.sh("sleep 0.5; kill -9 $PPID; exec sleep 600"), "status", "exitCode"), [
    "exited",
    null,
  ]);
});

test("JOB_SOCKET serves jobs as the workspace user, without the secret", needs("root", "fuse"), async (t) => {
  const launcher = new Launcher(t);
  const socket = join(launcher.dir, "run/jobs.sock");
  const secret = "a-secret-for-the-host";
  const env = { JOB_SOCKET: socket, JOB_SSE_PORT: "0", OTHER: "kept", COPY: secret };
  const daemon = await startDaemon(t, { backend: "fuse", secret, env });
  const source = "echo $(id -u) $PWD $OTHER; env | grep -c a-secret; echo made > file";
  const {
    token,
    command,
    daemon: about,
  } = await launcher.call({ command: source, shell: true, detach: true }, "--socket", socket);
  assert.deepEqual([about.reused, about.pid], [true, daemon.pid]);

  const { shell, exec } = await connect(t, daemon);
  const expected = `${statSync(daemon.mount).uid} ${daemon.mount} kept\n0\n`;
  const client = await JobClient.open(t, { socket, token });
  assert.equal((await client.ask("wait", { jobId: command.jobId })).stdout, expected);
  assert.equal((await Array.fromAsync((await shell.getExec({ id: command.jobId })).events)).at(-1).code, 0);
  assert.equal((await exec('cat file; echo "[$OTHER]"')).stdout, "made\n[]\n");
  const own = envelope(await exec("computerd job --sse-port=0 true"));
  assert.notEqual(own.daemon.pid, daemon.pid);
  await assert.rejects(client.ask("stop"), /also serves a workspace/);
  const stock = [process.execPath, "-e", daemonSeedScript({ socket }), "pwd"];
  const adopted = envelope(await run(stock, { cwd: daemon.mount, env: { TMPDIR: daemon.tmp } }));
  assert.deepEqual([adopted.daemon.pid, adopted.command.stdout], [daemon.pid, `${daemon.mount}\n`]);

  await daemon.stop();
  assert.equal(existsSync(socket), false);
  assert.match((await launcher.try("id", "--socket", socket)).stderr, /the daemon that serves .* is not running/);
  await daemon.start();
  assert.equal(envelope(await launcher.try("true", "--socket", socket, "--protocol-version=9")).token, token);
});

test("expired logs leave the disk without being asked for", async (t) => {
  const { launcher, client } = await startJobs(t, "--job-retention-ms=100");
  await client.sh("echo brief", { detach: true });
  const { jobId } = await client.sh("echo lasting; sleep 600", { detach: true });
  const jobs = join(dirname(launcher.stateFiles[0]), "jobs");
  await until("a sweep", () => readdirSync(jobs).filter((name) => name.endsWith(".log")).length === 1);
  assert.equal((await client.ask("status", { jobId })).stdout, "lasting\n");
});

test("a slow subscriber gets every byte, though another client waits for the job", async (t) => {
  const { client } = await startJobs(t, "--max-job-output-bytes=10");
  const response = await fetch((await client.ask("health")).sseUrl, { signal: t.signal });
  const { jobId } = await client.sh("head -c 12000000 /dev/zero", { detach: true });
  const waited = client.ask("wait", { jobId });
  let [rest, bytes] = ["", 0];
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    const frames = (rest + piece).split("\n\n");
    rest = frames.pop();
    const events = frames.filter((frame) => frame.startsWith("data")).map((frame) => JSON.parse(frame.slice(6)));
    for (const { chunk = "" } of events) bytes += chunk.length;
    if (events.at(-1)?.type === "command.exit") break;
    await sleep(2);
  }
  assert.deepEqual([bytes, (await waited).exitCode], [12e6, 0]);
});

test("replies that are not read take little memory", async (t) => {
  const { launcher, client } = await startJobs(t);
  const { jobId } = await client.sh("yes | head -c 5000000", { detach: true });
  await client.ask("wait", { jobId });
  const stalled = await JobClient.open(t, launcher.state);
  stalled.socket.pause();
  for (let round = 0; round < 20; round++) {
    for (const type of ["status", "wait"]) stalled.send(type, { jobId }).catch(() => {});
  }
  for (let round = 0; round < 3; round++) await client.ask("status", { jobId });
  assert.ok(heap(workerOf(launcher.state, "rpcd")) < 120 * MIB);
});
