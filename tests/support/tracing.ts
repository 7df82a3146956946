// Faults in a running worker's system calls, made by strace.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { killAtEnd, type Owner } from "./cleanup.ts";
import { within } from "./process.ts";

/** Runs strace with `options` on a process that the test started, until `end`, which returns what it printed. */
export async function trace(owner: Owner, pid: number, ...options: string[]) {
  const tracer = spawn("strace", [`-p${pid}`, ...options]);
  killAtEnd(owner, tracer.pid as number);
  const closed = once(tracer, "close");
  const attached = Promise.withResolvers<void>();
  let output = "";
  tracer.stderr.setEncoding("utf8").on("data", (text) => {
    output += text;
    if (output.includes("attached")) attached.resolve();
  });
  await within("strace to attach", attached.promise);
  return {
    output: () => output,
    /** On SIGTERM, strace may sit out a delay. */
    async end(): Promise<string> {
      tracer.kill("SIGKILL");
      await within("strace to end", closed);
      return output;
    },
  };
}
