// Facts about live processes and mounts, and the settings that containers run under.

import { once } from "node:events";
import { readdirSync, readFileSync, readlinkSync } from "node:fs";
import { type AddressInfo, createServer } from "node:net";
import type { Daemon, WorkerName } from "./daemon.ts";

export const WORKERS: WorkerName[] = ["mountd", "execd", "rpcd"];

const DOCKER_DEFAULTS =
  "chown dac_override fsetid fowner mknod net_raw setgid setuid setfcap setpcap net_bind_service sys_chroot kill audit_write";

/** A wrapper that leaves root only these capabilities. */
export function withCapabilities(...names: string[]): string[] {
  return ["setpriv", `--bounding-set=${["-all", ...names.map((name) => `+${name}`)].join(",")}`];
}

export function likeDocker(...added: string[]): string[] {
  return withCapabilities(...DOCKER_DEFAULTS.split(" "), ...added);
}

/** The lines of /proc/PID/status, with single spaces. */
export function processStatus(pid: number | string): Record<string, string> {
  return parseStatus(readFileSync(`/proc/${pid}/status`, "utf8"));
}

export function parseStatus(text: string): Record<string, string> {
  const lines = text.split("\n").map((line) => line.split(/:(.*)/));
  return Object.fromEntries(lines.map(([name, value = ""]) => [name, value.trim().replace(/\s+/g, " ")]));
}

/** What each of a process's descriptors leads to. */
export function descriptors(pid: number): string[] {
  return readdirSync(`/proc/${pid}/fd`).flatMap((fd) => {
    try {
      return [readlinkSync(`/proc/${pid}/fd/${fd}`)];
    } catch {
      return [];
    }
  });
}

/** The lines of the mount table for the daemon's mount point. */
export function mountsOf(daemon: Daemon): string[] {
  const lines = readFileSync("/proc/self/mounts", "utf8").split("\n");
  return lines.filter((line) => line.split(" ")[1] === daemon.mount.replaceAll(" ", "\\040"));
}

/** For a start whose port has to be known beforehand. */
export async function freePort(): Promise<number> {
  const probe = createServer().listen(0, "127.0.0.1");
  await once(probe, "listening");
  const { port } = probe.address() as AddressInfo;
  await once(probe.close(), "close");
  return port;
}
