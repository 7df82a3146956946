// Nothing is lost across stops, crashes, lost indexes and replaced sandboxes.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { existsSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { DatabaseSync } from "node:sqlite";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Host } from "./support/host.ts";
import { assertSameTree, sh, startDaemon, workspaceTree } from "./support/index.ts";
import { attach, DELETED, DIR, startWithRemote } from "./support/remote.ts";
import { START } from "./support/wire.ts";
import { eachBackend, indexFile, recovered } from "./support/workspaces.ts";

function removeIndex(daemon) {
  const index = indexFile(daemon);
  for (const suffix of ["", "-wal", "-shm"]) rmSync(index + suffix, { force: true });
}

const stopAnd = (action) => async (daemon) => {
  await daemon.stop();
  await action(daemon);
};

const INTERRUPTIONS = {
  "a clean stop": (daemon) => daemon.stop(),
  "a SIGKILL of every process": (daemon) => daemon.crash(),
  "a SIGKILL of the supervisor": (daemon) => daemon.stop("SIGKILL"),
  "a deleted index": stopAnd(removeIndex),
  "an index of noise": stopAnd((daemon) => writeFileSync(indexFile(daemon), randomBytes(50_000))),
  "an index damaged past its first page": stopAnd((daemon) =>
    writeFileSync(indexFile(daemon), readFileSync(indexFile(daemon)).fill(0xa5, 4096)),
  ),
};

test("an index of a newer format is refused, and left as it is", async (t) => {
  const daemon = await startDaemon(t);
  await daemon.stop();
  const index = new DatabaseSync(indexFile(daemon));
  assert.notEqual(index.prepare("PRAGMA user_version").get().user_version, 0);
  index.exec("PRAGMA user_version = 9999");
  index.close();
  const before = readFileSync(indexFile(daemon));
  await assert.rejects(daemon.start(), /index\.db.*format 9999/);
  assert(readFileSync(indexFile(daemon)).equals(before));
});

eachBackend((backend) => {
  async function startWithHistory(t, options = {}) {
    const daemon = await startDaemon(t, { backend, ...options });
    const host = new Host(t, daemon);
    await host.write("from-host/f", "host");
    await host.write("deleted-by-host", "x");
    await host.sh("mkdir d; printf command > d/f; head -c 700000 /dev/urandom > big; ln -s d link; touch brief");
    await host.remove("deleted-by-host");
    await host.sh("rm brief");
    await host.assertInSync();
    return { daemon, host };
  }

  for (const [interruption, interrupt] of Object.entries(INTERRUPTIONS)) {
    test(`the same host and a new one converge after ${interruption}`, async (t) => {
      const { daemon, host } = await startWithHistory(t);
      await daemon.sh("mkdir fresh; printf unfetched > fresh/f");
      const expected = await workspaceTree(daemon);
      await interrupt(daemon);
      await host.write("meanwhile", "host");
      expected.set("meanwhile", host.tree().get("meanwhile"));
      await daemon.start();
      await host.sh("true");
      assertSameTree(host.tree(), expected);
      await host.assertInSync();
      const fresh = new Host(t, daemon);
      await fresh.sh("true");
      assertSameTree(fresh.tree(), expected);
    });
  }

  test("edits and deletes just before a crash are fetched after it", async (t) => {
    const { daemon, host } = await startWithHistory(t);
    await daemon.sh("printf COMMAND 1<> d/f; rm big; mv from-host moved");
    const expected = await workspaceTree(daemon);
    await daemon.crash();
    await daemon.start();
    await host.sh("true");
    assertSameTree(host.tree(), expected);
  });

  test("edits made while the daemon was down are fetched", async (t) => {
    const { daemon, host } = await startWithHistory(t);
    await daemon.stop();
    await daemon.sh(`touch -r d/f "$TMPDIR/time"; printf COMMAND 1<> d/f; touch -r "$TMPDIR/time" d/f
      rm link; chmod 600 big; mv from-host moved; echo new > new`);
    const expected = await workspaceTree(daemon);
    await daemon.start();
    await host.sh("true");
    assertSameTree(host.tree(), expected);
  });

  test("a restart resends nothing, and revs only rise", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await remote.push(remote.file("pushed", "x"));
    await daemon.sh("printf x > written");
    await remote.fetch();
    for (const stop of [() => daemon.stop(), () => daemon.crash()]) {
      await stop();
      await daemon.start();
      await remote.reconnect();
      const marks = await remote.sync.watermarks();
      assert.deepEqual(marks.fetchCursor, { rev: remote.rev, path: null });
      assert(marks.currentRev >= remote.cursor.rev);
      assert.deepEqual(await remote.changes(), {});
    }
  });

  test("deletes stay available across a restart", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, seed: "touch f kept" });
    await remote.fetch();
    await daemon.sh("rm f");
    await remote.sync.watermarks({ settle: true });
    await daemon.restart();
    await remote.reconnect();
    assert.deepEqual(await remote.changes(), { f: DELETED });
  });

  test("an index restored from a backup reuses no rev", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, seed: "touch kept" });
    await remote.fetch();
    await daemon.stop();
    await sh("cp -a state backup", { cwd: daemon.dir });
    await daemon.start();
    await remote.reconnect();
    await daemon.sh("touch 1 2 3 4 5");
    await remote.fetch();
    await daemon.stop();
    await sh("rm -r state; mv backup state", { cwd: daemon.dir });
    await daemon.sh("printf new > 0");
    await daemon.start();
    await remote.reconnect();
    assert.deepEqual(await remote.changes(), {}, "the host has history of its own, and has not pushed");
    await remote.push(remote.dir("pushed"));
    assert.equal((await remote.changes())[0], "new");
  });

  test("content that was there is kept, offered, and left in place", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, seed: "mkdir d; printf old > d/f; ln -s d l" });
    assert.deepEqual(await remote.changes(), { d: DIR, "d/f": "old", l: "-> d" });
    await remote.push(remote.file("pushed", "host"));
    await daemon.sh("printf new > d/g");
    await daemon.stop();
    assert.equal(await daemon.sh("ls -A; cat d/f d/g pushed"), "d\nl\npushed\noldnewhost");
  });

  const REPLACEMENTS = {
    "an emptied tree": (daemon) => daemon.sh("rm -rf ./*"),
    "a missing tree": (daemon) => rmSync(daemon.mount, { recursive: true }),
    "another tree": async (daemon) => {
      await daemon.sh('mkdir "$TMPDIR/other"; printf x > "$TMPDIR/other/foreign"');
      renameSync(daemon.mount, `${daemon.mount}.old`);
      renameSync(`${daemon.tmp}/other`, daemon.mount);
    },
  };
  for (const [replacement, replace] of Object.entries(REPLACEMENTS)) {
    test(`an old index over ${replacement} deletes nothing on the host`, async (t) => {
      const { daemon, host } = await startWithHistory(t);
      const expected = host.tree();
      await daemon.stop();
      await replace(daemon);
      await daemon.start();
      await host.pull();
      await host.sh("rm -f foreign");
      assertSameTree(host.tree(), expected);
      await host.assertInSync();
    });
  }

  test("a new, empty sandbox is refilled", async (t) => {
    const { daemon, host } = await startWithHistory(t);
    const expected = host.tree();
    await daemon.stop();
    for (const dir of [daemon.mount, daemon.stateDir]) rmSync(dir, { recursive: true });
    await daemon.start();
    assert.equal(await host.sh("cat link/f"), "command");
    assertSameTree(host.tree(), expected);
    await host.assertInSync();
  });

  test("a host's old deletes and versions destroy nothing that it never fetched", async (t) => {
    const { daemon, host } = await startWithHistory(t);
    await daemon.sh("printf precious > deleted-by-host; mkdir brief; printf precious > brief/f; printf newer > d/f");
    await daemon.stop();
    removeIndex(daemon);
    await daemon.start();
    assert.equal(await host.sh("cat deleted-by-host brief/f d/f"), "preciouspreciouscommand");
    assert.deepEqual(recovered(daemon), ["d/f: newer"]);
    await host.assertInSync();
  });

  test("another secret means another host, which has to push everything", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, secret: "first" });
    await remote.push(remote.file("f", "x"));
    await daemon.restart({ RPC_CLIENT_SECRET: "second" });
    assert.deepEqual((await (await attach(daemon)).sync.watermarks()).fetchCursor, START);
  });

  test("COMPUTERD_DB places the index, or discards it at exit", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, env: { COMPUTERD_DB: "memory" } });
    const cursorAfterRestart = async () => {
      await remote.push(remote.file("f", "kept"));
      await daemon.restart();
      await remote.reconnect();
      assert.equal(await daemon.sh("cat f"), "kept");
      return (await remote.sync.watermarks()).fetchCursor.rev;
    };
    assert.equal(await cursorAfterRestart(), 0);
    await daemon.restart({ COMPUTERD_DB: `${daemon.dir}/elsewhere/sync.db` });
    await remote.reconnect();
    assert.equal(await cursorAfterRestart(), remote.rev);
    assert(existsSync(daemon.env.COMPUTERD_DB));
  });

  test("the other backend takes over the tree and the index", async (t) => {
    const { daemon, host } = await startWithHistory(t);
    await daemon.sh("rm big");
    await daemon.restart({ FUSE_MOUNT: backend === "fuse" ? "shim" : "auto" });
    assert.equal(await host.sh("ls -A"), "d\nfrom-host\nlink\n");
    await host.assertInSync();
  });

  const CRASHES = {
    "every process": (daemon) => daemon.crash().then(() => daemon.start()),
    mountd: (daemon) => daemon.killWorker("mountd"),
  };
  for (const [victim, crash] of Object.entries(CRASHES)) {
    test(`a push is all or nothing when ${victim} dies during it`, async (t) => {
      const { daemon, remote } = await startWithRemote(t, { backend });
      // A host that has never fetched cannot be told from a new one when it reconnects.
      await remote.fetch();
      const batch = (version) => [
        ...Array.from({ length: 400 }, (_, i) => remote.file(`d${i % 20}/f${i}`, `${version} ${i}\n`)),
        remote.delete(`only-${version - 1}`),
        remote.file(`only-${version}/f`, `${version} last\n`),
      ];
      // The first push, left alone, shows how long one takes; the kills are spread over that time.
      let [applied, appliedRev, duration] = [-1, 0, 0];
      for (const fraction of [undefined, 0.2, 0.4, 0.55, 0.7, 0.8, 0.9]) {
        const entries = batch(applied + 1);
        await remote.upload(entries);
        const began = performance.now();
        const answered = remote.commit(entries).then(
          () => true,
          () => false,
        );
        if (fraction) await sleep(duration * fraction).then(() => crash(daemon));
        const wasAnswered = await answered;
        duration ||= performance.now() - began;
        await remote.reconnect();
        const { fetchCursor } = await remote.sync.watermarks({ settle: true });
        if (wasAnswered || fetchCursor.rev === remote.rev) [applied, appliedRev] = [applied + 1, remote.rev];
        assert.equal(fetchCursor.rev, appliedRev);
        assert.equal(await daemon.sh("cat */f* | cut -d' ' -f1 | uniq -c | xargs"), `401 ${applied}\n`);
        assert.equal(await daemon.sh("ls -A | grep -v '^d'"), `only-${applied}\n`);
        assert.deepEqual(await remote.changes(), {});
      }
    });
  }
});
