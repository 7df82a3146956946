// Runs beside the installed package: see ./package. Its root is this checkout's machine, and PID 1's the guest.

import assert from "node:assert/strict";
import { test } from "node:test";
import { processStatus } from "../support/confinement.ts";
import { Daemon, run, sh, until } from "../support/index.ts";
import { mainJob } from "../support/main-job.js";

const guest = (source) => sh(`chroot /proc/1/root sh -ec '${source}'`);
const property = async (name) => (await guest(`systemctl show computerd -P ${name}`)).trim();

test("the package under systemd", async (t) => {
  const daemon = new Daemon(t, { secret: (await guest("cat /etc/computerd/secret")).trim() });
  Object.assign(daemon, { port: 45678, mount: "/workspace" });

  await t.test("it is started with its secret, FUSE, and the unit's capabilities", async () => {
    assert.equal(await property("ActiveState"), "active");
    assert.equal((await fetch(`${daemon.url}/__computerd/info`)).status, 401);
    assert.partialDeepStrictEqual(await daemon.info(), { backend: { kind: "fuse" }, privsep: true });
    // DAC_OVERRIDE, KILL, SETGID, SETUID, SETPCAP, SYS_ADMIN and SYS_NICE
    assert.equal(processStatus(await property("MainPID")).CapPrm, "0000000000a001e2");
  });

  await t.test("the main job works", (t) => mainJob(t, daemon));

  await t.test("Delegate=yes gives jobs their limits, also after a reload of systemd", async () => {
    await guest("systemctl daemon-reload");
    const limits = { memoryBytes: 32 << 20, processes: 20, cpuWeight: 50 };
    const body = JSON.stringify({ id: "hog", limits, source: "head -c 200M /dev/zero | tail; sleep 600" });
    const answer = await daemon.fetch("/api/jobs?follow=output", { method: "POST", body });
    assert.ok(answer.ok, await answer.text());
    assert.equal((await (await daemon.fetch("/api/jobs/hog")).json()).exit.reason, "memory");
  });

  await t.test("a killed supervisor is started again", async () => {
    process.kill(Number(await property("MainPID")), "SIGKILL");
    await until("a restart", async () => (await property("NRestarts")) !== "0" && (await daemon.info()));
    assert.equal(await guest("cat /workspace/loud"), "AGAIN\n");
  });

  await t.test("a purge stops it, and keeps the workspace", async () => {
    await guest("dpkg --purge computerd; ! grep computerd /proc/mounts");
    assert.equal((await run(["pgrep", "-f", "^(/usr/bin/)?computerd"])).stdout, "");
    assert.equal(await guest("cat /workspace/loud; test ! -e /etc/computerd/secret"), "AGAIN\n");
  });
});
