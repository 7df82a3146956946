// The daemon itself: its start, its memory, commands and transfers.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { defer } from "../../tests/support/cleanup.ts";
import type { Entry } from "../../tests/support/protocol.ts";
import { attach, type Remote } from "../../tests/support/remote.ts";
import { sha256 } from "../../tests/support/tree.ts";
import { MIB } from "../../tests/support/usage.ts";
import { prepareSandbox, startSandbox, timeToHealthy } from "../sandbox.ts";
import { median, repeat, type Scenario, timed } from "../scenario.ts";

const DAEMONS = ["fuse", "shim", "peer"] as const;
/** The sizes of the host's batches. */
const [PUSH_BATCH, PULL_BATCH] = [2000, 256];

const TRANSFERS = {
  "push-files": { title: "push 2,000 files", wall: 3, cpu: 7 },
  "push-large": { title: "push 64 MiB", wall: 1, cpu: 3.5 },
  "pull-files": { title: "pull 2,000 files", wall: 1, cpu: 4 },
  "pull-large": { title: "pull 64 MiB", wall: 1, cpu: 2 },
  output: { title: "64 MiB of output", wall: 1, cpu: 4 },
};

async function push(remote: Remote, entries: Entry[]): Promise<void> {
  for (let at = 0; at < entries.length; at += PUSH_BATCH) await remote.push(...entries.slice(at, at + PUSH_BATCH));
}

/** Returns how many bytes the fetched files hold. */
async function pull(remote: Remote): Promise<number> {
  const { entries, currentCursor } = await remote.list();
  for (let at = 0; at < entries.length; at += PULL_BATCH) await remote.download(entries.slice(at, at + PULL_BATCH));
  remote.cursor = currentCursor;
  return entries.reduce((sum, entry) => sum + (entry.kind === "file" ? entry.size : 0), 0);
}

export default [
  {
    name: "starting",
    columns: DAEMONS,
    rounds: 15,
    rows: { start: { title: "Start to healthy", goal: { peer: 8 } } },
    async measure(round) {
      return { start: await timeToHealthy((await prepareSandbox(round)).daemon) };
    },
  },
  {
    name: "idle",
    columns: DAEMONS,
    rows: {
      "idle-memory": { title: "Memory idle, all processes (PSS)", unit: "MiB", goal: { peer: 5 } },
      "idle-cpu": { title: "Daemon CPU in 2 idle seconds" },
      exec: { title: '`exec("true")` round trip', goal: { peer: 2 } },
    },
    async measure(round) {
      const sandbox = await prepareSandbox(round);
      await timeToHealthy(sandbox.daemon);
      const figures: Record<string, number> = {};
      if (round.wants("idle-memory") || round.wants("idle-cpu")) {
        await sleep(500);
        const before = await sandbox.cpu();
        await sleep(2000);
        figures["idle-cpu"] = (await sandbox.cpu()) - before;
        figures["idle-memory"] = sandbox.memory();
      }
      const client = await sandbox.client();
      const runTrue = async () => assert.equal((await client.exec("true")).code, 0);
      if (round.wants("exec")) figures.exec = median(await repeat(100, () => timed(runTrue)));
      return figures;
    },
  },
  {
    name: "transfers",
    columns: DAEMONS,
    rows: {
      ...Object.fromEntries(
        Object.entries(TRANSFERS).flatMap(([name, { title, wall, cpu }]) => [
          [name, { title: title[0].toUpperCase() + title.slice(1), goal: { peer: wall } }],
          [`${name}-cpu`, { title: `Daemon CPU: ${title}`, goal: { peer: cpu } }],
        ]),
      ),
      "busy-memory": { title: "Memory after transfers of 64 MiB (PSS)", unit: "MiB", goal: { peer: 8 } },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const remote = await attach(sandbox.daemon);
      const [count, size] = [round.scaled(2000), round.scaled(64)];
      const figures: Record<string, number> = {};
      const wants = (name: string) => [name, `${name}-cpu`, "busy-memory"].some(round.wants);
      const transfer = async (name: string, action: () => unknown) => {
        const before = await sandbox.cpu();
        figures[name] = await timed(action);
        figures[`${name}-cpu`] = (await sandbox.cpu()) - before;
      };

      if (wants("push-files")) {
        const entries = Array.from({ length: count }, (_, i) => remote.file(`pushed/f${i}`, randomBytes(2048)));
        await transfer("push-files", () => push(remote, entries));
        await sandbox.fsbench("list", "pushed", count);
      }
      if (wants("push-large")) {
        const bytes = randomBytes(size * MIB);
        const entry = remote.file("pushed-large", bytes);
        await transfer("push-large", () => remote.push(entry));
        assert.equal(await sandbox.run("sha256sum < pushed-large"), `${sha256(bytes).toString("hex")}  -\n`);
      }
      await pull(remote);
      if (wants("pull-files")) {
        await sandbox.fsbench("create", "made", count);
        await transfer("pull-files", async () => assert.equal(await pull(remote), count * 2048));
      }
      if (wants("pull-large")) {
        await sandbox.fsbench("write-large", "made-large", size);
        await transfer("pull-large", async () => assert.equal(await pull(remote), size * MIB));
      }
      if (wants("output")) {
        const ownCpu = `${sandbox.daemon.tmp}/emit-cpu`;
        await transfer("output", async () => {
          // It lingers until its output is read, since the peer dies of output that outlasts the command.
          const { id, events } = await remote.client.shell.exec({
            source: `fsbench emit ${ownCpu} ${size}; exec sleep 600`,
          });
          let received = 0;
          for await (const event of events) {
            if (event.name !== "stdout") continue;
            received += event.value.length;
            if (received === size * MIB) await remote.client.shell.killExec({ id });
          }
          assert.equal(received, size * MIB);
        });
        figures["output-cpu"] -= Number(readFileSync(ownCpu, "utf8"));
      }
      figures["busy-memory"] = sandbox.memory();
      return figures;
    },
  },
  {
    name: "under-load",
    columns: DAEMONS,
    rounds: 3,
    rows: {
      "busy-call": { title: "A small call while another session pulls 64 MiB, median" },
      "busy-call-worst": { title: "The slowest of those calls" },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const size = round.scaled(64);
      await sandbox.fsbench("write-large", "large", size);
      // On a thread of its own, or its calls would wait for this one's decoding.
      const caller = new Worker(new URL("../caller.ts", import.meta.url), { workerData: sandbox.daemon.port });
      defer(round, () => caller.terminate());
      await once(caller, "message");
      assert.equal(await pull(await attach(sandbox.daemon)), size * MIB);
      caller.postMessage("finish");
      const [times] = await once(caller, "message");
      return { "busy-call": median(times), "busy-call-worst": Math.max(...times) };
    },
  },
] satisfies Scenario[];
