// What must not grow with the workspace.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { defer } from "../../tests/support/cleanup.ts";
import { until } from "../../tests/support/process.ts";
import { attach, hashesIn } from "../../tests/support/remote.ts";
import { sha256 } from "../../tests/support/tree.ts";
import { MIB } from "../../tests/support/usage.ts";
import { hex, streamOf } from "../../tests/support/wire.ts";
import { type Sandbox, startSandbox, timeToHealthy } from "../sandbox.ts";
import { median, repeat, type Scenario, timed } from "../scenario.ts";

/** Shell source that adds 1,000 empty files for each number in the range. */
const thousands = (first: number, last: number) =>
  `for i in $(seq ${first} ${last}); do fsbench create-empty d$i 1000; done`;

async function fetchOneChange(sandbox: Sandbox): Promise<number> {
  const remote = await attach(sandbox.daemon);
  remote.cursor = { rev: await sandbox.settle(), path: null };
  // A cursor that skips rows is taken for another host's, which is offered the file's directory once.
  await sandbox.run("echo > d1/f1");
  await remote.catchUp();
  const times = await repeat(41, async () => {
    const text = crypto.randomUUID();
    await sandbox.run(`printf ${text} > d1/f1`);
    return timed(async () => assert.deepEqual(await remote.changes(), { "d1/f1": text }));
  });
  return median(times);
}

async function restartToHealthy({ daemon }: Sandbox): Promise<number> {
  return median(await repeat(5, () => daemon.stop().then(() => timeToHealthy(daemon))));
}

export default [
  {
    name: "many-files",
    columns: ["fuse", "shim"],
    heavy: true,
    rounds: 1,
    rows: {
      "fetch-few": { title: "Fetch one change among 1,000 files" },
      "fetch-many": { title: "Fetch one change among 500,000 files" },
      "health-few": { title: "Restart to healthy, empty tree" },
      "health-many": { title: "Restart to healthy, 500,000 files" },
      "rescan-many": { title: "From there until a fetch can begin" },
      "memory-many": { title: "Memory after a restart with 500,000 files (PSS)", unit: "MiB" },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const figures: Record<string, number> = { "health-few": await restartToHealthy(sandbox) };
      await sandbox.run(thousands(1, 1));
      // The first pass warms this process up.
      await fetchOneChange(sandbox);
      figures["fetch-few"] = await fetchOneChange(sandbox);
      await sandbox.run(thousands(2, round.scaled(500)));
      figures["fetch-many"] = await fetchOneChange(sandbox);
      figures["health-many"] = await restartToHealthy(sandbox);
      figures["rescan-many"] = await timed(() => sandbox.settle());
      assert((await sandbox.daemon.stats()).entries >= round.scaled(500) * 1000);
      figures["memory-many"] = sandbox.memory();
      return figures;
    },
  },
  {
    name: "huge-file",
    columns: ["fuse", "shim"],
    heavy: true,
    rounds: 1,
    rows: {
      "huge-memory": { title: "Peak memory while 4 GiB is pulled and pushed (PSS)", unit: "MiB", goal: { limit: 64 } },
    },
    async measure(round) {
      // The chunks go straight on to a second daemon, since this process could not hold them.
      const [sandbox, second] = [await startSandbox(round), await startSandbox(round)];
      const size = round.scaled(4096);
      let peak = 0;
      const sampler = setInterval(() => {
        peak = Math.max(peak, sandbox.memory(), second.memory());
      }, 100);
      defer(round, () => clearInterval(sampler));
      await sandbox.fsbench("write-large", "huge", size);

      const [from, to] = [await attach(sandbox.daemon), await attach(second.daemon)];
      const [entry] = from.inside((await from.list()).entries);
      const hashes = hashesIn([entry]);
      assert.equal((await from.sync.hasObjects(hashes)).length, size * 2);
      let received = 0;
      for (let at = 0; at < hashes.length; at += 64) {
        const objects = await Array.fromAsync(await from.sync.fetchObjects(hashes.slice(at, at + 64)));
        for (const { hash, bytes } of objects) {
          assert.equal(hex(sha256(bytes)), hex(hash));
          received += bytes.length;
        }
        await to.sync.pushObjects(streamOf(objects));
      }
      assert.equal(received, size * MIB);
      await to.commit([to.echo({ ...entry, path: second.daemon.path("huge") })]);
      await second.fsbench("read-large", "huge", size);
      return { "huge-memory": peak };
    },
  },
  {
    name: "crash",
    columns: ["fuse"],
    heavy: true,
    rounds: 1,
    rows: { stall: { title: "Longest stall in 5 SIGKILLs of mountd, 100,000 files", goal: { limit: 500 } } },
    async measure(round) {
      const sandbox = await startSandbox(round);
      await sandbox.run(thousands(1, round.scaled(100)));
      await sandbox.settle();
      const stall = sandbox.fsbench("stall", "log");
      await until("the writer", () => sandbox.daemon.sh("ls log"));
      for (let kill = 0; kill < 5; kill++) {
        await sandbox.daemon.killWorker("mountd");
        await sandbox.settle();
        // Kills in quick succession would measure the back-off.
        await sleep(2000);
      }
      await sandbox.daemon.sh("rm log");
      return { stall: await stall };
    },
  },
] satisfies Scenario[];
