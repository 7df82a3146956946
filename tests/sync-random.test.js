// Random syncs with the real host, most of them cut at a random packet. One side, the author, edits
// its tree in every way. The other writes only an unrelated file, so no sync may change the author's tree.
// They change roles only once they have converged.
// Each seed is an episode with a new sandbox and a new host. One that fails is shrunk.

import assert from "node:assert/strict";
import { rmSync } from "node:fs";
import { test } from "node:test";
import { listenToChanges } from "./support/changes.ts";
import { Editor, randomEdit } from "./support/edits.ts";
import { assertSameTree, Daemon, localTree, scratch, until, within } from "./support/index.ts";
import { Line } from "./support/line.ts";
import { Random, setting, shrink } from "./support/random.ts";
import { Reference } from "./support/reference.ts";
import { eachBackend, recovered } from "./support/workspaces.ts";

const SYNCS = setting("RANDOM_SYNCS", 600);
const EPISODE_SYNCS = 200;
const UNRELATED = "unrelated";
/** About as many packets as a short one of each kind has, a usual one, and a long one. */
const PACKETS = { push: [8, 18, 50], pull: [12, 30, 55], exec: [25, 55, 90] };
/** One to finish what was cut, one for the rest, and two for the host's cursors to show what it had. */
const SETTLING_SYNCS = 4;

/** Steps are lists of words. A sync may have steps of its own, each before the packet of that number. */
function randomSteps(random) {
  const edit = () => (random.below(4) ? randomEdit(random) : ["touch"]);
  const steps = [];
  for (let syncs = 0; syncs < EPISODE_SYNCS; syncs++) {
    for (let edits = random.below(4); edits > 0; edits--) steps.push(edit());
    const kind = random.pick(["push", "push", "pull", "pull", "exec"]);
    const during = [];
    const sometime = (step) => during.push([random.below(random.pick(PACKETS[kind])), step]);
    while (random.below(3) === 0) sometime(edit());
    if (random.below(250) === 0) sometime(["kill", random.pick(["mountd", "mountd", "rpcd"])]);
    sometime([random.below(8) ? "cut" : "abandon"]);
    steps.push([kind, ...during]);
    if (random.below(20) === 0) steps.push([random.pick(["settle", "swap"])]);
    if (random.below(40) === 0) steps.push(["watch"]);
    if (random.below(250) === 0) steps.push([random.pick(["restart", "crash"])]);
  }
  return steps;
}

class Episode {
  syncs = 0;
  cuts = 0;
  skipped = 0;
  /** How many steps have begun. */
  reached = 0;
  #touches = 0;
  /** Where the author has had a symlink since the sides last converged. */
  #linked = new Set();
  #reference = new Reference();

  constructor(daemon, author) {
    this.daemon = daemon;
    this.line = new Line(daemon);
    this.host = this.line.host;
    const sides = {
      host: { editor: Editor.onHost(this.#reference, this.host), tree: () => this.host.tree() },
      sandbox: { editor: Editor.inSandbox(this.#reference, daemon.mount), tree: () => localTree(daemon.mount) },
    };
    this.hostSide = sides.host;
    [this.author, this.other] = author === "host" ? [sides.host, sides.sandbox] : [sides.sandbox, sides.host];
  }

  async run(steps) {
    try {
      this.workers = (await this.daemon.info()).workers;
      for (const step of [...steps, ["settle"]]) {
        this.reached++;
        await this.#step(step);
      }
    } finally {
      this.listener?.close();
      await this.host.workspace.close();
    }
  }

  #step(step) {
    const [verb, ...rest] = step;
    if (verb in PACKETS) return this.#sync(verb, rest);
    if (verb === "touch") return this.other.editor.apply(["write", UNRELATED, String(++this.#touches)]);
    if (verb === "settle") return this.#settle();
    if (verb === "swap") return this.#swap();
    if (verb === "watch") return this.#toggleListener();
    if (verb === "restart" || verb === "crash") return this.#restart(verb);
    if (verb === "cut" || verb === "abandon") return this.line[verb]();
    if (verb === "kill") return this.#kill(...rest);
    this.author.editor.apply(step);
    for (const [path, node] of this.#reference.nodes) if (node.kind === "symlink") this.#linked.add(path);
  }

  async #sync(kind, during = []) {
    let [packets, isBroken] = [0, false];
    const faults = [];
    this.line.onPacket = () => {
      for (const [, step] of during.filter(([at]) => at === packets)) {
        isBroken ||= ["cut", "abandon", "kill"].includes(step[0]);
        // The host would take an error from here for one of its connection.
        try {
          this.#step(step);
        } catch (error) {
          faults.push(error);
        }
      }
      packets++;
    };
    const sync = kind === "exec" ? this.host.sh(":") : this.host[kind]();
    await within(
      `the ${kind}`,
      sync.catch((error) => isBroken || faults.push(error)),
    );
    this.line.onPacket = undefined;
    if (faults.length > 0) throw faults[0];
    if (this.killed) await this.#awaitSuccessor();
    // A push of nothing sends no packet.
    if (packets > 0) this.syncs++;
    if (isBroken) this.cuts++;
    const [tree, expected] = [this.author.tree(), this.#reference.tree()];
    for (const each of [tree, expected]) each.delete(UNRELATED);
    assertSameTree(tree, expected, `the ${kind} changed the author's tree`);
  }

  async #settle() {
    const expected = this.#reference.tree();
    for (let round = 1; ; round++) {
      await this.#sync("exec");
      if (round === SETTLING_SYNCS && this.#removeSkipped(expected)) await this.#sync("exec");
      try {
        assertSameTree(this.other.tree(), expected, "the other side has not converged");
        assertSameTree(this.author.tree(), expected, "the author has not converged");
        assert.deepEqual(recovered(this.daemon), [], "recovery/ is not empty");
        return this.#linked.clear();
      } catch (error) {
        if (round === SETTLING_SYNCS) throw error;
      }
    }
  }

  /** The host itself leaves a delete out of a resumed push if the path leads through a symlink just then. */
  #removeSkipped(expected) {
    if (this.author !== this.hostSide) return false;
    const wasLinked = (path) => [...this.#linked].some((link) => path.startsWith(`${link}/`));
    const skipped = [...this.other.tree().keys()].filter((path) => !expected.has(path) && wasLinked(path));
    for (const path of skipped) rmSync(this.daemon.path(path), { recursive: true, force: true });
    this.skipped += skipped.length;
    return skipped.length > 0;
  }

  async #swap() {
    // A resumed push may leave out a write of the same bytes, which would be a conflict to come.
    await this.#sync("exec");
    await this.#settle();
    [this.author, this.other] = [this.other, this.author];
  }

  async #toggleListener() {
    this.listener?.close();
    this.listener = this.listener ? undefined : await listenToChanges(this.daemon);
  }

  #kill(worker) {
    process.kill(this.workers[worker].pid, "SIGKILL");
    this.killed = worker;
  }

  async #awaitSuccessor() {
    const { pid } = this.workers[this.killed];
    await until(`a new ${this.killed}`, async () => {
      this.workers = (await this.daemon.info()).workers;
      return ![0, pid].includes(this.workers[this.killed].pid);
    });
    if (this.killed === "rpcd") this.line.cut();
    this.killed = undefined;
  }

  async #restart(how) {
    await (how === "crash" ? this.daemon.crash() : this.daemon.stop());
    this.line.cut();
    await this.daemon.start();
    this.workers = (await this.daemon.info()).workers;
  }
}

eachBackend((backend) => {
  test("no sync changes the tree of the only side that edits it, and the sides converge", async (t) => {
    const memory = scratch(t, "/dev/shm");
    const daemon = new Daemon(t, { backend, secret: "random", env: { LOG_LEVEL: "warn,supervisor=info" } });

    async function play(seed, steps) {
      // A disk is slower, and unlike a tmpfs uses inode numbers again.
      const place = seed % 16 < 2 ? daemon.dir : memory;
      [daemon.mount, daemon.stateDir] = [`${place}/workspace`, `${place}/state`];
      await daemon.start({ STATE_DIR: daemon.stateDir });
      const author = seed % 2 ? "sandbox" : "host";
      const episode = new Episode(daemon, author);
      const error = await episode.run(steps).catch((error) => error);
      await daemon.stop();
      for (const dir of [daemon.mount, daemon.stateDir]) rmSync(dir, { recursive: true });
      return { ...episode, author, error };
    }

    async function explain(seed, steps, { author, error, reached }) {
      const fails = async (fewer) => {
        const result = await play(seed, fewer);
        error = result.error ?? error;
        return result.error !== undefined;
      };
      const timeMs = setting("SHRINK_SECONDS", 30) * 1000;
      const short = (await shrink(steps.slice(0, reached), fails, timeMs)).map((step) => JSON.stringify(step));
      const message = `SEED=${seed}, with the ${author} as the first author: ${error.message}\nafter:\n${short.join("\n")}`;
      return new Error(message, { cause: error });
    }

    let [syncs, cuts, skipped] = [0, 0, 0];
    for (let seed = setting("SEED", 1); syncs < SYNCS; seed++) {
      const steps = randomSteps(new Random(seed));
      const result = await play(seed, steps);
      if (result.error) throw await explain(seed, steps, result);
      [syncs, cuts, skipped] = [syncs + result.syncs, cuts + result.cuts, skipped + result.skipped];
    }
    t.diagnostic(`${syncs} syncs, of which ${cuts} were cut; the host left out ${skipped} deletes`);
    assert(cuts > syncs / 2, `only ${cuts} of ${syncs} syncs were cut`);
  });
});
