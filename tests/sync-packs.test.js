// fetchChangePack and applyChangePack.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { DIR, hashesIn, startWithRemote } from "./support/remote.ts";
import { CHUNK_BYTES, compress, packRecords, readPack, record, START, slices, streamOf, TAG } from "./support/wire.ts";
import { eachBackend } from "./support/workspaces.ts";

const generation = "generation-1";

function recordsFor(remote, entries, footer) {
  return packRecords(
    generation,
    entries,
    hashesIn(entries).map((hash) => remote.object(hash)),
    footer,
  );
}

async function apply(remote, bytes, pieceBytes = 100_000) {
  return remote.sync.applyChangePack({ generation, stream: streamOf(slices(bytes, pieceBytes)) });
}

async function fetchPack(remote, request) {
  const answer = await remote.sync.fetchChangePack({ maxEntries: 20_000, maxBytes: 1e8, generation, ...request });
  const pack = await readPack(answer.stream, generation);
  assert.equal(answer.entryCount, pack.entries.length);
  assert.deepEqual([pack.footer.after, pack.footer.blockCursor], [request.after ?? START, answer.cursor]);
  const { rev, path } = answer.drained ? pack.footer.target : pack.entries.at(-1);
  assert.deepEqual(answer.cursor, { rev, path });
  return { ...answer, ...pack };
}

async function fetchBlocks(remote, limits) {
  const blocks = [];
  do blocks.push(await fetchPack(remote, { after: blocks.at(-1)?.cursor ?? remote.cursor, ...limits }));
  while (!blocks.at(-1).drained);
  return blocks;
}

eachBackend((backend) => {
  const start = (t) => startWithRemote(t, { backend });

  test("a pack holds the window's entries, and each chunk once", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("touch gone");
    await remote.fetch();
    await daemon.sh("rm gone; mkdir d; head -c 1200000 /dev/urandom > d/a; cp d/a b; ln -s b c; truncate -s 2M zeros");
    const pack = await fetchPack(remote, { after: remote.cursor });
    const { entries, currentCursor } = await remote.list();
    assert.deepEqual([pack.entries, pack.cursor, pack.drained], [entries, currentCursor, true]);
    assert.equal(pack.objects.size, 4);
    assert.partialDeepStrictEqual(await fetchPack(remote, { after: pack.cursor }), { entryCount: 0, drained: true });
    const ignoring = await fetchPack(remote, { after: remote.cursor, ignore: ["d"] });
    assert.deepEqual(ignoring.entries, (await remote.list({ ignore: ["d"] })).entries);
  });

  test("the limits cut a window into blocks that miss nothing", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.fetch();
    await daemon.sh("for i in 0 1 2 3 4 5 6 7 8; do head -c 1000 /dev/urandom > f$i; done");
    const { entries } = await remote.list();
    for (const [limits, sizes] of [
      [{ maxEntries: 4 }, [4, 4, 1]],
      [{ maxEntries: 9 }, [9]],
      [{ maxBytes: 3000 }, [3, 3, 3]],
      [{ maxBytes: 2999 }, [2, 2, 2, 2, 1]],
      [{ maxBytes: 1 }, Array(9).fill(1)],
    ]) {
      const blocks = await fetchBlocks(remote, limits);
      assert.deepEqual({ limits, sizes: blocks.map((block) => block.entryCount) }, { limits, sizes });
      assert.deepEqual(
        blocks.flatMap((block) => block.entries),
        entries,
      );
    }
    const { rev, path } = entries[4];
    assert.partialDeepStrictEqual(await fetchPack(remote, { after: remote.cursor, through: { rev, path } }), {
      entryCount: 5,
      drained: true,
      cursor: { rev, path },
    });
  });

  test("equal chunks count once against maxBytes", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("for i in 1 2 3 4 5; do head -c 1000 /dev/zero > f$i; done");
    assert.equal((await fetchPack(remote, { maxBytes: 1000 })).drained, true);
  });

  test("a cancelled probe loses nothing", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("head -c 8000000 /dev/urandom > f");
    const probe = await remote.sync.fetchChangePack({ after: START, maxEntries: 20_000, maxBytes: 1e8, generation });
    await probe.stream.cancel();
    assert.deepEqual(
      (await remote.fetch()).map((entry) => remote.content(entry).length),
      [8_000_000],
    );
  });

  test("a pack applies like a push, wherever it is cut", async (t) => {
    const { daemon, remote } = await start(t);
    const big = "x".repeat(CHUNK_BYTES + 5);
    for (const pieceBytes of [1_400_000, 7]) {
      const entries = [
        remote.file("d/big", big),
        remote.file("n", `${pieceBytes}`),
        remote.symlink("l", "n"),
        remote.delete("no"),
      ];
      const blockCursor = { rev: remote.rev, path: daemon.path("no") };
      const target = { rev: remote.rev + 50, path: null };
      const answer = await apply(remote, compress(recordsFor(remote, entries, { blockCursor, target })), pieceBytes);
      assert.deepEqual({ ...answer }, { appliedPushCursor: blockCursor, applied: 4, entryCount: 4 });
      assert.deepEqual((await remote.sync.watermarks()).fetchCursor, blockCursor);
      assert.equal(await daemon.sh("cat l"), `${pieceBytes}`);
    }
    assert.deepEqual(await remote.changes(), {});
    assert.deepEqual(await (await remote.successor()).changes(), { d: DIR, "d/big": big, n: "7", l: "-> n" });
  });

  test("a damaged pack changes nothing", async (t) => {
    const { daemon, remote } = await start(t);
    const entries = [remote.file("a", randomBytes(3000)), remote.dir("b")];
    const records = recordsFor(remote, entries);
    const whole = compress(records);
    const withFooter = (footer) => compress(recordsFor(remote, entries, footer));
    const faults = {
      "no bytes": Buffer.alloc(0),
      "not gzip": Buffer.concat(records),
      "cut short": whole.subarray(0, -4),
      "a wrong checksum": Buffer.concat([whole.subarray(0, -8), Buffer.alloc(4), whole.subarray(-4)]),
      "no header": compress(records.slice(1)),
      "no footer": compress(records.slice(0, -1)),
      "a record after the footer": compress([...records, records[2]]),
      "an unknown tag": compress(records.toSpliced(1, 0, record(9, {}))),
      "another version": compress(records.with(0, record(TAG.header, { version: 2, generation }))),
      "another generation": compress(records.with(0, record(TAG.header, { version: 1, generation: "other" }))),
      "a wrong entry count": withFooter({ entryCount: 3 }),
      "a wrong object count": withFooter({ objectCount: 0 }),
      "a wrong digest": withFooter({ digest: "1" }),
      "a record of 4 GiB": compress([records[0], Buffer.from([TAG.object, 255, 255, 255, 255]), Buffer.alloc(5e6)]),
    };
    for (const [fault, bytes] of Object.entries(faults)) {
      await assert.rejects(apply(remote, bytes), (error) => {
        assert.deepEqual({ fault, code: error.code }, { fault, code: "EPACK_PROTOCOL" });
        return true;
      });
    }
    const forged = { hash: entries[0].chunks[0].hash, bytes: randomBytes(3000) };
    await assert.rejects(apply(remote, compress(packRecords(generation, entries, [forged]))));
    assert.equal(await daemon.sh("ls -A"), "");
    assert.deepEqual((await remote.sync.watermarks()).fetchCursor, START);
    assert.equal((await apply(remote, whole)).applied, 2);
  });
});
