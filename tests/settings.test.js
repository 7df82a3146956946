// Settings, and the starts that have to fail.

import assert from "node:assert/strict";
import {
  chmodSync,
  chownSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  statSync,
  writeFileSync,
} from "node:fs";
import { test } from "node:test";
import { mountsOf } from "./support/confinement.ts";
import { BINARY, CHECKOUT, connect, Daemon, needs, run, scratch, sh, startDaemon, within } from "./support/index.ts";

async function assertRefused(daemon, pattern) {
  daemon.spawn();
  assert.equal((await within("the refusal", daemon.exited)).code, 1, daemon.log);
  assert.match(daemon.stderr, pattern);
  assert.doesNotMatch(daemon.stdout, /listening/);
}

for (const [name, value, pattern] of [
  ["PORT", "70000", /PORT="70000".*0 to 65535/],
  ["PORT", "-1", /PORT="-1".*0 to 65535/],
  ["LISTEN_ADDR", "127.0.0.1:80", /LISTEN_ADDR="127.0.0.1:80".*without a port/],
  ["LISTEN_ADDR", "0.0.0.0", /LISTEN_ADDR="0.0.0.0".*RPC_CLIENT_SECRET/],
  ["MOUNT_POINT", "relative", /MOUNT_POINT="relative".*absolute/],
  ["MOUNT_POINT", "/x/..", /MOUNT_POINT="\/x\/..".*other than \//],
  ["FUSE_MOUNT", "yes", /FUSE_MOUNT="yes".*auto, fuse, shim or none/],
  ["FUSE_MOUNT", "macfuse", /FUSE_MOUNT="macfuse".*only on Linux/],
  ["MOUNT_IGNORE", "/ok,dist", /MOUNT_IGNORE.*"dist" must start with/],
  ["EXEC_LOG_MAX_BYTES", "0", /EXEC_LOG_MAX_BYTES="0".*positive/],
  ["EXEC_SHELL", "bash", /EXEC_SHELL="bash".*absolute/],
  ["EXEC_USER", "no-such-user", /EXEC_USER="no-such-user".*\/etc\/passwd/],
  ["EXEC_USER", "1:x", /EXEC_USER="1:x".*USER\[:GROUP\]/],
  ["COMPUTERD_DB", "index.db", /COMPUTERD_DB="index.db".*absolute/],
  ["ALLOW_UNAUTHENTICATED", "maybe", /ALLOW_UNAUTHENTICATED="maybe".*1 or 0/],
  ["LOG_LEVEL", "httpd=info", /LOG_LEVEL="httpd=info".*rpcd=debug/],
  ["LOG_FORMAT", "xml", /LOG_FORMAT="xml".*text or json/],
  ["RPC_CLIENT_SECRET_FILE", "/no/such/file", /RPC_CLIENT_SECRET_FILE.*"\/no\/such\/file".*No such file/],
  ["RPC_CLIENT_SECRET_FILE", "/dev/null", /RPC_CLIENT_SECRET_FILE="\/dev\/null".*empty/],
  ["RPC_CLIENT_SECRET", "two\nlines", /RPC_CLIENT_SECRET: the secret must be one line/],
  ["DISABLE_FUSE", "0", /DISABLE_FUSE is no longer supported; use FUSE_MOUNT=none instead/],
]) {
  test(`${name}=${JSON.stringify(value)} is refused, with the cause`, (t) =>
    assertRefused(new Daemon(t, { env: { [name]: value } }), pattern));
}

test("the daemon's own files may not be inside the workspace", async (t) => {
  for (const name of ["STATE_DIR", "COMPUTERD_DB", "LOG_FILE", "LOG_DIR"]) {
    const daemon = new Daemon(t);
    daemon.env[name] = daemon.path("inside");
    await assertRefused(daemon, new RegExp(`${name}=.*must be outside the mount point`));
    assert.ok(!existsSync(daemon.mount));
  }
});

test("blank, padded and upper-case values act like clean ones, and a flag wins", async (t) => {
  const env = {
    FUSE_MOUNT: "none",
    EXEC_SHELL: "",
    LOG_LEVEL: " NOTICE\r",
    LOG_FORMAT: "Pretty",
    PORT: " 0\n",
    RPC_CLIENT_SECRET: " ",
  };
  const daemon = new Daemon(t, { env, command: [BINARY, "--fuse-mount", "Shim"] });
  await daemon.start({ MOUNT_POINT: `${daemon.dir}//x/../workspace/` });
  assert.match(daemon.stdout, /FUSE_MOUNT=shim resolved to backend=shim\n/);
  assert.ok(daemon.stdout.endsWith(`listening on 127.0.0.1:${daemon.port} mount=${daemon.mount} backend=shim\n`));
  assert.equal((await fetch(`${daemon.url}/`)).status, 200);
});

test("a secret file may end in CRLF, and commands may not be able to read it", needs("root"), async (t) => {
  const daemon = new Daemon(t, { secret: "from-a-file", env: { RPC_CLIENT_SECRET: undefined } });
  const file = `${daemon.dir}/secret`;
  writeFileSync(file, "from-a-file\r\n", { mode: 0o644 });
  daemon.env.RPC_CLIENT_SECRET_FILE = file;
  await assertRefused(daemon, /commands could read it.*0600/);
  chmodSync(file, 0o000);
  chownSync(file, 60900, 0);
  daemon.env.EXEC_USER = "60900";
  await assertRefused(daemon, /commands could read it.*0600/);
  chownSync(file, 0, 0);
  chmodSync(daemon.dir, 0o777);
  await assertRefused(daemon, /commands could replace it; move it out of/);
  chmodSync(daemon.dir, 0o1777);
  await daemon.start();
  assert.equal((await fetch(`${daemon.url}/`)).status, 401);
  assert.equal((await daemon.fetch("/")).status, 200);
});

test("a port in use is named, and nothing stays mounted", needs("root", "fuse"), async (t) => {
  const { port } = await startDaemon(t);
  const second = new Daemon(t, { backend: "fuse", env: { PORT: String(port) } });
  await assertRefused(second, new RegExp(`cannot listen on 127.0.0.1:${port}.*in use`));
  assert.deepEqual(mountsOf(second), []);
});

for (const backend of ["fuse", "shim"]) {
  test(`a second daemon on one tree is refused (${backend})`, needs("root", backend), async (t) => {
    const first = await startDaemon(t, { backend });
    for (const env of [{ STATE_DIR: first.stateDir }, {}]) {
      const second = new Daemon(t, { backend, env: { MOUNT_POINT: first.mount, ...env } });
      await assertRefused(second, /another computerd is already serving/);
    }
    assert.equal(await first.sh("flock -n . echo free"), "free\n");
  });
}

test("a workspace that its user cannot reach or write is refused, with the fix", needs("root"), async (t) => {
  const closed = new Daemon(t);
  mkdirSync(`${closed.dir}/private`, { mode: 0o700 });
  closed.mount = `${closed.dir}/private/deep/workspace`;
  await assertRefused(closed, /cannot reach it; run `chmod o\+x "[^"]*\/private"`/);

  const owned = new Daemon(t);
  await sh(`mkdir ${owned.mount}; touch ${owned.mount}/file`);
  await assertRefused(owned, /cannot write to it; run `chown -R .*EXEC_USER/);
  assert.equal(statSync(owned.mount).uid, 0);
});

test("root does not follow a symlink that another user left in a setting's path", needs("root"), async (t) => {
  for (const name of ["MOUNT_POINT", "STATE_DIR", "LOG_DIR"]) {
    const daemon = new Daemon(t);
    await sh("mkdir victim; ln -s victim planted; chown -h 4242 planted; ln -s planted own", { cwd: daemon.dir });
    daemon.env[name] = `${daemon.dir}/own`;
    await assertRefused(daemon, new RegExp(`${name}=.*planted" is a symlink of uid 4242`));
    assert.equal(await sh("stat -c %u victim; ls victim", { cwd: daemon.dir }), "0\n");
    await sh("chown -h 0 planted", { cwd: daemon.dir });
    await daemon.start();
  }
});

test("commands run as EXEC_USER, or as the mount point's owner", needs("root"), async (t) => {
  const identity = async (options) => {
    const client = await connect(t, await startDaemon(t, options));
    return (await client.exec('touch "$HOME/.probe$$" && rm "$HOME/.probe$$"; echo $? $(id -u) $(id -G) $USER')).stdout;
  };
  assert.equal(await identity({ env: { EXEC_USER: "nobody" } }), "0 65534 65534 nobody\n");
  assert.equal(await identity({ env: { EXEC_USER: "nobody:daemon" } }), "0 65534 1 nobody\n");
  assert.equal(await identity({ env: { EXEC_USER: "4242:4343" } }), "0 4242 4343 workspace\n");
  const prepare = (daemon) => {
    mkdirSync(daemon.mount);
    chownSync(daemon.mount, 4444, 4545);
  };
  assert.equal(await identity({ prepare }), "0 4444 4545 workspace\n");
});

test("without root, another EXEC_USER is refused", (t) =>
  assertRefused(new Daemon(t, { unprivileged: true, env: { EXEC_USER: "4242" } }), /EXEC_USER.*not started as root/));

test("a strict umask closes nothing that commands need", needs("root"), async (t) => {
  const daemon = new Daemon(t, { wrapper: ["sh", "-c", 'umask 077; exec "$@"', "sh"] });
  daemon.mount = `${daemon.dir}/new/parents/workspace`;
  const client = await connect(t, await daemon.start());
  assert.equal((await client.exec("touch file ~/file; stat -c %a . file")).stdout, "750\n644\n");
});

test("every setting is in the help, the man page, the completions and the docs", async (t) => {
  const output = async (...args) => (await run([BINARY, ...args])).stdout;
  const pages = scratch(t);
  await output("generate", "man", pages);
  assert.ok(readdirSync(pages).includes("computerd-status.1"));
  const man = readFileSync(`${pages}/computerd.1`, "utf8").replaceAll("\\-", "-");
  const completions = await output("generate", "completions", "bash");
  const docs = readFileSync(`${CHECKOUT}/docs/configuration.md`, "utf8");

  const variables = Array.from((await output("--help")).matchAll(/\[env:\s+(\w+)/g), (match) => match[1]);
  assert.ok(variables.includes("MOUNT_POINT") && !variables.includes("RPC_CLIENT_SECRET"));
  for (const variable of variables) {
    const flag = `--${variable.toLowerCase().replaceAll("_", "-")}`;
    assert.ok(man.includes(flag) && man.includes(variable), `${variable} in the man page`);
    assert.ok(completions.includes(flag), `${flag} in the completions`);
    assert.ok(docs.includes(`\`${variable}\``), `${variable} in the docs`);
  }
  assert.match(await output("--version"), /^computerd \d+\.\d+\.\d+\n$/);
});
