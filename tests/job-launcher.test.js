// `computerd job`, beside daemond's own launcher, and the npm package that calls it.

import assert from "node:assert/strict";
import { once } from "node:events";
import { chownSync, existsSync, mkdirSync, readFileSync, rmSync, statSync, symlinkSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { dirname, join } from "node:path";
import { test } from "node:test";
import * as stock from "daemond";
import { daemonSeedScript, daemonSeedScriptCommand, parseSeedInvocationOutput } from "../packaging/npm/launcher.js";
import { asUser, CHECKOUT, defer, NOBODY, needs, procStat, quote, sh, succeeded, until } from "./support/index.ts";
import { envelope, Launcher } from "./support/jobs.ts";

const AWKWARD = `it's "quoted" $HOME \`id\` \\n\nnew line é 😀 %s; exit 1`;
const stockLauncher = (launcher, payload) =>
  launcher.run([process.execPath, "-e", stock.daemonSeedScript(), JSON.stringify(payload)]);

async function listen(t, ...where) {
  const server = createServer((socket) => socket.destroy()).listen(...where);
  defer(t, () => server.close());
  await once(server, "listening");
  return server;
}

test("starts a daemon once, and keeps the token over its death", async (t) => {
  const launcher = new Launcher(t);
  const first = await launcher.call({ command: "sh", args: ["-c", "exit 3"], requestId: "mine" });
  assert.deepEqual([first.requestId, first.daemon.reused, first.command.exitCode], ["mine", false, 3]);
  assert.match(first.token, /^[0-9a-f]{48}$/);
  const second = await launcher.call("true");
  assert.deepEqual(second.daemon, { ...first.daemon, reused: true });
  assert.match(second.requestId, /^req-\d+-[0-9a-f]+$/);

  for (const signal of ["SIGKILL", "SIGTERM"]) {
    const { pid } = launcher.state;
    process.kill(pid, signal);
    await until("it to die", () => (procStat(pid)?.[0] ?? "Z") === "Z");
    const next = await launcher.call("true");
    assert.deepEqual([next.token, next.daemon.reused], [first.token, false]);
  }
  assert.notEqual((await launcher.call("true", "--name=other")).token, first.token);
});

test("reads its arguments as daemond's launcher does", async (t) => {
  const launcher = new Launcher(t);
  const words = envelope(await launcher.run(["computerd", "job", "echo", "--name", "a  b"]));
  assert.equal(words.command.stdout, "--name a  b\n");
  assert.equal((await launcher.call("echo hi")).command.stderr, "Error: spawn echo hi ENOENT");
  assert.equal((await launcher.call(`b64:${btoa("pwd")}`)).command.stdout, `${launcher.dir}\n`);

  const { jobId } = (await launcher.call({ command: "cat", detach: true, stdin: true })).command;
  await launcher.call({ stdin: jobId, data: "fed" });
  assert.equal((await launcher.call({ status: jobId })).command.status, "running");
  await launcher.call({ closeStdin: jobId });
  assert.equal((await launcher.call({ wait: jobId })).command.stdout, "fed");
  assert.equal((await launcher.call({ kill: jobId })).command.exitCode, 0);

  const failure = { code: 1, stdout: "", stderr: "computerd: seed daemon: unknown job nope\n" };
  assert.deepEqual(await launcher.try({ status: "nope" }), failure);
  assert.equal((await launcher.run(["computerd", "job"])).code, 1);
  assert.match((await launcher.try("true", "--sse-port=x")).stderr, /--sse-port="x": must be an integer/);
});

test("fifty launchers at once give one daemon", async (t) => {
  const launcher = new Launcher(t);
  const results = await Promise.all(
    Array.from({ length: 50 }, (_, n) => launcher.call({ command: "echo", args: [n] })),
  );
  assert.deepEqual(
    results.map(({ command }) => command.stdout),
    results.map((_, n) => `${n}\n`),
  );
  assert.equal(new Set(results.map(({ token, daemon }) => `${token} ${daemon.pid}`)).size, 1);
  assert.equal(results.filter(({ daemon }) => !daemon.reused).length, 1);
});

test("the daemon holds none of its launcher's pipes", async (t) => {
  const { stdout } = await new Launcher(t).run(["sh", "-c", "computerd job ls /proc/self/fd 7>&1 | cat"]);
  assert.equal(parseSeedInvocationOutput(stdout).command.stdout, "0\n1\n2\n3\n");
});

test("a taken event port is replaced, unless it is strict", async (t) => {
  const launcher = new Launcher(t);
  const { port } = (await listen(t, 0, "127.0.0.1")).address();
  const strict = await launcher.try("true", `--sse-port=${port}`, "--sse-strict-port");
  assert.equal(strict.code, 1);
  assert.match(strict.stderr, new RegExp(`ssePort=${port}, sseStrictPort=true.*in use`));
  const { daemon } = await launcher.call("true", `--sse-port=${port}`);
  assert.notEqual(launcher.state.ssePort, port);
  assert.equal(Number(new URL(daemon.sseUrl).port), launcher.state.ssePort);
});

test("its files are private, and ones that another user prepared are refused", needs("root"), async (t) => {
  const launcher = new Launcher(t);
  launcher.prefix = asUser(NOBODY);
  const root = join(launcher.dir, ".computesdk");
  const refused = async (why, ...flags) => assert.match((await launcher.try("true", ...flags)).stderr, why);
  mkdirSync(root, 0o777);
  await refused(/\.computesdk": it belongs to another user/);
  rmSync(root, { recursive: true });
  await sh(`${launcher.prefix.join(" ")} ln -s . .computesdk`, { cwd: launcher.dir });
  await refused(/symbolic link/);
  rmSync(root);

  const foreign = join(launcher.dir, "foreign.sock");
  await listen(t, { path: foreign, writableAll: true });
  await refused(/foreign.sock": it belongs to another user/, "--socket", foreign);
  const file = join(launcher.dir, "file");
  writeFileSync(file, "kept");
  chownSync(file, NOBODY, NOBODY);
  await refused(/is not a socket/, "--socket", file);

  await sh(`${launcher.prefix.join(" ")} mkdir -p .computesdk; chmod 755 .computesdk`, { cwd: launcher.dir });
  assert.equal((await launcher.call({ command: "id", args: ["-u"] })).command.stdout, `${NOBODY}\n`);
  const [{ socket }, [state]] = [launcher.state, launcher.stateFiles];
  for (const path of [root, socket, dirname(socket), state, dirname(state)]) {
    assert.equal(statSync(path).mode & 0o077, 0, path);
  }
  process.kill(launcher.state.pid);
  await until("it to stop", () => !existsSync(socket));
  chownSync(state, 0, 0);
  await refused(/state.json": it belongs to another user/);
});

test("daemond's launcher adopts the daemon", async (t) => {
  const launcher = new Launcher(t);
  const ours = await launcher.call("true");
  const theirs = envelope(await stockLauncher(launcher, { command: "yes €😀 | head -n 50000", shell: true }));
  assert.deepEqual([theirs.token, theirs.daemon], [ours.token, { ...ours.daemon, reused: true }]);
  assert.equal(theirs.command.stdout, "€😀\n".repeat(50_000));
});

test("daemond's daemon is replaced, with its token and port", async (t) => {
  const launcher = new Launcher(t);
  const theirs = envelope(await stockLauncher(launcher, { command: "true" }));
  const ours = await launcher.call({ command: "true", detach: true });
  assert.deepEqual([ours.daemon.reused, ours.daemon.sseUrl], [false, theirs.daemon.sseUrl]);
  assert.equal((await launcher.call({ wait: ours.command.jobId })).command.exitCode, 0);
});

test("the package's command lines carry any text, with no Node", async (t) => {
  const launcher = new Launcher(t);
  for (const tool of ["sh", "base64", "printf"]) symlinkSync(`/usr/bin/${tool}`, join(launcher.dir, "bin", tool));
  launcher.env.PATH = join(launcher.dir, "bin");
  const config = { name: `-${AWKWARD}`, maxJobOutputBytes: 1000, jobRetentionMs: 1000 };
  const payload = { command: "printf", args: ["%s", AWKWARD] };
  const lines = ["quoted", "base64"].map((argvEncoding) => daemonSeedScriptCommand(config, payload, { argvEncoding }));
  assert.doesNotMatch(lines[1], /['"\\$\n]/);
  const script = [process.execPath, "-e", daemonSeedScript(config), JSON.stringify(payload)];
  for (const argv of [...lines.map((line) => ["sh", "-c", line]), script]) {
    const result = parseSeedInvocationOutput(`a banner\r\n${succeeded(argv[2], await launcher.run(argv))}\r\n`);
    assert.equal(result.command.stdout, AWKWARD);
  }
  assert.deepEqual(
    launcher.stateFiles.map((file) => JSON.parse(readFileSync(file)).name),
    [config.name],
  );
});

test("the package names what is wrong", async (t) => {
  const launcher = new Launcher(t);
  const config = { binary: "/no/computerd" };
  const lines = ["quoted", "base64"].map((argvEncoding) => daemonSeedScriptCommand({ ...config, argvEncoding }, "pwd"));
  const ours = /cannot run \/no\/computerd: install computerd in the sandbox/;
  for (const [line, message] of [
    [lines[0], /\/no\/computerd: (not found|No such file)/],
    [lines[1], ours],
    [`${quote(process.execPath)} -e ${quote(daemonSeedScript(config))} pwd`, ours],
  ]) {
    const { code, stderr } = await launcher.run(["sh", "-c", line]);
    assert.equal(code, 127);
    assert.match(stderr, message);
  }
  assert.throws(() => daemonSeedScript({ ssePort: 0 }), /ssePort must be an integer between 1 and 65535/);
  assert.throws(() => parseSeedInvocationOutput("\n"), /expected JSON output .* check that computerd is installed/);
});

test("the packed package installs, for require and import", needs("npm"), async (t) => {
  const { dir } = new Launcher(t);
  const print = "console.log(Object.keys(jobs).filter((key) => /Seed/.test(key)).join())";
  const output = await sh(
    `export npm_config_cache=$PWD/cache npm_config_offline=true; echo {} > package.json
    npm install --silent --no-audit "./$(npm pack --silent ${quote(join(CHECKOUT, "packaging/npm"))})"
    test -f node_modules/computerd-jobs/index.d.ts
    node -e 'const jobs = require("computerd-jobs"); ${print}'
    node --input-type=module -e 'import * as jobs from "computerd-jobs"; ${print}'`,
    { cwd: dir },
  );
  assert.equal(output, "daemonSeedScript,daemonSeedScriptCommand,parseSeedInvocationOutput\n".repeat(2));
});

test("a daemon whose state was removed makes way for a new one", async (t) => {
  const launcher = new Launcher(t);
  assert.match((await launcher.try("true", "--no-start")).stderr, /cannot reach a daemon/);
  await launcher.call("true");
  rmSync(dirname(launcher.stateFiles[0]), { recursive: true });
  assert.equal((await until("a call to work", () => launcher.call("true"))).daemon.reused, false);
});
