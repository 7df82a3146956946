// A sandbox that a release with index format 1 left behind opens whole. See fixtures/format-1/make.js.

import assert from "node:assert/strict";
import { lstatSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { DatabaseSync } from "node:sqlite";
import { describe, test } from "node:test";
import { archive, daemonAtMnt, interruptedPush, PLACES } from "./fixtures/format-1/sandbox.js";
import { needs, quote, sh, startDaemon, succeeded } from "./support/index.ts";
import { attach, DELETED } from "./support/remote.ts";
import { priorOf } from "./support/wire.ts";
import { eachBackend, indexFile, recovered } from "./support/workspaces.ts";

const UNFETCHED = {
  added: "new",
  "added-unseen": "new",
  "fetched/echoed": "new",
  "fetched/edited": "new",
  "fetched/removed": DELETED,
  "pushed/edited": "new",
  "pushed/removed": "new",
  "removed-unseen": DELETED,
};

function withIndex(daemon, action) {
  const index = new DatabaseSync(indexFile(daemon));
  try {
    return action(index);
  } finally {
    index.close();
  }
}

const formatOf = (daemon) => withIndex(daemon, (index) => index.prepare("PRAGMA user_version").get().user_version);

/** Unpacking gives new inodes. With these in the index, the daemon finds the very files that it left. */
function adoptInodes(daemon) {
  const stat = (path) => lstatSync(join(daemon.dir, "workspace", path), { bigint: true, throwIfNoEntry: false });
  const { ino, birthtimeNs } = stat("");
  const identity = `${ino}:${birthtimeNs / 10n ** 9n}.${birthtimeNs % 10n ** 9n}`;
  const edited = "CAST(json_set(CAST(value AS TEXT), '$.tree', ?) AS BLOB)";
  withIndex(daemon, (index) => {
    index.prepare(`UPDATE state SET value = ${edited} WHERE key = 'ledger'`).run(identity);
    for (const { id, dir, name } of index.prepare("SELECT id, dir, name FROM entries WHERE inode != 0").all())
      index.prepare("UPDATE entries SET inode = ? WHERE id = ?").run(stat(join(dir, name))?.ino ?? 0, id);
  });
}

async function upgrade(t, backend, end, place) {
  const daemon = daemonAtMnt(t, place, backend);
  await sh(`tar --numeric-owner --warning=no-timestamp -xpf ${quote(archive(`${end}-${place}`))}`, { cwd: daemon.dir });
  if (end === "half-applied") adoptInodes(daemon);
  const host = JSON.parse(readFileSync(`${daemon.dir}/host.json`, "utf8"));
  const remote = Object.assign(await attach(await daemon.start()), { rev: host.rev, cursor: host.cursor });
  const command = async (source) => succeeded(source, await remote.client.exec(`set -e; ${source}`));
  const appliedRev = async () => (await remote.sync.watermarks({ settle: true })).fetchCursor.rev;
  return { daemon, host, remote, command, appliedRev };
}

eachBackend((backend) => {
  for (const place of PLACES) {
    describe(`on ${place}`, needs("root"), () => {
      const unfetched = { ...UNFETCHED, "batch/conflict": "new" };

      test("the cursors hold, and the host fetches what it lacked and no more", async (t) => {
        const { daemon, host, remote, appliedRev } = await upgrade(t, backend, "stopped", place);
        assert.equal(await appliedRev(), host.rev);
        const removed = (await remote.list()).entries.find((entry) => remote.name(entry) === "fetched/removed");
        assert.equal(removed?.prior, priorOf(remote.file("fetched/removed", "old")));
        assert.deepEqual(await remote.changes(), unfetched);
        assert.deepEqual(recovered(daemon), ["conflict: command"]);
        await daemon.stop();
        assert.equal(formatOf(daemon), 2);
        await daemon.start();
        await remote.reconnect();
        assert.equal(await appliedRev(), host.rev);
        assert.deepEqual(await remote.changes(), {});
      });

      test("a repeat of the last push, and an echo, change nothing", async (t) => {
        const { daemon, host, remote, command } = await upgrade(t, backend, "stopped", place);
        remote.rev = host.repeatAfter;
        await remote.push(
          remote.file("conflict", "host"),
          remote.file("pushed/edited", "old"),
          remote.delete("pushed/removed"),
        );
        await remote.push({ ...remote.file("fetched/echoed", "old"), mtime: host.echoedMtime });
        assert.equal(await command("cat conflict pushed/edited pushed/removed fetched/echoed"), "hostnewnewnew");
        assert.deepEqual(await remote.changes(), unfetched);
        assert.deepEqual(recovered(daemon), ["conflict: command"]);
      });

      test("the host's edits of what it had are no conflicts, and others are kept beside the old copies", async (t) => {
        const { daemon, remote, command } = await upgrade(t, backend, "stopped", place);
        await remote.push(remote.file("pushed/kept", "1"), remote.delete("fetched/kept"), remote.file("added", "2"));
        assert.equal(await command("cat pushed/kept added; ls fetched"), "12echoed\nedited\nlarge\nlink\n");
        await remote.fetch();
        assert.deepEqual(recovered(daemon), ["added: new", "conflict: command"]);
      });

      test("a half-applied push is finished", async (t) => {
        const { daemon, remote, command, appliedRev } = await upgrade(t, backend, "half-applied", place);
        const entries = interruptedPush(remote);
        const assertApplied = async () => {
          assert.equal(await appliedRev(), remote.rev);
          const listing = "find . -mindepth 1 -printf '%P %m %U ' \\( -type d -o -exec cat {} \\; \\) -printf '\\n'";
          assert.deepEqual((await command(`cd batch; ${listing} | sort`)).split(/ ?\n/), [
            "1 644 60900 one",
            "conflict 644 60900 host",
            "dir 700 60900",
            "dir/2 644 60900 two",
            "link 777 60900 one",
            "replaced-early 644 60900 new",
            "replaced-late 755 60900 new",
            "",
          ]);
          assert.deepEqual(recovered(daemon), ["batch/conflict: new", "conflict: command"]);
        };
        await assertApplied();
        // The host never had an answer.
        await remote.push(...entries);
        await assertApplied();
        assert.deepEqual(await remote.changes(), UNFETCHED);
        await daemon.stop();
        assert.equal(await sh("find workspace -name '.*'", { cwd: daemon.dir }), "");
        assert.equal(formatOf(daemon), 2);
      });
    });
  }
});

test("an index of format 3 is refused with the fix, and left as it is", async (t) => {
  const daemon = await startDaemon(t);
  await daemon.stop();
  withIndex(daemon, (index) => index.exec("PRAGMA user_version = 3"));
  const before = readFileSync(indexFile(daemon));
  await assert.rejects(daemon.start(), /index\.db.*format 3.*up to format 2.*run a newer computerd/);
  assert(readFileSync(indexFile(daemon)).equals(before));
});
