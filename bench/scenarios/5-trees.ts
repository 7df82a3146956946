// Whole trees over HTTP. The disk column does the same work with the plain tool.

import assert from "node:assert/strict";
import { quote } from "../../tests/support/process.ts";
import { linuxTree } from "../linux.ts";
import { startSandbox } from "../sandbox.ts";
import { median, repeat, type Scenario, timed } from "../scenario.ts";
import { outside, time } from "./4-http.ts";

const COLUMNS = ["disk", "fuse", "shim"] as const;
const PATTERN = "[A-Z]+_SUSPEND_PREPARE";

export default [
  {
    name: "search",
    columns: COLUMNS,
    heavy: true,
    rounds: 1,
    rows: { "search-linux": { title: "Search the Linux tree (disk: ripgrep)", goal: { disk: 1.3 } } },
    async measure(round) {
      const tree = quote(await linuxTree(round));
      const sandbox = await startSandbox(round, { seed: `cp -r ${tree}/. .; sync -f .` });
      const { daemon } = sandbox;
      const rg = `rg -n --hidden --no-require-git ${quote(PATTERN)} .`;
      const expected = Number(await outside(sandbox, `cd ${tree}; ${rg} | wc -l`));
      const search = async () => {
        const answer = await daemon.fetch(`/api/search?limit=10000&pattern=${encodeURIComponent(PATTERN)}`);
        assert.equal(((await answer.json()) as { matches: unknown[] }).matches.length, expected);
      };
      // The first look at the tree would compete for the cores.
      if (round.column !== "disk") assert((await daemon.fetch("/__computerd/checkpoint", { method: "POST" })).ok);
      const once = () => (round.column === "disk" ? sandbox.time(`${rg} | wc -l > /dev/null`) : timed(search));
      return { "search-linux": median(await repeat(7, once)) };
    },
  },
  {
    name: "copy-tree",
    columns: COLUMNS,
    heavy: true,
    rounds: 3,
    rows: {
      "cp-tree-up": { title: "computerd cp, Linux's arch/ up (disk: tar | tar)", goal: { disk: 2 } },
      "cp-tree-down": { title: "computerd cp, Linux's arch/ down (disk: tar | tar)", goal: { disk: 2 } },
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
