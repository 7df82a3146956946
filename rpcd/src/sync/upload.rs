//! Sends a push to mountd, in calls that are made again if mountd dies under them. Objects go in
//! parts, since those that mountd has answered for outlive it and need not be kept here.

use std::{io, mem};

use ipc::call::Calling;
use ipc::channel::make_room_for_chunks;
use ipc::workspace::{
    Change, Chunk, Cursor, Entry, Hash, Object, Push, Pushed, ReleaseObjects, Reply, Upload,
};

use crate::capnweb::{Error, Value};
use crate::lane::Ticket;
use crate::rpc::{Peer, Reader};
use crate::workspace::{Attempts, is_cut, wait_if_busy};

const BATCH_BYTES: usize = 64 << 10;
/// Two are kept: one is sent while mountd finishes the other.
const PART_BYTES: usize = 2 << 20;
/// Their hashes are kept until the end. A pack has the same limit.
const MAX_OBJECTS: usize = 1_000_000;
/// Two parts, and the entries.
const CALLS: u32 = 3;
const HASHES_PER_RELEASE: usize = 100_000;

pub struct Uploader<'a> {
    peer: &'a Peer,
    ticket: Ticket,
    part: Replayable,
    part_bytes: usize,
    unanswered_part: Option<Replayable>,
    hashes: Vec<Hash>,
    entries: Replayable,
    batch: Vec<Entry>,
    batch_bytes: usize,
}

impl<'a> Uploader<'a> {
    pub async fn new(peer: &'a Peer) -> Self {
        Self {
            peer,
            ticket: peer.daemon().mountd.sync.enter(CALLS).await,
            part: Replayable::default(),
            part_bytes: 0,
            unanswered_part: None,
            hashes: Vec::new(),
            entries: Replayable::default(),
            batch: Vec::new(),
            batch_bytes: 0,
        }
    }

    /// Opens the call for the entries, as mountd orders pushes by when that was.
    pub async fn for_push(peer: &'a Peer) -> Reply<Self> {
        let mut uploader = Self::new(peer).await;
        uploader.entries.send(peer, Upload::Entries(Vec::new())).await?;
        Ok(uploader)
    }

    /// The next item from the host, unless it stalls while others wait.
    pub async fn read(&mut self, stream: &Reader) -> Result<Option<Value>, Error> {
        self.ticket.wait_for_client(stream.next()).await?
    }

    pub async fn object(&mut self, object: Object) -> Result<(), Error> {
        if self.hashes.len() >= MAX_OBJECTS {
            return Err(Error::coded(
                "EINVAL",
                format_args!("one call may send {MAX_OBJECTS} objects"),
            ));
        }
        self.part_bytes += size_of::<Upload>() + object.bytes.len();
        self.hashes.push(object.hash);
        self.part.send(self.peer, Upload::Object(object)).await?;
        if self.part_bytes >= PART_BYTES {
            self.end_part().await?;
        }
        Ok(())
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

    /// Leaves the objects for a coming push, if all of them were `read`.
    pub async fn keep(mut self, read: Result<(), Error>) -> Result<(), Error> {
        let kept = match read {
            Ok(()) => self.store_objects().await.map_err(Error::from),
            failed => failed,
        };
        if kept.is_err() {
            self.release_objects().await;
        }
        kept
    }

    /// Applies the entries, if all of them were `read`, up to a cursor.
    pub async fn commit(mut self, read: Result<Cursor, Error>) -> Result<Pushed, Error> {
        let pushed = async {
            let cursor = read?;
            self.store_objects().await?;
            self.flush().await?;
            self.entries.send(self.peer, Upload::Commit(cursor)).await?;
            Ok(self.entries.answer(self.peer).await?)
        };
        let pushed = pushed.await;
        self.release_objects().await;
        pushed
    }

    async fn flush(&mut self) -> Reply<()> {
        self.batch_bytes = 0;
        match mem::take(&mut self.batch) {
            batch if batch.is_empty() => Ok(()),
            batch => self.entries.send(self.peer, Upload::Entries(batch)).await,
        }
    }

    /// Waits only for the part before.
    async fn end_part(&mut self) -> Reply<()> {
        let mut ended = None;
        if mem::take(&mut self.part_bytes) > 0 {
            self.part.send(self.peer, Upload::End).await?;
            ended = Some(mem::take(&mut self.part));
        }
        match mem::replace(&mut self.unanswered_part, ended) {
            Some(mut earlier) => earlier.answer(self.peer).await.map(drop),
            None => Ok(()),
        }
    }

    async fn store_objects(&mut self) -> Reply<()> {
        while self.part_bytes > 0 || self.unanswered_part.is_some() {
            self.end_part().await?;
        }
        Ok(())
    }

    /// They may be what has filled the disk. If this fails, they go with the session.
    async fn release_objects(self) {
        if let Some(mut part) = self.unanswered_part {
            part.answer(self.peer).await.ok();
        }
        for hashes in self.hashes.chunks(HASHES_PER_RELEASE) {
            let call = ReleaseObjects { session: self.peer.sync_id(), hashes: hashes.to_vec() };
            self.peer.daemon().mountd.ask(call).await.ok();
        }
    }
}

/// One [`Push`] call, with every message of it. mountd's limits on a push bound those.
#[derive(Default)]
struct Replayable {
    messages: Vec<Upload>,
    /// To the current mountd, with how many messages it has had.
    channel: Option<(Calling<Push>, usize)>,
    attempts: Attempts,
}

impl Replayable {
    async fn send(&mut self, peer: &Peer, message: Upload) -> Reply<()> {
        self.messages.push(message);
        loop {
            match self.catch_up(peer).await {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(refusal)) => wait_if_busy(refusal).await?,
                Err(error) => self.attempts.again_after(error)?,
            }
        }
    }

    /// After an `End` or a `Commit`.
    async fn answer(&mut self, peer: &Peer) -> Reply<Pushed> {
        loop {
            let answer = match self.channel.take() {
                Some((mut channel, _)) => channel.reply().await.map(Some),
                None => self.catch_up(peer).await.map(|accepted| accepted.err().map(Err)),
            };
            match answer {
                Ok(Some(Ok(pushed))) => return Ok(pushed),
                Ok(Some(Err(refusal))) => wait_if_busy(refusal).await?,
                Ok(None) => {}
                Err(error) => self.attempts.again_after(error)?,
            }
        }
    }

    /// Sends what the current mountd has not had.
    async fn catch_up(&mut self, peer: &Peer) -> io::Result<Reply<()>> {
        let (mut channel, sent) = match self.channel.take() {
            Some(open) => open,
            None => {
                let channel = peer.daemon().mountd.call(Push { session: peer.sync_id() }).await?;
                make_room_for_chunks(&channel)?;
                (channel, 0)
            }
        };
        for message in &self.messages[sent..] {
            match channel.send(message).await {
                Ok(()) => {}
                // mountd hangs up after an early refusal, which can still be read.
                Err(error) if is_cut(&error) => {
                    return Ok(channel.reply().await?.map(drop));
                }
                Err(error) => return Err(error),
            }
        }
        self.channel = Some((channel, self.messages.len()));
        Ok(Ok(()))
    }
}
