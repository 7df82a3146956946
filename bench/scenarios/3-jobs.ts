// The job launcher, beside daemond's. Each runs the command line that its own npm package builds.

import assert from "node:assert/strict";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import * as stock from "daemond";
import * as ours from "../../packaging/npm/launcher.js";
import { family } from "../../tests/support/cleanup.ts";
import { envelope, Launcher } from "../../tests/support/jobs.ts";
import { run } from "../../tests/support/process.ts";
import { MIB, pss } from "../../tests/support/usage.ts";
import { median, repeat, type Scenario } from "../scenario.ts";

/** Timed in a shell, since Node takes longer to start a process than the launcher takes to run. */
const TIMED = 'began=$EPOCHREALTIME; eval "$0"; echo $began $EPOCHREALTIME >&2';

export default [
  {
    name: "jobs",
    columns: ["shim", "peer"],
    ownPeer: "daemond 0.1.4",
    rows: {
      "job-cold": { title: "Job launcher, starting its daemon", goal: { peer: 20 } },
      "job-warm": { title: "Job launcher, with its daemon running", goal: { peer: 20 } },
      "job-memory": { title: "Memory of the job daemon (PSS)", unit: "MiB", goal: { peer: 5 } },
    },
    async measure(round) {
      const launcher = new Launcher(round);
      // A copy, or the peer would share its pages with the benchmark and seem smaller.
      const node = await round.fixture("node", (dir) => copyFileSync(process.execPath, join(dir, "node")));
      const env = { ...launcher.env, PATH: `${node}:${launcher.env.PATH}` };
      const { daemonSeedScriptCommand } = round.column === "peer" ? stock : ours;
      const line = daemonSeedScriptCommand({}, { command: "echo", args: ["hi"] });
      const call = async (reused: boolean) => {
        const output = await run(["bash", "--norc", "-c", TIMED, line], { cwd: launcher.dir, env });
        const { daemon, command } = envelope(output);
        assert.deepEqual([daemon.reused, command.stdout], [reused, "hi\n"]);
        const [began, ended] = output.stderr.split(" ").map(Number);
        return (ended - began) * 1000;
      };
      const cold = await call(false);
      launcher.remember();
      const warm = median(await repeat(20, () => call(true)));
      const memory = family(launcher.state.pid).reduce((sum, { pid }) => sum + pss(pid), 0);
      return { "job-cold": cold, "job-warm": warm, "job-memory": memory / MIB };
    },
  },
] satisfies Scenario[];
