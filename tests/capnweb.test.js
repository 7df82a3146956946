// Cap'n Web, through the real library and as bare frames.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { on, once } from "node:events";
import { describe, test } from "node:test";
import { CAPNWEB, connect, defer, openSocket, outputOf, startDaemon, until, within } from "./support/index.ts";
import { descriptors, MIB, peakMemory } from "./support/usage.ts";
import { CHUNK_BYTES, objectsOf, START, streamOf } from "./support/wire.ts";

const call = (path, ...args) => ["pipeline", 0, path.split("."), args];
const write = (pipe, item) => ["stream", ["pipeline", pipe, ["write"], [item]]];
const close = (pipe) => ["stream", ["pipeline", pipe, ["close"], []]];
const UNDEFINED = ["undefined"];

async function bare(t, daemon) {
  const socket = (await openSocket(daemon)).on("error", () => {});
  defer(t, () => socket.terminate());
  const messages = on(socket, "message", { close: ["close"] });
  const closed = new Promise((done) => socket.on("close", (code, reason) => done({ code, reason: String(reason) })));
  return {
    socket,
    closed: () => within("the close", closed),
    send(...frames) {
      for (const frame of frames) socket.send(typeof frame === "string" ? frame : JSON.stringify(frame));
    },
    next: async () => JSON.parse((await within("a message", messages.next())).value[0]),
    async take(count) {
      const frames = [];
      while (frames.length < count) frames.push(await this.next());
      return frames;
    },
  };
}

for (const version of Object.keys(CAPNWEB)) {
  describe(`capnweb ${version}`, () => {
    const start = async (t) => connect(t, await startDaemon(t), version);

    test("stubs, properties of results, and results as arguments", async (t) => {
      const { root } = await start(t);
      const sync = await root.sync;
      const rev = await sync.watermarks({ settle: true }).currentRev;
      assert(rev > 0);
      const pushed = await sync.push({ senderRev: sync.watermarks().currentRev, changes: streamOf([]) });
      assert.equal(pushed.appliedPushCursor.rev, rev);
      sync[Symbol.dispose]();
      assert.equal((await outputOf(await root.shell.exec({ source: "echo hi" }).events)).stdout, "hi\n");
      assert.equal(await root.nothing, undefined);
      await assert.rejects(async () => root.shell.getExec({ id: "gone" }).events, { code: "ENOENT" });
    });

    test("a wrong call is rejected, with its cause, and the session goes on", async (t) => {
      const { sync, shell, exec } = await start(t);
      for (const [attempt, expected] of [
        [() => sync.nope(), { name: "TypeError", message: "'sync.nope' is not a function." }],
        [() => shell.exec({ source: 1 }), { code: "EINVAL", message: "'source' must be a string" }],
        [() => shell.exec({ source: "", env: { A: 1 } }), { message: "'env.A' must be a string" }],
        [() => sync.hasObjects([new Uint8Array(3)]), { message: /'hashes' item 0 must be a SHA-256/ }],
        [() => sync.fetchChanges({ after: { rev: 1.5 } }), { message: /'after' .* 'rev' must be a whole number/ }],
        [() => sync.push({ senderRev: 1, changes: [] }), { message: "'changes' must be a stream" }],
        [() => sync.watermarks({ callback() {} }), { message: "'export' values are not supported" }],
        [() => sync.watermarks().map((marks) => marks.currentRev), { message: "'remap' values are not supported" }],
      ]) {
        await assert.rejects(async () => attempt(), expected);
      }
      const unknown = { when: new Date(), big: 1n, nan: Number.NaN, cwd: null, timeoutMs: Number.POSITIVE_INFINITY };
      assert.equal((await exec("printf %s '\ud800 \u{1f600}'", unknown)).stdout, "\ufffd \u{1f600}");
    });

    test("a message never reads as a dead connection", async (t) => {
      const { shell } = await start(t);
      const error = await shell.killExec({ id: "Connection Refused ECONNRESET" }).catch((error) => error);
      assert.doesNotMatch(error.message, /connection refused|econnreset/i);
      assert.match(error.message.replaceAll("\u2060", ""), /Connection Refused ECONNRESET$/);
    });

    test("streams carry megabytes both ways", async (t) => {
      const { sync, exec } = await start(t);
      const objects = objectsOf(randomBytes(20 * CHUNK_BYTES + 1));
      await sync.pushObjects(streamOf(objects));
      const fetched = await Array.fromAsync(await sync.fetchObjects(objects.map(({ hash }) => hash)));
      assert(Buffer.concat(fetched.map(({ bytes }) => bytes)).equals(Buffer.concat(objects.map(({ bytes }) => bytes))));
      assert.equal((await exec("wc -c", { stdin: new Uint8Array(20 * MIB) })).stdout, `${20 * MIB}\n`);
    });

    test("a stream that is not read holds back its command and nothing else", async (t) => {
      const { shell, exec } = await start(t);
      const { events } = await shell.exec({ source: "touch began; head -c 30000000 /dev/zero; touch done" });
      assert.equal((await exec("until [ -e began ]; do sleep .02; done; sleep .5; ls")).stdout, "began\n");
      assert.equal((await outputOf(events)).stdout.length, 30_000_000);
    });

    test("a cancelled stream lets its command run on", async (t) => {
      const { shell, exec } = await start(t);
      await (await shell.exec({ source: "head -c 30000000 /dev/zero; touch done" })).events.cancel();
      assert.equal((await exec("until [ -e done ]; do sleep .02; done")).code, 0);
    });

    test("a thousand calls at once are all answered", async (t) => {
      const { sync } = await start(t);
      const answers = await Promise.all(Array.from({ length: 1000 }, () => sync.watermarks()));
      assert(answers.every(({ pushRev }) => pushRev === 0));
    });
  });
}

describe("bare frames", () => {
  test("a command's whole exchange, id by id", async (t) => {
    const peer = await bare(t, await startDaemon(t));
    peer.send(["push", call("shell.exec", { source: "cat", id: "a", stdin: ["bytes", "aGk=", "ArrayBuffer"] })]);
    peer.send(["pull", 1], ["release", 1, 1]);
    assert.deepEqual(await peer.take(5), [
      ["pipe"],
      ["resolve", 1, { id: "a", events: ["readable", 1] }],
      write(1, { id: "a", seq: 1, name: "stdout", value: ["bytes", "aGk"] }),
      write(1, { id: "a", seq: 2, name: "exit", code: 0 }),
      close(1),
    ]);
    peer.send(...[2, 3, 99, 4].map((id) => ["resolve", id, UNDEFINED]));
    assert.deepEqual(await peer.next(), ["release", 1, 1]);
  });

  test("writes may precede the call, and are answered when it reads them", async (t) => {
    const daemon = await startDaemon(t);
    const peer = await bare(t, daemon);
    const entry = { kind: "dir", rev: 1, path: daemon.path("d"), mode: 0o755, mtime: 1.5 };
    peer.send(["pipe"], write(1, entry), close(1), ["stream", [[1]]]);
    assert.deepEqual(await peer.next(), ["resolve", 4, [[1]]]);
    peer.send(["stream", call("sync.push", { senderRev: 1, changes: ["readable", 1] })], ["release", 1, 1]);
    const [first, second, result] = await peer.take(3);
    assert.deepEqual(
      [first, second],
      [2, 3].map((id) => ["resolve", id, UNDEFINED]),
    );
    assert.partialDeepStrictEqual(result, ["resolve", 5, { applied: 1 }]);
    assert.equal(await daemon.sh("ls"), "d\n");
  });

  test("a stream that ends without `close` is never taken for whole", async (t) => {
    const daemon = await startDaemon(t);
    const entry = { kind: "dir", rev: 1, path: daemon.path("d"), mode: 0o755, mtime: 1 };
    for (const ending of [
      [["release", 1, 1]],
      [["stream", ["pipeline", 1, ["abort"], [["error", "Error", "no"]]]]],
      [write(1, ["export", -1]), close(1)],
      [],
    ]) {
      const peer = await bare(t, daemon);
      peer.send(["pipe"], ["stream", call("sync.push", { senderRev: 1, changes: ["readable", 1] })], write(1, entry));
      assert.deepEqual(await peer.next(), ["resolve", 3, UNDEFINED]);
      peer.send(...ending);
      if (ending.length > 0)
        assert.equal(
          await until("the result", async () => {
            const [tag, id] = await peer.next();
            return id === 2 && tag;
          }),
          "reject",
        );
      peer.socket.close();
      await peer.closed();
    }
    assert.deepEqual({ ...(await (await connect(t, daemon)).sync.watermarks()).fetchCursor }, START);
    assert.equal(await daemon.sh("ls"), "");
  });

  test("a call that fails rejects the writes to its stream", async (t) => {
    const peer = await bare(t, await startDaemon(t));
    peer.send(["pipe"], write(1, 1), ["stream", call("sync.nope", ["readable", 1])]);
    const rejections = await peer.take(2);
    peer.send(close(1));
    rejections.push(await peer.next());
    assert.deepEqual(rejections.map(([tag, id]) => `${tag} ${id}`).sort(), ["reject 2", "reject 3", "reject 4"]);
  });

  test("a pack's first piece is tiny, and nothing follows a rejection but the release", async (t) => {
    const peer = await bare(t, await startDaemon(t, { seed: "head -c 3000000 /dev/urandom > big" }));
    peer.send(["stream", call("sync.fetchChangePack", { maxEntries: 9, maxBytes: 1e9, generation: "g" })]);
    assert.deepEqual((await peer.take(3))[2], write(1, ["bytes", "H4s"]));
    peer.send(["reject", 2, UNDEFINED]);
    assert.deepEqual(await peer.next(), ["release", 1, 1]);
  });

  test("a broken rule aborts that session alone", async (t) => {
    const daemon = await startDaemon(t);
    const bystander = await connect(t, daemon);
    const nested = (depth) => `["stream",${'{"a":'.repeat(depth)}1${"}".repeat(depth)}]`;
    for (const [frames, cause] of [
      [["{"], /bad RPC message/],
      [["[]"], /too short/],
      [['["pipe"] x'], /trailing/],
      [[["é".repeat(200)]], /unknown message/],
      [[["push", ["nonsense"]]], /unknown value 'nonsense'/],
      [[["push", ["bytes", "!"]]], /base64/],
      [[["pull", 9]], /^no such export ID: 9$/],
      [[["push", ["pipeline", -3, ["a"], []]]], /^no such export ID: -3$/],
      [[["push", 1], ...Array(2).fill(["release", 1, 1])], /^no such export ID: 1$/],
      [[["pipe"], ["release", 1, 1], close(1)], /^no such export ID: 1$/],
      [[["pipe"], ["push", [Array(2).fill(["readable", 1])]]], /named twice/],
      [[nested(127)], /recursion limit/],
      [[nested(1_000_000)], /recursion limit/],
      [[["push", [Array(2 ** 20).fill(0)]]], /more than 1048576 values/],
    ]) {
      const peer = await bare(t, daemon);
      peer.send(...frames);
      const [tag, [, name, message]] = await peer.next();
      assert.deepEqual([tag, name], ["abort", "Error"]);
      assert.match(message, cause);
      const { code, reason } = await peer.closed();
      assert(code === 3000 && reason && message.startsWith(reason));
    }
    const peer = await bare(t, daemon);
    peer.send(nested(126));
    assert.equal((await peer.next())[0], "resolve");
    assert.equal((await bystander.exec("true")).code, 0);
  });

  test("so does a bad WebSocket frame, with the code that fits", async (t) => {
    const daemon = await startDaemon(t);
    const bystander = await connect(t, daemon);
    for (const [send, code] of [
      [(socket) => socket.send(Buffer.from('["pipe"]')), 3000],
      [(socket) => socket.send(Buffer.from([0xff]), { binary: false }), 1007],
      [(socket) => socket.send("[]", { mask: false }), 1002],
      [(socket) => socket.send(" ".repeat(32 * MIB + 1)), 1009],
    ]) {
      const peer = await bare(t, daemon);
      send(peer.socket);
      assert.equal((await peer.closed()).code, code);
    }
    bystander.socket.ping("x");
    assert.equal(String(await within("the pong", once(bystander.socket, "pong"))), "x");
    const peer = await bare(t, daemon);
    peer.send('["stream",1]'.padEnd(32 * MIB));
    assert.deepEqual(await peer.next(), ["resolve", 1, 1]);
  });
});

describe("a peer that ignores flow control", () => {
  const sendAll = async (socket, count, frame) => {
    const text = JSON.stringify(frame);
    for (let i = 0; i < count && socket.readyState === socket.OPEN; i++) {
      await within("a send", new Promise((done) => socket.send(text, done)));
    }
  };
  const [{ hash, bytes }] = objectsOf(randomBytes(CHUNK_BYTES));
  const encoded = (bytes) => ["bytes", Buffer.from(bytes).toString("base64")];
  const object = { hash: encoded(hash), bytes: encoded(bytes) };

  test("is slowed down while its stream is being read", async (t) => {
    const daemon = await startDaemon(t);
    const peer = await bare(t, daemon);
    peer.send(["pipe"], ["stream", call("sync.pushObjects", ["readable", 1])]);
    await sendAll(peer.socket, 300, write(1, object));
    peer.send(close(1));
    assert((await peer.take(302)).every(([tag]) => tag === "resolve"));
    assert(peakMemory(await daemon.workerPid("rpcd")) < 64 * MIB);
  });

  test("is cut off when nothing reads it", async (t) => {
    const daemon = await startDaemon(t);
    const peer = await bare(t, daemon);
    peer.send(["pipe"]);
    await sendAll(peer.socket, 600, write(1, object));
    assert.deepEqual(await peer.closed(), {
      code: 3000,
      reason: "over 96 MiB of unread writes and unreleased results",
    });
    assert(peakMemory(await daemon.workerPid("rpcd")) < 160 * MIB);
  });

  test("leaves nothing open behind it", async (t) => {
    const daemon = await startDaemon(t);
    const [peer, rpcd] = [await bare(t, daemon), await daemon.workerPid("rpcd")];
    const before = descriptors(rpcd);
    for (let i = 0; i < 10; i++) {
      peer.send(["stream", call("shell.exec", { source: "sleep 600" })], ["push", call("sync.fetchChanges")]);
    }
    await until("its calls", () => descriptors(rpcd) > before + 10);
    peer.socket.terminate();
    await until("their end", () => descriptors(rpcd) < before);
  });
});
