// Commands do not notice the death of mountd.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import { describe, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Host } from "./support/host.ts";
import { hasTmpfile, isBeforeLinux, needs, startDaemon, until } from "./support/index.ts";
import { Random } from "./support/random.ts";
import { DELETED, DIR, startWithRemote } from "./support/remote.ts";
import { exactlyOnce } from "./support/workload.js";
import { background, eachBackend, python } from "./support/workspaces.ts";

/** Runs `before`, kills mountd twice, and returns the lines that `after` prints in the same Python process. */
async function acrossCrash(daemon, before, after) {
  const source = `import fcntl, mmap, os, sys
def uncached(fd): os.fsync(fd); os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED); return os.pread(fd, 99, 0).decode()
${before}\nprint("ready"); sys.stdin.readline()\n${after}`;
  const process = await background(daemon, python(source));
  await process.waitFor("ready");
  await daemon.killWorker("mountd");
  await daemon.sh("touch .; sync .");
  await daemon.killWorker("mountd");
  return (await process.finish()).slice(1);
}

eachBackend((backend) => {
  const start = (t) => startWithRemote(t, { backend });

  test("open files and working directories stay valid, also after a rename", async (t) => {
    const { daemon, remote } = await start(t);
    const lines = await acrossCrash(
      daemon,
      `os.makedirs("a/b"); os.chdir("a/b"); fd = os.open("f", os.O_RDWR | os.O_CREAT); os.write(fd, b"before")
inode = os.fstat(fd).st_ino; os.rename("f", "g"); os.rename("../../a", "../../z")`,
      `os.write(fd, b" after"); open("new", "w").close()
print(uncached(fd), sorted(os.listdir(".")), os.stat("g").st_ino == inode, os.getcwd()[-4:])`,
    );
    assert.deepEqual(lines, ["before after ['g', 'new'] True /z/b"]);
    assert.partialDeepStrictEqual(await remote.changes(), { z: DIR, "z/b/g": "before after", "z/b/new": "" });
  });

  test("files without a name stay open", async (t) => {
    const { daemon, remote } = await start(t);
    const lines = await acrossCrash(
      daemon,
      `fds = [os.open(name, os.O_RDWR | os.O_CREAT) for name in ("unlinked", "replaced", "first-name")]
${hasTmpfile(daemon.options.backend) ? 'fds.append(os.open(".", os.O_RDWR | os.O_TMPFILE))' : 'fds.append(os.open("t", os.O_RDWR | os.O_CREAT)); os.unlink("t")'}
for n, fd in enumerate(fds): os.write(fd, b"%d" % n)
os.unlink("unlinked"); open("new", "w").close(); os.rename("new", "replaced"); os.link("first-name", "second"); os.unlink("first-name")`,
      `for fd in fds: os.write(fd, b"+"); print(uncached(fd), os.fstat(fd).st_nlink)
print(sorted(os.listdir(".")))`,
    );
    assert.deepEqual(lines, ["0+ 0", "1+ 0", "2+ 1", "3+ 0", "['replaced', 'second']"]);
    const live = Object.entries(await remote.changes()).filter(([, text]) => text !== DELETED);
    assert.deepEqual(Object.fromEntries(live), { replaced: "", second: "2+" });
  });

  test("a listing, a lock and a mapping carry on", async (t) => {
    const { daemon, remote } = await start(t);
    const lines = await acrossCrash(
      daemon,
      `os.mkdir("d")
for n in range(2000): open(f"d/{'name' * 10}{n}", "w").close()
listing = os.scandir("d"); seen = [next(listing).name for _ in range(10)]
fd = os.open("f", os.O_RDWR | os.O_CREAT); os.write(fd, b"...."); fcntl.flock(fd, fcntl.LOCK_EX); view = mmap.mmap(fd, 4); view[0] = 65`,
      `seen += [entry.name for entry in listing]; view[3] = 90; view.flush()
print(len(seen), len(set(seen)), os.system("flock -n f true") != 0)`,
    );
    assert.deepEqual(lines, ["2000 2000 True"]);
    assert.equal((await remote.changes()).f, "A..Z");
  });

  test("no change goes unsynced, and nothing is sent twice", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir d; for f in edited removed same d/f; do printf old > $f; done");
    await remote.push(remote.file("pushed", "x"));
    await remote.fetch();
    await daemon.sh("printf new 1<> edited; rm removed; mv d e");
    await daemon.killWorker("mountd");
    await daemon.sh("printf later > e/g");
    assert.deepEqual(await remote.changes(), {
      edited: "new",
      removed: DELETED,
      d: DELETED,
      "d/f": DELETED,
      e: DIR,
      "e/f": "old",
      "e/g": "later",
    });
  });

  test("what the kernel cached before the crash still follows pushes", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.push(remote.file("d/f", "old"), remote.file("d/gone", ""));
    await daemon.sh("cat d/f; ls -l d; test ! -e d/new");
    await daemon.killWorker("mountd");
    await remote.push(remote.file("d/f", "new"), remote.delete("d/gone"), remote.file("d/new", "!"));
    assert.equal(await daemon.sh("ls d; cat d/f d/new"), "f\nnew\nnew!");
  });
});

/** Reads a file past the mount's cache, and looks up new names, until its input ends. */
const reader = (name) =>
  python(`
import os, select, sys
content = os.urandom(50000); fd = os.open("${name}", os.O_RDWR | os.O_CREAT); os.write(fd, content); print("working")
while not select.select([sys.stdin], [], [], 0)[0]:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(fd, 99999, 0) == content and not os.path.exists(os.urandom(2).hex())`);

const startAll = async (daemon, sources) => {
  const started = await Promise.all(sources.map((source) => background(daemon, source)));
  for (const { waitFor } of started) await waitFor("working");
  return started;
};

describe("operations in flight", isBeforeLinux("6.9") ? { skip: "needs Linux 6.9" } : needs("fuse"), () => {
  test("several readers are served by several threads", async (t) => {
    if (availableParallelism() < 2) return t.skip("that needs two cores");
    const daemon = await startDaemon(t, { backend: "fuse" });
    const readers = await startAll(daemon, ["a", "b", "c", "d"].map(reader));
    const tasks = `/proc/${await daemon.workerPid("mountd")}/task`;
    const answered = (id) => {
      const [name, io] = ["comm", "io"].map((file) => readFileSync(`${tasks}/${id}/${file}`, "utf8"));
      return name.startsWith("fuser-") ? Number(/^syscw: (\d+)/m.exec(io)[1]) : 0;
    };
    await until("two busy threads", () => readdirSync(tasks).filter((id) => answered(id) > 1000).length > 1);
    for (const { finish } of readers) await finish();
  });

  for (const unprivileged of [false, true]) {
    test(`each takes effect exactly once, ${unprivileged ? "without" : "as"} root`, needs("root"), async (t) => {
      const daemon = await startDaemon(t, { backend: "fuse", unprivileged });
      const workers = await startAll(daemon, [exactlyOnce("one"), exactlyOnce("two"), reader("a"), reader("b")]);
      const random = new Random(1);
      for (let kill = 0; kill < 50; kill++) {
        await daemon.killWorker("mountd");
        await daemon.sh("touch .");
        await sleep(random.below(30));
      }
      for (const { finish } of workers) await finish();
      const host = new Host(t, daemon);
      await host.pull();
      await host.assertInSync();
    });
  }

  test("an exchange of two names is not done twice", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const swapper = await background(
      daemon,
      python(`
import ctypes, os, select, sys
os.makedirs("a/0"); os.makedirs("b/1"); swaps = 0; libc = ctypes.CDLL(None); print("working")
while not select.select([sys.stdin], [], [], 0)[0]:
    assert libc.renameat2(-100, b"a", -100, b"b", 2) == 0
    swaps += 1
print(swaps % 2)`),
    );
    await swapper.waitFor("working");
    for (let kill = 0; kill < 25; kill++) {
      await daemon.killWorker("mountd");
      await daemon.sh("touch .");
    }
    const [, parity] = await swapper.finish();
    await daemon.stop();
    assert.equal(await daemon.sh("ls a"), `${parity}\n`);
  });
});
