//! A job as daemond reports it: its state, and its output as three strings.

use std::io;

use ipc::call::Calling;
use ipc::jobs::{Cause, Event, Exit, Info, Outcome, Program, Read, Reply, Update};
use nix::errno::Errno;
use serde_json::{Value, json};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::OwnedSemaphorePermit;

use super::json;
use crate::jobs::lost;

pub const SHELL: &str = "/bin/sh";
/// Escaped, output grows up to sixfold, so it is written in pieces.
const PIECE_BYTES: usize = 64 << 10;

pub struct Snapshot {
    /// Its counters and exit follow the events that are added.
    pub info: Info,
    /// The most that each string holds.
    limit: usize,
    stdout: String,
    stderr: String,
    combined: String,
    /// Its share of the connection's memory.
    _slot: Option<OwnedSemaphorePermit>,
}

impl Snapshot {
    /// Holds none of the output so far.
    pub fn empty(info: Info, limit: usize) -> Self {
        Self {
            info,
            limit,
            stdout: String::new(),
            stderr: String::new(),
            combined: String::new(),
            _slot: None,
        }
    }

    /// Reads the log from a call that `info` has answered.
    pub async fn read(
        (info, mut call): (Info, Calling<Read>),
        limit: usize,
        slot: Option<OwnedSemaphorePermit>,
    ) -> Reply<Self> {
        let mut snapshot = Self { _slot: slot, ..Self::empty(info.clone(), limit) };
        loop {
            match call.item().await.map_err(lost)?? {
                Update::Event { seq, event, .. } => snapshot.add(seq, &event),
                Update::End | Update::Disposed => return Ok(Self { info, ..snapshot }),
            }
        }
    }

    pub fn output_bytes(&self) -> u64 {
        self.info.stdout_bytes + self.info.stderr_bytes
    }

    pub fn add(&mut self, seq: u64, event: &Event) {
        self.info.last_seq = seq;
        let (output, own, counter) = match event {
            Event::Stdout(output) => (output, &mut self.stdout, &mut self.info.stdout_bytes),
            Event::Stderr(output) => (output, &mut self.stderr, &mut self.info.stderr_bytes),
            Event::Exit(exit) => return self.info.exit = Some(exit.clone()),
        };
        *counter += output.len() as u64;
        let text = String::from_utf8_lossy(output);
        for string in [own, &mut self.combined] {
            // Cut seldom, so that each byte is moved about once.
            if string.len() > self.limit.saturating_mul(2) {
                keep_tail(string, self.limit);
            }
            string.push_str(&text);
        }
    }

    pub async fn write(mut self, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let is_whole = self.output_bytes() <= self.combined.len() as u64;
        self.explain_end();
        let mut head = self
            .info
            .exit
            .as_ref()
            .map_or_else(|| json!({ "exitCode": null, "signal": null }), status);
        head["jobId"] = self.info.id.into();
        head["pid"] = self.info.pid.into();
        head["status"] = if self.info.exit.is_some() { "exited" } else { "running" }.into();
        head["truncated"] = (!is_whole || self.combined.len() > self.limit).into();
        head["stdoutBytes"] = self.info.stdout_bytes.into();
        head["stderrBytes"] = self.info.stderr_bytes.into();
        out.write_all(&json::encode_open(&head)).await?;
        for (name, mut string) in
            [("stdout", self.stdout), ("stderr", self.stderr), ("combined", self.combined)]
        {
            keep_tail(&mut string, self.limit);
            out.write_all(format!(r#","{name}":""#).as_bytes()).await?;
            let mut rest = string.as_str();
            while !rest.is_empty() {
                let piece;
                (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
                let quoted = json::encode(piece);
                out.write_all(&quoted[1..quoted.len() - 1]).await?;
            }
            out.write_all(b"\"").await?;
        }
        out.write_all(b"}").await
    }

    /// Adds what daemond writes to a job's stderr itself.
    fn explain_end(&mut self) {
        let note = match self.info.exit {
            Some(Exit { outcome: Outcome::NotStarted(errno), .. }) => {
                let program = match &self.info.program {
                    Program::Argv(words) => words.first().map_or("", String::as_str),
                    Program::Shell(_) => SHELL,
                };
                self.stderr = format!("Error: spawn {program} {:?}", Errno::from_raw(errno));
                self.combined = self.stderr.clone();
                return self.info.stderr_bytes = self.stderr.len() as u64;
            }
            Some(Exit { cause: Some(Cause::Timeout), .. }) => "command timed out",
            Some(Exit { cause: Some(Cause::Memory), .. }) => "command ran out of memory",
            Some(Exit { outcome: Outcome::Lost, .. }) => {
                "the job's keeper was killed, so its status is unknown"
            }
            _ => return,
        };
        let before = self.stderr.len();
        for string in [&mut self.stderr, &mut self.combined] {
            let separator = if string.is_empty() || string.ends_with('\n') { "" } else { "\n" };
            *string += &format!("{separator}seed daemon: {note}\n");
        }
        self.info.stderr_bytes += (self.stderr.len() - before) as u64;
    }
}

/// An object with `exitCode` and `signal`.
pub fn status(exit: &Exit) -> Value {
    let code = match exit.outcome {
        Outcome::Exited(code) => Some(code),
        Outcome::NotStarted(_) => Some(127),
        Outcome::Signalled(_) | Outcome::Lost => None,
    };
    json!({ "exitCode": code, "signal": exit.signal_name() })
}

fn keep_tail(string: &mut String, limit: usize) {
    string.drain(..string.ceil_char_boundary(string.len().saturating_sub(limit)));
}
