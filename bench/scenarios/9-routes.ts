// Every route, timed by curl, which leaves out its own start.

import { appendFileSync } from "node:fs";
import type { Daemon } from "../../tests/support/daemon.ts";
import { scenarioOf } from "../cases.ts";
import { timed } from "../scenario.ts";
import { WORK } from "../work.ts";

const json = (value: unknown) => `-d '${JSON.stringify(value)}'`;
const source = (text: string) => `-d "{\\"source\\": \\"${text}\\"}"`;
const answers = (check: string) => ({ check, fixed: true });
const edit = (old: string, text: string, all: boolean) =>
  `/api/edit/page ${json({ edits: [{ old, new: text, all }] })}`;

export default [
  // A call is the path, and more arguments for curl.
  scenarioOf<string>({
    name: "routes",
    covered: {
      "GET /api/exec": "cli-input",
      "GET /api/jobs/{id}/attach": "commands-attach-large",
      "GET /api/ports/{port}/connect": "commands-forward-large",
    },
    cases: {
      "GET /health": ["/health", answers("has ok")],
      "GET /api/openapi.json": ["/api/openapi.json", answers("has operationId")],
      "GET /api/watermarks": ["/api/watermarks", { check: "has Rev" }],
      "GET /__computerd/info": ["/__computerd/info", answers("has workers")],
      "GET /__computerd/stats": ["/__computerd/stats", { check: "has unsynced_changes" }],
      "GET /__computerd/metrics": ["/__computerd/metrics", { given: "sleepers", check: 'has "jobs_running.* $JOBS$"' }],
      "POST /__computerd/checkpoint": ["/__computerd/checkpoint", { before: "reset", check: "has ." }],

      "POST /api/jobs": [`/api/jobs?follow=output ${source("cat $IN/text")}`, WORK.output],
      "POST /api/run": [`/api/run ${source("cat $IN/text")}`, WORK.outputEnd],
      "GET /api/jobs": ["/api/jobs", WORK.jobs],
      "GET /api/jobs/{id}": ["/api/jobs/job1", { ...WORK.jobs, plain: "ps $(head -1 $T/pids)", check: "has sleep" }],
      "DELETE /api/jobs/{id}": ["/api/jobs/job", WORK.kill],
      "POST /api/jobs/{id}/signal": [`/api/jobs/job/signal ${json({ signal: "KILL" })}`, WORK.kill],
      "GET /api/jobs/{id}/output": ["/api/jobs/job/output", WORK.log],
      "GET /api/jobs/{id}/output, last lines": ["/api/jobs/job/output?tail=10", WORK.logTail],
      "GET /api/jobs/{id}/result": ["/api/jobs/job/result", WORK.logEnd],
      "GET /api/jobs/{id}/events": [
        "/api/jobs/job/events",
        { ...WORK.log, plain: "base64 -w0 $T/log", check: "test $(wc -c < $OUT) -ge $((TEXT * 32 * 4 / 3))" },
      ],
      "POST /api/jobs/{id}/stdin": [
        "/api/jobs/job/stdin -T $IN/text",
        {
          plain: "cat $IN/text | wc -c > $T/count",
          before:
            'rm -f $T/count; start job sh -c "head -c $((TEXT * 32)) | wc -c > $T/count"; await "test -e $T/count"',
          check: "stopped; test $(cat $T/count) = $((TEXT * 32))",
        },
      ],
      "DELETE /api/jobs/{id}/stdin": ["/api/jobs/job/stdin", { before: "start job cat", ...answers("stopped") }],
      "PUT /api/jobs/{id}/terminal": [
        `/api/jobs/job/terminal ${json({ rows: 7, columns: 9 })}`,
        {
          before: "stop; computerd exec -dt --id job -- sh -c 'while :; do stty size; sleep 0.01; done'",
          ...answers("await 'computerd logs job | grep -q \"7 9\"'"),
        },
      ],
      "GET /api/ports": ["/api/ports", WORK.ports],
      "GET /api/ports/{port}": ["/api/ports/$(cat $T/port)", WORK.ports],

      "GET /api/files/{path}": ["/api/files/text", WORK.download],
      "GET /api/files/{path}, a directory": ["/api/files/tree", WORK.list],
      "GET /api/files/{path}, in a snapshot": [
        "/api/files/text?snapshot=base",
        { ...WORK.download, plain: "git show :text", given: "snap" },
      ],
      "PUT /api/files/{path}": ["/api/files/copy -T $IN/text", WORK.upload],
      "DELETE /api/files/{path}": [
        "/api/files/copy?recursive=true",
        { plain: "rm -r copy", before: "cp -r $IN/tree copy", check: "test ! -e copy" },
      ],
      "GET /api/stat/{path}": ["/api/stat/text", { plain: "stat text", check: "has $((TEXT * 32))" }],
      "GET /api/lines/{path}": ["'/api/lines/text?start=51&count=10'", WORK.lines],
      "POST /api/edit/{path}": [edit("000000050", "fifty", false), WORK.edit],
      "POST /api/edit/{path}, every line": [edit("plain", "short", true), WORK.editAll],
      "POST /api/move": [
        `/api/move ${json({ from: "tree", to: "moved" })}`,
        { plain: "mv tree moved", check: "test ! -e tree && mv moved tree" },
      ],
      "GET /api/list/{path}": ["/api/list/tree?limit=10000", WORK.list],
      "GET /api/list/{path}, by name": ["'/api/list/.?recursive=true&glob=000007'", WORK.find],
      "GET /api/search": ["'/api/search?pattern=000000050&path=tree'", WORK.searchTree],
      "GET /api/search, one file": ["'/api/search?pattern=000000050&path=text'", WORK.searchFile],
      "GET /api/archive/{path}": [
        "/api/archive/tree",
        { plain: "tar -C tree -c .", check: "tar -tf $OUT | grep -c '[0-9]' | grep -qx $FILES" },
      ],
      "PUT /api/archive/{path}": [
        "/api/archive/copy -T $IN/tree.tar",
        { plain: "tar -C copy -xf $IN/tree.tar", before: "mkdir copy", check: "diff -r $IN/tree copy && rm -r copy" },
      ],
      "GET /api/changes": ["/api/changes?after=0", { plain: "find .", check: "has tree/000009" }],

      "POST /api/snapshots": ["/api/snapshots -d {}", WORK.snapshot],
      "GET /api/snapshots": ["/api/snapshots", WORK.snapshots],
      "DELETE /api/snapshots/{id}": ["/api/snapshots/base", WORK.deleteSnapshot],
      "GET /api/diff": ["/api/diff?from=base", WORK.diffTree],
      "GET /api/diff, one file": ["/api/diff?from=base", WORK.diffFile],
      "GET /api/diff/paths": ["/api/diff/paths?from=base", WORK.diffNames],
      "POST /api/snapshots/{id}/restore": ["/api/snapshots/base/restore -d {}", WORK.restore],
      "POST /api/jobs/{id}/undo": ["/api/jobs/job/undo -d {}", WORK.undo],
    },
    async open({ daemon, sh, out }) {
      const { paths } = (await (await daemon.fetch("/api/openapi.json")).json()) as { paths: Record<string, object> };
      const curl = `curl -fsS -H Expect: -H "Authorization: Bearer $RPC_CLIENT_SECRET" -w %{time_total} -o $OUT`;
      return {
        offered: Object.entries(paths).flatMap(([path, methods]) =>
          Object.keys(methods).map((method) => `${method.toUpperCase()} ${path}`),
        ),
        async time(call, route) {
          if (route === "GET /api/changes") return timed(() => catchUp(daemon, call, out));
          return 1000 * Number(await sh(`${curl} -X ${route.split(" ")[0]} ${daemon.url}${call}`));
        },
      };
    },
  }),
];

/** This stream has no end for curl to wait for. */
async function catchUp(daemon: Daemon, path: string, out: string): Promise<void> {
  for await (const piece of (await daemon.fetch(path)).body ?? []) {
    appendFileSync(out, piece);
    if (Buffer.from(piece).includes('"caughtUp":true')) return;
  }
}
