// The sync rules, with the real host: echoes, cut connections, copies of a sandbox and missing volumes.

import assert from "node:assert/strict";
import { test } from "node:test";
import { listenToChanges } from "./support/changes.ts";
import { assertSameTree, needs, sh, startDaemon, workspaceTree } from "./support/index.ts";
import { Line } from "./support/line.ts";
import { setting } from "./support/random.ts";
import { attach } from "./support/remote.ts";
import { eachBackend, mountAt, python, recovered } from "./support/workspaces.ts";

const KEPT_DELETES = 10_000;

/** With something of its own to push, the host cannot acknowledge a pull, and sends it back later. */
async function pullToEcho(host) {
  await host.write("unrelated", crypto.randomUUID());
  await host.pull();
}

/** The first may only finish a push or pull that was cut. */
async function sync(host) {
  await host.sh("true");
  await host.sh("true");
}

async function assertOnBothSides(host, path, text) {
  await sync(host);
  assert.equal(await host.daemon.sh(`cat ${path}`), text);
  await host.assertInSync();
  assert.deepEqual(recovered(host.daemon), []);
}

const copySandbox = (daemon) => sh("mkdir copy; cp -a workspace state copy", { cwd: daemon.dir });
const restoreSandbox = (daemon) => sh("rm -r workspace state; mv copy/* .", { cwd: daemon.dir });

eachBackend((backend) => {
  async function start(t, options) {
    const daemon = await startDaemon(t, { backend, ...options });
    const line = new Line(daemon);
    return { daemon, line, host: line.host };
  }

  test("a new host's push does not return after a cut", async (t) => {
    const { line, host } = await start(t);
    await host.write("f", "v1");
    await host.push();
    line.cut();
    await host.write("f", "v2");
    await host.pull();
    await assertOnBothSides(host, "f", "v2");
  });

  test("a push does not return while the old connection still answers pings", async (t) => {
    const { line, host } = await start(t);
    await host.write("earlier", "host");
    await host.sh("echo command > earlier");
    await host.write("f", "v1");
    await host.push();
    line.abandon();
    await host.write("f", "v2");
    await host.pull();
    await assertOnBothSides(host, "f", "v2");
  });

  test("an echoed delete spares a directory that was made again", async (t) => {
    const { daemon, line, host } = await start(t);
    await host.sh("mkdir a; echo old > a/o");
    await daemon.sh("rm -r a");
    await pullToEcho(host);
    await daemon.sh("mkdir a; echo new > a/n");
    await line.cutPull();
    await assertOnBothSides(host, "a/n", "new\n");
  });

  for (const [event, provoke] of Object.entries({
    "a reconnection": ({ line }) => line.cut(),
    "a look at /api/changes": ({ daemon }) => listenToChanges(daemon),
  })) {
    test(`an echoed directory spares newer work in it after ${event}`, async (t) => {
      const { daemon, line, host } = await start(t);
      await host.sh("ln -s /T a");
      await daemon.sh("rm a; mkdir a; echo old > a/f");
      await pullToEcho(host);
      const listener = await provoke({ daemon, line });
      await daemon.sh("chmod 700 a; echo new > a/f");
      await listener?.hear("a/f");
      await assertOnBothSides(host, "a/f", "new\n");
      assert.equal(host.tree().get("a"), "dir 700");
    });
  }

  test("a directory's earlier mode is no echo from a host that has fetched the later one", async (t) => {
    const { daemon, host } = await start(t);
    await daemon.sh("mkdir -m 755 a");
    await pullToEcho(host);
    await daemon.sh("chmod 700 a");
    await pullToEcho(host);
    await host.pull();
    // Unlike `fs.chmod`, this keeps the time.
    host.workspace.provider().chmodSync(daemon.path("a"), 0o755);
    await sync(host);
    assert.equal(host.tree().get("a"), "dir 755");
    await host.assertInSync();
  });

  for (const pulls of [5, 40]) {
    test(`an echo is known after ${pulls} later versions whose pulls were cut`, async (t) => {
      const { daemon, line, host } = await start(t);
      await host.sh("printf v0 > f");
      await daemon.sh("printf v1 > f");
      await pullToEcho(host);
      for (let version = 2; version < 2 + pulls; version++) {
        await daemon.sh(`printf v${version} > f`);
        // Cut any later, the next pull would resume this one, which leaves out the next version.
        await line.cutPull("entryCount");
      }
      await assertOnBothSides(host, "f", `v${1 + pulls}`);
    });
  }

  test("a deleted path that a resumed push sends as seen through a symlink does not stay", async (t) => {
    const { daemon, line, host } = await start(t);
    await host.write("d/f", "old");
    await host.sh("true");
    await host.remove("d");
    await host.write("target/f", "new");
    await line.cutPush();
    // The resumed push leaves the symlink out, and has target/f as d/f too.
    await host.fs.symlink("target", daemon.path("d"));
    await host.push();
    await host.remove("d");
    await host.write("d/g", "new");
    await assertOnBothSides(host, "d/*", "new");
  });

  for (const first of ["pull", "push"]) {
    test(`a sandbox restored from an older copy gets the tree of a host that begins with a ${first}`, async (t) => {
      const { daemon, host } = await start(t);
      await host.sh("echo old > f; echo old > g; echo same > h");
      await daemon.stop();
      await copySandbox(daemon);
      await daemon.start();
      await host.sh("echo new > f; rm g");
      const expected = host.tree();
      await daemon.stop();
      await restoreSandbox(daemon);
      await daemon.start();
      await host[first]();
      assertSameTree(host.tree(), expected, `the ${first} changed the host`);
      await sync(host);
      assertSameTree(host.tree(), expected);
      await host.assertInSync();
    });

    test(`a copy of the workspace and its state is the same tree to a host that begins with a ${first}`, async (t) => {
      const { daemon, host } = await start(t);
      await host.write("pushed/edited", "old");
      await host.write("pushed/removed", "old");
      await host.sh("mkdir d; for f in edited removed d/removed d/kept a b c d/e d/f; do echo old > $f; done");
      await daemon.sh("echo new | tee edited added > pushed/edited; rm removed d/removed pushed/removed");
      const expected = await workspaceTree(daemon);
      await daemon.stop();
      await copySandbox(daemon);
      await restoreSandbox(daemon);
      await daemon.start();
      await host[first]();
      await sync(host);
      assertSameTree(host.tree(), expected);
      await host.assertInSync();
      assert.deepEqual(recovered(daemon), []);
    });
  }

  for (const [content, seed] of Object.entries({
    nothing: "",
    "an older version of most files": "mkdir d; for i in 1 2 3 4; do echo old | tee f$i > d/f$i; done",
  })) {
    test(`a volume that is not attached, over ${content}, changes nothing on the host`, needs("root"), async (t) => {
      const { daemon, host } = await start(t, { seed });
      const volume = `${daemon.dir}/volume`;
      await daemon.stop();
      await sh("cp -a workspace volume; rm -r state", { cwd: daemon.dir });
      await mountAt(daemon.mount, `--bind ${volume}`);
      await daemon.start();
      await host.sh("mkdir -p d; for i in 1 2 3 4 5; do echo new | tee f$i > d/f$i; done");
      const expected = host.tree();
      for (const change of [`umount ${daemon.mount}`, `mount --bind ${volume} ${daemon.mount}`]) {
        await daemon.stop();
        await sh(change);
        await daemon.start();
        await host.pull();
        assertSameTree(host.tree(), expected, `after ${change}, a pull changed the host`);
        await sync(host);
        assertSameTree(host.tree(), expected, `after ${change}, the host has changed`);
        await host.assertInSync();
      }
    });
  }

  test("an older copy of the workspace alone deletes nothing on the host", async (t) => {
    const { daemon, host } = await start(t);
    await host.sh("mkdir d; for i in 1 2 3 4 5; do echo same | tee f$i > d/f$i; done");
    await daemon.stop();
    await sh("cp -a workspace older", { cwd: daemon.dir });
    await daemon.start();
    await host.sh("echo new | tee f1 later > d/later");
    const expected = host.tree();
    await daemon.stop();
    await sh("rm -r workspace; mv older workspace", { cwd: daemon.dir });
    await daemon.start();
    await host.pull();
    await sync(host);
    assertSameTree(host.tree(), expected);
    await host.assertInSync();
  });

  test("a file is deleted on the host although root had closed its directory", needs("root"), async (t) => {
    const { daemon, host } = await start(t);
    // Through the mount, root has only the workspace user's rights.
    const asRoot = async (source) => {
      if (backend === "fuse") await daemon.stop();
      await daemon.sh(source, { root: true });
      if (backend === "fuse") await daemon.start();
    };
    await host.sh("mkdir d; echo x > d/a; echo x > d/b");
    await asRoot("chown 0:0 d; chmod 700 d");
    await sync(host);
    assert.equal(await host.read("d/a"), "x\n");
    await asRoot("chown --reference=. d; chmod 755 d; rm d/a");
    await sync(host);
    assert.deepEqual([...host.tree().keys()], ["d", "d/b"]);
    await host.assertInSync();
  });

  test("a deleted directory that holds ignored files does not come back", async (t) => {
    const { daemon, host } = await start(t, { env: { MOUNT_IGNORE: "**/node_modules" } });
    await host.sh("mkdir -p apps/a/node_modules; echo x > apps/a/node_modules/m; echo x > apps/a/f; echo x > other");
    await host.remove("apps");
    for (const event of [() => {}, () => daemon.sh("touch apps/a/node_modules/m apps/a"), () => daemon.restart()]) {
      await event();
      await sync(host);
      assert.deepEqual([...host.tree().keys()], ["other"]);
      assert.equal(await daemon.sh("find apps -type f"), "apps/a/node_modules/m\n");
    }
    await host.sh("echo x > apps/a/new");
    assert.deepEqual([...host.tree().keys()], ["apps", "apps/a", "apps/a/new", "other"]);
  });

  test("delete records go once no reader can need them", async (t) => {
    const { daemon, host } = await start(t);
    const [count, recent] = [setting("GROWTH_FILES", 30_000), KEPT_DELETES - 100];
    const forFiles = (from, to, action) =>
      host.sh(python(`import os\nfor i in range(${from}, ${to}): os.${action}(f"d{i % 100}/unique-name-{i}")`));
    const cursorNow = async () => {
      const listener = await listenToChanges(daemon);
      listener.close();
      return listener.cursor;
    };
    const indexBytes = async () => (await daemon.stats()).store_size_bytes;

    await host.sh("mkdir $(seq -f d%g 0 99)");
    await forFiles(0, count, "mknod");
    const [oldCursor, fullBytes] = [await cursorNow(), await indexBytes()];
    await forFiles(recent, count, "remove");
    const recentCursor = await cursorNow();
    await forFiles(0, recent, "remove");
    for (let round = 0; round < 3; round++) await host.sh(`echo ${round} > tick`);
    await host.sh("true");
    await host.assertInSync();

    const bytes = await indexBytes();
    assert(bytes < (fullBytes * 2 * KEPT_DELETES) / count, `the index went from ${fullBytes} to ${bytes} bytes`);
    const listener = await listenToChanges(daemon, recentCursor);
    await listener.hear("tick");
    assert.equal([...listener.kinds.values()].filter((kind) => kind === null).length, recent);
    const refusal = await daemon.fetch(`/api/changes?after=${oldCursor}`);
    assert.equal(refusal.status, 410);
    assert.match((await refusal.json()).message, /after=0/);
    const deletes = (await (await attach(daemon)).fetch()).filter(({ kind }) => kind === "delete");
    assert.equal(deletes.length, 0);
  });
});
