// The shapes of the RPC interface.

export interface Cursor {
  rev: number;
  path: string | null;
}

export interface Chunk {
  hash: Uint8Array;
  size: number;
}

export interface StoredObject {
  hash: Uint8Array;
  bytes: Uint8Array;
}

export type Entry = { rev: number; path: string } & (
  | { kind: "file"; mode: number; mtime: number; size: number; chunks: Chunk[] }
  | { kind: "dir"; mode: number; mtime: number }
  | { kind: "symlink"; mode: number; mtime: number; target: string }
  | { kind: "delete"; prior?: string }
);

export interface Window {
  after?: Cursor;
  through?: Cursor;
  ignore?: string[];
}

export interface SyncRpc {
  watermarks(options?: { settle?: boolean }): Promise<{ currentRev: number; pushRev: number; fetchCursor: Cursor }>;
  hasObjects(hashes: Uint8Array[]): Promise<Uint8Array[]>;
  pushObjects(objects: ReadableStream<StoredObject>): Promise<void>;
  push(batch: {
    senderRev: number;
    senderCursor?: Cursor;
    changes: ReadableStream<Entry>;
  }): Promise<{ rev: number; applied: number; appliedPushCursor: Cursor }>;
  fetchChanges(
    window: Window,
  ): Promise<{ currentCursor: Cursor; appliedPushCursor: Cursor; stream: ReadableStream<Entry> }>;
  fetchObjects(hashes: Uint8Array[]): Promise<ReadableStream<StoredObject>>;
  readEntry(path: string): Promise<Entry | null>;
  fetchChangePack(request: Window & { maxEntries: number; maxBytes: number; generation: string }): Promise<{
    cursor: Cursor;
    drained: boolean;
    entryCount: number;
    appliedPushCursor: Cursor;
    stream: ReadableStream<Uint8Array>;
  }>;
  applyChangePack(pack: {
    generation: string;
    stream: ReadableStream<Uint8Array>;
  }): Promise<{ appliedPushCursor: Cursor; applied: number; entryCount: number }>;
}

export interface ExecRequest {
  source: string;
  id?: string;
  cwd?: string;
  env?: Record<string, string>;
  stdin?: Uint8Array;
  timeoutMs?: number;
}

export type ExecEvent = { id: string; seq: number } & (
  | { name: "stdout" | "stderr"; value: Uint8Array }
  | { name: "exit"; code: number }
);

export interface Execution {
  id: string;
  events: ReadableStream<ExecEvent>;
}

export interface ShellRpc {
  exec(request: ExecRequest): Promise<Execution>;
  getExec(request: { id: string; after?: number | "tail" }): Promise<Execution>;
  killExec(request: { id: string; signal?: string }): Promise<void>;
  disposeExec(request: { id: string }): Promise<void>;
}

export interface Root {
  sync: SyncRpc;
  shell: ShellRpc;
}
