// The main job with an Arm COMPUTERD_BIN, on Debian 12's Arm kernel in QEMU. The host runs outside.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { writeFileSync } from "node:fs";
import { test } from "node:test";
import { freePort } from "../support/confinement.ts";
import { BINARY, CHECKOUT, Daemon, killAtEnd, needs, scratch, sh, until } from "../support/index.ts";
import { mainJob } from "../support/main-job.js";

const SLOW = { timeoutMs: 900_000 };
const unpack = async (packages) =>
  (await sh(`${CHECKOUT}/tests/platforms/unpack bookworm:arm64 ${packages}`, SLOW)).trim();

// The console is left to a shell.
const INIT = `#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc none /proc; mount -t sysfs none /sys; mount -t devtmpfs none /dev
for module in virtio virtio_ring virtio_mmio failover net_failover virtio_net fuse; do insmod /$module.ko; done
ip link set lo up; ip link set eth0 up; ip address add 10.0.2.15/24 dev eth0
export PATH=/bin:/usr/bin RPC_CLIENT_SECRET=secret HEARTBEAT_TIMEOUT_MS=600000
PORT=80 FUSE_MOUNT=fuse MOUNT_POINT=/fuse computerd &
PORT=81 FUSE_MOUNT=shim MOUNT_POINT=/shim computerd &
exec sh`;

test("on 64-bit Arm", needs("qemu-system-aarch64", "cpio"), async (t) => {
  const programs = await unpack("busybox-static git libc6 zlib1g libpcre2-8-0");
  const kernel = await unpack("'?reverse-depends(?exact-name(linux-image-cloud-arm64))'");
  const dir = scratch(t);
  await sh(
    `cp -a ${programs} root; chmod 755 root; cd root; rm -r usr/share; mkdir -p proc sys dev; mkdir -m 1777 tmp
    find ${kernel}/ -regex '.*/\\(virtio\\(_ring\\|_mmio\\|_net\\)?\\|.*failover\\|fuse\\).ko' -exec cp {} . ';'
    cp ${BINARY} bin/computerd`,
    { cwd: dir },
  );
  writeFileSync(`${dir}/root/init`, INIT, { mode: 0o755 });
  await sh(`cp ${kernel}/boot/vmlinuz-* ../kernel; find . | cpio -o -H newc > ../initrd`, { cwd: `${dir}/root` });

  const ports = { fuse: await freePort(), shim: await freePort() };
  const forwards = `hostfwd=tcp:127.0.0.1:${ports.fuse}-:80,hostfwd=tcp:127.0.0.1:${ports.shim}-:81`;
  const options = `-M virt -cpu cortex-a57 -m 1G -nodefaults -display none -serial stdio -kernel kernel -initrd initrd
    -netdev user,id=net,restrict=on,${forwards} -device virtio-net-device,netdev=net -append quiet`;
  const qemu = spawn("qemu-system-aarch64", options.split(/\s+/), { cwd: dir, stdio: ["pipe", "pipe", "inherit"] });
  killAtEnd(t, qemu.pid);
  let log = "";
  qemu.stdout.on("data", (text) => {
    log += text;
  });

  for (const [kind, port] of Object.entries(ports)) {
    await t.test(kind, async (t) => {
      t.after(() => t.passed || console.error(log));
      await until("the daemon to listen", () => log.includes(`mount=/${kind} backend=${kind}`), 300_000);
      const daemon = Object.assign(new Daemon(t, { secret: "secret" }), { port, mount: `/${kind}` });
      const host = await mainJob(t, daemon, (pid) => qemu.stdin.write(`kill -KILL ${pid}\n`));
      assert.equal(await host.sh("uname -m"), "aarch64\n");
      assert.doesNotMatch(log, /seccomp refused/);
    });
  }
});
