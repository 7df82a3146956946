// The command line, on the HTTP API. The disk column does the same work with no daemon.

import assert from "node:assert/strict";
import { join } from "node:path";
import { BINARY } from "../../tests/support/daemon.ts";
import { quote, sh } from "../../tests/support/process.ts";
import { MIB, peakMemory, total } from "../../tests/support/usage.ts";
import { type Sandbox, startSandbox } from "../sandbox.ts";
import type { Scenario } from "../scenario.ts";

const COLUMNS = ["disk", "fuse", "shim"] as const;

/** Runs outside the sandbox, as a user's shell would. */
export function outside({ daemon }: Sandbox, source: string): Promise<string> {
  daemon.provide(BINARY, "computerd");
  return sh(source, { cwd: daemon.tmp, env: { PATH: daemon.env.PATH, PORT: String(daemon.port) } });
}

export const time = async (sandbox: Sandbox, source: string) =>
  Number(await outside(sandbox, `fsbench time ${quote(`set -e; ${source}`)}`));

export default [
  {
    name: "command-line",
    columns: COLUMNS,
    rows: {
      "cli-exec": { title: "computerd exec -- true (disk: sh -c true, plus the client's start)", goal: { disk: 3 } },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const count = round.scaled(200);
      const once = round.column === "disk" ? "sh -c true; computerd --version" : "computerd exec -- true";
      return {
        "cli-exec": (await time(sandbox, `for i in $(seq ${count}); do ${once}; done >/dev/null </dev/null`)) / count,
      };
    },
  },
  {
    name: "input",
    columns: COLUMNS,
    rounds: 3,
    rows: {
      "cli-input": { title: "1 GiB into computerd exec -- wc -c (disk: a pipe)", goal: { disk: 2.5, shim: 2.5 } },
    },
    async measure(round) {
      const [sandbox, bytes] = [await startSandbox(round), round.scaled(1024) * MIB];
      const exec = round.column === "disk" ? "" : "computerd exec --";
      const ms = await time(sandbox, `head -c ${bytes} /dev/zero | ${exec} wc -c > count`);
      assert.equal(Number(await outside(sandbox, "cat count")), bytes);
      return { "cli-input": ms };
    },
  },
  {
    name: "many-jobs",
    columns: ["shim", "peer"],
    ownPeer: "starting them",
    heavy: true,
    rounds: 1,
    rows: { "cli-kill": { title: "computerd kill -9 of 1,000 jobs", goal: { peer: 1 } } },
    async measure(round) {
      const [sandbox, count] = [await startSandbox({ ...round, column: "shim" }), Math.min(round.scaled(1000), 4000)];
      const start = await time(sandbox, `for i in $(seq ${count}); do computerd exec -d -- sleep 600; done > ids`);
      const kill = await time(sandbox, "xargs computerd kill -9 < ids");
      assert.equal(Number(await outside(sandbox, "computerd ps -a | grep -c SIGKILL")), count);
      return { "cli-kill": round.column === "peer" ? start : kill };
    },
  },
  {
    name: "copy",
    columns: COLUMNS,
    rounds: 3,
    rows: {
      "cp-up": { title: "computerd cp, 1 GiB up (disk: cp)", goal: { disk: 2 } },
      "cp-down": { title: "computerd cp, 1 GiB down (disk: cp)", goal: { disk: 2 } },
      "cp-memory": { title: "The daemon's peak memory in both (sum of peak RSS)", unit: "MiB", goal: { limit: 64 } },
    },
    async measure(round) {
      const dir = await round.fixture("copy", (cwd) =>
        sh(`head -c ${round.scaled(1024)}M /dev/urandom > big; sync big`, { cwd }),
      );
      const [sandbox, big] = [await startSandbox(round), quote(join(dir, "big"))];
      const [copy, remote] =
        round.column === "disk" ? ["cp --reflink=never", quote(sandbox.daemon.path("big"))] : ["computerd cp", ":big"];
      const figures: Record<string, number> = { "cp-up": await time(sandbox, `${copy} ${big} ${remote}`) };
      await outside(sandbox, "sync -f .");
      figures["cp-down"] = await time(sandbox, `${copy} ${remote} back`);
      await outside(sandbox, `cmp ${big} back`);
      if (round.column !== "disk") figures["cp-memory"] = (await total(sandbox.daemon, peakMemory)) / MIB;
      return figures;
    },
  },
] satisfies Scenario[];
