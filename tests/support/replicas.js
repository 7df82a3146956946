// Two hosts with one interface, for the property test: the real one, and a model of it that can
// also stop a fetch anywhere and repeat a push.

import { Host } from "./host.ts";
import { Reference } from "./reference.ts";
import { attach } from "./remote.ts";
import { compareCursors, priorOf, START } from "./wire.ts";

export class RealReplica {
  constructor(daemon) {
    this.host = new Host(daemon.owner, daemon);
  }

  async edit({ changes }) {
    const { fs, daemon } = this.host;
    for (const [name, node] of changes) {
      const path = daemon.path(name);
      if (!node) await fs.rm(path, { recursive: true, force: true });
      else if (node.kind === "symlink") await fs.symlink(node.target, path);
      else if (node.kind === "dir") await fs.mkdir(path, { recursive: true });
      else await fs.writeFile(path, node.bytes, { mode: node.mode });
      if (node?.mode) await fs.chmod(path, node.mode);
    }
  }

  async connect() {
    await this.host.workspace.close();
    await this.host.fs.mkdir(this.host.daemon.mount, { recursive: true });
  }

  push() {
    return this.host.push();
  }

  async pull() {
    await this.host.pull();
    return true;
  }

  replay() {}

  tree() {
    return this.host.tree();
  }
}

export class ModelReplica {
  #files = new Reference();
  /** Every path that was ever here, with its latest entry. */
  #log = new Map();
  #pushed = 0;
  #lastBatch;

  constructor(daemon) {
    this.daemon = daemon;
  }

  edit({ changes }) {
    this.#files.apply({ changes });
    for (const [path, node] of changes) {
      const entry = this.#entryFor(path, node);
      // What was pulled keeps its time.
      this.#log.set(path, node?.mtime ? { ...entry, mtime: node.mtime } : entry);
    }
  }

  #entryFor(path, node) {
    if (!node) return this.remote.delete(path);
    if (node.kind === "file") return this.remote.file(path, node.bytes, node.mode);
    return node.kind === "dir" ? this.remote.dir(path, node.mode) : this.remote.symlink(path, node.target);
  }

  async connect() {
    if (this.remote) await this.remote.reconnect();
    else this.remote = await attach(this.daemon);
    const { currentRev, fetchCursor } = await this.remote.sync.watermarks();
    if (currentRev < this.remote.cursor.rev) this.remote.cursor = START;
    if (fetchCursor.rev < this.#pushed) [this.#pushed, this.#lastBatch] = [0, undefined];
  }

  async push() {
    const entries = [...this.#log.values()].filter(({ rev }) => rev > this.#pushed).sort(compareCursors);
    if (entries.length === 0) return;
    await this.remote.push(...entries);
    [this.#pushed, this.#lastBatch] = [this.remote.rev, entries];
  }

  /** As if the answer to the last push had been lost. */
  async replay() {
    if (!this.#lastBatch) return;
    await this.connect();
    await this.remote.upload(this.#lastBatch);
    await this.remote.commit(this.#lastBatch, this.#pushed);
  }

  /** Takes at most `limit` entries. Returns whether that was all of them. */
  async pull(limit = Number.POSITIVE_INFINITY) {
    const { remote } = this;
    const { stream, currentCursor } = await remote.sync.fetchChanges({ after: remote.cursor });
    const taken = [];
    for await (const entry of stream) if (taken.push(entry) === limit) break;
    await remote.download(taken);
    const [wasClean, firstRev] = [this.#pushed === remote.rev, remote.rev + 1];
    for (const entry of remote.inside(taken)) this.#receive(entry, firstRev);
    const complete = taken.length < limit;
    remote.cursor = complete ? currentCursor : { rev: taken.at(-1).rev, path: taken.at(-1).path };
    this.#lastBatch = undefined;
    // Otherwise the pulled entries go back with the next push.
    if (wasClean && remote.rev >= firstRev) {
      await remote.commit([]);
      this.#pushed = remote.rev;
    }
    return complete;
  }

  #receive(entry, firstRev) {
    const path = this.remote.name(entry);
    const { nodes } = this.#files;
    const remove = (root) => this.edit({ changes: this.#files.subtree(root).map((below) => [below, undefined]) });
    if (entry.kind === "delete") {
      const unpushed = (below) => this.#log.get(below).rev > this.#pushed && this.#log.get(below).rev < firstRev;
      if (!nodes.has(path)) return;
      if (entry.prior === priorOf(this.#log.get(path)) || !this.#files.subtree(path).some(unpushed)) remove(path);
      return;
    }
    for (const { index } of path.matchAll("/")) {
      const parent = path.slice(0, index);
      if (nodes.get(parent)?.kind !== "dir")
        this.edit({ changes: [[parent, { kind: "dir", mode: 0o755, mtime: entry.mtime }]] });
    }
    const node = { ...entry, bytes: entry.kind === "file" ? this.remote.content(entry) : undefined };
    const old = nodes.get(path);
    // Like the real host, it takes files with equal bytes to be equal.
    if (node.bytes ? old?.bytes?.equals(node.bytes) : old && priorOf(this.#log.get(path)) === priorOf(entry)) return;
    if (old?.kind !== node.kind) remove(path);
    this.edit({ changes: [[path, node]] });
  }

  tree() {
    return this.#files.tree();
  }
}
