//! Calls from rpcd to mountd. Each [`Request`] lists what follows it on the call's channel.

use std::cmp::Ordering;
use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::codec::Fd;

/// Files are cut into chunks of this size; only the last is shorter.
pub const CHUNK_BYTES: usize = 512 * 1024;

/// The SHA-256 of a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Hash(#[serde(with = "serde_bytes")] pub [u8; 32]);

/// One RPC session. Random, not zero, and below 2^63.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub u64);

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Answer: `Reply<Watermarks>`.
    Watermarks { settle: bool },
    /// Answer: `Reply<Vec<bool>>`, one for each hash.
    HasObjects { session: SessionId, hashes: Vec<Hash> },
    /// The caller sends [`Upload`]s up to an `End` or a `Commit`; closing earlier changes nothing.
    /// Answer: `Reply<Pushed>`. An error may come early, and the channel then closes.
    Upload { session: SessionId },
    /// Answer: `Reply<Window>`, then `Reply<Download>`s up to an `End` or an error.
    /// The caller sends [`Delivered`] once the host has taken all of them.
    Fetch(Fetch),
    /// Answer: `Reply<Download>`s, objects in the order asked, up to an `End` or an error.
    FetchObjects { session: SessionId, hashes: Vec<Hash> },
    /// Answer: `Reply<Option<Entry>>`.
    ReadEntry { path: String },
    /// No push will name these uploaded objects. Answer: `Reply<()>`.
    ReleaseObjects { session: SessionId, hashes: Vec<Hash> },
    /// The session's socket has closed. Answer: `Reply<()>`.
    EndSession { session: SessionId },
    /// Answer: `Reply<Stats>`.
    Stats,
    /// Answer: `Reply<Checkpoint>`.
    Checkpoint,
    /// Answer: `Reply<(FileInfo, Option<Fd>)>`, with a socket if there are bytes to read from it.
    /// Bytes cross bare, which spares copies, and the caller gets no hold on the file itself.
    /// Here and below, `path` is relative to the workspace. `range` is cut to the file's size.
    ReadFile { path: String, range: ByteRange },
    /// Answer: `Reply<Listed>`s, sorted by name, up to an `End` or an error.
    ListDirectory { path: String },
    /// Creates or replaces a node in one step, and makes its parents. For a file the caller closes
    /// `content` and then sends [`Whole`]; without that nothing changes. Answer: `Reply<FileInfo>`.
    Write { path: String, node: NewNode, mode: Option<u32>, mtime_ms: Option<i64> },
    /// Answer: `Reply<()>`.
    Remove { path: String, recursive: bool },
    /// Answer: `Reply<Changes>`s for as long as the caller listens. The first comes at once and
    /// may be empty. Without `after`, only what changes from now on.
    Watch { after: Option<u64> },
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
    Failed,
}

/// Everything through `(rev, path)`; without a path, through the whole rev.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// mountd checks the bytes against the hash.
    Object(Object),
    Entries(Vec<Entry>),
    /// Keep the objects for a coming push.
    End,
    /// Apply the entries. Rev 0 marks an outside writer.
    Commit(Cursor),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    pub current_rev: u64,
    pub applied_cursor: Cursor,
}

#[derive(Debug, Serialize, Deserialize)]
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
    Object(Object),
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ByteRange {
    Span { start: u64, length: u64 },
    Last(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Whole;

#[derive(Debug, Serialize, Deserialize)]
pub enum Listed {
    Entries(Vec<FileInfo>),
    /// With how many were left out, since a name or a target is not UTF-8.
    End {
        omitted: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum NewNode {
    /// `content` is a socket.
    File {
        content: Fd,
    },
    Dir,
    Symlink {
        target: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FileKind {
    File,
    Dir,
    Symlink,
    Other,
}

/// A node itself: symlinks are never followed.
#[derive(Debug, Serialize, Deserialize)]
pub struct FileInfo {
    pub name: String,
    pub kind: FileKind,
    pub mode: u32,
    pub size: u64,
    pub mtime_ms: i64,
    pub target: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Changes {
    /// Where to resume after all of these.
    pub cursor: u64,
    pub paths: Vec<ChangedPath>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedPath {
    pub rev: u64,
    /// Relative to the workspace.
    pub path: String,
    /// `None` once it is deleted.
    pub kind: Option<FileKind>,
}
