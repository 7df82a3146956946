// The workspace behaves as the disk below it does: each probe has to print the same on both.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { Host } from "./support/host.ts";
import { hasTmpfile, isBeforeLinux, needs, startDaemon, until } from "./support/index.ts";
import { PROBES } from "./support/probes.ts";
import { DELETED, startWithRemote } from "./support/remote.ts";
import { MIB, peakMemory } from "./support/usage.ts";
import { background, eachBackend, python, SETTINGS } from "./support/workspaces.ts";

const IMAGE_CONTENT = `mkdir -p image/dir/sub image/doomed image/replaced
  for f in edited renamed linked mode dir/f dir/sub/f doomed/f replaced/f pushed; do echo $f > image/$f; done`;

for (const { name, options, place } of SETTINGS) {
  test(name, needs("root", options.backend), async (t) => {
    const daemon = await startDaemon(t, { ...options, prepare: (daemon) => place(daemon, IMAGE_CONTENT) });
    const host = new Host(t, daemon);

    await t.test("content that was there can be changed from both sides", async () => {
      await host.pull();
      await host.assertInSync();
      await host.sh(
        "cd image; echo more >> edited; mv renamed new; ln linked twin; echo more >> twin; chmod 700 mode; mv dir moved",
      );
      await host.assertInSync("after a command,");
      await host.remove("image/doomed");
      await host.remove("image/replaced");
      await host.write("image/replaced", "flat\n");
      await host.write("image/pushed", "host\n");
      assert.equal(
        await host.sh("cd image; cat replaced pushed linked moved/sub/f; test ! -e doomed"),
        "flat\nhost\nlinked\nmore\ndir/sub/f\n",
      );
      await host.assertInSync("after a push,");
    });

    for (const [probe, source] of Object.entries(PROBES)) {
      const lacks = {
        O_TMPFILE: !hasTmpfile(options.backend),
        "extended attributes": name.includes("tmpfs") && isBeforeLinux("6.6"),
      };
      const skip = lacks[probe] && "this kernel lacks it";
      await t.test(probe, { skip }, async () => {
        const runIn = (dir) => host.sh(`umask 022; mkdir "${dir}"; cd "${dir}"; ${source}`);
        const expected = await runIn(`$TMPDIR/${probe}`);
        assert.notEqual(expected, "");
        assert.equal(await runIn(probe), expected);
        await host.assertInSync();
        await host.sh(`chmod -R u+rwx "${probe}"; rm -r "${probe}"`);
      });
    }
  });
}

eachBackend((backend) => {
  test("df shows the filesystem below", async (t) => {
    const daemon = await startDaemon(t, { backend });
    const [workspace, below] = (await daemon.sh("stat -f -c '%S %b %c %l' . ..")).split("\n");
    assert.equal(workspace, below);
  });

  test("rows that SQLite has committed reach the host while it stays open", needs("sqlite3"), async (t) => {
    const daemon = await startDaemon(t, { backend });
    const host = new Host(t, daemon);
    await host.sh("sqlite3 db 'PRAGMA journal_mode = WAL; CREATE TABLE t (n)'");
    const writer = python(`
import sqlite3, sys
db = sqlite3.connect("db", timeout=60, isolation_level=None)
db.execute("PRAGMA synchronous = OFF")
for batch in range(2):
    for n in range(100): db.execute("INSERT INTO t VALUES (?)", (n,))
    print("committed", batch)
    sys.stdin.readline()`);
    const writers = [await background(daemon, writer), await background(daemon, writer)];
    for (const batch of [0, 1]) {
      for (const { waitFor } of writers) await waitFor(`committed ${batch}`);
      await host.pull();
      for (const suffix of ["", "-wal"]) {
        await host.write(`copy${batch}${suffix}`, await host.fs.readFile(daemon.path(`db${suffix}`)));
      }
      const rows = await host.sh(`sqlite3 copy${batch} 'PRAGMA integrity_check; SELECT count(*) FROM t'`);
      assert.equal(rows, `ok\n${200 * (batch + 1)}\n`);
      for (const { proceed } of writers) proceed();
    }
  });

  test("a reader keeps the old bytes of a file that the host replaces or deletes", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await remote.push(remote.file("replaced", "old 1\n"), remote.file("deleted", "old 2\n"));
    const reader = await background(
      daemon,
      "exec 3< replaced 4< deleted; echo open; read _; cat <&3; cat <&4; cat replaced; ls -A",
    );
    await reader.waitFor("open");
    await remote.push(remote.file("replaced", "the new bytes\n"), remote.delete("deleted"));
    reader.proceed();
    assert.deepEqual(await reader.finish(), ["open", "old 1", "old 2", "the new bytes", "replaced"]);
  });

  for (const [end, stop] of Object.entries({ stop: (d) => d.stop(), crash: (d) => d.crash() })) {
    test(`an unlinked open file is seen by no one, and no ${end} leaves it behind`, async (t) => {
      const { daemon, remote } = await startWithRemote(t, { backend, seed: "touch f kept" });
      await remote.fetch();
      const holder = await background(daemon, "exec 3> f; rm f; echo secret >&3; cd /; echo held; read _");
      await holder.waitFor("held");
      assert.equal(await daemon.sh("ls -A"), "kept\n");
      assert.deepEqual(await remote.changes(), { f: DELETED });
      await stop(daemon);
      await daemon.start({ FUSE_MOUNT: "shim" });
      assert.equal(await daemon.sh("ls -A", { root: true }), "kept\n");
    });
  }
});

describe("the FUSE fast path", needs("fuse"), () => {
  const requestsDuring = async (daemon, source) => {
    const before = (await daemon.stats()).fuse_requests_total;
    await daemon.sh(source);
    return (await daemon.stats()).fuse_requests_total - before;
  };

  test("warm reads stay in the kernel", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse", seed: "for i in $(seq 500); do echo $i > f$i; done" });
    const look = "ls; stat ./*; cat ./*; for i in $(seq 500); do test ! -e absent$i; done";
    assert((await requestsDuring(daemon, `${look}; ${look}`)) > 0);
    const warm = await requestsDuring(daemon, look);
    assert(warm < 50, `${warm} requests reached mountd`);
  });

  test("nodes are forgotten with their files", async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    await daemon.sh("for i in $(seq 1000); do echo $i > f$i; done");
    assert((await daemon.stats()).fuse_nodes >= 1000);
    await daemon.sh("rm f*");
    await until("the nodes to go", async () => (await daemon.stats()).fuse_nodes < 10);
  });
});

test("a reader that follows a new file sees exactly what its writer wrote", needs("fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const source = `
import mmap, os
records = [b"%06d\\n" % n for n in range(5000)]
out = os.open("log", os.O_WRONLY | os.O_CREAT)
log, seen = os.open("log", os.O_RDONLY), b""
if os.fork() == 0:
    for record in records: os.write(out, record)
    os._exit(0)
while len(seen) < 7 * len(records): seen += os.read(log, 65536)
os.wait()
mapped = mmap.mmap(log, 0, prot=mmap.PROT_READ)
before = mapped[:6]
os.pwrite(out, b"edited", 0)
print(seen == b"".join(records), before, mapped[:6], os.pread(log, 6, 0))
`;
  assert.equal(await daemon.sh(python(source)), "True b'000000' b'edited' b'edited'\n");
});

for (const [how, flags, mode] of [
  ["write-only", "O_WRONLY", "0o644"],
  ["with a read-only mode", "O_RDWR", "0o444"],
]) {
  test(`stores through a mapping undo no write to a file created ${how}`, needs("fuse"), async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse" });
    const source = `
import mmap, os, time
out = os.open("shared", os.${flags} | os.O_CREAT, ${mode})
os.ftruncate(out, 4096)
os.fchmod(out, 0o644)
other = os.open("shared", os.O_RDWR)
mapped, parent = mmap.mmap(other, 0), os.getpid()
if os.fork() == 0:
    while os.getppid() == parent:
        mapped[0] ^= 1
        time.sleep(0.00002)
    os._exit(0)
lost = 0
for n in range(40_000):
    os.pwrite(out, b"%08d" % n, 2048)
    lost += os.pread(other, 8, 2048) != b"%08d" % n
print(lost)
`;
    assert.equal(await daemon.sh(python(source)), "0\n");
  });
}

test("a birth time is the disk's", needs("fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const born = await daemon.sh("touch f; stat -c %w f");
  await daemon.stop();
  assert.equal(born, await daemon.sh("stat -c %w f"));
});

test("ACLs that are on the disk open and close files", needs("root", "fuse", "setfacl"), async (t) => {
  const daemon = await startDaemon(t, {
    backend: "fuse",
    async prepare(daemon) {
      daemon.makeTree();
      const source =
        "echo 1 > opened; chmod 600 opened; setfacl -m u:41000:rw opened; echo 2 > closed; setfacl -m u:41000:- closed";
      await daemon.sh(source, { root: true });
    },
  });
  await daemon.sh("cat closed || true", { root: true });
  assert.equal(await daemon.sh("echo 3 >> opened; cat opened; test -r closed || echo no"), "1\n3\nno\n");
});

test("memory stays flat however deep a tree is", needs("fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
  const mountd = await daemon.workerPid("mountd");
  await remote.fetch();
  const before = peakMemory(mountd);
  const descend =
    'import os\nfor _ in range(3000): os.mkdir("n" * 255); os.chdir("n" * 255); open("f", "w").write("x")';
  await daemon.sh(python(descend));
  assert.equal(Object.keys(await remote.changes()).length, 31);
  await daemon.sh("rm -r n*");
  assert(peakMemory(mountd) - before < 16 * MIB, `${peakMemory(mountd) - before} bytes`);
});
