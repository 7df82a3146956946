// How a file that is pushed or PUT looks to build tools and to watchers.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { connect, needs, startDaemon } from "./support/index.ts";
import { MTIME, startWithRemote } from "./support/remote.ts";
import { background, eachBackend } from "./support/workspaces.ts";

const NS_PER_MS = 1_000_000n;

/** In nanoseconds. */
async function timesOf(daemon, paths) {
  const lines = (await daemon.sh(`stat -c %.9Y ${paths}`)).trim().split("\n");
  return lines.map((line) => BigInt(line.replace(".", "")));
}

/** The time that a command's next file would get. */
async function present(daemon) {
  await daemon.sh('touch "$TMPDIR/now"');
  return (await timesOf(daemon, '"$TMPDIR/now"'))[0];
}

eachBackend((backend) => {
  const at = (mtime, entry) => ({ ...entry, mtime });

  test("make rebuilds from a host's edit that is older than another caller's build", needs("make"), async (t) => {
    const daemon = await startDaemon(t, { backend });
    const [host, other] = [new Host(t, daemon), await connect(t, daemon)];
    await host.write("Makefile", "out: $(wildcard *.in)\n\tcat $^ > $@\n");
    await host.write("a.in", "1");
    await host.push();
    for (const [path, text, built] of [
      ["a.in", "2", "2"],
      ["b.in", "3", "23"],
    ]) {
      await host.write(path, text);
      assert.equal((await other.exec("make -B")).code, 0);
      assert.equal(await host.sh("make -s; cat out"), built);
    }
  });

  test("a pushed file that replaces one gets the present time, in the host's order", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    const names = ["second", "third", "first"];
    await remote.push(...names.map((name) => remote.file(name, "old")));
    const before = await present(daemon);
    await remote.push(...names.map((name, i) => at(MTIME + [2000, 3000, 1000][i], remote.file(name, "new"))));
    const [first, second, third] = await timesOf(daemon, "first second third");
    assert(before <= first && first < second && second < third, `${[before, first, second, third]} do not rise`);
    assert(third <= (await present(daemon)), "a file has a time that is yet to come");
    assert.deepEqual(await remote.changes(), {});
  });

  test("a new file that is older than the latest local change gets the present time", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await daemon.sh("echo x > local");
    await remote.push(at(MTIME + 1000, remote.file("second", "x")), remote.file("first", "x"));
    const [local, first, second] = await timesOf(daemon, "local first second");
    assert(local < first && first < second, `${[local, first, second]} do not rise`);
    assert.deepEqual(await remote.changes(), { local: "x\n" });
  });

  test("so does one that is older than an ignored output", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, env: { MOUNT_IGNORE: "/dist" } });
    await remote.fetch();
    await daemon.sh("mkdir dist; echo built > dist/out");
    await remote.push(remote.file("source", "x"));
    const [out, source] = await timesOf(daemon, "dist/out source");
    assert(source > out);
  });

  test("what a command builds right after a push is newer than all that was pushed", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await daemon.sh("echo x > local");
    await remote.push(...Array.from({ length: 300 }, (_, i) => at(MTIME + i, remote.file(`f${i}`, "x"))));
    assert.equal((await remote.client.exec("touch built; find . -type f -newer built")).stdout, "");
  });

  test("refilling an empty sandbox keeps the host's times, in every block", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await remote.push(at(MTIME + 1000, remote.file("d/built", "x")));
    await remote.push(remote.file("d/source", "x"));
    const expected = [MTIME + 1000, MTIME].map((ms) => BigInt(ms) * NS_PER_MS);
    assert.deepEqual(await timesOf(daemon, "d/built d/source"), expected);
  });
});

test("on the shim, one who waits for a whole file hears of each once", needs("inotifywait"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "shim" });
  const watcher = await background(
    daemon,
    "inotifywait -m -e close_write,moved_to --format %f . 2>&1 | sed -u '/Setting up/d; s/Watches established./ready/'",
  );
  await watcher.waitFor("ready");
  for (const body of ["new", "replaced"]) {
    await remote.push(remote.file("pushed", body));
    assert((await daemon.fetch("/api/files/put", { method: "PUT", body })).ok);
  }
  await daemon.sh("touch end");
  await watcher.waitFor("end");
  assert.deepEqual(watcher.lines, ["ready", "pushed", "put", "pushed", "put", "end"]);
});
