//! The calls on files. A `path` is as a client gave it, and mountd resolves it. `follow` says
//! whether a symlink at its end is followed too.

use serde::{Deserialize, Serialize};

use crate::codec::Fd;

/// `range` is cut to the file's size.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadFile {
    pub path: String,
    pub follow: bool,
    pub range: ByteRange,
}

/// The entries come sorted by name, up to an `End`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListDirectory {
    pub path: String,
}

/// Creates or replaces a node in one step, and makes its parents. For a file the caller closes
/// `content` and then sends [`Whole`]; without that nothing changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Write {
    pub path: String,
    pub follow: bool,
    pub node: NewNode,
    pub mode: Option<u32>,
    pub mtime_ms: Option<i64>,
    pub precondition: Precondition,
    /// Who asked, for the log.
    pub caller: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Remove {
    pub path: String,
    pub recursive: bool,
    pub precondition: Precondition,
    /// Who asked, for the log.
    pub caller: String,
}

/// Which of the nodes below a directory count.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    pub globs: Vec<String>,
    /// Leave out `.git`, and what git would ignore.
    pub gitignore: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListPage {
    pub path: String,
    pub recursive: bool,
    pub filter: Filter,
    /// The `next` of an earlier page.
    pub after: Option<String>,
    pub limit: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Page {
    /// With their paths.
    pub entries: Vec<(String, FileInfo)>,
    pub next: Option<String>,
    pub omitted: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadLines {
    pub path: String,
    /// The first line is 1.
    pub start: u64,
    pub count: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Lines {
    pub text: String,
    pub count: u64,
    pub total: u64,
    pub is_cut: bool,
    pub etag: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReplaceText {
    pub path: String,
    pub edits: Vec<Replacement>,
    pub precondition: Precondition,
    /// Who asked, for the log.
    pub caller: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replacement {
    pub old: String,
    pub new: String,
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Replaced {
    pub count: u64,
    pub info: FileInfo,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Move {
    pub from: String,
    pub to: String,
    pub overwrite: bool,
    /// About `from`.
    pub precondition: Precondition,
    /// Who asked, for the log.
    pub caller: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Search {
    pub path: String,
    pub filter: Filter,
    pub pattern: String,
    pub literal: bool,
    pub ignore_case: bool,
    pub context: u32,
    pub limit: u32,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Found {
    pub matches: Vec<Match>,
    pub is_truncated: bool,
    pub skipped: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Match {
    pub path: String,
    pub line: u64,
    pub text: String,
    pub before: Vec<String>,
    pub after: Vec<String>,
}

/// The reply is a socket with a directory as a tar stream. After its end comes [`Whole`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pack {
    pub path: String,
}

/// `content` is a socket with a tar stream, and is sent as for [`Write`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpack {
    pub path: String,
    pub content: Fd,
    /// Who asked, for the log.
    pub caller: String,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Unpacked {
    pub entries: u64,
    pub bytes: u64,
    pub skipped: u64,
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

#[derive(Clone, Debug, Serialize, Deserialize)]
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
    /// Changes whenever the node does. Opaque, in printable ASCII with no space, comma or quote.
    pub etag: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Opened {
    pub info: FileInfo,
    /// A socket, if there are bytes to read. They cross bare, which spares copies, and the caller
    /// gets no hold on the file itself.
    pub content: Option<Fd>,
}

/// What must hold of a path at the moment when it is changed. The default always holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Precondition {
    pub if_match: Option<Etags>,
    pub if_none_match: Option<Etags>,
    /// The latest `mtime_ms` that the node may have, if there is one.
    pub unmodified_since_ms: Option<i64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Etags {
    Any,
    OneOf(Vec<String>),
}

impl Etags {
    pub fn matches(&self, node: &FileInfo) -> bool {
        match self {
            Self::Any => true,
            Self::OneOf(etags) => etags.contains(&node.etag),
        }
    }
}
