// What a client sees when a worker dies under its calls.

import assert from "node:assert/strict";
import { once } from "node:events";
import { get } from "node:http";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { connect, outputOf, startDaemon, within } from "./support/index.ts";
import { readPack, streamOf } from "./support/wire.ts";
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

test("mountd: a small push is sent again, and a large one is rejected", async (t) => {
  const daemon = await startDaemon(t);
  const { sync } = await connect(t, daemon);
  const push = (count) => {
    const entries = Array.from({ length: count }, (_, i) => {
      return { kind: "symlink", rev: i + 1, path: daemon.path(`${count}/${i}`), target: "t".repeat(2000), mtime: 1 };
    });
    const changes = streamOf(interrupted(entries, count - 1, () => daemon.killWorker("mountd")));
    return sync.push({ senderRev: count, changes });
  };
  await assert.rejects(async () => push(5000), /mountd stopped during the call/);
  assert.equal((await push(1000)).applied, 1000);
  assert.equal(await daemon.sh("ls; ls 1000 | wc -l"), "1000\n1000\n");
});
