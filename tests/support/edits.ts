// Random edits of a tree, on the host or in the sandbox, that start no process.
// An edit is plain data and fits any tree, so a list of them still runs when some are taken out.

import fs from "node:fs";
import { basename, dirname } from "node:path";
import type { Host } from "./host.ts";
import type { Random } from "./random.ts";
import type { Node, Reference } from "./reference.ts";
import { CHUNK_BYTES } from "./wire.ts";

export type Edit =
  | [verb: "write", path: string, word: string]
  | [verb: "mkdir" | "rm", path: string]
  | [verb: "ln", path: string, target: string]
  | [verb: "chmod", path: string, mode: string]
  | [verb: "mv", path: string, to: string];

/** No link has this name, since links to links could form a loop, below which the host cannot push a delete. */
const LINKED = "a";
/** Written out to a little over one chunk. */
const LONG = "long";

/** There are few paths and contents, so that they return to earlier versions. */
export function randomEdit(random: Random): Edit {
  const anyPath = () =>
    Array.from({ length: random.pick([1, 1, 2, 2, 2, 3]) }, () => random.pick(["a", "a", "b", "b", "c"])).join("/");
  const path = anyPath();
  const write: Edit = ["write", path, random.below(300) ? random.pick(["", "x", "y", "z"]) : LONG];
  return random.pick<Edit>([
    write,
    write,
    write,
    ["mkdir", path],
    ["rm", path],
    ["ln", path, random.pick([LINKED, `../${LINKED}`, "nowhere"])],
    ["chmod", path, random.pick(["700", "755"])],
    ["chmod", path, random.pick(["700", "755"])],
    ["mv", path, anyPath()],
    ["mv", path, anyPath()],
  ]);
}

/** One side's system calls, on absolute paths. */
interface Calls {
  put(path: string, node: Node): void;
  remove(path: string): void;
  chmod(path: string, mode: number): void;
  rename(path: string, to: string): void;
}

/** Edits one side, and with it the reference: the tree that the edits alone would give. */
export class Editor {
  readonly reference: Reference;
  readonly #root: string;
  readonly #calls: Calls;

  constructor(reference: Reference, root: string, calls: Calls) {
    this.reference = reference;
    this.#root = root;
    this.#calls = calls;
  }

  static onHost(reference: Reference, host: Host): Editor {
    const files = host.workspace.provider();
    files.mkdirSync(host.daemon.mount, { recursive: true });
    return new Editor(reference, host.daemon.mount, {
      put(path, node) {
        if (node.kind === "file") files.writeFileSync(path, node.bytes, { mode: node.mode });
        else if (node.kind === "dir") files.mkdirSync(path, { mode: node.mode });
        else files.symlinkSync(node.target, path);
      },
      // It is done by the time that it returns.
      remove: (path) => void host.fs.rm(path, { recursive: true }),
      chmod: (path, mode) => files.chmodSync(path, mode),
      rename: (path, to) => files.renameSync(path, to),
    });
  }

  static inSandbox(reference: Reference, root: string): Editor {
    const { uid, gid } = fs.statSync(root);
    process.umask(0o022);
    return new Editor(reference, root, {
      put(path, node) {
        if (node.kind === "file") fs.writeFileSync(path, node.bytes);
        else if (node.kind === "dir") fs.mkdirSync(path);
        else fs.symlinkSync(node.target, path);
        if (fs.lstatSync(path).uid !== uid) fs.lchownSync(path, uid, gid);
      },
      remove: (path) => fs.rmSync(path, { recursive: true }),
      chmod: fs.chmodSync,
      rename: fs.renameSync,
    });
  }

  /** Whatever is in the way is replaced. An edit of something that is not there does nothing. */
  apply(edit: Edit): void {
    const [verb, path] = edit;
    const old = this.reference.nodes.get(path);
    if (verb === "write") {
      const bytes = Buffer.alloc(edit[2] === LONG ? CHUNK_BYTES + 7 : edit[2].length, edit[2]);
      this.#put(path, { kind: "file", mode: old?.kind === "file" ? old.mode : 0o644, bytes });
    } else if (verb === "mkdir") this.#put(path, { kind: "dir", mode: 0o755 });
    else if (verb === "ln" && basename(path) !== LINKED) this.#put(path, { kind: "symlink", target: edit[2] });
    else if (verb === "rm") this.#remove(path);
    else if (verb === "mv" && old) this.#move(path, old, edit[2]);
    else if (verb === "chmod" && old && old.kind !== "symlink") {
      const mode = Number.parseInt(edit[2], 8);
      this.#calls.chmod(`${this.#root}/${path}`, mode);
      this.reference.nodes.set(path, { ...old, mode });
    }
  }

  #put(path: string, node: Node): void {
    this.#makeWay(path, (old) => old.kind === "file" && node.kind === "file");
    this.#calls.put(`${this.#root}/${path}`, node);
    this.reference.nodes.set(path, node);
  }

  #move(path: string, node: Node, to: string): void {
    if (`${to}/`.startsWith(`${path}/`) || path.startsWith(`${to}/`)) return;
    if (node.kind === "symlink" && basename(to) === LINKED) return;
    this.#makeWay(to, (old) => old.kind !== "dir" && node.kind !== "dir");
    this.#calls.rename(`${this.#root}/${path}`, `${this.#root}/${to}`);
    const { nodes } = this.reference;
    for (const below of this.reference.subtree(path)) {
      nodes.set(to + below.slice(path.length), nodes.get(below) as Node);
      nodes.delete(below);
    }
  }

  #makeWay(path: string, mayStay: (old: Node) => boolean): void {
    const [parent, old] = [dirname(path), this.reference.nodes.get(path)];
    if (parent !== "." && this.reference.nodes.get(parent)?.kind !== "dir") this.apply(["mkdir", parent]);
    if (old && !mayStay(old)) this.#remove(path);
  }

  #remove(path: string): void {
    if (this.reference.nodes.has(path)) this.#calls.remove(`${this.#root}/${path}`);
    for (const below of this.reference.subtree(path)) this.reference.nodes.delete(below);
  }
}
