// The HTTP API: jobs, files and changes.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { on, once } from "node:events";
import { request } from "node:http";
import { describe, test } from "node:test";
import WebSocket from "ws";
import { Host } from "./support/host.ts";
import { connect, defer, isGvisor, needs, outputOf, startDaemon, until, within } from "./support/index.ts";
import { MIB, peakMemory } from "./support/usage.ts";
import { background, eachBackend } from "./support/workspaces.ts";

async function start(t, options) {
  const daemon = await startDaemon(t, { secret: "s3cret", ...options });
  const send = (line, body, headers) => {
    const [method, path] = line.split(" ");
    const isJson = body?.constructor === Object;
    return daemon.fetch(`/api${path}`, { method, headers, body: isJson ? JSON.stringify(body) : body, duplex: "half" });
  };
  const ok = async (...args) => {
    const answer = await send(...args);
    if (!answer.ok) assert.fail(`${args[0]}: ${await answer.text()}`);
    return answer;
  };
  const json = async (...args) => (await ok(...args)).json();
  const text = async (...args) => (await ok(...args)).text();
  const problem = async (...args) => {
    const answer = await send(...args);
    const { code, message } = await answer.json();
    assert(message, args[0]);
    return `${answer.status} ${code}`;
  };
  const ended = (id) => until(`the end of ${id}`, async () => (await json(`GET /jobs/${id}`)).exit);
  return { daemon, send, ok, json, text, problem, ended };
}

async function* sentEvents(answer) {
  assert.equal(answer.headers.get("content-type"), "text/event-stream");
  let rest = "";
  for await (const text of answer.body.pipeThrough(new TextDecoderStream())) {
    const blocks = (rest + text).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks) {
      const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: ?(.*)/, 2)));
      if (fields.event) yield { ...fields, data: JSON.parse(fields.data) };
    }
  }
}

/** fetch would resolve `..` itself. */
async function verbatim(daemon, method, path) {
  const options = { host: "127.0.0.1", port: daemon.port, method, path, headers: daemon.headers };
  const [answer] = await within(path, once(request(options).end(method === "PUT" ? "x" : ""), "response"));
  return answer.resume().statusCode;
}

describe("jobs", () => {
  test("argv or source, with a directory, variables and a report of the end", async (t) => {
    const { json, text, ended } = await start(t, { seed: "mkdir sub" });
    const argv = ["printf", "%s|", "a b", "$HOME", "é\n"];
    assert.equal(await text("POST /jobs?follow=output", { argv }), "a b|$HOME|é\n|");
    const source = 'basename "$PWD"; echo "$X" >&2; exit 3';
    const job = await json("POST /jobs", { source, cwd: "sub", env: { X: "y" } });
    const exit = await ended(job.id);
    assert.partialDeepStrictEqual(exit, { code: 3, reason: "exit", signal: null });
    assert(exit.peakMemoryBytes > 0 && exit.wallMs >= 0 && exit.cpuMs >= 0);
    assert.equal(await text(`GET /jobs/${job.id}/output?stream=stdout`), "sub\n");
    assert.equal(await text(`GET /jobs/${job.id}/output?stream=stderr`), "y\n");
    assert.partialDeepStrictEqual((await json("GET /jobs")).jobs, [{ argv }, { id: job.id, source, state: "ended" }]);
  });

  test("each way to end has its reason", async (t) => {
    const { json, ok, ended } = await start(t);
    const end = async (job) => ended((await json("POST /jobs", job)).id);
    assert.partialDeepStrictEqual(await end({ argv: ["no-such-program"] }), { code: 127, reason: "not_started" });
    assert.partialDeepStrictEqual(await end({ source: "sleep 600", timeoutMs: 50 }), { code: 143, reason: "timeout" });
    await ok("POST /jobs", { id: "s", argv: ["sleep", "600"] });
    await ok("POST /jobs/s/signal", { signal: "usr1" });
    assert.partialDeepStrictEqual(await ended("s"), { code: 138, reason: "signal", signal: "SIGUSR1" });
  });

  test("stdin is written and closed, and events resume by seq", async (t) => {
    const { ok, problem } = await start(t);
    const events = sentEvents(await ok("POST /jobs?follow=events", { id: "cat", argv: ["cat"], stdin: true }));
    for (const [index, word] of ["one", "two"].entries()) {
      await ok("POST /jobs/cat/stdin", word);
      const expected = { id: String(index + 1), event: "stdout", data: { base64: btoa(word) } };
      assert.deepEqual((await events.next()).value, expected);
    }
    await ok("DELETE /jobs/cat/stdin");
    assert.partialDeepStrictEqual(await Array.fromAsync(events), [{ id: "3", event: "exit", data: { code: 0 } }]);
    const ids = async (...args) => (await Array.fromAsync(sentEvents(await ok(...args)))).map(({ id }) => id);
    assert.deepEqual(await ids("GET /jobs/cat/events?after=1"), ["2", "3"]);
    assert.deepEqual(await ids("GET /jobs/cat/events?after=1", undefined, { "last-event-id": "2" }), ["3"]);
    assert.match(await problem("POST /jobs/cat/stdin", "late"), /^409 (job_ended|stdin_closed)$/);
  });

  test("a job is the same through RPC", async (t) => {
    const { daemon, ok, json } = await start(t);
    const { shell } = await connect(t, daemon);
    const id = "a/b ?é";
    const { events } = await shell.exec({ id, source: "sleep 600" });
    await ok(`POST /jobs/${encodeURIComponent(id)}/signal`, { signal: "SIGKILL" });
    assert.equal((await outputOf(events)).code, 137);
    const job = await json("POST /jobs", { source: "echo hi" });
    assert.equal((await outputOf((await shell.getExec({ id: job.id })).events)).stdout, "hi\n");
    await ok(`DELETE /jobs/${job.id}`);
    await assert.rejects(async () => shell.getExec({ id: job.id }), { code: "ENOENT" });
  });

  test("a WebSocket attaches to a terminal", async (t) => {
    const { daemon, ok } = await start(t);
    const source = "stty -echo; while stty size; read line; do :; done";
    await ok("POST /jobs", { id: "t", source, terminal: { rows: 10, columns: 20 } });
    const socket = new WebSocket(`${daemon.url}/api/jobs/t/attach`, { headers: daemon.headers });
    defer(t, () => socket.terminate());
    const messages = on(socket, "message");
    const next = async () => (await within("a message", messages.next())).value[0];
    const line = async (text = "") => (text.endsWith("\n") ? text : line(text + (await next()).subarray(9)));
    assert.partialDeepStrictEqual(JSON.parse(await next()), { type: "job", id: "t", terminal: true });
    assert.equal(await line(), "10 20\r\n");
    socket.send(JSON.stringify({ type: "resize", rows: 30, columns: 40 }));
    socket.send(Buffer.from("\r"));
    assert.equal(await line(), "30 40\r\n");
    await ok("PUT /jobs/t/terminal", { rows: 50, columns: 60 });
    await ok("POST /jobs/t/stdin", "\r");
    assert.equal(await line(), "50 60\r\n");
    socket.send("nonsense");
    assert.partialDeepStrictEqual(JSON.parse(await next()), { type: "error", code: "invalid_request" });
    socket.send(JSON.stringify({ type: "signal", signal: "KILL" }));
    assert.partialDeepStrictEqual(JSON.parse(await next()), { type: "exit", code: 137 });
  });

  test("errors are JSON with a code", async (t) => {
    const { ok, problem, ended } = await start(t, { env: { EXEC_LOG_MAX_BYTES: "1000" } });
    await ok("POST /jobs", { id: "busy", argv: ["sleep", "600"] });
    for (const [expected, ...args] of [
      ["401 unauthorized", "GET /jobs", undefined, { authorization: "Bearer wrong" }],
      ["404 not_found", "GET /jobs/nobody"],
      ["404 not_found", "GET /jobs/busy/nothing"],
      ["405 method_not_allowed", "PATCH /jobs"],
      ["409 job_running", "POST /jobs", { id: "busy", source: "" }],
      ["409 no_stdin", "POST /jobs/busy/stdin", ""],
      ["409 no_terminal", "PUT /jobs/busy/terminal", { rows: 1, columns: 1 }],
      ...[
        ...["", "null", "[]", {}, { argv: [] }, { argv: ["a"], source: "b" }].map((body) => ["POST /jobs", body]),
        ["POST /jobs", { source: "", timeout: 5 }],
        ["POST /jobs", { source: "", limits: { cpuWeight: 0 } }],
        ["POST /jobs?follow=nothing", { source: "" }],
        ["POST /jobs/busy/signal", { signal: "SIGNOTHING" }],
        ["GET /jobs/busy/events?after=-1"],
        ["GET /jobs/busy/attach"],
        ["GET /jobs/%ff"],
      ].map((args) => ["400 invalid_request", ...args]),
    ]) {
      assert.equal(await problem(...args), expected, JSON.stringify(args));
    }
    await ok("POST /jobs", { id: "loud", source: "seq 3000000" });
    await ended("loud");
    const [event] = await Array.fromAsync(sentEvents(await ok("GET /jobs/loud/events?after=0")));
    assert.partialDeepStrictEqual(event, { event: "error", data: { code: "output_gone" } });
  });
});

eachBackend((backend) => {
  test("files are written, read in ranges, listed and removed", async (t) => {
    const { daemon, send, ok, json, text, problem } = await start(t, { backend });
    const name = "a/b %é?.html";
    const url = `/files/a/${encodeURIComponent(name.slice(2))}`;
    const info = await json(`PUT ${url}?mode=750&mtimeMs=1700000000123`, "0123456789");
    assert.partialDeepStrictEqual(info, { kind: "file", mode: "750", size: 10, mtimeMs: 1700000000123 });
    assert.equal(await daemon.sh(`cat '${name}'; stat -c %a '${name}'`), "0123456789750\n");
    assert.partialDeepStrictEqual(Object.fromEntries((await ok(`HEAD ${url}`)).headers), {
      "content-length": "10",
      "content-type": "application/octet-stream",
      "content-disposition": "attachment",
      "x-content-type-options": "nosniff",
    });
    for (const [range, ...expected] of [
      ["2-4", 206, "bytes 2-4/10", "234"],
      ["8-", 206, "bytes 8-9/10", "89"],
      ["8-99", 206, "bytes 8-9/10", "89"],
      ["-3", 206, "bytes 7-9/10", "789"],
      ["-99", 206, "bytes 0-9/10", "0123456789"],
      ["4-2", 200, null, "0123456789"],
      ["0-1,3-4", 200, null, "0123456789"],
    ]) {
      const answer = await send(`GET ${url}`, undefined, { range: `bytes=${range}` });
      assert.deepEqual([answer.status, answer.headers.get("content-range"), await answer.text()], expected, range);
    }
    assert.equal(await problem(`GET ${url}`, undefined, { range: "bytes=10-" }), "416 range_not_satisfiable");

    await ok("PUT /files/a/empty");
    assert.equal(await text("GET /files/a/empty"), "");
    await ok("PUT /files/a/link?kind=symlink&target=empty");
    await ok("PUT /files/a/dir?kind=dir");
    const entries = [info, { name: "dir", kind: "dir" }, { name: "empty" }, { name: "link", target: "empty" }];
    assert.partialDeepStrictEqual(await json("GET /files/a/"), { entries });
    assert.deepEqual(await json("GET /files/a/dir"), { entries: [] });
    assert.partialDeepStrictEqual(await json("GET /files"), { entries: [{ name: "a" }] });
    assert.deepEqual(await json(`GET ${url}?stat=true`), info);

    assert.equal(await problem("PUT /files/a", "x"), "409 conflict");
    assert.equal(await problem("PUT /files/x?mode=9", "x"), "400 invalid_request");
    assert.equal(await problem("DELETE /files/a"), "409 conflict");
    await ok("DELETE /files/a?recursive=true");
    assert.equal(await problem(`GET ${url}`), "404 not_found");
    assert.equal(await daemon.sh("ls -A"), "");
  });

  test("no path or symlink leads outside the workspace", async (t) => {
    const { daemon } = await start(t, { backend });
    await daemon.sh('echo private > ../tmp/outside; ln -s "$TMPDIR" dir; ln -s ../tmp/outside link; mkfifo fifo');
    const outside = [
      "../tmp/outside",
      "%2e%2e%2ftmp%2foutside",
      `${daemon.tmp}/outside`,
      "dir/outside",
      "a%00b",
      "%ff",
    ];
    for (const path of outside) {
      for (const method of ["GET", "PUT", "DELETE"]) {
        const status = await verbatim(daemon, method, `/api/files/${path}`);
        assert([400, 404, 409].includes(status), `${method} ${path} gave ${status}`);
      }
    }
    for (const path of ["link", "fifo"]) assert.equal(await verbatim(daemon, "GET", `/api/files/${path}`), 409);
    assert.equal(await verbatim(daemon, "PUT", "/api/files/link"), 200);
    assert.equal(await verbatim(daemon, "DELETE", "/api/files/dir?recursive=true"), 204);
    assert.equal(await daemon.sh("cat ../tmp/outside link"), "private\nx");
  });

  test("a write takes effect whole or not at all, in flat memory", async (t) => {
    const { daemon, ok, text } = await start(t, { backend, seed: "echo old > f" });
    const upload = request(`${daemon.url}/api/files/f`, { method: "PUT", headers: daemon.headers });
    await new Promise((done) => upload.on("error", () => {}).write(Buffer.alloc(16 * MIB), done));
    assert.equal(await daemon.sh("cat f; ls -A"), "old\nf\n");
    upload.destroy();
    assert.equal(await text("GET /files/f"), "old\n");

    const piece = randomBytes(MIB);
    await ok("PUT /files/f", ReadableStream.from(Array(128).fill(piece)));
    const bytes = Buffer.from(await (await ok("GET /files/f")).arrayBuffer());
    assert(bytes.equals(Buffer.concat(Array(128).fill(piece))));
    // gVisor does not tell the peak.
    assert(isGvisor || peakMemory(await daemon.workerPid("rpcd")) < 48 * MIB);
  });

  test("writes reach the host and wake watchers", needs("inotifywait"), async (t) => {
    const { daemon, ok } = await start(t, { backend });
    const host = new Host(t, daemon);
    await host.sh("echo 1 > gone; touch watched");
    await background(daemon, 'inotifywait -qm --format %f -e create,moved_to,delete,attrib . > "$TMPDIR/seen"');
    await until("the watcher", () => daemon.sh('touch watched; grep watched "$TMPDIR/seen"'));
    await ok("PUT /files/new", "content");
    await ok("DELETE /files/gone");
    await until("its events", () => daemon.sh('grep -x new "$TMPDIR/seen"; grep -x gone "$TMPDIR/seen"'));
    await host.pull();
    assert.equal(await host.read("new"), "content");
    await host.assertInSync();
  });

  test("changes stream, outlast mountd, and resume from a cursor", async (t) => {
    const { daemon, ok } = await start(t, { backend });
    const upTo = async (events, path) => {
      const seen = new Map();
      for (;;) {
        const { id, data } = (await events.next()).value;
        for (const change of data.paths) seen.set(change.path, change.kind);
        if (seen.has(path)) return { cursor: id, seen };
      }
    };
    const events = sentEvents(await ok("GET /changes"));
    await daemon.sh("mkdir d; echo 1 > d/first");
    const { cursor, seen } = await upTo(events, "d/first");
    assert.equal(seen.get("d/first"), "file");
    await daemon.killWorker("mountd");
    await ok("PUT /files/second", "2");
    await upTo(events, "second");
    await events.return();

    await daemon.sh("rm second; ln -s d last");
    const resumed = sentEvents(await ok(`GET /changes?after=${cursor}`));
    const later = (await upTo(resumed, "last")).seen;
    assert.deepEqual([later.get("second"), later.get("last")], [null, "symlink"]);
    await resumed.return();
  });
});

test("a write that would not do what was meant is refused", async (t) => {
  const { daemon, problem, ok } = await start(t, { seed: "echo whole > f" });
  assert.equal(await problem("PUT /files/f", "le", { "content-range": "bytes 3-4/5" }), "400 invalid_request");
  assert.equal(await problem("PUT /files/new/", "x"), "400 invalid_request");
  assert.equal(await verbatim(daemon, "PUT", "/api/files/nope/../f"), 400);
  await ok("PUT /files/dir/?kind=dir");
  assert.equal(await daemon.sh("ls -F; cat f"), "dir/\nf\nwhole\n");
});

test("events past the exit tell an EventSource to stop", async (t) => {
  const { ok, problem } = await start(t);
  const events = await Array.fromAsync(sentEvents(await ok("POST /jobs?follow=events", { id: "j", source: "echo" })));
  const statuses = events.map(
    async ({ id }) => (await ok("GET /jobs/j/events", undefined, { "last-event-id": id })).status,
  );
  assert.deepEqual(await Promise.all(statuses), [200, 204]);
  assert.equal(await problem("POST /jobs/j/stdin", Buffer.alloc(20 * MIB)), "409 job_ended");
});
