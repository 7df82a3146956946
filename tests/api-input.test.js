// What a request to the HTTP API says is honoured or refused, never ignored.

import assert from "node:assert/strict";
import { once } from "node:events";
import { mkdirSync, readdirSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { BINARY, connect, defer, needs, run, scratch, startDaemon, until, within } from "./support/index.ts";
import { begin, outcome, send } from "./support/requests.ts";
import { MIB } from "./support/usage.ts";
import { eachBackend } from "./support/workspaces.ts";

const FAILED = /^412 precondition_failed/;
const etagOf = async (...request) => (await send(...request)).headers.get("etag");

eachBackend((backend) => {
  test("a change is made only if its precondition holds", async (t) => {
    const daemon = await startDaemon(t, { backend, seed: "echo old > f" });
    const etag = await etagOf(daemon, "HEAD /files/f");
    for (const headers of [
      { "if-none-match": "*" },
      { "if-none-match": `"other", W/${etag}` },
      { "if-match": '"other"' },
      { "if-match": `W/${etag}` },
      { "if-unmodified-since": "Sun, 06 Nov 1994 08:49:37 GMT" },
    ]) {
      assert.match(await outcome(daemon, "PUT /files/f", "new", headers), FAILED);
      assert.match(await outcome(daemon, "PUT /files/f?kind=symlink&target=x", "", headers), FAILED);
      assert.match(await outcome(daemon, "DELETE /files/f", undefined, headers), FAILED);
    }
    assert.match(await outcome(daemon, "PUT /files/d/missing", "new", { "if-match": "*" }), FAILED);
    assert.match(await outcome(daemon, "PUT /files/f", "new", { "if-none-match": "" }), /^400.*If-None-Match/);
    assert.match(await outcome(daemon, "PUT /files/f", "new", { "if-unmodified-since": "now" }), /^400.*If-Unmod/);
    assert.equal(await daemon.sh("ls -A; cat f"), "f\nold\n");

    const written = await send(daemon, "PUT /files/f", "new\n", { "if-match": `"other", ${etag}` });
    const next = (await written.json()).etag;
    assert.deepEqual([written.headers.get("etag"), await etagOf(daemon, "GET /files/f")], [next, next]);
    assert.notEqual(next, etag);
    assert.equal(await outcome(daemon, "PUT /files/g", "g", { "if-none-match": "*" }), "200");
    assert.equal(await outcome(daemon, "DELETE /files/f", undefined, { "if-match": next.slice(1, -1) }), "204");
    assert.equal(await daemon.sh("ls -A"), "g\n");
  });

  test("a precondition is checked when the file takes its place", async (t) => {
    const daemon = await startDaemon(t, { backend, seed: "echo old > f" });
    const headers = [`If-Match: ${await etagOf(daemon, "HEAD /files/f")}`, `Content-Length: ${32 * MIB + 1}`];
    const upload = (await begin(t, daemon, "PUT /files/f", headers)).listen();
    // More than the buffers hold, so mountd has begun.
    await within("the upload", new Promise((done) => upload.socket.write(Buffer.alloc(32 * MIB), done)));
    await daemon.sh("echo edit >> f");
    upload.socket.write("x");
    assert.match(await until("the answer", upload.text), /^HTTP\/1.1 412/);
    assert.equal(await daemon.sh("cat f"), "old\nedit\n");

    const racers = Array.from({ length: 20 }, (_, i) =>
      outcome(daemon, "PUT /files/lock", `${i}`, { "if-none-match": "*" }),
    );
    const outcomes = await Promise.all(racers);
    assert.deepEqual(
      outcomes.filter((line) => !FAILED.test(line)),
      ["200"],
    );
    assert.equal(await daemon.sh("cat lock"), String(outcomes.indexOf("200")));
  });
});

test("a read can depend on the ETag", async (t) => {
  const daemon = await startDaemon(t, { seed: "printf 0123456789 > f" });
  const etag = await etagOf(daemon, "GET /files/f");
  const read = async (headers) => {
    const answer = await send(daemon, "GET /files/f", undefined, headers);
    return [answer.status, await answer.text()];
  };
  const resume = { range: "bytes=8-", "if-range": etag };
  assert.deepEqual(await read({ "if-none-match": etag }), [304, ""]);
  assert.deepEqual(await read(resume), [206, "89"]);
  const directory = { "if-none-match": await etagOf(daemon, "GET /files?stat=true") };
  await daemon.sh("printf a >> f");
  assert.deepEqual(await read({ "if-none-match": etag }), [200, "0123456789a"]);
  assert.deepEqual(await read(resume), [200, "0123456789a"]);
  assert.equal((await read({ "if-match": etag }))[0], 412);
  assert.equal(await outcome(daemon, "GET /files", undefined, directory), "200");
});

test("a form or a compressed body is not stored", needs("curl"), async (t) => {
  const daemon = await startDaemon(t, { seed: "head -c 3000000 /dev/zero > a" });
  const curl = `curl -sS --noproxy '*' -w '%{http_code}' -X PUT -F file=@a ${daemon.url}/api/files/b`;
  assert.match(await daemon.sh(curl), /unsupported_media_type.*curl -T.*415$/);
  assert.match(await outcome(daemon, "PUT /files/b", "x", { "content-encoding": "gzip" }), /^415.*Content-Encoding/);
  assert.equal(await daemon.sh("ls -A"), "a\n");
});

test("switches and times are read as people write them", async (t) => {
  const daemon = await startDaemon(t, { seed: "mkdir d; touch d/f" });
  assert.equal((await (await send(daemon, "GET /files/d?stat=1")).json()).kind, "dir");
  assert.match(await outcome(daemon, "DELETE /files/d?recursive=No"), /^409/);
  assert.match(await outcome(daemon, "DELETE /files/d?recursive="), /^400.*recursive/);
  assert.equal(await outcome(daemon, "DELETE /files/d?recursive=True"), "204");
  assert.equal((await (await send(daemon, "PUT /files/f?mtimeMs=1700000000123.75")).json()).mtimeMs, 1700000000123);
  assert.equal(await outcome(daemon, "POST /jobs", '\ufeff{"source": "true"}'), "201");
});

test("a refusal names the field", async (t) => {
  const daemon = await startDaemon(t);
  for (const [line, body, named] of [
    ["POST /jobs", '{"source": 1}', "'source'"],
    ["POST /jobs", '{"argv": ["ls", 1]}', "'argv[1]'"],
    ["POST /jobs", '{"source": "true", "terminal": {"rows": [], "columns": 1}}', "'terminal.rows'"],
    ["POST /jobs", '{"source": "true"} x', "trailing"],
    ["POST /jobs/j/signal", '{"signal": true}', "'signal'"],
    ["PUT /jobs/j/terminal", '{"rows": 1, "columns": "wide"}', "'columns'"],
    ["POST /jobs/j/signal?signal=KILL", '{"signal": "INT"}', "'signal'"],
    ["GET /jobs?state=running", undefined, "'state'"],
    ["PUT /files/f?kind=symlink&target=", "", "'target'"],
    ["PUT /files/f?kind=symlink", "", "'target'"],
    ["PUT /files/f?target=x", "", "'target'"],
    ["PUT /files/f?kind=symlink&target=x&mode=600", "", "'mode'"],
    ["PUT /files/f?mtimeMs=NaN", "", "'mtimeMs'"],
    ["PUT /files/f?kind=dir", "bytes", "body"],
  ]) {
    const refusal = await outcome(daemon, line, body);
    assert(refusal.startsWith("400 invalid_request") && refusal.includes(named), `${line}: ${refusal}`);
  }
  assert.equal(await daemon.sh("ls -A"), "");
});

test("changes are not resumed from a cursor that the index never gave", async (t) => {
  const daemon = await startDaemon(t);
  const answer = await send(daemon, `GET /changes?after=${2 ** 52}`);
  assert.equal(answer.status, 410);
  assert.equal((await answer.json()).code, "cursor_gone");
});

test("streams and sessions are told when the daemon stops", async (t) => {
  const daemon = await startDaemon(t);
  const streams = [
    await send(daemon, "GET /changes"),
    await send(daemon, "POST /jobs?follow=events", '{"source": "sleep 600"}'),
  ];
  const texts = Promise.all(streams.map((answer) => answer.text()));
  const closed = once((await connect(t, daemon)).socket, "close");
  await daemon.stop();
  for (const text of await texts) assert.match(text, /event: error\ndata: \{"code":"stopping".*\n\n$/);
  assert.deepEqual((await closed).map(String), ["1001", "the daemon is stopping"]);
});

test("cp does not store the listing of a file that became a directory", async (t) => {
  const file = { name: "f", kind: "file", mode: "644", size: 1, mtimeMs: 0 };
  const server = createServer(({ url }, response) => {
    response.setHeader("content-type", "application/json");
    response.end(JSON.stringify(url.includes("stat") ? file : { entries: [] }));
  }).listen(0, "127.0.0.1");
  defer(t, () => server.close());
  await once(server, "listening");
  const cwd = `${scratch(t)}/to`;
  mkdirSync(cwd);
  const { code, stderr } = await run([BINARY, "cp", "--port", String(server.address().port), ":f", "."], {
    cwd,
    env: {},
  });
  assert.deepEqual([code === 0, readdirSync(cwd)], [false, []]);
  assert.match(stderr, /became a directory/);
});
