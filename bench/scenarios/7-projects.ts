// Real tools on real projects, which are this one's own, and the real host.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { homedir } from "node:os";
import { join } from "node:path";
import { CHECKOUT } from "../../tests/support/daemon.ts";
import { Host } from "../../tests/support/host.ts";
import { quote, sh } from "../../tests/support/process.ts";
import { provideNode, provideRust } from "../../tests/support/projects.ts";
import { startSandbox } from "../sandbox.ts";
import { COLUMNS, median, repeat, type Scenario, timed } from "../scenario.ts";

const NPM_CI = "npm ci --ignore-scripts --no-audit --no-fund";

export default [
  {
    name: "npm",
    columns: COLUMNS,
    heavy: true,
    rounds: 3,
    rows: { "npm-install": { title: "Offline npm install of this project's tools", goal: { shim: 1.15 } } },
    async measure(round) {
      const project = await round.fixture("npm", (cwd) =>
        sh(`cp ${quote(CHECKOUT)}/package*.json .; ${NPM_CI} --cache cache; rm -r node_modules; chmod -R a+rX .`, {
          cwd,
        }),
      );
      const sandbox = await startSandbox(round, { prepare: provideNode });
      await sandbox.run(`cp ${project}/package*.json .; cp -r ${project}/cache "$TMPDIR"`);
      const took = await sandbox.time(`${NPM_CI} --offline --cache "$TMPDIR/cache"`);
      assert.equal(await sandbox.run(`node -p 'typeof require("ws")'`), "function\n");
      return { "npm-install": took };
    },
  },
  {
    name: "cargo",
    columns: ["disk", "fuse", "shim"],
    heavy: true,
    rounds: 1,
    rows: {
      "cargo-build": { title: "cargo build of this project's ipc crate", goal: { shim: 1.15 } },
      "cargo-rebuild": { title: "Build it again after an edit", goal: { shim: 1.15 } },
    },
    async measure(round) {
      const registry = join(process.env.CARGO_HOME ?? join(homedir(), ".cargo"), "registry");
      const project = await round.fixture("cargo", (cwd) =>
        sh(
          `git -C ${quote(CHECKOUT)} archive HEAD > source.tar; mkdir home; cp -r ${quote(registry)} home; chmod -R a+rwX home`,
          { cwd },
        ),
      );
      const sandbox = await startSandbox(round, { prepare: provideRust });
      await sandbox.run(`tar -xf ${project}/source.tar`);
      const build = `CARGO_HOME=${project}/home cargo build --frozen -p ipc --config 'profile.dev.package."*".opt-level=0'`;
      const first = await sandbox.time(build);
      await sandbox.run("echo 'pub const EDITED: bool = true;' >> ipc/src/lib.rs");
      const again = await sandbox.time(build);
      await sandbox.run("grep -q EDITED target/debug/libipc.rlib");
      return { "cargo-build": first, "cargo-rebuild": again };
    },
  },
  {
    name: "agent",
    columns: ["fuse", "shim", "peer"],
    rows: { step: { title: "One step of the real host (edit, push, run, pull), 2,000 files", goal: { peer: 2 } } },
    async measure(round) {
      const host = new Host(round, (await startSandbox(round)).daemon);
      const count = round.scaled(2000);
      const name = (index: number) => `src/d${Math.floor((index % count) / 20)}/f${index % count}.txt`;
      for (let i = 0; i < count; i++) await host.write(name(i), randomBytes(1024).toString("hex"));
      await host.sh("true");
      const step = async (index: number) => {
        const [path, text] = [name(index * 37), randomBytes(1024).toString("hex")];
        await host.write(path, text);
        await host.sh(`tr a-f A-F < ${path} > result.txt`);
        assert.equal(await host.read("result.txt"), text.toUpperCase());
      };
      return { step: median(await repeat(101, (index) => timed(() => step(index)))) };
    },
  },
  {
    name: "packs",
    columns: ["fuse", "shim"],
    heavy: true,
    rounds: 1,
    rows: {
      "pack-push": { title: "The real host pushes 25,000 files as packs" },
      "pack-push-cpu": { title: "Daemon CPU in that push" },
      "pack-pull": { title: "A new host pulls them as packs" },
      "pack-pull-cpu": { title: "Daemon CPU in that pull" },
    },
    async measure(round) {
      const sandbox = await startSandbox(round);
      const [sender, receiver] = [new Host(round, sandbox.daemon), new Host(round, sandbox.daemon)];
      // With fewer the host would not use packs.
      const count = Math.max(20_001, round.scaled(25_000));
      for (let i = 0; i < count; i++)
        await sender.write(`d${Math.floor(i / 100)}/f${i}`, randomBytes(1024).toString("hex"));
      const figures: Record<string, number> = {};
      for (const [name, transfer] of Object.entries({
        "pack-push": () => sender.push(),
        "pack-pull": () => receiver.pull(),
      })) {
        const before = await sandbox.cpu();
        figures[name] = await timed(async () => assert.equal((await transfer())[0].mode, "pack"));
        figures[`${name}-cpu`] = (await sandbox.cpu()) - before;
      }
      assert.deepEqual(receiver.tree(), sender.tree());
      return figures;
    },
  },
] satisfies Scenario[];
