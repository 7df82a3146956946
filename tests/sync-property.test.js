// Random work on both sides, with pushes, partial fetches, replays, reconnections and restarts.
// One side edits a top-level name only while the other has nothing unsynced below it, so there are
// no conflicts, and both have to end up as one reference tree that saw every operation.
// SEED picks the first seed, and PROPERTY_RUNS the number of seeds.

import { rmSync } from "node:fs";
import { dirname } from "node:path";
import { test } from "node:test";
import { assertSameTree, startDaemon, workspaceTree } from "./support/index.ts";
import { Random, setting } from "./support/random.ts";
import { Reference } from "./support/reference.ts";
import { ModelReplica, RealReplica } from "./support/replicas.js";
import { eachBackend, indexFile } from "./support/workspaces.ts";

const STEPS = 150;

async function simulate(daemon, Replica, random, trace) {
  const reference = new Reference();
  const replica = new Replica(daemon);
  const unsynced = { host: new Set(), sandbox: new Set() };

  function operations(side, other) {
    const chosen = [];
    for (let tries = 1 + random.below(4); tries > 0; tries--) {
      const operation = reference.propose(random);
      const areas = operation.changes.map(([path]) => path.split("/")[0]);
      if (areas.some((area) => unsynced[other].has(area))) continue;
      for (const area of areas) unsynced[side].add(area);
      reference.apply(operation);
      trace.push(`    ${operation.shell}`);
      chosen.push(operation);
    }
    return chosen;
  }
  const restart = async (stop) => {
    await stop();
    await daemon.start();
    await replica.connect();
  };

  const steps = {
    async command() {
      await daemon.sh(
        operations("sandbox", "host")
          .map(({ shell }) => shell)
          .join("\n"),
      );
    },
    async hostEdit() {
      for (const operation of operations("host", "sandbox")) await replica.edit(operation);
    },
    async push() {
      await replica.push();
      unsynced.host.clear();
    },
    async pull(limit) {
      if (await replica.pull(limit)) unsynced.sandbox.clear();
    },
    partialPull: () => steps.pull(1 + random.below(4)),
    replay: () => replica.replay(),
    reconnect: () => replica.connect(),
    restart: () => restart(() => daemon.stop()),
    crash: () => restart(() => daemon.crash()),
    killMountd: () => daemon.killWorker("mountd").then(() => replica.connect()),
    async converge() {
      await steps.push();
      await steps.pull();
      assertSameTree(await workspaceTree(daemon), reference.tree(), "the workspace differs from the reference");
      assertSameTree(replica.tree(), reference.tree(), "the host differs from the reference");
    },
    async loseIndex() {
      await steps.converge();
      await restart(() => daemon.stop().then(() => rmSync(dirname(indexFile(daemon)), { recursive: true })));
      await steps.converge();
    },
  };
  const weights = {
    command: 30,
    hostEdit: 20,
    push: 12,
    pull: 12,
    partialPull: 8,
    replay: 4,
    reconnect: 3,
    converge: 6,
  };
  const deck = Object.keys(steps).flatMap((name) => Array(weights[name] ?? 1).fill(name));

  await replica.connect();
  for (const name of [...Array.from({ length: STEPS }, () => random.pick(deck)), "converge"]) {
    trace.push(name);
    await steps[name]();
  }
  const newcomer = new Replica(daemon);
  await newcomer.connect();
  await newcomer.pull();
  assertSameTree(newcomer.tree(), reference.tree(), "a new host differs from the reference");
}

eachBackend((backend) => {
  for (const [host, Replica] of Object.entries({ "a model host": ModelReplica, "the real host": RealReplica })) {
    for (let run = 0; run < setting("PROPERTY_RUNS", 4); run++) {
      const seed = setting("SEED", 1) + run;
      test(`${host} converges with seed ${seed}`, async (t) => {
        const trace = [];
        await simulate(await startDaemon(t, { backend }), Replica, new Random(seed), trace).catch((error) => {
          const recent = trace.slice(Math.max(0, trace.lastIndexOf("converge", -2)));
          throw new Error(`${error.message}\nafter:\n${recent.join("\n")}`, { cause: error });
        });
      });
    }
  }
});
