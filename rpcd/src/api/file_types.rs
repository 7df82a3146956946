//! Files as JSON.

use ipc::workspace;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileInfo {
    pub name: String,
    pub kind: FileKind,
    /// Permissions in octal, such as `644`.
    pub mode: String,
    pub size: u64,
    /// Since the Unix epoch.
    pub mtime_ms: i64,
    /// Of a symlink.
    pub target: Option<String>,
    /// As in the `ETag` header, with its quotes.
    #[serde(default)]
    pub etag: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Dir,
    Symlink,
    /// A FIFO or a socket. These cannot be read or made here.
    Other,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Page {
    /// By name, and each directory before what it holds.
    pub entries: Vec<ListEntry>,
    /// Give it as `after` for the next page. Null on the last.
    pub next: Option<String>,
    /// Names and targets that are not UTF-8, and directories that cannot be read.
    pub omitted: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct ListEntry {
    /// Relative to the workspace.
    pub path: String,
    #[serde(flatten)]
    pub info: FileInfo,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Lines {
    /// With their endings. Bytes that are not UTF-8 become U+FFFD.
    pub text: String,
    /// The number of the first line.
    pub start: u64,
    /// How many lines `text` has. It stops short of 1 MiB.
    pub count: u64,
    /// How many the file has.
    pub total: u64,
    /// The one line is over 1 MiB, and `text` is its start.
    pub cut: bool,
    /// For `If-Match`, with its quotes.
    pub etag: String,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SearchResult {
    /// In the order of a listing.
    pub matches: Vec<SearchMatch>,
    /// There are more.
    pub truncated: bool,
    /// Files and directories that could not be read to their end.
    pub skipped: u64,
}

/// Lines come without their endings, and each only once. One over 1,000 bytes is cut, with `…`.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct SearchMatch {
    /// Relative to the workspace.
    pub path: String,
    /// The first line is 1.
    pub line: u64,
    pub text: String,
    /// The lines just before it.
    pub before: Vec<String>,
    /// The lines just after it.
    pub after: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct EditRequest {
    /// Each works on the result of the one before.
    #[schema(min_items = 1, max_items = 256)]
    pub edits: Vec<Replacement>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Replacement {
    /// Exact text. A line feed in it also matches CRLF.
    #[schema(min_length = 1)]
    pub old: String,
    pub new: String,
    /// Replace every occurrence. Otherwise there must be exactly one.
    #[serde(default)]
    pub all: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct EditResult {
    /// How many were made.
    pub replacements: u64,
    pub file: FileInfo,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct MoveRequest {
    #[schema(example = "README.md")]
    pub from: String,
    /// The whole new path. Missing parents are made.
    pub to: String,
    /// Replace a file or symlink that is there.
    #[serde(default)]
    pub overwrite: bool,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Unpacked {
    /// Files, directories and links.
    pub entries: u64,
    /// Of the files.
    pub bytes: u64,
    /// FIFOs and devices.
    pub skipped: u64,
}

impl From<workspace::FileKind> for FileKind {
    fn from(kind: workspace::FileKind) -> Self {
        match kind {
            workspace::FileKind::File => Self::File,
            workspace::FileKind::Dir => Self::Dir,
            workspace::FileKind::Symlink => Self::Symlink,
            workspace::FileKind::Other => Self::Other,
        }
    }
}

impl From<workspace::FileInfo> for FileInfo {
    fn from(info: workspace::FileInfo) -> Self {
        let workspace::FileInfo { name, kind, mode, size, mtime_ms, target, etag } = info;
        Self {
            name,
            kind: kind.into(),
            mode: format!("{:03o}", mode & 0o7777),
            size,
            mtime_ms,
            target,
            etag: quoted(&etag),
        }
    }
}

/// An etag as HTTP spells it.
pub(super) fn quoted(etag: &str) -> String {
    format!("\"{etag}\"")
}
