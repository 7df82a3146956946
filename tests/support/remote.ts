// A host that a test drives call by call. It checks each answer against the protocol.

import assert from "node:assert/strict";
import { relative } from "node:path";
import type { Owner } from "./cleanup.ts";
import { type Client, connect } from "./client.ts";
import { type Daemon, type DaemonOptions, startDaemon } from "./daemon.ts";
import type { Cursor, Entry, SyncRpc, Window } from "./protocol.ts";
import { sha256 } from "./tree.ts";
import { CHUNK_BYTES, compareCursors, hex, objectsOf, START, streamOf } from "./wire.ts";

export const DIR = "<dir>";
export const DELETED = "<deleted>";
export const MTIME = 1_700_000_000_123;

export class Remote {
  readonly daemon: Daemon;
  client: Client;
  /** The last rev that this host gave out. */
  rev = 0;
  /** How far it has fetched. */
  cursor: Cursor = START;
  readonly objects = new Map<string, Uint8Array>();

  constructor(daemon: Daemon, client: Client) {
    this.daemon = daemon;
    this.client = client;
  }

  get sync(): SyncRpc {
    return this.client.sync;
  }

  async reconnect(): Promise<void> {
    this.client.close();
    this.client = await connect(this.daemon.owner, this.daemon);
    await this.sync.watermarks();
  }

  #next(path: string) {
    return { rev: ++this.rev, path: path.startsWith("/") ? path : this.daemon.path(path) };
  }

  /** An entry with the next rev. A relative path is in the workspace. */
  file(path: string, content: Uint8Array | string, mode = 0o644): Entry {
    const objects = objectsOf(content);
    for (const { hash, bytes } of objects) this.objects.set(hex(hash), bytes);
    const chunks = objects.map(({ hash, bytes }) => ({ hash, size: bytes.length }));
    return { kind: "file", ...this.#next(path), mode, mtime: MTIME, size: Buffer.byteLength(content), chunks };
  }

  dir(path: string, mode = 0o755): Entry {
    return { kind: "dir", ...this.#next(path), mode, mtime: MTIME };
  }

  symlink(path: string, target: string): Entry {
    return { kind: "symlink", ...this.#next(path), target, mode: 0o777, mtime: MTIME };
  }

  delete(path: string): Entry {
    return { kind: "delete", ...this.#next(path) };
  }

  /** A fetched entry, as a host sends it back when it could not acknowledge it. */
  echo(entry: Entry): Entry {
    return { ...entry, rev: ++this.rev };
  }

  /** Sends the chunks that the daemon does not promise. Returns how many those were. */
  async upload(entries: Entry[]): Promise<number> {
    const wanted = hashesIn(entries);
    const held = new Set((await this.sync.hasObjects(wanted)).map(hex));
    const missing = wanted.filter((hash) => !held.has(hex(hash)));
    if (missing.length > 0) await this.sync.pushObjects(streamOf(missing.map((hash) => this.object(hash))));
    return missing.length;
  }

  object(hash: Uint8Array) {
    const bytes = this.objects.get(hex(hash));
    assert(bytes, "the host lacks a chunk");
    return { hash, bytes };
  }

  /** The `push` call alone. */
  async commit(entries: Entry[], rev = this.rev) {
    const senderCursor = { rev, path: null };
    const answer = await this.sync.push({ senderRev: rev, senderCursor, changes: streamOf(entries) });
    assert.partialDeepStrictEqual(answer, { applied: entries.length, appliedPushCursor: senderCursor });
    return answer;
  }

  async push(...entries: Entry[]) {
    await this.upload(entries);
    return this.commit(entries);
  }

  /** One window's entries, without their chunks. Leaves the cursor alone. */
  async list(window: Window = {}) {
    const { after = this.cursor } = window;
    const { currentCursor, stream } = await this.sync.fetchChanges({ ...window, after });
    const entries = await Array.fromAsync(stream);
    let previous = after;
    for (const entry of entries) {
      assert(compareCursors(previous, entry) < 0, `${entry.path} at ${entry.rev} is out of order`);
      assert(compareCursors(entry, currentCursor) <= 0, `${entry.path} is past the window's end`);
      if (entry.kind === "file") assertChunked(entry);
      previous = entry;
    }
    return { entries, currentCursor };
  }

  /** Fetches the chunks that this host lacks. Returns how many those were. */
  async download(entries: Entry[]): Promise<number> {
    const missing = hashesIn(entries).filter((hash) => !this.objects.has(hex(hash)));
    if (missing.length === 0) return 0;
    assert.equal((await this.sync.hasObjects(missing)).length, missing.length, "an offered chunk is not held");
    for await (const { hash, bytes } of await this.sync.fetchObjects(missing)) {
      assert.equal(hex(sha256(bytes)), hex(hash), "a chunk does not match its hash");
      this.objects.set(hex(hash), bytes);
    }
    return missing.length;
  }

  /** What changed below the mount point since the last fetch. */
  async fetch(): Promise<Entry[]> {
    const { entries, currentCursor } = await this.list();
    await this.download(entries);
    this.cursor = currentCursor;
    return this.inside(entries);
  }

  /** Fetches until the daemon has seen its cursor past everything. */
  async catchUp(): Promise<void> {
    await this.fetch();
    await this.fetch();
  }

  /** A brand-new host in this one's place. Only one that has shown a cursor can be told from it. */
  async successor(): Promise<Remote> {
    await this.catchUp();
    return attach(this.daemon);
  }

  inside(entries: Entry[]): Entry[] {
    return entries.filter(({ path }) => path.startsWith(`${this.daemon.mount}/`));
  }

  name(entry: Entry): string {
    return relative(this.daemon.mount, entry.path);
  }

  content(entry: Entry): Buffer {
    assert(entry.kind === "file");
    return Buffer.concat(entry.chunks.map(({ hash }) => this.object(hash).bytes));
  }

  /** `fetch`, as an object from each path to its text, `DIR`, `DELETED` or `-> target`. */
  async changes(): Promise<Record<string, string>> {
    const show = (entry: Entry) => {
      if (entry.kind === "file") return this.content(entry).toString();
      if (entry.kind === "symlink") return `-> ${entry.target}`;
      return entry.kind === "dir" ? DIR : DELETED;
    };
    return Object.fromEntries((await this.fetch()).map((entry) => [this.name(entry), show(entry)]));
  }
}

export function hashesIn(entries: Entry[]): Uint8Array[] {
  const chunks = entries.flatMap((entry) => (entry.kind === "file" ? entry.chunks : []));
  return [...new Map(chunks.map(({ hash }) => [hex(hash), hash])).values()];
}

function assertChunked({ path, size, chunks }: Entry & { kind: "file" }): void {
  const count = Math.ceil(size / CHUNK_BYTES);
  const sizes = Array.from({ length: count }, (_, i) => Math.min(CHUNK_BYTES, size - i * CHUNK_BYTES));
  assert.deepEqual(
    chunks.map((chunk) => chunk.size),
    sizes,
    `the chunks of ${path}`,
  );
}

/** A brand-new host. */
export async function attach(daemon: Daemon): Promise<Remote> {
  return new Remote(daemon, await connect(daemon.owner, daemon));
}

export async function startWithRemote(owner: Owner, options: DaemonOptions) {
  const daemon = await startDaemon(owner, options);
  return { daemon, remote: await attach(daemon) };
}
