//! Calls from rpcd to execd. Each [`Request`] lists what follows it on the call's channel.

use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answer: `Reply<()>` once it is started, then [`Update`]s from seq 1. A command that cannot
    /// start is a job too, and ends with [`Outcome::NotStarted`].
    Start(Box<JobSpec>),
    /// Answer: `Reply<()>`, then [`Update`]s.
    Follow { id: String, from: Position },
    /// Answer: `Reply<()>`.
    Signal { id: String, signal: i32 },
    /// Kills the job and forgets it. Answer: `Reply<()>`.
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
    #[error("{0}")]
    Failed(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JobSpec {
    pub id: String,
    pub program: Program,
    pub cwd: Option<String>,
    /// Laid over the environment that every job gets.
    pub env: Vec<(String, String)>,
    pub stdin: Stdin,
    pub timeout: Option<Duration>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Program {
    /// Source for the configured shell.
    Shell(String),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Stdin {
    Null,
    /// Written while output is read, then closed.
    Bytes(Bytes),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Position {
    After(u64),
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
    Exit(Outcome),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Exited(i32),
    Signalled(i32),
    /// The reason has been sent as stderr.
    NotStarted,
}
