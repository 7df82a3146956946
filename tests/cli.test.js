// The commands exec, attach, ps, kill and cp, from a shell and from a real terminal.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { join } from "node:path";
import { describe, test } from "node:test";
import { defer, killAtEnd, needs, run, scratch, sh, startDaemon, succeeded, until, within } from "./support/index.ts";

async function start(t, options) {
  const daemon = await startDaemon(t, { secret: "s3cret", ...options });
  const env = { PATH: daemon.env.PATH, PORT: String(daemon.port), RPC_CLIENT_SECRET: "s3cret", LANG: "C.UTF-8" };
  const cwd = scratch(t);
  const attempt = (source) => run(["sh", "-ec", source], { env, cwd });
  return { daemon, env, cwd, attempt, local: async (source) => succeeded(source, await attempt(source)) };
}

describe("exec", () => {
  test("passes on arguments, input, both outputs and the status", async (t) => {
    const { attempt, local } = await start(t, { seed: "mkdir sub" });
    assert.deepEqual(await attempt(`echo in | computerd exec -- sh -c 'cat; echo "$0" >&2; exit 9' 'a $b'`), {
      code: 9,
      stdout: "in\n",
      stderr: "a $b\n",
    });
    assert.equal(await local(`B=2 computerd exec -w sub -e A=1=1 -e B sh -c 'echo $A $B \${PWD##*/}'`), "1=1 2 sub\n");
    await local("head -c 40000000 /dev/urandom > in; computerd exec cat < in > out; cmp in out");
    assert.equal(await local("yes | computerd exec head -n1"), "y\n");
  });

  test("tells its own failures from the command's", async (t) => {
    const { attempt } = await start(t);
    for (const [source, code, stderr] of [
      ["computerd exec no-such-program", 127, /no-such-program/],
      ["computerd exec --timeout 50ms sleep 600", 143, /ran out of time/],
      ["RPC_CLIENT_SECRET=wrong computerd exec true", 125, /has another secret/],
      ["RPC_CLIENT_SECRET= computerd exec -d true", 125, /wants its secret/],
      ["computerd exec --cpu-weight 0 true", 125, /weight/i],
      ["computerd exec --no-such-option true", 125, /--no-such-option/],
      ["computerd attach nobody", 125, /nobody: no such job/],
    ]) {
      const result = await attempt(source);
      assert.match(result.stderr, stderr);
      assert.equal(result.code, code, source);
    }
  });

  test("finds the daemon by URL and the secret in a file, and says when it is gone", async (t) => {
    const { daemon, attempt, local } = await start(t);
    const settings = `PORT= COMPUTERD_URL=${daemon.url}/ RPC_CLIENT_SECRET= RPC_CLIENT_SECRET_FILE=secret`;
    assert.equal(await local(`printf 's3cret\\r\\n' > secret; ${settings} computerd exec echo hi`), "hi\n");
    const waiting = attempt("computerd exec --id lost sleep 600");
    await until("the job", () => local("computerd ps | grep lost"));
    await daemon.crash();
    const { code, stderr } = await waiting;
    assert.equal(code, 125);
    assert.match(stderr, /^computerd: /);
  });

  test("exec and attach ride out rpcd's crashes, with no output lost or repeated", async (t) => {
    const { daemon, attempt, local } = await start(t);
    const wait = (n) => `echo ${n}; until [ -e go${n} ]; do sleep .02; done`;
    const input = "echo early; until [ -e more ]; do sleep .02; done; echo late";
    const source = `read x; echo $x; ${wait(1)}; ${wait(2)}; echo 3; cat; exit 3`;
    const clients = [attempt(`(${input}) | computerd exec --id job sh -c '${source}' > exec`)];
    await until("the job", () => local("grep 1 exec"));
    clients.push(attempt("computerd attach -n job > attach"));
    for (const n of [1, 2]) {
      await until("the output", () => local(`grep ${n} exec; grep ${n} attach`));
      await daemon.killWorker("rpcd");
      await daemon.sh(`touch go${n}`);
    }
    await until("a new connection", () => local("grep 3 exec"));
    await local("touch more");
    for (const result of await Promise.all(clients)) assert.deepEqual(result, { code: 3, stdout: "", stderr: "" });
    assert.equal(await local("cat exec attach"), "early\n1\n2\n3\nlate\n".repeat(2));
  });

  test("input that a crash may have lost fails the command", async (t) => {
    const { daemon, attempt, local } = await start(t);
    const client = attempt(
      "computerd exec --id job sh -c 'head -c1 > /dev/null; echo ready; sleep 600' < /dev/zero > out",
    );
    await until("the job", () => local("grep ready out"));
    await daemon.killWorker("rpcd");
    assert.partialDeepStrictEqual(await client, {
      code: 125,
      stderr: "computerd: job job: lost the daemon while input was on its way\n",
    });
    await until("its end", () => local("computerd ps -a | grep SIGTERM"));
  });

  test("a slow reader gets everything, whatever is typed meanwhile", async (t) => {
    const { local } = await start(t);
    const source = "(sleep 7; echo k) | computerd exec -- head -c 1500000 /dev/zero | (sleep 9; wc -c)";
    assert.equal(await local(source), "1500000\n");
  });

  test("input ends on a terminal even in mid-line, and is left alone with -n", async (t) => {
    const { local } = await start(t);
    assert.equal(await local("printf abc | computerd exec -t -- cat"), "abcabc");
    assert.equal(await local("echo mine | { computerd exec -n cat; sed s/m/f/; }"), "fine\n");
  });

  test("a signal that it was told to ignore is not passed on", async (t) => {
    const { local } = await start(t);
    const command = "sh -c 'trap \"exit 7\" USR2; echo ready; while :; do sleep .02; done'";
    const source = `nohup computerd exec ${command} > out & until grep -q ready out; do sleep .02; done
      kill -HUP $!; kill -USR2 $!; wait $! || echo $?`;
    assert.equal(await local(source), "7\n");
  });

  test("passes on signals, even behind input that the command does not read", async (t) => {
    const { daemon, env } = await start(t);
    const source = "trap 'exit 42' TERM; echo ready; while :; do sleep .05; done";
    const child = spawn(join(daemon.bin, "computerd"), ["exec", "sh", "-c", source], { env });
    killAtEnd(t, child.pid);
    child.stdin.on("error", () => {}).write(Buffer.alloc(30_000_000));
    await within("the command", once(child.stdout, "data"));
    child.kill("SIGTERM");
    assert.deepEqual(await within("its end", once(child, "exit")), [42, null]);
  });

  test("ends the command when nobody reads its output", async (t) => {
    const { local } = await start(t);
    assert.equal(await local("computerd exec --id yes yes | head -n1"), "y\n");
    await until("its end", () => local("computerd ps -a | grep 'yes.*SIGPIPE'"));
    await local(`computerd exec --id deaf sh -c 'trap "" PIPE; exec yes' | head -n1`);
    await until("its end", () => local("computerd ps -a | grep 'deaf.*SIGTERM'"));
  });
});

test("a detached job is listed, attached to and killed", async (t) => {
  const { attempt, local } = await start(t);
  const id = (await local(`computerd exec -di sh -c 'echo early; read x; echo "$x"; exit 4'`)).trim();
  await local("computerd exec -d --id sleeper sleep 600");
  assert.match(await local("computerd ps"), /^ID .*\n.*\nsleeper +\d+ +running .* sleep 600\n$/);
  assert.deepEqual(await attempt(`echo late | computerd attach ${id}`), {
    code: 4,
    stdout: "early\nlate\n",
    stderr: "",
  });
  assert.equal(await local("computerd ps -q"), "sleeper\n");
  assert.deepEqual(await attempt("computerd kill -s int nobody sleeper"), {
    code: 1,
    stdout: "",
    stderr: "computerd: nobody: no such job\n",
  });
  assert.equal((await attempt("computerd attach sleeper")).code, 130);
  const { jobs } = JSON.parse(await local("computerd ps -a --json"));
  assert.deepEqual(
    jobs.map(({ exit }) => exit.code),
    [4, 130],
  );
});

test("attaching with no input leaves the job's input open", async (t) => {
  const { attempt, local } = await start(t);
  for (const flag of ["-t", "-i"]) {
    await local(`computerd exec -d ${flag} --id job sh -c 'read x; exit $x'`);
    await attempt("timeout -s KILL 1 computerd attach job < /dev/null");
    assert.equal((await attempt("echo 6 | computerd attach job")).code, 6, flag);
  }
});

test("kill takes a signal as kill(1) does", async (t) => {
  const { attempt, local } = await start(t);
  for (const signal of ["-9", "-KILL", "-s 9", "-sigkill"]) {
    const source = `computerd exec -d --id job sleep 600; computerd kill ${signal} job`;
    await local(source);
    assert.equal((await attempt("computerd attach job")).code, 137, signal);
  }
});

describe("cp", () => {
  const DESCRIBE =
    "find . -printf '%p %y %m %l %Ts\\n' | LC_ALL=C sort; find . -type f -exec cksum {} + | LC_ALL=C sort";

  test("a tree goes in and comes out unchanged", async (t) => {
    const { daemon, local } = await start(t);
    await local(`mkdir -p src/empty src/closed; cd src; head -c 3000000 /dev/urandom > big; : > 'a b%?#é'
      echo x > closed/f; chmod 750 big; ln -s '../no where&x' link; touch -hd @1600000000 * .; chmod 555 closed`);
    const original = await local(`cd src; ${DESCRIBE}`);
    await local("computerd cp src :; computerd cp :src back");
    assert.equal(await daemon.sh(`cd src; ${DESCRIBE}`), original);
    assert.equal(await local(`cd back; ${DESCRIBE}`), original);
    await local("chmod -R u+w .");
    await daemon.sh("chmod -R u+w src");
  });

  test("paths mean what they mean to cp", async (t) => {
    const { daemon, local, attempt } = await start(t);
    await local(`mkdir d out; echo 1 > d/f; chmod 700 d
      computerd cp d/f :renamed; computerd cp d :copy; computerd cp d :copy; computerd cp d/. :
      computerd cp d/f :${daemon.mount}/copy/absolute; computerd cp :copy/. out; computerd cp :renamed out/`);
    const files = "find . -type f | LC_ALL=C sort | xargs";
    assert.equal(await daemon.sh(`${files}; stat -c %a .`), "./copy/absolute ./copy/d/f ./copy/f ./f ./renamed\n750\n");
    assert.equal(await local(`cd out; ${files}`), "./absolute ./d/f ./f ./renamed\n");
    for (const [args, cause] of [
      ["d out", /colon/],
      ["nothing :", /nothing: no such file/],
      [":nothing .", /nothing: no such file/],
      ["d/f :nothing/", /no such directory/],
      ["d/f :/elsewhere", /outside the workspace/],
    ]) {
      const { code, stderr } = await attempt(`computerd cp ${args}`);
      assert.equal(code, 1, args);
      assert.match(stderr, cause);
    }
  });

  test("several sources go into a directory", async (t) => {
    const { local, attempt } = await start(t);
    await local("mkdir d out; echo 1 > a; echo 2 > d/a; computerd cp a d :; computerd cp :a :d out");
    assert.equal(await local("cat out/a out/d/a"), "1\n2\n");
    assert.match((await attempt("computerd cp a d :a")).stderr, /a: no such directory/);
    assert.match((await attempt("computerd cp a d/a :")).stderr, /both become a/);
  });

  test("many small files arrive as they would one by one", async (t) => {
    const { daemon, local, attempt } = await start(t, { seed: "mkdir -m 750 to; ln -s to link; ln -s ../kept to/a" });
    await local(`echo 1 > a; echo 2 > b; chmod 4711 b; touch -d @1000000000 b; ln -s a c; head -c 2M /dev/zero > d
      computerd cp a b /proc/version c d :link; computerd cp a b :; computerd cp b a :${daemon.mount}/`);
    assert.equal(
      await daemon.sh("cat to/a to/b a b; cat /proc/version | cmp - to/version; ls"),
      "1\n2\n1\n2\na\nb\nlink\nto\n",
    );
    const facts = "stat -c %a to; stat -c '%a %Y' to/b; readlink to/c; wc -c < to/d";
    assert.equal(await daemon.sh(facts), "750\n711 1000000000\na\n2097152\n");
    assert.equal(
      await local("mkdir out; computerd cp :to/a :to/d :to/b :to/c out; cat out/a out/b out/c"),
      "1\n2\n1\n",
    );
    await daemon.sh("rm b; mkdir b");
    const { code, stderr } = await attempt("computerd cp a b :");
    assert.deepEqual([code, /"b".*directory/.test(stderr)], [1, true], stderr);
  });

  test("a symlink named as the destination is never replaced", async (t) => {
    const { daemon, local, attempt } = await start(t, { seed: "mkdir rel; ln -s rel current; echo new > f" });
    await local("echo x > x; computerd cp x :current; computerd cp x :current/y");
    assert.equal(await daemon.sh("ls rel; ln -s f to-file"), "x\ny\n");
    assert.match((await attempt("computerd cp x :to-file")).stderr, /symlink to f/);
    assert.equal(await daemon.sh("readlink current"), "rel\n");
    await local("ln -s /proc/self/fd/1 out; ln -s x link; ln -s nowhere dangling");
    assert.equal(await local("computerd cp :f out | cat; computerd cp :f out > got; cat got"), "new\nnew\n");
    assert.equal(await local("computerd cp :f link; cat x; readlink link"), "new\nx\n");
    assert.match((await attempt("computerd cp :f dangling")).stderr, /cannot follow dangling/);
  });

  test("what is not UTF-8 is reported, and the rest is copied", async (t) => {
    const make = (dir) =>
      `mkdir ${dir}; touch ${dir}/ok "${dir}/$(printf '\\351')"; ln -s "$(printf '\\351')" ${dir}/link`;
    const { daemon, local, attempt } = await start(t, { seed: make("theirs") });
    await local(make("ours"));
    for (const paths of ["ours :", ":theirs ."]) {
      const { code, stderr } = await attempt(`computerd cp ${paths}`);
      assert.match(`${code} ${stderr}`, /^1 computerd: skipped 2 in .*UTF-8/);
    }
    assert.deepEqual([await daemon.sh("ls ours"), await local("ls theirs")], ["ok\n", "ok\n"]);
  });

  test("an interrupted download leaves nothing", async (t) => {
    const { local } = await start(t, { seed: "truncate -s 2G big" });
    const source = `computerd cp :big . & until ls -A | grep -q computerd-; do sleep .01; done
      kill $!; wait $! || echo $?; ls -A`;
    assert.equal(await local(source), "143\n");
  });

  test("a download follows no local symlink and sets no set-id bit", async (t) => {
    const { daemon, local, attempt } = await start(t);
    await daemon.sh("mkdir -p a b/sub; echo new > a/f; chmod 4755 a/f; echo new > b/sub/f");
    await local(
      "mkdir -p a b other; echo old > other/f; ln -s ../other/f a/f; ln -s ../other b/sub; computerd cp :a .",
    );
    assert.equal((await attempt("computerd cp :b .")).code, 1);
    assert.equal(await local("cat other/f a/f; stat -c %a a/f"), "old\nnew\n755\n");
  });
});

describe("in tmux", needs("tmux", "nano"), () => {
  async function startTerminal(t) {
    const context = await start(t);
    const { env, cwd } = context;
    const tmux = async (...args) =>
      succeeded("tmux", await run(["tmux", "-S", join(cwd, "tmux"), "-f", "/dev/null", ...args], { env, cwd }));
    await tmux("new-session", "-d", "-x", "100", "-y", "30", "env PS1='local> ' sh");
    defer(t, () => tmux("kill-server"));
    const screen = () => tmux("capture-pane", "-p");
    const shows = (pattern) =>
      until(pattern, async () => pattern.test(await screen())).catch(async () => assert.match(await screen(), pattern));
    const press = (...keys) => tmux("send-keys", ...keys);
    await shows(/local>/);
    return { ...context, tmux, screen, shows, press, type: (line) => press(line, "Enter") };
  }

  test("a shell: its size, Ctrl-C, a resize, detaching and coming back", needs("a clean Ctrl-C"), async (t) => {
    const { tmux, shows, press, type, local } = await startTerminal(t);
    await type("stty -g > before; computerd exec -it --id shell -e PS1='remote> ' sh");
    await shows(/^remote>/m);
    await type("stty size; kept=yes");
    await shows(/^30 100$/m);
    await type("sh -c 'echo sleeping; exec sleep 600'");
    await shows(/^sleeping$/m);
    await press("C-c");
    await type("echo status $?");
    await shows(/status 130$/m);
    await type("until [ \"$(stty size)\" = '20 90' ]; do sleep .05; done; echo resized");
    await tmux("resize-window", "-x", "90", "-y", "20");
    await shows(/^resized$/m);
    // The replay will ask the terminal this again, and the job must not get that answer.
    await type("printf '\\033[6n'; read answer; echo got");
    await shows(/\^\[\[\d+;\d+R/);
    await press("Enter");
    await shows(/^got$/m);

    await press("C-p", "C-q");
    await shows(/detached.*\nlocal>/);
    await tmux("resize-window", "-x", "80", "-y", "25");
    await type("clear; computerd attach shell; echo ended with $?; stty -g > after");
    await shows(/^got\nremote>$(?![\s\S]*local>)/m);
    await type("until [ \"$(stty size)\" = '25 80' ]; do sleep .05; done; echo kept: $kept; exit 5");
    await shows(/^kept: yes\nended with 5\nlocal>/m);
    await local("cmp before after");
  });

  test("a command in the background is not stopped, and reads once it is in front", async (t) => {
    const { shows, type } = await startTerminal(t);
    await type("computerd exec sh -c 'sleep .5; echo behind; read x; echo got $x' &");
    await shows(/behind$/m);
    await type("fg");
    await type("this");
    await shows(/^got this$/m);
  });

  test("an editor, left and taken up again", async (t) => {
    const { daemon, shows, press, type } = await startTerminal(t);
    await type("computerd exec -t --id editor nano note.txt");
    await shows(/GNU nano.*note\.txt/);
    await type("first line");
    await shows(/^first line$/m);
    await press("C-p", "C-q");
    await shows(/detached.*\nlocal>/);
    await type("computerd attach editor; echo ended with $?");
    await shows(/GNU nano[\s\S]*^first line$(?![\s\S]*local>)/m);
    await press("sécond", "C-s", "C-x");
    await shows(/ended with 0/);
    assert.equal(await daemon.sh("cat note.txt"), "first line\nsécond\n");
  });

  test("Ctrl-C reaches a command without a terminal, and cp shows progress", needs("a clean Ctrl-C"), async (t) => {
    const { cwd, shows, press, type } = await startTerminal(t);
    await type(`computerd exec sh -c 'trap "exit 7" INT; echo ready; sleep 600'; echo ended with $?`);
    await shows(/^ready$/m);
    await press("C-c");
    await shows(/ended with 7/);
    await sh("head -c 3145728 /dev/zero > file", { cwd });
    await type("computerd cp file :");
    await shows(/█+ 3\.00 MiB\/3\.00 MiB/);
  });
});
