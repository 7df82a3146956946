// The HTTP routes that hosts use, who may use them, and what bad requests do.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createConnection } from "node:net";
import { test } from "node:test";
import { asUser, connect, defer, NOBODY, needs, run, startDaemon, until, within } from "./support/index.ts";
import { heap, MIB } from "./support/usage.ts";

const SECRET = "s3cret";
const TOKEN = `Authorization: Bearer ${SECRET}`;
const HANDSHAKE = {
  Connection: "Upgrade",
  Upgrade: "websocket",
  "Sec-WebSocket-Version": "13",
  "Sec-WebSocket-Key": "dGhlIHNhbXBsZSBub25jZQ==",
};

function dial(t, daemon) {
  const socket = createConnection(daemon.port, "127.0.0.1").on("error", () => {});
  defer(t, () => socket.destroy());
  return socket;
}

/** Sends bytes as they are. Resolves at the close, or at a 101. */
function exchange(t, daemon, bytes) {
  const socket = dial(t, daemon).setEncoding("latin1");
  socket.write(bytes);
  let text = "";
  const done = new Promise((resolve) => {
    socket.on("close", resolve).on("data", (data) => {
      text += data;
      if (/^HTTP\/1.1 101.*\r\n\r\n/s.test(text)) resolve();
    });
  });
  return within("an answer", done).then(() => {
    const [head, body] = text.split("\r\n\r\n");
    const [first, ...lines] = head.split("\r\n");
    return {
      status: Number(first.split(" ")[1]),
      headers: new Headers(lines.map((line) => line.split(/: (.*)/, 2))),
      body,
    };
  });
}

function request(t, daemon, line, ...headers) {
  const host = headers.some((header) => header.startsWith("Host:")) ? [] : ["Host: localhost"];
  return exchange(t, daemon, [`${line} HTTP/1.1`, ...host, ...headers, "Connection: close", "", ""].join("\r\n"));
}

function upgrade(t, daemon, line, changes = {}, ...more) {
  const headers = Object.entries({ ...HANDSHAKE, ...changes }).filter(([, value]) => value !== undefined);
  return request(t, daemon, line, ...headers.map((pair) => pair.join(": ")), ...more);
}

test("each route gives its answer, tried in order", async (t) => {
  const daemon = await startDaemon(t);
  for (const [line, status, body, allow = null] of [
    ["GET /health?x=1", 200, "ok\n"],
    ["HEAD /health", 200, ""],
    ["GET /", 200, "{}"],
    ["GET /api", 400, "/api requires a websocket upgrade\n"],
    ["DELETE /api", 400, "/api requires a websocket upgrade\n"],
    ["GET /connect", 405, "method not allowed\n", "POST"],
    ["GET /__computerd/checkpoint", 405, "method not allowed\n", "POST"],
    ["POST /health", 405, "method not allowed\n", "GET, HEAD"],
    ["PUT /nothing", 405, "method not allowed\n", "GET, HEAD"],
    ["GET /__computerd/stubs", 404, "stub tracking disabled (set CAPNWEB_TRACK_STUBS=1)\n"],
    ["GET /health/", 404, "not found\n"],
    ["GET /api/nothing", 404, "not found\n"],
    ["HEAD /nothing", 404, ""],
  ]) {
    const { headers, ...answer } = await request(t, daemon, line);
    assert.deepEqual({ ...answer, allow: headers.get("allow") }, { status, body, allow }, line);
    assert.equal(headers.get("content-type"), `${body === "{}" ? "application/json" : "text/plain"}; charset=utf-8`);
    if (body) assert.equal(headers.get("content-length"), String(body.length), line);
  }
});

test("info, watermarks, stats and checkpoint describe the daemon", async (t) => {
  const daemon = await startDaemon(t, { env: { MOUNT_IGNORE: "**/node_modules, !**/node_modules/.bin" } });
  const info = await daemon.info();
  assert.partialDeepStrictEqual(info, {
    backend: { kind: "shim" },
    mountPoint: daemon.mount,
    port: daemon.port,
    fuseActive: false,
    store: { kind: "file" },
    ignore: { supported: true, enabled: true, ineffectiveExclusions: ["!**/node_modules/.bin"] },
  });
  assert.deepEqual(info.ignore.patterns, ["**/node_modules", "!**/node_modules/.bin"]);
  assert.deepEqual(Object.keys(info.workers).sort(), ["execd", "mountd", "rpcd"]);
  await until("a fresh store", async () => (await daemon.info()).store.fresh);

  const marks = await (await connect(t, daemon)).sync.watermarks({ settle: true });
  assert.deepEqual(await (await daemon.fetch("/api/watermarks")).json(), { ...marks });
  const figures = Object.values(await daemon.stats());
  assert(figures.length > 0 && figures.every(Number.isInteger));
  const checkpoint = await (await daemon.fetch("/__computerd/checkpoint", { method: "POST" })).json();
  assert.deepEqual(Object.keys(checkpoint).sort(), ["durationMs", "sizeBytes", "walFrames"]);
  assert(checkpoint.sizeBytes > 0);

  await daemon.restart({ COMPUTERD_DB: "memory", MOUNT_IGNORE: undefined });
  assert.partialDeepStrictEqual(await daemon.info(), { store: { kind: "memory" }, ignore: { enabled: false } });
});

test("metrics count by worker", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET });
  await daemon.killWorker("execd");
  await (await connect(t, daemon)).shell.exec({ source: "sleep 600" });
  assert.equal((await request(t, daemon, "GET /__computerd/metrics")).status, 401);
  const page = await until("the figures of mountd and execd", async () => {
    const text = await (await daemon.fetch("/__computerd/metrics")).text();
    return !/^computerd_responding.* 0$/m.test(text) && text;
  });
  const lines = page.trimEnd().split("\n");
  for (const line of lines)
    assert.match(line, /^(# TYPE \w+ (counter|gauge|histogram)|\w+\{(\w+="[^"]*",?)+\} [\d.]+)$/);
  const types = lines.filter((line) => line.startsWith("#"));
  assert.equal(new Set(types).size, types.length);
  for (const line of [
    'computerd_worker_restarts_total{worker="execd"} 1',
    'computerd_worker_restarts_total{worker="rpcd"} 0',
    'computerd_jobs_running{worker="execd"} 1',
    'computerd_rpc_sessions{worker="rpcd"} 1',
    'computerd_rpc_calls_total{worker="rpcd"} 1',
    'computerd_http_refused_requests_total{worker="rpcd"} 1',
  ]) {
    assert(lines.includes(line), `${line} is not in:\n${page}`);
  }
});

test("with a secret, all but /health needs it, before any routing", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET });
  assert.equal((await request(t, daemon, "GET /health")).status, 200);
  for (const line of ["GET /", "GET /api", "GET //", "PUT /nothing", "POST /connect", "GET /health/../"]) {
    const { status, headers, body } = await request(t, daemon, line);
    assert.deepEqual([status, headers.get("www-authenticate"), body], [401, "Bearer", "unauthorized\n"], line);
  }
  for (const [value, status] of [
    [`bEARER    ${SECRET}  `, 200],
    [`Bearer ${SECRET}x`, 401],
    [`Bearer ${SECRET.slice(0, -1)}`, 401],
    [`Bearer ${SECRET.toUpperCase()}`, 401],
    [`Basic ${SECRET}`, 401],
    [SECRET, 401],
    ["Bearer", 401],
  ]) {
    assert.equal((await request(t, daemon, "GET /", `Authorization: ${value}`)).status, status, value);
  }
  for (const path of ["/api", "/health"]) {
    assert.partialDeepStrictEqual(await upgrade(t, daemon, `GET ${path}`), { status: 401, body: "" });
  }
  assert.equal((await request(t, daemon, "GET /", TOKEN, "Host: example.com", "Origin: null")).status, 200);
  assert(!daemon.log.includes(SECRET));
});

test("without a secret, web pages are kept out", async (t) => {
  const daemon = await startDaemon(t);
  const status = async (...headers) => (await request(t, daemon, "GET /", ...headers)).status;
  for (const host of ["LocalHost:1", "127.0.0.1", "[::1]:80"]) assert.equal(await status(`Host: ${host}`), 200, host);
  for (const host of ["example.com", "localhost.example.com", "sandbox"]) {
    assert.equal(await status(`Host: ${host}`), 403, host);
  }
  assert.equal(await status("Origin: http://localhost"), 200);
  for (const origin of ["http://example.com", "http://localhost:3000", "null"]) {
    assert.equal(await status(`Origin: ${origin}`), 403, origin);
    assert.equal((await upgrade(t, daemon, "GET /api", { Origin: origin })).status, 403, origin);
  }
  assert.equal((await request(t, daemon, "GET /health", "Host: example.com")).status, 200);

  await daemon.restart({ ALLOW_UNAUTHENTICATED: "1" });
  assert.deepEqual([await status("Host: sandbox:8080"), await status("Host: example.com")], [200, 403]);
});

test("without a secret, other users are kept out", needs("root", "curl"), async (t) => {
  const daemon = await startDaemon(t);
  const curl = (path) => `curl -sS --noproxy '*' -w '%{http_code}' ${daemon.url}${path}`;
  const stranger = async (path) => (await run([...asUser(NOBODY), "sh", "-c", curl(path)])).stdout;
  assert.match(await stranger("/"), /^forbidden: uid 65534 .*\n403$/);
  assert.equal(await stranger("/health"), "ok\n200");
  assert.equal(await daemon.sh(curl("/")), "{}200");
  await daemon.restart({ ALLOW_UNAUTHENTICATED: "1" });
  assert.equal(await stranger("/"), "{}200");
});

test("the WebSocket handshake", async (t) => {
  const daemon = await startDaemon(t);
  const accepted = await upgrade(t, daemon, "GET /api?x", { Upgrade: "WebSocket", Connection: "keep-alive, upgrade" });
  assert.equal(accepted.status, 101);
  assert.equal(accepted.headers.get("sec-websocket-accept"), "s3pPLMBiTxaQ9kYGzzhZRbK+xOo=");
  const version = "Sec-WebSocket-Version";
  for (const [line, changes, status, versions = null, more = []] of [
    ["GET /api", { [version]: "8" }, 101],
    ["GET /health", {}, 404],
    ["GET /api", { [version]: "12" }, 426, "13, 8"],
    ["GET /api", { [version]: undefined }, 400, "13, 8"],
    ["GET /api", { [version]: "x" }, 400, "13, 8"],
    ["GET /api", {}, 400, "13, 8", [`${version}: 13`]],
    ["POST /api", {}, 405],
    ["GET /api", { "Sec-WebSocket-Key": "short" }, 400],
    ["GET /api", { Upgrade: "h2c" }, 400],
    ["GET /health", { Upgrade: "h2c" }, 200],
  ]) {
    const answer = await upgrade(t, daemon, line, changes, ...more);
    assert.deepEqual([answer.status, answer.headers.get(version)], [status, versions], JSON.stringify([line, changes]));
  }
});

test("a malformed request ends only its own connection", async (t) => {
  const daemon = await startDaemon(t);
  const client = await connect(t, daemon);
  const post = "POST /connect HTTP/1.1\r\nConnection: close\r\n";
  for (const bytes of [
    "\0\xff\r\n\r\n",
    "GET / HTTP/9.9\r\n\r\n",
    "GET // HTTP/1.0\r\n\r\n",
    "GET /%zz%00 HTTP/1.0\r\n\r\n",
    "OPTIONS * HTTP/1.0\r\n\r\n",
    "GET / HTTP/1.1\r\nno colon\r\n\r\n",
    "GET / HTTP/1.0\r\nHost: \xff\r\n\r\n",
    `GET / HTTP/1.1\r\n${"X: y\r\n".repeat(1000)}\r\n`,
    `${post}Content-Length: -1\r\n\r\n`,
    `${post}Content-Length: 4\r\n\r\nnull`,
    `${post}Transfer-Encoding: chunked\r\n\r\nzz\r\n`,
  ]) {
    const { status } = await exchange(t, daemon, bytes);
    assert(status >= 400 && status < 500, `${JSON.stringify(bytes.slice(0, 80))} gave ${status}`);
  }
  // The reset that follows an unread head may overtake the 431.
  assert.notEqual((await request(t, daemon, "GET /", `X: ${"y".repeat(100_000)}`)).status, 200);
  assert.equal((await client.exec("echo fine")).stdout, "fine\n");
  assert.equal((await daemon.info()).workers.rpcd.restarts, 0);
});

test("idle and slow connections do not starve a host", async (t) => {
  const daemon = await startDaemon(t, { secret: SECRET, wrapper: ["prlimit", "--nofile=512"] });
  const earlier = await connect(t, daemon);
  const kept = dial(t, daemon);
  kept.write(`GET / HTTP/1.1\r\n${TOKEN}\r\n\r\n`);
  await within("the first answer", once(kept, "data"));

  const openings = ["", `GET / HTTP/1.1\r\nX: ${"y".repeat(30_000)}`, "GET /health HTTP/1.1\r\n\r\n"];
  const strangers = [];
  for (let i = 0; i < 700; i++) {
    const socket = dial(t, daemon).resume();
    socket.write(openings[i % openings.length]);
    strangers.push(socket);
    await within("a connection", once(socket, "connect"));
  }
  assert.equal((await (await connect(t, daemon)).exec("echo new")).stdout, "new\n");
  assert.equal((await earlier.exec("echo old")).stdout, "old\n");
  kept.write(`GET / HTTP/1.1\r\n${TOKEN}\r\n\r\n`);
  assert.match(String(await within("the second answer", once(kept, "data"))), /^HTTP\/1.1 200/);
  await until("the oldest to be closed", () => strangers.filter((socket) => !socket.closed).length <= 256);
  assert(heap(await daemon.workerPid("rpcd")) < 32 * MIB);
});
