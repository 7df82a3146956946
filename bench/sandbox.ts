// A fresh workspace for one round: a daemon's, or a plain directory.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { get } from "node:http";
import { join } from "node:path";
import { isRunning } from "../tests/support/cleanup.ts";
import { type Client, connect } from "../tests/support/client.ts";
import { BINARY, Daemon, type DaemonOptions } from "../tests/support/daemon.ts";
import { quote, sh, succeeded } from "../tests/support/process.ts";
import { TOOL_SETTINGS } from "../tests/support/projects.ts";
import { MIB, pss } from "../tests/support/usage.ts";
import { type Round, timed } from "./scenario.ts";

export class Sandbox {
  /** For the disk it is never started, and only lends its directories. */
  readonly daemon: Daemon;
  #client?: Client;

  constructor(daemon: Daemon) {
    this.daemon = daemon;
  }

  async client(): Promise<Client> {
    if (this.#client?.socket.readyState !== WebSocket.OPEN)
      this.#client = await connect(this.daemon.owner, this.daemon);
    return this.#client;
  }

  /** Runs shell source through `exec`, and returns its output. That goes by a file, which the peer survives. */
  async run(source: string): Promise<string> {
    const [out, err] = ["out", "err"].map((name) => join(this.daemon.tmp, name));
    const script = `set -e; exec > ${quote(out)} 2> ${quote(err)}; ${TOOL_SETTINGS} ${source}`;
    const { code } = this.daemon.pid
      ? await (await this.client()).exec(script, { timeoutMs: 0 })
      : await this.daemon.trySh(script, { timeoutMs: 3_600_000 });
    return succeeded(source, { code, stdout: readFileSync(out, "utf8"), stderr: readFileSync(err, "utf8") });
  }

  /** Waits until every write is in the index, and returns the rev. */
  async settle(): Promise<number> {
    return (await (await this.client()).sync.watermarks({ settle: true })).currentRev;
  }

  /** The ms that an operation of fsbench.c reports. */
  async fsbench(...words: (string | number)[]): Promise<number> {
    return Number(await this.run(`fsbench ${words.join(" ")}`));
  }

  /** The ms that shell source takes, measured inside the sandbox. */
  time(source: string): Promise<number> {
    return this.fsbench("time", quote(source));
  }

  /** The CPU time of all the daemon's processes so far, finished ones included, in ms. */
  async cpu(): Promise<number> {
    const pids = this.daemon.processes().map(({ pid }) => pid);
    return Number(await sh(`${quote(join(this.daemon.bin, "fsbench"))} cpu ${pids.join(" ")}`));
  }

  /** The PSS of all the daemon's processes, in MiB. */
  memory(): number {
    let sum = 0;
    for (const process of this.daemon.processes()) {
      try {
        sum += pss(process.pid) || 0;
      } catch (error) {
        if (isRunning(process)) throw error;
      }
    }
    return sum / MIB;
  }
}

/** The directories and tools of a sandbox, with its daemon not yet started. */
export async function prepareSandbox(round: Round, options: DaemonOptions = {}): Promise<Sandbox> {
  const source = join(import.meta.dirname, "fsbench.c");
  const tools = await round.fixture("tools", (cwd) =>
    sh(`cc -O2 -Wall -Wextra -Werror -o fsbench ${quote(source)}`, { cwd }),
  );
  const daemon = new Daemon(round, {
    backend: round.column === "shim" ? "shim" : "fuse",
    command: round.column === "peer" ? round.peer : undefined,
    ...options,
  });
  daemon.provide(join(tools, "fsbench"));
  await options.prepare?.(daemon);
  if (round.column === "disk" || options.seed !== undefined) daemon.makeTree();
  if (options.seed !== undefined) await daemon.sh(options.seed, { timeoutMs: 3_600_000 });
  return new Sandbox(daemon);
}

export async function startSandbox(round: Round, options: DaemonOptions = {}): Promise<Sandbox> {
  const sandbox = await prepareSandbox(round, options);
  if (round.column !== "disk") await sandbox.daemon.start();
  return sandbox;
}

/** Starts the daemon, and returns the ms until `/health` has answered. */
export async function timeToHealthy(daemon: Daemon): Promise<number> {
  if (!daemon.options.command) daemon.provide(BINARY, "computerd");
  return timed(async () => {
    await daemon.start();
    const [response] = await once(get(`${daemon.url}/health`, { agent: false }), "response");
    assert.equal(response.resume().statusCode, 200);
  });
}
