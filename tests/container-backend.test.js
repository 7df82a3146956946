// The host's production backend, unmodified. The test plays Cloudflare's part around it.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { WebSocketServer } from "ws";
import { memoryStorage, Workspace } from "./support/host.ts";
import { Daemon, defer, PATIENCE_MS } from "./support/index.ts";

const { ContainerBackend } = await import("@cloudflare/computer/backends/container");
const SECRET = "0123456789abcdef0123456789abcdef";

// Node has no 101 response.
globalThis.Response = class extends Response {
  constructor(body, init) {
    super(body, init?.status === 101 ? {} : init);
  }
};

test("it starts the daemon, is dialled back, checks the ignore patterns, and reconnects", async (t) => {
  const daemon = new Daemon(t, { secret: SECRET });
  const egress = createServer((_, response) => response.end("ok")).listen(0, "127.0.0.1");
  defer(t, () => egress.close().closeAllConnections());
  await once(egress, "listening");
  const container = {
    exitInfo: async () => null,
    interceptOutboundHttp: async () => {},
    async start({ env }) {
      if (!daemon.running) await daemon.start(env);
      return { runtimeId: "container", clientSecret: SECRET };
    },
    fetchPort: (_, url, init) => fetch(daemon.url + new URL(url).pathname, init),
  };
  const backend = new ContainerBackend({
    container: () => ({ getWorkspaceContainer: () => container }),
    containerEnv: { PORT: "0", MOUNT_POINT: daemon.mount },
    egressHost: `127.0.0.1:${egress.address().port}`,
    ignore: ["**/node_modules/", "!/keep/node_modules"],
    connectTimeoutMs: PATIENCE_MS,
    healthProbeTimeoutMs: PATIENCE_MS,
  });
  const dials = [];
  new WebSocketServer({ server: egress }).on("connection", (socket, { url, headers }) => {
    dials.push(socket);
    globalThis.WebSocketPair = class {
      1 = Object.assign(socket, { accept() {} });
    };
    backend.handleFetch(new Request(`http://computer.internal${url}`, { headers }));
  });
  const workspace = new Workspace({ storage: memoryStorage(), backends: [backend] });
  defer(t, () => workspace.close());
  const exec = async (source) => (await workspace.runtime.exec(source, { encoding: "utf8" })).result();

  await workspace.fs.mkdir(daemon.mount, { recursive: true });
  await workspace.fs.writeFile(daemon.path("in"), "abc");
  const result = await exec("tr a-z A-Z < in > out; mkdir node_modules");
  assert.partialDeepStrictEqual(result, { exitCode: 0, sync: { status: "complete" } });
  assert.equal(await workspace.fs.readFile(daemon.path("out"), "utf8"), "ABC");
  await assert.rejects(workspace.fs.stat(daemon.path("node_modules")), { code: "ENOENT" });

  await Promise.all([once(dials[0], "close"), daemon.killWorker("rpcd")]);
  assert.equal((await exec("cat out")).stdout, "ABC");
  assert.equal(dials.length, 2);
});
