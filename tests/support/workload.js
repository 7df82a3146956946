// Work that checks itself and goes on through the deaths of workers: for the crash, chaos and soak tests.

import assert from "node:assert/strict";
import { setTimeout as sleep } from "node:timers/promises";
import { defer } from "./cleanup.ts";
import { openSocket, outputOf, session } from "./client.ts";
import { Host } from "./host.ts";
import { PATIENCE_MS, until, within } from "./process.ts";
import { C_PROJECT, TOOL_SETTINGS } from "./projects.ts";
import { background, python } from "./workspaces.ts";

/** Operations that fail or show if they are done twice or not at all, until standard input closes. */
export const exactlyOnce = (dir, pauseSeconds = 0) =>
  python(`
import os, select, sys
os.mkdir("${dir}"); os.chdir("${dir}")
log = os.open("log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
rounds = 0
print("working")
while not select.select([sys.stdin], [], [], ${pauseSeconds})[0]:
    text = b"%08d\\n" % rounds
    os.mkdir("d")
    fd = os.open("d/a", os.O_RDWR | os.O_CREAT | os.O_EXCL)
    os.write(fd, text); os.link("d/a", "d/b"); os.symlink("a", "d/l"); os.mkfifo("d/p")
    os.setxattr(fd, "user.n", text, os.XATTR_CREATE); os.removexattr(fd, "user.n")
    os.rename("d", "e"); os.rename("e/a", "latest")
    assert sorted(os.listdir("e")) == ["b", "l", "p"] and os.fstat(fd).st_nlink == 2
    for name in "b", "l", "p": os.unlink(f"e/{name}")
    os.rmdir("e")
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    assert os.pread(fd, 99, 0) == text and os.fstat(fd).st_nlink == 1
    os.close(fd); os.write(log, text)
    rounds += 1
os.posix_fadvise(log, 0, 0, os.POSIX_FADV_DONTNEED)
assert os.pread(log, 1 << 28, 0) == b"".join(b"%08d\\n" % n for n in range(rounds))
assert sorted(os.listdir(".")) == ["latest", "log"]`);

/** Runs a command exactly once, and collects its events over as many connections as that takes. */
async function runThroughCrashes(daemon, id, source) {
  const events = [];
  const attempt = async () => {
    const { shell, close } = session(await openSocket(daemon));
    try {
      const resumed = Promise.resolve(shell.getExec({ id, after: events.length }));
      const execution = await resumed.catch((error) => {
        if (error.code !== "ENOENT" || events.length > 0) throw error;
        return shell.exec({ id, source });
      });
      for await (const event of execution.events) events.push(event);
      await shell.disposeExec({ id });
    } finally {
      close();
    }
  };
  const exited = () => events.at(-1)?.name === "exit";
  await until(
    `the exit of ${id}`,
    () => within(id, attempt()).then(exited, (error) => exited() || Promise.reject(error)),
    3 * PATIENCE_MS,
  );
  assert.deepEqual(
    events.map(({ seq }) => seq),
    events.map((_, i) => i + 1),
  );
  return outputOf(events);
}

const LINES = Array.from({ length: 20_000 }, (_, i) => `${i + 1}\n`).join("");

/** git and the compiler, raw file operations and a host that syncs all the time. `finish` checks the outcome. */
export async function startWorkload(daemon, pauseMs) {
  const host = new Host(daemon.owner, daemon);
  await host.sh(`${TOOL_SETTINGS} git init -q app; cd app; ${C_PROJECT} git add .; git commit -qm first`);
  const operations = await background(daemon, exactlyOnce("operations", pauseMs / 10_000));
  await operations.waitFor("working");
  const done = { commands: 0, edits: 0, syncs: 0 };
  let running = true;

  async function command() {
    const n = done.commands;
    const source = `set -e; ${TOOL_SETTINGS} cd app; echo ${n} >> runs
      echo 'const char *greeting = "build ${n}";' > greeting.c; make -sB; ./hello; seq 20000
      git add greeting.c runs; git commit -qm ${n}; [ ${n % 25} != 24 ] || git gc -q --prune=now
      echo end >&2; exit ${n % 100}`;
    const { code, stdout, stderr } = await runThroughCrashes(daemon, `command-${n}`, source);
    assert.deepEqual({ code, stderr }, { code: n % 100, stderr: "end\n" });
    assert(stdout === `build ${n}\n${LINES}`, `command ${n} has the wrong output`);
    done.commands++;
  }

  async function sync() {
    await host.write(`from-host/${done.edits % 10}`, `${done.edits++}\n`);
    // Pulling first, with an edit waiting, makes the host send what it pulled back.
    const order = done.edits % 2 ? ["push", "pull"] : ["pull", "push"];
    const attempt = (async () => {
      for (const direction of order) await host[direction]();
      done.syncs++;
    })();
    // A sync may fail with the worker that serves it, but it may not hang.
    await within(
      "a sync",
      attempt.catch(() => {}),
      3 * PATIENCE_MS,
    );
  }

  const loop = async (step) => {
    for (; running; await sleep(pauseMs)) await step();
  };
  const loops = Promise.all([loop(command), loop(sync)]).finally(() => {
    running = false;
  });
  loops.catch(() => {});
  defer(daemon.owner, () => {
    running = false;
  });

  return {
    done,
    isRunning: () => running,
    async finish() {
      running = false;
      await loops;
      await operations.finish();
      await host.workspace.close();
      const summary = await host.sh(`${TOOL_SETTINGS} cd app; git fsck --no-dangling; git status -suno
        seq 0 ${done.commands - 1} | cmp - runs; git rev-list --count HEAD; cat ../from-host/* | sort -n | xargs`);
      const lastEdits = Array.from({ length: done.edits }, (_, n) => n).slice(-10);
      assert.equal(summary, `${done.commands + 1}\n${lastEdits.join(" ")}\n`);
      await host.pull();
      await host.assertInSync();
    },
  };
}
