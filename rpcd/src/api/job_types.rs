//! Jobs as JSON.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::time::{Duration, UNIX_EPOCH};

pub use ipc::jobs::Reason;
use ipc::jobs::{self, Program, StdinState};
use ipc::snapshots::JobChanges;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;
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
    /// A variable that is null is left as it is.
    pub env: Option<BTreeMap<String, Option<String>>>,
    /// Then SIGTERM, and SIGKILL 5 seconds later. 0 is none. Default: `EXEC_TIMEOUT_MS`, or none.
    #[serde(default, deserialize_with = "not_negative")]
    #[schema(minimum = 0)]
    pub timeout_ms: Option<f64>,
    /// Keep stdin open for writes. Default: `/dev/null`.
    pub stdin: Option<bool>,
    /// Run on a terminal of this size. It takes writes, and all output is stdout.
    pub terminal: Option<TerminalSize>,
    /// All of stdin, in place of `stdin` or `terminal`.
    pub input: Option<String>,
    pub limits: Option<Limits>,
    /// Take snapshots at its start and end, or refuse it if there is no room. Default: `EXEC_UNDOABLE`.
    pub undoable: Option<bool>,
    /// For each stream of a result. More loses its middle. Default: 1 MiB.
    #[serde(default, deserialize_with = "whole")]
    #[schema(maximum = 16777216)]
    pub max_output_bytes: Option<u32>,
    /// Give the result after this long even if the job goes on. Default: at its end.
    #[serde(default, deserialize_with = "whole")]
    #[schema(format = "uint64")]
    pub wait_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TerminalSize {
    #[serde(deserialize_with = "whole")]
    #[schema(value_type = u16, minimum = 1, maximum = 65535)]
    pub rows: NonZeroU16,
    #[serde(deserialize_with = "whole")]
    #[schema(value_type = u16, minimum = 1, maximum = 65535)]
    pub columns: NonZeroU16,
}

/// Laid over the daemon's defaults. One that this machine cannot enforce is refused.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Limits {
    #[serde(default, deserialize_with = "whole")]
    #[schema(format = "uint64", minimum = 1)]
    pub memory_bytes: Option<u64>,
    /// Threads count too.
    #[serde(default, deserialize_with = "whole")]
    #[schema(format = "uint64", minimum = 1)]
    pub processes: Option<u64>,
    /// Other jobs have 100.
    #[serde(default, deserialize_with = "whole")]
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
    /// The seq of the latest event, or 0.
    pub last_seq: u64,
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// How much of the output, from its start, has left the log.
    pub missing_bytes: u64,
    pub exit: Option<Exit>,
    /// The first 100 processes that outlive its end, when it is listed or inspected.
    pub leftovers: Vec<Leftover>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Leftover {
    pub pid: u32,
    pub name: String,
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
    /// Of a job that was meant to be undoable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub changes: Option<Box<JobChanges>>,
}

/// What a start answers with, in place of the job.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Follow {
    Result,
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
        let leftovers = info.leftovers.into_iter();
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
            missing_bytes: info.missing_stdout_bytes + info.missing_stderr_bytes,
            exit: info.exit.map(Exit::from),
            leftovers: leftovers
                .map(|jobs::Leftover { pid, name }| Leftover { pid, name })
                .collect(),
        }
    }
}

impl From<jobs::Exit> for Exit {
    fn from(exit: jobs::Exit) -> Self {
        Self {
            code: exit.code(),
            signal: exit.signal_name(),
            reason: exit.reason(),
            wall_ms: milliseconds(exit.usage.wall),
            cpu_ms: milliseconds(exit.usage.cpu),
            peak_memory_bytes: exit.usage.peak_memory_bytes,
            changes: exit.changes,
        }
    }
}

/// Many languages write a whole number that was computed as `80.0` or `1e9`.
fn whole<'de, D: Deserializer<'de>, T: DeserializeOwned>(json: D) -> Result<T, D::Error> {
    let value = Value::deserialize(json)?;
    let float = value.as_f64().filter(|n| value.is_f64() && *n == (*n as u64) as f64);
    T::deserialize(float.map_or(value, |n| (n as u64).into())).map_err(D::Error::custom)
}

fn not_negative<'de, D: Deserializer<'de>>(json: D) -> Result<Option<f64>, D::Error> {
    match Option::deserialize(json)? {
        Some(..0.0) => Err(D::Error::custom("must not be negative")),
        number => Ok(number),
    }
}

fn milliseconds(duration: Duration) -> u64 {
    duration.as_millis() as u64
}
