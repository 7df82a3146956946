// What a client sees when a worker dies under its calls.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { get } from "node:http";
import { test } from "node:test";
import { openSocket } from "./support/client.ts";
import { Host } from "./support/host.ts";
import { connect, defer, outputOf, startDaemon, until, within } from "./support/index.ts";
import { sha256 } from "./support/tree.ts";
import { CHUNK_BYTES, compress, hex, objectsOf, packRecords, readPack, slices, streamOf } from "./support/wire.ts";
import { manyFiles } from "./support/workspaces.ts";

/** Reads `count` items, runs `interruption`, and reads the rest. */
async function* interrupted(stream, count, interruption) {
  let read = 0;
  for await (const item of stream) {
    yield item;
    if (++read === count) await interruption();
  }
  assert(read > count);
}

test("rpcd: the port never refuses, and jobs and the host carry on", async (t) => {
  const daemon = await startDaemon(t, { secret: "s3cret" });
  const host = new Host(t, daemon);
  await host.sh("echo before > file");
  const client = await connect(t, daemon);
  await client.shell.exec({ id: "job", source: "echo one; until [ -e go ]; do sleep .02; done; echo two; exit 3" });
  for (let round = 0; round < 3; round++) {
    const { socket } = await connect(t, daemon);
    process.kill(await daemon.workerPid("rpcd"), "SIGKILL");
    await within("the close", once(socket, "close"));
    const [answer] = await within("/health", once(get(`${daemon.url}/health`, { agent: false }), "response"));
    assert.equal(answer.resume().statusCode, 200);
  }
  assert.equal(await host.sh("touch go; cat file"), "before\n");
  const { events } = await (await connect(t, daemon)).shell.getExec({ id: "job" });
  assert.deepEqual(await outputOf(events), { code: 3, stdout: "one\ntwo\n", stderr: "" });
  await host.assertInSync();
});

test("mountd: a fetch goes on from where it was", async (t) => {
  const daemon = await startDaemon(t, { seed: manyFiles(8000) });
  const { sync } = await connect(t, daemon);
  const paths = async (entries) => (await Array.fromAsync(entries)).map(({ path }) => path);
  const whole = await paths((await sync.fetchChanges({})).stream);
  const { stream } = await sync.fetchChanges({});
  assert.deepEqual(await paths(interrupted(stream, 5, () => daemon.killWorker("mountd"))), whole);
});

test("mountd: objects and packs go on from where they were", async (t) => {
  const daemon = await startDaemon(t, { seed: "for f in a b; do head -c 5000000 /dev/urandom > $f; done" });
  const { sync } = await connect(t, daemon);
  const kill = () => daemon.killWorker("mountd");
  const { stream } = await sync.fetchChangePack({ maxEntries: 99, maxBytes: 1e9, generation: "g" });
  const { entries, objects } = await readPack(streamOf(interrupted(stream, 3, kill)), "g");
  const hashes = entries.flatMap(({ chunks = [] }) => chunks.map(({ hash }) => hash));
  assert.deepEqual([hashes.length, objects.size], [20, 20]);
  const fetched = await Array.fromAsync(interrupted(await sync.fetchObjects(hashes), 2, kill));
  assert.deepEqual(
    fetched.map(({ hash }) => [...hash]),
    hashes.map((hash) => [...hash]),
  );
});

test("mountd: a push's entries are sent again", async (t) => {
  const daemon = await startDaemon(t);
  const { sync } = await connect(t, daemon);
  const entries = Array.from({ length: 3000 }, (_, i) => {
    return { kind: "symlink", rev: i + 1, path: daemon.path(`d/${i}`), target: "t".repeat(2000), mtime: 1 };
  });
  const changes = streamOf(interrupted(entries, 2999, () => daemon.killWorker("mountd")));
  assert.equal((await sync.push({ senderRev: 3000, changes })).applied, 3000);
  assert.equal(await daemon.sh("ls d | wc -l"), "3000\n");
});

/** A file of 16 MiB. */
function largeFile(daemon) {
  const content = randomBytes(32 * CHUNK_BYTES);
  const objects = objectsOf(content);
  const chunks = objects.map(({ hash }) => ({ hash, size: CHUNK_BYTES }));
  const entry = { kind: "file", rev: 1, path: daemon.path("big"), mode: 0o644, mtime: 1, size: content.length, chunks };
  return { objects, entry, sum: `${hex(sha256(content))}  big\n` };
}

test("mountd: a large push survives, as objects or as a pack", async (t) => {
  for (const asPack of [false, true]) {
    const daemon = await startDaemon(t);
    const { sync } = await connect(t, daemon);
    const { objects, entry, sum } = largeFile(daemon);
    const crashing = (items) => streamOf(interrupted(items, 28, () => daemon.killWorker("mountd")));
    if (asPack) {
      const pack = compress(packRecords("g", [entry], objects));
      await sync.applyChangePack({ generation: "g", stream: crashing(slices(pack, CHUNK_BYTES)) });
    } else {
      await sync.pushObjects(crashing(objects));
      await sync.push({ senderRev: 1, changes: streamOf([entry]) });
    }
    assert.equal(await daemon.sh("sha256sum big"), sum);
    await until("the release", async () => (await daemon.stats()).held_chunks === 0);
  }
});

test("the parts of an upload that fails are let go", async (t) => {
  const daemon = await startDaemon(t);
  const { sync } = await connect(t, daemon);
  const { objects, entry } = largeFile(daemon);
  const pack = compress(packRecords("g", [entry], objects, { digest: "0" }));
  for (const upload of [
    () => sync.applyChangePack({ generation: "g", stream: streamOf(slices(pack, CHUNK_BYTES)) }),
    () => sync.pushObjects(streamOf([...objects, { ...objects[0], bytes: Buffer.from("other") }])),
  ]) {
    await assert.rejects(async () => upload(), /digest|do not match/);
    await until("the release", async () => (await daemon.stats()).held_chunks === 0);
  }
});

for (const [how, leave] of Object.entries({
  "rpcd crashed": (daemon) => daemon.killWorker("rpcd"),
  "its socket closed": (_, socket) => socket.terminate(),
  "its socket went silent": (_, socket) => {
    socket.pause();
    socket.emit("close", 1006, Buffer.alloc(0));
  },
})) {
  test(`a host that reconnects after ${how} does not get its own pushes back`, async (t) => {
    const daemon = await startDaemon(t);
    const sockets = [];
    const host = new Host(t, daemon, async () => {
      const socket = await openSocket(daemon);
      const terminate = socket.terminate.bind(socket);
      defer(t, terminate);
      // Like a proxy that passes on no close.
      sockets.push(Object.assign(socket, { close() {}, terminate: () => socket.isPaused || terminate() }));
      return socket;
    });
    await host.sh("echo a > a");
    await host.write("f", "old");
    await host.write("g", "old");
    await host.push();
    await Promise.all([once(sockets[0], "close"), leave(daemon, sockets[0])]);
    await host.write("f", "new");
    await host.remove("g");
    await host.pull();
    assert.equal(await host.sh("ls; cat f"), "a\nf\nnew");
    assert.equal(sockets.length, 2);
  });
}
