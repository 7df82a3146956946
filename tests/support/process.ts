// Running programs and waiting for things, always with a bound.

import { spawn } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { family, killAll } from "./cleanup.ts";

export interface Output {
  /** Null if there is no status. */
  code: number | null;
  stdout: string;
  stderr: string;
}

export interface RunOptions {
  cwd?: string;
  env?: NodeJS.ProcessEnv;
  input?: string | Uint8Array;
  timeoutMs?: number;
}

/** Long enough for a loaded machine: these bounds catch hangs and measure nothing. */
export const PATIENCE_MS = 60_000;

/** Polls until `probe` gives something truthy, and returns that. A probe that throws is tried again. */
export async function until<T>(what: string, probe: () => T | Promise<T>, timeoutMs = PATIENCE_MS) {
  const deadline = Date.now() + timeoutMs;
  let cause: unknown;
  for (let pause = 2; Date.now() < deadline; pause = Math.min(pause * 2, 100)) {
    try {
      const value = await probe();
      if (value) return value;
    } catch (error) {
      cause = error;
    }
    await sleep(pause);
  }
  throw new Error(`gave up waiting for ${what}`, { cause });
}

export async function within<T>(what: string, promise: PromiseLike<T>, timeoutMs = PATIENCE_MS): Promise<T> {
  const expiry = Promise.withResolvers<never>();
  const timer = setTimeout(() => expiry.reject(new Error(`gave up waiting for ${what}`)), timeoutMs);
  try {
    return await Promise.race([promise, expiry.promise]);
  } finally {
    clearTimeout(timer);
  }
}

/** Runs a program to its end, whatever its status. */
export async function run([program, ...args]: string[], options: RunOptions = {}): Promise<Output> {
  const child = spawn(program, args, { cwd: options.cwd, env: options.env });
  const output: Output = { code: null, stdout: "", stderr: "" };
  for (const name of ["stdout", "stderr"] as const) {
    child[name].setEncoding("utf8").on("data", (text) => {
      output[name] += text;
    });
  }
  child.stdin.on("error", () => {}).end(options.input);
  const closed = new Promise<number | null>((resolve, reject) => child.on("close", resolve).on("error", reject));
  try {
    output.code = await within([program, ...args].join(" "), closed, options.timeoutMs ?? 5 * PATIENCE_MS);
  } catch (error) {
    if (child.pid) killAll(family(child.pid));
    throw error;
  }
  return output;
}

/** The standard output of something that has to succeed. */
export function succeeded(what: string, { code, stdout, stderr }: Output): string {
  if (code !== 0) throw new Error(`${what}\nended with ${code}:\n${stdout.slice(-3000)}${stderr.slice(-3000)}`);
  return stdout;
}

/** Runs shell source as the test's own user. Every command in it has to succeed. */
export async function sh(source: string, options?: RunOptions): Promise<string> {
  return succeeded(source, await run(["sh", "-ec", source], options));
}

export function quote(word: string): string {
  return `'${word.replaceAll("'", `'\\''`)}'`;
}
