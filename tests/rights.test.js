// What mountd and the supervisor may do, and how mountd's files follow the user that it acts as.

import assert from "node:assert/strict";
import { readdirSync, statSync } from "node:fs";
import { describe, test } from "node:test";
import { likeDocker, processStatus, WORKERS, withCapabilities } from "./support/confinement.ts";
import { Host } from "./support/host.ts";
import { connect, Daemon, isGvisor, needs, sh, startDaemon, until } from "./support/index.ts";

const USER = 4242;
const BITS = { dac_override: 1, kill: 5, setgid: 6, setuid: 7, setpcap: 8, sys_admin: 21, sys_nice: 23 };
const mask = (...names) => names.reduce((sum, name) => sum | (1n << BigInt(BITS[name])), 0n);
const stateOf = (daemon) => `${daemon.stateDir}/${readdirSync(daemon.stateDir)[0]}/mountd`;
const owners = (path) => sh(`find ${path} -mindepth 1 -printf '%U\\n' | sort -u`);
const ownersInState = (daemon) =>
  sh(
    `find . -mindepth 1 '(' -path './staging*' -o -path './recovery/*' ! -type d ')' -printf 'files of the tree %U\\n' \
       -o -printf 'others %U\\n' | sort -u`,
    { cwd: stateOf(daemon) },
  );

/** Leaves a synced file, a displaced version in recovery/, and a change that the host has not fetched. */
async function work(t, daemon) {
  const host = new Host(t, daemon);
  await host.write("a/b/f", "first");
  await host.push();
  await daemon.sh("echo displaced > a/b/f");
  await host.write("a/b/f", "second");
  await host.push();
  await daemon.sh("echo unfetched > g");
  return host;
}

/** The index was kept, and mountd can write to all that it has. */
async function assertCarriesOn(daemon, host) {
  await until("the host to reconnect", () => host.pull().then(() => true));
  assert.equal(await host.read("g"), "unfetched\n");
  await host.sh("true");
  await (await connect(daemon.owner, daemon)).exec("echo again > a/b/f");
  await host.write("a/b/f", "third");
  await host.push();
  assert.equal(await sh(`cat ${daemon.path("a/b/f")}`), "third");
  assert.equal(await sh(`find ${stateOf(daemon)}/recovery -name f -exec cat {} + | sort`), "again\ndisplaced\n");
  assert.doesNotMatch(daemon.stderr, /afresh|damaged|denied/i);
}

async function assertClosedToCommands(t, daemon, directory) {
  const attempts = `ls ${directory}; cat ${directory}/index.db; chmod 777 ${directory}; touch ${directory}/new`;
  const { stdout, stderr } = await (await connect(t, daemon)).exec(attempts);
  assert.equal(stdout, "");
  assert.equal(stderr.match(/Permission denied|not permitted/g).length, 4, stderr);
}

for (const backend of ["fuse", "shim"]) {
  describe(backend, needs("root", backend), () => {
    const start = (t, { env, ...options } = {}) =>
      startDaemon(t, { backend, env: { EXEC_USER: `${USER}:4343`, ...env }, ...options });

    test("mountd acts as the workspace user, whose commands cannot reach its state", async (t) => {
      const daemon = await start(t);
      const { pid, uid } = (await daemon.info()).workers.mountd;
      const group = statSync(stateOf(daemon)).gid;
      assert.partialDeepStrictEqual(processStatus(pid), {
        Uid: `${uid} ${USER} ${uid} ${USER}`,
        Gid: `${group} 4343 4343 4343`,
        Groups: String(group),
        CapPrm: "0000000000000000",
      });
      await work(t, daemon);
      assert.equal(await sh(`find ${daemon.mount} -printf '%U:%G\\n' | sort -u`), `${USER}:4343\n`);
      await assertClosedToCommands(t, daemon, stateOf(daemon));
    });

    test("state with the owners and modes of version 0.1 is taken over, through no link", async (t) => {
      const daemon = await start(t, { prepare: (d) => sh(`mkdir ${d.mount}; mount -t tmpfs none ${d.mount}`) });
      const old = (await daemon.info()).workers.mountd.uid;
      const host = await work(t, daemon);
      await daemon.stop();
      const [state, staging] = [stateOf(daemon), daemon.path(".computerd-staging")];
      await sh(
        `mkdir victims; touch victims/file roots; chown -R ${old} victims
         cd ${state}; rm ../mountd.owner; mkdir -p objects staging ${staging}; touch ${staging}/1-0
         for place in staging ${staging}; do ln -s ${daemon.dir}/victims $place/link; done
         chown -hR ${old}:${old} . ${staging}; ln ${daemon.dir}/roots recovery/*/a
         chmod 700 . staging ${staging}; chmod 777 objects recovery recovery/*; chmod 600 index.db*`,
        { cwd: daemon.dir },
      );
      await assertCarriesOn(await daemon.start({ PORT: String(daemon.port) }), host);
      await assertClosedToCommands(t, daemon, state);
      await daemon.stop();
      await sh(`find ${state} -name roots -delete`);
      assert.equal(await sh(`find ${daemon.mount} -uid ${old}`), "");
      assert.equal(await ownersInState(daemon), `files of the tree ${USER}\nothers ${old}\n`);
      assert.equal(await sh("stat -c %u victims victims/file roots", { cwd: daemon.dir }), `${old}\n${old}\n0\n`);
    });

    test("the state follows EXEC_USER, to root and back", async (t) => {
      for (const users of [[5000], [0, 5000]]) {
        const daemon = await start(t);
        const host = await work(t, daemon);
        for (const user of users) {
          await daemon.stop();
          await sh(`chown -R ${user}:${user} ${daemon.mount}`);
          await daemon.start({ EXEC_USER: String(user), PORT: String(daemon.port) });
          const own = (await daemon.info()).workers.mountd.uid;
          assert.equal(await ownersInState(daemon), `files of the tree ${user}\nothers ${own}\n`);
        }
        await assertCarriesOn(daemon, host);
      }
    });

    test("the state follows mountd's own ids", async (t) => {
      const daemon = await start(t);
      const { uid } = (await daemon.info()).workers.mountd;
      const [host, state] = [await work(t, daemon), stateOf(daemon)];
      await daemon.stop();
      await sh(`find ${state} -uid ${uid} -exec chown -h 5001:5001 {} +; chgrp 5001 ${state}`);
      await assertCarriesOn(await daemon.start({ PORT: String(daemon.port) }), host);
      assert.equal(await ownersInState(daemon), `files of the tree ${USER}\nothers ${uid}\n`);
    });

    test("the supervisor keeps only what restarting workers and stopping need", async (t) => {
      const forMount = backend === "fuse" ? ["sys_admin", "sys_nice"] : [];
      const allowed = mask("dac_override", "kill", "setgid", "setuid", "setpcap", ...forMount);
      const withoutSetpcap = withCapabilities(..."setuid setgid chown dac_override fowner kill sys_admin".split(" "));
      for (const wrapper of [[], likeDocker("sys_admin"), withoutSetpcap]) {
        const daemon = await start(t, { wrapper, prepare: (d) => Object.assign(d.env, { LOG_DIR: `${d.dir}/logs` }) });
        for (const name of WORKERS) await daemon.killWorker(name);
        for (const thread of readdirSync(`/proc/${daemon.pid}/task`)) {
          const status = processStatus(`${daemon.pid}/task/${thread}`);
          assert.equal(BigInt(`0x${status.CapPrm}`) & ~allowed, 0n, status.Name);
          // gVisor does not show it.
          if (!isGvisor) assert.equal(status.NoNewPrivs, "1");
        }
        assert.equal((await (await connect(t, daemon)).exec("echo ok > f; cat f")).stdout, "ok\n");
        assert.equal((await daemon.stop()).code, 143);
        assert.doesNotMatch(daemon.log, /cannot unmount/);
      }
    });
  });
}

test("an index in a directory of its own is taken over, and closed to commands", needs("root"), async (t) => {
  const daemon = new Daemon(t);
  const directory = `${daemon.dir}/index`;
  await daemon.start({ COMPUTERD_DB: `${directory}/index.db` });
  const old = (await daemon.info()).workers.mountd.uid;
  const host = await work(t, daemon);
  await daemon.stop();
  // As version 0.1 left it, on a volume.
  await sh(`chown ${old}:${old} index.db*; chown 0:0 .; chmod 755 .; mkdir lost+found`, { cwd: directory });
  await assertCarriesOn(await daemon.start({ PORT: String(daemon.port) }), host);
  await assertClosedToCommands(t, daemon, directory);
});

test("with FUSE_MOUNT=none, the tree in the state follows EXEC_USER", needs("root"), async (t) => {
  const daemon = await startDaemon(t, { backend: "none" });
  const put = (body) => daemon.fetch("/api/files/dir/f", { method: "PUT", body });
  assert.ok((await put("first")).ok);
  await daemon.restart({ EXEC_USER: "5000" });
  assert.ok((await put("second")).ok);
  assert.equal(await owners(`${stateOf(daemon)}/../tree`), "5000\n");
});

test("commands that use up their inotify instances leave mountd its own", needs("root", "python3"), async (t) => {
  // A uid that nothing else runs as.
  const daemon = await startDaemon(t, { env: { EXEC_USER: "47113" } });
  const hog = `import ctypes, time
libc = ctypes.CDLL(None)
while True:
  if libc.inotify_init() < 0: open("full", "w").close(); time.sleep(0.001)`;
  await (await connect(t, daemon)).shell.exec({ source: `exec python3 -c '${hog}'` });
  await until("the instances to be taken", () => statSync(daemon.path("full")));
  await daemon.killWorker("mountd");
  assert.doesNotMatch(daemon.log, /inotify/);
});
