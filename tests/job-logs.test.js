// What is kept of jobs: within a budget, on any disk, and never passed off as whole when it is not.

import assert from "node:assert/strict";
import { once } from "node:events";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import WebSocket from "ws";
import { defer, needs, sh, until } from "./support/index.ts";
import { isAlive, parentOf, startWithJobs, stateOnTmpfs } from "./support/job-api.js";
import { Random, setting } from "./support/random.ts";
import { MIB } from "./support/usage.ts";

const ROOT = needs("root");
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)));
const diskUse = async (daemon) => Number.parseInt(await sh(`du -sB1 ${daemon.stateDir}/*/jobs`), 10);
const fill = (daemon, how) => sh(`${how} || true`, { cwd: daemon.stateDir });

async function refusal(answer) {
  assert.equal(answer.status, 410);
  return (await answer.json()).message;
}

describe("missing output", () => {
  test("a start that has left the log is named by every reader", async (t) => {
    const { complete, send, ok, output, cli } = await startWithJobs(t);
    const { id, missingBytes } = await complete({ source: "head -c 40000000 /dev/zero; echo end >&2" });
    assert.match(await refusal(await send("GET", `/${id}/output`)), new RegExp(`first ${missingBytes} bytes.*partial`));
    await refusal(await send("GET", `/${id}/output?after=0`));
    assert.equal(await output(id, "?stream=stderr"), "end\n");
    const partial = await ok("GET", `/${id}/output?partial=True`);
    assert.equal(partial.headers.get("computerd-missing-bytes"), String(missingBytes));
    assert.equal((await partial.text()).length + missingBytes, 40_000_004);
    const events = await (await ok("GET", `/${id}/events`)).text();
    assert.ok(events.startsWith(`event: gap\ndata: {"stderrBytes":0,"stdoutBytes":${missingBytes}}\n`));
    assert.match((await cli("attach", "-n", id)).stderr, new RegExp(`first ${missingBytes} bytes`));
  });

  test("a killed keeper cuts the stream, and what was logged can still be had", async (t) => {
    const { begin, send, ok, output, list } = await startWithJobs(t);
    const { id, pid } = await begin({ source: "echo so far; sleep 600" });
    const live = await ok("GET", `/${id}/output`);
    await until("its output to be counted", async () => (await list())[0].stdoutBytes === 7, 20_000);
    process.kill(parentOf(pid), "SIGKILL");
    await assert.rejects(live.text());
    assert.match(await refusal(await send("GET", `/${id}/output`)), /keeper was killed/);
    assert.equal(await output(id, "?partial=1"), "so far\n");
  });

  test("whenever a keeper is killed, its log holds a true stretch of the output", async (t) => {
    const { begin, inspect, ended, output } = await startWithJobs(t, { env: { EXEC_LOG_TOTAL_BYTES: "2M" } });
    const random = new Random(setting("SEED", 1));
    for (let round = setting("KILLS", 10); round > 0; round--) {
      const { id, pid } = await begin({ argv: ["seq", "100000000", "999999999"] });
      const bytes = random.below(3_000_000);
      await until("some output", async () => (await inspect(id)).stdoutBytes >= bytes);
      process.kill(parentOf(pid), "SIGKILL");
      const { missingBytes, stdoutBytes } = await ended(id);
      const [first, skip] = [Math.floor(missingBytes / 10), missingBytes % 10];
      const lines = Array.from({ length: stdoutBytes / 10 - first + 1 }, (_, n) => `${1e8 + first + n}\n`);
      assert.ok((await output(id, "?partial=1")) === lines.join("").slice(skip, stdoutBytes - first * 10));
    }
  });

  test("the streams of a job that is deleted say so, or are cut", async (t) => {
    const { daemon, begin, ok } = await startWithJobs(t);
    const { id } = await begin({ source: "sleep 600" });
    const [bare, events] = [await ok("GET", `/${id}/output`), await ok("GET", `/${id}/events`)];
    await ok("DELETE", `/${id}`);
    await assert.rejects(bare.text());
    assert.match(await events.text(), /^event: error\ndata: .*the job was deleted/);
    assert.equal((await daemon.info()).workers.rpcd.restarts, 0);
  });

  test("events and WebSockets say that the daemon is stopping", async (t) => {
    const { daemon, begin, ok } = await startWithJobs(t);
    const { id } = await begin({ source: "sleep 600" });
    const events = (await ok("GET", `/${id}/events`)).text();
    const [socket, messages] = [new WebSocket(`${daemon.url}/api/jobs/${id}/attach`), []];
    defer(t, () => socket.terminate());
    socket.on("message", (message) => messages.push(JSON.parse(message)));
    await once(socket, "message");
    const [text] = await Promise.all([events, once(socket, "close"), daemon.stop()]);
    assert.match(text, /^event: error\ndata: .*the daemon is stopping/);
    assert.partialDeepStrictEqual(messages.at(-1), { type: "error", code: "stopping" });
  });
});

describe("the budget", () => {
  test("eight floods on a small disk leave it to the workspace, and keep their tails and exits", ROOT, async (t) => {
    const { daemon, complete, output } = await startWithJobs(t, { prepare: stateOnTmpfs("size=128m") });
    const before = await complete({ source: "seq 1000" });
    const jobs = await times(8, (n) => complete({ source: `head -c 31457280 /dev/zero; echo end; exit ${n}` }));
    assert.ok((await diskUse(daemon)) <= 12.8 * MIB);
    assert.deepEqual(
      jobs.map(({ exit }) => exit.code),
      [0, 1, 2, 3, 4, 5, 6, 7],
    );
    assert.equal((await output(before.id)).length, 3893);
    const after = await complete({ source: "head -c 2000000 /dev/zero" });
    assert.equal((await output(after.id)).length, 2e6);
  });

  test("running floods share EXEC_LOG_TOTAL_BYTES, and leave room for a newcomer", async (t) => {
    const { daemon, begin, complete, inspect, output, ok } = await startWithJobs(t, {
      env: { EXEC_LOG_TOTAL_BYTES: "8M" },
    });
    const floods = await times(4, () => begin({ source: "head -c 10000000 /dev/zero; sleep 600" }));
    for (const { id } of floods) await until("the flood", async () => (await inspect(id)).stdoutBytes === 1e7);
    const { id } = await complete({ source: "seq 10000" });
    assert.equal((await output(id)).length, 48894);
    assert.ok((await diskUse(daemon)) <= 8 * MIB);
    for (const job of [...floods, { id }]) await ok("DELETE", `/${job.id}`);
    assert.match(await (await daemon.fetch("/__computerd/metrics")).text(), /^computerd_job_log_bytes\S+ 0$/m);
  });

  test("past the bound on ended jobs, the oldest are forgotten", async (t) => {
    const { ok, list } = await startWithJobs(t, { env: { EXEC_LOG_TOTAL_BYTES: "1M" } });
    for (let n = 0; n < 150; n++) await (await ok("POST", "?follow=output", { id: `${n}`, argv: ["true"] })).text();
    const ids = await until(
      "at most 64",
      () => list().then((jobs) => jobs.length <= 64 && jobs.map(({ id }) => id)),
      9000,
    );
    assert.ok(ids.includes("149") && ids.includes("110") && !ids.includes("0"));
  });
});

describe("a disk in trouble", () => {
  for (const [lack, how, disk, options] of [
    ["blocks", "cat /dev/zero > junk", "size=4m", ROOT],
    ["inodes", "touch junk $(seq 64)", "size=4m,nr_inodes=64", needs("root", "inode limits")],
  ]) {
    test(`without ${lack}, jobs start, are found and killed, and keep their output and exit`, options, async (t) => {
      const { daemon, begin, complete, output, send, ok, ended, list } = await startWithJobs(t, {
        prepare: stateOnTmpfs(disk),
      });
      await begin({ id: "earlier", source: "read line; echo $line >&2; exit 4", stdin: true });
      await fill(daemon, how);
      await ok("POST", "/earlier/stdin", "no space\n");
      assert.deepEqual([(await ended("earlier")).exit.code, await output("earlier")], [4, "no space\n"]);

      const { pid } = await begin({ id: "server", argv: ["sleep", "600"] });
      await daemon.killWorker("execd");
      assert.equal((await send("POST", "", { id: "server", argv: ["true"] })).status, 409);
      await times(7, async () => {
        for (let n = 0; n < 12; n++) await (await ok("POST", "?follow=output", { argv: ["true"] })).text();
      });
      const { id, exit } = await complete({ source: "seq 10000; exit 3" });
      assert.deepEqual([exit.code, (await output(id)).length], [3, 48894]);
      assert.ok((await list()).length <= 65);
      await ok("DELETE", "/server");
      assert.ok(!isAlive(pid));
    });
  }

  test("an exit that cannot overwrite its record is kept in memory", needs("root", "hole punching"), async (t) => {
    const { daemon, ok, inspect } = await startWithJobs(t, { prepare: stateOnTmpfs("size=4m") });
    const source = 'until [ -e "$TMPDIR/go" ]; do sleep 0.02; done; exit 4';
    const events = await ok("POST", "?follow=events", { id: "x", source });
    // As on a file system that copies on write, overwriting now takes a block, and there is none.
    await fill(daemon, "fallocate -p -l 4096 */jobs/*.log; cat /dev/zero > junk");
    await sh(`touch ${daemon.tmp}/go`);
    await events.text();
    assert.equal((await inspect("x")).exit.code, 4);
  });

  test("while frozen, jobs wait and execd is left alone", needs("root", "mkfs.ext4", "loop devices"), async (t) => {
    const prepare = ({ dir, stateDir }) =>
      sh(`cd ${dir}; truncate -s 64M image; mkfs.ext4 -q image; mkdir ${stateDir}; mount -o loop image ${stateDir}`);
    const { daemon, complete, output } = await startWithJobs(t, { prepare, env: { HEARTBEAT_TIMEOUT_MS: "2000" } });
    const thaw = () => sh(`fsfreeze -u ${daemon.stateDir} || true`);
    defer(t, thaw);
    await sh(`fsfreeze -f ${daemon.stateDir}`);
    const jobs = times(3, (n) => complete({ source: `echo ${n}` }));
    await sleep(3000);
    await thaw();
    assert.deepEqual(await Promise.all((await jobs).map(({ id }) => output(id))), ["0\n", "1\n", "2\n"]);
    assert.equal((await daemon.info()).workers.execd.restarts, 0);
  });
});
