// `check` and the start go through one list: both refuse the same things, and give the same advice.

import assert from "node:assert/strict";
import { once } from "node:events";
import { existsSync, readdirSync } from "node:fs";
import { createServer } from "node:net";
import { test } from "node:test";
import { asUser, BINARY, Daemon, defer, NOBODY, needs, run, sh, startDaemon, within } from "./support/index.ts";

const ROOT = needs("root");
const SMALL = "mkdir state; mount -t tmpfs -o mode=755 -o";

function check(daemon, wrapper = daemon.options.wrapper ?? []) {
  const env = { MOUNT_POINT: daemon.mount, ...daemon.env };
  return run([...wrapper, daemon.provide(BINARY, "computerd"), "check"], { env, cwd: daemon.tmp });
}

async function assertBothRefuse(daemon, pattern) {
  const checked = await check(daemon);
  assert.equal(checked.code, 1, checked.stdout);
  assert.match(checked.stdout + checked.stderr, pattern);
  daemon.spawn();
  assert.equal((await within("the refusal", daemon.exited, 20_000)).code, 1, daemon.log);
  assert.match(daemon.stderr, pattern);
}

/** `@` in a value stands for the daemon's directory, in which `setup` runs. */
async function prepared(t, setup, env, options) {
  const daemon = new Daemon(t, options);
  await sh(setup, { cwd: daemon.dir });
  for (const [name, value] of Object.entries(env)) daemon.env[name] = value.replaceAll(/(?<!\w)@/g, daemon.dir);
  return daemon;
}

for (const [what, setup, env, pattern] of [
  ["a log file that is a directory", "mkdir log", { LOG_FILE: "@/log" }, /LOG_FILE.*is a directory; name a file/],
  ["a log directory that is a file", "touch logs", { LOG_DIR: "@/logs" }, /logs" is not a directory; change LOG_DIR/],
  ["state below a file", "touch f", { STATE_DIR: "@/f/state" }, /f" is not a directory; change STATE_DIR/],
  ["a mount point that is a file", "touch workspace", {}, /workspace" is not a directory; change MOUNT_POINT/],
  ["a dangling mount point", "ln -s gone workspace", {}, /workspace" is not a directory; change MOUNT_POINT/],
  ["an index that is a directory", "mkdir db", { COMPUTERD_DB: "@/db" }, /COMPUTERD_DB.*is a directory/],
  ["an index beside other files", "mkdir d; touch d/x", { COMPUTERD_DB: "@/d/i.db" }, /d\/x" too; give the index a/],
  ["an index in an empty TMPDIR", ":", { COMPUTERD_DB: "@/tmp/i.db" }, /tmp" too; give the index a directory/],
  ["an index above the state", ":", { COMPUTERD_DB: "@/v/i.db", STATE_DIR: "@/v/s" }, /give the index a directory/],
  ["an index out of reach", "mkdir -m 700 p", { COMPUTERD_DB: "@/p/d/i.db" }, /reach the index; run `chmod o\+x/],
  [
    "an index of a newer format",
    "mkdir d; sqlite3 d/i.db 'PRAGMA user_version = 3'",
    { COMPUTERD_DB: "@/d/i.db" },
    /i\.db" has format 3.*up to format 2; run a newer computerd/,
  ],
  ["a new state on a full disk", `${SMALL} size=64k none state`, {}, /STATE_DIR: the disk of .* is full; free/],
  ["a new state without inodes", `${SMALL} nr_inodes=7 none state`, {}, /STATE_DIR: the disk of .* is full; free/],
  ["a job socket's long path", ":", { JOB_SOCKET: `@/${"s".repeat(120)}` }, /JOB_SOCKET.*at most 107 bytes/],
  ["another user's job socket", "install -d -o 4242 run", { JOB_SOCKET: "@/run/s" }, /JOB_SOCKET.*uid 4242/],
  ["a user in mountd's group", ":", { EXEC_USER: "4242:60901" }, /gid 60901 opens mountd's state.*EXEC_USER/],
  ["a user in execd's group", ":", { EXEC_USER: "4242:60902" }, /gid 60902 opens execd's state.*EXEC_USER/],
  ["patterns between spaces", ":", { MOUNT_IGNORE: "**/node_modules /dist" }, /MOUNT_IGNORE.*put commas/],
  ["patterns between semicolons", ":", { MOUNT_IGNORE: "/a;/b" }, /MOUNT_IGNORE.*put commas/],
  ["a value in EXEC_ENV_PASS", ":", { EXEC_ENV_PASS: "A=b" }, /EXEC_ENV_PASS.*COMPUTER_VAR_/],
  ["the secret in EXEC_ENV_PASS", ":", { EXEC_ENV_PASS: "RPC_CLIENT_SECRET" }, /EXEC_ENV_PASS.*the secret/],
  ["a size without a number", ":", { EXEC_LOG_TOTAL_BYTES: "lots" }, /EXEC_LOG_TOTAL_BYTES="lots".*512M/],
  ["a time in unknown units", ":", { STOP_GRACE_MS: "5x" }, /STOP_GRACE_MS="5x".*1m30s/],
  [
    "a secret in UTF-16",
    String.raw`umask 077; printf '\377\376a\0' > s`,
    { RPC_CLIENT_SECRET_FILE: "@/s" },
    /RPC_CLIENT_SECRET_FILE.*save it as UTF-8/,
  ],
]) {
  const options = /nr_inodes/.test(setup) ? needs("root", "inode limits") : ROOT;
  test(`both refuse ${what}`, options, async (t) => assertBothRefuse(await prepared(t, setup, env), pattern));
}

test("check refuses an index in the root directory", ROOT, async (t) => {
  const { code, stdout } = await check(new Daemon(t, { env: { COMPUTERD_DB: "/index.db" } }));
  assert.equal(code, 1);
  assert.match(stdout, /^FAIL +index .*a directory of its own, as in "\/computerd-index\/index.db"/m);
});

for (const [limit, pattern] of Object.entries({
  "nofile=20": /may open 20 files, and needs 64; raise `ulimit -n`/,
  "fsize=1000": /may write 1000 bytes to a file, and needs \d+; raise `ulimit -f`/,
  "nproc=3": /may have 3 processes, and needs \d+; raise `ulimit -u`/,
})) {
  test(`both refuse ${limit}`, ROOT, (t) =>
    assertBothRefuse(new Daemon(t, { wrapper: ["prlimit", `--${limit}`] }), pattern),
  );
}

test("a limit on files' sizes rules out FUSE, and a larger file kills no worker", needs("root", "fuse"), async (t) => {
  const wrapper = ["prlimit", `--fsize=${8 << 20}`];
  await assertBothRefuse(new Daemon(t, { backend: "fuse", wrapper }), /FUSE needs .*; raise `ulimit -f`/);
  const daemon = await startDaemon(t, { backend: "auto", wrapper });
  const answer = await daemon.fetch("/api/files/big", { method: "PUT", body: Buffer.alloc((8 << 20) + 1) });
  assert.match(await answer.text(), /too large/i);
  assert.equal((await daemon.info()).workers.mountd.restarts, 0);
});

test("both refuse a machine without /dev/null", ROOT, (t) => {
  const wrapper = ["unshare", "-m", "sh", "-ec", 'mount -t tmpfs none /dev; exec "$@"', "sh"];
  return assertBothRefuse(new Daemon(t, { wrapper }), /cannot open \/dev\/null; mount \/dev/);
});

test("both refuse a state with the wrong kind of file in it", ROOT, async (t) => {
  const daemon = await startDaemon(t);
  await daemon.stop();
  const inState = (source) => sh(`cd ${daemon.stateDir}/*; ${source}`);
  for (const [name, make] of Object.entries({ jobs: "touch", lock: "mkdir", "mountd/index.db": "mkdir" })) {
    await inState(`rm -r ${name}; ${make} ${name}`);
    await assertBothRefuse(daemon, new RegExp(`STATE_DIR: .*${name}" is (not )?a directory`));
    await inState(`rm -r ${name}`);
  }
});

test("both name a variable that is not UTF-8", (t) => {
  const wrapper = ["sh", "-c", String.raw`LOG_FILE=$(printf 'caf\351') exec "$@"`, "sh"];
  return assertBothRefuse(new Daemon(t, { wrapper }), /LOG_FILE="caf.*must be UTF-8/);
});

test("both refuse a taken port for job events", async (t) => {
  const server = createServer().listen(0, "127.0.0.1");
  defer(t, () => server.close());
  await once(server, "listening");
  const env = { JOB_SOCKET: "@/s", JOB_SSE_PORT: String(server.address().port), JOB_SSE_STRICT_PORT: "True" };
  await assertBothRefuse(await prepared(t, ":", env), /JOB_SSE_PORT.*in use/);
});

test("both refuse another user's state", ROOT, async (t) => {
  const daemon = await startDaemon(t);
  await daemon.stop();
  await sh(`chown 4242 ${daemon.stateDir}/*`);
  await assertBothRefuse(daemon, /STATE_DIR: ".*" belongs to uid 4242; start as that user/);
});

test("both refuse a path that expects a shell, and create nothing", async (t) => {
  const names = "LOG_FILE LOG_DIR STATE_DIR JOB_SOCKET RPC_CLIENT_SECRET_FILE COMPUTERD_DB MOUNT_POINT EXEC_SHELL";
  const cases = [...names.split(" ").map((name) => [name, "~/x"]), ["LOG_FILE", "$HOME/x"], ["LOG_DIR", '"/x"']];
  for (const [name, value] of cases) {
    const daemon = new Daemon(t, { env: { [name]: value } });
    await assertBothRefuse(daemon, new RegExp(`${name}=.*no shell has`));
    assert.deepEqual(readdirSync(daemon.tmp), []);
  }
});

test("check as another user, after a run as root, gives each path and its fix", ROOT, async (t) => {
  const daemon = new Daemon(t);
  await daemon.start({ LOG_FILE: `${daemon.dir}/all.log` });
  await daemon.stop();
  const { code, stdout } = await check(daemon, asUser(NOBODY));
  assert.equal(code, 1);
  for (const [subject, setting, path] of [
    ["logs", "LOG_FILE", daemon.env.LOG_FILE],
    ["state", "STATE_DIR", daemon.stateDir],
    ["workspace", "MOUNT_POINT", daemon.mount],
  ]) {
    assert.match(stdout, new RegExp(`^FAIL +${subject} .*${path}.*belongs to uid \\d+.*change ${setting}$`, "m"));
  }
});

test("check creates no temporary state", async (t) => {
  const daemon = new Daemon(t, { env: { STATE_DIR: undefined, HOME: "/no/home" } });
  const { stdout } = await check(daemon, asUser(NOBODY));
  assert.match(stdout, /^warn +state .*may not last/m);
  assert.deepEqual(readdirSync(daemon.tmp), []);
});

test("both take patterns one a line, many patterns, and values with units", async (t) => {
  const patterns = Array.from({ length: 120 }, (_, n) => `**/generated-by-some-tool-number-${n}`);
  const env = {
    MOUNT_IGNORE: `${patterns.join("\r\n")}\n`,
    EXEC_LOG_MAX_BYTES: "16M",
    JOB_MAX_OUTPUT_BYTES: "4 MiB",
    JOB_RETENTION_MS: "1m30s",
    HEARTBEAT_TIMEOUT_MS: "30s",
  };
  const daemon = new Daemon(t, { env });
  assert.equal((await check(daemon)).code, 0);
  assert.deepEqual((await (await daemon.start()).info()).ignore.patterns, patterns);
});

const WITHOUT_SHM_AND_PTS = `mount -t tmpfs -o mode=755 none /dev/shm; mount -t tmpfs none /dev/pts; exec "$@"`;

test("both warn of what would hinder commands, with the fix", ROOT, async (t) => {
  const daemon = await prepared(
    t,
    "mkdir -m 700 closed; install -d -o 4242 workspace; mkdir workspace/vendor",
    {
      PATH: `@/closed/bin:${process.env.PATH}`,
      HTTPS_PROXY: "http://me:hunter2@127.0.0.1:9",
      SSL_CERT_FILE: "~/ca.pem",
    },
    { wrapper: ["unshare", "-m", "sh", "-ec", WITHOUT_SHM_AND_PTS, "sh"] },
  );
  const checked = await check(daemon);
  assert.equal(checked.code, 0, checked.stdout);
  assert.ok(!existsSync(daemon.stateDir));
  await daemon.start();
  await daemon.stop();
  for (const advice of [
    /warn.*uid 4242\) is not in \/etc\/passwd.*useradd --uid 4242/,
    /warn.*cannot enter .*closed\/bin".* on PATH.*chmod o\+x/,
    /warn.*workspace\/vendor", which belongs to uid 0; run `chown -R 4242:4242/,
    /warn.*\/dev\/shm.*mount -t tmpfs/,
    /warn.*\/dev\/pts.*mount -t devpts/,
    /warn.*HTTPS_PROXY \(it holds credentials\).*EXEC_ENV_PASS/,
    /warn.*SSL_CERT_FILE=.*absolute path/,
  ]) {
    assert.match(checked.stdout, advice);
    assert.match(daemon.stderr, advice);
  }
  assert.doesNotMatch(checked.stdout + daemon.log, /hunter2/);
});

test("a sound sandbox gets no warning", ROOT, async (t) => {
  const setup = "install -d -o nobody workspace; install -m 444 -o nobody /dev/null workspace/object";
  const daemon = await (await prepared(t, `${setup}; mkdir -m 700 workspace/lost+found`, {})).start();
  await daemon.stop();
  assert.doesNotMatch(daemon.stderr, /supervisor/);
});
