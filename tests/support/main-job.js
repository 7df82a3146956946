// The job that has to work wherever the daemon is said to run.

import assert from "node:assert/strict";
import { Host } from "./host.ts";
import { until } from "./process.ts";

const GIT = "git -c user.name=test -c user.email=test@example.invalid";

/**
 * The real host pushes, a command that is not root runs git, every worker is killed, and the host pulls.
 * `kill` is for a daemon whose pids are not this process's.
 */
export async function mainJob(t, daemon, kill = (pid) => process.kill(pid, "SIGKILL")) {
  const { workers } = await daemon.info();
  for (const name of ["mountd", "rpcd"]) assert.ok(workers[name].protections.includes("seccomp"), name);

  const host = new Host(t, daemon);
  await host.write("src/note.txt", "hello\n");
  assert.notEqual(await host.sh(`git init -q; git add .; ${GIT} commit -qm first; id -u`), "0\n");
  for (const [name, { pid }] of Object.entries(workers)) {
    await kill(pid);
    await until(`a new ${name}`, async () => (await daemon.workerPid(name)) !== pid);
  }
  await host.write("src/note.txt", "again\n");
  const log = await host.sh(`tr a-z A-Z < src/note.txt > loud; ${GIT} commit -qam second; git log --format=%s`);
  assert.deepEqual([log, await host.read("loud")], ["second\nfirst\n", "AGAIN\n"]);
  await host.sh("rm src/note.txt");
  await assert.rejects(host.read("src/note.txt"), /ENOENT|no such/i);
  assert.doesNotMatch(daemon.log, /seccomp refused/);
  return host;
}
