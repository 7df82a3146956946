// Sync when a command, a reconnect or a second user gets in between its steps.

import assert from "node:assert/strict";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { openSocket } from "./support/client.ts";
import { Host } from "./support/host.ts";
import { needs, startDaemon, until } from "./support/index.ts";
import { attach, startWithRemote } from "./support/remote.ts";
import { streamOf } from "./support/wire.ts";
import { background, eachBackend, manyFiles, mountAt, python, recovered, SETTINGS } from "./support/workspaces.ts";

eachBackend((backend) => {
  test("a file that is away while its entry is streamed still arrives", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend });
    await daemon.sh(`mkdir dist; cd dist; ${manyFiles(6000)}`);
    const { currentCursor, stream } = await remote.sync.fetchChanges({ after: remote.cursor });
    await daemon.sh("mv dist away");
    const got = new Set((await Array.fromAsync(stream)).filter((e) => e.kind === "file").map((e) => e.path));
    remote.cursor = currentCursor;
    await daemon.sh("mv away dist");
    for (const e of (await remote.list()).entries) if (e.kind === "file") got.add(e.path);
    assert.equal(got.size, 6000);
  });

  test("unprivileged, a directory closed and opened again", async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, unprivileged: true });
    await daemon.sh("mkdir d; echo old > d/f");
    await remote.fetch();
    await daemon.sh("echo new > d/f; chmod 644 d");
    const first = await remote.changes();
    await daemon.sh("chmod 755 d");
    assert.equal({ ...first, ...(await remote.changes()) }["d/f"], "new\n");
  });
});

test("a push does not bounce after rpcd is killed", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const host = new Host(t, daemon);
  await host.write("seed", "x");
  await host.sh("true");
  await host.write("f", "v1");
  await host.push();
  await daemon.killWorker("rpcd");
  await host.write("f", "v2");
  await host.pull();
  assert.equal(await host.read("f"), "v2");
});

const WAIT_FOR_REPLACEMENT = `
import ctypes, os, struct
libc = ctypes.CDLL(None); buf = ctypes.create_string_buffer(256)
def links():
    libc.statx(fd, b"", 0x2000 | 0x1000, 0x7ff, buf); return struct.unpack_from("I", buf, 16)[0]
fd = os.open("f", os.O_RDONLY); os.read(fd, 99); os.path.exists("a"); print("ready")
while links(): pass
os.close(fd)
`;
test("a rename during a push leaves no stale name", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
  await remote.push(remote.file("f", "old\n"));
  const mover = await background(daemon, python(`${WAIT_FOR_REPLACEMENT}os.rename("f", "g")`));
  await mover.waitFor("ready");
  await remote.push(remote.file("f", "new\n"), ...Array.from({ length: 300 }, (_, i) => remote.file(`m${i}`, "x")));
  await mover.finish();
  await daemon.sh("echo work >> g");
  const seen = await daemon.sh("cat g");
  assert.deepEqual({ seen, fetched: (await remote.changes()).g }, { seen: "new\nwork\n", fetched: "new\nwork\n" });
});

test("O_CREAT during a push does not fail", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
  await remote.push(remote.file("f", "old\n"));
  const mover = await background(daemon, python(`${WAIT_FOR_REPLACEMENT}open("a", "a").close(); print("opened")`));
  await mover.waitFor("ready");
  await remote.push(
    remote.file("a", "x"),
    remote.file("f", "new\n"),
    ...Array.from({ length: 300 }, (_, i) => remote.file(`m${i}`, "x")),
  );
  await mover.waitFor("opened");
  assert.equal(await daemon.sh("cat a"), "x");
});

for (const how of ["secret", "mountd"]) {
  test(`the host's deletes hold after a new ${how}`, needs("root", "fuse"), async (t) => {
    const daemon = await startDaemon(t, { backend: "fuse", secret: "one" });
    const host = new Host(t, daemon);
    await host.write("seed", "x");
    const run = await host.workspace.runtime.exec("sleep 0.5; mkdir d; echo 1 > d/a; echo 1 > f", { encoding: "utf8" });
    if (how === "mountd") await host.write("during", "x");
    await run.result();
    if (how === "secret") await daemon.restart({ RPC_CLIENT_SECRET: "two" });
    else await daemon.killWorker("mountd");
    await host.write("f", "edited");
    await host.remove("f");
    await host.remove("d");
    const listing = await host.sh("ls");
    await host.sh("true");
    await host.assertInSync();
    assert.doesNotMatch(listing, /^d$/m);
  });
}

test("old deletes of a directory spare what was never fetched", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse", seed: "mkdir d; echo mine > d/a; echo mine > top" });
  const host = new Host(t, daemon);
  await host.write("d/a", "theirs");
  await host.write("top", "theirs");
  await host.remove("d");
  await host.remove("top");
  const out = await host.sh("find . -type f | sort");
  assert.equal(out, "./d/a\n./top\n");
});

test("the staging name gives a command no directory of root's", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, {
    backend: "shim",
    prepare: (d) => mountAt(d.mount, "-t tmpfs -o mode=755 none"),
    seed: "echo x > keep",
  });
  await daemon.sh("mkdir -m 700 private; echo hidden > private/key", { root: true });
  await daemon.sh("mv private .computerd-staging");
  await remote.push(remote.file("f", "x"));
  await daemon.sh("mv .computerd-staging* private");
  await daemon.killWorker("mountd");
  await remote.reconnect();
  await remote.fetch();
  assert.equal(await daemon.sh("stat -c '%u %a' private; cat private/key", { root: true }), "0 700\nhidden\n");
});

test("a push makes no set-gid file of another group", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "shim" });
  await daemon.sh("mkdir shared; chmod 2777 shared", { root: true });
  await daemon.sh("printf x > shared/p");
  await remote.fetch();
  await remote.push(remote.file("shared/p", "x", 0o2755));
  assert.equal(await daemon.sh("stat -c '%a %g' shared/p"), `2755 ${await daemon.sh("id -g")}`);
});

test("a directory renamed during a settle keeps its written chunks", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "fuse" });
  await daemon.sh("mkdir d; echo old > d/f");
  await remote.fetch();
  await daemon.sh("echo new > d/f; yes | head -c 300M > a");
  const settling = remote.sync.watermarks({ settle: true });
  await sleep(20);
  await daemon.sh("mv d e; touch e/f; rm a");
  await settling;
  assert.equal((await remote.changes())["e/f"], "new\n");
});

test("a displaced file that the state volume cannot take stays in the workspace", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, {
    backend: "fuse",
    prepare: (d) => mountAt(d.stateDir, "-t tmpfs -o mode=755,size=16m none"),
  });
  const host = new Host(t, daemon);
  await host.write("seed", "x");
  await host.sh("true");
  await daemon.sh("truncate -s 64M big");
  await host.write("a", "x");
  await host.write("big", "small");
  assert.equal(await host.sh("cat big; stat -c ' %s' displaced-*-big; rm displaced-*"), `small ${64 << 20}\n`);
  await host.assertInSync();
});

for (const { name, options, place } of SETTINGS.filter((s) => /overlay.*as root/.test(s.name))) {
  test(`the index survives a restart, ${name}`, needs("root", "fuse"), async (t) => {
    const daemon = await startDaemon(t, {
      ...options,
      prepare: (d) => place(d, "echo 1 > keep; echo 1 > gone; echo 1 > edited"),
    });
    const host = new Host(t, daemon);
    await host.sh("true");
    await daemon.sh("rm gone; echo 2 > edited");
    await daemon.restart();
    assert.equal(await host.sh("ls; cat edited"), "edited\nkeep\n2\n");
  });
}

test("a push over 300 cached files with 1024 descriptors", needs("root", "fuse"), async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "fuse", wrapper: ["prlimit", "--nofile=1024:1024"] });
  const all = (text) => Array.from({ length: 300 }, (_, i) => remote.file(`m${i}`, text));
  await remote.push(...all("x"));
  await daemon.sh("cat m*");
  await remote.push(...all("y"));
  assert.equal(await daemon.sh("cat m*"), "y".repeat(300));
});

test("the host's deletes hold after a plain reconnect", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  let socket;
  const host = new Host(t, daemon, async () => (socket = await openSocket(daemon)));
  await host.write("seed", "x");
  const run = await host.workspace.runtime.exec("sleep 0.5; mkdir d; echo 1 > d/a; echo 1 > f", { encoding: "utf8" });
  await host.write("during", "x");
  await run.result();
  socket.close();
  await once(socket, "close");
  await host.remove("f");
  await host.remove("d");
  assert.equal(await host.sh("ls"), "during\nseed\n");
  await host.assertInSync();
});

test("a file that the host moves back, and that looks like an echo, is kept", async (t) => {
  const daemon = await startDaemon(t);
  let socket;
  const host = new Host(t, daemon, async () => (socket = await openSocket(daemon)));
  await host.sh("printf original > f");
  await daemon.sh("mv f b");
  await host.write("unpushed", "x");
  await host.pull();
  socket.close();
  await once(socket, "close");
  await host.fs.rename(daemon.path("b"), daemon.path("f"));
  await host.write("b", "rewritten");
  await host.sh("true");
  await host.sh("true");
  await host.assertInSync();
  assert.deepEqual(recovered(daemon), ["b: original"]);
});

test("a push that arrives after the host has gone on without it changes nothing", async (t) => {
  const { daemon, remote } = await startWithRemote(t);
  const stale = [remote.file("f", "old")];
  await remote.upload(stale);
  const changes = new TransformStream();
  const late = remote.sync.push({ senderRev: remote.rev, changes: changes.readable }).then(String, String);
  await remote.sync.hasObjects([]);
  const reconnected = Object.assign(await attach(daemon), { rev: remote.rev });
  await reconnected.push(reconnected.file("f", "new"));
  await streamOf(stale).pipeTo(changes.writable);
  assert.match(await late, /another connection/);
  assert.equal(await daemon.sh("cat f"), "new");
});

test("a parent made for a push keeps the host's mode", needs("root", "fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  const host = new Host(t, daemon);
  await host.sh("mkdir -m 700 d; echo 1 > d/a");
  await daemon.sh("rm -r d");
  await host.write("d/key", "x");
  await host.sh("true");
  await host.assertInSync();
});

test("many unlinks in a row all succeed, and are forgotten", needs("fuse"), async (t) => {
  const daemon = await startDaemon(t, { backend: "fuse" });
  assert.equal(await daemon.sh(`mkdir d; cd d; ${manyFiles(10_000)}; cd ..; rm -r d; ls -A`), "");
  await until("the kernel to forget them", async () => (await daemon.stats()).fuse_nodes === 1);
});

test("the echo of an older version spares one that the host read and failed to apply", async (t) => {
  const { daemon, remote } = await startWithRemote(t);
  await daemon.sh("echo old > f; touch -d 2020-01-01 f");
  const [old] = await remote.fetch();
  await daemon.sh("echo new > f");
  await remote.list();
  await remote.push(remote.echo(old));
  assert.equal(await daemon.sh("cat f"), "new\n");
  assert.deepEqual(await remote.changes(), { f: "new\n" });
});

test("the shim finds writes through a hard link that was made after the file was fetched", async (t) => {
  const { daemon, remote } = await startWithRemote(t, { backend: "shim" });
  await daemon.sh("echo old > out; echo old > in; sleep 0.1");
  await remote.fetch();
  await daemon.sh('ln out "$TMPDIR/link"; ln in brief; echo new >> brief; rm brief');
  assert.deepEqual(await remote.changes(), { in: "old\nnew\n" });
  await daemon.sh('echo new >> "$TMPDIR/link"');
  assert.deepEqual(await remote.changes(), { out: "old\nnew\n" });
});
