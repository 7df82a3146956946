//! Calls from rpcd to execd. Each [`Request`] lists what follows it on the call's channel.
//!
//! Calls are served by keepers, which outlive execd: its death interrupts none of them.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The longest id, and the longest label.
pub const MAX_NAME_BYTES: usize = 1024;
/// The most output in one [`Event`].
pub const MAX_EVENT_BYTES: usize = 256 << 10;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answer: `Reply<Info>` once it is started, then [`Update`]s from seq 1. A command that cannot
    /// start is a job too, and ends with [`Outcome::NotStarted`]. Closing the channel detaches.
    Start(Box<JobSpec>),
    /// Answer: `Reply<Info>`, then [`Update`]s. Output that has left the log is refused in the
    /// answer while the job runs, and by [`Update::Failed`] once it has ended.
    Follow { id: String, from: Position },
    /// Answer: `Reply<Info>`, then [`Update`]s with all that the log holds at that moment, gaps
    /// or not. The job is held back until they have been read. With `at_end`, the moment is the
    /// job's end, and the caller does not set its pace meanwhile.
    Read { id: String, at_end: bool },
    /// Answer: `Reply<Info>`.
    Inspect { id: String },
    /// Answer: a `Some(Info)` for each job, in no order, then `None`. The counters and `stdin` of
    /// a running job are those of its start.
    List,
    /// Signals every process of a running job; with `after_end`, also those that an ended job left
    /// behind. Answer: `Reply<()>`, a success for an ended job.
    Signal { id: String, signal: i32, after_end: bool },
    /// Answer: `Reply<()>` once the job's input has taken all of `data`.
    Write { id: String, data: Bytes },
    /// Takes effect after earlier writes; a terminal gets its end-of-file character and stays open.
    /// Answer: `Reply<()>`, a success if it was closed before.
    CloseStdin { id: String },
    /// Answer: `Reply<()>`.
    Resize { id: String, size: WindowSize },
    /// Kills the job if it runs, and forgets it. Its followers get `End` with no exit.
    /// Answer: `Reply<()>`, a success for an unknown id.
    Dispose { id: String },
}

pub type Reply<T> = Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("no such job")]
    Unknown,
    #[error("a job with this id is running")]
    Busy,
    #[error("that output has left the log")]
    Truncated,
    #[error("the job has ended")]
    Ended,
    #[error("the job was not started with an open stdin")]
    NoStdin,
    #[error("the job's stdin is closed")]
    StdinClosed,
    #[error("the job has no terminal")]
    NoTerminal,
    /// The request itself is wrong.
    #[error("{0}")]
    Invalid(String),
    /// A limit that this machine cannot enforce.
    #[error("{0}")]
    Unenforceable(String),
    #[error("{0}")]
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: String,
    /// The starter's own note, given back in [`Info`].
    pub label: Option<String>,
    pub program: Program,
    /// Absolute.
    pub cwd: Option<String>,
    /// Start from the daemon's whole environment, not only the variables that every job gets.
    pub whole_env: bool,
    /// Laid over the environment that the job starts from.
    pub env: Vec<(String, String)>,
    pub stdin: Stdin,
    /// Then SIGTERM, and SIGKILL after `grace`.
    pub timeout: Option<Duration>,
    pub grace: Duration,
    /// Laid over the daemon's defaults.
    pub limits: Limits,
    /// The job lasts until its outputs are closed too, not only until its first process exits.
    pub until_outputs_close: bool,
    /// Make every event valid UTF-8, replacing what is not, before it is counted and logged.
    pub text: bool,
    pub retention: Retention,
}

impl JobSpec {
    /// A job with no input, timeout or limits of its own.
    pub fn new(id: String, program: Program) -> Self {
        Self {
            id,
            label: None,
            program,
            cwd: None,
            whole_env: false,
            env: Vec::new(),
            stdin: Stdin::Null,
            timeout: None,
            grace: Duration::from_secs(5),
            limits: Limits::default(),
            until_outputs_close: false,
            text: false,
            retention: Retention {
                after_end: Duration::from_secs(300),
                bytes_per_stream: None,
                without_cwd: false,
            },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Program {
    /// Source for the configured shell.
    Shell(String),
    /// A program, found through the job's `PATH`, and its arguments.
    Argv(Vec<String>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stdin {
    Null,
    /// Written while output is read, then closed.
    Bytes(Bytes),
    /// Open for [`Request::Write`].
    Pipe,
    /// A terminal on all three descriptors, open for [`Request::Write`]. All output is stdout.
    Terminal(WindowSize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    /// Threads count too.
    pub processes: Option<u64>,
    /// Unless set it is 100, as it is for all jobs without limits together.
    pub cpu_weight: Option<u64>,
}

impl Limits {
    /// With less, no program gets as far as its first instruction.
    pub const MEMORY_BYTES: RangeInclusive<u64> = 1 << 20..=i64::MAX as u64;
    pub const PROCESSES: RangeInclusive<u64> = 1..=4 << 20;
    pub const CPU_WEIGHT: RangeInclusive<u64> = 1..=10_000;
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Retention {
    pub after_end: Duration,
    /// A log cap for each stream, in place of the daemon's cap on both together.
    pub bytes_per_stream: Option<u64>,
    /// Also keep a job that never started because of its `cwd`.
    pub without_cwd: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Info {
    pub id: String,
    pub label: Option<String>,
    /// Cut to about a kilobyte.
    pub program: Program,
    /// `None` if it never started.
    pub pid: Option<u32>,
    pub started_at: SystemTime,
    pub terminal: bool,
    pub stdin: StdinState,
    /// Of the latest event, or 0.
    pub last_seq: u64,
    /// All that was ever written, whether or not the log still holds it.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// `None` while it runs.
    pub exit: Option<Exit>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StdinState {
    /// It never took writes.
    Absent,
    Open,
    /// By [`Request::CloseStdin`].
    Closed,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Position {
    After(u64),
    /// From as far back as the log is whole.
    Oldest,
    /// Only what happens from now on.
    Tail,
}

/// A follower that stops reading holds the job back, unless another is faster. A channel that
/// closes before `End` or `Failed` was cut: follow again from the last seq.
#[derive(Debug, Serialize, Deserialize)]
pub enum Update {
    Event { seq: u64, event: Event },
    End,
    Failed(Error),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Stdout(Bytes),
    Stderr(Bytes),
    Exit(Exit),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub outcome: Outcome,
    /// What brought the outcome about, if the job did not.
    pub cause: Option<Cause>,
    pub usage: Usage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Exited(i32),
    Signalled(i32),
    /// With this errno. `spawn failed: <reason>\n` has been sent as stderr.
    NotStarted(i32),
    /// Its keeper was killed, so nobody saw how it ended.
    Lost,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Timeout,
    Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub wall: Duration,
    pub cpu: Duration,
    /// Of the whole job if it has limits, else of its largest process.
    pub peak_memory_bytes: u64,
}
