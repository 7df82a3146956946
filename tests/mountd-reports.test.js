// What mountd tells operators and callers: counts, metrics, log lines and refusals.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { needs, startDaemon, until } from "./support/index.ts";
import { startWithRemote } from "./support/remote.ts";
import { eachBackend, manyFiles } from "./support/workspaces.ts";

async function change(daemon, method, path, body) {
  const answer = await daemon.fetch(`/api/files/${path}`, { method, body });
  assert(answer.ok, await answer.text());
}

eachBackend((backend) => {
  const unsynced = async (daemon) => (await daemon.stats()).unsynced_changes;

  async function startInSync(t) {
    const daemon = await startDaemon(t, { backend, env: { MOUNT_IGNORE: "**/node_modules,/*.log" } });
    const host = new Host(t, daemon);
    await host.sh("mkdir node_modules d; echo old > d/edited; echo old > d/removed");
    await host.sh("true");
    assert.equal(await unsynced(daemon), 0);
    return { daemon, host };
  }

  /** Changes are noticed in order, so by the time that the last is counted, the others would be. */
  async function assertNoneCounted(daemon) {
    await daemon.sh("echo x > last");
    assert.equal(await until("a change to be counted", () => unsynced(daemon)), 1);
  }

  test("ignored paths do not count as unsynced", async (t) => {
    const { daemon } = await startInSync(t);
    await daemon.sh(`echo x > a.log; mkdir d/node_modules; cd node_modules; ${manyFiles(200)}`);
    await assertNoneCounted(daemon);
  });

  test("what the host pushes does not count as unsynced", async (t) => {
    const { daemon, host } = await startInSync(t);
    for (const path of ["d/edited", "d/new", "e/f/new"]) await host.write(path, "new");
    await host.remove("d/removed");
    await host.push();
    await assertNoneCounted(daemon);
  });

  test("a PUT that the workspace user may not make is refused in a whole sentence", needs("root"), async (t) => {
    const prepare = (daemon) => {
      daemon.makeTree();
      return daemon.sh("mkdir roots", { root: true });
    };
    const daemon = await startDaemon(t, { backend, prepare });
    const answer = await daemon.fetch("/api/files/roots/f", { method: "PUT", body: "x" });
    assert.equal(answer.status, 403);
    const { message } = await answer.json();
    assert.match(message, /roots\/f.*the workspace user/);
    assert.doesNotMatch(message, /\b(to|not)$/);
    assert.equal(await daemon.sh("ls -A . roots"), ".:\nroots\n\nroots:\n");
  });

  test("each push, fetch with changes, and write or delete over HTTP is one line of the log", async (t) => {
    const daemon = await startDaemon(t, { backend, env: { LOG_FORMAT: "json" } });
    const host = new Host(t, daemon);
    let seen = 0;
    /** A write of its own marks the end of what `action` logs. */
    async function logOf(action) {
      await action();
      const mark = `mark-${seen}`;
      await change(daemon, "PUT", `${mark}?kind=dir`);
      await until("the mark in the log", () => daemon.stdout.includes(mark) && daemon.stdout.endsWith("\n"));
      const lines = daemon.stdout.split("\n").filter((line) => line.includes('"worker":"mountd"'));
      const fresh = lines.slice(seen, -1);
      seen = lines.length;
      return fresh;
    }
    async function assertLogs(action, ...patterns) {
      const lines = await logOf(action);
      assert.equal(lines.length, patterns.length, `for ${action}, mountd logged:\n${lines.join("\n")}`);
      for (const [i, pattern] of patterns.entries()) assert.match(lines[i], pattern);
    }
    await logOf(() => host.sh("true"));
    await assertLogs(() => host.write("pushed", "x").then(() => host.push()), /push/);
    await assertLogs(() => host.sh("echo x > f").then(() => host.sh("true")), /fetch/);
    await assertLogs(() => host.pull().then(() => host.pull()), /fetch/);
    await assertLogs(() => change(daemon, "PUT", "written", "x"), /written/);
    await assertLogs(() => change(daemon, "PUT", "link?kind=symlink&target=f"), /link/);
    await assertLogs(() => change(daemon, "DELETE", "written"), /(delet|remov).*written/);
    await assertLogs(() => daemon.fetch("/api/files/f").then((answer) => answer.text()));
  });

  test("the metrics count the bytes of each direction, and conflicts", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    async function metrics() {
      const page = await (await daemon.fetch("/__computerd/metrics")).text();
      const figure = (name) => new RegExp(`^computerd_sync_${name}_total\\{.*\\} (\\d+)$`, "m").exec(page)?.[1];
      return ["pushed_bytes", "fetched_bytes", "conflicts"].map(figure).map(Number);
    }
    await remote.fetch();
    assert.deepEqual(await metrics(), [0, 0, 0]);
    await remote.push(remote.file("pushed", randomBytes(700_000)));
    assert.deepEqual(await metrics(), [700_000, 0, 0]);
    await daemon.sh("head -c 600000 /dev/urandom > fetched");
    await remote.fetch();
    assert.deepEqual(await metrics(), [700_000, 600_000, 0]);
    await daemon.sh("echo command > pushed");
    await remote.push(remote.file("pushed", "host"));
    assert.deepEqual(await metrics(), [700_004, 600_000, 1]);
  });
});
