// Listing ports, waiting for one, and tunnels. Every listener here is the test's own.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createConnection, createServer } from "node:net";
import { buffer, json } from "node:stream/consumers";
import { test } from "node:test";
import WebSocket from "ws";
import { BINARY, defer, needs, until, within } from "./support/index.ts";
import { startWithJobs } from "./support/job-api.js";
import { outcome, send } from "./support/requests.ts";

// It answers only once the request has ended, which takes a half-close.
const SERVER = `
import socket, struct, sys
host, port = sys.argv[1], int(sys.argv[2])
server = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer, peer.makefile("rb") as request:
        try: data = request.read()
        except ConnectionResetError: print("reset", flush=True); continue
        if data == b"reset": peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else: peer.sendall(data)
`;

async function serve(api, id, host = "127.0.0.1", port = 0) {
  const job = await api.begin({ id, argv: ["python3", "-c", SERVER, host, String(port)] });
  return { ...job, port: Number(await until("its port", () => api.output(id, "?follow=false"))) };
}

async function forward(t, daemon, remote) {
  const env = { PORT: String(daemon.port), RPC_CLIENT_SECRET: daemon.options.secret };
  const child = spawn(BINARY, ["forward", `0:${remote}`], { env });
  defer(t, () => child.kill("SIGKILL"));
  const [line] = await within("forward to listen", once(child.stdout, "data"));
  const port = Number(/^forwarding 127.0.0.1:(\d+)/.exec(line)[1]);
  const open = () => createConnection({ port, host: "127.0.0.1", allowHalfOpen: true });
  let stderr = "";
  child.stderr.on("data", (data) => {
    stderr += data;
  });
  return { complaints: () => stderr, open, ask: (data) => within("an answer", buffer(open().end(data))) };
}

async function refusal(daemon, port) {
  const socket = new WebSocket(`${daemon.url}/api/ports/${port}/connect`, { headers: daemon.headers });
  const [, answer] = await within("a refusal", once(socket, "unexpected-response"));
  return `${answer.statusCode} ${(await json(answer)).message}`;
}

const list = async (daemon) => (await (await send(daemon, "GET /ports")).json()).ports;

test("a job's port is listed, and can be waited for", needs("python3"), async (t) => {
  const api = await startWithJobs(t);
  const { port, pid } = await serve(api, "web");
  const listed = (await list(api.daemon)).find((entry) => entry.port === port);
  assert.deepEqual(listed, { port, address: "127.0.0.1", pid, name: "python3", job: "web" });
  assert.match((await api.cli("ports")).stdout, new RegExp(`^${port} +127.0.0.1 +web +${pid} +python3$`, "m"));

  await api.ok("DELETE", "/web");
  await until("the port to close", async () => /^404/.test(await outcome(api.daemon, `GET /ports/${port}`)));
  const late = await api.cli("ports", "--wait", String(port), "--timeout", "100ms");
  assert.equal(late.stderr, `computerd: no job listens on port ${port}\n`);
  const waiting = api.cli("ports", "--wait", String(port), "--timeout", "0", "--json");
  await serve(api, "again", "127.0.0.1", port);
  assert.equal(JSON.parse((await waiting).stdout).ports[0].job, "again");
  assert.match(await outcome(api.daemon, "GET /ports/0"), /^400/);
});

test("a tunnel carries bytes, half-closes and resets", needs("python3"), async (t) => {
  const api = await startWithJobs(t, { secret: "s3cret" });
  const { port } = await serve(api, "echo");
  const { complaints, open, ask } = await forward(t, api.daemon, port);
  const requests = [0, 1, 70_000, 8 << 20].map((length) => randomBytes(length));
  for (const [i, answer] of (await Promise.all(requests.map(ask))).entries()) assert(answer.equals(requests[i]));
  await assert.rejects(ask("reset"), /ECONNRESET/);

  const cut = open();
  await once(cut, "connect");
  // More than the buffers hold, so the server has some.
  await new Promise((done) => cut.write(Buffer.alloc(32 << 20), done));
  cut.resetAndDestroy();
  await until("the server to see a reset", async () => /reset/.test(await api.output("echo", "?follow=false")));

  await api.ok("DELETE", "/echo");
  await until("the port to close", async () => /^404/.test(await outcome(api.daemon, `GET /ports/${port}`)));
  await assert.rejects(ask(""), /ECONNRESET|EPIPE|ENOTCONN/);
  await until("a message", () => /no job listens there/.test(complaints()));
  await serve(api, "other", "127.0.0.2", port);
  assert.equal(String(await ask("back")), "back");
});

test("a server on IPv6 is listed and reached", needs("python3"), async (t) => {
  const api = await startWithJobs(t);
  for (const [id, address] of Object.entries({ loopback: "::1", any: "::" })) {
    const { port, pid } = await serve(api, id, address);
    const listed = (await list(api.daemon)).find((entry) => entry.port === port);
    assert.deepEqual(listed, { port, address, pid, name: "python3", job: id });
    assert.equal(String(await (await forward(t, api.daemon, port)).ask("hello")), "hello");
  }
});

test("a tunnel does not reach another user's port", needs("root", "python3"), async (t) => {
  const api = await startWithJobs(t);
  let connections = 0;
  const server = createServer(() => connections++).listen(0, "127.0.0.1");
  defer(t, () => server.close());
  await once(server, "listening");
  const { port } = server.address();
  assert(!(await list(api.daemon)).some((entry) => entry.port === port));
  assert.match(await refusal(api.daemon, port), /^404/);
  await serve(api, "beside", "127.0.0.2", port);
  assert.match(await refusal(api.daemon, port), /^403.*another user/);
  assert.equal(connections, 0);
});

test("the daemon's own port is left out, even where commands are its user", async (t) => {
  const { daemon } = await startWithJobs(t, { unprivileged: true, secret: "s3cret" });
  assert(!(await list(daemon)).some((entry) => entry.port === daemon.port));
  assert.match(await refusal(daemon, daemon.port), /^403.*the daemon's own/);
});
