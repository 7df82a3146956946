// Every MCP tool, from its request's line to its answer's.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { killAtEnd } from "../../tests/support/cleanup.ts";
import { BINARY } from "../../tests/support/daemon.ts";
import { within } from "../../tests/support/process.ts";
import { scenarioOf } from "../cases.ts";
import { WORK } from "../work.ts";

const HELLO = { protocolVersion: "2025-06-18", capabilities: {}, clientInfo: { name: "bench", version: "1" } };

export default [
  // A call is the arguments, in which PAGE stands for that file's text.
  scenarioOf<Record<string, unknown>>({
    name: "mcp-tools",
    covered: {},
    cases: {
      exec: [{ command: "cat text" }, { ...WORK.outputEnd, given: "snap" }],
      job_output: [{ job: "job" }, WORK.logEnd],
      "job_output, last lines": [{ job: "job", tail: 10 }, WORK.logTail],
      job_input: [
        { job: "job", text: "PAGE", close: true },
        { plain: "cat $IN/page | wc -l", before: "start job wc -l", check: 'has "^$PAGE$"' },
      ],
      job_kill: [{ job: "job", signal: "KILL" }, WORK.kill],
      read: [{ path: "text", start: 51, count: 10 }, WORK.lines],
      write: [
        { path: "copy", content: "PAGE" },
        { ...WORK.upload, plain: "cp --reflink=never $IN/page copy", check: "cmp $IN/page copy" },
      ],
      edit: [{ path: "page", old: "000000050", new: "fifty" }, WORK.edit],
      list: [{ path: "tree" }, WORK.list],
      "list, by name": [{ glob: "000007" }, WORK.find],
      search: [{ pattern: "000000050", path: "tree" }, WORK.searchTree],
      snapshot: [{}, WORK.snapshot],
      diff: [{ from: "base" }, WORK.diffTree],
      restore: [{ snapshot: "base" }, WORK.restore],
      undo: [{ job: "job" }, WORK.undo],
    },
    async open({ round, daemon, inputs, out }) {
      const env = { COMPUTERD_URL: daemon.url, RPC_CLIENT_SECRET: daemon.options.secret };
      const server = spawn(BINARY, ["mcp"], { env, stdio: ["pipe", "pipe", "inherit"] });
      killAtEnd(round, Number(server.pid));
      const lines = createInterface(server.stdout)[Symbol.asyncIterator]();
      let id = 0;
      const ask = async (method: string, params: object) => {
        const request = Buffer.from(`${JSON.stringify({ jsonrpc: "2.0", id: ++id, method, params })}\n`);
        const began = performance.now();
        server.stdin.write(request);
        const { value } = await within(method, lines.next());
        return { ms: performance.now() - began, ...JSON.parse(String(value)).result };
      };
      await ask("initialize", HELLO);
      server.stdin.write('{"jsonrpc": "2.0", "method": "notifications/initialized"}\n');
      const page = readFileSync(join(inputs, "page"), "utf8");
      return {
        offered: (await ask("tools/list", {})).tools.map((tool: { name: string }) => tool.name),
        async time(call, name) {
          const filled = Object.entries(call).map(([key, value]) => [key, value === "PAGE" ? page : value]);
          const { ms, isError, content } = await ask("tools/call", { name, arguments: Object.fromEntries(filled) });
          assert(!isError, content[0].text);
          writeFileSync(out, content[0].text);
          return ms;
        },
      };
    },
  }),
];
