//! Chunks that are kept available for a host until its exchange is over.

mod pins;
mod spool;

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipc::workspace::{Hash, SessionId};
use parking_lot::Mutex;

pub use self::pins::{Pin, PinnedFile, Pins};
use self::spool::{Piece, Spool};
use crate::tree::Inode;

/// An exchange that has been silent for this long is over.
const PATIENCE: Duration = Duration::from_secs(300);
/// Past this, a chunk is available only for as long as its file stays unchanged.
const MAX_HELD_CHUNKS: usize = 100_000;

/// Holds what was uploaded before mountd was replaced.
const INHERITED: SessionId = SessionId(0);

#[derive(Clone)]
pub enum Source {
    Copy(Piece),
    InPlace(Arc<Pin>),
}

impl Source {
    /// False if the bytes are gone.
    pub fn read(&self, buffer: &mut Vec<u8>) -> io::Result<bool> {
        match self {
            Self::Copy(piece) => piece.read(buffer).map(|()| true),
            Self::InPlace(pin) => pin.read(buffer),
        }
    }
}

/// Why a chunk is held. A later reason outlasts an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// An entry that names it was sent.
    Offered,
    /// It was offered, and the host has since asked whether it can fetch it.
    Asked,
    /// The host was told that it need not send it.
    Promised,
    Uploaded,
}

struct Exchange {
    held: HashMap<Hash, (Source, Reason)>,
    last_active: Instant,
}

pub struct Holds {
    exchanges: Mutex<HashMap<SessionId, Exchange>>,
    pub pins: Pins,
    spool: Spool,
}

impl Holds {
    pub fn open(dir: PathBuf, keep_earlier: bool) -> io::Result<Self> {
        let (spool, earlier) = Spool::open(dir)?;
        let holds = Self { exchanges: Mutex::default(), pins: Pins::default(), spool };
        for (hash, piece) in earlier.into_iter().filter(|_| keep_earlier) {
            holds.hold(INHERITED, hash, Source::Copy(piece), Reason::Uploaded);
        }
        Ok(holds)
    }

    pub fn copy(&self, hash: &Hash, bytes: &[u8]) -> io::Result<Source> {
        self.spool.append(hash, bytes).map(Source::Copy)
    }

    pub fn before_write(&self, inode: Inode, bytes: &Range<u64>) {
        if self.pins.open_files() > 0 {
            self.pins.save(&self.spool, inode, bytes);
        }
    }

    pub fn has_room_to_copy(&self) -> bool {
        self.spool.has_room()
    }

    pub fn has_room(&self) -> bool {
        self.count() < MAX_HELD_CHUNKS
    }

    pub fn count(&self) -> usize {
        self.exchanges.lock().values().map(|exchange| exchange.held.len()).sum()
    }

    pub fn copied_bytes(&self) -> u64 {
        self.spool.bytes()
    }

    pub fn hold(&self, session: SessionId, hash: Hash, source: Source, reason: Reason) {
        let mut exchanges = self.exchanges.lock();
        let last_active = Instant::now();
        let exchange = exchanges
            .entry(session)
            .or_insert_with(|| Exchange { held: HashMap::new(), last_active });
        exchange.last_active = last_active;
        let (source, reason) = match exchange.held.remove(&hash) {
            None => (source, reason),
            Some((earlier, earlier_reason)) => {
                let safest = if matches!(earlier, Source::Copy(_)) { earlier } else { source };
                // Offered again, it has yet to be asked for again.
                let lasts = earlier_reason > Reason::Asked;
                (safest, if lasts { reason.max(earlier_reason) } else { reason })
            }
        };

        exchange.held.insert(hash, (source, reason));
    }

    /// Where the chunk is held, and why if it is held for this session.
    pub fn find(&self, session: SessionId, hash: &Hash) -> Option<(Source, Option<Reason>)> {
        let mut exchanges = self.exchanges.lock();
        if let Some(own) = exchanges.get_mut(&session) {
            own.last_active = Instant::now();
            if let Some((source, reason)) = own.held.get(hash) {
                return Some((source.clone(), Some(*reason)));
            }
        }
        let other = exchanges.values().find_map(|exchange| exchange.held.get(hash));
        other.map(|(source, _)| (source.clone(), None))
    }

    /// Lets go of the session's chunks for which `is_done` says so.
    pub fn release(&self, session: SessionId, is_done: impl Fn(&Hash, Reason) -> bool) {
        self.release_where(|owner, _, hash, reason| {
            (owner == session || (owner == INHERITED && reason == Reason::Uploaded))
                && is_done(hash, reason)
        });
    }

    pub fn release_session(&self, session: SessionId) {
        self.release_where(|owner, _, _, _| owner == session);
    }

    pub fn release_all(&self) {
        self.release_where(|_, _, _, _| true);
    }

    pub fn release_abandoned(&self) {
        self.release_where(|_, last_active, _, _| last_active.elapsed() > PATIENCE);
    }

    fn release_where(&self, is_done: impl Fn(SessionId, Instant, &Hash, Reason) -> bool) {
        let mut released = Vec::new();
        let mut exchanges = self.exchanges.lock();
        exchanges.retain(|&owner, Exchange { held, last_active }| {
            let done =
                held.extract_if(|hash, (_, reason)| is_done(owner, *last_active, hash, *reason));
            released.extend(done.map(|(_, (source, _))| source));
            !held.is_empty()
        });

        // Closing a large file that was deleted takes a while.
        drop(exchanges);
        if !released.is_empty() {
            drop(released);
            self.pins.drop_released();
        }
    }
}
