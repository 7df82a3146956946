// The mount on Linux 5.10, in a guest. tests/setup fetches that kernel.

import assert from "node:assert/strict";
import { test } from "node:test";
import { OLD_KERNEL, runGuest } from "./support/guest.ts";
import { needs, scratch, sh } from "./support/index.ts";

const GUEST = process.arch === "x64" ? needs("root", OLD_KERNEL, "insmod", "mkfs.ext4") : { skip: "needs amd64" };

test("on Linux 5.10", GUEST, async (t) => {
  const disk = `${scratch(t)}/disk`;
  await sh(`mkfs.ext4 -q -b 4096 ${disk} 32M`);
  const console = await runGuest(
    t,
    OLD_KERNEL,
    "old-kernel-guest.sh",
    `ubdb=${disk}`,
    `MODULES=${OLD_KERNEL.replace("/bin/linux.uml", "")}/lib/uml/modules`,
  );
  const reports = Object.fromEntries(
    [...console.matchAll(/^report (\w+) (.*)/gm)].map(([, name, text]) => [name, text]),
  );
  assert.match(reports.kernel ?? "", /^5\.10\.\S+ fuse/, console);

  await t.test("a file that is not cached is read whole, and appended to at its end", () => {
    assert.deepEqual([reports.read, reports.append], ["same", "same"]);
  });

  await t.test("commands see a replaced file, and keep an unlinked one across a crash of mountd", () => {
    assert.deepEqual([reports.put, reports.crash], ["second", "kept"], console);
  });
});
