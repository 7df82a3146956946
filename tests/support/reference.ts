// A tree that is plainly right, and random operations on it.

import { basename } from "node:path";
import type { Random } from "./random.ts";
import { describeNode, type Tree } from "./tree.ts";
import { CHUNK_BYTES } from "./wire.ts";

export type Node =
  { kind: "file"; mode: number; bytes: Buffer } | { kind: "dir"; mode: number } | { kind: "symlink"; target: string };

export interface Operation {
  /** How a command does it. */
  shell: string;
  /** The paths that it changes, parents first, each with its new node or none. */
  changes: [string, Node | undefined][];
}

const NAMES = ["a", "b", "c"];
const AREAS = ["p", "q", "r", "s"];
const LINK_TARGETS = ["a", "p", "../a", "../p"];
const SIZES = [0, 1, 5, 5, 5, 5000, CHUNK_BYTES, CHUNK_BYTES + 7];

export class Reference {
  readonly nodes = new Map<string, Node>();

  /** A path and everything below it, parents first. */
  subtree(root: string): string[] {
    return [...this.nodes.keys()].filter((path) => path === root || path.startsWith(`${root}/`)).sort();
  }

  apply({ changes }: Pick<Operation, "changes">): void {
    for (const [path, node] of changes) {
      if (node) this.nodes.set(path, node);
      else this.nodes.delete(path);
    }
  }

  tree(): Tree {
    const describe = (node: Node) => {
      if (node.kind === "file") return describeNode.file(node.mode, node.bytes);
      return node.kind === "dir" ? describeNode.dir(node.mode) : describeNode.symlink(node.target);
    };
    return new Map([...this.nodes].map(([path, node]) => [path, describe(node)]));
  }

  /** A name in a directory that exists. There are few names, so they are used again and again. */
  #path(random: Random): string {
    let path = random.pick(AREAS);
    while (this.nodes.get(path)?.kind === "dir" && path.length < 7 && random.below(5) > 0)
      path += `/${random.pick(NAMES)}`;
    return path;
  }

  #removal(path: string): Operation["changes"] {
    return this.subtree(path).map((below) => [below, undefined]);
  }

  #replace(path: string, shell: string, node: Node): Operation {
    return { shell: `rm -rf ${path}; ${shell}`, changes: [...this.#removal(path), [path, node]] };
  }

  /** Something that can be done to the tree as it is. It is not applied. */
  propose(random: Random): Operation {
    const operation = this.#anyOperation(random);
    // Links to links could form a loop, and the real host cannot push a delete from below one.
    const mayLoop = operation.changes.some(
      ([path, node]) => node?.kind === "symlink" && LINK_TARGETS.includes(basename(path)),
    );
    return mayLoop ? this.propose(random) : operation;
  }

  #anyOperation(random: Random): Operation {
    const path = this.#path(random);
    const node = this.nodes.get(path);
    // There are few contents too, so that files return to earlier versions and share chunks.
    const [word, size] = [`w${random.below(6)}`, random.pick(SIZES)];
    const [produce, bytes] = [`yes ${word} | head -c ${size}`, Buffer.alloc(size, `${word}\n`)];
    const choice = random.below(12);

    if (node?.kind === "file" && choice < 5) {
      const [shell, edited] = random.pick<[string, Buffer]>([
        [`${produce} > ${path}`, bytes],
        [`${produce} >> ${path}`, Buffer.concat([node.bytes, bytes])],
        [`${produce} 1<> ${path}`, Buffer.concat([bytes, node.bytes.subarray(size)])],
        [`truncate -s ${size} ${path}`, Buffer.concat([node.bytes, Buffer.alloc(size)]).subarray(0, size)],
      ]);
      return { shell, changes: [[path, { ...node, bytes: edited }]] };
    }
    if (node && node.kind !== "symlink" && choice === 5) {
      const mode = random.pick(node.kind === "dir" ? [0o700, 0o755] : [0o600, 0o644, 0o755]);
      return { shell: `chmod ${mode.toString(8)} ${path}`, changes: [[path, { ...node, mode }]] };
    }
    if (node && choice === 6) return { shell: `rm -r ${path}`, changes: this.#removal(path) };
    const target = this.#path(random);
    if (node && choice < 9 && !`${target}/`.startsWith(`${path}/`) && !path.startsWith(`${target}/`)) {
      const overwrites = node.kind === "file" && this.nodes.get(target)?.kind !== "dir";
      const moved = this.subtree(path).map((old): [string, Node?] => [
        target + old.slice(path.length),
        this.nodes.get(old),
      ]);
      return {
        shell: `${overwrites ? "" : `rm -rf ${target}; `}mv -T ${path} ${target}`,
        changes: [...this.#removal(target), ...this.#removal(path), ...(moved as Operation["changes"])],
      };
    }
    const kind = random.below(8);
    if (kind === 0) {
      const link = random.pick(LINK_TARGETS);
      return this.#replace(path, `ln -s ${link} ${path}`, { kind: "symlink", target: link });
    }
    if (kind < 4) return this.#replace(path, `mkdir ${path}`, { kind: "dir", mode: 0o755 });
    return this.#replace(path, `${produce} > ${path}`, { kind: "file", mode: 0o644, bytes });
  }
}
