// The mount is served with the workspace user's rights, and behaves as a disk does for that user.

import assert from "node:assert/strict";
import { describe, test } from "node:test";
import { needs, startDaemon, until } from "./support/index.ts";
import { startWithRemote } from "./support/remote.ts";
import { trace } from "./support/tracing.ts";
import { background, python } from "./support/workspaces.ts";

const start = (t, options) => startDaemon(t, { backend: "fuse", seed: "true", ...options });

describe("on the mount", needs("root", "fuse"), () => {
  test("what a command holds open and has closed to itself works as on a disk", async (t) => {
    const daemon = await start(t);
    const source = python(`
import mmap, os, sys
os.makedirs("top/middle/cwd"); top = os.open("top", os.O_RDONLY); os.chdir("top/middle/cwd")
listed = os.open(".", os.O_RDONLY)
files = [os.open(name, os.O_RDWR | os.O_CREAT, mode) for name, mode in [("object", 0o444), ("shut", 0o644), ("gone", 0)]]
os.setxattr("shut", "user.a", b"v"); os.chmod("shut", 0); os.unlink("gone"); os.chmod("..", 0); os.chmod(".", 0o300); os.fchmod(top, 0)
print("ready"); sys.stdin.readline()
for fd in files:
    os.write(fd, b"abc"); os.ftruncate(fd, 4); os.posix_fallocate(fd, 0, 5); os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED); print(os.pread(fd, 9, 0), oct(os.fstat(fd).st_mode), os.listxattr(fd))
open("new", "w").close(); os.rename("object", "moved"); os.link("moved", "twin"); os.fsync(listed)
print(sorted(os.listdir(listed)), [oct(os.stat(node).st_mode) for node in (".", "..", top)])`);
    const [disk, mount] = await Promise.all(
      [`cd "$TMPDIR"; ${source}`, source].map((line) => background(daemon, line)),
    );
    for (const { waitFor } of [disk, mount]) await waitFor("ready");
    // Its successor has nothing open.
    await daemon.killWorker("mountd");
    assert.deepEqual(await mount.finish(), await disk.finish());
  });

  test("another user's files can be written as far as their modes say", async (t) => {
    const seed = "echo old | tee shared set-id log; chmod 666 shared; chmod 6777 set-id; chmod 622 log";
    const daemon = await start(t, {
      async prepare(daemon) {
        daemon.makeTree();
        await daemon.sh(`${seed}; cd "$TMPDIR"; ${seed}`, { root: true });
      },
    });
    const source = `for f in shared set-id log; do echo more >> $f; echo new > $f; truncate -s 2 $f; touch $f; done
      ${python('import os; os.truncate("shared", 1)')}; chmod 777 shared 2>&1 || true; stat -c '%n %a %U %s' shared set-id log`;
    assert.equal(await daemon.sh(source), await daemon.sh(`cd "$TMPDIR"; ${source}`));
  });

  test("what root creates belongs to the workspace user, and cannot be given away", async (t) => {
    const daemon = await start(t);
    const source = `mkdir -m 555 d; touch d/f; ln -s f d/l; mv d/f d/g; mkdir d/e; setfattr -n user.a -v 1 d
      chown 1 d/g 2>&1 || true; chown 41000 d/g; stat -c '%n %u:%g' d d/*; stat -c %a d`;
    assert.deepEqual((await daemon.sh(source, { root: true })).split("\n"), [
      "chown: changing ownership of 'd/g': Operation not permitted",
      ...["d", "d/e", "d/g", "d/l"].map((name) => `${name} 41000:41000`),
      ...["555", ""],
    ]);
  });

  describe("a mode that mountd lifts to open a file", needs("strace"), () => {
    const CHMOD = "chmod,fchmodat";

    test("does not outlast a crash", async (t) => {
      const daemon = await start(t, { seed: "mkdir d; echo old > d/f" });
      const writer = await background(daemon, "exec 3>> d/f; chmod 400 d/f; echo ready; read _; echo new >&3");
      await writer.waitFor("ready");
      await daemon.killWorker("mountd");
      await daemon.fetch("/__computerd/checkpoint", { method: "POST" });
      const mountd = await daemon.workerPid("mountd");
      await trace(t, mountd, "-f", `-einject=${CHMOD}:error=EIO:syscall=getpid:signal=KILL:when=2`);
      writer.proceed();
      await writer.finish();
      await until("a new mountd", async () => (await daemon.workerPid("mountd")) !== mountd);
      await daemon.stop();
      assert.equal(await daemon.sh("stat -c %a d/f; cat d/f"), "400\nold\nnew\n");
    });

    test("is not seen by commands, and undoes no chmod", async (t) => {
      const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
      await remote.fetch();
      await daemon.sh("echo secret > f; chmod 0 f");
      const delayed = ["-f", `-etrace=${CHMOD}`, `-einject=${CHMOD}:delay_exit=1s:when=1`];
      const tracer = await trace(t, await daemon.workerPid("mountd"), ...delayed);
      const fetched = remote.changes();
      await until("the mode to be lifted", () => /chmod/.test(tracer.output()));
      assert.equal(await daemon.sh("stat --cached=never -c %a f; chmod 640 f"), "0\n");
      await fetched;
      assert.equal(await daemon.sh("stat --cached=never -c %a f"), "640\n");
    });
  });
});
