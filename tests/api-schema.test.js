// schemathesis makes up requests from the OpenAPI document, and checks the answers against it.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { CHECKOUT, needs, quote, run, scratch, sh, startDaemon, succeeded } from "./support/index.ts";
import { setting } from "./support/random.ts";

const VERSION = "4.32.5";
const CHECKS = [
  "not_a_server_error",
  "status_code_conformance",
  "content_type_conformance",
  "response_schema_conformance",
  "negative_data_rejection",
  "unsupported_method",
  "ignored_auth",
];

// The first never ends, and the others would be about this machine's own ports.
const LEFT_OUT = /^.api.(changes|ports.)/;

async function installSchemathesis() {
  const dir = join(CHECKOUT, `target/tools/schemathesis-${VERSION}`);
  const program = join(dir, "bin/schemathesis");
  if (!existsSync(program))
    await sh(`python3 -m venv ${quote(dir)}; ${quote(dir)}/bin/pip install -q schemathesis==${VERSION}`);
  return program;
}

test("the API keeps to its OpenAPI document", needs("python3"), async (t) => {
  const program = await installSchemathesis();
  // Made-up source goes to a shell that runs nothing, and made-up programs are not found.
  const daemon = await startDaemon(t, { secret: "s3cret", env: { EXEC_SHELL: "/bin/true", PATH: "/nonexistent" } });
  // The document's examples, so that requests get past the 404.
  const job = { id: "build", argv: ["/bin/echo", "built"], terminal: { rows: 24, columns: 80 } };
  assert((await daemon.fetch("/api/jobs", { method: "POST", body: JSON.stringify(job) })).ok);
  assert((await daemon.fetch("/api/files/README.md", { method: "PUT", body: "text" })).ok);
  const result = await run(
    [
      ...[
        program,
        "run",
        `${daemon.url}/api/openapi.json`,
        "--header",
        `Authorization: ${daemon.headers.authorization}`,
      ],
      ...[
        "--checks",
        CHECKS.join(","),
        "--max-examples",
        String(setting("EXAMPLES", 25)),
        "--seed",
        String(setting("SEED", 1)),
      ],
      ...[
        "--exclude-path-regex",
        LEFT_OUT.source,
        "--suppress-health-check",
        "all",
        "--request-timeout",
        "60",
        "--no-color",
      ],
    ],
    { cwd: scratch(t), env: { ...process.env, NO_PROXY: "127.0.0.1" } },
  );
  const { paths } = await (await daemon.fetch("/api/openapi.json")).json();
  const operations = Object.keys(paths).flatMap((path) => (LEFT_OUT.test(path) ? [] : Object.keys(paths[path])));
  assert.match(succeeded("schemathesis", result), new RegExp(`Tested: ${operations.length}\\b`));
  assert.equal((await daemon.info()).workers.rpcd.restarts, 0);
});
