// Which of the daemon's variables reach commands.

import assert from "node:assert/strict";
import { test } from "node:test";
import { connect, Daemon, needs, sh } from "./support/index.ts";

const SECRET = "a-secret-for-nobody";

/** What a command gets, less what every command does. */
async function extras(t, daemon, env) {
  const client = await connect(t, await daemon.start(env));
  const entries = (await client.exec("cat /proc/$$/environ; :")).stdout.split("\0").filter(Boolean);
  const got = Object.fromEntries(entries.map((entry) => entry.split(/=(.*)/s, 2)));
  const { PATH, TMPDIR, HOME, USER, LOGNAME, PWD: _, ...rest } = got;
  assert.ok(PATH && TMPDIR && HOME && USER && LOGNAME);
  return rest;
}

test("certificates, toolchains and proxies are passed on, and nothing else", async (t) => {
  const daemon = new Daemon(t, { secret: SECRET });
  const usual = {
    SSL_CERT_FILE: "/etc/passwd",
    NODE_EXTRA_CA_CERTS: "/etc/passwd",
    REQUESTS_CA_BUNDLE: "/etc/passwd",
    RUSTUP_HOME: "/usr",
    JAVA_HOME: "/usr",
    CARGO_HOME: `${daemon.tmp}/not-yet`,
    GOPATH: daemon.path("go"),
    https_proxy: "http://127.0.0.1:9",
    NO_PROXY: "localhost",
  };
  const others = { HTTP_PROXY: "me:pw@127.0.0.1:9", AWS_SECRET_ACCESS_KEY: "k", JAVA_HOME_TOKEN: "t", GOROOT: "" };
  assert.deepEqual(await extras(t, daemon, { ...usual, ...others }), usual);
});

test("a place that is closed to commands is held back", needs("root"), async (t) => {
  const daemon = new Daemon(t);
  await sh("mkdir -m 700 closed; mkdir read-only", { cwd: daemon.dir });
  const env = { RUSTUP_HOME: `${daemon.dir}/closed/rustup`, CARGO_HOME: `${daemon.dir}/read-only` };
  assert.deepEqual(await extras(t, daemon, env), {});
  await daemon.waitForLog(/do not get CARGO_HOME \(they cannot write.*RUSTUP_HOME \(they cannot read/);
});

test("EXEC_ENV_PASS adds names and prefixes", async (t) => {
  const passed = { CI: "", NPM_CONFIG_A: "a", NPM_CONFIG_B: "b", HTTP_PROXY: "me:pw@127.0.0.1:9" };
  const env = { ...passed, CIRCLE: "no", COMPUTER_VAR_NPM_CONFIG_B: "given" };
  const daemon = new Daemon(t, { env: { EXEC_ENV_PASS: " CI, NPM_CONFIG_*\r\nHTTP_PROXY UNSET" } });
  assert.deepEqual(await extras(t, daemon, env), { ...passed, NPM_CONFIG_B: "given" });
});

test("not even * passes the secret, or the daemon's home", needs("root"), async (t) => {
  const daemon = new Daemon(t, { secret: SECRET, env: { EXEC_ENV_PASS: "*", COPY: SECRET, OTHER: "yes" } });
  const got = await extras(t, daemon, { WATCHDOG_PID: "1" });
  assert.equal(got.OTHER, "yes");
  assert.doesNotMatch(JSON.stringify(got), new RegExp(`${SECRET}|WATCHDOG`));
  assert.notEqual((await (await connect(t, daemon)).exec("printf %s ~")).stdout, daemon.env.HOME);
});
