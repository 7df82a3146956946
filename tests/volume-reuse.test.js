// A file is deleted beneath the mount while a command holds it open, and the disk reuses its inode number.

import assert from "node:assert/strict";
import { closeSync, openSync, readFileSync, statSync } from "node:fs";
import { describe, test } from "node:test";
import { defer } from "./support/cleanup.ts";
import { needs, sh, startDaemon, until } from "./support/index.ts";
import { background, mountAt, ownDisk } from "./support/workspaces.ts";

/** Each returns a directory to hold the workspace. */
const VOLUMES = {
  ext4: ownDisk,
  async "ext4 without birth times"(daemon) {
    return ownDisk(daemon, "-I 128");
  },
  async overlayfs(daemon) {
    const disk = await ownDisk(daemon);
    await sh("mkdir lower upper work", { cwd: disk });
    await mountAt(
      `${daemon.dir}/merged`,
      `-t overlay -o lowerdir=${disk}/lower,upperdir=${disk}/upper,workdir=${disk}/work none`,
    );
    return `${daemon.dir}/merged`;
  },
  async tmpfs(daemon) {
    await mountAt(`${daemon.dir}/memory`, "-t tmpfs -o mode=755 none");
    return `${daemon.dir}/memory`;
  },
};

for (const [name, make] of Object.entries(VOLUMES)) {
  describe(name, needs("root", "fuse", "mkfs.ext4"), () => {
    for (const newcomer of name.includes("without") ? ["other"] : ["other", "log"]) {
      test(`a descriptor of a deleted "log" does not reach a new "${newcomer}"`, async (t) => {
        let tree;
        const daemon = await startDaemon(t, {
          backend: "fuse",
          async prepare(daemon) {
            daemon.mount = `${await make(daemon)}/workspace`;
            daemon.makeTree();
            tree = openSync(daemon.mount, "r");
            defer(t, () => closeSync(tree));
          },
        });
        const beneath = `/proc/${process.pid}/fd/${tree}`;
        const write = (name, text) => sh(`echo ${text} > ${beneath}/${name}; chown 41000 ${beneath}/${name}`);
        await write("log", "old");
        await daemon.fetch("/__computerd/checkpoint", { method: "POST" });
        const inode = statSync(`${beneath}/log`).ino;
        const holder = await background(
          daemon,
          `exec 3<> log; echo open
          for round in 1 2; do read _; cat ${newcomer}; echo XXX >&3 || true; echo done $round; done; read _ || echo more >> ${newcomer}`,
        );
        await holder.waitFor("open");
        // Its successor has the file closed, so that the number is free.
        await daemon.killWorker("mountd");
        await daemon.fetch("/__computerd/checkpoint", { method: "POST" });
        await sh(`rm ${beneath}/log`);
        await write(newcomer, "new");
        if (name !== "tmpfs") assert.equal(statSync(`${beneath}/${newcomer}`).ino, inode, "the number was not reused");
        await until("the new file", async () => (await daemon.sh(`cat ${newcomer}`)) === "new\n", 10_000);

        for (const round of [1, 2]) {
          holder.proceed();
          await holder.waitFor(`done ${round}`);
          assert.equal(readFileSync(`${beneath}/${newcomer}`, "utf8"), "new\n");
          await daemon.killWorker("mountd");
        }
        assert.deepEqual(await holder.finish(), ["open", "new", "done 1", "new", "done 2"]);
        assert.equal(readFileSync(`${beneath}/${newcomer}`, "utf8"), "new\nmore\n");
      });
    }
  });
}
