// Times each case of an interface on a small and a large input, beside the plain tool that does the same.

import assert from "node:assert/strict";
import { existsSync, readFileSync, rmSync } from "node:fs";
import { join } from "node:path";
import { killAtEnd } from "../tests/support/cleanup.ts";
import { BINARY, type Daemon } from "../tests/support/daemon.ts";
import { quote, sh } from "../tests/support/process.ts";
import { startSandbox } from "./sandbox.ts";
import { median, type Round, type Scenario } from "./scenario.ts";

/** Shell source, which runs in the workspace with the variables and functions of `prelude`. */
export interface Work {
  /** Does the same with no daemon. */
  plain?: string;
  /** Runs once. */
  given?: string;
  /** Runs before each measurement. */
  before?: string;
  /** Runs after each, and finds its output in $OUT. */
  check: string;
  /** Puts the workspace back. */
  after?: string;
  /** It has no large input. */
  fixed?: boolean;
}

export interface Bench {
  round: Round;
  daemon: Daemon;
  /** The file $OUT. */
  out: string;
  /** The directory $IN. */
  inputs: string;
  sh(source: string): Promise<string>;
  /** The ms that shell source takes. Its output goes to $OUT. */
  time(source: string): Promise<number>;
}

export interface Interface<Call> {
  name: string;
  /** By the name of a route, command or tool. A variant follows after a comma. */
  cases: Record<string, [Call, Work]>;
  /** What has no case, and the row that times it. */
  covered: Record<string, string>;
  /** `offered` is what the daemon says it has. `time` gives a call's ms, and leaves its answer in $OUT. */
  open(bench: Bench): Promise<{ offered: string[]; time(call: Call, name: string): Promise<number> }>;
}

/** Lines have 32 bytes. Ten times `PAGE` is still within the limits of an edit and a diff. */
const SIZES = {
  small: { TEXT: 100, PAGE: 100, FILES: 10, JOBS: 1 },
  large: { TEXT: 2_000_000, PAGE: 24_000, FILES: 2000, JOBS: 100 },
};
const MAKE_INPUTS = `lines() { awk -v n=$1 'BEGIN { for (i = 1; i <= n; i++) printf "line %09d of a plain text.\\n", i }'; }
  lines $TEXT > text; lines $PAGE > page
  mkdir tree; lines $((FILES * 30)) | split -l 30 -a 6 -d - tree/; tar -C tree -cf tree.tar .`;
const SECRET = "bench";
const [MOST_SAMPLES, ENOUGH_MS] = [3, 250];

/** Listens on the port that it writes to its second argument, and sends everyone its first. */
const SERVER = `use IO::Socket::INET; $s = IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 9);
  open P, ">", $ARGV[1]; print P $s->sockport; close P;
  while ($c = $s->accept) { sysread $c, $_, 4096; open F, $ARGV[0]; print $c $_ while sysread F, $_, 1 << 17; close $c }`;

const FUNCTIONS = `has() { grep -q -e "$1" $OUT; }
  counts() { test $(grep -o -e "$2" $OUT | wc -l) = $1; }
  await() { for _ in $(seq 6000); do if eval "$1"; then return; fi; sleep 0.01; done; false; }
  sleepers() { for i in $(seq $JOBS); do start job$i sleep 600; done; }
  serve() { rm -f $T/port; start server perl -e ${quote(SERVER)} $IN/text $T/port; await "test -s $T/port"; }
  reset() { cp -r $IN/tree $IN/page .; }`;
const WITH_DAEMON = `start() { id=$1; shift; computerd exec -d -i --id $id -- "$@" > /dev/null; }
  complete() { computerd exec -n --id job -- sh -c "$1" > /dev/null 2>&1; }
  stop() { computerd ps -q | xargs -r computerd kill -9; }
  stopped() { await 'test -z "$(computerd ps -q)"'; }
  snap() { computerd snapshot delete base 2> /dev/null || true; computerd snapshot take base > /dev/null; }
  undoable() { computerd exec -n --undoable --id job -- sh -c "$1" 2> /dev/null; }`;
const WITHOUT_DAEMON = `export GIT_DIR=$T/shadow GIT_WORK_TREE=.
  start() { shift; detach "$@"; }
  complete() { sh -c "$1" > $T/log; }
  stop() { :; }
  stopped() { for pid in $(cat $T/pids); do await "! grep -qs '^State:.[^Z]' /proc/$pid/status"; done; }
  snap() { git init -q; git add -A; git write-tree > $T/base; }
  undoable() { snap; sh -c "$1"; git add -A; }`;

function assignments(values: Record<string, string | number>): string {
  return Object.entries(values).reduce((text, [name, value]) => `${text} ${name}=${quote(String(value))}`, "export");
}

async function openBench(round: Round, size: keyof typeof SIZES): Promise<Bench> {
  const amounts = Object.entries(SIZES[size]).map(([name, n]) => [name, size === "large" ? round.scaled(n) : n]);
  const sizes = assignments(Object.fromEntries(amounts));
  const inputs = await round.fixture(`cases-${size}`, (cwd) => sh(`${sizes}; ${MAKE_INPUTS}`, { cwd }));
  const { daemon } = await startSandbox(round, {
    secret: SECRET,
    seed: `cd ${quote(inputs)}; cp -r text page tree "$OLDPWD"; sync -f .`,
    env: { EXEC_LOG_MAX_BYTES: "1G", EXEC_LOG_TOTAL_BYTES: "4G", SNAPSHOT_MAX_BYTES: "4G" },
  });
  daemon.provide(BINARY, "computerd");
  const out = join(daemon.tmp, "out");
  const prelude = [
    sizes,
    assignments({ IN: inputs, OUT: out, T: daemon.tmp, PORT: daemon.port, RPC_CLIENT_SECRET: SECRET }),
    'detach() { "$@" < /dev/null > $T/detached 2>&1 & echo $! >> $T/pids; }',
    FUNCTIONS,
    round.column === "disk" ? WITHOUT_DAEMON : WITH_DAEMON,
  ].join("\n");
  const run = (source: string) =>
    daemon.sh(`${prelude}\n${source}`).catch((error) => {
      throw new Error(String(error.message).replace(prelude, ""));
    });
  // The first look at the tree would compete for the cores.
  if (round.column !== "disk") assert((await daemon.fetch("/__computerd/checkpoint", { method: "POST" })).ok);
  const time = async (source: string) => Number(await run(`fsbench time ${quote(`exec > $OUT; ${source}`)}`));
  return { round, daemon, out, inputs, sh: run, time };
}

async function measureCase(bench: Bench, work: Work, time: () => Promise<number>): Promise<number> {
  const [samples, ends] = [[] as number[], [] as (() => unknown)[]];
  const [pids, owner] = [join(bench.daemon.tmp, "pids"), { after: (end: () => unknown) => void ends.push(end) }];
  const prepare = async (source: string) => {
    await bench.sh(source);
    const detached = existsSync(pids) ? readFileSync(pids, "utf8").match(/\d+/g) : [];
    for (const pid of detached ?? []) killAtEnd(owner, Number(pid));
  };
  try {
    rmSync(pids, { force: true });
    if (work.given) await prepare(work.given);
    const began = performance.now();
    while (samples.length < MOST_SAMPLES && performance.now() - began < ENOUGH_MS) {
      await prepare(`rm -f $OUT; touch $OUT; ${work.before ?? ""}`);
      samples.push(await time());
      await bench.sh(`{ ${work.check}; } || { head -c 1000 $OUT; false; }`);
    }
    await bench.sh(`stop; ${work.after ?? ""}`);
  } finally {
    for (const end of ends) await end();
  }
  return median(samples);
}

export function scenarioOf<Call>({ name, cases, covered, open }: Interface<Call>): Scenario {
  const rows = Object.entries(cases).flatMap(([title, [call, work]]) =>
    (work.fixed ? (["small"] as const) : (["small", "large"] as const)).map((size) => {
      const tool = work.plain ? ` (disk: ${/\bgit [\w-]+|\w+/.exec(work.plain)?.[0]})` : "";
      const id = `${name} ${title.replace("/api", "")} ${size}`.toLowerCase().replace(/[^a-z0-9]+/g, "-");
      return {
        id,
        size,
        call,
        work,
        of: title.split(",")[0],
        title: `${title}${work.fixed ? "" : `, ${size}`}${tool}`,
      };
    }),
  );
  return {
    name,
    columns: ["disk", "fuse", "shim"],
    heavy: true,
    rounds: 1,
    rows: Object.fromEntries(rows.map(({ id, title }) => [id, { title }])),
    async measure(round) {
      const [figures, isPlain] = [{} as Record<string, number>, round.column === "disk"];
      const wanted = rows.filter(({ id, work }) => round.wants(id) && (work.plain || !isPlain));
      for (const [size, group] of Map.groupBy(wanted, (row) => row.size)) {
        const bench = await openBench(round, size);
        const ours = isPlain ? undefined : await open(bench);
        const untimed = ours?.offered.filter((it) => !(it in covered) && !rows.some(({ of }) => of === it));
        assert.deepEqual(untimed ?? [], [], "these have no case");
        for (const { id, of, call, work } of group) {
          const time = () => ours?.time(call, of) ?? bench.time(work.plain ?? "");
          figures[id] = await measureCase(bench, work, time).catch((cause) => {
            throw new Error(`${id} failed`, { cause });
          });
        }
      }
      return figures;
    },
  };
}
