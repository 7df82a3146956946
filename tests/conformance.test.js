// pjdfstest and fsx, on the mount and on the plain disk. FSX_OPERATIONS sets the length of fsx's run.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Host } from "./support/host.ts";
import { needs, run, startDaemon, succeeded } from "./support/index.ts";
import { setting } from "./support/random.ts";

const PJDFSTEST_SETTINGS = `
[features]
posix_fallocate = {}
rename_ctime = {}
utime_now = {}
utimensat = {}
[settings]
naptime = 0.02
[dummy_auth]
entries = [["nobody", "nogroup"], ["daemon", "daemon"]]
`;

/** The mount is nodev and makes no device nodes. link_count_max skips itself: libc knows no limit for FUSE. */
const RULED_OUT = /::(block|char)$|^link::link_count_max$/;

/** These give a file to another user, or expect it to be its creator's. */
const NEED_ANOTHER_OWNER = [
  "chmod::clear_isgid_bit",
  ...["fifo", "regular", "socket"].map((kind) => `link::share_metadata::${kind}`),
  ...["mkdir", "mkfifo", "mknod", "open"].map((call) => `${call}::uid_gid_eq_euid_egid`),
];

/** fsx never unmaps what it reads through a mapping, so one long run gets ever slower. */
const FSX_BATCH = 5000;

const FSX_SETTINGS = `
flen = 1300000
[weights]
close_open = 1
invalidate = 1
truncate = 2
fsync = 0.02
fdatasync = 0.02
posix_fallocate = 1
punch_hole = 1
sendfile = 1
posix_fadvise = 1
copy_file_range = 1
`;

test("the pjdfstest cases that pass on the disk pass on the mount", needs("root", "fuse", "pjdfstest"), async (t) => {
  const [squashed, asRoot] = await Promise.all(
    [undefined, "root"].map((EXEC_USER) => startDaemon(t, { backend: "fuse", env: { EXEC_USER } })),
  );
  // Some cases run as other users.
  for (const daemon of [squashed, asRoot]) await daemon.sh("chmod 755 .");
  const settings = `${asRoot.dir}/pjdfstest.toml`;
  writeFileSync(settings, PJDFSTEST_SETTINGS);
  const resultsIn = async (dir) => {
    const { stdout } = await run(["pjdfstest", "-c", settings, "-p", dir], { cwd: asRoot.tmp });
    return new Map([...stdout.matchAll(/^(\S+) +(ok$|FAILED\n.*)/gm)].map(([, name, result]) => [name, result]));
  };
  const [disk, ...mounts] = await Promise.all([asRoot.tmp, asRoot.mount, squashed.mount].map(resultsIn));
  const expected = [...disk.keys()].filter((name) => disk.get(name) === "ok" && !RULED_OUT.test(name)).sort();
  assert(expected.length > 280, `only ${expected.length} cases pass on the disk`);
  const failing = (mount) => expected.filter((name) => mount.get(name) !== "ok");

  await t.test("all of them with EXEC_USER=root", () => {
    assert.deepEqual(
      failing(mounts[0]).map((name) => `${name}: ${mounts[0].get(name)}`),
      [],
    );
  });
  await t.test("by default, all but those that need another owner", () => {
    assert.deepEqual(failing(mounts[1]), NEED_ANOTHER_OWNER);
  });
});

test("fsx runs clean while a host pulls its file", needs("fuse", "fsx"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const host = new Host(t, daemon);
  writeFileSync(`${daemon.dir}/fsx.toml`, FSX_SETTINGS);
  const operations = setting("FSX_OPERATIONS", 10_000);
  const fsx = async (dir) => {
    for (let done = 0, seed = setting("SEED", 1); done < operations; done += FSX_BATCH, seed++) {
      const count = Math.min(FSX_BATCH, operations - done);
      const options = ["-f", `${daemon.dir}/fsx.toml`, "-N", `${count}`, "-S", `${seed}`, "-P", daemon.tmp];
      assert.match(succeeded(`fsx with seed ${seed}`, await run(["fsx", ...options, `${dir}/exercised`])), /A-OK/);
    }
  };
  const exercised = Promise.all([fsx(daemon.tmp), fsx(daemon.mount)]).then(() => true);
  while (!(await Promise.race([exercised, sleep(operations / 50)]))) await host.pull();
  await host.pull();
  await host.assertInSync();
  await daemon.sh('cmp exercised "$TMPDIR/exercised"', { root: true });
});
