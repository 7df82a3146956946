// What a test needs of the machine. Without it the test is skipped, or fails under CI.

import { spawnSync } from "node:child_process";
import { accessSync, constants } from "node:fs";
import { release } from "node:os";

export const isRoot = process.getuid?.() === 0;
export const isGvisor = process.env.PLATFORM === "gvisor";
/** What Linux always has, and gVisor lacks. */
const OF_LINUX = [
  "a clean Ctrl-C",
  "hole punching",
  "inode limits",
  "inotify limits",
  "loop devices",
  "memory figures",
];

function has(need: string): boolean {
  if (OF_LINUX.includes(need)) return !isGvisor;
  if (need === "root") return isRoot;
  if (need === "sys_nice") return spawnSync("nice", ["-n", "-1", "true"]).stderr.length === 0;
  if (need === "shim" || need === "none") return true;
  if (need !== "fuse") return spawnSync("sh", ["-c", 'command -v "$0"', need]).status === 0;
  try {
    accessSync("/dev/fuse", constants.R_OK | constants.W_OK);
    return !isGvisor;
  } catch {
    return false;
  }
}

export const isBeforeLinux = (version: string) => release().localeCompare(version, "en", { numeric: true }) < 0;

export const hasTmpfile = (backend: string) =>
  !isGvisor && !(backend === "fuse" && process.env.PLATFORM === "linux-5.10");

/**
 * Options for `test` and `describe`: `test("mounts", needs("root", "fuse", "git"), ...)`.
 * A need is "root", "sys_nice", a backend, one of `OF_LINUX`, or a program on the PATH.
 */
export function needs(...wanted: string[]): { skip?: string } {
  const missing = wanted.filter((need) => !has(need)).join(", ");
  if (!missing) return {};
  if (process.env.CI) throw new Error(`this machine lacks what a test needs: ${missing}`);
  return { skip: `needs ${missing}` };
}
