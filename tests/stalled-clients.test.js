// Clients that stall, or ask for too much at once, take nothing from commands or from the host.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { Host } from "./support/host.ts";
import { connect, needs, startDaemon, until } from "./support/index.ts";
import { setting } from "./support/random.ts";
import { begin, outcome, send } from "./support/requests.ts";
import { descriptors, MIB } from "./support/usage.ts";

const LIMITED = { wrapper: ["prlimit", "--nofile=1024:1024"] };
/** The shares of that limit. */
const [TRANSFERS, WATCHES, CONNECTIONS] = [16, 8, 256];

async function times(count, make) {
  const made = [];
  for (let i = 0; i < count; i++) made.push(await make(i));
  return made;
}

async function stallUploads(t, daemon, count, bytes) {
  const put = (i) => begin(t, daemon, `PUT /files/stalled${i}`, [`Content-Length: ${MIB}`], Buffer.alloc(bytes));
  return (await times(count, put)).map((upload) => upload.listen());
}

async function assertHostWorks(t, daemon) {
  const host = new Host(t, daemon);
  await host.write("edit", "from the host");
  assert.equal(await host.sh("mkdir made; cat edit; echo back > made/f"), "from the host");
  assert.equal(await host.read("made/f"), "back\n");
}

test("uploads leave the mount its descriptors, and the host its sync", needs("fuse"), async (t) => {
  const daemon = await startDaemon(t, { ...LIMITED, backend: "fuse" });
  const uploads = await stallUploads(t, daemon, 200, 100_000);
  await assertHostWorks(t, daemon);
  assert(descriptors(await daemon.workerPid("mountd")) < 200);
  await until("one to give way", () => uploads.some((upload) => /^HTTP\/1.1 408.*"timeout"/s.test(upload.text())));
  assert.equal(await daemon.sh("ls -A"), "edit\nmade\n");
});

test("uploads that stall at their start delay nobody", async (t) => {
  const daemon = await startDaemon(t, LIMITED);
  const uploads = await stallUploads(t, daemon, 100, 10);
  assert.equal(await outcome(daemon, "PUT /files/f", "x"), "200");
  assert(uploads.every((upload) => upload.text() === ""));
});

test("bodies that stop coming time out", { skip: !setting("HEAVY", 0) && "takes a minute: set HEAVY=1" }, async (t) => {
  const daemon = await startDaemon(t);
  const requests = [...(await stallUploads(t, daemon, 1, 10)), ...(await stallUploads(t, daemon, 1, 100_000))];
  requests.push((await begin(t, daemon, "POST /jobs", ["Content-Length: 100"], "{")).listen());
  await until("their end", () => requests.every(({ socket }) => socket.closed), 120_000);
  for (const request of requests) assert.match(request.text(), /^HTTP\/1.1 408/);
  assert.equal(await daemon.sh("ls -A"), "");
});

test("a download gives way, and goes on only if its file is the same", async (t) => {
  const daemon = await startDaemon(t, { wrapper: ["prlimit", "--nofile=256:256"] });
  const content = randomBytes(24 * MIB);
  for (const name of ["same", "changed"]) await send(daemon, `PUT /files/${name}`, content);
  const read = async (name) => {
    const download = await begin(t, daemon, `GET /files/${name}`, ["Connection: close"]);
    await until("its start", () => download.socket.read(0) === null && download.socket.readableLength > 0);
    return download;
  };
  // Four fit, so the first four have given way when the last has begun.
  const [same, changed] = await times(8, (i) => read(i === 1 ? "changed" : "same"));
  await daemon.sh("printf x >> changed");
  for (const { socket } of [same.listen(), changed.listen()]) await until("its end", () => socket.closed);
  assert(same.bytes().subarray(-content.length).equals(content));
  assert(changed.bytes().length < content.length);
  await daemon.waitForLog(/answer cut short.*changed during its download/);
});

test("fetches that nobody reads give way to the host's", async (t) => {
  const daemon = await startDaemon(t, { ...LIMITED, seed: "touch f" });
  const idle = await connect(t, daemon);
  const rpcd = await daemon.workerPid("rpcd");
  const before = descriptors(rpcd);
  // A result that is not awaited is never sent, so its stream is never read.
  const unread = Array.from({ length: TRANSFERS + 8 }, () => idle.sync.fetchChanges({}));
  await idle.sync.watermarks();
  await until("their calls", () => descriptors(rpcd) >= before + TRANSFERS);
  await idle.sync.watermarks();
  assert(descriptors(rpcd) < before + unread.length);
  await assertHostWorks(t, daemon);
});

test("past the bounds a client is refused, and the host is not", async (t) => {
  const daemon = await startDaemon(t, LIMITED);
  const watch = async () => {
    const request = (await begin(t, daemon, "GET /changes", [])).listen();
    await until("an answer", request.text);
    return request;
  };
  const watches = await times(WATCHES + 1, watch);
  assert.match(watches.pop().text(), /^HTTP\/1.1 503.*"busy"/s);
  assert(watches.every((request) => request.text().startsWith("HTTP/1.1 200")));

  const uploads = await stallUploads(t, daemon, CONNECTIONS + 50, 10);
  await until("the last to be refused", () => /^HTTP\/1.1 503.*"busy"/s.test(uploads.at(-1).text()));
  await assertHostWorks(t, daemon);
  for (const { socket } of [...watches, ...uploads]) socket.destroy();
  await until("room again", async () => (await watch()).text().startsWith("HTTP/1.1 200"));
});

test("more uploads at once than fit all succeed", async (t) => {
  const daemon = await startDaemon(t, LIMITED);
  const puts = Array.from({ length: 200 }, (_, i) => outcome(daemon, `PUT /files/${i}`, Buffer.alloc(70_000)));
  assert.deepEqual(new Set(await Promise.all(puts)), new Set(["200"]));
  assert.equal(await daemon.sh("cat * | wc -c"), `${200 * 70_000}\n`);
});

test("large JSON bodies share one budget", async (t) => {
  const daemon = await startDaemon(t);
  const post = () => begin(t, daemon, "POST /jobs", [`Content-Length: ${4 * MIB}`], Buffer.alloc(4 * MIB - 1, " "));
  const requests = (await times(20, post)).map((request) => request.listen());
  await until("a refusal", () => requests.some((request) => request.text().startsWith("HTTP/1.1 503")));
  assert.equal(await outcome(daemon, "POST /jobs", '{"source": "true"}'), "201");
  for (const { socket } of requests) socket.destroy();
  const large = `{"source": "true"}${" ".repeat(3 * MIB)}`;
  await until("room again", async () => (await outcome(daemon, "POST /jobs", large)) === "201");
});
