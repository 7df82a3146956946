// Sync under churn, at its limits and on a full disk, and what it holds on to.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { needs, sh, startDaemon, until } from "./support/index.ts";
import { setting } from "./support/random.ts";
import { hashesIn, startWithRemote } from "./support/remote.ts";
import { heap, MIB, peakMemory, total } from "./support/usage.ts";
import { hex, streamOf } from "./support/wire.ts";
import { background, eachBackend, mountAt, python, stateFiles } from "./support/workspaces.ts";

const CHURN = python(`
import os, select, sys
round = 0
print("churning")
while not select.select([sys.stdin], [], [], 0.002)[0]:
    round += 1
    with open("rewritten", "wb") as file: file.write(os.urandom(600_000))
    with open("log", "a") as file: print("line", round, file=file)
    with open("patched", "r+b") as file: file.seek(round * 4099 % 1_500_000); file.write(os.urandom(9))
    with open("next", "w") as file: print(round, file=file)
    os.rename("next", "replaced")
    os.makedirs(f"d{round}/sub")
    with open(f"d{round}/sub/f", "w") as file: print(round, file=file)
    if round > 3: os.remove(f"d{round - 3}/sub/f"); os.removedirs(f"d{round - 3}/sub")`);

async function assertNothingHeld(daemon) {
  await until("chunks to be reclaimed", async () => {
    assert.partialDeepStrictEqual(await daemon.stats(), { held_chunks: 0, held_bytes: 0 });
    assert.deepEqual([...stateFiles(daemon, "objects"), ...stateFiles(daemon, "staging")], []);
    return true;
  });
}

eachBackend((backend) => {
  const start = (t, options) => startWithRemote(t, { backend, ...options });

  test("pulls complete while a command rewrites, appends and deletes", async (t) => {
    const daemon = await startDaemon(t, { backend });
    const host = new Host(t, daemon);
    await host.sh("head -c 1600000 /dev/urandom > patched");
    const churn = await background(daemon, CHURN);
    await churn.waitFor("churning");
    for (let round = 0; round < 15; round++) {
      await host.sh("true");
      await host.pull();
    }
    await churn.finish();
    await host.sh("true");
    await host.assertInSync();
  });

  test("what a closed session staged or was offered is reclaimed", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.upload([remote.file("never-pushed", randomBytes(3 * MIB))]);
    await daemon.sh("head -c 3000000 /dev/urandom > f");
    await remote.list();
    await daemon.sh("rm f");
    assert((await daemon.stats()).held_chunks > 0);
    remote.client.close();
    await assertNothingHeld(daemon);
  });

  test("state and memory return to their start after many rewrites", needs("root"), async (t) => {
    const { daemon, remote } = await start(t);
    const [rounds, size] = [setting("GARBAGE_ROUNDS", 30), setting("GARBAGE_MIB", 4)];
    const rewrite = async () => {
      await daemon.sh(`head -c ${size}M /dev/urandom > f`);
      await remote.fetch();
      remote.objects.clear();
    };
    await rewrite();
    const before = await total(daemon, heap);
    for (let round = 0; round < rounds; round++) {
      await rewrite();
      assert((await daemon.stats()).held_bytes <= 3 * size * MIB, "old versions pile up");
    }
    await daemon.sh("rm f");
    await remote.fetch();
    await remote.fetch();
    await assertNothingHeld(daemon);
    const stateBytes = Number.parseInt(await sh(`du -sb ${daemon.stateDir}`), 10);
    assert(stateBytes < 8 * MIB, `${stateBytes} bytes of state remain`);
    const growth = (await total(daemon, heap)) - before;
    assert(growth < 16 * MIB, `memory grew by ${growth} bytes`);
  });

  test("one changed byte in a large file is one new chunk, in flat memory", needs("root"), async (t) => {
    const { daemon, remote } = await start(t);
    const size = setting("LARGE_FILE_MIB", 256);
    const before = await total(daemon, peakMemory);
    await daemon.sh(`head -c ${size}M /dev/urandom > big`);
    const first = await remote.list();
    const known = new Set(hashesIn(first.entries).map(hex));
    assert.equal(known.size, size * 2);
    const { hashed_bytes_total: hashed } = await daemon.stats();
    await daemon.sh(
      python(
        "f = open('big', 'r+b'); f.seek(5000000); byte = f.read(1)[0]; f.seek(5000000); f.write(bytes([byte ^ 1])); f.close()",
      ),
    );
    const { entries } = await remote.list({ after: first.currentCursor });
    assert.equal(hashesIn(entries).filter((hash) => !known.has(hex(hash))).length, 1);
    if (backend === "fuse")
      assert((await daemon.stats()).hashed_bytes_total - hashed <= 2 * MIB, "it was all hashed again");
    const growth = (await total(daemon, peakMemory)) - before;
    assert(growth < 32 * MIB, `peak memory grew by ${growth} bytes`);
  });

  for (const [place, dirs] of Object.entries({
    "the tree": ["mount"],
    "the tree and the state": ["mount", "stateDir"],
  })) {
    test(`a full disk under ${place} is reported, and survived`, needs("root"), async (t) => {
      const prepare = async (daemon) => {
        await mountAt(`${daemon.dir}/small`, "-t tmpfs -o size=16m,mode=755 none");
        for (const dir of dirs) daemon[dir] = `${daemon.dir}/small/${dir}`;
        daemon.env.STATE_DIR = daemon.stateDir;
      };
      const { daemon, remote } = await start(t, { prepare });
      await remote.push(remote.file("kept", "old"));
      const filled = await daemon.trySh("printf x > early; head -c 20M /dev/zero > filler");
      assert.match(filled.stderr, /No space left on device/);

      const batch = [remote.file("kept", "new"), remote.file("big", randomBytes(2 * MIB))];
      await assert.rejects(remote.push(...batch), /space|full/i);
      assert.equal(await daemon.sh("ls -A; cat kept"), "early\nfiller\nkept\nold");
      await remote.fetch().catch((error) => assert.match(error.message, /space|full/i));

      await daemon.sh("rm filler");
      await until("space to return", () => daemon.sh("head -c 4M /dev/zero > probe; rm probe; echo room"));
      await remote.push(...batch);
      assert.equal(await daemon.sh("cat kept; wc -c < big"), `new${2 * MIB}\n`);
      assert.partialDeepStrictEqual(await (await remote.successor()).changes(), { early: "x", kept: "new" });
      assert.equal((await daemon.info()).workers.mountd.restarts, 0);
    });
  }

  test("names and paths work up to their limits, and are refused past them", async (t) => {
    const { daemon, remote } = await start(t);
    const pathOf = (length) => `${`${daemon.mount}/`.padEnd(length - 1, "deep/")}f`;
    const fitting = [daemon.path("n".repeat(255)), daemon.path("é".repeat(127)), pathOf(4095)];
    await remote.push(...fitting.map((path) => remote.file(path, "x")));
    assert.equal(await daemon.sh(`cat ${fitting.join(" ")}`), "xxx");
    const files = (await (await remote.successor()).fetch()).filter(({ kind }) => kind === "file");
    assert.deepEqual(files.map(({ path }) => path).sort(), fitting.sort());
    for (const path of [
      daemon.path("n".repeat(256)),
      daemon.path("é".repeat(128)),
      pathOf(4200 + daemon.mount.length),
    ]) {
      await assert.rejects(remote.push(remote.file(path, "x")), { code: "EINVAL", message: /255|4095/ });
    }
    await assert.rejects(remote.push(remote.symlink("l", "t".repeat(4096))), { code: "EINVAL" });
    await remote.catchUp();
    await remote.push(remote.delete("deep"));
    assert.equal(await daemon.sh("ls | wc -l"), "2\n");
  });

  test("a tree deeper than any path works locally and stalls nothing", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh(
      `${python("import os\nfor _ in range(600): os.mkdir('directory'); os.chdir('directory')")}; printf x > f`,
    );
    const entries = await remote.fetch();
    assert(entries.some((entry) => remote.name(entry) === "f"));
    assert(entries.every((entry) => remote.name(entry).length <= 4095));
    await daemon.sh("rm -r directory");
    assert.equal((await remote.fetch()).length, entries.length - 1);
  });
});

test("a push of more than 1,000,000 entries is refused", { skip: !setting("HEAVY", 0) && "set HEAVY=1" }, async (t) => {
  const { remote } = await startWithRemote(t, {});
  const changes = streamOf(Array.from({ length: 1_000_001 }, (_, i) => remote.delete(`f${i}`)));
  await assert.rejects(async () => remote.sync.push({ senderRev: remote.rev, changes }), /1,?000,?000/);
});
