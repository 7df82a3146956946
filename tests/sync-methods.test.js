// Each sync method but the two for packs, by the protocol alone.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { attach, DELETED, DIR, hashesIn, MTIME, startWithRemote } from "./support/remote.ts";
import { CHUNK_BYTES, hex, objectsOf, priorOf, START, streamOf } from "./support/wire.ts";
import { eachBackend } from "./support/workspaces.ts";

const withoutRev = ({ rev: _, ...entry }) => entry;
const byPath = (a, b) => (a.path < b.path ? -1 : 1);

eachBackend(
  (backend) => {
    const start = (t) => startWithRemote(t, { backend });
    const seenByNewHost = async (remote) => (await remote.successor()).changes();

    test("a new daemon has applied nothing and offers no files", async (t) => {
      const { remote } = await start(t);
      assert.partialDeepStrictEqual(await remote.sync.watermarks(), { pushRev: 0, fetchCursor: START });
      const { currentRev } = await remote.sync.watermarks({ settle: true });
      assert(Number.isSafeInteger(currentRev));
      const { entries, currentCursor } = await remote.list();
      assert.deepEqual(currentCursor, { rev: currentRev, path: null });
      assert.deepEqual(
        entries.filter(({ kind, path }) => kind !== "dir" || path === "/"),
        [],
      );
    });

    test("every kind of entry reaches another host as it was pushed", async (t) => {
      const { remote } = await start(t);
      const entries = [
        remote.file("empty", ""),
        remote.file("exact", randomBytes(CHUNK_BYTES), 0o600),
        remote.file("longer", randomBytes(2 * CHUNK_BYTES + 1), 0o755),
        remote.file('odd \n"\\ é 😀', "name"),
        remote.dir("dir", 0o1750),
        remote.symlink("link", "../nowhere"),
      ];
      await remote.push(...entries);
      const fetched = await (await remote.successor()).fetch();
      assert.deepEqual(fetched.sort(byPath).map(withoutRev), entries.sort(byPath).map(withoutRev));
    });

    test("push records and echoes its cursor, also with no entries", async (t) => {
      const { remote } = await start(t);
      const push = async (batch, expected) => {
        const answer = await remote.sync.push({ ...batch, changes: streamOf([]) });
        const marks = await remote.sync.watermarks();
        assert.deepEqual({ ...answer }, { rev: marks.currentRev, applied: 0, appliedPushCursor: expected });
        assert.deepEqual(marks.fetchCursor, expected);
        assert.deepEqual((await remote.sync.fetchChanges({})).appliedPushCursor, expected);
      };
      await push({ senderRev: 7 }, { rev: 7, path: null });
      await push({ senderRev: 30, senderCursor: { rev: 9, path: "/a" } }, { rev: 9, path: "/a" });
      await push({ senderRev: 2 }, { rev: 2, path: null });
    });

    test("rev 0 marks an outside writer", async (t) => {
      const { daemon, remote } = await start(t);
      await remote.push(remote.file("a", "host"));
      await remote.fetch();
      const writer = await attach(daemon);
      const entries = [{ ...writer.file("b", "outside"), rev: 0 }];
      await writer.upload(entries);
      await writer.commit(entries, 0);
      assert.deepEqual((await remote.sync.watermarks()).fetchCursor, { rev: 1, path: null });
      assert.deepEqual(await remote.changes(), { b: "outside" });
    });

    test("hasObjects and fetchObjects keep order and duplicates", async (t) => {
      const { remote } = await start(t);
      const [a, b, unknown] = ["a", "b", "c"].flatMap(objectsOf);
      assert.deepEqual(await remote.sync.hasObjects([]), []);
      assert.equal(await remote.sync.pushObjects(streamOf([a, b])), undefined);
      assert.deepEqual(await remote.sync.hasObjects([b.hash, unknown.hash, a.hash, b.hash]), [b.hash, a.hash, b.hash]);
      assert.deepEqual(await Array.fromAsync(await remote.sync.fetchObjects([b.hash, a.hash, b.hash])), [b, a, b]);
      const stream = await remote.sync.fetchObjects([a.hash, unknown.hash]);
      await assert.rejects(Array.fromAsync(stream), { code: "EUNKNOWN_HASH" });
    });

    test("an object that does not match its hash is refused", async (t) => {
      const { remote } = await start(t);
      const [{ hash }] = objectsOf("true");
      await assert.rejects(async () => remote.sync.pushObjects(streamOf([{ hash, bytes: Buffer.from("fake") }])));
      assert.deepEqual(await remote.sync.hasObjects([hash]), []);
    });

    test("chunks already in the tree need not be sent again", async (t) => {
      const { remote } = await start(t);
      await remote.push(remote.file("old", "moved"));
      const entries = [remote.delete("old"), remote.file("new", "moved"), remote.file("twin", "moved")];
      assert.equal(await remote.upload(entries), 0);
      await remote.commit(entries);
      assert.partialDeepStrictEqual(await seenByNewHost(remote), { new: "moved", twin: "moved" });
    });

    test("readEntry gives the live entry, the last delete, or null", async (t) => {
      const { daemon, remote } = await start(t);
      const file = remote.file("d/f", "hi\n");
      await remote.push(file);
      assert.deepEqual(withoutRev(await remote.sync.readEntry(`${daemon.mount}//d/./x/../f`)), withoutRev(file));
      await remote.push(remote.delete("d/f"));
      assert.equal((await remote.sync.readEntry(file.path)).kind, "delete");
      assert.equal(await remote.sync.readEntry(daemon.path("never")), null);
      await assert.rejects(async () => remote.sync.readEntry("relative"), { code: "EINVAL" });
    });

    test("entries apply in order, making parents and replacing other types", async (t) => {
      const { daemon, remote } = await start(t);
      await remote.push(remote.file("was-file", "x"), remote.file("was-dir/sub/f", "x"), remote.file("gone/a/b", "x"));
      await remote.push(
        remote.file("was-file/f", "below"),
        remote.file("was-dir", "flat"),
        remote.delete("gone"),
        remote.delete("never/existed"),
        remote.file("twice", "first"),
        remote.file("twice", "last"),
        remote.file("brief/f", "x"),
        remote.delete("brief"),
        remote.file(`${daemon.mount}/./x/..//tidy`, "normalised"),
      );
      const live = Object.entries(await seenByNewHost(remote)).filter(([, text]) => text !== DELETED);
      assert.deepEqual(Object.fromEntries(live), {
        "was-file": DIR,
        "was-file/f": "below",
        "was-dir": "flat",
        twice: "last",
        tidy: "normalised",
      });
      assert.equal((await remote.sync.readEntry(daemon.path("was-file"))).mode, 0o755);
    });

    test("an entry that already matches takes no rev", async (t) => {
      const { remote } = await start(t);
      const entries = () => [
        remote.dir("d"),
        remote.file("d/f", "same"),
        remote.symlink("l", "d"),
        remote.delete("no"),
      ];
      await remote.push(...entries());
      const { currentRev } = await remote.sync.watermarks({ settle: true });
      await remote.push(...entries());
      assert.equal((await remote.sync.watermarks({ settle: true })).currentRev, currentRev);
    });

    test("entries outside the mount are accepted and written nowhere", async (t) => {
      const { daemon, remote } = await start(t);
      const outside = [`${daemon.tmp}/f`, `${daemon.mount}-sibling/f`, `${daemon.mount}/../up`];
      await remote.push(remote.dir(dirname(daemon.mount), 0o700), ...outside.map((path) => remote.file(path, "x")));
      await remote.push(remote.delete(daemon.bin));
      assert.deepEqual([...outside, `${daemon.dir}/up`].filter(existsSync), []);
      assert(existsSync(daemon.bin));
      assert.deepEqual(await seenByNewHost(remote), {});
    });

    test("a delete of the mount or an ancestor only empties it", async (t) => {
      const { daemon, remote } = await start(t);
      for (const path of [daemon.mount, daemon.dir]) {
        await remote.push(remote.file("d/f", "x"));
        await remote.push(remote.delete(path));
        assert.equal((await remote.sync.readEntry(daemon.path("d/f"))).kind, "delete");
      }
      await remote.push(remote.file("again", "x"));
      assert.equal((await seenByNewHost(remote)).again, "x");
      assert(existsSync(daemon.bin));
    });

    test("a push with a missing or wrong-sized chunk, or a broken stream, changes nothing", async (t) => {
      const { remote } = await start(t);
      const [good, absent] = [remote.file("good", "sent"), remote.file("bad", "never sent")];
      const resized = { ...good, path: absent.path, size: 3, chunks: [{ ...good.chunks[0], size: 3 }] };
      for (const bad of [absent, resized]) {
        await remote.upload([good]);
        await assert.rejects(remote.commit([good, bad]), (error) => error.code === undefined);
      }
      await remote.upload([good]);
      const changes = streamOf(
        (function* () {
          yield good;
          throw new Error("the host's storage failed");
        })(),
      );
      await assert.rejects(async () => remote.sync.push({ senderRev: 9, changes }));
      assert.deepEqual((await remote.sync.watermarks()).fetchCursor, START);
      assert.deepEqual(await seenByNewHost(remote), {});
    });

    test("bad entries are refused with their path, and nothing changes", async (t) => {
      const { daemon, remote } = await start(t);
      const [good, file] = [remote.file("good", "fine"), remote.file("bad", "fine")];
      const faults = {
        "an unknown kind": { kind: "socket" },
        "a size that disagrees with the chunks": { size: 5 },
        "a short chunk before the last": { size: 8, chunks: [file.chunks[0], file.chunks[0]] },
        "a short hash": { chunks: [{ hash: new Uint8Array(5), size: 4 }] },
        "a text mtime": { mtime: "yesterday" },
        "a negative mode": { mode: -1 },
        "a symlink without a target": { kind: "symlink" },
        "a target with NUL": { kind: "symlink", target: "a\0b" },
        "a 2,000-byte name": { path: daemon.path("n".repeat(2000)) },
        "an empty path": { path: "" },
        "a relative path": { path: "bad" },
        "a path with NUL": { path: daemon.path("a\0b") },
        "a path above the root": { path: "/../bad" },
      };
      for (const [fault, fields] of Object.entries(faults)) {
        const bad = { ...file, ...fields };
        await remote.upload([good]);
        await assert.rejects(remote.commit([good, bad]), (error) => {
          assert.deepEqual({ fault, code: error.code, path: error.path }, { fault, code: "EINVAL", path: bad.path });
          return true;
        });
      }
      assert.deepEqual(await seenByNewHost(remote), {});
    });
  },
  ["fuse", "shim", "none"],
);

eachBackend((backend) => {
  const start = (t) => startWithRemote(t, { backend });

  test("a push sets modes and times, for the workspace user, and spares the root's mode", async (t) => {
    const { daemon, remote } = await start(t);
    const root = await daemon.sh("stat -c %a .");
    await remote.push(remote.dir(daemon.mount, 0o777), remote.file("d/f", "x", 0o640), remote.symlink("l", "d"));
    assert.equal(await daemon.sh("stat -c '%a %.3Y' d/f"), `640 ${MTIME / 1000}\n`);
    assert.equal(await daemon.sh('find . ! -uid "$(id -u)" -o ! -gid "$(id -g)"'), "");
    assert.equal(await daemon.sh("stat -c %a ."), root);
  });

  test("a window has each path once, in its current state", async (t) => {
    const { daemon, remote } = await start(t);
    for (const text of ["one", "two", "three"]) {
      await daemon.sh(`printf ${text} > f`);
      await remote.sync.watermarks({ settle: true });
    }
    assert.deepEqual(
      (await remote.fetch()).map((entry) => String(remote.content(entry))),
      ["three"],
    );
    assert.deepEqual(await remote.fetch(), []);
  });

  test("a fetch resumes after any entry, in the order of UTF-16", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir d; cd d; touch a a.b 'a b' B \u{10000} \uffee \ue000 é; mkdir a-; touch a-/x");
    await remote.fetch();
    await daemon.sh("mv d e");
    const { entries } = await remote.list();
    assert.equal(remote.inside(entries).length, 22);
    for (const [i, { rev, path }] of entries.entries()) {
      assert.deepEqual((await remote.list({ after: { rev, path } })).entries, entries.slice(i + 1));
      const before = await remote.list({ through: { rev, path } });
      assert.deepEqual(before, { entries: entries.slice(0, i + 1), currentCursor: { rev, path } });
    }
  });

  test("a path changed after `through` waits for a later window", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("printf 1 > stays; printf 1 > moves");
    const through = { rev: (await remote.sync.watermarks({ settle: true })).currentRev, path: null };
    await daemon.sh("printf 2 > moves");
    const { entries, currentCursor } = await remote.list({ through });
    assert.deepEqual([remote.inside(entries).map((entry) => remote.name(entry)), currentCursor], [["stays"], through]);
    remote.cursor = through;
    assert.deepEqual(await remote.changes(), { moves: "2" });
    const beyond = await remote.list({ through: { rev: Number.MAX_SAFE_INTEGER, path: null } });
    assert.deepEqual(beyond.currentCursor, remote.cursor);
  });

  test("`ignore` drops paths by whole segments", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir -p a/skip; touch a/skip/f a/skipper skip");
    const { entries } = await remote.list({ ignore: ["skip"] });
    assert.deepEqual(
      remote
        .inside(entries)
        .map((entry) => remote.name(entry))
        .sort(),
      ["a", "a/skipper"],
    );
  });

  test("removing a directory gives a delete with `prior` for everything in it", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir -p d/e; echo hi > d/e/f; ln -s e d/l");
    const priors = Object.fromEntries((await remote.fetch()).map((entry) => [remote.name(entry), priorOf(entry)]));
    assert.match(priors["d/e/f"], /^cc4758e1.*c40df$/);
    await daemon.sh("rm -r d");
    assert.deepEqual(
      Object.fromEntries((await remote.fetch()).map((entry) => [remote.name(entry), entry.prior])),
      priors,
    );
  });

  test("a directory that is renamed and made again hides nothing", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir -p d/e; printf x > d/e/f");
    await remote.fetch();
    await daemon.sh("mv d moved; mkdir d");
    const { d, ...changes } = await remote.changes();
    assert.notEqual(d, DELETED);
    assert.deepEqual(changes, { "d/e": DELETED, "d/e/f": DELETED, moved: DIR, "moved/e": DIR, "moved/e/f": "x" });
  });

  test("calls go on while a fetch is unread, and after it is cancelled", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("for i in $(seq 3000); do echo $i > a-name-long-enough-to-fill-the-window-$i; done");
    const reader = (await remote.sync.fetchChanges({ after: START })).stream.getReader();
    const first = [];
    while (first.length < 10) first.push((await reader.read()).value);
    assert.deepEqual((await remote.sync.hasObjects(hashesIn(first))).map(hex), hashesIn(first).map(hex));
    await remote.push(remote.file("meanwhile", "x"));
    await reader.cancel();
    assert.equal((await remote.fetch()).filter((entry) => remote.name(entry) !== "meanwhile").length, 3000);
  });
});
