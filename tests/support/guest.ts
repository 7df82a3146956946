// A User-mode Linux guest that sees this machine's files, read-only.

import { join } from "node:path";
import { type Owner, scratch } from "./cleanup.ts";
import { BINARY, CHECKOUT } from "./daemon.ts";
import { run } from "./process.ts";

/** Linux 5.10, which tests/setup fetches. */
export const OLD_KERNEL = `${CHECKOUT}/target/debian/bullseye-user-mode-linux/usr/bin/linux.uml`;

/** Boots `kernel` with a script of this directory as PID 1, and returns the console's output. */
export async function runGuest(owner: Owner, kernel: string, init: string, ...options: string[]): Promise<string> {
  const dir = scratch(owner);
  const guest = ["mem=512M", "rootfstype=hostfs", "ro", "quiet", "con=null", "con0=null,fd:1", `uml_dir=${dir}`];
  guest.push(`init=${join(import.meta.dirname, init)}`, `BINARY=${BINARY}`, ...options);
  // When it ends, it signals its whole process group.
  const argv = ["sh", "-c", 'setsid -w "$@" 2>&1 | cat', "sh", kernel, ...guest];
  return (await run(argv, { env: { ...process.env, TMPDIR: dir } })).stdout;
}
