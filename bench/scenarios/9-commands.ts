// Every command. Its time includes the start of the client.

import { scenarioOf } from "../cases.ts";
import { WORK } from "../work.ts";

const FETCH = "curl -sS --http0.9 127.0.0.1:$(cat $T/port)";
const FORWARD = `if [ $PORT != 0 ]; then
    detach computerd forward 0:$(cat $T/port); await "grep -qs forwarding $T/detached"
    sed 's/.*:\\([0-9]*\\) .*/\\1/' $T/detached > $T/port
  fi`;
const TREE_COPY = { before: "mkdir copy", check: "diff -r $IN/tree copy && rm -r copy" };
const TREE_OUT = { before: "mkdir $T/copy", check: "diff -r $IN/tree $T/copy && rm -r $T/copy" };

export default [
  // A call is shell source.
  scenarioOf<string>({
    name: "commands",
    covered: { job: "job-warm", mcp: "mcp-tools-exec-small" },
    cases: {
      "exec, output": ["computerd exec -n -- cat $IN/text", WORK.output],
      "exec, input and output": [
        "cat $IN/text | computerd exec -- cat",
        { ...WORK.output, plain: "cat $IN/text | cat" },
      ],
      "exec, a write for each line": [
        "computerd exec -n -- grep --line-buffered . $IN/page",
        { plain: "grep --line-buffered . $IN/page | cat", check: "cmp $OUT $IN/page" },
      ],
      "exec, on a terminal": [
        "computerd exec -nt -- cat $IN/page",
        { plain: 'script -qc "cat $IN/page" /dev/null < /dev/null', check: "tr -d '\\r' < $OUT | cmp - $IN/page" },
      ],
      attach: ["computerd attach -n job", WORK.log],
      logs: ["computerd logs job", WORK.log],
      "logs, last lines": ["computerd logs --tail 10 job", WORK.logTail],
      "attach, a write for each line": ["computerd attach -n job", WORK.lineLog],
      "logs, a write for each line": ["computerd logs job", WORK.lineLog],
      "logs, the last of those": ["computerd logs --tail 10 job", WORK.lineLogTail],
      ps: ["computerd ps", WORK.jobs],
      kill: [
        "computerd kill -9 $(seq -f job%g $JOBS)",
        { ...WORK.kill, before: "rm -f $T/pids; sleepers", fixed: false },
      ],
      ports: ["computerd ports", WORK.ports],
      forward: [FETCH, { ...WORK.output, plain: FETCH, given: `serve; ${FORWARD}` }],
      "cp, a file in": ["computerd cp $IN/text :copy", WORK.upload],
      "cp, a file out": ["computerd cp :text $OUT", WORK.download],
      "cp, a tree in": ["computerd cp $IN/tree/. :copy", { ...TREE_COPY, plain: "cp -a $IN/tree/. copy" }],
      "cp, many files in": ["computerd cp $IN/tree/* :copy", { ...TREE_COPY, plain: "cp -a $IN/tree/* copy" }],
      "cp, a tree out": ["computerd cp :tree/. $T/copy", { ...TREE_OUT, plain: "cp -a tree/. $T/copy" }],
      "cp, many files out": [
        "computerd cp $(ls tree | sed s,^,:tree/,) $T/copy",
        { ...TREE_OUT, plain: "cp -a $(ls tree | sed s,^,tree/,) $T/copy" },
      ],
      "snapshot, take": ["computerd snapshot take", WORK.snapshot],
      "snapshot, list": ["computerd snapshot list", WORK.snapshots],
      "snapshot, delete": ["computerd snapshot delete base", WORK.deleteSnapshot],
      diff: ["computerd diff base", WORK.diffTree],
      "diff, counts": ["computerd diff --stat base", { ...WORK.diffNames, plain: "git diff --stat" }],
      restore: ["computerd restore base", WORK.restore],
      undo: ["computerd undo job", WORK.undo],
      status: ["computerd status", { given: "sleepers", check: 'has " $JOBS running"' }],
      health: ["computerd health", { check: "has ok", fixed: true }],
      check: [
        "PORT=0 MOUNT_POINT=$T/mount STATE_DIR=$T/state FUSE_MOUNT=shim computerd check",
        { check: "has workspace", fixed: true },
      ],
      generate: ["computerd generate completions bash", { check: "has complete", fixed: true }],
      help: ["computerd help", { check: "has Usage", fixed: true }],
    },
    async open({ sh, time }) {
      const offered = await sh("computerd --help | sed -n '/^Commands:/,/^$/s/^  \\([a-z]\\+\\) .*/\\1/p'");
      return { offered: offered.trim().split("\n"), time };
    },
  }),
];
