// Clients that are generated from the OpenAPI document build without warnings, and work.

import assert from "node:assert/strict";
import { cpSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { CHECKOUT, needs, run, scratch, startDaemon, succeeded } from "./support/index.ts";

const CLIENTS = join(CHECKOUT, "tests/clients");
const SECRET = "s3cret";

async function start(t, backend) {
  const [daemon, cwd] = [await startDaemon(t, { backend, secret: SECRET }), scratch(t)];
  const document = await (await daemon.fetch("/api/openapi.json")).json();
  writeFileSync(join(cwd, "openapi.json"), JSON.stringify(document));
  const env = {
    PATH: `${CHECKOUT}/target/tools/python/bin:${CLIENTS}/node_modules/.bin:${process.env.PATH}`,
    PYTHONPATH: cwd,
    COMPUTERD_URL: daemon.url,
    RPC_CLIENT_SECRET: SECRET,
  };
  const tool = async (...command) => {
    const result = await run(command, { cwd, env });
    assert.equal(result.stderr, "");
    return succeeded(command[0], result);
  };
  return { daemon, cwd, document, tool };
}

test("each operation has its own id, and one type of answer", async (t) => {
  const operations = Object.values((await start(t)).document.paths).flatMap(Object.values);
  assert.equal(new Set(operations.map((operation) => operation.operationId)).size, operations.length);
  for (const { operationId, responses } of operations) {
    const contents = Object.entries(responses).flatMap(([status, { content = {} }]) =>
      status < 400 ? Object.entries(content).map((entry) => JSON.stringify(entry)) : [],
    );
    assert(new Set(contents).size <= 1, `${operationId}: ${contents}`);
  }
});

for (const backend of ["shim", "fuse"]) {
  test(`the Python client works, and so does the example on it (${backend})`, needs("python3", backend), async (t) => {
    const { daemon, cwd, tool } = await start(t, backend);
    const options = ["--path", "openapi.json", "--meta", "none", "--output-path", "computerd_client"];
    await tool("openapi-python-client", "generate", "--fail-on-warning", ...options);
    cpSync(join(CLIENTS, "calls.py"), join(cwd, "calls.py"));
    cpSync(join(CHECKOUT, "examples"), cwd, { recursive: true });
    const style = ["calls.py", "harness.py", "project"];
    await tool("ruff", "check", ...style);
    await tool("ruff", "format", "--check", ...style);
    // These come from the document. The rest of the client is the generator's own text.
    const generated = ["computerd_client/api", "computerd_client/models"];
    await tool("mypy", "--strict", "--follow-imports=silent", ...generated, "calls.py", "harness.py");
    await tool("python3", "calls.py", daemon.url, SECRET);

    const story = await tool("python3", "harness.py");
    assert.match(story, /^tests: FAILED.*\nundone: .*__pycache__.*\nfound: project.stats.py:5\ntests: OK\ndiff --git /);
    assert.match(story, /^\+ {4}return sum\(numbers\) . len\(numbers\)$/m);
    await daemon.sh("test ! -e project/__pycache__; grep -q '+ 1' project/stats.py");
  });

  test(`the TypeScript client works (${backend})`, needs(backend), async (t) => {
    const { daemon, cwd, tool } = await start(t, backend);
    assert.doesNotMatch(await tool("openapi-typescript", "openapi.json", "-o", "api.d.ts"), /warn|⚠/i);
    cpSync(join(CLIENTS, "calls.ts"), join(cwd, "calls.mts"));
    symlinkSync(join(CLIENTS, "node_modules"), join(cwd, "node_modules"));
    await tool("tsc", "--strict", "--noEmit", "--module", "nodenext", "--target", "esnext", "calls.mts");
    const { calls } = await import(join(cwd, "calls.mts"));
    assert.deepEqual(await calls(daemon.url, SECRET), ["hi", 0, "hi", "not_found", "invalid_request"]);
  });
}
