// MOUNT_IGNORE: paths that commands use and sync leaves out.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { Daemon, startDaemon, within } from "./support/index.ts";
import { DELETED, DIR, startWithRemote } from "./support/remote.ts";
import { eachBackend, manyFiles } from "./support/workspaces.ts";

test("info lists the patterns as the host spells them", async (t) => {
  const daemon = await startDaemon(t);
  assert.partialDeepStrictEqual((await daemon.info()).ignore, { supported: true, enabled: false, patterns: [] });
  await daemon.restart({
    MOUNT_IGNORE: ` ${daemon.mount}/dist/ ,, /**/x,/a/**,**/node_modules,!**/node_modules/.bin,/dist,${daemon.mount}s/y`,
  });
  const { ignore } = await daemon.info();
  const patterns = [
    "/dist",
    "**/x",
    "/a/**",
    "**/node_modules",
    "!**/node_modules/.bin",
    "/dist",
    `${daemon.mount}s/y`,
  ];
  assert.partialDeepStrictEqual(ignore, { supported: true, enabled: true });
  assert.deepEqual([ignore.patterns, ignore.ineffectiveExclusions], [patterns, ["!**/node_modules/.bin"]]);
});

test("a bad pattern is fatal, and named", async (t) => {
  for (const pattern of ["dist", "/a?", "/{a}", "/a//b", "/a/../b", "/a**", "/*/**", "/", `/${"a".repeat(4096)}`]) {
    const daemon = new Daemon(t, { env: { MOUNT_IGNORE: pattern } });
    daemon.spawn();
    assert.equal((await within(`the exit for ${pattern}`, daemon.exited)).code, 1);
    assert.match(daemon.stderr, /MOUNT_IGNORE/);
    if (pattern.length < 100) assert(daemon.stderr.includes(pattern), daemon.stderr);
  }
});

eachBackend((backend) => {
  const start = (t, MOUNT_IGNORE) => startWithRemote(t, { backend, env: { MOUNT_IGNORE } });

  test("the last matching pattern decides, from the top down", async (t) => {
    const { daemon, remote } = await start(t, "/dist,**/*.log,!**/keep.log,/cache/**,!/cache/keep,/a/*/tmp");
    await daemon.sh(`mkdir -p dist sub/dist cache a/b/tmp a/tmp
      touch dist/f Dist sub/dist/f x.log sub/.log sub/keep.log cache/keep a/b/tmp/f`);
    const synced = Object.keys(await remote.changes()).sort();
    assert.deepEqual(synced, ["Dist", "a", "a/b", "a/tmp", "sub", "sub/dist", "sub/dist/f", "sub/keep.log"]);
  });

  test("a dependency tree costs no hashing and no rows, and files move in and out of it", async (t) => {
    const { daemon, remote } = await start(t, "**/node_modules");
    await daemon.sh("mkdir -p app/lib; printf in > app/in; printf x > app/lib/f");
    await remote.fetch();
    const before = await daemon.stats();
    await daemon.sh(`mkdir app/node_modules; cd app/node_modules; ${manyFiles(5000)}`);
    assert.deepEqual(await remote.changes(), {});
    const after = await daemon.stats();
    assert.equal(after.entries, before.entries);
    assert(after.hashed_bytes_total - before.hashed_bytes_total <= 3, "more was hashed than the files outside");

    await daemon.sh("cd app; mv node_modules/d0/f0 out; mv in lib node_modules/; ln node_modules/d0/f1 linked");
    assert.deepEqual(await remote.changes(), {
      "app/out": "file 0\n",
      "app/linked": "file 1\n",
      "app/in": DELETED,
      "app/lib": DELETED,
      "app/lib/f": DELETED,
    });
    await daemon.sh("cd app; mv node_modules/lib back; echo more >> node_modules/d0/f1");
    assert.deepEqual(await remote.changes(), { "app/back": DIR, "app/back/f": "x", "app/linked": "file 1\nmore\n" });
    await daemon.sh("printf y >> app/back/f");
    assert.deepEqual(await remote.changes(), { "app/back/f": "xy" });
  });

  test("renaming a parent can bring a path under a pattern, or out", async (t) => {
    const { daemon, remote } = await start(t, "/app/build");
    await daemon.sh("mkdir -p app/build; printf x > app/build/f");
    await remote.fetch();
    await daemon.sh("mv app old");
    assert.deepEqual(await remote.changes(), { app: DELETED, old: DIR, "old/build": DIR, "old/build/f": "x" });
    await daemon.sh("mv old app");
    assert.deepEqual(await remote.changes(), { app: DIR, old: DELETED, "old/build": DELETED, "old/build/f": DELETED });
  });

  test("pushes leave ignored paths alone", async (t) => {
    const { daemon, remote } = await start(t, "**/node_modules");
    await daemon.sh("mkdir -p app/node_modules; printf local > app/node_modules/f; touch app/synced");
    await remote.catchUp();
    await remote.push(remote.file("app/node_modules/f", "host"), remote.file("node_modules/g", "host"));
    await remote.push(remote.delete("app/node_modules"), remote.delete("app"));
    assert.equal(await daemon.sh("find . -type f; cat app/node_modules/f"), "./app/node_modules/f\nlocal");
  });

  test("changing the patterns deletes nothing on either side", async (t) => {
    const daemon = await startDaemon(t, { backend, env: { MOUNT_IGNORE: "/first" } });
    const host = new Host(t, daemon);
    await host.sh("mkdir first second; printf 1 > first/f; printf 2 > second/f");
    assert.equal(host.tree().has("first"), false);

    await daemon.restart({ MOUNT_IGNORE: "/second" });
    assert.equal(await host.sh("cat first/f second/f; printf local > second/new"), "12");
    assert.deepEqual([...host.tree().keys()].sort(), ["first", "first/f", "second", "second/f"]);

    await daemon.restart({ MOUNT_IGNORE: undefined });
    assert.equal(await host.sh("cat first/f second/f second/new"), "12local");
    await host.assertInSync();
  });
});
