// Undoing what a test did: in order when it ends, and through a janitor if its process dies.

import { execFileSync, spawn } from "node:child_process";
import { chmodSync, mkdtempSync, readdirSync, readFileSync, realpathSync } from "node:fs";
import type { Socket } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";

/** A test's context, or anything else that ends. */
export interface Owner {
  after(action: () => unknown): void;
  readonly passed?: boolean;
}

/** A pid with its start time, which tells it from a later process of that number. */
export interface ProcessId {
  pid: number;
  started: string;
}

const SWEEP = join(import.meta.dirname, "sweep.sh");
const pending = new WeakMap<Owner, (() => unknown)[]>();
let janitor: Socket | undefined;

/** Runs `action` when the owner ends: the latest first, and all of them although one fails. */
export function defer(owner: Owner, action: () => unknown): void {
  const known = pending.get(owner);
  if (known) {
    known.push(action);
    return;
  }
  const actions = [action];
  pending.set(owner, actions);
  owner.after(async () => {
    const errors = [];
    for (let next = actions.pop(); next; next = actions.pop()) {
      try {
        await next();
      } catch (error) {
        errors.push(error);
      }
    }
    if (errors.length > 0) throw errors[0];
  });
}

function tellJanitor(line: string): void {
  if (!janitor) {
    const child = spawn("sh", [SWEEP], { detached: true, stdio: ["pipe", "ignore", "ignore"] });
    child.unref();
    janitor = (child.stdin as Socket).unref();
  }
  janitor.write(`${line}\n`);
}

/** A new directory that every user can enter. It goes at the end, with whatever is mounted in it. */
export function scratch(owner: Owner, parent = tmpdir()): string {
  const dir = realpathSync(mkdtempSync(join(parent, "computerd-")));
  chmodSync(dir, 0o755);
  tellJanitor(`dir ${dir}`);
  defer(owner, () => execFileSync("sh", [SWEEP], { input: `dir ${dir}\n`, timeout: 300_000 }));
  return dir;
}

/** A file of /proc/PID, or nothing once the process is gone. */
export function procFile(pid: number, name: string): string | undefined {
  try {
    return readFileSync(`/proc/${pid}/${name}`, "utf8");
  } catch {
    return undefined;
  }
}

/** The fields of /proc/PID/stat from the state on. */
export function procStat(pid: number): string[] | undefined {
  const text = procFile(pid, "stat");
  return text?.slice(text.lastIndexOf(")") + 2).split(" ");
}

function children(pid: number): number[] {
  try {
    return readdirSync(`/proc/${pid}/task`)
      .flatMap((task) => readFileSync(`/proc/${pid}/task/${task}/children`, "utf8").split(" "))
      .filter(Boolean)
      .map(Number);
  } catch {
    return [];
  }
}

/** A process and its descendants, parents first. */
export function family(pid: number): ProcessId[] {
  const started = procStat(pid)?.[19];
  return started ? [{ pid, started }, ...children(pid).flatMap(family)] : [];
}

export function isRunning({ pid, started }: ProcessId): boolean {
  const stat = procStat(pid);
  return stat?.[19] === started && stat[0] !== "Z";
}

export function killAll(processes: ProcessId[]): void {
  for (const { pid } of processes.filter(isRunning)) {
    try {
      process.kill(pid, "SIGKILL");
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code !== "ESRCH") throw error;
    }
  }
}

/** Has a process that the test started killed, with its descendants, once the test's process is gone. */
export function guard(pid: number): void {
  tellJanitor(`pid ${pid} ${procStat(pid)?.[19] ?? "gone"}`);
}

/** Kills a process that the test started, with its descendants, when the owner ends. */
export function killAtEnd(owner: Owner, pid: number): void {
  const [root] = family(pid);
  guard(pid);
  defer(owner, () => root && isRunning(root) && killAll(family(pid)));
}
