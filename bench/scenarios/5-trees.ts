// The Linux tree. The disk column does the same work with the plain tool.

import assert from "node:assert/strict";
import { quote } from "../../tests/support/process.ts";
import { linuxTree } from "../linux.ts";
import { prepareSandbox, startSandbox } from "../sandbox.ts";
import { median, repeat, type Scenario, timed } from "../scenario.ts";
import { outside, time } from "./4-http.ts";

const COLUMNS = ["disk", "fuse", "shim"] as const;
const PATTERN = "[A-Z]+_SUSPEND_PREPARE";

export default [
  {
    name: "large-tree",
    columns: COLUMNS,
    heavy: true,
    rounds: 3,
    rows: {
      "index-first": { title: "Hash and index the Linux tree, first time" },
      "rg-first": { title: "ripgrep the Linux tree, first time" },
      "rg-again": { title: "ripgrep it again" },
      "search-linux": { title: "Search the Linux tree over HTTP (disk: ripgrep)", goal: { disk: 1.3, shim: 1.3 } },
      "index-rename": { title: "Record a rename of it for sync" },
    },
    async measure(round) {
      const tree = quote(await linuxTree(round));
      // The first read of a new file also stores its access time.
      const seed = `cp -r ${tree} linux; rg -uuu -q '$^x' . || :; sync -f .`;
      const sandbox = await prepareSandbox(round, { seed });
      const { daemon } = sandbox;
      const rg = `rg -n --hidden --no-require-git ${quote(PATTERN)} .`;
      const expected = Number(await outside(sandbox, `cd ${tree}; ${rg} | wc -l`));
      const runRipgrep = () => sandbox.time(`test $(${rg} | wc -l) = ${expected}`);
      const search = async () => {
        const answer = await daemon.fetch(`/api/search?limit=10000&pattern=${encodeURIComponent(PATTERN)}`);
        assert.equal(((await answer.json()) as { matches: unknown[] }).matches.length, expected);
      };
      const isDisk = round.column === "disk";
      const figures: Record<string, number> = {};
      if (!isDisk) figures["index-first"] = await timed(() => daemon.start().then(() => sandbox.settle()));
      figures["rg-first"] = await runRipgrep();
      if (round.wants("rg-again")) figures["rg-again"] = median(await repeat(3, runRipgrep));
      if (round.wants("search-linux"))
        figures["search-linux"] = median(await repeat(7, isDisk ? runRipgrep : () => timed(search)));
      if (isDisk || !round.wants("index-rename")) return figures;
      const { entries } = await daemon.stats();
      await sandbox.run("mv linux moved");
      figures["index-rename"] = await timed(() => sandbox.settle());
      assert.equal((await daemon.stats()).entries, entries);
      return figures;
    },
  },
  {
    name: "copy-tree",
    columns: COLUMNS,
    heavy: true,
    rounds: 3,
    rows: {
      "cp-tree-up": { title: "computerd cp, Linux's arch/ up (disk: tar | tar)", goal: { disk: 2, shim: 2 } },
      "cp-tree-down": { title: "computerd cp, Linux's arch/ down (disk: tar | tar)", goal: { disk: 2, shim: 2 } },
    },
    async measure(round) {
      const [tree, sandbox] = [quote(await linuxTree(round)), await startSandbox(round)];
      const workspace = quote(sandbox.daemon.mount);
      const [up, down] =
        round.column === "disk"
          ? [`tar -C ${tree} -c arch | tar -C ${workspace} -x`, `tar -C ${workspace} -c arch | tar -x`]
          : [`computerd cp ${tree}/arch :`, "computerd cp :arch ."];
      const figures: Record<string, number> = { "cp-tree-up": await time(sandbox, up) };
      await outside(sandbox, "sync -f .");
      figures["cp-tree-down"] = await time(sandbox, down);
      await outside(sandbox, `diff -r --no-dereference ${tree}/arch arch`);
      return figures;
    },
  },
] satisfies Scenario[];
