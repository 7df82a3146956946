// What has to work on every platform. tests/platforms/run repeats it on other kernels.

import assert from "node:assert/strict";
import { chmodSync, existsSync, mkdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { asUser, Daemon, isGvisor, needs, run, sh, startDaemon, until } from "./support/index.ts";
import { isAlive, startWithJobs } from "./support/job-api.js";
import { mainJob } from "./support/main-job.js";
import { startWithRemote } from "./support/remote.ts";
import { mountAt } from "./support/workspaces.ts";

const STRANGER = 43000;

const computerd = (daemon, ...args) => ["env", `PORT=${daemon.port}`, `${daemon.bin}/computerd`, ...args];

for (const backend of isGvisor ? ["auto"] : ["fuse", "shim"]) {
  for (const unprivileged of [false, true]) {
    // Elsewhere the two do not meet, so half of the pairs are enough.
    for (const secret of isGvisor ? [undefined, "secret"] : [unprivileged ? "secret" : undefined]) {
      const name = `${backend}, ${unprivileged ? "without" : "as"} root, ${secret ? "with" : "without"} a secret`;
      test(`push, git, dead workers and pull: ${name}`, needs("root", "git"), async (t) => {
        const daemon = await startDaemon(t, { backend, unprivileged, secret });
        const info = await daemon.info();
        assert.deepEqual([info.backend.kind, info.privsep], [isGvisor ? "shim" : backend, !unprivileged]);
        await (await mainJob(t, daemon)).assertInSync();
        await daemon.stop();
        assert.doesNotMatch(daemon.log, /by SIGTERM/);
      });
    }
  }
}

test("without a secret, the README's example works and other users are refused", needs("root"), async (t) => {
  const daemon = await startDaemon(t);
  const example = `echo 'hello from the sandbox' > note.txt; computerd cp note.txt :
    computerd exec -n -- sh -c 'tr a-z A-Z < note.txt > loud.txt'; computerd cp :loud.txt .
    cat loud.txt; computerd exec -t -- tty < /dev/null; computerd status > /dev/null`;
  const env = { PATH: daemon.env.PATH, PORT: `${daemon.port}` };
  assert.match(await sh(example, { cwd: daemon.tmp, env }), /^HELLO FROM THE SANDBOX\n\/dev\/pts\/\d+\r\n$/);

  const refused = await run([...asUser(STRANGER), ...computerd(daemon, "exec", "-n", "--", "true")]);
  assert.match(refused.stderr, new RegExp(`uid ${STRANGER} may not use this daemon`));
});

test("commands have only their own ids, and cannot reach the daemon", needs("root"), async (t) => {
  const daemon = await startDaemon(t, { secret: "the-secret", env: { EXEC_USER: "4242:4343" } });
  assert.equal(/use RPC_CLIENT_SECRET_FILE/.test(daemon.stderr), isGvisor);
  const pids = Object.values((await daemon.info()).workers).map(({ pid }) => pid);
  const state = (await sh(`ls -d ${daemon.stateDir}/*`)).trim();
  const source = `id -ru; id -u; id -rg; id -G
    for pid in ${pids.join(" ")} $PPID; do kill -0 $pid && echo signalled; ls /proc/$pid/cwd/ && echo entered; done
    for pid in ${daemon.pid} ${pids.join(" ")}; do grep -l the-secret /proc/$pid/environ || true; done
    for dir in jobs mountd; do ls ${state}/$dir && echo listed; done; true`;
  assert.equal(await new Host(t, daemon).sh(source), "4242\n4242\n4343\n4343\n");
});

test("commands cannot open the daemon's state by its descriptors", needs("root"), async (t) => {
  const api = await startWithJobs(t);
  const { daemon } = api;
  const host = new Host(t, daemon);
  await host.write("a/f", "first");
  await host.sh("echo changed > a/f");
  assert.ok((await daemon.fetch("/api/snapshots", { method: "POST", body: "{}" })).ok);
  await api.begin({ id: "running", source: "echo output; sleep 600" });

  const targets = new Map();
  for (const { pid } of daemon.processes()) {
    for (const line of (await run(["find", `/proc/${pid}/fd/`, "-printf", "%p %l\\n"])).stdout.split("\n")) {
      const [path, target] = line.split(" ");
      if (target?.startsWith(daemon.stateDir) && !target.includes("/staging")) targets.set(path, target);
    }
  }
  const held = [...targets.values()].join("\n");
  for (const name of [/index.db$/m, /index.db-wal/, /snapshots$/m, /snapshots.db-wal/, /\.log$/m, /ledger/]) {
    assert.match(held, name);
  }
  // An owner could change the mode.
  const source = `for path in ${[...targets.keys()].join(" ")}; do
      if [ -r $path ] || [ -w $path ] || [ -O $path ]; then readlink $path; fi; done`;
  assert.equal(await host.sh(source), "");
  // What is open only for a moment belongs to the same users.
  const uid = (await host.sh("id -u")).trim();
  const others = `find */mountd */jobs -name staging -prune -o -uid ${uid} ! -type s ! -empty -print`;
  assert.equal(await sh(others, { cwd: daemon.stateDir }), "");
});

test("a killed keeper takes all of its job's processes with it", needs("root"), async (t) => {
  const api = await startWithJobs(t);
  await api.begin({ id: "job", source: "setsid sleep 600 & echo $PPID $!; wait" });
  const [keeper, stray] = (await until("its pids", () => api.output("job", "?follow=false"))).split(" ").map(Number);
  process.kill(keeper, "SIGKILL");
  await until("the stray to end", () => !isAlive(stray));
});

test("git takes a workspace that the daemon's user does not own", needs("root", "git"), async (t) => {
  const daemon = new Daemon(t, { unprivileged: true });
  daemon.mount = `${daemon.dir}/it's "a" \\volume`;
  mkdirSync(daemon.mount);
  chmodSync(daemon.mount, 0o1777);
  await daemon.start({ MOUNT_POINT: daemon.mount, HOME: "/" });
  const source = "git init -q; HOME=/none git status -s; GIT_CONFIG_PARAMETERS= git status -s; stat -c %u .";
  assert.equal(await new Host(t, daemon).sh(`set -e; ${source}`), "0\n");
});

test("sync follows no symlink and enters no other mount", needs("root"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, {
    async prepare(daemon) {
      daemon.makeTree();
      await mountAt(daemon.path("mounted"), "-t tmpfs -o mode=777 none");
      writeFileSync(daemon.path("mounted/file"), "apart");
      await sh("touch bound; mount --bind mounted/file bound", { cwd: daemon.mount });
      mkdirSync(`${daemon.tmp}/outside`);
      await sh(`chmod 777 ${daemon.tmp}/outside; printf outside > ${daemon.tmp}/outside/file`);
    },
  });
  await daemon.sh("mkdir real; printf inside > real/file; ln -s real in; ln -s $TMPDIR/outside out");
  assert.deepEqual(Object.keys(await remote.changes()).sort(), ["in", "out", "real", "real/file"]);
  for (const path of ["out/file", "mounted/file", "bound"]) {
    assert.ok(!(await daemon.fetch(`/api/files/${path}`)).ok, path);
  }

  const changed = () => statSync(`${daemon.tmp}/outside`).ctimeMs;
  const before = changed();
  await remote.push(remote.symlink("pushed", `${daemon.tmp}/outside`));
  await remote.push(...["in/new", "out/new", "mounted/new"].map((path) => remote.file(path, "pushed")));
  const strays = [`${daemon.tmp}/outside/new`, daemon.path("real/new"), daemon.path("mounted/new")];
  assert.deepEqual(strays.filter(existsSync), []);
  assert.equal(changed(), before);
  assert.equal(readFileSync(daemon.path("out/new"), "utf8"), "pushed");
});
