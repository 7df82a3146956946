// What rpcd records of sessions and requests.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { WebSocketServer } from "ws";
import { connect, defer, startDaemon, until } from "./support/index.ts";

const SECRET = "s3cret";

async function start(t, env) {
  const daemon = await startDaemon(t, { secret: SECRET, env: { LOG_FORMAT: "json", ...env } });
  const lines = (message) => {
    const whole = daemon.log.split("\n").filter((line) => /^\{.*\}$/.test(line));
    return whole.map((line) => JSON.parse(line)).filter((line) => line.worker === "rpcd" && line.message === message);
  };
  return { daemon, lines, first: (message) => until(message, () => lines(message)[0]) };
}

test("sessions and dial-backs are logged at the default level", async (t) => {
  const { daemon, lines, first } = await start(t);
  (await connect(t, daemon)).close();
  const { caller, session } = await first("session opened");
  assert.match(caller, /^127\.0\.0\.1:\d+$/);
  assert.partialDeepStrictEqual(await first("session closed"), {
    level: "info",
    caller,
    session,
    reason: "the peer left",
  });

  const server = createServer((_, response) => response.end()).listen(0, "127.0.0.1");
  new WebSocketServer({ server }).on("connection", (socket) => defer(t, () => socket.terminate()));
  defer(t, () => server.close());
  await once(server, "listening");
  const address = `127.0.0.1:${server.address().port}`;
  const body = JSON.stringify({ base: `http://me:hush@${address}`, health: "/?hush", api: "/api?token=hush" });
  assert((await daemon.fetch("/connect", { method: "POST", body })).ok);
  assert.equal((await first("dialling back")).host, `ws://${address}`);
  await until("its session", () => lines("session opened").length === 2);
  await daemon.stop();
  assert.partialDeepStrictEqual(lines("session closed")[1], {
    caller: `ws://${address}`,
    reason: "the daemon is stopping",
  });
  assert.deepEqual(lines("request"), []);
  assert.doesNotMatch(daemon.log, /hush|s3cret/);
});

test("every refusal is counted, and only some are logged", async (t) => {
  const { daemon, lines, first } = await start(t);
  const refused = () => daemon.fetch("/api/jobs?token=hush", { headers: { authorization: "Bearer hush" } });
  for (let i = 0; i < 200; i++) await (await refused()).text();
  const expected = { method: "GET", path: "/api/jobs", status: 401, cause: "wrong secret" };
  assert.partialDeepStrictEqual(await first("request refused"), expected);
  assert.match(
    await (await daemon.fetch("/__computerd/metrics")).text(),
    /^computerd_http_refused_requests_total.* 200$/m,
  );
  await daemon.stop();
  assert(lines("request refused").length < 100);
  assert.doesNotMatch(daemon.log, /hush/);
});

test("at debug, each request and call is logged, without the secret or a query", async (t) => {
  const { daemon, lines, first } = await start(t, { LOG_LEVEL: "rpcd=debug" });
  await daemon.fetch(`/api/files/${SECRET}?stat=hush`);
  assert.partialDeepStrictEqual(await first("request"), { method: "GET", path: "/api/files/[secret]", status: 400 });
  await assert.rejects(async () => (await connect(t, daemon)).shell.killExec({ id: "j", signal: "hush" }));
  assert.partialDeepStrictEqual(await first("call"), { method: "shell.killExec", error: "EINVAL" });
  assert.equal(lines("request").length, 2);
  assert.doesNotMatch(daemon.log, /hush|s3cret/);
});
