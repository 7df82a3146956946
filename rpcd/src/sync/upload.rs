//! Sends a push to mountd. A small one is kept, and sent again if mountd dies under it.

use std::{io, mem};

use ipc::AsyncChannel;
use ipc::workspace::{Change, Chunk, Entry, Object, Pushed, Reply, Request, Upload};

use crate::rpc::Peer;
use crate::workspace::{Attempts, is_cut, lost};

const BATCH_BYTES: usize = 64 << 10;
const MAX_KEPT_BYTES: usize = 4 << 20;

/// Dropping it before `finish` changes nothing.
pub struct Uploader<'a> {
    peer: &'a Peer,
    channel: Option<AsyncChannel>,
    batch: Vec<Entry>,
    batch_bytes: usize,
    /// Every message so far, or only the latest once there is too much.
    kept: Vec<Upload>,
    total_bytes: usize,
    attempts: Attempts,
}

impl<'a> Uploader<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Self {
            peer,
            channel: None,
            batch: Vec::new(),
            batch_bytes: 0,
            kept: Vec::new(),
            total_bytes: 0,
            attempts: Attempts::default(),
        }
    }

    pub async fn object(&mut self, object: Object) -> Reply<()> {
        let bytes = object.bytes.len();
        self.send(Upload::Object(object), bytes).await.map(drop)
    }

    pub async fn entry(&mut self, entry: Entry) -> Reply<()> {
        self.batch_bytes += size_of::<Entry>() + entry.path.len();
        self.batch_bytes += match &entry.change {
            Change::File { chunks, .. } => chunks.len() * size_of::<Chunk>(),
            Change::Symlink { target, .. } => target.len(),
            Change::Dir { .. } | Change::Delete { .. } => 0,
        };
        self.batch.push(entry);
        if self.batch_bytes >= BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    /// `last` is an `End` or a `Commit`.
    pub async fn finish(mut self, last: Upload) -> Reply<Pushed> {
        self.flush().await?;
        Ok(self.send(last, 0).await?.expect("the last message is answered"))
    }

    async fn flush(&mut self) -> Reply<()> {
        if !self.batch.is_empty() {
            let (batch, bytes) = (mem::take(&mut self.batch), mem::take(&mut self.batch_bytes));
            self.send(Upload::Entries(batch), bytes).await?;
        }
        Ok(())
    }

    async fn send(&mut self, message: Upload, bytes: usize) -> Reply<Option<Pushed>> {
        let all_kept = self.total_bytes <= MAX_KEPT_BYTES;
        self.total_bytes += size_of::<Upload>() + bytes;
        self.kept.push(message);
        loop {
            match self.attempt().await {
                Ok(reply) => {
                    if self.total_bytes > MAX_KEPT_BYTES {
                        self.kept.clear();
                    }
                    return reply.transpose();
                }
                Err(error) if all_kept => self.attempts.again_after(error)?,
                Err(error) => return Err(lost(error)),
            }
        }
    }

    /// Sends what the current mountd has not had, and returns its answer if one is due.
    async fn attempt(&mut self) -> io::Result<Option<Reply<Pushed>>> {
        let (mut channel, unsent) = match self.channel.take() {
            Some(channel) => (channel, &self.kept[self.kept.len() - 1..]),
            None => {
                let request = Request::Upload { session: self.peer.sync_id() };
                (self.peer.daemon().workspace.call(&request).await?, &self.kept[..])
            }
        };
        for message in unsent {
            match channel.send(message).await {
                Ok(()) if matches!(message, Upload::Object(_) | Upload::Entries(_)) => {}
                Err(error) if !is_cut(&error) => return Err(error),
                // mountd hangs up after an early refusal, which can still be read.
                _ => return channel.recv().await.map(Some),
            }
        }
        self.channel = Some(channel);
        Ok(None)
    }
}
