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
pub struct Listing {
    /// Sorted by name.
    pub entries: Vec<FileInfo>,
    /// How many are left out because a name or a target is not UTF-8, if any.
    #[serde(default)]
    pub omitted: u64,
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
pub fn quoted(etag: &str) -> String {
    format!("\"{etag}\"")
}
