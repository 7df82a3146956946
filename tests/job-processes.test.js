// A job owns its processes for as long as any of them runs.

import assert from "node:assert/strict";
import { existsSync, readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { asUser, connect, killAtEnd, NOBODY, needs, procFile, sh, until } from "./support/index.ts";
import { isAlive, parentOf, startWithJobs } from "./support/job-api.js";
import { startJobs } from "./support/jobs.ts";

const LEAVE = "nohup setsid sleep 600 > /dev/null 2>&1 & echo $!";
const dies = (pid) => until(`process ${pid} to die`, () => !isAlive(pid), 20_000);

async function start(t, options) {
  const jobs = await startWithJobs(t, options);
  const leave = async (id) => {
    const pid = Number(await (await jobs.ok("POST", "?follow=output", { id, source: LEAVE })).text());
    killAtEnd(t, pid);
    await until("its program", () => procFile(pid, "comm") === "sleep\n");
    return pid;
  };
  return { ...jobs, ...(await connect(t, jobs.daemon)), leave };
}

test("ps, status and the API show leftovers for as long as they run, past retention too", async (t) => {
  const { daemon, leave, inspect, list, cli, ok } = await start(t, { env: { EXEC_RETENTION_MS: "1" } });
  const pid = await leave("left");
  await (await ok("POST", "?follow=output", { id: "tidy", source: "true" })).text();
  await daemon.killWorker("execd");
  const expected = { id: "left", state: "ended", exit: { code: 0 }, leftovers: [{ pid, name: "sleep" }] };
  assert.partialDeepStrictEqual(await inspect("left"), expected);
  assert.deepEqual(await list(), [await inspect("left")]);
  assert.match((await cli("ps")).stdout, new RegExp(`^left .* exit 0, left 1 .*\n +${pid} +running .* sleep$`, "m"));
  assert.match((await cli("status")).stdout, /0 running, 1 ended, of which 1 left processes running/);
  process.kill(pid);
  await until("the job to go", async () => (await list()).length === 0);
});

test("every way to signal reaches leftovers", async (t) => {
  const { leave, cli, ok, shell } = await start(t);
  for (const end of [
    async (id) => assert.equal((await cli("kill", "-9", id)).code, 0),
    (id) => ok("POST", `/${id}/signal`, { signal: "HUP" }).then(() => ok("POST", `/${id}/signal`, { signal: "TERM" })),
    (id) => ok("DELETE", `/${id}`),
    (id) => shell.killExec({ id }),
  ]) {
    const pid = await leave("left");
    await end("left");
    await dies(pid);
  }
});

test("a signal that reaches nothing is no success, except in the host's protocol", async (t) => {
  const { complete, send, cli, shell } = await start(t);
  const { id } = await complete({ source: "true" });
  const answer = await send("POST", `/${id}/signal`, { signal: "KILL" });
  assert.deepEqual([answer.status, (await answer.text()).includes("job_ended")], [409, true]);
  assert.partialDeepStrictEqual(await cli("kill", id), { code: 1, stderr: `computerd: ${id}: the job has ended\n` });
  await shell.killExec({ id });
});

test("leftovers stay within reach when their id is used again or disposed of", async (t) => {
  const { leave, list, ok, shell } = await start(t);
  const pids = [await leave("x"), await leave("x")];
  await shell.disposeExec({ id: "x" });
  const jobs = await list();
  assert.deepEqual(
    jobs.map(({ id, leftovers }) => [id, leftovers?.[0].pid]),
    pids.map((pid, index) => [`x~${jobs[index]?.pid}`, pid]),
  );
  await ok("DELETE", `/${jobs[0].id}`);
  assert.deepEqual(pids.map(isAlive), [false, true]);
  await ok("POST", `/${jobs[1].id}/signal`, { signal: "KILL" });
  assert.deepEqual([isAlive(pids[1]), await list()], [false, []]);
});

test("what an attached job of the job socket left behind can be killed", async (t) => {
  const { client } = await startJobs(t);
  const { jobId, stdout } = await client.sh(LEAVE);
  killAtEnd(t, Number(stdout));
  await client.ask("kill", { jobId });
  await dies(Number(stdout));
});

test("a process that keeps forking into new sessions outruns no kill", needs("cc"), async (t) => {
  const { daemon, begin, ok, inspect, ended } = await start(t);
  // It counts in a file, and gives up by itself.
  const program = `#include <fcntl.h>\n#include <time.h>\n#include <unistd.h>
    int main(int argc, char **argv) {
      int file = open(argv[1], O_WRONLY | O_CREAT, 0644);
      for (long hops = 0, end = time(0) + 20; time(0) < end; hops++) {
        if (fork()) _exit(0);
        setsid();
        pwrite(file, &hops, sizeof hops, 0);
      }
    }`;
  await sh(`cc -x c -o ${daemon.bin}/hop -`, { input: program });
  for (let round = 0; round < 5; round++) {
    const hops = () => readFileSync(`${daemon.tmp}/${round}`).readBigUInt64LE();
    const { id } = await begin({ source: `hop $TMPDIR/${round}; sleep 600` });
    await until("some hops", () => hops() > 20);
    await ok("POST", `/${id}/signal`, { signal: "KILL" });
    const last = hops();
    assert.partialDeepStrictEqual(await inspect(id), { state: "ended" });
    await sleep(50);
    assert.deepEqual([hops(), (await inspect(id)).leftovers], [last, []]);
  }

  const hops = () => readFileSync(`${daemon.tmp}/lost`).readBigUInt64LE();
  const { id, pid } = await begin({ source: "hop $TMPDIR/lost; sleep 600" });
  await until("some hops", () => hops() > 20);
  process.kill(parentOf(pid), "SIGKILL");
  await ended(id);
  await sleep(50);
  const last = hops();
  await sleep(50);
  assert.equal(hops(), last, "it outlived its keeper");
});

for (const replaced of [false, true]) {
  test(`a killed keeper's processes die with it${replaced ? ", after execd was replaced" : ""}`, async (t) => {
    const { daemon, leave, begin, list } = await start(t);
    const [left, bystander] = [await leave("left"), await leave("bystander")];
    const { pid } = await begin({ id: "runs", source: `(env -i ${LEAVE} > $TMPDIR/pid); sleep 600` });
    const escaped = await until("its pid", () => Number(readFileSync(`${daemon.tmp}/pid`, "utf8")));
    killAtEnd(t, escaped);
    await until("it to be adopted", () => parentOf(escaped) === parentOf(pid));
    if (replaced) await daemon.killWorker("execd");
    for (const child of [left, pid]) process.kill(parentOf(child), "SIGKILL");
    // Nothing asks about them meanwhile.
    await Promise.all([left, escaped, pid].map(dies));
    const states = (await list()).map(({ id, exit, leftovers }) => `${id} ${exit.reason} ${leftovers.length}`);
    assert.deepEqual([...states, isAlive(bystander)], ["left exit 0", "bystander exit 1", "runs lost 0", true]);
  });
}

test("a stop gives jobs and leftovers their grace, and is over when they have gone", async (t) => {
  const { daemon, begin } = await start(t, { env: { STOP_GRACE_MS: "1h" } });
  const slow = (name) =>
    `trap 'sleep 1; touch $TMPDIR/${name}; exit' TERM; touch $TMPDIR/${name}.set; sleep 600 & wait`;
  await begin({ source: slow("job") });
  await begin({ source: `(${slow("leftover")}) &` });
  const exist = (suffix) => ["job", "leftover"].every((name) => existsSync(`${daemon.tmp}/${name}${suffix}`));
  await until("their traps", () => exist(".set"));
  await daemon.stop();
  assert.ok(exist(""));
});

test("out of processes, jobs can still be listed and killed", needs("root", "prlimit", "memory figures"), async (t) => {
  const { daemon, send, list, ok, begin } = await start(t, { unprivileged: true });
  await begin({ argv: ["sleep", "600"] });
  await sh(`${asUser(NOBODY).join(" ")} prlimit --pid ${await daemon.workerPid("execd")} --nproc=1:`);
  let answer;
  do answer = await send("POST", "", { argv: ["sleep", "600"] });
  while (answer.ok);
  assert.match(`${answer.status} ${await answer.text()}`, /^503 .*"busy".*cannot create a process/);
  const [{ id }] = await list();
  await ok("DELETE", `/${id}`);
  await until("a job to start again", () => begin({ argv: ["true"] }));
});
