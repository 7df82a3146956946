//! Calls from rpcd to mountd. [`Request`] gives the types of what follows each.

mod files;

use std::cmp::Ordering;
use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::files::*;
use crate::codec::Fd;
use crate::snapshots::{
    Compare, DeleteSnapshot, ListSnapshots, Piece, ReadSnapshotFile, Restore, Snapshot,
    TakeSnapshot,
};

/// Files are cut into chunks of this size; only the last is shorter.
pub const CHUNK_BYTES: usize = 512 * 1024;

/// The SHA-256 of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// One RPC session. Random, not zero, and below 2^63.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u64);

crate::calls! {
    pub enum Request fails with Error {
        GetWatermarks -> Watermarks;
        HasObjects -> Vec<bool>;
        Push -> Pushed, inputs Upload;
        Fetch -> Window, items Download, inputs Delivered;
        FetchObjects -> (), items Download;
        ReadEntry -> Option<Entry>;
        ReleaseObjects -> ();
        EndSession -> ();
        GetStats -> Stats;
        MakeCheckpoint -> Checkpoint;
        TakeSnapshot -> Snapshot;
        ListSnapshots -> (), items Piece;
        DeleteSnapshot -> ();
        ReadSnapshotFile -> Opened;
        Compare -> (), items Piece;
        Restore -> (), items Piece;
        ReadFile -> Opened;
        ListDirectory -> (), items Listed;
        Write -> FileInfo, inputs Whole;
        Remove -> ();
        ListPage -> Page;
        ReadLines -> Lines;
        ReplaceText -> Replaced;
        Move -> FileInfo;
        Search -> Found;
        Pack -> Fd, items Whole;
        Unpack -> Unpacked, inputs Whole;
        Watch -> Changes, items Changes;
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetWatermarks {
    pub settle: bool,
}

/// The reply has one flag for each hash.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HasObjects {
    pub session: SessionId,
    pub hashes: Vec<Hash>,
}

/// The caller sends [`Upload`]s up to an `End` or a `Commit`; closing earlier changes nothing.
/// An error may come early, and the channel then closes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Push {
    pub session: SessionId,
}

/// The objects come in the order asked, up to an `End`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FetchObjects {
    pub session: SessionId,
    pub hashes: Vec<Hash>,
}

/// `path` is as on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadEntry {
    pub path: String,
}

/// No push will name these uploaded objects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReleaseObjects {
    pub session: SessionId,
    pub hashes: Vec<Hash>,
}

/// The session's socket has closed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndSession {
    pub session: SessionId,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GetStats;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MakeCheckpoint;

/// Goes on for as long as the caller listens. The reply comes at once and may be empty.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Watch {
    /// Without it, only what changes from now on.
    pub after: Option<u64>,
}

pub type Reply<T> = Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    pub path: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    Invalid,
    UnknownHash,
    /// A push names a chunk that is missing or has another size.
    MissingChunk,
    NoSpace,
    NotFound,
    Denied,
    /// The path holds a node of the wrong type, or a directory that is not empty.
    Conflict,
    PreconditionFailed,
    /// The text to replace is not in the file.
    TextNotFound,
    /// It is there more than once.
    TextAmbiguous,
    /// What came after a cursor is no longer known.
    Gone,
    /// Too many calls are in progress. Nothing was done, so the call may be made again.
    Busy,
    Failed,
}

/// Everything through `(rev, path)`; without a path, through the whole rev.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cursor {
    pub rev: u64,
    pub path: Option<String>,
}

impl Cursor {
    pub fn through(rev: u64) -> Self {
        Self { rev, path: None }
    }
}

impl Ord for Cursor {
    fn cmp(&self, other: &Self) -> Ordering {
        self.rev.cmp(&other.rev).then_with(|| match (&self.path, &other.path) {
            // The host compares JavaScript strings.
            (Some(ours), Some(theirs)) => ours.encode_utf16().cmp(theirs.encode_utf16()),
            (ours, theirs) => ours.is_none().cmp(&theirs.is_none()),
        })
    }
}

impl PartialOrd for Cursor {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// One change. `path` is as on the wire: absolute, with the mount point. mountd checks it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub rev: u64,
    pub path: String,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    File { mode: u32, mtime_ms: i64, size: u64, chunks: Vec<Chunk> },
    Dir { mode: u32, mtime_ms: i64 },
    Symlink { target: String, mtime_ms: i64 },
    Delete { prior: Option<Hash> },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Chunk {
    pub hash: Hash,
    pub size: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Object {
    pub hash: Hash,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watermarks {
    pub current_rev: u64,
    pub fetch_cursor: Cursor,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Upload {
    /// mountd checks the bytes against the hashes.
    Objects(Vec<Object>),
    Entries(Vec<Entry>),
    /// Keep the objects for a coming push.
    End,
    /// Like `End`, but the session's next call has the objects that follow.
    Pause,
    /// Apply the entries. Rev 0 marks an outside writer.
    Commit(Cursor),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    pub current_rev: u64,
    pub applied_cursor: Cursor,
}

/// The caller sends [`Delivered`] once the host has taken all that came up to the `End`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fetch {
    pub session: SessionId,
    pub after: Cursor,
    pub through: Option<Cursor>,
    /// Paths with one of these segments are left out.
    pub ignore: Vec<String>,
    /// For a pack: each chunk is then sent once, before the first entry that names it.
    pub pack: Option<PackLimits>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PackLimits {
    pub max_entries: u64,
    pub max_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Window {
    /// The end of the window.
    pub target: Cursor,
    /// The end of what follows: `target`, unless a pack's limits cut it short.
    pub block_cursor: Cursor,
    pub drained: bool,
    /// For a pack, exactly how many entries follow.
    pub entry_count: u64,
    pub applied_cursor: Cursor,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Download {
    Objects(Vec<Object>),
    Entries(Vec<Entry>),
    End,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Delivered;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Stats {
    /// Whether the index was started afresh when the daemon started.
    pub fresh_index: bool,
    /// By their names in `/__computerd/stats`. Those that end in `_total` only grow.
    pub figures: BTreeMap<String, u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub wal_frames: u64,
    pub size_bytes: u64,
}

impl Precondition {
    /// `current` is what is at `path` now.
    pub fn check(&self, path: &str, current: Option<&FileInfo>) -> Reply<()> {
        let cause = match current {
            None if self.if_match.is_some() => "does not exist, and If-Match needs it to",
            Some(node) if self.if_match.as_ref().is_some_and(|etags| !etags.matches(node)) => {
                "has an ETag that If-Match does not name"
            }
            Some(node) if self.unmodified_since_ms.is_some_and(|ms| node.mtime_ms > ms) => {
                "was modified after the time in If-Unmodified-Since"
            }
            Some(node) if self.if_none_match.as_ref().is_some_and(|etags| etags.matches(node)) => {
                "exists, and If-None-Match rules it out"
            }
            _ => return Ok(()),
        };
        let message = format!("{path:?} {cause}");
        Err(Error { kind: ErrorKind::PreconditionFailed, message, path: Some(path.to_owned()) })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    /// Where to resume after all of these.
    pub cursor: u64,
    pub paths: Vec<ChangedPath>,
    /// No more paths were waiting.
    pub is_caught_up: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedPath {
    /// Relative to the workspace.
    pub path: String,
    /// `None` once it is deleted.
    pub kind: Option<FileKind>,
}
