// A job's output and status in one answer, and its output so far.

import assert from "node:assert/strict";
import { on, once } from "node:events";
import { test } from "node:test";
import WebSocket from "ws";
import { defer, until } from "./support/index.ts";
import { startWithJobs } from "./support/job-api.js";
import { outcome, send } from "./support/requests.ts";

const numbers = (first, last) => Array.from({ length: last - first + 1 }, (_, i) => `${first + i}\n`).join("");

async function start(t, options) {
  const api = await startWithJobs(t, options);
  return {
    ...api,
    run: async (job) => (await api.ok("POST", "?follow=result", job)).json(),
    result: async (id, query = "") => (await api.ok("GET", `/${id}/result${query}`)).json(),
  };
}

test("a result has both outputs, the status and what was cut", async (t) => {
  const { daemon, run } = await start(t, { env: { EXEC_LOG_MAX_BYTES: "65536" } });
  const sorted = await run({ source: "sort; echo oops >&2; exit 3", input: "b\né\na\n" });
  assert.deepEqual([sorted.stdout, sorted.stderr, sorted.exit.code], ["a\nb\né\n", "oops\n", 3]);
  assert.deepEqual([sorted.stdoutCutBytes, sorted.stdoutBytes, sorted.lossy], [0, 7, false]);

  const input = numbers(1, 400_000);
  const cut = await run({ argv: ["cat"], input, maxOutputBytes: 28 });
  assert.equal(cut.stdout, `${numbers(1, 7)}[${input.length - 28} bytes left out]\n399999\n400000\n`);
  assert.equal(cut.stdoutCutBytes, input.length - 28);
  assert.equal((await run({ argv: ["cat"], input })).stdoutCutBytes, input.length - 2 ** 20);
  assert((await run({ argv: ["cat"], input, maxOutputBytes: 2 ** 24 })).stdout === input);

  assert.equal((await run({ source: "printf '\\377'" })).lossy, true);
  const missing = await (await send(daemon, "POST /run", '{"argv": ["/no/such"]}')).json();
  assert.deepEqual([missing.exit.code, missing.exit.reason], [127, "not_started"]);

  for (const [line, job, cause] of [
    ["POST /run", { input: "", stdin: true }, /^400.*'input'/],
    ["POST /run", { maxOutputBytes: 2 ** 24 + 1 }, /^400.*'maxOutputBytes'/],
    ["POST /jobs", { waitMs: 1 }, /^400.*follow=result/],
  ])
    assert.match(await outcome(daemon, line, JSON.stringify({ source: "touch ran", ...job })), cause);
  assert.equal(await daemon.sh("ls"), "");
});

test("a running job's result goes on from where the last one ended", async (t) => {
  const { run, result, ok } = await start(t);
  const source = "printf 'one\\n\\303'; echo err >&2; read x; printf '\\251\\n'";
  assert.equal((await run({ id: "j", source, stdin: true, waitMs: 1 })).exit, null);
  const first = await until("output", () => result("j").then((r) => r.stderr && r));
  assert.deepEqual([first.stdout, first.stdoutBytes, first.lossy, first.exit], ["one\n", 4, false, null]);
  assert.equal((await result("j", "?waitMs=20")).exit, null);
  const waiting = result("j", "?waitMs=600000&stdoutFrom=4&stderrFrom=4");
  await ok("POST", "/j/stdin", "\n");
  const rest = await waiting;
  assert.deepEqual([rest.stdout, rest.stderr, rest.exit.code], ["é\n", "", 0]);
  assert.equal((await result("j", "?tail=1")).stdout, "é\n");
});

test("the output so far and its last lines come without waiting", async (t) => {
  const { begin, output, ok, cli, ended } = await start(t);
  await begin({ id: "server", source: "seq 50000; read x; echo last >&2", stdin: true });
  await until("output", async () => (await output("server", "?follow=false")) === numbers(1, 50_000));
  assert.equal(await output("server", "?follow=false&tail=2"), "49999\n50000\n");
  assert.equal(await output("server", "?follow=false&tail=0"), "");
  assert.equal((await cli("logs", "server")).stdout, numbers(1, 50_000));
  assert.equal((await cli("logs", "--tail", "1", "server")).stdout, "50000\n");

  const following = await ok("GET", "/server/output?tail=1");
  const command = cli("logs", "-f", "server");
  await ok("POST", "/server/stdin", "\n");
  assert.equal(await following.text(), "50000\nlast\n");
  assert.equal((await command).stdout, `${numbers(1, 50_000)}last\n`);
  await ended("server");
  assert.equal((await cli("logs", "-f", "-n", "2", "server")).stdout, "50000\nlast\n");
  assert.match((await cli("logs", "nothing")).stderr, /nothing: no such job/);
});

test("output that has left the log is counted, unless only later lines are wanted", async (t) => {
  const { daemon, complete, output, result, cli } = await start(t, { env: { EXEC_LOG_MAX_BYTES: "65536" } });
  const { missingBytes } = await complete({ id: "j", source: "seq 200000" });
  assert.equal(await output("j", "?tail=1"), "200000\n");
  assert.match(await outcome(daemon, "GET /jobs/j/output?tail=199999"), /^410/);
  assert.match(await outcome(daemon, "GET /jobs/j/output?follow=false"), /^410/);
  assert.equal((await result("j")).stdout, `[${missingBytes} bytes left out]\n${numbers(1, 2e5).slice(missingBytes)}`);
  assert.match((await cli("logs", "j")).stderr, new RegExp(`first ${missingBytes} bytes`));
});

test("any part of a long log of both streams is exact", async (t) => {
  const { complete, output, result } = await start(t);
  await complete({ id: "j", source: "seq 300000 >&2; seq 600000; sleep 0.1; echo a >&2; sleep 0.1; echo b" });
  const [all, stdout] = [await output("j"), `${numbers(1, 600_000)}b\n`];
  const last = (text, lines) =>
    `${text
      .split("\n")
      .slice(-lines - 1)
      .join("\n")}`;
  for (const lines of [3, 20_000, 400_000, 700_000]) {
    for (const follow of [true, false])
      assert((await output("j", `?tail=${lines}&follow=${follow}`)) === last(all, lines));
    assert((await output("j", `?tail=${lines}&stream=stdout`)) === last(stdout, lines));
  }
  assert.equal(await output("j", "?tail=2&stream=stderr"), "300000\na\n");
  for (const from of [0, 5, 1_000_003, stdout.length - 21]) {
    const [rest, cut] = [stdout.slice(from), stdout.length - from - 20];
    const part = await result("j", `?maxOutputBytes=20&stdoutFrom=${from}`);
    assert.equal(part.stdout, `${rest.slice(0, 10).replace(/\n?$/, "\n")}[${cut} bytes left out]\n${rest.slice(-10)}`);
    assert.deepEqual([part.stdoutCutBytes, part.stdoutBytes], [cut, stdout.length]);
  }
  const { stdout: end, stderr, stdoutCutBytes } = await result("j", "?maxOutputBytes=20&tail=2");
  assert.deepEqual([end, stderr, stdoutCutBytes], ["600000\nb\n", "300000\na\n", stdout.length - 9]);
});

test("a control message with a wrong type names its field", async (t) => {
  const { daemon, begin } = await start(t);
  await begin({ id: "j", argv: ["cat"], terminal: { rows: 1, columns: 1 } });
  const socket = new WebSocket(`${daemon.url}/api/jobs/j/attach`);
  defer(t, () => socket.terminate());
  await once(socket, "message");
  const messages = on(socket, "message");
  for (const [control, cause] of [
    [{ type: "resize", rows: "9", columns: 1 }, /'rows'/],
    [{ type: "signal", signal: [] }, /'signal'/],
    [{ type: 7 }, /'type'/],
  ]) {
    socket.send(JSON.stringify(control));
    assert.match(JSON.parse((await messages.next()).value[0]).message, cause);
  }
});
