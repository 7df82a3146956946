// Jobs as people and their programs really ask for them.

import assert from "node:assert/strict";
import { test } from "node:test";
import { connect, needs, scratch, sh, until } from "./support/index.ts";
import { startWithJobs } from "./support/job-api.js";
import { startJobs } from "./support/jobs.ts";

const hereDocument = (bytes) => `wc -c << 'END'\n${"$x\\`'\"é\n".repeat(bytes / 9)}END\n`;

for (const shell of ["/bin/sh", "/bin/bash"]) {
  test(`long source runs like short source, in ${shell}`, async (t) => {
    const { daemon, ok } = await startWithJobs(t, { env: { EXEC_SHELL: shell } });
    const { exec } = await connect(t, daemon);
    for (const bytes of [9, 143_361, 9_000_000]) {
      const source = `${hereDocument(bytes)}echo $0 $#; cat; ls /proc/self/fd | xargs; exit 7`;
      const stdout = `${bytes}\n${shell} 0\nin\n0 1 2 3\n`;
      assert.deepEqual(await exec(source, { stdin: new TextEncoder().encode("in\n") }), {
        code: 7,
        stdout,
        stderr: "",
      });
    }
    for (const length of [131_071, 131_072]) assert.equal((await exec("exit 5 #".padEnd(length))).code, 5);
    const onTerminal = { source: hereDocument(143_361), terminal: { rows: 24, columns: 80 } };
    assert.equal(await (await ok("POST", "?follow=output", onTerminal)).text(), "143361\r\n");
  });
}

test("long source runs on the job socket", async (t) => {
  const { client } = await startJobs(t);
  assert.partialDeepStrictEqual(await client.sh(hereDocument(143_361)), { exitCode: 0, stdout: "143361\n" });
});

test("a closed entry of PATH does not turn a missing program into a forbidden one", needs("root"), async (t) => {
  const { complete, output } = await startWithJobs(t);
  const dir = scratch(t);
  await sh(`mkdir -m 700 ${dir}/closed; touch ${dir}/plain`);
  const env = { PATH: `${dir}/closed:${dir}:/usr/bin` };
  const missing = await complete({ argv: ["no-such-program"], env });
  assert.equal(missing.exit.code, 127);
  assert.match(await output(missing.id), /no-such-program: No such file/);
  for (const name of ["plain", `${dir}/closed/x`]) assert.equal((await complete({ argv: [name], env })).exit.code, 126);
});

test("exec -d fails for a command that does not start", async (t) => {
  const { cli } = await startWithJobs(t);
  for (const [args, cause] of [
    [["no-such-program"], /no-such-program: No such file/],
    [["-w", "/nope", "true"], /no such path: \/nope/],
  ]) {
    const { code, stdout, stderr } = await cli("exec", "-d", ...args);
    assert.deepEqual([code, stdout], [127, ""]);
    assert.match(stderr, cause);
  }
});

test("null is absent, and a whole number may have a point", async (t) => {
  const { complete, output, send, cli } = await startWithJobs(t);
  const nulls = ["id", "argv", "cwd", "env", "timeoutMs", "stdin", "terminal", "limits"].map((name) => [name, null]);
  assert.equal((await complete({ ...Object.fromEntries(nulls), source: "true" })).exit.code, 0);
  const rest = '"terminal":{"rows":24.0,"columns":8e1},"env":{"A":null},"limits":{"processes":null}';
  const { id } = await complete(`{"source":"stty size","timeoutMs":15000.0,${rest}}`);
  assert.equal(await output(id), "24 80\r\n");
  assert.equal((await complete({ source: "sleep 600", timeoutMs: 0.5 })).exit.reason, "timeout");
  for (const [field, wrong] of [
    ["timeoutMs", { timeoutMs: -1 }],
    ["terminal.rows", { terminal: { rows: 1.5, columns: 1 } }],
    ["env.PORT", { env: { PORT: 80 } }],
  ]) {
    const answer = await send("POST", "", { source: "true", ...wrong });
    assert.deepEqual([answer.status, (await answer.json()).message.includes(field)], [400, true], field);
  }
  assert.equal((await cli("exec", "-n", "--timeout", "1m30s", "true")).code, 0);
});

test("EXEC_TIMEOUT_MS is for jobs that set no timeout, and EXEC_RETENTION_MS for ended ones", async (t) => {
  const { daemon, ok, list, cli } = await startWithJobs(t, {
    env: { EXEC_TIMEOUT_MS: "50ms", EXEC_RETENTION_MS: "1s" },
  });
  const { exec } = await connect(t, daemon);
  assert.match(await (await ok("POST", "?follow=events", { source: "sleep 5" })).text(), /"reason":"timeout"/);
  assert.equal((await exec("sleep 5")).code, 143);
  for (const timeoutMs of [0, 60_000]) assert.equal((await exec("sleep 0.3", { timeoutMs })).code, 0);
  assert.equal((await cli("exec", "-n", "--timeout", "0", "sleep", "0.3")).code, 0);
  await until("them to be forgotten", async () => (await list()).length === 0);
});
