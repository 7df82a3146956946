// What has to work on every platform. tests/platforms/run repeats it on other kernels.

import assert from "node:assert/strict";
import { existsSync, mkdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { asUser, needs, run, sh, startDaemon } from "./support/index.ts";
import { mainJob } from "./support/main-job.js";
import { startWithRemote } from "./support/remote.ts";
import { mountAt } from "./support/workspaces.ts";

const IS_GVISOR = process.env.PLATFORM === "gvisor";
const STRANGER = 43000;

const computerd = (daemon, ...args) => ["env", `PORT=${daemon.port}`, `${daemon.bin}/computerd`, ...args];

for (const backend of IS_GVISOR ? ["auto"] : ["fuse", "shim"]) {
  for (const unprivileged of [false, true]) {
    // Elsewhere the two do not meet, so half of the pairs are enough.
    for (const secret of IS_GVISOR ? [undefined, "secret"] : [unprivileged ? "secret" : undefined]) {
      const name = `${backend}, ${unprivileged ? "without" : "as"} root, ${secret ? "with" : "without"} a secret`;
      test(`push, git, dead workers and pull: ${name}`, needs("root", "git"), async (t) => {
        const daemon = await startDaemon(t, { backend, unprivileged, secret });
        const info = await daemon.info();
        assert.deepEqual([info.backend.kind, info.privsep], [IS_GVISOR ? "shim" : backend, !unprivileged]);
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
  assert.equal(/use RPC_CLIENT_SECRET_FILE/.test(daemon.stderr), IS_GVISOR);
  const pids = Object.values((await daemon.info()).workers).map(({ pid }) => pid);
  const state = (await sh(`ls -d ${daemon.stateDir}/*`)).trim();
  const source = `id -ru; id -u; id -rg; id -G
    for pid in ${pids.join(" ")} $PPID; do kill -0 $pid && echo signalled; ls /proc/$pid/cwd/ && echo entered; done
    for pid in ${daemon.pid} ${pids.join(" ")}; do grep -l the-secret /proc/$pid/environ || true; done
    for dir in jobs mountd; do ls ${state}/$dir && echo listed; done; true`;
  assert.equal(await new Host(t, daemon).sh(source), "4242\n4242\n4343\n4343\n");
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
