// Inputs that make comparable daemons lose or mangle work.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { needs, startDaemon } from "./support/index.ts";
import { attach, DELETED, DIR, startWithRemote } from "./support/remote.ts";
import { priorOf } from "./support/wire.ts";
import { background, eachBackend, python, recovered } from "./support/workspaces.ts";

eachBackend((backend) => {
  const start = (t) => startWithRemote(t, { backend });
  const startHost = async (t) => new Host(t, await startDaemon(t, { backend }));

  test("children may precede their parents", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.push(remote.file("p/q/f", "x"), remote.dir("p/q", 0o700), remote.dir("p", 0o711));
    assert.equal(await daemon.sh("stat -c %a p p/q p/q/f"), "711\n700\n644\n");
  });

  test("nothing cached outlasts a push", async (t) => {
    const { daemon, remote } = await start(t);
    const look = () => daemon.sh("cat f; stat -c ' %s %a' f; ls . d/; readlink l; cat new 2>/dev/null || echo none");
    await remote.push(remote.file("f", "aaaa"), remote.file("d/old", ""), remote.symlink("l", "one"));
    assert.equal(await look(), "aaaa 4 644\n.:\nd\nf\nl\n\nd/:\nold\none\nnone\n");
    await remote.push(remote.file("f", "bbbb"), remote.delete("d/old"), remote.symlink("l", "two"));
    assert.equal(await look(), "bbbb 4 644\n.:\nd\nf\nl\n\nd/:\ntwo\nnone\n");
    await remote.push(remote.file("f", "c", 0o600), remote.file("d/added", ""), remote.file("new", "here"));
    assert.equal(await look(), "c 1 600\n.:\nd\nf\nl\nnew\n\nd/:\nadded\ntwo\nhere");
  });

  test("a command's working directory follows pushes into it", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.push(remote.file("d/f", "old\n"));
    const shell = await background(daemon, "cd d; cat f; read _; cat f g");
    await shell.waitFor("old");
    await remote.push(remote.dir("d", 0o700), remote.file("d/f", "new\n"), remote.file("d/g", "added\n"));
    shell.proceed();
    assert.deepEqual(await shell.finish(), ["old", "new", "added"]);
  });

  test("a pushed program runs at once, even over a running one", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("cp /bin/cat program");
    const running = await background(daemon, "exec ./program");
    running.proceed();
    await running.waitFor("");
    await remote.fetch();
    for (let round = 0; round < 50; round++) {
      await remote.push(remote.file("program", `#!/bin/sh\necho ${round}\n`, 0o755));
      assert.deepEqual(await remote.client.exec("./program"), { code: 0, stdout: `${round}\n`, stderr: "" });
    }
    running.proceed();
    assert.deepEqual(await running.finish(), ["", ""]);
  });

  test("files that are still open are fetched", async (t) => {
    const { daemon, remote } = await start(t);
    const holder = await background(
      daemon,
      "echo old > t; exec 3< t 4> log; echo 1 >&4; echo open; read _; echo 2 >&4; echo more; read _",
    );
    await holder.waitFor("open");
    await daemon.sh("echo edited > t");
    assert.deepEqual(await remote.changes(), { t: "edited\n", log: "1\n" });
    holder.proceed();
    await holder.waitFor("more");
    assert.deepEqual(await remote.changes(), { log: "1\n2\n" });
  });

  test("an edit that keeps the size and the time is fetched", async (t) => {
    const { daemon, remote } = await start(t);
    for (const text of ["aaa", "bbb", "ccc"]) {
      await daemon.sh(`printf ${text} 1<> f; touch -d @1000 f`);
      assert.deepEqual(await remote.changes(), { f: text });
    }
  });

  test("a new time alone takes no rev", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("printf x > f");
    await remote.fetch();
    await daemon.sh("touch -d @1000 f");
    assert.deepEqual(await remote.changes(), {});
  });

  test("a new mode alone goes as a delete with `prior`, then the file", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("printf x > f");
    const [before] = await remote.fetch();
    await daemon.sh("chmod 755 f");
    assert.partialDeepStrictEqual(await remote.fetch(), [
      { kind: "delete", prior: priorOf(before) },
      { kind: "file", mode: 0o755 },
    ]);
  });

  test("modes cross in both directions", async (t) => {
    const host = await startHost(t);
    await host.write("a", "same");
    await host.write("d/b", "same");
    await host.push();
    await host.fs.chmod(host.daemon.path("a"), 0o755);
    assert.equal(await host.sh("stat -c %a a; chmod +x d/b; chmod 700 d"), "755\n");
    await host.assertInSync();
    await host.sh("chmod 600 a d/b");
    await host.assertInSync();
  });

  for (const swap of [
    "rm -rf d; ln -s other d",
    "mv d away; ln -s other d",
    "rm -rf d; echo x > d",
    "rm link; mkdir link; echo new > link/f; chmod 700 link",
    "rm link; mv d link",
    "rm file; mkdir file; echo x > file/f",
    "mv d was; mv other d; mv was other",
  ]) {
    test(`the host converges after ${swap}`, async (t) => {
      const host = await startHost(t);
      await host.sh(
        "mkdir -p d/sub other/sub; for f in d/f d/sub/g other/f other/sub/g file; do echo $f > $f; done; ln -s other link",
      );
      await host.sh(swap);
      await host.assertInSync();
      await host.sh("true");
      await host.assertInSync("one command later,");
    });
  }

  test("symlinks are sent as they are and never followed", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("ln -s /etc ext; ln -s . loop");
    assert.deepEqual(await remote.changes(), { ext: "-> /etc", loop: "-> ." });
  });

  test("a push does not go through a symlink that leads out", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh(
      'mkdir "$TMPDIR/out"; echo safe > "$TMPDIR/out/f"; for l in a b; do ln -s "$TMPDIR/out" $l; done; ln -s a/f c',
    );
    await remote.fetch();
    await remote.push(remote.file("c", "replaced"), remote.file("a/new", "x"), remote.delete("b/f"));
    assert.deepEqual(readdirSync(`${daemon.tmp}/out`), ["f"]);
    assert.equal(await daemon.sh('cat "$TMPDIR/out/f" c a/new'), "safe\nreplacedx");
  });

  test("each name of a hard link follows its content", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir d; printf 1 > a; ln a d/b");
    assert.deepEqual(await remote.changes(), { a: "1", d: DIR, "d/b": "1" });
    await daemon.sh("printf 2 >> a");
    assert.deepEqual(await remote.changes(), { a: "12", "d/b": "12" });
    await remote.push(remote.file("a", "host"));
    assert.equal(await daemon.sh("cat a d/b"), "host12");
  });

  test("pushed changes do not bounce, even after a reconnection", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.push(remote.dir("d"), remote.file("d/f", "1"), remote.file("g", "1"));
    assert.deepEqual(await remote.changes(), {});
    await remote.push(remote.file("d/f", "2"), remote.delete("g"));
    await remote.reconnect();
    assert.deepEqual(await remote.changes(), {});
    assert.partialDeepStrictEqual(await (await attach(daemon)).changes(), { d: DIR, "d/f": "2" });
  });

  test("what the host changes during a command stays changed", async (t) => {
    const host = await startHost(t);
    await host.write("edited", "old");
    await host.write("removed", "old");
    const command = await host.workspace.runtime.exec("until [ -e go ]; do sleep .02; done");
    await host.write("edited", "new");
    await host.remove("removed");
    await host.daemon.sh("touch go");
    assert.equal((await command.result()).sync.status, "complete");
    assert.equal(await host.sh("ls; cat edited"), "edited\ngo\nnew");
    await host.assertInSync();
  });

  test("entries that the host sends back do not overwrite newer work", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("printf 1 > reborn");
    await remote.fetch();
    await daemon.sh("rm reborn; printf 1 > edited; printf 1 > removed; mkdir d; printf 1 > d/f");
    const pulled = await remote.fetch();
    await daemon.sh("printf 2 > edited; rm -r removed d; printf 2 > reborn");
    await remote.push(...pulled.map((entry) => remote.echo(entry)));
    assert.deepEqual(await remote.changes(), {
      edited: "2",
      reborn: "2",
      removed: DELETED,
      d: DELETED,
      "d/f": DELETED,
    });
  });

  test("a delete that the host sends back spares what was made again", async (t) => {
    const host = await startHost(t);
    await host.sh("mkdir build; printf old > build/f; printf same > same");
    await host.daemon.sh("rm -r build same");
    // With an edit waiting, the host cannot acknowledge what it pulls.
    await host.write("waiting", "x");
    await host.pull();
    await host.daemon.sh("mkdir build; printf new > build/g; printf same > same");
    assert.equal(await host.sh("cat build/* same"), "newsame");
    await host.assertInSync();
  });

  test("the host can go back to a version that it once pulled", async (t) => {
    const { daemon, remote } = await start(t);
    for (const text of ["1", "2"]) {
      await daemon.sh(`printf ${text} > f`);
      await remote.fetch();
    }
    for (const text of ["1", "2", "3", "2"]) {
      await remote.push(remote.file("f", text));
      assert.equal(await daemon.sh("cat f"), text);
    }
  });

  test("a replayed batch does not undo what came after it", async (t) => {
    const { daemon, remote } = await start(t);
    await remote.push(remote.file("reborn", "old"));
    const batch = [remote.delete("reborn"), remote.file("edited", "host")];
    await remote.push(...batch);
    await daemon.sh("printf new > reborn; printf new > edited");
    await remote.reconnect();
    await remote.push(...batch, remote.file("extra", "more"));
    assert.equal(await daemon.sh("cat reborn edited extra"), "newnewmore");
    assert.deepEqual(await remote.changes(), { reborn: "new", edited: "new" });
  });

  test("a new host's deletes count although its revs are low", async (t) => {
    const { daemon, remote } = await start(t);
    remote.rev = 1000;
    await remote.push(remote.file("f", "x"));
    const next = await remote.successor();
    await next.fetch();
    await next.push(next.delete("f"));
    assert.equal(await daemon.sh("ls"), "");
  });

  test("in a conflict the push wins, and what no host has is kept", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir d; for f in clean dirty d/clean; do printf fetched > $f; done");
    await remote.fetch();
    await daemon.sh("printf unfetched > dirty; printf unfetched > d/dirty");
    await remote.push(remote.file("clean", "host "), remote.file("dirty", "host "), remote.file("d", "host"));
    assert.equal(await daemon.sh("cat clean dirty d"), "host host host");
    assert.equal((await daemon.stats()).recovered_total, 2);
    // Its next cursor shows that the host had the others.
    await remote.fetch();
    assert.deepEqual(recovered(daemon), ["d/dirty: unfetched", "dirty: unfetched"]);
    await daemon.waitForLog(/recovery/);
  });

  test("unreadable files and closed directories sync both ways", needs("root"), async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("mkdir d; printf x > d/f; chmod 0 d/f; chmod 500 d");
    assert.deepEqual(await remote.changes(), { d: DIR, "d/f": "x" });
    await remote.push(remote.file("d/g", "y", 0o444), remote.delete("d/f"));
    assert.equal(await daemon.sh("ls d; cat d/g; stat -c %a d"), "g\ny500\n");
  });

  test("without root, pushes still reach into read-only directories", needs("root"), async (t) => {
    const { daemon, remote } = await startWithRemote(t, { backend, unprivileged: true });
    await remote.push(remote.dir("d", 0o555), remote.dir("d/sub", 0o555), remote.file("d/sub/f", "1", 0o444));
    await remote.push(remote.file("d/sub/f", "2", 0o444), remote.file("d/g", "3"));
    assert.equal(await daemon.sh("cat d/sub/f d/g; stat -c %a d d/sub"), "23555\n555\n");
    await remote.push(remote.delete("d"));
    assert.equal(await daemon.sh("ls -A"), "");
  });

  test("each host in turn gets what the last one pushed and ran", async (t) => {
    let host = await startHost(t);
    for (const turn of [1, 2, 3]) {
      await host.write(`file-${turn}`, "x");
      await host.sh(`echo ${turn} >> log`);
      await host.assertInSync(`in turn ${turn},`);
      host = new Host(t, host.daemon);
    }
    assert.equal(await host.sh("ls | wc -l; cat log"), "4\n1\n2\n3\n");
  });

  test("a rename on the host moves a whole tree", async (t) => {
    const host = await startHost(t);
    await host.sh("mkdir -p d/sub; printf x > d/sub/f; ln -s sub d/link");
    await host.fs.rename(host.daemon.path("d"), host.daemon.path("e"));
    await host.write("d/new", "y");
    assert.equal(await host.sh("ls d; cat e/link/f d/new"), "new\nxy");
    await host.assertInSync();
  });

  test("what the wire cannot carry works locally, and is counted and logged once", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh("printf x > was-file");
    await remote.fetch();
    const bind = python("import socket; socket.socket(socket.AF_UNIX).bind('socket')");
    await daemon.sh(
      String.raw`mkfifo the-fifo; ${bind}; echo x > "$(printf 'caf\351')"; rm was-file; mkfifo was-file; printf x > ok`,
    );
    assert.deepEqual(await remote.changes(), { ok: "x", "was-file": DELETED });
    assert.equal(
      await daemon.sh("echo through > the-fifo & cat the-fifo caf*; test -S socket; touch the-fifo"),
      "through\nx\n",
    );
    assert.deepEqual(await remote.changes(), {});
    assert.equal((await daemon.stats()).unsyncable_paths, 4);
    await daemon.waitForLog(/the-fifo|socket|was-file|caf/);
    assert(daemon.log.split("the-fifo").length <= 2, "it was logged twice");
    await daemon.sh("mv caf* cafe");
    assert.deepEqual(await remote.changes(), { cafe: "x\n" });
  });

  test("a directory or link target that is not UTF-8 is left out", async (t) => {
    const { daemon, remote } = await start(t);
    await daemon.sh(String.raw`d=$(printf 'd\377'); mkdir "$d"; printf x > "$d/f"; ln -s "$d" link`);
    assert.deepEqual(await remote.changes(), {});
    await daemon.sh("mv d* plain");
    assert.deepEqual(await remote.changes(), { plain: DIR, "plain/f": "x" });
  });
});
