// The main job, through the unmodified host.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { createServer } from "node:http";
import { test } from "node:test";
import { WebSocketServer } from "ws";
import { Host, memoryStorage, TestBackend, Workspace } from "./support/host.ts";
import { defer, needs, openSocket, scratch, sh, startDaemon, until, within } from "./support/index.ts";
import { C_PROJECT, provideNode, TOOL_SETTINGS, writeNpmProject } from "./support/projects.ts";
import { eachBackend, manyFiles } from "./support/workspaces.ts";

async function start(t, options) {
  const daemon = await startDaemon(t, { secret: "0123456789abcdef0123456789abcdef", ...options });
  return { daemon, host: new Host(t, daemon) };
}

eachBackend((backend) => {
  test("the host's own backend writes a file, runs a command and reads the result", async (t) => {
    const daemon = await startDaemon(t, { backend });
    const workspace = new Workspace({ storage: memoryStorage(), backends: [new TestBackend({ url: daemon.url })] });
    defer(t, () => workspace.close());
    await workspace.fs.mkdir(daemon.mount, { recursive: true });
    await workspace.fs.writeFile(daemon.path("in"), "quiet\n");
    const result = await (await workspace.runtime.exec("tr a-z A-Z < in > out")).result();
    assert.partialDeepStrictEqual(result, { exitCode: 0, sync: { status: "complete" } });
    assert.equal(await workspace.fs.readFile(daemon.path("out"), "utf8"), "QUIET\n");
  });

  test("a pushed repository is committed to, installed and built", needs("git", "npm", "cc", "make"), async (t) => {
    const { host } = await start(t, { backend, prepare: provideNode });
    const dir = scratch(t);
    await writeNpmProject(`${dir}/app`);
    await sh(`${TOOL_SETTINGS} cd app; ${C_PROJECT} ln -s main.c link.c; git init -q; git add .; git commit -qm one`, {
      cwd: dir,
      env: { PATH: process.env.PATH, TMPDIR: dir },
    });
    await host.copyIn(`${dir}/app`, "app");
    const step = async (source) => {
      const output = await host.sh(`${TOOL_SETTINGS} cd app; ${source}`);
      await host.assertInSync(`after ${source},`);
      return output;
    };

    assert.notEqual(await step("id -u"), "0\n");
    assert.equal(await step("git status --short"), "");
    await host.write("app/greeting.c", 'const char *greeting = "from the host";\n');
    assert.equal(await step("git commit -qam two; git fsck; git log --format=%s"), "two\none\n");
    assert.equal(await step(`npm install >&2; node -p 'typeof require("ws")'`), "function\n");
    assert.equal(await step("make >&2; ./hello"), "from the host\n");
    assert.match(host.tree().get("app/hello"), /^file 755 /);
  });

  test("pull() brings what was written outside any command", async (t) => {
    const { daemon, host } = await start(t, { backend });
    await daemon.sh("mkdir d; echo one > d/f; head -c 1500000 /dev/urandom > big; ln -s d/f link; : > empty");
    await host.pull();
    assert.equal(await host.read("d/f"), "one\n");
    await host.assertInSync();
    await daemon.sh("mv d e; rm big");
    await host.pull();
    await host.assertInSync();
  });

  test("a deferred sync is completed by a later pull", async (t) => {
    const { host } = await start(t, { backend });
    await host.write("in", "later\n");
    const result = await (await host.workspace.runtime.exec("cp in out", { sync: "defer" })).result();
    assert.equal(result.exitCode, 0);
    assert.equal(host.tree().has("out"), false);
    await host.pull();
    assert.equal(await host.read("out"), "later\n");
  });

  test("20,001 files go in as packs", async (t) => {
    const { host } = await start(t, { backend });
    for (let i = 0; i < 20_001; i++) await host.write(`d${Math.floor(i / 100)}/f${i}`, `file ${i}\n`);
    assert.equal((await host.push())[0].mode, "pack");
    assert.equal(await host.sh("find . -type f | wc -l"), "20001\n");
    await host.assertInSync();
  });

  test("20,001 files come out as packs", async (t) => {
    const { daemon, host } = await start(t, { backend });
    await daemon.sh(manyFiles(20_001));
    assert.equal((await host.pull())[0].mode, "pack");
    await host.assertInSync();
  });

  test("a file of many chunks goes both ways", async (t) => {
    const { host } = await start(t, { backend });
    await host.write("big", randomBytes(10_000_001));
    await host.sh("{ echo shifted; cat big; } > copy");
    await host.assertInSync();
  });

  test("a session over /connect", async (t) => {
    const daemon = await startDaemon(t, { backend, secret: "dial-back" });
    const server = createServer((_, response) => response.end("ok")).listen(0, "127.0.0.1");
    defer(t, () => server.close().closeAllConnections());
    await once(server, "listening");
    const sockets = new WebSocketServer({ server, path: "/api" });
    const host = new Host(t, daemon, async () => {
      const dialled = once(sockets, "connection");
      const body = JSON.stringify({
        base: `http://127.0.0.1:${server.address().port}`,
        health: "/health",
        api: "/api",
      });
      assert.equal((await daemon.fetch("/connect", { method: "POST", body })).status, 200);
      const [socket, request] = await within("the dial-back", dialled);
      assert.equal(request.headers.authorization, "Bearer dial-back");
      return socket;
    });
    await host.write("in", randomBytes(2_000_000));
    await host.sh("gzip -k in");
    assert(host.tree().has("in.gz"));
    await host.assertInSync();
  });

  test("200 concurrent commands each get their own output and status", async (t) => {
    const { host } = await start(t, { backend });
    const numbers = Array.from({ length: 200 }, (_, n) => n);
    const results = await Promise.all(
      numbers.map((n) => host.exec(`echo out${n} | tee f${n}; echo err${n} >&2; exit ${n}`)),
    );
    assert.deepEqual(
      results.map(({ code, stdout, stderr }) => [code, stdout, stderr]),
      numbers.map((n) => [n, `out${n}\n`, `err${n}\n`]),
    );
    assert.equal(host.tree().size, 200);
    await host.assertInSync();
  });

  test("output that the host saves outside the workspace blocks nothing", async (t) => {
    const { host } = await start(t, { backend });
    assert((await host.exec("seq 300000")).truncated);
    assert.equal(await host.sh("test ! -e /.computer; echo fine"), "fine\n");
  });
});

test("malformed input ends only its own connection", async (t) => {
  const { daemon, host } = await start(t, {});
  const waiting = host.sh("touch started; until [ -e go ]; do sleep .02; done; echo undisturbed");
  await until("the command", () => daemon.sh("ls started"));
  for (const message of ["{", '["pull",99]', '["nonsense"]']) {
    const socket = await openSocket(daemon);
    socket.send(message);
    await within(`the close after ${message}`, once(socket, "close"));
  }
  assert.equal((await daemon.fetch("/connect", { method: "POST", body: "null" })).status, 400);
  await daemon.sh("touch go");
  assert.equal(await waiting, "undisturbed\n");
});
