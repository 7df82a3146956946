// The job launcher in a temporary directory of its own, and a client of the job socket.

import { once } from "node:events";
import { chmodSync, copyFileSync, globSync, linkSync, mkdirSync, readFileSync } from "node:fs";
import { createConnection, type Socket } from "node:net";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { parseSeedInvocationOutput } from "daemond";
import type { SeedInvocationResult } from "../../packaging/npm/index.js";
import { defer, family, guard, isRunning, killAll, type Owner, type ProcessId, scratch } from "./cleanup.ts";
import { BINARY } from "./daemon.ts";
import { type Output, run, succeeded, until } from "./process.ts";

export interface Message {
  id: string;
  type: string;
  replyTo?: unknown;
  payload: Record<string, unknown>;
}

export interface State {
  pid: number;
  token: string;
  socket: string;
  ssePort: number;
}

export class Launcher {
  /** The working directory, and `TMPDIR`. */
  readonly dir: string;
  readonly env: NodeJS.ProcessEnv;
  /** Goes in front of every program, such as `asUser(...)`. */
  prefix: string[] = [];
  #daemons = new Map<number, ProcessId | undefined>();
  #seen: ProcessId[] = [];

  constructor(owner: Owner) {
    this.dir = scratch(owner);
    chmodSync(this.dir, 0o1777);
    const bin = join(this.dir, "bin");
    mkdirSync(bin);
    try {
      linkSync(BINARY, join(bin, "computerd"));
    } catch {
      copyFileSync(BINARY, join(bin, "computerd"));
    }
    this.env = { PATH: `${bin}:/usr/bin:/bin`, TMPDIR: this.dir };
    defer(owner, () => {
      this.remember();
      killAll(this.#seen.filter(isRunning).flatMap(({ pid }) => family(pid)));
    });
  }

  get stateFiles(): string[] {
    return globSync(join(this.dir, ".computesdk/seed-daemon/*/state.json"));
  }

  get state(): State {
    return JSON.parse(readFileSync(this.stateFiles[0], "utf8"));
  }

  /** Notes the daemons' processes for the end, since jobs outlive a daemon that stops. */
  remember(): void {
    for (const file of this.stateFiles) {
      const { pid } = JSON.parse(readFileSync(file, "utf8"));
      if (!this.#daemons.has(pid)) {
        guard(pid);
        this.#daemons.set(pid, family(pid)[0]);
      }
      const daemon = this.#daemons.get(pid);
      if (daemon && isRunning(daemon)) this.#seen.push(...family(pid));
    }
  }

  /** Runs any program where the launcher runs. */
  async run(argv: string[]): Promise<Output> {
    const output = await run([...this.prefix, ...argv], { cwd: this.dir, env: this.env });
    this.remember();
    return output;
  }

  try(payload: unknown, ...flags: string[]): Promise<Output> {
    return this.run(["computerd", "job", ...flags, typeof payload === "string" ? payload : JSON.stringify(payload)]);
  }

  /** The envelope, as daemond's own parser reads it. */
  async call(payload: unknown, ...flags: string[]): Promise<SeedInvocationResult> {
    return envelope(await this.try(payload, ...flags));
  }
}

export function envelope(output: Output): SeedInvocationResult {
  return parseSeedInvocationOutput(succeeded("the launcher", output)) as SeedInvocationResult;
}

export class JobClient {
  readonly socket: Socket;
  token: string;
  /** All that has arrived, in order. */
  readonly messages: Message[] = [];
  #waiting = new Map<unknown, PromiseWithResolvers<Message>>();
  #count = 0;

  constructor(socket: Socket, token: string) {
    this.socket = socket;
    this.token = token;
    createInterface(socket)
      .on("error", () => {})
      .on("line", (line) => {
        const message = JSON.parse(line);
        this.messages.push(message);
        this.#waiting.get(message.replyTo)?.resolve(message);
      });
    socket.on("close", () => {
      for (const { reject } of this.#waiting.values()) reject(new Error("the job socket closed"));
    });
  }

  static async open(owner: Owner, { socket: path, token }: Pick<State, "socket" | "token">): Promise<JobClient> {
    const socket = createConnection(path);
    defer(owner, () => socket.destroy());
    await once(socket, "connect");
    return new JobClient(socket, token);
  }

  get events(): Message["payload"][] {
    return this.messages.filter(({ type }) => type === "event").map(({ payload }) => payload);
  }

  send(type: string, payload?: unknown, id = `request-${++this.#count}`): Promise<Message> {
    const reply = Promise.withResolvers<Message>();
    this.#waiting.set(id, reply);
    this.socket.write(`${JSON.stringify({ id, type, token: this.token, payload })}\n`);
    return reply.promise;
  }

  /** The reply's payload. An error reply rejects. */
  async ask(type: string, payload?: unknown): Promise<Message["payload"]> {
    const reply = await this.send(type, payload);
    if (reply.type === "error") throw new Error(String(reply.payload.message));
    return reply.payload;
  }

  /** Runs shell source. */
  sh(command: string, options = {}): Promise<Message["payload"]> {
    return this.ask("exec", { command, shell: true, ...options });
  }

  /** Waits until a job's stdout matches. */
  untilOutput(jobId: unknown, pattern: RegExp): Promise<RegExpExecArray> {
    return until(`${pattern} from a job`, async () =>
      pattern.exec(String((await this.ask("status", { jobId })).stdout)),
    );
  }
}

/** A job daemon, and a connection to it. */
export async function startJobs(owner: Owner, ...flags: string[]): Promise<{ launcher: Launcher; client: JobClient }> {
  const launcher = new Launcher(owner);
  await launcher.call("true", "--sse-port=0", ...flags);
  return { launcher, client: await JobClient.open(owner, launcher.state) };
}
