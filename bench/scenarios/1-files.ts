// File work by commands, timed inside the sandbox.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { sh } from "../../tests/support/process.ts";
import { Random } from "../../tests/support/random.ts";
import { type Sandbox, startSandbox } from "../sandbox.ts";
import { COLUMNS, type Round, type Row, type Scenario, timed } from "../scenario.ts";

const fileRow = (title: string, peer?: number, disk?: number): Row => ({ title, goal: { peer, disk, shim: 1.15 } });

/** An archive of `count` C-like files of 1 to 12 KB, ten to a directory. Each has one TODO. */
async function sourceArchive(round: Round, count: number): Promise<string> {
  const dir = await round.fixture("source", async (dir) => {
    const random = new Random(1);
    const word = () => random.pick(["buffer", "count", "index", "node", "state", "value"]) + random.below(100);
    const statement = () => `    ${word()} = ${word()}(${word()}, ${word()});\n`;
    for (let i = 0; i < count; i++) {
      const path = join(dir, `tree/part${Math.floor(i / 100)}/module${Math.floor(i / 10)}/file${i}.c`);
      const body = Array.from({ length: 25 + random.below(275) }, statement).join("");
      mkdirSync(dirname(path), { recursive: true });
      writeFileSync(path, `// TODO\nvoid function${i}(void) {\n${body}}\n`);
    }
    await sh("tar --sort=name --owner=0 --group=0 -cf source.tar tree; rm -r tree", { cwd: dir });
  });
  return join(dir, "source.tar");
}

/** The ms of an operation of fsbench, and of the slowest write that another command makes meanwhile. */
async function besideWriter(sandbox: Sandbox, operation: string): Promise<number[]> {
  const output = await sandbox.run(
    `fsbench stall log > "$TMPDIR/stall" & until [ -e log ]; do :; done
    fsbench ${operation}; rm log; wait $!; cat "$TMPDIR/stall"`,
  );
  return output.split("\n").map(Number);
}

export default [
  {
    name: "small-files",
    columns: COLUMNS,
    rounds: 9,
    rows: {
      create: fileRow("Create 2,000 files of 2 KB", 10, 4),
      "read-first": fileRow("Read them, first time", 25),
      "read-again": fileRow("Read them again", 25, 1.5),
      unlink: fileRow("Unlink them", 7, 3),
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const on = (operation: string) => sandbox.fsbench(operation, "small", round.scaled(2000));
      return {
        create: await on("create"),
        "read-first": await on("read"),
        "read-again": await on("read"),
        unlink: await on("unlink"),
      };
    },
  },
  {
    name: "large-file",
    columns: COLUMNS,
    rounds: 9,
    rows: {
      "write-large": fileRow("Write 64 MiB", 5, 3),
      "read-large": fileRow("Read 64 MiB", 20, 1.6),
      "reread-large": fileRow("Read it again"),
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const on = (operation: string) => sandbox.fsbench(operation, "large", round.scaled(64));
      return {
        "write-large": await on("write-large"),
        "read-large": await on("read-large"),
        // The second read moves the pages to the active list, so the third shows what a cached read costs.
        "reread-large": await on("read-large").then(() => on("read-large")),
      };
    },
  },
  {
    name: "source-tree",
    columns: COLUMNS,
    rows: {
      untar: fileRow("Untar a source tree of 2,220 entries", 7, 3.5),
      "git-commit": fileRow("git add and commit it", 7, 2),
      "git-status": fileRow("git status, 5 times", 8, 1.3),
      grep: fileRow("grep -r, 3 times", 12, 1.5),
      "rm-rf": fileRow("rm -rf", 7, 2.5),
    },
    async measure(round) {
      const count = round.scaled(2000);
      const archive = await sourceArchive(round, count);
      const sandbox = await startSandbox(round);
      const figures: Record<string, number> = { untar: await sandbox.time(`tar -xf ${archive} --no-same-owner`) };
      // git reads every file again while its index is no newer than the files, in whole seconds.
      await sandbox.run("git init -q tree; sleep 1");
      figures["git-commit"] = await sandbox.time("cd tree; git add -A; git -c gc.auto=0 commit -qm all");
      assert.equal(await sandbox.run("git -C tree ls-tree -r HEAD | wc -l"), `${count}\n`);
      figures["git-status"] = await sandbox.time(
        'cd tree; for i in 1 2 3 4 5; do git status -s; done > "$TMPDIR/status"',
      );
      figures.grep = await sandbox.time(
        'for i in 1 2 3; do grep -r --exclude-dir=.git TODO tree; done > "$TMPDIR/found"',
      );
      assert.equal(await sandbox.run('cd "$TMPDIR"; cat status; wc -l < found'), `${3 * count}\n`);
      figures["rm-rf"] = await sandbox.time("rm -rf tree");
      assert.equal(await sandbox.run("ls -A"), "");
      return figures;
    },
  },
  {
    name: "writers",
    columns: COLUMNS,
    rounds: 3,
    rows: { parallel: fileRow("4 writers, 500 files each"), append: fileRow("2,000 appends of 4 KiB") },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const [files, appends] = [round.scaled(500), round.scaled(2000)];
      const parallel = await sandbox.time(`seq 4 | xargs -P4 -I@ fsbench create w@ ${files}`);
      await sandbox.run(`for i in 1 2 3 4; do fsbench list w$i ${files}; done`);
      const append = await sandbox.fsbench("append", "log", appends);
      assert.equal(await sandbox.run("wc -c < log"), `${appends * 4096}\n`);
      return { parallel, append };
    },
  },
  {
    name: "readers",
    columns: ["disk", "fuse", "shim"],
    rows: {
      "readers-small": fileRow("4 readers, 2,000 files each, first time"),
      "readers-large": fileRow("4 readers, 64 MiB each, first time"),
    },
    async measure(round) {
      const fourTimes = (operation: string) => `seq 4 | xargs -P4 -I@ fsbench ${operation}`;
      const [small, large] = [`small@ ${round.scaled(2000)}`, `large@ ${round.scaled(64)}`];
      const seed = `${fourTimes(`create ${small}`)}; ${fourTimes(`write-large ${large}`)}; sync -f .`;
      const sandbox = await startSandbox(round, { seed });
      if (round.column !== "disk") await sandbox.settle();
      return {
        "readers-small": await sandbox.time(fourTimes(`read ${small}`)),
        "readers-large": await sandbox.time(fourTimes(`read-large ${large}`)),
      };
    },
  },
  {
    name: "large-delete",
    columns: ["disk", "fuse", "shim"],
    rounds: 3,
    rows: {
      "delete-stored": fileRow("Unlink 2,000 files that have reached the disk"),
      "delete-stall": { title: "Another command's slowest write meanwhile" },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const count = round.scaled(2000);
      await sandbox.fsbench("create", "stored", count);
      await sh("sync -f .", { cwd: sandbox.daemon.dir });
      const [unlink, stall] = await besideWriter(sandbox, `unlink stored ${count}`);
      return { "delete-stored": unlink, "delete-stall": stall };
    },
  },
  {
    name: "large-truncate",
    columns: ["disk", "fuse", "shim"],
    heavy: true,
    rounds: 3,
    rows: {
      truncate: { title: "Truncate a file of 2 GiB" },
      "truncate-stall": { title: "Slowest write while another command truncates 2 GiB" },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      await sandbox.fsbench("write-large", "large", round.scaled(2048));
      await sh("sync -f .", { cwd: sandbox.daemon.dir });
      const [truncate, stall] = await besideWriter(sandbox, "time 'truncate -s 0 large'");
      assert.equal(await sandbox.run("wc -c < large"), "0\n");
      return { truncate, "truncate-stall": stall };
    },
  },
  {
    name: "cold-cache",
    columns: ["disk", "fuse", "shim"],
    rounds: 3,
    rows: { "cold-small": fileRow("Read 2,000 files, cold"), "cold-large": fileRow("Read 64 MiB, cold") },
    async measure(round) {
      const [files, size] = [round.scaled(2000), round.scaled(64)];
      // The files precede the mount and have left the page cache, so neither cache has their bytes.
      const seed = `fsbench create small ${files}; fsbench write-large large ${size}; sync -f .; fsbench evict large small/*`;
      // Hashing them at start would read them back in.
      const sandbox = await startSandbox(round, { seed, env: { MOUNT_IGNORE: "/small,/large" } });
      return {
        "cold-small": await sandbox.fsbench("read", "small", files),
        "cold-large": await sandbox.fsbench("read-large", "large", size),
      };
    },
  },
  {
    name: "wide-directory",
    columns: ["disk", "fuse", "shim"],
    heavy: true,
    rounds: 3,
    rows: {
      "wide-create": fileRow("Create 100,000 entries in one directory"),
      "wide-list": fileRow("List and stat them"),
      "wide-rename": { title: "Rename that directory" },
      "wide-settle": { title: "Record that rename for sync" },
      "wide-unlink": fileRow("Unlink the 100,000"),
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const count = round.scaled(100_000);
      const figures: Record<string, number> = {};
      figures["wide-create"] = await sandbox.fsbench("create-empty", "wide", count);
      figures["wide-list"] = await sandbox.fsbench("list", "wide", count);
      if (round.column !== "disk") await sandbox.settle();
      figures["wide-rename"] = await sandbox.fsbench("rename", "wide", "moved");
      if (round.column !== "disk") figures["wide-settle"] = await timed(() => sandbox.settle());
      figures["wide-unlink"] = await sandbox.fsbench("unlink", "moved", count);
      return figures;
    },
  },
] satisfies Scenario[];
