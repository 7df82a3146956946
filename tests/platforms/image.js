// The container image of COMPUTERD_BIN, on a Debian 11 base, in each way that docs/deploy.md gives.
// Needs podman and crun, which needs cgroup v2. Without it, use `tests/platforms/run linux-6.1`.

import assert from "node:assert/strict";
import { copyFileSync } from "node:fs";
import { test } from "node:test";
import { connectMcp } from "../clients/mcp.js";
import { freePort } from "../support/confinement.ts";
import { BINARY, CHECKOUT, defer, needs, run, scratch, sh, startDaemon } from "../support/index.ts";
import { mainJob } from "../support/main-job.js";

const SLOW = { timeoutMs: 900_000 };
const HARDENED =
  "--read-only --tmpfs=/tmp:exec,mode=1777 --cap-drop=ALL --security-opt=no-new-privileges -v /workspace";
const CAPABILITIES = "CHOWN,DAC_OVERRIDE,FOWNER,FSETID,KILL,SETGID,SETPCAP,SETUID,SYS_ADMIN,SYS_NICE";
/** Each has the options, the backend, and whether privileges are separated. */
const RECIPES = {
  "the engine's defaults": ["", "shim", true],
  "with FUSE": ["--device=/dev/fuse --cap-add=SYS_ADMIN,SYS_NICE", "fuse", true],
  "as a user": ["--user=1000 --cap-drop=ALL", "shim", false],
  "compose.fuse.yaml": [`${HARDENED} -v /var/lib/computerd --device=/dev/fuse --cap-add=${CAPABILITIES}`, "fuse", true],
  "compose.shim.yaml": [`${HARDENED} -v /var/tmp --user=1000:1000 -e STATE_DIR=/var/tmp/computerd`, "shim", false],
};

test("the image", needs("root", "fuse", "podman", "crun"), async (t) => {
  const [store, context] = [scratch(t), scratch(t)];
  const podman = `podman --root=${store}/root --runroot=${store}/run --tmpdir=${store}/tmp --runtime=crun --cgroup-manager=cgroupfs --events-backend=none`;
  copyFileSync(BINARY, `${context}/computerd`);
  await sh(
    `tar -C "$(tests/platforms/debian-11)" -c . | ${podman} import -q - localhost/base
     ${podman} build -q --isolation=chroot --format=docker --build-arg BASE=localhost/base -t computerd -f packaging/container/Dockerfile ${context}`,
    { cwd: CHECKOUT, ...SLOW },
  );

  for (const [name, [options, kind, privsep]] of Object.entries(RECIPES)) {
    await t.test(name, async (t) => {
      defer(t, () => run(`${podman} rm -fv sandbox`.split(" ")));
      const settings =
        "-e RPC_CLIENT_SECRET -e PORT -e LISTEN_ADDR --ulimit=nofile=1024:4096 --ulimit=nproc=4096:4096 --no-healthcheck";
      const line = `${podman} run --name=sandbox --network=host --cgroups=disabled ${settings} ${options} computerd`;
      const daemon = await startDaemon(t, {
        secret: "secret",
        env: { PORT: `${await freePort()}` },
        command: line.split(/ +/),
      });
      daemon.mount = "/workspace";
      assert.partialDeepStrictEqual(await daemon.info(), { backend: { kind }, privsep });
      await mainJob(t, daemon, (pid) => sh(`${podman} exec sandbox kill -KILL ${pid}`));
      const mcp = await connectMcp(t, { options: {} }, {}, `${podman} exec -i sandbox computerd mcp`.split(" "));
      assert.match(await mcp.use("exec", { command: "git log --format=%s" }), /second\nfirst/);
      await mcp.client.close();
      await sh(`${podman} exec sandbox computerd health; ${podman} stop sandbox`);
      assert.equal((await daemon.exited).code, 143);
    });
  }
});
