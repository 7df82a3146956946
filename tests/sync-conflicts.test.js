// Both sides edit the same paths at random. Whichever edits win, the trees have to end up equal.

import { test } from "node:test";
import { startDaemon } from "./support/index.ts";
import { Random, setting } from "./support/random.ts";
import { Reference } from "./support/reference.ts";
import { RealReplica } from "./support/replicas.js";
import { eachBackend } from "./support/workspaces.ts";

const [ROUNDS, STEPS] = [12, 8];

eachBackend((backend) => {
  for (let run = 0; run < setting("PROPERTY_RUNS", 4); run++) {
    const seed = setting("SEED", 1) + run;
    test(`conflicting edits converge with seed ${seed}`, async (t) => {
      const daemon = await startDaemon(t, { backend });
      const [random, replica] = [new Random(seed), new RealReplica(daemon)];
      // It only suggests operations here, and one that no longer fits a side fails there.
      const guide = new Reference();
      await replica.connect();
      for (let round = 0; round < ROUNDS; round++) {
        const trace = [];
        for (let count = 0; count < STEPS; count++) {
          const step = random.pick(["command", "command", "command", "host", "host", "host", "push", "pull"]);
          if (step === "push" || step === "pull") {
            trace.push(step);
            await replica[step]();
            continue;
          }
          const operation = guide.propose(random);
          // The sides would follow a link that only one of them has.
          if (operation.changes.some(([, node]) => node?.kind === "symlink")) continue;
          guide.apply(operation);
          trace.push(`${step}: ${operation.shell}`);
          if (step === "command") await daemon.trySh(operation.shell);
          else await replica.edit(operation).catch(() => {});
        }
        await replica.host.sh("true");
        await replica.host.assertInSync(`after\n${trace.join("\n")}\n`);
      }
    });
  }
});
