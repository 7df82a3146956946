// What commands cannot do to mountd: make it grow with a tree's depth, hash for a listener, or be locked out of a full disk.

import assert from "node:assert/strict";
import { test } from "node:test";
import { listenToChanges } from "./support/changes.ts";
import { Host } from "./support/host.ts";
import { needs, startDaemon } from "./support/index.ts";
import { hashesIn, startWithRemote } from "./support/remote.ts";
import { MIB, peakMemory } from "./support/usage.ts";
import { CHUNK_BYTES, hex } from "./support/wire.ts";
import { eachBackend, mountAt, python } from "./support/workspaces.ts";

const DEEP_TREE = python(`
import os
os.mkdir("deep"); os.chdir("deep")
for _ in range(3000): os.mkdir("n" * 255); os.chdir("n" * 255)
open("bottom", "w").write("x")`);

const REMOVALS = {
  async "a recursive DELETE removes it"({ daemon }) {
    const answer = await daemon.fetch("/api/files/deep?recursive=true", { method: "DELETE" });
    assert(answer.ok, await answer.text());
    assert.equal(await daemon.sh("ls -A"), "");
  },
  async "a pushed file replaces it"({ daemon, remote }) {
    await remote.push(remote.file("deep", "flat"));
    // No host has the file at the bottom, and it is too deep for recovery/.
    assert.equal(await daemon.sh("cat deep; find displaced-*-deep -type f -printf ' %f'"), "flat bottom");
  },
};

for (const [removal, remove] of Object.entries(REMOVALS)) {
  test(`on the shim, a tree 3,000 long names deep is fetched in flat memory, and ${removal}`, async (t) => {
    const wrapper = ["prlimit", "--nofile=1024"];
    const { daemon, remote } = await startWithRemote(t, { backend: "shim", wrapper });
    const mountd = await daemon.workerPid("mountd");
    await remote.fetch();
    const before = peakMemory(mountd);
    const assertFlat = () => {
      const growth = peakMemory(mountd) - before;
      assert(growth < 32 * MIB, `peak memory grew by ${growth} bytes`);
    };
    await daemon.sh(DEEP_TREE);
    assert.equal((await remote.fetch()).length, 1 + Math.floor((4095 - "deep".length) / 256));
    assertFlat();
    await remove({ daemon, remote });
    await remote.fetch();
    assertFlat();
  });
}

eachBackend((backend) => {
  test("reporting a changed path hashes nothing, and the next fetch is right", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    const hashed = async () => (await daemon.stats()).hashed_bytes_total;
    await daemon.sh("head -c 16M /dev/urandom > big");
    const known = new Set(hashesIn(await remote.fetch()).map(hex));
    const [listener, before] = [await listenToChanges(daemon), await hashed()];
    for (const edit of ["echo 1 >> big", "printf changed 1<> big", "echo 2 >> big", "echo 3 >> big"]) {
      await daemon.sh(edit);
      await listener.hear("big");
    }
    await daemon.sh("echo x > new");
    await listener.hear("new");
    assert.equal((await hashed()) - before, 0);

    const big = (await remote.fetch()).find((entry) => remote.name(entry) === "big");
    assert.equal(hashesIn([big]).filter((hash) => !known.has(hex(hash))).length, 2);
    await daemon.sh("cmp - big", { input: remote.content(big) });
    const fetchHashed = (await hashed()) - before;
    // Sending a chunk checks it against its hash.
    if (backend === "fuse") assert(fetchHashed <= 6 * CHUNK_BYTES, `the fetch hashed ${fetchHashed} bytes`);
  });

  for (const [place, dirs] of Object.entries({
    "the workspace": ["mount"],
    "the workspace and the state": ["mount", "stateDir"],
  })) {
    test(`the host can run a command on a full disk under ${place}, each time`, needs("root"), async (t) => {
      const prepare = async (daemon) => {
        await mountAt(`${daemon.dir}/small`, "-t tmpfs -o size=64m,mode=755 none");
        for (const dir of dirs) daemon[dir] = `${daemon.dir}/small/${dir}`;
        daemon.env.STATE_DIR = daemon.stateDir;
      };
      const daemon = await startDaemon(t, { backend, prepare });
      const host = new Host(t, daemon);
      await host.sh("echo old > edited; echo old > removed");
      for (const change of [
        () => host.write("edited", "new"),
        () => host.remove("removed"),
        () => host.write("d/added", "new"),
      ]) {
        const filled = await daemon.trySh("cat /dev/zero > junk");
        assert.match(filled.stderr, /No space left on device/);
        await change();
        await host.sh("rm junk");
        await host.sh("true");
        await host.assertInSync();
      }
      assert.equal(await daemon.sh("ls -A . d; cat edited d/added"), ".:\nd\nedited\n\nd:\nadded\nnewnew");
      assert.equal((await daemon.info()).workers.mountd.restarts, 0);
    });
  }
});
