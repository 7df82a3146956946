// A daemon with its snapshot API and its command line at hand.

import assert from "node:assert/strict";
import { dirname, join } from "node:path";
import { succeeded } from "./index.ts";
import { startWithJobs } from "./job-api.js";
import { indexFile } from "./workspaces.ts";

export const snapshotsDir = (daemon) => join(dirname(indexFile(daemon)), "snapshots");

export async function startWithSnapshots(t, options) {
  const jobs = await startWithJobs(t, options);
  const { daemon, cli } = jobs;
  const post = async (path, body) => {
    const answer = await daemon.fetch(`/api${path}`, { method: "POST", body: JSON.stringify(body) });
    return { status: answer.status, ...(await answer.json()) };
  };
  const snapshots = async () => (await (await daemon.fetch("/api/snapshots")).json()).snapshots;
  return {
    ...{ ...jobs, post, snapshots },
    /** A command that has to succeed. Returns what it printed. */
    say: async (...args) => succeeded(args.join(" "), await cli(...args)),
    /** A command that has to fail with this message. */
    async refuses(pattern, ...args) {
      const { code, stderr } = await cli(...args);
      assert.match(stderr, pattern);
      assert.notEqual(code, 0);
    },
    /** Runs an undoable job, and returns what it changed. */
    async undoable(id, source) {
      const { exit } = await jobs.complete({ id, source, undoable: true });
      assert.equal(exit.code, 0, await jobs.output(id));
      return exit.changes;
    },
  };
}
