export interface SeedCommandOptions {
  /** `base64` builds a line without quotes, for exec layers that mangle them. Default: `quoted`. */
  argvEncoding?: "quoted" | "base64";
}

/** But for `name`, `socket`, `noStart` and `binary`, these take effect only when a daemon is started. */
export interface SeedScriptConfig extends SeedCommandOptions {
  /** With the working directory, this decides which daemon is used. Default: `daemond-seed`. */
  name?: string;
  socket?: string;
  /** Default: 38989, or a free port if that is taken. */
  ssePort?: number;
  /** Fail if `ssePort` is taken. */
  sseStrictPort?: boolean;
  /** How much of a detached job's output is kept. Default: 4 MiB. */
  maxJobOutputBytes?: number;
  /** How long a detached job is kept after its end. Default: 10 minutes. */
  jobRetentionMs?: number;
  /** Fail if no daemon is running, instead of starting one. For a socket that `JOB_SOCKET` names. */
  noStart?: boolean;
  /** Where the binary is in the sandbox. Default: `computerd`, found through `PATH`. */
  binary?: string;
}

export interface SeedCommandInput {
  command: string;
  args?: string[];
  cwd?: string;
  env?: Record<string, string>;
  /** Join `command` and `args` with spaces, and run that with `/bin/sh -c`. */
  shell?: boolean;
  /** Default: one minute, or none if detached. */
  timeoutMs?: number;
  /** Answer at once, with a `jobId` for later requests. */
  detach?: boolean;
  /** Keep stdin open for writes. Needs `detach`. */
  stdin?: boolean;
  requestId?: string;
}

/** Each names a job by its `jobId`. */
export type SeedJobInput = { requestId?: string } & (
  | { wait: string; timeoutMs?: number }
  | { status: string }
  | { kill: string; signal?: string }
  | { stdin: string; data: string; encoding?: "utf8" | "base64" }
  | { closeStdin: string }
);

export type SeedInput = SeedCommandInput | SeedJobInput;

export interface SeedCommandResult {
  jobId: string;
  /** Null if the command could not start. */
  pid: number | null;
  status: "running" | "exited";
  /** Null while it runs, and after death by a signal. */
  exitCode: number | null;
  signal: string | null;
  stdout: string;
  stderr: string;
  combined: string;
  /** Whether the start of any of the three strings is missing. */
  truncated: boolean;
  stdoutBytes: number;
  stderrBytes: number;
}

export interface SeedDaemonInfo {
  reused: boolean;
  pid: number | null;
  sseUrl: string;
}

export interface SeedInvocationResult {
  token: string;
  requestId: string;
  daemon: SeedDaemonInfo;
  command: SeedCommandResult;
}

export interface SeedHealthPayload {
  state: "running";
  version: string;
  pid: number;
  uptime: number;
  sseUrl: string;
}

export interface SeedEventFilter {
  channel?: string;
  type?: string;
}

/** A script for `node -e SCRIPT PAYLOAD`, which calls the native launcher. */
export function daemonSeedScript(config?: SeedScriptConfig): string;

/** A shell command line that makes one request. A string payload is a program's name, or JSON. */
export function daemonSeedScriptCommand(
  config: SeedScriptConfig | undefined,
  payload: string | SeedInput,
  options?: SeedCommandOptions,
): string;

/** Reads the result from the last line of the launcher's standard output. */
export function parseSeedInvocationOutput(stdout: string): SeedInvocationResult;
