// The official MCP client, connected to `computerd mcp`.

import assert from "node:assert/strict";
import { Client } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";
import { BINARY, defer } from "../support/index.ts";

export async function connectMcp(owner, daemon, env = {}, [command, ...args] = [BINARY, "mcp"]) {
  const client = new Client({ name: "test", version: "1" });
  const settings = { COMPUTERD_URL: daemon.url, RPC_CLIENT_SECRET: daemon.options.secret ?? "", ...env };
  defer(owner, () => client.close());
  await client.connect(new StdioClientTransport({ command, args, env: settings }));
  const call = async (isError, name, args) => {
    const result = await client.callTool({ name, arguments: args });
    assert.equal(result.isError, isError, result.content[0].text);
    return result.content[0].text;
  };
  return { client, use: call.bind(null, false), fail: call.bind(null, true) };
}
