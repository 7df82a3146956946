// Taking, comparing, restoring and keeping snapshots, through the commands and the API.

import assert from "node:assert/strict";
import { readdirSync, rmSync, statSync } from "node:fs";
import { test } from "node:test";
import { assertSameTree, needs, run, scratch, sh, succeeded, workspaceTree } from "./support/index.ts";
import { snapshotsDir, startWithSnapshots } from "./support/snapshots.js";
import { background, eachBackend, indexFile, mountAt, python } from "./support/workspaces.ts";

const TAG = "echo 'Signature: 8a477f597d28d172789f06886806bc55' >";
const random = (kib, name) => `head -c ${kib}K /dev/urandom > ${name};`;
const SEED = `mkdir -p src/deep empty; seq 100 > src/a; echo b > src/deep/b; ln -s src/a link
  printf 'no end' > 'odd "name"'; echo x > tool; chmod 755 tool; : > nothing; ${random(1300, "big")}`;

eachBackend((backend) => {
  test("a restore brings back everything, and can itself be taken back", async (t) => {
    const { daemon, say } = await startWithSnapshots(t, { backend, seed: `${SEED} chmod 555 src/deep` });
    const before = await workspaceTree(daemon);
    assert.equal(await say("snapshot", "take", "clean"), "1\n");
    await daemon.sh("chmod 755 src/deep; rm -rf ./*; mkdir -p tool/in; echo new > tool/in/c; echo file > src");
    const after = await workspaceTree(daemon);
    assert.match(await say("restore", "clean", "--dry-run"), /^M\tsrc\/$.*^D\ttool\/in\/c$.*would change/ms);
    assertSameTree(await workspaceTree(daemon), after);
    assert.match(await say("restore", "clean"), /to take that back: computerd restore 2\n$/);
    assertSameTree(await workspaceTree(daemon), before);
    assert.equal(await say("diff", "1"), "");
    await say("restore", "2");
    assertSameTree(await workspaceTree(daemon), after);
    await daemon.sh("rm src");
    assert.match(
      await say("restore", "clean", "--", "src/deep/b", daemon.path("link")),
      /^A\tlink\nA\tsrc\/\n.*4 paths/s,
    );
    assert.equal(await daemon.sh("find src tool -type f | sort"), "src/deep/b\ntool/in/c\n");
  });

  test("a restore leaves alone what no snapshot has, and says so", async (t) => {
    const env = { MOUNT_IGNORE: "**/node_modules" };
    const seed = `mkdir target; ${TAG} target/CACHEDIR.TAG; echo 1 > target/out; echo file > was-file; echo 1 > pipe`;
    const { daemon, say, post } = await startWithSnapshots(t, { backend, env, seed });
    await say("snapshot", "take");
    await daemon.sh(`echo 2 > target/out; rm was-file pipe; mkfifo pipe; mkdir -p new/node_modules was-file/node_modules
      echo kept > new/node_modules/m; echo goes > new/f; echo kept > was-file/node_modules/m`);
    const restored = await post("/snapshots/1/restore");
    assert.deepEqual(restored.changes, [{ path: "new/f", change: "deleted", kind: "file", lines: null }]);
    assert.deepEqual(
      restored.leftAlone.map(({ path, reason }) => `${path} ${reason}`),
      ["new not_empty", "pipe not_captured", "target cache", "was-file not_empty"],
    );
    assert.deepEqual(restored.ignored, ["**/node_modules"]);
    assert.equal(await daemon.sh("test -p pipe; cat target/out */node_modules/m"), "2\nkept\nkept\n");
    await daemon.restart({ MOUNT_IGNORE: undefined });
    await daemon.sh("rm target/CACHEDIR.TAG");
    assert.match(await say("restore", "1"), /^left alone: target .*^0 paths changed/ms);
    assert.equal(await daemon.sh("cat target/out */node_modules/m"), "2\nkept\nkept\n");
  });

  test("restored files are new to make, in their old order, and a reader keeps its file", needs("make"), async (t) => {
    const seed = String.raw`printf 'a-out: z-in\n\tcp z-in a-out\n' > Makefile; echo 1 > z-in; touch -d 2001-01-01 z-in; make -s`;
    const { daemon, say } = await startWithSnapshots(t, { backend, seed });
    await say("snapshot", "take");
    await daemon.sh("echo 2 > z-in; make -sB");
    const reader = await background(daemon, "exec 3< z-in; echo open; read _; cat - z-in <&3");
    await reader.waitFor("open");
    await say("restore", "1", "z-in");
    reader.proceed();
    assert.deepEqual(await reader.finish(), ["open", "2", "1"]);
    assert.equal(await daemon.sh("make -s; cat a-out; rm a-out z-in"), "1\n");
    await say("restore", "1");
    await daemon.sh("make -q; test z-in -nt Makefile");
  });

  test("a file that is being written is captured, and later snapshots are right", async (t) => {
    const { daemon, say } = await startWithSnapshots(t, { backend, seed: random(4096, "busy") });
    const writer = await background(
      daemon,
      python(`
import os, select, sys
fd = os.open("busy", os.O_WRONLY); print("writing")
while not select.select([sys.stdin], [], [], 0.0002)[0]: os.pwrite(fd, os.urandom(8), 4000000)`),
    );
    await writer.waitFor("writing");
    for (const name of ["a", "b", "c"]) await say("snapshot", "take", name);
    await writer.finish();
    const last = await workspaceTree(daemon);
    await say("snapshot", "take", "last");
    await say("restore", "b");
    assert.equal(await daemon.sh("wc -c < busy"), "4194304\n");
    await say("restore", "last");
    assertSameTree(await workspaceTree(daemon), last);
  });
});

test("git applies a diff, and the other forms list the same changes", needs("git", "python3"), async (t) => {
  const seed = `${SEED} seq 9 > 'two words'; echo f > to-link; ln -s x relinked; printf 'a\\r\\nb\\r\\n' > crlf`;
  const { daemon, say } = await startWithSnapshots(t, { seed });
  const cwd = scratch(t);
  await sh(`cp -a ${daemon.mount}/. .`, { cwd });
  await say("snapshot", "take", "old");
  await daemon.sh(`sed -i '1d;5s/$/!/;50d;$a end' src/a; rm -r src/deep nothing to-link link; echo more >> odd*; chmod 644 tool
    sed -i 3d two*; ln -s tool to-link; ln -sf y relinked; echo file > link; : > added; echo é > "$(printf 'é\\tx')"
    printf 'c\\r\\n' >> crlf; echo x >> big; printf '\\0' > tool.bin`);
  const patch = await say("diff", "old");
  await say("snapshot", "take", "new");
  assert.equal(await say("diff", "old", "new"), patch);
  assert.match(patch, /^Binary files a\/big and b\/big differ$/m);
  assert.match(patch, /^old mode 100755\nnew mode 100644$/m);
  await sh(`computerd diff old new | git apply --whitespace=nowarn`, {
    cwd,
    env: { PATH: daemon.env.PATH, PORT: String(daemon.port) },
  });
  await sh(`diff -r --no-dereference -x big -x tool.bin . ${daemon.mount}; test ! -x tool`, { cwd });

  assert.equal(
    await say("diff", "--name-status", "new", "old", "--", "src/"),
    "M\tsrc/a\nA\tsrc/deep/\nA\tsrc/deep/b\n",
  );
  assert.equal(
    await say("diff", "--stat", "old", "--", "./src/a", "big"),
    " big   |   Bin\n src/a |     5 ++---\n 2 files changed, 2 insertions(+), 3 deletions(-)\n",
  );
  assert.deepEqual(JSON.parse(await say("diff", "--json", "old", "--", "to-link")).changes, [
    { path: "to-link", change: "modified", kind: "symlink", lines: null },
  ]);
  const onTerminal = ["python3", "-c", "import pty; pty.spawn('computerd diff old -- crlf'.split())"];
  const shown = await run(onTerminal, { env: { PATH: daemon.env.PATH, PORT: String(daemon.port) } });
  assert(succeeded("diff", shown).includes("\x1b[32m+c^M\x1b[m"));
});

test("snapshots outlast SIGKILL and the index, and their bytes are checked", async (t) => {
  const { daemon, say, refuses } = await startWithSnapshots(t, { seed: SEED });
  const before = await workspaceTree(daemon);
  await say("snapshot", "take", "clean");
  await daemon.crash();
  const [index, dir] = [indexFile(daemon), snapshotsDir(daemon)];
  for (const suffix of ["", "-wal"]) rmSync(index + suffix, { force: true });
  await daemon.sh('cp big "$TMPDIR"; rm -r src big');
  await daemon.start();
  const read = (path, headers) => daemon.fetch(`/api/files/${path}?snapshot=clean`, { headers });
  assert.equal(await (await read("src/deep/b")).text(), "b\n");
  const range = await read("big", { range: "bytes=524280-524299" });
  const expected = await daemon.sh('tail -c +524281 "$TMPDIR/big" | head -c 20 | base64');
  assert.equal(`${Buffer.from(await range.arrayBuffer()).toString("base64")}\n`, expected);
  assert.deepEqual([(await read("none")).status, (await read("src")).status], [404, 409]);
  await say("restore", "clean");
  assertSameTree(await workspaceTree(daemon), before);

  await sh(`printf damage | dd of=1.pack bs=1 seek=5000 conv=notrunc 2>&1`, { cwd: dir });
  await daemon.sh("rm -r big src");
  await refuses(/nothing was restored: .*"big" is damaged/, "restore", "clean");
  await daemon.sh("test ! -e src");
  assert.equal((await read("big")).status, 500);
  await daemon.sh('cp "$TMPDIR/big" .');
  await say("snapshot", "take");
  await daemon.sh("rm big");
  await say("restore", "clean");
  assertSameTree(await workspaceTree(daemon), before);
});

test("a newer format is refused, and the workspace is still served", needs("sqlite3"), async (t) => {
  const { daemon, say, refuses } = await startWithSnapshots(t);
  await say("snapshot", "take");
  await daemon.stop();
  await sh("sqlite3 snapshots.db 'PRAGMA user_version = 2'", { cwd: snapshotsDir(daemon) });
  await daemon.start();
  await refuses(/have format 2.*run a newer computerd/, "snapshot", "list");
  assert.equal(await say("exec", "echo", "served"), "served\n");
});

test("the budget drops the oldest unnamed snapshots, and a refusal drops none", async (t) => {
  const env = { SNAPSHOT_MAX_BYTES: "4M" };
  const { daemon, say, refuses, snapshots, post } = await startWithSnapshots(t, { env, seed: random(900, "f") });
  const first = await workspaceTree(daemon);
  await say("snapshot", "take", "first");
  const dir = snapshotsDir(daemon);
  const used = () => readdirSync(dir).reduce((sum, name) => sum + statSync(`${dir}/${name}`).size, 0);
  for (let round = 0; round < 8; round++) {
    await daemon.sh(random(900, "f"));
    await say("snapshot", "take");
    assert(used() <= 4 << 20, `${used()} bytes`);
  }
  const ids = async () => (await snapshots()).map(({ id }) => id).join(" ");
  assert.equal(await ids(), "1 7 8 9");
  await daemon.sh(random(3500, "huge"));
  const { status, code } = await post("/snapshots", { name: "second" });
  assert.deepEqual([status, code], [507, "no_space"]);
  await refuses(/SNAPSHOT_MAX_BYTES allows 4.0 MiB/, "restore", "first");
  assert.equal(await ids(), "1 7 8 9");
  assert.equal(await say("diff", "--name-status", "9"), "A\thuge\n");
  await daemon.sh("rm huge");
  await say("restore", "first");
  assertSameTree(await workspaceTree(daemon), first);

  assert.match(await say("status"), /^snapshots 5, using 3.\d+ MiB of 4.00 MiB$/m);
  assert.match(await (await daemon.fetch("/__computerd/metrics")).text(), /^computerd_snapshot_bytes\S+ 3\d{6}$/m);
  await say("snapshot", "delete", ...(await ids()).split(" "));
  assert(used() < 200_000, `${used()} bytes`);
  assert.equal(await say("snapshot", "take"), "11\n");
});

test("snapshots never fill the disk", needs("root"), async (t) => {
  const prepare = async (daemon) => {
    await mountAt(`${daemon.dir}/disk`, "-t tmpfs -o size=32M,mode=755 none");
    daemon.mount = `${daemon.dir}/disk/workspace`;
    daemon.env.STATE_DIR = `${daemon.dir}/disk/state`;
  };
  const options = { prepare, seed: SEED, env: { SNAPSHOT_MAX_BYTES: "1G", EXEC_UNDOABLE: "1" } };
  const { daemon, say, refuses, complete } = await startWithSnapshots(t, options);
  const before = await workspaceTree(daemon);
  await say("snapshot", "take", "clean");
  await daemon.sh("cat /dev/urandom > filler || true");
  await refuses(/no room for a snapshot: .*disk is too full/, "snapshot", "take");
  await refuses(/not started.*no room/, "exec", "--undoable", "rm", "filler");
  await daemon.sh("test -e filler");
  const { exit } = await complete({ id: "rm", argv: ["rm", "-r", "filler", "src"] });
  assert.equal(exit.code, 0);
  assert.match(exit.changes.notUndoable, /no room/);
  await daemon.waitForLog(/the job cannot be undone: no room/);
  await say("restore", "clean");
  assertSameTree(await workspaceTree(daemon), before);
});

test("bad input is refused with its cause, and nothing is kept before the first snapshot", async (t) => {
  const { daemon, say, refuses, post } = await startWithSnapshots(t, { seed: SEED });
  await refuses(/no snapshot "clean"/, "diff", "clean");
  await refuses(/may not be a number/, "snapshot", "take", "12");
  assert.match(await say("snapshot", "list"), /^ID .*\n$/);
  assert.throws(() => statSync(snapshotsDir(daemon)), /ENOENT/);
  await say("snapshot", "take", "before é/2");
  assert.match(await say("snapshot", "list"), /^1 +20\S+Z +before é\/2 +asked for$/m);
  await refuses(/already/, "snapshot", "take", "before é/2");
  await refuses(/"scr" is on neither side/, "restore", "before é/2", "--", "scr");
  await refuses(/above the root/, "restore", "1", "--", "../x");
  await refuses(/outside the workspace/, "diff", "1", "--", "/etc");
  await refuses(/may not be empty/, "restore", "1", "--", "");
  await refuses(/no snapshot "2"/, "snapshot", "delete", "2");
  assert.equal((await post("/snapshots/1/restore", { paths: [] })).status, 400);
  assert.equal((await daemon.fetch("/api/diff?from=1&job=a")).status, 400);
});
