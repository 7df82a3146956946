// Work that more than one interface offers: the plain tool for it, what it needs, and how it is checked.

import type { Work } from "./cases.ts";

const LOGGED = 'complete "cat $IN/text"';
const LINES_LOGGED = `complete "while read -r line; do echo \\$line; done < $IN/page"`;
const CHANGE = "for file in tree/*; do echo more >> $file; done";
const CHANGED = { given: "snap", before: CHANGE, after: "reset" };
const ENDS_WITH_TEXT = 'has "line 0*$TEXT of"';
const IS_RESTORED = "diff -r $IN/tree tree";

export const WORK = {
  output: { plain: "cat $IN/text", check: "cmp $OUT $IN/text" },
  outputEnd: { plain: "cat $IN/text | tail -c 20000", check: ENDS_WITH_TEXT },
  log: { plain: "cat $T/log", given: LOGGED, check: "cmp $OUT $IN/text" },
  logEnd: { plain: "tail -c 1000000 $T/log", given: LOGGED, check: ENDS_WITH_TEXT },
  logTail: { plain: "tail $T/log", given: LOGGED, check: `${ENDS_WITH_TEXT} && counts 10 'plain text'` },
  lineLog: { plain: "cat $T/log", given: LINES_LOGGED, check: "cmp $OUT $IN/page" },
  lineLogTail: { plain: "tail $T/log", given: LINES_LOGGED, check: 'has "line 0*$PAGE of"' },
  jobs: {
    plain: "ps -o pid,stat,time,args $(cat $T/pids)",
    given: "sleepers",
    check: `counts $JOBS 'sleep 600\\|"running"'`,
  },
  kill: {
    plain: "kill -9 $(cat $T/pids)",
    before: "rm -f $T/pids; start job sleep 600",
    check: "stopped",
    fixed: true,
  },
  ports: { plain: "ss -ltnp", given: "sleepers; serve", check: "has $(cat $T/port) && has perl" },
  upload: {
    plain: "cp --reflink=never $IN/text copy",
    before: "rm -f copy",
    check: "cmp $IN/text copy",
    after: "rm copy",
  },
  download: { plain: "cat text", check: "cmp $OUT $IN/text" },
  lines: { plain: "sed -n '51,60p;$=' text", check: "has 'line 0*60 of' && counts 10 'plain text'" },
  edit: {
    plain: "sed -i s/000000050/fifty/ page",
    before: "cp $IN/page .",
    check: "sed s/000000050/fifty/ $IN/page | cmp - page",
    after: "reset",
  },
  editAll: {
    plain: "sed -i s/plain/short/ page",
    before: "cp $IN/page .",
    check: "sed s/plain/short/ $IN/page | cmp - page",
    after: "reset",
  },
  list: { plain: "ls -l tree", check: "has 000000 && has 000009" },
  find: { plain: "find . -name 000007", check: "has tree/000007" },
  searchTree: { plain: "rg -n 000000050 tree", check: "counts 1 tree/000001" },
  searchFile: { plain: "rg -n 000000050 text", check: "counts 1 '000000050 of'" },
  snapshot: { ...CHANGED, plain: "git add -A; git write-tree", check: "has '[0-9]'" },
  snapshots: { given: "for i in $(seq $JOBS); do computerd snapshot take; done; snap", check: "has base" },
  deleteSnapshot: {
    before: `${CHANGE}; snap; reset; computerd snapshot take`,
    check: "! computerd snapshot list | grep base",
  },
  diffTree: { ...CHANGED, plain: "git diff", check: "has '^+more'" },
  diffFile: {
    ...CHANGED,
    plain: "git diff",
    before: "sed '0~10s/plain/other/' $IN/page > page",
    check: "has '^+line 0*10 of a other'",
  },
  diffNames: { ...CHANGED, plain: "git diff --name-status", check: "has tree/000009" },
  restore: { plain: "git read-tree -u --reset $(cat $T/base)", given: "snap", before: CHANGE, check: IS_RESTORED },
  undo: { plain: "git read-tree -u --reset $(cat $T/base)", before: `undoable '${CHANGE}'`, check: IS_RESTORED },
} satisfies Record<string, Work>;
