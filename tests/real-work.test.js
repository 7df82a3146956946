// A day's work with real tools. After every step the host's copy has to equal the workspace.
// HEAVY=1 does it in every setting instead of half of them.

import assert from "node:assert/strict";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { needs, startDaemon } from "./support/index.ts";
import {
  C_PROJECT,
  provideNode,
  providePnpm,
  provideRust,
  TOOL_SETTINGS,
  writeNpmProject,
} from "./support/projects.ts";
import { setting } from "./support/random.ts";
import { manyFiles, SETTINGS } from "./support/workspaces.ts";

const ORIGIN = `${TOOL_SETTINGS} git init -qb main origin; cd origin; ${C_PROJECT} ${manyFiles(150)}
  git add .; git commit -qm base; git checkout -qb topic
  git mv d0 renamed; chmod +x d1/f100; git commit -qam topic-1; ln -s renamed d0; git add .; git commit -qm topic-2
  git checkout -q main; echo edited > d1/f101; git commit -qam main`;

/** Each is shell source and what it has to print. */
const STEPS = [
  ["git clone -q origin app; cd app; git log --format=%s", "main\nbase\n"],
  ["cd app; git checkout -q topic; readlink d0", "renamed\n"],
  ["cd app; git rebase -q main; git log --format=%s", "topic-2\ntopic-1\nmain\nbase\n"],
  ["cd app; git checkout -q main; git status --short; cat d0/f0", "file 0\n"],
  ["cd app; git gc -q --prune=now; git fsck; git -C ../origin gc -q; git count-objects", "0 objects, 0 kilobytes\n"],
  ["cd app; make -s; ./hello", "hello\n"],
  ["cd app; sed -i s/hello/again/ greeting.c; make -s; make -q; ./hello", "again\n"],
  [`cp -r "$TMPDIR/js" npm; cd npm; npm install >&2; node -p 'typeof require("ws")'`, "function\n"],
  ["cd npm; npm uninstall ws >&2; ls node_modules", "capnweb-0.12\n"],
  [
    `cp -r "$TMPDIR/js" pnpm; cd pnpm; pnpm install --offline --store-dir ../store >&2; node -p 'typeof require("ws")'`,
    "function\n",
  ],
  ["python3 -m venv venv; venv/bin/pip --version | cut -c1-3", "pip\n"],
  ["cargo new -q --vcs none program; cd program; cargo run -q --offline", "Hello, world!\n"],
  ["cd program; sed -i s/world/edit/ src/main.rs; cargo run -q --offline", "Hello, edit!\n"],
  ["sqlite3 db 'PRAGMA journal_mode = WAL; CREATE TABLE t AS SELECT value FROM generate_series(1, 100000)'", "wal\n"],
  ["sqlite3 db 'DELETE FROM t WHERE value % 2; VACUUM; SELECT count(*) FROM t'", "50000\n"],
  ["tar -cf all.tar app pnpm; mkdir out; tar -xpf all.tar -C out; tar -df all.tar -C out && echo same", "same\n"],
  ["rsync -aH --delete app/ out/pnpm/; rsync -aHi --delete app/ out/pnpm/; echo done", "done\n"],
  ["rm -rf ./*; ls -A", ""],
];

for (const { name, options, place } of SETTINGS.filter(({ sampled }) => sampled || setting("HEAVY", 0))) {
  test(name, needs("root", options.backend, "git", "make", "npm", "rsync", "rustc", "sqlite3"), async (t) => {
    const prepare = async (daemon) => {
      provideNode(daemon);
      providePnpm(daemon);
      await Promise.all([provideRust(daemon), writeNpmProject(`${daemon.tmp}/js`), place(daemon, ORIGIN)]);
    };
    const host = new Host(t, await startDaemon(t, { ...options, prepare }));
    for (const [source, expected] of STEPS) {
      assert.deepEqual([source, await host.sh(TOOL_SETTINGS + source)], [source, expected]);
      await host.assertInSync(`after ${source},`);
    }
  });
}
