// Each system call that mountd makes on files fails in turn, and nothing stays held afterwards.

import assert from "node:assert/strict";
import { mkdirSync, readdirSync, readlinkSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { describe, test } from "node:test";
import { needs, startDaemon, until } from "./support/index.ts";
import { DELETED, startWithRemote } from "./support/remote.ts";
import { trace } from "./support/tracing.ts";
import { stateFiles } from "./support/workspaces.ts";

const CALLS = `open openat openat2 statx getdents64 readlinkat mkdirat mknodat symlinkat linkat unlinkat renameat renameat2
  chmod fchmod utimensat ftruncate fallocate pread64 preadv2 pwrite64 copy_file_range splice fsync fdatasync setxattr`;

/** The call that takes the real one's place has to be one that seccomp allows. */
const FAULT = "error=EIO:syscall=getpid";

/** Each works on `seed`'s files, and may fail. */
const SCENARIOS = {
  async "a push"({ remote }, round) {
    const entries = [remote.file("old", `new ${round}`), remote.symlink("made/link", "old"), remote.delete("dir")];
    await remote.push(...entries);
  },
  async "the file API"({ daemon }) {
    for (const [method, path, body] of [
      ["GET", "old"],
      ["PUT", "old", "new"],
      ["DELETE", "dir"],
      ["DELETE", "dir?recursive=true"],
    ]) {
      await (await daemon.fetch(`/api/files/${path}`, { method, body })).arrayBuffer();
    }
  },
  async "a fetch"({ daemon, remote }) {
    await daemon.sh("echo more >> old; chmod 0 dir/f");
    await remote.fetch();
  },
  async "operations on the mount"({ daemon }) {
    await daemon.trySh(`set +e; mkdir made; echo new > made/f; ln old made/twin; ln -s old link; : > old; ls -l dir
      mv made/f dir/f; rmdir dir; rm made/twin; cp dir/f copy; fallocate -l 9M copy; chmod 600 copy; touch copy; sync copy; : > copy`);
  },
};

/** As root, whose files on the mount are the workspace user's. */
function seed(daemon, round) {
  mkdirSync(daemon.path("dir"));
  for (const path of ["old", "dir/f"]) writeFileSync(daemon.path(path), `${path} ${round}`);
  symlinkSync("f", daemon.path("dir/link"));
}

/** How often each call is made, by the thread that makes it most: strace counts for each thread. */
function countCalls(output) {
  const [byThread, most] = [new Map(), new Map()];
  for (const [key, call] of output.matchAll(/^\[pid +\d+\] (\w+)\(/gm)) {
    byThread.set(key, (byThread.get(key) ?? 0) + 1);
    most.set(call, Math.max(most.get(call) ?? 0, byThread.get(key)));
  }
  return most;
}

describe("when each step fails in turn, nothing stays held", {
  ...needs("root", "fuse", "strace"),
  concurrency: true,
}, () => {
  for (const [name, scenario] of Object.entries(SCENARIOS)) {
    test(name, async (t) => {
      const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
      const mountd = await daemon.workerPid("mountd");
      const open = () => readdirSync(`/proc/${mountd}/fd`).map((fd) => readlinkSync(`/proc/${mountd}/fd/${fd}`));
      const held = async () => {
        const { fuse_nodes, fuse_parked_nodes, held_chunks } = await daemon.stats();
        return { fuse_nodes, fuse_parked_nodes, held_chunks, staged: stateFiles(daemon, "staging"), open: open() };
      };
      const settles = async (what, when, isSettled) => {
        let last;
        const probe = async () => {
          last = await held();
          return isSettled(last);
        };
        await until(what, probe, 20_000).catch(() => assert.fail(`${when}, ${what}: ${JSON.stringify(last)}`));
      };
      let [round, descriptors] = [0, Number.POSITIVE_INFINITY];

      async function attempt(...options) {
        seed(daemon, ++round);
        const known = new Set(Object.keys(await remote.changes()));
        const tracer = await trace(t, mountd, "-f", ...options);
        await scenario({ daemon, remote }, round).catch(() => {});
        const output = await tracer.end();
        const when = `after ${options.at(-1)}`;

        await settles("nodes are parked", when, (now) => now.fuse_parked_nodes === 0);
        const changes = Object.entries(await remote.changes());
        if (name.includes("mount")) {
          for (const [path, text] of changes) known[text === DELETED ? "delete" : "add"](path);
          const paths = readdirSync(daemon.mount, { recursive: true });
          assert.deepEqual(paths.sort(), [...known].sort(), `${when}, sync has missed a change`);
        }
        for (const name of readdirSync(daemon.mount)) rmSync(daemon.path(name), { recursive: true });
        await remote.fetch();
        await remote.reconnect();
        await settles("something is held", when, (now) => {
          const isEmpty = now.fuse_nodes === 1 && now.held_chunks + now.staged.length === 0;
          return isEmpty && now.open.length <= descriptors;
        });
        return output;
      }

      const everyCall = `-etrace=${CALLS.split(/\s+/).map((call) => `?${call}`)}`;
      await attempt(everyCall);
      const counts = countCalls(await attempt(everyCall));
      descriptors = open().length;
      let injected = 0;
      for (const [call, count] of counts) {
        for (let nth = 1; nth <= count; nth++) {
          injected += /INJECTED/.test(await attempt(`-etrace=${call}`, `-einject=${call}:${FAULT}:when=${nth}`));
        }
      }
      t.diagnostic(`${injected} faults`);
      assert(injected > 20, `only ${injected} faults`);
      assert.equal(await daemon.workerPid("mountd"), mountd);
    });
  }
});

test("refused deletes use up no descriptors", needs("fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse", wrapper: ["prlimit", "--nofile=1024"] });
  await daemon.sh("mkdir -p $(seq -f %g/inner 210); touch f");
  for (let dir = 1; dir <= 210; dir++) {
    const response = await daemon.fetch(`/api/files/${dir}`, { method: "DELETE" });
    assert.equal(response.status, 409, await response.text());
  }
  await daemon.sh("rm f");
});
