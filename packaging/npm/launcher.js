/** @import * as api from "./index" */

const NUMBERS = /** @type {const} */ ([
  ["ssePort", "--sse-port", 65535],
  ["maxJobOutputBytes", "--max-job-output-bytes", Number.MAX_SAFE_INTEGER],
  ["jobRetentionMs", "--job-retention-ms", Number.MAX_SAFE_INTEGER],
]);

/**
 * The launcher's command line, up to its payload.
 * @param {api.SeedScriptConfig} [config]
 */
function launcher(config) {
  const words = [config?.binary || "computerd", "job"];
  if (config?.name?.trim()) words.push(`--name=${config.name}`);
  if (config?.socket) words.push(`--socket=${config.socket}`);
  if (config?.sseStrictPort === true) words.push("--sse-strict-port");
  if (config?.noStart === true) words.push("--no-start");
  for (const [key, flag, most] of NUMBERS) {
    const value = config?.[key];
    if (value === undefined) continue;
    if (!Number.isInteger(value) || value < 1 || value > most) {
      throw new Error(`computerd-jobs: ${key} must be an integer between 1 and ${most}, not ${value}`);
    }
    words.push(`${flag}=${value}`);
  }
  return [...words, "--"];
}

/** @param {string} binary */
const notFound = (binary) => `cannot run ${binary}: install computerd in the sandbox, or set "binary" to its path`;
/** @param {string} word */
const quote = (word) => `'${word.replaceAll("'", `'\\''`)}'`;
/** @param {string} text */
const base64 = (text) => Buffer.from(text).toString("base64");

/** @type {typeof api.daemonSeedScript} */
function daemonSeedScript(config) {
  const [binary, ...args] = launcher(config);
  const call = `${JSON.stringify(binary)},${JSON.stringify(args)}.concat(process.argv.slice(1))`;
  return [
    `const result=require("node:child_process").spawnSync(${call},{stdio:"inherit"})`,
    `if(result.error)console.error(${JSON.stringify(notFound(binary))},"("+result.error.code+")")`,
    "process.exitCode=result.error?127:result.status??1",
  ].join(";");
}

/** @type {typeof api.daemonSeedScriptCommand} */
function daemonSeedScriptCommand(config, payload, options) {
  const words = launcher(config);
  const text = typeof payload === "string" ? payload : JSON.stringify(payload);
  const encoding = options?.argvEncoding ?? config?.argvEncoding ?? "quoted";
  // The host's shell names a missing binary. A shell of our own would add a third to each call.
  if (encoding === "quoted") return [...words, text].map(quote).join(" ");
  const complain = `{ printf "%s\\n" ${quote(notFound(words[0]))} >&2; exit 127; }`;
  const program = `command -v ${quote(words[0])} >/dev/null || ${complain}; exec ${words.map(quote).join(" ")} "$1"`;
  if (encoding === "base64") return `printf %s ${base64(program)} | base64 -d | sh -s b64:${base64(text)}`;
  throw new Error(`computerd-jobs: argvEncoding must be "quoted" or "base64", not ${encoding}`);
}

/** @type {typeof api.parseSeedInvocationOutput} */
function parseSeedInvocationOutput(stdout) {
  const output = stdout.trim();
  const line = output.slice(output.lastIndexOf("\n") + 1);
  try {
    return JSON.parse(line);
  } catch (cause) {
    const found = line
      ? JSON.stringify(line.slice(0, 200))
      : "nothing: see its stderr, and check that computerd is installed";
    throw new Error(`computerd-jobs: expected JSON output from the launcher, and got ${found}`, { cause });
  }
}

module.exports = { daemonSeedScript, daemonSeedScriptCommand, parseSeedInvocationOutput };
