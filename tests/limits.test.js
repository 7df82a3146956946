// What a job reports of itself, and its limits. Those are tried in guest kernels, with cgroup v1 and v2.

import assert from "node:assert/strict";
import { test } from "node:test";
import { OLD_KERNEL, runGuest } from "./support/guest.ts";
import { Daemon, needs, startDaemon } from "./support/index.ts";
import { MIB } from "./support/usage.ts";

const post = (daemon, job, query = "") =>
  daemon.fetch(`/api/jobs${query}`, {
    method: "POST",
    headers: { "content-type": "application/json" },
    body: JSON.stringify(job),
  });

test("an ended job reports its time and memory, children included", needs("python3"), async (t) => {
  const daemon = await startDaemon(t);
  const exitOf = async (id, source) => {
    await (await post(daemon, { id, source }, "?follow=output")).text();
    return (await (await daemon.fetch(`/api/jobs/${id}`)).json()).exit;
  };
  const program = "import time; held = b'x' * (100 << 20)\nwhile time.process_time() < 0.3: pass";
  const busy = await exitOf("busy", `python3 -c "${program}"; true`);
  assert.ok(busy.cpuMs >= 290 && busy.wallMs >= 290 && busy.peakMemoryBytes > 100 * MIB, JSON.stringify(busy));
  const idle = await exitOf("idle", "sleep 1");
  assert.ok(idle.wallMs >= 1000 && idle.cpuMs < 290 && idle.peakMemoryBytes < 20 * MIB, JSON.stringify(idle));
});

// The daemon shares the test's cgroup, so it has none to divide.
test("a limit that cannot be enforced is refused", async (t) => {
  const response = await post(await startDaemon(t), { source: "true", limits: { processes: 5 } });
  assert.equal(response.status, 409);
  assert.match(await response.text(), /the process limit cannot be enforced: .*cgroup/);

  const daemon = new Daemon(t, { env: { EXEC_MEMORY_MAX: "1g" } });
  daemon.spawn();
  assert.equal((await daemon.exited).code, 1);
  assert.match(daemon.stderr, /EXEC_MEMORY_MAX=1073741824: cannot be enforced: .*cgroup/);
});

const GUEST = process.arch === "x64" ? needs("root", "linux.uml", OLD_KERNEL) : { skip: "needs amd64" };

for (const version of ["v1", "v2"])
  test(`with a delegated cgroup ${version}`, GUEST, async (t) => {
    const weight = (value) => (version === "v1" ? Math.floor(value * 10.24) : value);
    const reports = {};
    const stdout = await runGuest(
      t,
      version === "v1" ? OLD_KERNEL : "linux.uml",
      "limits-guest.sh",
      `VERSION=${version}`,
    );
    for (const [, name, json] of stdout.matchAll(/^report (\w+) (.+)/gm)) reports[name] = JSON.parse(json);
    assert.ok(reports.shared, stdout);

    await t.test("a job past its memory limit dies whole, and says why", () => {
      const { reason, code, peakMemoryBytes } = reports.hog.job.exit;
      assert.deepEqual([reason, code], ["memory", 137]);
      assert.ok(peakMemoryBytes > 30 * MIB && peakMemoryBytes < 34 * MIB, String(peakMemoryBytes));
      const modest = reports.modest.job.exit;
      assert.deepEqual([reports.modest.output, modest.reason], ["20000000 ", "exit"]);
      assert.ok(modest.peakMemoryBytes > 19 * MIB && modest.cpuMs > 0, JSON.stringify(modest));
    });

    await t.test("the process limit and the CPU weight are set, and a job cannot lift them", () => {
      assert.deepEqual(
        [reports.forks.output, reports.weight.output, reports.escape.output],
        ["1 2 3 ", `${weight(7)} `, "no no "],
      );
      assert.equal(reports.unlimited.output, `/plain/jobs/shared ${weight(100)} `);
      assert.match(reports.invalid.output, /the memory limit must be from 1048576/);
      assert.equal(reports.tidy, true);
    });

    await t.test("a job's limits are laid over the daemon's", () => {
      assert.equal(reports.defaults.output, `${48 * MIB} 60 ${weight(20)} `);
    });

    await t.test("when the daemon's own cgroup is full, only the largest job dies", () => {
      assert.deepEqual([reports.crowder.job.exit.reason, reports.bystander.state], ["memory", "running"]);
      if (version === "v2")
        assert.match(reports.pod, /^warn +memory +.*take the daemon with it.*pod has memory.oom.group=1/);
    });

    await t.test("with no process to spare, a start is refused and a kill works", () => {
      assert.match(JSON.stringify(reports.exhausted), /cannot create a process/);
      assert.match(JSON.stringify(reports.killed), /SIGKILL/);
    });

    await t.test("a cgroup that holds other processes is left alone", () => {
      assert.match(reports.shared.output, /shares the cgroup/);
    });
  });
