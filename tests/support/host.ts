// The unmodified Cloudflare host, under Node.

import assert from "node:assert/strict";
import { readdirSync, readFileSync, readlinkSync, statSync } from "node:fs";
import { registerHooks } from "node:module";
import { dirname, join, relative } from "node:path";
import { DatabaseSync, type SQLInputValue, type StatementSync } from "node:sqlite";
import type { WorkspaceBackend, WorkspaceOptions } from "@cloudflare/computer";
import type WebSocket from "ws";
import { defer, type Owner } from "./cleanup.ts";
import { openSocket, session } from "./client.ts";
import type { Daemon } from "./daemon.ts";
import { succeeded } from "./process.ts";
import type { ExecRequest } from "./protocol.ts";
import { assertSameTree, describeNode, type Tree, workspaceTree } from "./tree.ts";

const WORKERS_RUNTIME = "data:text/javascript,export class RpcTarget {} export class WorkerEntrypoint {}";

registerHooks({
  resolve: (specifier, context, next) =>
    specifier === "cloudflare:workers" ? { url: WORKERS_RUNTIME, shortCircuit: true } : next(specifier, context),
});

export const { Workspace, TestBackend } = await import("@cloudflare/computer");

/** A Durable Object's storage, in memory. */
export function memoryStorage(): WorkspaceOptions["storage"] {
  const db = new DatabaseSync(":memory:");
  const statements = new Map<string, StatementSync>();
  const bind = (value: unknown) => (typeof value === "boolean" ? Number(value) : (value ?? null)) as SQLInputValue;
  return {
    sql: {
      exec(query, ...values) {
        const statement = statements.get(query) ?? db.prepare(query);
        statements.set(query, statement);
        const rows = statement.all(...values.map(bind));
        return { toArray: () => rows };
      },
    },
    transactionSync(action) {
      db.exec("SAVEPOINT host");
      try {
        return action();
      } catch (error) {
        db.exec("ROLLBACK TO host");
        throw error;
      } finally {
        db.exec("RELEASE host");
      }
    },
  };
}

export class Host {
  /** Assign another to replace the sandbox. */
  daemon: Daemon;
  readonly workspace: InstanceType<typeof Workspace>;
  readonly fs: InstanceType<typeof Workspace>["fs"];

  /** It connects at first use, and again whenever its socket has closed, as the container backend does. */
  constructor(owner: Owner, daemon: Daemon, dial: () => Promise<WebSocket> = () => openSocket(this.daemon)) {
    this.daemon = daemon;
    const backend = {
      id: "sandbox",
      type: "test",
      async connect() {
        const { root, socket, close } = session(await dial());
        return { rpc: root, closed: new Promise((done) => socket.on("close", done)), close: async () => close() };
      },
    };
    this.workspace = new Workspace({ storage: memoryStorage(), backends: [backend as unknown as WorkspaceBackend] });
    this.fs = this.workspace.fs;
    defer(owner, () => this.workspace.close());
  }

  /** Pushes, runs and pulls. Fails if the pull does, which the host itself only notes. */
  async exec(source: string, options: Omit<ExecRequest, "source"> = {}) {
    const result = await (await this.workspace.runtime.exec(source, { ...options, encoding: "utf8" })).result();
    assert.equal(result.sync.status, "complete", `the pull after \`${source}\`: ${JSON.stringify(result.sync)}`);
    return { ...result, code: result.exitCode };
  }

  /** Like `exec`, but every command has to succeed. Returns the standard output. */
  async sh(source: string, options: Omit<ExecRequest, "source"> = {}): Promise<string> {
    return succeeded(source, await this.exec(`set -e; ${source}`, options));
  }

  push() {
    return Array.fromAsync(this.workspace.push());
  }

  pull() {
    return Array.fromAsync(this.workspace.pull());
  }

  /** Writes a file on the host, with its parents. Paths here are relative to the workspace. */
  async write(path: string, content: string | Uint8Array, mode?: number): Promise<void> {
    await this.fs.mkdir(dirname(this.daemon.path(path)), { recursive: true });
    await this.fs.writeFile(this.daemon.path(path), content, { mode });
  }

  read(path: string): Promise<string> {
    return this.fs.readFile(this.daemon.path(path), "utf8");
  }

  remove(path: string): Promise<void> {
    return this.fs.rm(this.daemon.path(path), { recursive: true });
  }

  /** Copies a local directory to the host. */
  async copyIn(source: string, destination: string): Promise<void> {
    await this.fs.mkdir(this.daemon.path(destination), { recursive: true });
    for (const entry of readdirSync(source, { withFileTypes: true })) {
      const [from, to] = [join(source, entry.name), join(destination, entry.name)];
      if (entry.isDirectory()) await this.copyIn(from, to);
      else if (entry.isSymbolicLink()) await this.fs.symlink(readlinkSync(from), this.daemon.path(to));
      else await this.write(to, readFileSync(from), statSync(from).mode & 0o7777);
    }
  }

  /** The host's copy of the workspace. */
  tree(): Tree {
    const files = this.workspace.provider();
    const tree: Tree = new Map();
    const walk = (dir: string) => {
      for (const { name, type, mode } of files.readdirEntriesSync(dir)) {
        const path = `${dir}/${name}`;
        const key = relative(this.daemon.mount, path);
        if (type === "file") tree.set(key, describeNode.file(mode, files.readFileSync(path)));
        else if (type === "symlink") tree.set(key, describeNode.symlink(files.readlinkSync(path) as string));
        else {
          tree.set(key, describeNode.dir(mode));
          walk(path);
        }
      }
    };
    if (files.existsSync(this.daemon.mount)) walk(this.daemon.mount);
    return tree;
  }

  /** The host's tree equals the workspace: names, types, modes, link targets and bytes. */
  async assertInSync(when = ""): Promise<void> {
    assertSameTree(this.tree(), await workspaceTree(this.daemon), `${when} the host differs from the workspace`.trim());
  }
}
