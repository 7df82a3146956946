// Small projects for real tools to work on, and those tools.

import { realpathSync } from "node:fs";
import { join } from "node:path";
import { CHECKOUT, type Daemon } from "./daemon.ts";
import { quote, sh } from "./process.ts";
import { mountAt } from "./workspaces.ts";

/** Shell source that sets git and the package managers up for a user without a home or a network. */
export const TOOL_SETTINGS = `export HOME="$TMPDIR/home" GIT_AUTHOR_NAME=test GIT_COMMITTER_NAME=test \
  GIT_AUTHOR_EMAIL=test@example.com GIT_COMMITTER_EMAIL=test@example.com CI=true \
  GIT_CONFIG_COUNT=2 GIT_CONFIG_KEY_0=gc.autoDetach GIT_CONFIG_VALUE_0=false \
  GIT_CONFIG_KEY_1=maintenance.auto GIT_CONFIG_VALUE_1=false \
  npm_config_offline=true npm_config_audit=false npm_config_fund=false npm_config_update_notifier=false
mkdir -p "$HOME"
`;

/** Shell source that writes a C program. `./hello` prints the `greeting` of greeting.c. */
export const C_PROJECT = String.raw`
printf 'hello: main.o greeting.o\n\t$(CC) -o $@ $^\n' > Makefile
printf '#include <stdio.h>\nextern const char *greeting;\nint main(void) { puts(greeting); }\n' > main.c
echo 'const char *greeting = "hello";' > greeting.c
`;

/** Writes a package into `dir` that needs real packages, and brings them as tarballs. */
export async function writeNpmProject(dir: string, packages = ["ws", "capnweb-0.12"]): Promise<void> {
  const dependencies = Object.fromEntries(packages.map((name, i) => [name, `file:vendor/${i}.tgz`]));
  const pack = (name: string, i: number) =>
    `tar -czf vendor/${i}.tgz --transform 's,^\\.,package,' -C ${quote(join(CHECKOUT, "node_modules", name))} .`;
  const manifest = JSON.stringify({ name: "app", version: "1.0.0", dependencies });
  await sh(`mkdir -p ${quote(dir)}/vendor; cd ${quote(dir)}; cat > package.json; ${packages.map(pack).join(";")}`, {
    input: manifest,
  });
}

export function provideNode(daemon: Daemon): void {
  daemon.provide(process.execPath, "node");
}

export function providePnpm(daemon: Daemon): void {
  daemon.provide(realpathSync(join(CHECKOUT, "node_modules/.bin/pnpm")), "pnpm");
}

/** The toolchain may be in a private home, so commands get a read-only mount of it. Call before the start. */
export async function provideRust(daemon: Daemon): Promise<void> {
  const toolchain = join(daemon.dir, "rust");
  await mountAt(toolchain, `--bind -o ro ${quote((await sh("rustc --print sysroot")).trim())}`);
  daemon.env.PATH = `${toolchain}/bin:${daemon.env.PATH}`;
}
