// What the daemon's log and its metrics say of jobs.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { connect, isGvisor, until } from "./support/index.ts";
import { parentOf, startWithJobs } from "./support/job-api.js";
import { Launcher } from "./support/jobs.ts";

async function start(t, env) {
  const jobs = await startWithJobs(t, { env: { LOG_FORMAT: "json", ...env } });
  const lines = () => jobs.daemon.log.trim().split("\n").map(JSON.parse);
  const line = (message, id) =>
    until(`${message} for ${id}`, () => lines().find((line) => line.message === message && line.id === id), 20_000);
  return { ...jobs, line };
}

test("each interface logs a job's start and end, without its arguments, source or variables", async (t) => {
  const launcher = new Launcher(t);
  const socket = join(launcher.dir, "run/jobs.sock");
  const { daemon, complete, line } = await start(t, { JOB_SOCKET: socket, JOB_SSE_PORT: "0" });
  const env = { KEY: "private-variable" };
  await (await connect(t, daemon)).exec("exit 3 # private-source", { id: "a\nb", env });
  await complete({ id: "api", argv: ["env", "A=private-argument", "sleep", "600"], cwd: "/etc", env, timeoutMs: 50 });
  await complete({ id: "typo", argv: ["curl -u private-password"] });
  const { command } = await launcher.call({ command: "echo", args: ["private-argument"], env }, "--socket", socket);

  const [directory, caller] = [daemon.mount, isGvisor ? "local" : `uid:${process.getuid()}`];
  for (const [job, end] of [
    [
      { id: "a\nb", interface: "rpc", program: "/bin/sh", directory },
      { exit: 3, reason: "exit" },
    ],
    [
      { id: "api", interface: "api", program: "env", directory: "/etc" },
      { exit: 143, signal: "SIGTERM", reason: "timeout" },
    ],
    [
      { id: "typo", program: "curl" },
      { exit: 127, reason: "not_started" },
    ],
    [
      { id: command.jobId, interface: "job-socket", program: "echo", caller },
      { exit: 0, reason: "exit" },
    ],
  ]) {
    assert.partialDeepStrictEqual(await line("job started", job.id), { ...job, level: "info" });
    const ended = await line("job ended", job.id);
    assert.partialDeepStrictEqual(ended, { ...job, ...end });
    assert.match(ended.caller, /^((uid:|127\.0\.0\.1:)\d+|local)$/);
    assert.ok([ended.wall_ms, ended.cpu_ms, ended.peak_memory_bytes].every(Number.isInteger));
  }
  assert.doesNotMatch(daemon.log, /private-/);
});

test("LOG_COMMANDS adds arguments and source, and still no variables", async (t) => {
  const { daemon, complete, line } = await start(t, { LOG_COMMANDS: "1" });
  await complete({ id: "source", source: "echo one\necho two", env: { KEY: "private-variable" } });
  await complete({ id: "argv", argv: ["echo", "a b"] });
  assert.equal((await line("job started", "source")).source, "echo one\necho two");
  assert.deepEqual(JSON.parse((await line("job started", "argv")).argv), ["echo", "a b"]);
  assert.doesNotMatch(daemon.log, /private-/);
});

test("lines and figures outlast execd, and cover a job that was lost or deleted", async (t) => {
  const { daemon, begin, complete, ok, line } = await start(t);
  await complete({ source: "true" });
  const [lost, deleted] = [await begin({ source: "sleep 600" }), await begin({ source: "sleep 600" })];
  await daemon.killWorker("execd");
  await daemon.killWorker("rpcd");
  process.kill(parentOf(lost.pid), "SIGKILL");
  await ok("DELETE", `/${deleted.id}`);
  assert.partialDeepStrictEqual(await line("job ended", deleted.id), { signal: "SIGKILL" });
  const metrics = await (await daemon.fetch("/__computerd/metrics")).text();
  assert.partialDeepStrictEqual(await line("job ended", lost.id), { reason: "lost", interface: "api" });
  for (const [sample, figure] of [
    ...["exit", "signal", "lost"].map((reason) => [`jobs_ended_total{worker="execd",reason="${reason}"}`, 1]),
    ['jobs_ended_total{worker="execd",reason="timeout"}', 0],
    ['job_duration_seconds_bucket{worker="execd",le="600"}', 3],
    ['job_duration_seconds_count{worker="execd"}', 3],
  ]) {
    assert.ok(metrics.includes(`\ncomputerd_${sample} ${figure}\n`), `${sample} in ${metrics}`);
  }
});
