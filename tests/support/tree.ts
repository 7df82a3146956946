// Trees as maps from relative paths to one-line descriptions, so that any two can be compared.

import assert from "node:assert/strict";
import { createHash } from "node:crypto";
import { lstatSync, readdirSync, readFileSync, readlinkSync } from "node:fs";
import type { Daemon } from "./daemon.ts";

export type Tree = Map<string, string>;

export const sha256 = (bytes: Uint8Array | string): Buffer => createHash("sha256").update(bytes).digest();

const octal = (mode: number) => (mode & 0o7777).toString(8);

export const describeNode = {
  file: (mode: number, bytes: Uint8Array | string) => `file ${octal(mode)} ${sha256(bytes).toString("hex")}`,
  dir: (mode: number) => `dir ${octal(mode)}`,
  symlink: (target: string) => `symlink ${target}`,
};

/** What commands see in the workspace, apart from the kinds of file that sync cannot carry. */
export async function workspaceTree(daemon: Daemon): Promise<Tree> {
  const [listing, sums] = await Promise.all([
    daemon.sh(String.raw`find . -mindepth 1 -printf '%y %m %P\0%l\0'`, { root: true }),
    daemon.sh("find . -type f -exec sha256sum -z {} +", { root: true }),
  ]);
  const hashes = new Map(sums.split("\0").map((line) => [line.slice("  ./".length + 64), line.slice(0, 64)]));
  const tree: Tree = new Map();
  for (const [, type, mode, path, target] of listing.matchAll(/(.) (\d+) ([^\0]*)\0([^\0]*)\0/g)) {
    if (type === "f") tree.set(path, `file ${mode} ${hashes.get(path)}`);
    if (type === "d") tree.set(path, `dir ${mode}`);
    if (type === "l") tree.set(path, describeNode.symlink(target));
  }
  return tree;
}

export function assertSameTree(actual: Tree, expected: Tree, what = "the trees differ"): void {
  const differences = [...new Set([...actual.keys(), ...expected.keys()])]
    .filter((path) => actual.get(path) !== expected.get(path))
    .sort()
    .map((path) => `  ${path}: ${actual.get(path) ?? "missing"}, expected ${expected.get(path) ?? "nothing"}`);
  if (differences.length > 0)
    assert.fail(`${what} at ${differences.length} paths:\n${differences.slice(0, 20).join("\n")}`);
}

/** Reads a tree in this process, which is quick, and hangs on a dead mount. */
export function localTree(root: string, dir = "", tree: Tree = new Map()): Tree {
  for (const entry of readdirSync(`${root}/${dir}`, { withFileTypes: true })) {
    const [name, path] = [dir + entry.name, `${root}/${dir}${entry.name}`];
    if (entry.isSymbolicLink()) tree.set(name, describeNode.symlink(readlinkSync(path)));
    else if (entry.isFile()) tree.set(name, describeNode.file(lstatSync(path).mode, readFileSync(path)));
    else localTree(root, `${name}/`, tree.set(name, describeNode.dir(lstatSync(path).mode)));
  }
  return tree;
}
