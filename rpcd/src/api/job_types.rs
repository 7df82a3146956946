//! Jobs as JSON.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroU64};
use std::time::{Duration, UNIX_EPOCH};

use ipc::jobs::{self, Cause, Outcome, Program, StdinState};
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A job to start. Give `argv` or `source`, not both.
#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[schema(examples(json!({"source": "echo hello"}), json!({"argv": ["ls", "-l"], "timeoutMs": 5000})))]
pub struct NewJob {
    /// Default: a random one. An ended job's id may be used again.
    #[schema(min_length = 1)]
    pub id: Option<String>,
    /// A program, found through `PATH`, and its arguments.
    #[schema(min_items = 1)]
    pub argv: Option<Vec<String>>,
    /// Source for the shell.
    pub source: Option<String>,
    /// Absolute, or relative to the workspace. Default: the workspace.
    pub cwd: Option<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// Then SIGTERM, and SIGKILL 5 seconds later. Default: no timeout.
    #[schema(value_type = Option<u64>, format = "uint64", minimum = 1)]
    pub timeout_ms: Option<NonZeroU64>,
    /// Keep stdin open for writes. Default: `/dev/null`.
    #[serde(default)]
    pub stdin: bool,
    /// Run on a terminal of this size. It takes writes, and all output is stdout.
    pub terminal: Option<TerminalSize>,
    #[serde(default)]
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[schema(value_type = u16, minimum = 1, maximum = 65535)]
    pub rows: NonZeroU16,
    #[schema(value_type = u16, minimum = 1, maximum = 65535)]
    pub columns: NonZeroU16,
}

/// Laid over the daemon's defaults. One that this machine cannot enforce is refused.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    #[schema(format = "uint64", minimum = 1)]
    pub memory_bytes: Option<u64>,
    /// Threads count too.
    #[schema(format = "uint64", minimum = 1)]
    pub processes: Option<u64>,
    /// Other jobs have 100.
    #[schema(minimum = 1, maximum = 10000)]
    pub cpu_weight: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalRequest {
    /// Such as `SIGINT`, `INT`, `int` or `2`.
    #[schema(examples("SIGTERM"))]
    pub signal: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct JobList {
    /// Oldest first.
    pub jobs: Vec<Job>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Job {
    pub id: String,
    pub state: JobState,
    /// This or `source`, cut to about a kilobyte.
    pub argv: Option<Vec<String>>,
    pub source: Option<String>,
    pub pid: Option<u32>,
    /// Since the Unix epoch.
    pub started_at_ms: u64,
    pub terminal: bool,
    /// Whether it takes writes.
    pub stdin: bool,
    /// The seq of the latest event, or 0. In a list, the counters of a running job are 0.
    pub last_seq: u64,
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    pub exit: Option<Exit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Ended,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Exit {
    /// As a shell reports it: 128 plus a fatal signal; 127 or 126 if it could not start.
    pub code: Option<i32>,
    pub signal: Option<String>,
    pub reason: Reason,
    pub wall_ms: u64,
    pub cpu_ms: u64,
    /// Of the whole job if it has a memory limit, else of its largest process.
    pub peak_memory_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Exit,
    Signal,
    Timeout,
    Memory,
    NotStarted,
    /// Nobody saw how it ended.
    Lost,
}

/// What a start answers with, in place of the job.
#[derive(Clone, Copy, Debug, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Follow {
    Events,
    Output,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    Stdout = 1,
    Stderr = 2,
}

impl From<TerminalSize> for jobs::WindowSize {
    fn from(size: TerminalSize) -> Self {
        Self { rows: size.rows.get(), columns: size.columns.get() }
    }
}

impl From<jobs::Info> for Job {
    fn from(info: jobs::Info) -> Self {
        let (argv, source) = match info.program {
            Program::Argv(argv) => (Some(argv), None),
            Program::Shell(source) => (None, Some(source)),
        };
        Self {
            id: info.id,
            state: if info.exit.is_some() { JobState::Ended } else { JobState::Running },
            argv,
            source,
            pid: info.pid,
            started_at_ms: info.started_at.duration_since(UNIX_EPOCH).map_or(0, milliseconds),
            terminal: info.terminal,
            stdin: info.stdin == StdinState::Open && info.exit.is_none(),
            last_seq: info.last_seq,
            stdout_bytes: info.stdout_bytes,
            stderr_bytes: info.stderr_bytes,
            exit: info.exit.map(Exit::from),
        }
    }
}

impl From<jobs::Exit> for Exit {
    fn from(exit: jobs::Exit) -> Self {
        let (mut code, mut signal) = (crate::jobs::exit_code(exit.outcome), None);
        let own_reason = match exit.outcome {
            Outcome::Exited(_) => Reason::Exit,
            Outcome::Signalled(number) => {
                let name = Signal::try_from(number);
                signal = Some(name.map_or_else(|_| format!("SIG{number}"), |s| s.to_string()));
                Reason::Signal
            }
            Outcome::NotStarted(errno) => {
                code = Some(if errno == nix::libc::ENOENT { 127 } else { 126 });
                Reason::NotStarted
            }
            Outcome::Lost => Reason::Lost,
        };
        Self {
            code,
            signal,
            reason: match exit.cause {
                Some(Cause::Timeout) => Reason::Timeout,
                Some(Cause::Memory) => Reason::Memory,
                None => own_reason,
            },
            wall_ms: milliseconds(exit.usage.wall),
            cpu_ms: milliseconds(exit.usage.cpu),
            peak_memory_bytes: exit.usage.peak_memory_bytes,
        }
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
