// The command line, on the HTTP API. The disk column does the same work with no daemon.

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
