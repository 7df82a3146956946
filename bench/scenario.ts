// What a module in scenarios/ exports by default: a list of these.

import type { Owner } from "../tests/support/cleanup.ts";

export const COLUMNS = ["disk", "fuse", "shim", "peer"] as const;
/** `disk` is the same work done locally, with no daemon. */
export type Column = (typeof COLUMNS)[number];

export interface Row {
  title: string;
  /** Default: ms. Less is always better. */
  unit?: "ms" | "MiB";
  /** These hold for FUSE, or for the shim in a scenario without FUSE. */
  goal?: {
    /** At least this many times better than the peer. */
    peer?: number;
    /** At most this many times the disk. */
    disk?: number;
    /** The shim: at most this many times the disk. */
    shim?: number;
    /** At most this figure. */
    limit?: number;
  };
}

/** One measurement of one column. What it starts ends with it. */
export interface Round extends Owner {
  column: Column;
  /** The command line of the peer daemon. */
  peer: string[];
  /** An amount of work, times `--scale`. */
  scaled(amount: number): number;
  /** Whether this row was asked for. Work that only other rows need can be left out. */
  wants(row: string): boolean;
  /** Makes something once for the whole run, in a directory that every user can read, and returns that. */
  fixture(name: string, make: (dir: string) => unknown): Promise<string>;
}

export interface Scenario {
  name: string;
  columns: readonly Column[];
  /** By the name that selects them. */
  rows: Record<string, Row>;
  /** Runs only when named, or with `--heavy`. */
  heavy?: boolean;
  /** Replaces the default of `--rounds`. */
  rounds?: number;
  /** Names a peer that the scenario starts itself, in place of `--peer`. */
  ownPeer?: string;
  /** Does the work, throws if a result is wrong, and returns a figure for each row that it measured. */
  measure(round: Round): Promise<Record<string, number>>;
}

export function median(samples: number[]): number {
  const sorted = samples.toSorted((a, b) => a - b);
  return (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2;
}

/** How long `action` takes, in ms. */
export async function timed(action: () => unknown): Promise<number> {
  const began = performance.now();
  await action();
  return performance.now() - began;
}

export async function repeat(count: number, measure: (index: number) => Promise<number>): Promise<number[]> {
  const samples = [];
  for (let index = 0; index < count; index++) samples.push(await measure(index));
  return samples;
}
