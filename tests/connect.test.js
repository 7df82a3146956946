// POST /connect: the daemon dials a host that the test runs on loopback.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import * as http from "node:http";
import * as https from "node:https";
import { join } from "node:path";
import { test } from "node:test";
import { WebSocketServer } from "ws";
import { Host } from "./support/host.ts";
import { connect, defer, needs, scratch, session, sh, startDaemon, within } from "./support/index.ts";

/** `health` answers probes; `upgrade` takes the place of a proper handshake. */
async function startHost(t, { tls, health = (_, response) => response.end(), upgrade } = {}) {
  const server = (tls ? https.createServer(tls, health) : http.createServer(health)).listen(0, "127.0.0.1");
  server.on("connection", (socket) => defer(t, () => socket.destroy()));
  defer(t, () => server.close());
  const sockets = new WebSocketServer(upgrade ? { noServer: true } : { server });
  if (upgrade) server.on("upgrade", upgrade);
  await once(server, "listening");
  return {
    server,
    base: `${tls ? "https://localhost" : "http://127.0.0.1"}:${server.address().port}`,
    dialled: () => within("the dial", once(sockets, "connection")),
  };
}

async function post(daemon, body) {
  const json = typeof body === "string" ? body : JSON.stringify({ health: "/health", api: "/api", ...body });
  const answer = await daemon.fetch("/connect", { method: "POST", body: json });
  return [answer.status, await answer.text()];
}

async function dialBack(daemon, host) {
  const dialled = host.dialled();
  assert.equal((await post(daemon, { base: host.base }))[0], 200);
  return session((await dialled)[0]);
}

test("a bad body is refused with its first fault", async (t) => {
  const daemon = await startDaemon(t);
  const { base } = await startHost(t);
  const badBase = "'base' must be an http:// or https:// URL\n";
  for (const [body, text] of [
    ...["", "null", "[]", "7", { base: 1 }, { base: "ws://127.0.0.1" }, { base: "http://" }].map((b) => [b, badBase]),
    [{ base, health: "health", api: 1 }, "'health' must be an absolute path such as /health\n"],
    [{ base, health: "/a\r\nb" }, "'health' must be an absolute path such as /health\n"],
    [{ base, api: "//api" }, "'api' must be an absolute path such as /api\n"],
    [{ base, api: undefined }, "'api' must be an absolute path such as /api\n"],
    [{ base, healthTimeoutMs: "soon" }, "'healthTimeoutMs' must be a number\n"],
  ]) {
    assert.deepEqual(await post(daemon, body), [400, text], JSON.stringify(body));
  }
  assert.match((await post(daemon, "{")).join(" "), /^400 invalid JSON body: .+\n$/);
});

test("it probes without the secret until the host is healthy, then dials with it", async (t) => {
  const daemon = await startDaemon(t, { secret: "s3cret" });
  const probes = [];
  const host = await startHost(t, {
    health({ url, headers }, response) {
      probes.push([url, headers.authorization]);
      response.writeHead(probes.length < 3 ? 503 : 204).end();
    },
  });
  const dialled = host.dialled();
  const ws = `${host.base.replace("http", "ws")}/prefix/api`;
  assert.deepEqual(await post(daemon, { base: `${host.base}/prefix//`, healthTimeoutMs: 0 }), [
    200,
    `${JSON.stringify({ ok: true, ws })}\n`,
  ]);
  assert.deepEqual(probes, Array(3).fill(["/prefix/health", undefined]));
  const [socket, { url, headers }] = await dialled;
  assert.deepEqual([url, headers.authorization, headers.upgrade], ["/prefix/api", "Bearer s3cret", "websocket"]);
  const stdin = new Uint8Array(3_000_000).fill(97);
  assert.equal((await session(socket).exec("cat", { stdin })).stdout, "a".repeat(stdin.length));
});

test("a new /connect replaces the last, and nothing else", async (t) => {
  const daemon = await startDaemon(t);
  const [host, inbound] = [await startHost(t), await connect(t, daemon)];
  const first = await dialBack(daemon, host);
  await first.shell.exec({ id: "job", source: "until [ -e go ]; do sleep .02; done; exit 7" });
  const closed = once(first.socket, "close");
  const second = await dialBack(daemon, host);
  assert.deepEqual((await within("the close", closed)).map(String), ["1000", "replaced by new /connect"]);
  assert.equal((await inbound.exec("touch go")).code, 0);
  const events = await Array.fromAsync((await second.shell.getExec({ id: "job" })).events);
  assert.equal(events.at(-1).code, 7);
});

test("a host that is unhealthy or silent gets a 502, and the last connection stays", async (t) => {
  const daemon = await startDaemon(t);
  const client = await dialBack(daemon, await startHost(t));
  for (const [health, cause] of [
    [(_, response) => response.writeHead(500).end(), "status 500"],
    [() => {}, "no answer"],
  ]) {
    const { base } = await startHost(t, { health });
    const [status, text] = await post(daemon, { base, healthTimeoutMs: 2000 });
    assert.equal(status, 502);
    assert(text.startsWith(`readiness probe unreachable: ${base}/health not healthy within 2000ms: ${cause}`), text);
  }
  assert.equal((await client.exec("true")).code, 0);
});

test("a dial that is stuck or refused ends, is logged, and blocks no other", async (t) => {
  const daemon = await startDaemon(t);
  const stuck = await startHost(t, { upgrade: (_, socket) => socket.resume() });
  const dialStuck = async () => {
    const upgrade = once(stuck.server, "upgrade");
    assert.equal((await post(daemon, { base: stuck.base }))[0], 200);
    return { ended: once((await within("the upgrade", upgrade))[1], "end") };
  };
  await within("the dial to time out", (await dialStuck()).ended);
  await daemon.waitForLog(/cannot dial.*ws:.*upgrade was not answered in time/);

  const { ended } = await dialStuck();
  assert.equal((await (await dialBack(daemon, await startHost(t))).exec("true")).code, 0);
  await within("the dial to be given up", ended);

  const refusing = await startHost(t, { upgrade: (_, socket) => socket.end("HTTP/1.1 403 No\r\n\r\n") });
  assert.equal((await post(daemon, { base: refusing.base, api: "/api?token=hush" }))[0], 200);
  await daemon.waitForLog(/cannot dial.*ws:.*answered with 403/);
  assert.doesNotMatch(daemon.log, /hush/);
});

test("over TLS, by name, only to a host whose certificate is trusted", needs("openssl"), async (t) => {
  const dir = scratch(t);
  await sh(
    `for name in trusted unknown; do
      openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout $name.key -out $name.pem \
        -subj /CN=$name -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:false
    done; chmod 644 *.pem`,
    { cwd: dir },
  );
  const host = (name) =>
    startHost(t, {
      tls: { key: readFileSync(join(dir, `${name}.key`)), cert: readFileSync(join(dir, `${name}.pem`)) },
    });
  const daemon = await startDaemon(t, { env: { SSL_CERT_FILE: join(dir, "trusted.pem") } });
  const client = await dialBack(daemon, await host("trusted"));
  assert.equal((await client.exec("head -c 3000000 /dev/zero")).stdout.length, 3_000_000);
  const [status, text] = await post(daemon, { base: (await host("unknown")).base, healthTimeoutMs: 2000 });
  assert.equal(status, 502);
  assert.match(text, /invalid peer certificate/);
});

test("a replaced session with a call still running is over before the next one fetches", async (t) => {
  const daemon = await startDaemon(t);
  const server = await startHost(t);
  const clients = [];
  const dial = async () => {
    const dialled = server.dialled();
    await post(daemon, { base: server.base });
    return (await dialled)[0];
  };
  const host = new Host(t, daemon, async () => {
    const socket = await dial();
    clients.push(socket);
    // The daemon is not told when the host gives a socket up.
    return Object.assign(socket, { close() {}, terminate() {} });
  });
  await host.sh("echo a > a");
  await host.write("f", "old");
  await host.push();
  const [first] = clients;
  const pushes = [];
  const send = first.send.bind(first);
  // The next push never gets its stream's end.
  first.send = (text) =>
    text.includes('["close"]') ? pushes.push(first.emit("close", 1006, Buffer.alloc(0))) : send(text);
  await host.write("g", "cut");
  await host.push().catch(() => {});
  await host.write("f", "new");
  await host.pull();
  assert.equal(await host.read("f"), "new");
  // This finishes the push that was cut, and no more.
  await host.push();
  assert.equal(await host.sh("cat f g"), "newcut");
  assert.deepEqual([pushes.length, clients.length], [1, 2]);
});
