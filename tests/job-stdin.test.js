// Streams into a job's stdin, alone and beside other writers.

import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import { once } from "node:events";
import { test } from "node:test";
import WebSocket from "ws";
import { defer, until } from "./support/index.ts";
import { startWithJobs } from "./support/job-api.js";

const MIB = 1 << 20;

async function attach(t, daemon, id) {
  const socket = new WebSocket(`ws://127.0.0.1:${daemon.port}/api/jobs/${id}/attach`);
  defer(t, () => socket.terminate());
  const refusals = [];
  socket.on("message", (data, isBinary) => isBinary || refusals.push(...[JSON.parse(data).code ?? []].flat()));
  await once(socket, "open");
  /** Returns when the job has taken the data, or it was refused. */
  const write = (data) => {
    socket.send(Buffer.from(data));
    socket.ping();
    return once(socket, "pong");
  };
  return { socket, refusals, write };
}

test("many streams at once each arrive whole", async (t) => {
  const { daemon, begin, ok, output } = await startWithJobs(t);
  const stream = async (_, index) => {
    const [{ id }, body] = [await begin({ argv: ["sha256sum"], stdin: true }), randomBytes(3 * MIB + index)];
    if (index % 2) assert((await daemon.fetch(`/api/jobs/${id}/stdin`, { method: "POST", body })).ok);
    else await (await attach(t, daemon, id)).write(body);
    await ok("DELETE", `/${id}/stdin`);
    assert.equal(await output(id), `${createHash("sha256").update(body).digest("hex")}  -\n`);
  };
  await Promise.all(Array.from({ length: 20 }, stream));
});

test("other writers get their turn in an endless stream, and so does the end", async (t) => {
  const { daemon, begin, ok, output } = await startWithJobs(t);
  const { id } = await begin({ source: "tr -d '\\0'; echo .; sleep 600", stdin: true });
  const { refusals, write } = await attach(t, daemon, id);
  let pieces = 0;
  const flood = async () => {
    for (; refusals.length === 0; pieces++) await write(Buffer.alloc(100_000));
  };
  const flooding = flood();
  await until("the stream", () => pieces > 2);
  for (const word of ["one ", "two ", "three"]) await ok("POST", `/${id}/stdin`, word);
  await ok("DELETE", `/${id}/stdin`);
  await flooding;
  assert.equal(refusals[0], "stdin_closed");
  await until("the end of its input", async () => (await output(id, "?follow=false")) === "one two three.\n");
});

test("writes keep their order between writers, and none follows the close", async (t) => {
  const { daemon, begin, ok, output } = await startWithJobs(t);
  const { id } = await begin({ argv: ["cat"], stdin: true });
  const writers = [await attach(t, daemon, id), await attach(t, daemon, id)];
  const numbers = Array.from({ length: 60 }, (_, number) => `${number} `);
  for (const [index, number] of numbers.entries()) await writers[index % 3 ? 0 : 1].write(number);
  await ok("DELETE", `/${id}/stdin`);
  writers[0].socket.send(Buffer.from("late"));
  assert.equal(await output(id), numbers.join(""));
});

test("a stream fails when its job ends, although a leftover holds the pipe", async (t) => {
  const { daemon, begin } = await startWithJobs(t);
  const { id } = await begin({ source: "exec 3<&0; sleep 600 <&3 & head -c 1", stdin: true });
  const answer = await daemon.fetch(`/api/jobs/${id}/stdin`, { method: "POST", body: Buffer.alloc(4 * MIB) });
  assert.deepEqual([answer.status, (await answer.json()).code], [409, "job_ended"]);
});

test("a stream into a job that has closed its stdin fails, and harms nothing", async (t) => {
  const { daemon, begin } = await startWithJobs(t);
  const { id } = await begin({ source: "head -c 1; exec <&-; sleep 600", stdin: true });
  const answer = await daemon.fetch(`/api/jobs/${id}/stdin`, { method: "POST", body: Buffer.alloc(4 * MIB) });
  assert.deepEqual([answer.status, (await answer.json()).code], [409, "stdin_closed"]);
  assert.equal((await daemon.info()).workers.rpcd.restarts, 0);
});
