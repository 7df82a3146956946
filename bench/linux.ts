// The Linux source tree, as an input that nothing here was tuned to.

import { quote, sh } from "../tests/support/process.ts";
import type { Round } from "./scenario.ts";

/** A copy of the directory that `LINUX_TREE` names, or else of Debian's `linux-source` package. */
export function linuxTree(round: Round): Promise<string> {
  const given = process.env.LINUX_TREE;
  const unpack = given
    ? `cp -a ${quote(given)}/. .`
    : 'tar -x --strip-components=1 -f "$(ls /usr/src/linux-source-*.tar.xz | tail -n1)"';
  // Debian's .gitignore ends by ignoring everything.
  const source = `${unpack}; sed -i '/^# Debian packaging/,$d' .gitignore; chmod -R a+rX .; sync -f .`;
  return round.fixture("linux", (cwd) => sh(source, { cwd, timeoutMs: 3_600_000 }));
}
