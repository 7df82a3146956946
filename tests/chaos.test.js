// A workload under random SIGKILLs of workers, and the same one left to run.
// CHAOS_KILLS, SEED and SOAK_SECONDS make them longer or different; then raise TEST_TIMEOUT_MS.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { needs, startDaemon, until } from "./support/index.ts";
import { Random, setting } from "./support/random.ts";
import { daemonPids, descriptors, heap, MIB } from "./support/usage.ts";
import { startWorkload } from "./support/workload.js";
import { eachBackend } from "./support/workspaces.ts";

const SOAK_SAMPLES = 60;

eachBackend((backend) => {
  test(
    "random SIGKILLs fail no file operation, lose no output and leave equal trees",
    needs("git", "make"),
    async (t) => {
      const daemon = await startDaemon(t, { backend });
      const workload = await startWorkload(daemon, 100);
      const random = new Random(setting("SEED", 1));
      const kills = setting("CHAOS_KILLS", 60);
      for (let kill = 1; kill <= kills && workload.isRunning(); kill++) {
        await daemon.killWorker(random.pick(["mountd", "execd", "rpcd"]));
        await sleep(20 + random.below(200));
        // On a slow machine the kills could otherwise keep all work from finishing.
        if (kill % 20 === 0) {
          const { commands, syncs } = workload.done;
          await until(
            "progress",
            () => !workload.isRunning() || (workload.done.commands > commands && workload.done.syncs > syncs),
          );
        }
      }
      await workload.finish();
      const restarts = Object.values((await daemon.info()).workers).reduce((sum, worker) => sum + worker.restarts, 0);
      assert.equal(restarts, kills);
      t.diagnostic(`${kills} kills during ${JSON.stringify(workload.done)}`);
    },
  );

  test("memory and descriptors stay flat under steady work", needs("root", "git", "make"), async (t) => {
    const daemon = await startDaemon(t, { backend });
    const workload = await startWorkload(daemon, setting("SOAK_PAUSE_MS", 100));
    const pids = await daemonPids(daemon);
    const samples = [];
    while (samples.length < SOAK_SAMPLES && workload.isRunning()) {
      await sleep((setting("SOAK_SECONDS", 12) * 1000) / SOAK_SAMPLES);
      samples.push(pids.map((pid) => ({ memory: heap(pid), descriptors: descriptors(pid) })));
    }
    await workload.finish();
    assert.equal(workload.done.syncs, workload.done.edits, "a sync failed");
    assert.deepEqual(await daemonPids(daemon), pids);

    // The first third is warm-up. A leak raises the low points, and passing work does not.
    const third = SOAK_SAMPLES / 3;
    for (const [i, name] of ["supervisor", ...Object.keys((await daemon.info()).workers)].entries()) {
      for (const [figure, allowance] of Object.entries({ memory: 4 * MIB, descriptors: 16 })) {
        const [middle, last] = [third, 2 * third].map((from) =>
          Math.min(...samples.slice(from, from + third).map((s) => s[i][figure])),
        );
        t.diagnostic(`${name} ${figure}: ${middle}, then ${last}`);
        assert(last <= middle + allowance, `${name}'s ${figure} went from ${middle} to ${last}`);
      }
    }
    t.diagnostic(JSON.stringify(workload.done));
  });
});
