// Snapshots of the Linux tree, beside the shadow git repository that coding tools keep.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { quote } from "../../tests/support/process.ts";
import { linuxTree } from "../linux.ts";
import { prepareSandbox, type Sandbox } from "../sandbox.ts";
import { median, repeat, type Scenario, timed } from "../scenario.ts";

const EDITED = ["fs/open.c", "fs/namei.c", "init/main.c", "kernel/fork.c", "kernel/exit.c"]
  .concat("mm/mmap.c", "mm/slub.c", "net/socket.c", "lib/sort.c", "Makefile")
  .join(" ");

/** Each gives its ms. `restore` goes back to the first snapshot. */
interface Keeper {
  take(): Promise<number>;
  restore(): Promise<number>;
}

function shadowGit(sandbox: Sandbox): Keeper {
  const git = 'git --git-dir="$TMPDIR/shadow" --work-tree=.';
  return {
    take: () => sandbox.time(`${git} add -Af . && ${git} write-tree >> "$TMPDIR/trees"`),
    restore: () => sandbox.time(`${git} read-tree -u --reset $(head -n1 "$TMPDIR/trees")`),
  };
}

async function post({ daemon }: Sandbox, path: string, body = {}): Promise<void> {
  const signal = AbortSignal.timeout(600_000);
  const answer = await daemon.fetch(`/api${path}`, { method: "POST", body: JSON.stringify(body), signal });
  assert(answer.ok, await answer.text());
}

export default [
  {
    name: "snapshots",
    columns: ["fuse", "shim", "peer"],
    ownPeer: "a shadow git repository",
    heavy: true,
    rounds: 1,
    rows: {
      "snapshot-first": { title: "First snapshot of the Linux tree", goal: { peer: 4 } },
      "snapshot-edits": { title: "Snapshot after ten edits", goal: { peer: 20 } },
      "snapshot-restore": { title: "Restore them", goal: { peer: 20 } },
      "snapshot-job": { title: "What being undoable adds to `true`", goal: { limit: 2 } },
      "snapshot-memory": {
        title: "Peak memory of mountd in snapshots of the Linux tree (RSS)",
        unit: "MiB",
        goal: { limit: 64 },
      },
    },
    async measure(round) {
      const [isGit, tree] = [round.column === "peer", quote(await linuxTree(round))];
      const sandbox = await prepareSandbox(round, {
        seed: `cp -r ${tree}/. .; sync -f .`,
        env: { SNAPSHOT_MAX_BYTES: "4G" },
      });
      const { daemon } = sandbox;
      if (isGit) await sandbox.run('git init -q --bare "$TMPDIR/shadow"');
      // The daemon indexes the tree when it starts, with or without snapshots.
      else assert((await (await daemon.start()).fetch("/__computerd/checkpoint", { method: "POST", signal: null })).ok);
      const keeper: Keeper = isGit
        ? shadowGit(sandbox)
        : {
            take: () => timed(() => post(sandbox, "/snapshots")),
            restore: () => timed(() => post(sandbox, "/snapshots/1/restore")),
          };
      const figures: Record<string, number> = { "snapshot-first": await keeper.take() };
      const restores: number[] = [];
      const takes = await repeat(9, async (index) => {
        await sandbox.run(`for file in ${EDITED}; do echo "/* ${index} */" >> $file; done; sync`);
        const ms = await keeper.take();
        restores.push(await keeper.restore());
        await sandbox.run(`for file in ${EDITED}; do cmp $file ${tree}/$file; done`);
        return ms;
      });
      Object.assign(figures, { "snapshot-edits": median(takes), "snapshot-restore": median(restores) });
      if (isGit) return figures;
      const job = (undoable: boolean) => timed(() => post(sandbox, "/run", { argv: ["true"], undoable }));
      figures["snapshot-job"] = median(await repeat(201, async () => (await job(true)) - (await job(false))));
      const status = readFileSync(`/proc/${await daemon.workerPid("mountd")}/status`, "utf8");
      return { ...figures, "snapshot-memory": Number(/VmHWM:\s*(\d+)/.exec(status)?.[1]) / 1024 };
    },
  },
] satisfies Scenario[];
