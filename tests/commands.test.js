// Commands that break comparable daemons.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, isGvisor, needs, outputOf, procStat, sh, startDaemon, until } from "./support/index.ts";
import { attach } from "./support/remote.ts";

const FUSE = needs("root", "fuse");
const times = (count, make) => Promise.all(Array.from({ length: count }, (_, index) => make(index)));

async function start(t, options) {
  const daemon = await startDaemon(t, options);
  return { daemon, ...(await connect(t, daemon)) };
}

test("the exit never overtakes the output", async (t) => {
  const { shell, exec } = await start(t);
  for (let round = 0; round < 100; round++) {
    assert.deepEqual(await times(4, () => exec("echo hi")), Array(4).fill({ code: 0, stdout: "hi\n", stderr: "" }));
  }
  const slowly = [];
  for await (const event of (await shell.exec({ source: "head -c 3000000 /dev/zero" })).events) {
    slowly.push(event);
    await sleep(2);
  }
  assert.deepEqual([(await outputOf(slowly)).stdout.length, slowly.at(-1).code], [3e6, 0]);
});

test("200 commands at once each get their own output and status", FUSE, async (t) => {
  const { exec } = await start(t, { backend: "fuse" });
  await exec("mkfifo $TMPDIR/gate");
  // Opening a FIFO blocks, so all of them are running before any ends.
  const results = times(200, (n) => exec(`echo out ${n}; touch ${n}; : < $TMPDIR/gate; echo err ${n} >&2; exit ${n}`));
  await exec('until [ "$(ls | wc -l)" = 200 ]; do sleep 0.1; done; sleep 600 > $TMPDIR/gate &');
  assert.deepEqual(await results, await times(200, (n) => ({ code: n, stdout: `out ${n}\n`, stderr: `err ${n}\n` })));
});

test("a background server lives on, and may go on writing", needs("python3"), async (t) => {
  const { daemon, exec } = await start(t);
  const source = "echo served > f; python3 -u -m http.server --bind 127.0.0.1 0 > $TMPDIR/log &";
  assert.equal((await exec(source, { timeoutMs: 5000 })).code, 0);
  const port = await until("its port", () => /port (\d+)/.exec(readFileSync(`${daemon.tmp}/log`, "utf8"))[1]);
  // Each request is logged to stderr, and these fill more than a pipe.
  for (let request = 0; request < 30; request++) {
    assert.equal(await (await fetch(`http://127.0.0.1:${port}/f?${"x".repeat(4000)}`)).text(), "served\n");
  }
  assert.equal((await exec("(yes &); echo done >&2")).stderr, "done\n");
});

test("a timeout reaches every descendant", async (t) => {
  const { exec } = await start(t);
  const source = `(setsid sh -c 'echo $$; exec sleep 600' &); sh -c 'trap "" TERM; echo $$; exec sleep 600' &
    sh -c 'echo $$; kill -STOP $$' & sh -c 'echo $$; sleep 600; touch late' | cat`;
  const { code, stdout } = await exec(source, { timeoutMs: 3000 });
  const pids = stdout.trim().split("\n").map(Number);
  assert.deepEqual([code, pids.length], [143, 4]);
  await until("all of them to die", () => !pids.some(procStat));
  assert.equal((await exec("ls")).stdout, "");
});

test("a command that ignores SIGTERM is killed, and delays no other", async (t) => {
  const { exec } = await start(t);
  const stubborn = exec("trap '' TERM; sleep 600", { timeoutMs: 2000 });
  assert.equal((await Promise.race([stubborn, exec("echo ok")])).stdout, "ok\n");
  assert.equal((await stubborn).code, 137);
});

test("a subscriber that stops reading does not hold up another", async (t) => {
  const { daemon, shell } = await start(t);
  const dead = await connect(t, daemon);
  await dead.shell.exec({ id: "x", source: "seq 1000000" });
  dead.socket.pause();
  const { code, stdout } = await outputOf((await shell.getExec({ id: "x" })).events);
  assert.deepEqual([code, stdout.length, stdout.slice(-8)], [0, 6888896, "1000000\n"]);
});

test("the exit stays after the log's cap is passed", async (t) => {
  const { shell } = await start(t);
  const events = await Array.fromAsync((await shell.exec({ id: "x", source: "head -c 17000000 /dev/zero" })).events);
  const again = await shell.getExec({ id: "x", after: events.at(-2).seq });
  assert.deepEqual(await Array.fromAsync(again.events), [events.at(-1)]);
});

test("a directory that is gone, or a file, is named", FUSE, async (t) => {
  const { daemon, exec } = await start(t, { backend: "fuse" });
  await exec("mkdir gone closed; chmod 0 closed; rmdir gone; touch file");
  for (const name of ["gone", "file", "closed"]) {
    const { code, stderr } = await exec("true", { cwd: daemon.path(name) });
    assert.equal(code, -1);
    assert.ok(stderr.includes(daemon.path(name)), stderr);
  }
  assert.equal((await exec("echo ok")).stdout, "ok\n");
});

test("empty sources, fatal signals and interactive shells", needs("bash"), async (t) => {
  const { exec } = await start(t);
  const sources = ["", "# comment", "kill -SEGV $$", "kill -40 $$", "bash -ic true", "kill 0; sleep 600"];
  const results = await Promise.all(sources.map((source) => exec(source)));
  assert.deepEqual(
    results.map(({ code }) => code),
    [0, 0, 139, 168, 0, 143],
  );
});

for (const unprivileged of [false, true]) {
  test(`a command starts clean (${unprivileged ? "without" : "with"} root)`, needs("root"), async (t) => {
    const wrapper = ["sh", "-c", 'umask 077; ulimit -Sn 777; trap "" USR1 PIPE; exec "$@" 9</dev/null', "sh"];
    const { daemon, exec } = await start(t, { wrapper, unprivileged });
    const source = `exec 2>&1; ls /proc/self/fd | xargs; umask; ulimit -n; cat /proc/self/oom_score_adj
      echo opened > /dev/stdout; exec grep -E '^(Uid|Sig(Blk|Ign))' /proc/self/status`;
    const uid = (await exec("id -u")).stdout.trim();
    const none = "0".repeat(16);
    assert.deepEqual((await exec(source)).stdout.trim().split("\n"), [
      ...["0 1 2 3", "0022", "777", "1000", "opened"],
      `Uid:${`\t${uid}`.repeat(4)}`,
      // gVisor does not show them.
      ...(isGvisor ? [] : [`SigBlk:\t${none}`, `SigIgn:\t${none}`]),
    ]);
    const scores = daemon.processes().map(({ pid }) => readFileSync(`/proc/${pid}/oom_score_adj`, "utf8"));
    assert.equal(new Set(scores).size, 1);
  });
}

test("a command cannot touch its keeper or the logs", needs("root"), async (t) => {
  const { daemon, exec } = await start(t);
  const jobs = (await sh(`echo ${daemon.stateDir}/*/jobs`)).trim();
  // gVisor lists anyone's descriptors: main-job.test.js tries what they lead to.
  const { stdout } = await exec(
    `for try in "kill $PPID" "ls /proc/$PPID/${isGvisor ? "cwd/" : "fd"}" "ls ${jobs}"; do $try || echo refused; done`,
  );
  assert.equal(stdout, "refused\n".repeat(3));
});

test("with the log's disk full, commands run and their output arrives", needs("root", "inode limits"), async (t) => {
  const prepare = ({ stateDir }) =>
    sh(`mkdir ${stateDir}; mount -t tmpfs -o size=4m,nr_inodes=64,mode=755 none ${stateDir}`);
  const { daemon, exec } = await start(t, { prepare });
  for (const fill of ["cat /dev/zero > fill", "touch $(seq 64)"]) {
    await sh(`${fill} || true`, { cwd: daemon.stateDir });
    const { code, stdout } = await exec("seq 200000");
    assert.deepEqual([code, stdout.length], [0, 1288895]);
  }
});

test("a script that has just been pushed is never busy", FUSE, async (t) => {
  const { daemon, exec } = await start(t, { backend: "fuse" });
  const remote = await attach(daemon);
  let pushing = true;
  const others = times(2, async () => {
    while (pushing) await exec("true");
  });
  try {
    for (let round = 0; round < 500; round++) {
      await remote.push(remote.file("script", `#!/bin/sh\necho ${round}\n`, 0o755));
      assert.deepEqual(await exec("./script"), { code: 0, stdout: `${round}\n`, stderr: "" });
    }
  } finally {
    pushing = false;
    await others;
  }
  await exec("cp /bin/sleep sleep; ./sleep 600 & until [ /proc/$!/exe -ef sleep ]; do :; done");
  await remote.list();
  await remote.push(remote.file("sleep", "#!/bin/sh\necho replaced\n", 0o755));
  assert.equal((await exec("./sleep")).stdout, "replaced\n");
});
