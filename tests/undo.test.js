// Undoable jobs, alone and in real work with the real host attached.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { assertSameTree, needs, workspaceTree } from "./support/index.ts";
import { provideNode, TOOL_SETTINGS, writeNpmProject } from "./support/projects.ts";
import { startWithSnapshots } from "./support/snapshots.js";
import { eachBackend } from "./support/workspaces.ts";

const seed = "mkdir src; echo a > src/a; echo b > src/b; echo other > other";
/** Shell source that waits until the test lets it go on. */
const WAIT = 'until [ -e "$TMPDIR/go" ]; do sleep 0.02; done';

const PROJECT = `${TOOL_SETTINGS} git init -qb main .; echo 1 > f; git add f; git commit -qm base; git checkout -qb topic
  echo 2 > g; git add g; git commit -qm topic; git checkout -q main; echo 3 > f; git commit -qam main; git checkout -q topic
  git init -q nested; cd nested; echo n > n; git add n; git commit -qm nested; cd ..
  sqlite3 db 'PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT value FROM generate_series(1, 100000)'`;
const WORK = [
  "git rebase -q main; git gc -q --prune=now",
  `cp -r "$TMPDIR/js" npm; cd npm; npm install`,
  "sqlite3 db 'DELETE FROM t WHERE value % 2; VACUUM'",
  "cd nested; git rm -q n; git commit -qm gone",
  "rm -rf ./* .git",
];

eachBackend((backend) => {
  test("an undo keeps later work, and a conflict changes nothing", async (t) => {
    const { daemon, cli, say, refuses, snapshots } = await startWithSnapshots(t, { backend, seed });
    const { stderr } = await cli("exec", "--undoable", "--id", "j", "sh", "-c", "rm src/a; echo B > src/b; mkdir new");
    assert.equal(
      stderr,
      "computerd: job j changed 3 paths\nA\tnew/\nD\tsrc/a\nM\tsrc/b\nto undo it: computerd undo j\n",
    );
    await daemon.sh("echo later > other; echo later > new/f; echo later > src/b");
    assert.match(await say("diff", "--job", "j", "--", "src/b"), /^-b\n\+B\n$/m);
    const conflicting = await workspaceTree(daemon);
    await refuses(/nothing was undone.*: "src\/b"\n/, "undo", "--force", "j");
    assertSameTree(await workspaceTree(daemon), conflicting);
    assert.equal((await snapshots()).length, 2);
    await daemon.sh("echo B > src/b");
    await daemon.restart();
    assert.match(await say("undo", "j"), /^A\tsrc\/a\nM\tsrc\/b\nleft alone: new /);
    assert.equal(await daemon.sh("cat src/* other new/f"), "a\nb\nlater\nlater\n");
  });

  test("a job stays undoable through the death of each worker, and a stop", async (t) => {
    const { daemon, begin, ended, say, refuses } = await startWithSnapshots(t, { backend, seed });
    const before = await workspaceTree(daemon);
    await begin({ id: "j", source: `rm -r src; ${WAIT}; rm other`, undoable: true });
    await refuses(/still running/, "undo", "j");
    for (const worker of ["mountd", "execd", "rpcd"]) await daemon.killWorker(worker);
    await daemon.sh('touch "$TMPDIR/go"');
    assert.equal((await ended("j")).exit.changes.count, 4);
    await say("undo", "j");
    assertSameTree(await workspaceTree(daemon), before);

    for (const [end, force] of [
      ["stop", []],
      ["crash", ["--force"]],
    ]) {
      await begin({ id: end, source: "rm -r src; sleep 600", undoable: true });
      await daemon.sh("while [ -e src ]; do sleep 0.02; done");
      await daemon[end]();
      await daemon.start();
      if (end === "crash") await refuses(/no snapshot has the job's end/, "undo", end);
      await say("undo", ...force, end);
      assertSameTree(await workspaceTree(daemon), before);
    }
  });

  test("the host's commands are undone, and the host follows", needs("git", "npm", "sqlite3"), async (t) => {
    const prepare = (daemon) => Promise.all([provideNode(daemon), writeNpmProject(`${daemon.tmp}/js`)]);
    const options = { backend, prepare, seed: PROJECT, env: { EXEC_UNDOABLE: "1" } };
    const { daemon, say, snapshots } = await startWithSnapshots(t, options);
    const host = new Host(t, daemon);
    await host.pull();
    const before = await workspaceTree(daemon);
    for (const source of WORK) {
      await host.sh(TOOL_SETTINGS + source);
      await host.assertInSync(`after ${source},`);
      assert.match(await say("undo", (await snapshots()).at(-1).job), /^[1-9]\d* paths? changed/m);
      assertSameTree(await workspaceTree(daemon), before);
      await host.pull();
      await host.assertInSync(`after undoing ${source},`);
    }
    const check = "git fsck; git -C nested fsck; git log --format=%s; sqlite3 db 'SELECT count(*) FROM t'";
    assert.equal(await host.sh(TOOL_SETTINGS + check), "topic\nbase\n100000\n");
  });
});

test("those who wrote meanwhile are named, and an undo then needs force", async (t) => {
  const { daemon, begin, ended, complete, send, post, undoable } = await startWithSnapshots(t, { seed });
  const host = new Host(t, daemon);
  await host.pull();
  await complete({ id: "earlier", argv: ["true"] });
  await begin({ id: "j", source: `rm other; ${WAIT}`, undoable: true });
  await complete({ id: "beside", source: "echo x > x" });
  await complete({ id: "forgotten", argv: ["true"] });
  await send("DELETE", "/forgotten");
  await host.write("pushed", "text");
  await host.push();
  await daemon.fetch("/api/files/put", { method: "PUT", body: "text" });
  await daemon.killWorker("mountd");
  await daemon.sh('touch "$TMPDIR/go"');
  assert.deepEqual((await ended("j")).exit.changes.overlaps, [
    "a push from the host",
    "a write through the file API",
    "job beside",
    "other jobs (1)",
  ]);
  const refused = await post("/jobs/j/undo");
  assert.deepEqual([refused.status, refused.code], [409, "conflict"]);
  assert.match(refused.message, /job beside/);
  assert.equal((await post("/jobs/j/undo", { force: true })).changes.length, 4);
  assert.deepEqual((await undoable("next", "rm other")).overlaps, []);
});

test("an id leads to its latest job, and a long list of changes is cut", async (t) => {
  const { begin, complete, refuses, undoable, snapshots, send, say, daemon } = await startWithSnapshots(t, { seed });
  const changes = await undoable("j", "touch $(seq -f %0200g 300)");
  assert.deepEqual([changes.count, changes.paths.length], [300, 40]);
  assert.equal((await complete({ id: "j", argv: ["true"] })).exit.changes, undefined);
  await refuses(/was not undoable/, "undo", "j");
  await refuses(/was not undoable, or/, "undo", "nobody");
  await begin({ id: "busy", argv: ["sleep", "600"] });
  assert.equal((await send("POST", "", { id: "busy", argv: ["true"], undoable: true })).status, 409);
  assert.equal((await snapshots()).length, 2);
  await say("snapshot", "delete", (await undoable("k", "rm other")).after);
  await refuses(/no longer kept/, "undo", "--force", "k");
  await daemon.restart({ FUSE_MOUNT: "none" });
  await refuses(/none is undoable/, "exec", "--undoable", "true");
});
