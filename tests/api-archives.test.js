// Directories as tar streams, made and read by the real tar.

import assert from "node:assert/strict";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { test } from "node:test";
import { BINARY } from "./support/daemon.ts";
import { Host } from "./support/host.ts";
import { defer, needs, run, scratch, sh, startDaemon, until } from "./support/index.ts";
import { stateOnTmpfs } from "./support/job-api.js";
import { begin, outcome } from "./support/requests.ts";
import { eachBackend } from "./support/workspaces.ts";

const DESCRIBE =
  "find . -printf '%p %y %m %l %.14T@\\n' | LC_ALL=C sort; find . -type f -exec cksum {} + | LC_ALL=C sort";
const staged = (daemon) => sh(`find ${daemon.stateDir} -path '*staging/*'`);

async function start(t, options) {
  const [daemon, cwd] = [await startDaemon(t, options), scratch(t)];
  const local = (source) => sh(source, { cwd });
  const put = async (path, make) => {
    await local(`{ ${make}; } > stream`);
    return outcome(daemon, `PUT /archive/${path}`, readFileSync(`${cwd}/stream`));
  };
  return { daemon, local, put };
}

eachBackend((backend) => {
  test("a tree goes in and comes out unchanged, and reaches the host", needs("curl"), async (t) => {
    const { daemon, local, put } = await start(t, { backend });
    await local(`mkdir -p src/empty src/closed out; cd src; long=$(printf 'é%.0s' $(seq 100)); mkdir $long
      head -c 3000000 /dev/urandom > $long/$long; ln -s $long/$long link; ln -s /usr/bin/python3 python
      echo x > closed/f; ln closed/f hard; chmod 666 hard; chmod 555 closed; touch -d @1600000000.25 empty`);
    const original = await local(`cd src; ${DESCRIBE}`);
    assert.equal(await put("a/b", "tar -C src --format=pax -c ."), "200");
    assert.equal(await daemon.sh(`cd a/b; ${DESCRIBE}`), original);
    await local(`curl -sf --noproxy '*' ${daemon.url}/api/archive/a/b | tar -C out -xp 2> warnings`);
    assert.equal(await local(`cat warnings; cd out; ${DESCRIBE}`), original);
    const host = new Host(t, daemon);
    await host.pull();
    assert.equal(await host.read("a/b/closed/f"), "x\n");
    await host.assertInSync();
    await local("chmod -R u+w .");
    await daemon.sh("chmod -R u+w a");
  });

  test("an archive is merged into what is there", async (t) => {
    const { daemon, local, put } = await start(t, { backend });
    await daemon.sh("mkdir d; echo old > d/f; echo kept > d/kept; ln -s d/kept link; test ! -e d/new; cat d/f");
    await local(`mkdir -p s/d/new; cd s; echo 1 > d/f; echo 2 > link; echo 3 > d/new/f; chmod 4755 link
      chmod 700 d; mkfifo fifo; truncate -s 1M sparse`);
    assert.equal(await put("", "tar -C s -Sc ."), "200");
    assert.equal(
      await daemon.sh("ls; cat d/f link d/new/f d/kept; stat -c %a d link; wc -c < sparse"),
      "d\nlink\nsparse\n1\n2\n3\nkept\n700\n755\n1048576\n",
    );
    assert.equal(await staged(daemon), "");
  });
});

test("an archive is staged out of sight when the state is on another mount", needs("fuse"), async (t) => {
  const { daemon, local, put } = await start(t, { backend: "fuse", prepare: stateOnTmpfs("size=64m") });
  await local("mkdir -p d/sub; seq 9 > d/sub/f");
  for (const path of ["", "", "new"]) assert.equal(await put(path, "tar -c d"), "200");
  assert.match(await put("bad", "tar -c d | head -c 2048"), /^400/);
  assert.equal(await daemon.sh("find . -type f | sort; ls -A"), "./d/sub/f\n./new/d/sub/f\nd\nnew\n");
});

test("a bad archive is refused by its cause, and changes nothing", async (t) => {
  const { daemon, local, put } = await start(t, { seed: "mkdir d; echo old > f; ln -s ../tmp way" });
  await local(`echo new > f; : > d; : > x; ln -s ${daemon.tmp} link; ln f hard; : > "$(printf '\\351')"`);
  const renamed = (to) => `tar -Pc --transform 's,^x,${to},' f link x`;
  for (const [make, cause] of [
    [renamed("../x"), /^400 .*leads outside/],
    [renamed(`${daemon.tmp}/x`), /^400 .*leads outside/],
    [renamed("link/x"), /^400 .*"link\/x".*leads through/],
    [renamed("way/x"), /^409 .*"way".*not a directory/],
    [renamed(".computerd-staging/x"), /^400 .*reserved/],
    [renamed("a/".repeat(200).concat("x")), /^400 .*128 levels/],
    ["tar -Pc --transform 's,^f,../tmp/f,RS' f hard", /^400 .*leads outside/],
    ["tar -c --transform 's,^f,link/f,RS' link f hard", /^400 .*link's target/],
    ["tar -c f d", /^409 .*"d": it is a directory/],
    [`tar -c f "$(printf '\\351')"`, /^400 .*UTF-8/],
    ["tar -c f | head -c 1024", /^400 .*cut short/],
    ["tar -cz f", /^400 .*compressed/],
    ["seq 1000", /^400 .*bad archive/],
  ]) {
    assert.match(await put("", make), cause, make);
  }
  assert.match(await put("f", "tar -c f"), /^409/);
  assert.equal(await daemon.sh('ls -A; cat f; test ! -e "$TMPDIR/x"'), "d\nf\nway\nold\n");
  assert.equal(await staged(daemon), "");
});

test("an upload that its client or mountd cuts short leaves nothing", async (t) => {
  const { daemon, local } = await start(t);
  const stream = Buffer.from(await local("mkdir d; seq 100000 > d/f; tar -c d"), "latin1");
  for (const cut of [({ socket }) => socket.destroy(), () => daemon.killWorker("mountd")]) {
    const upload = await begin(t, daemon, "PUT /archive/new", [`Content-Length: ${stream.length + 1}`], stream);
    await until("its files", async () => (await staged(daemon)).includes("d/f"));
    await cut(upload);
    await until("their removal", async () => (await staged(daemon)) === "");
    assert.equal(await daemon.sh("ls -A"), "");
  }
});

test("cp names what the daemon cannot read, and tar fails too", needs("curl"), async (t) => {
  const { daemon, local } = await start(t, { backend: "shim", seed: "mkdir d; echo 1 > d/a" });
  await sh(`umask 77; echo private > ${daemon.path("d/b")}`);
  assert.match(await local(`! ${BINARY} cp --port ${daemon.port} :d . 2>&1`), /"d\/b".*permission/);
  await local(`! curl -s --noproxy '*' -o got ${daemon.url}/api/archive/d && ! tar -tf got 2>&1`);
});

test("cp lets no entry from the daemon lead outside", async (t) => {
  const cwd = scratch(t);
  await sh("mkdir empty other; ln -s ../other link; : > x", { cwd });
  const dir = { name: "d", kind: "dir", mode: "755", size: 0, mtimeMs: 0 };
  const server = createServer(({ url }, response) =>
    response.end(url.includes("stat") ? JSON.stringify(dir) : readFileSync(`${cwd}/stream`)),
  ).listen(0, "127.0.0.1");
  defer(t, () => server.close());
  await once(server, "listening");
  for (const path of ["link/x", "../other/x", `${cwd}/other/x`]) {
    await sh(`rm -rf to; tar -Pcf stream --transform 's,^empty,.,;s,^x,${path},' empty link x`, { cwd });
    const { stderr } = await run([BINARY, "cp", "--port", String(server.address().port), ":d", "to"], { cwd, env: {} });
    assert.match(stderr, /without its directory|leads outside/);
    assert.equal(await sh("ls other; ls to", { cwd }), "link\n");
  }
});
