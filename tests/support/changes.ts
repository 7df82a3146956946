// A listener on `/api/changes`.

import assert from "node:assert/strict";
import { once } from "node:events";
import { get, type IncomingMessage } from "node:http";
import { createInterface } from "node:readline";
import { defer } from "./cleanup.ts";
import type { Daemon } from "./daemon.ts";
import { until } from "./process.ts";

export class ChangeListener {
  /** The latest kind of each path that was reported; null for a deleted one. */
  readonly kinds = new Map<string, string | null>();
  cursor?: number;
  readonly close: () => void;

  constructor(response: IncomingMessage) {
    this.close = () => response.destroy();
    const lines = createInterface(response);
    // A daemon that is killed cuts the stream.
    lines.on("error", () => {});
    lines.on("line", (line) => {
      const { cursor = this.cursor, paths = [] } = line.startsWith("data:") ? JSON.parse(line.slice(5)) : {};
      for (const { path, kind } of paths) this.kinds.set(path, kind);
      this.cursor = cursor;
    });
  }

  /** Waits until `path` is reported, and forgets that it was. */
  async hear(path: string): Promise<void> {
    await until(`a change of ${path}`, () => this.kinds.delete(path));
  }
}

/** Returns once the first event has come. */
export async function listenToChanges(daemon: Daemon, after?: number): Promise<ChangeListener> {
  const query = after === undefined ? "" : `?after=${after}`;
  const request = get(`${daemon.url}/api/changes${query}`, { headers: daemon.headers, agent: false });
  defer(daemon.owner, () => request.destroy());
  const [response] = await once(request, "response");
  request.on("error", () => {});
  assert.equal(response.statusCode, 200);
  const listener = new ChangeListener(response);
  await until("the first event", () => listener.cursor !== undefined);
  return listener;
}
