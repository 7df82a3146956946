// A daemon with its job API and its command line at hand.

import assert from "node:assert/strict";
import { procStat, run, sh, startDaemon, until } from "./index.ts";

export const isAlive = (pid) => ![undefined, "Z"].includes(procStat(pid)?.[0]);
export const parentOf = (pid) => Number(procStat(pid)[1]);

/** A `prepare` that puts the state on a small disk of its own. */
export const stateOnTmpfs =
  (options) =>
  ({ stateDir }) =>
    sh(`mkdir ${stateDir}; mount -t tmpfs -o ${options},mode=755 none ${stateDir}`);

export async function startWithJobs(t, options) {
  const daemon = await startDaemon(t, options);
  const send = (method, path, body) =>
    daemon.fetch(`/api/jobs${path}`, { method, body: typeof body === "object" ? JSON.stringify(body) : body });
  const ok = async (...args) => {
    const answer = await send(...args);
    if (!answer.ok) assert.fail(`${args[0]} ${args[1]}: ${answer.status} ${await answer.text()}`);
    return answer;
  };
  const inspect = async (id) => (await ok("GET", `/${id}`)).json();
  const begin = async (job) => (await ok("POST", "", job)).json();
  const ended = (id) => until(`the end of ${id}`, () => inspect(id).then((job) => job.exit && job), 20_000);
  return {
    ...{ daemon, send, ok, inspect, begin, ended },
    list: async () => (await (await ok("GET", "")).json()).jobs,
    output: async (id, query = "") => (await ok("GET", `/${id}/output${query}`)).text(),
    /** Runs a job to its end with nobody following it. */
    complete: async (job) => ended((await begin(job)).id),
    cli: (...args) => run(["computerd", ...args], { env: { PATH: daemon.env.PATH, PORT: String(daemon.port) } }),
  };
}
