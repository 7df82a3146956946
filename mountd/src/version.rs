//! What a path holds, and how one such version is told from another.

use std::fmt::Write;

use ipc::workspace::{Change, FileKind, Hash};
use rustix::fs::Timespec;
use serde::{Deserialize, Serialize};

use crate::chunks::{Content, hash};
use crate::tree::{Inode, Stat};

/// Two paths hold the same version when these are equal. Times are no part of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Version {
    File {
        mode: u32,
        content: Content,
    },
    Dir {
        mode: u32,
    },
    Symlink {
        target: String,
    },
    /// `last` is the digest of what was deleted.
    Deleted {
        last: Option<Hash>,
    },
}

impl Version {
    pub fn kind(&self) -> Option<FileKind> {
        match self {
            Self::File { .. } => Some(FileKind::File),
            Self::Dir { .. } => Some(FileKind::Dir),
            Self::Symlink { .. } => Some(FileKind::Symlink),
            Self::Deleted { .. } => None,
        }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self, Self::Dir { .. })
    }

    pub fn is_deleted(&self) -> bool {
        matches!(self, Self::Deleted { .. })
    }

    pub fn content(&self) -> Option<&Content> {
        match self {
            Self::File { content, .. } => Some(content),
            _ => None,
        }
    }

    pub fn same_as(&self, other: &Self) -> bool {
        self == other || (self.is_deleted() && other.is_deleted())
    }

    pub fn summary(&self) -> Summary {
        match self {
            Self::File { mode, content } => {
                Summary::File { mode: *mode, manifest: manifest(content) }
            }
            Self::Dir { mode } => Summary::Dir { mode: *mode },
            Self::Symlink { target } => {
                let shape = serde_json::json!(["symlink", 0o777, target]);
                Summary::Symlink { digest: hash(shape.to_string().as_bytes()) }
            }
            Self::Deleted { .. } => Summary::Deleted,
        }
    }

    pub fn to_change(&self, mtime_ms: i64) -> Change {
        match self {
            Self::File { mode, content } => Change::File {
                mode: *mode,
                mtime_ms,
                size: content.size,
                chunks: content.chunks().collect(),
            },
            Self::Dir { mode } => Change::Dir { mode: *mode, mtime_ms },
            Self::Symlink { target } => Change::Symlink { target: target.clone(), mtime_ms },
            Self::Deleted { last } => Change::Delete { prior: *last },
        }
    }
}

/// A [`Version`] in a fixed size. Stored in the index: changing it changes the format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Summary {
    File { mode: u32, manifest: Hash },
    Dir { mode: u32 },
    Symlink { digest: Hash },
    Deleted,
}

impl Summary {
    /// The name that the wire's `prior` gives this version.
    pub fn digest(&self) -> Option<Hash> {
        let shape = match self {
            Self::File { mode, manifest } => {
                format!(r#"["file",{mode},"{}"]"#, hex::encode(manifest.0))
            }
            Self::Dir { mode } => format!(r#"["dir",{mode}]"#),
            Self::Symlink { digest } => return Some(*digest),
            Self::Deleted => return None,
        };
        Some(hash(shape.as_bytes()))
    }

    pub fn differs_only_in_mode(&self, other: &Self) -> bool {
        matches!((self, other), (Self::File { mode, manifest }, Self::File { mode: other_mode, manifest: other })
            if manifest == other && mode != other_mode)
    }
}

fn manifest(content: &Content) -> Hash {
    let mut json = String::from(r#"{"version":1,"chunks":["#);
    for (position, chunk) in content.chunks().enumerate() {
        let comma = if position == 0 { "" } else { "," };
        let hash = hex::encode(chunk.hash.0);
        let _ = write!(json, r#"{comma}{{"hash":"{hash}","size":{}}}"#, chunk.size);
    }
    json.push_str("]}");
    hash(json.as_bytes())
}

/// What `stat` said when a version was read. While it says the same, the file has not changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// Zero when unknown.
    pub inode: Inode,
    pub mtime_ns: i64,
    /// Zero when the file was read so soon after a change that another might not move its times.
    pub ctime_ns: i64,
    pub has_other_links: bool,
}

impl Stamp {
    /// `read_since` is a moment before anything was learnt about the file.
    pub fn new(stat: &Stat, read_since: Timespec) -> Self {
        // One tick of the kernel's clock, or of a filesystem that keeps whole seconds.
        let tick_ns = if stat.ctime.tv_nsec == 0 { 2_000_000_000 } else { 20_000_000 };
        let ctime_ns = nanoseconds(stat.ctime);
        let is_settled = ctime_ns.saturating_add(tick_ns) < nanoseconds(read_since);
        Self {
            inode: stat.inode,
            mtime_ns: nanoseconds(stat.mtime),
            ctime_ns: if is_settled { ctime_ns } else { 0 },
            has_other_links: stat.is_file() && stat.links > 1,
        }
    }

    /// A directory's times follow its contents, which have rows of their own.
    pub fn of_dir(stat: &Stat) -> Self {
        Self { inode: stat.inode, ..Self::default() }
    }

    /// No sign of a write, which is weaker than [`Self::proves_unchanged`].
    pub fn fits(&self, stat: &Stat) -> bool {
        self.inode == stat.inode && self.mtime_ns == nanoseconds(stat.mtime)
    }

    pub fn proves_unchanged(&self, stat: &Stat) -> bool {
        self.fits(stat) && self.ctime_ns != 0 && self.ctime_ns == nanoseconds(stat.ctime)
    }
}

pub fn now() -> Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::Realtime)
}

pub fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_a_file_as_the_host_does() {
        let content = Content { size: 3, hashes: vec![hash(b"hi\n")] };
        let digest =
            hex::encode(Version::File { mode: 420, content }.summary().digest().unwrap().0);
        assert!(digest.starts_with("cc4758e1") && digest.ends_with("c40df"), "{digest}");
    }
}
