//! This process's input, on its way to a job.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::time::Duration;

use anyhow::Context;
use futures_util::SinkExt;
use futures_util::stream::SplitSink;
use rpcd::api::{Control, Job};
use rpcd::dial::Socket;
use tokio_tungstenite::tungstenite::Message;

use super::Ending;
use super::stdin::Stdin;
use crate::terminal::{self, DetachKeys};

const ANSWER_PATIENCE: Duration = Duration::from_secs(2);

/// A ping with this count follows the input. The daemon answers once the job has taken that input.
#[derive(Default)]
pub struct Receipts {
    sent: Cell<u64>,
    taken: Cell<u64>,
}

impl Receipts {
    pub fn note(&self, pong: &[u8]) {
        if let Ok(count) = pong.try_into() {
            self.taken.set(u64::from_be_bytes(count));
        }
    }

    pub fn are_complete(&self) -> bool {
        self.sent == self.taken
    }
}

/// Lasts from one connection to the next.
pub struct Input {
    stdin: Stdin,
    interactive: bool,
    replays: bool,
    started_here: bool,
    to_terminal: bool,
    detach_keys: DetachKeys,
    at_end: bool,
}

impl Input {
    pub fn new(
        job: &Job,
        started_here: bool,
        interactive: bool,
        replays: bool,
    ) -> io::Result<Self> {
        let (stdin, detach_keys) = (Stdin::new()?, DetachKeys::default());
        Ok(Self {
            stdin,
            interactive,
            replays,
            started_here,
            to_terminal: job.terminal,
            detach_keys,
            at_end: false,
        })
    }

    /// Returns only to detach, or if the input cannot be read. If the socket closes, the output
    /// tells why.
    pub async fn send(
        &mut self,
        mut sink: SplitSink<Socket, Message>,
        receipts: &Receipts,
    ) -> anyhow::Result<Ending> {
        let mut input = Vec::new();
        if std::mem::take(&mut self.replays) {
            let skipped = tokio::time::timeout(ANSWER_PATIENCE, self.skip_answers()).await;
            input = skipped.unwrap_or(Ok(Vec::new()))?;
        }
        while !self.at_end {
            if input.is_empty() {
                match self.stdin.read().await {
                    Ok(piece) if !piece.is_empty() => input = piece,
                    _ if self.interactive => return Ok(Ending::Detached),
                    Ok(_) => self.at_end = true,
                    Err(error) => return Err(error).context("cannot read the input"),
                }
            }
            let typed = std::mem::take(&mut input);
            let (keys, detach) =
                if self.interactive { self.detach_keys.filter(&typed) } else { (typed, false) };
            if !keys.is_empty() {
                let count = receipts.sent.get() + 1;
                receipts.sent.set(count);
                let ping = Message::Ping(count.to_be_bytes().to_vec().into());
                if sink.feed(Message::binary(keys)).await.is_err() || sink.send(ping).await.is_err()
                {
                    return pending().await;
                }
            }
            if detach {
                return Ok(Ending::Detached);
            }
        }
        // A script that attaches with no input of its own must not end another's job.
        if self.started_here || (!self.to_terminal && receipts.sent.get() > 0) {
            sink.send(Message::text(serde_json::to_string(&Control::CloseStdin)?)).await.ok();
        }
        pending().await
    }

    /// Replayed output asks the terminal old questions, whose answers the job would take for
    /// typing. Returns what came after the last answer.
    async fn skip_answers(&mut self) -> io::Result<Vec<u8>> {
        let (mut input, last) = (Vec::new(), terminal::STATUS_ANSWER);
        while let piece @ [_, ..] = &*self.stdin.read().await? {
            input.extend(piece);
            if let Some(at) = input.windows(last.len()).rposition(|window| window == last) {
                return Ok(input.split_off(at + last.len()));
            }
        }
        Ok(Vec::new())
    }
}
