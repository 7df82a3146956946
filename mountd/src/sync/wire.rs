//! Translates paths and entries to and from their form on the wire, and checks those that come in.

use ipc::workspace::{Change, Cursor, Entry, ErrorKind, Hash};
use store::path::{self, MAX_PATH_BYTES};
use store::version::{CHUNK, Content, MAX_FILE_BYTES, Version};
use store::{Error, Result};

use super::rules::Pushed;

#[derive(Debug, PartialEq, Eq)]
pub enum Located {
    Inside(String),
    MountPoint,
    Ancestor,
    Outside,
}

/// Paths on the wire are absolute.
pub struct MountPoint(String);

impl MountPoint {
    pub fn new(path: &str) -> Self {
        Self(path.trim_matches('/').to_owned())
    }

    pub fn to_wire(&self, path: &str) -> String {
        format!("/{}", path::join(&self.0, path).trim_end_matches('/'))
    }

    /// The error says what is wrong with the path.
    pub fn locate(&self, wire_path: &str) -> std::result::Result<Located, String> {
        if !wire_path.starts_with('/') {
            return Err("it must be absolute".into());
        }
        let path = path::normalise(wire_path)?;
        Ok(match path.strip_prefix(&self.0).and_then(|rest| rest.strip_prefix('/')) {
            Some(inside) => path::check_length(inside).map(|()| Located::Inside(inside.into()))?,
            None if path == self.0 => Located::MountPoint,
            None if path.is_empty() || path::prefixes(&self.0).any(|it| it == path) => {
                Located::Ancestor
            }
            None => Located::Outside,
        })
    }

    /// `None` for a well-formed entry about something outside the workspace.
    pub fn check(&self, entry: Entry) -> Result<Option<Pushed>> {
        let invalid = |cause: String| {
            let shown: String = entry.path.chars().take(MAX_PATH_BYTES).collect();
            Error::refusal(
                ErrorKind::Invalid,
                format!("cannot apply {shown:?}: {cause}"),
                Some(&shown),
            )
        };
        let located = self.locate(&entry.path).map_err(invalid)?;
        let prior = if let Change::Delete { prior } = entry.change { prior } else { None };
        let (version, mtime_ms) = check_change(entry.change).map_err(invalid)?;
        let path = match located {
            Located::Inside(path) => path,
            Located::MountPoint if version.is_dir() => String::new(),
            Located::MountPoint | Located::Ancestor if version.is_deleted() => String::new(),
            _ => return Ok(None),
        };
        let cursor = Cursor { rev: entry.rev, path: Some(entry.path) };
        Ok(Some(Pushed { cursor, path, version, mtime_ms, prior }))
    }
}

pub fn to_change(version: &Version, mtime_ms: i64, prior: Option<Hash>) -> Change {
    match version {
        Version::File { mode, content } => {
            let (size, chunks) = (content.size, content.chunks().collect());
            Change::File { mode: *mode, mtime_ms, size, chunks }
        }
        Version::Dir { mode } => Change::Dir { mode: *mode, mtime_ms },
        Version::Symlink { target } => Change::Symlink { target: target.clone(), mtime_ms },
        Version::Deleted => Change::Delete { prior },
    }
}

fn check_change(change: Change) -> std::result::Result<(Version, i64), String> {
    Ok(match change {
        Change::File { mode, mtime_ms, size, chunks } => {
            if size > MAX_FILE_BYTES {
                return Err(format!("its size is {size}, and the limit is {MAX_FILE_BYTES}"));
            }
            let total: u64 = chunks.iter().map(|chunk| u64::from(chunk.size)).sum();
            if total != size {
                return Err(format!("its size is {size}, and its chunks add up to {total}"));
            }
            let content = Content { size, hashes: chunks.iter().map(|chunk| chunk.hash).collect() };
            if chunks.len() as u64 != size.div_ceil(CHUNK) || !content.chunks().eq(chunks) {
                return Err(format!(
                    "every chunk but the last must have {CHUNK} bytes, and none may be empty"
                ));
            }
            (Version::File { mode: mode & 0o7777, content }, mtime_ms)
        }
        Change::Dir { mode, mtime_ms } => (Version::Dir { mode: mode & 0o7777 }, mtime_ms),
        Change::Symlink { target, mtime_ms } => {
            if target.is_empty() || target.contains('\0') || target.len() > MAX_PATH_BYTES {
                return Err(format!(
                    "a symlink's target must have 1 to {MAX_PATH_BYTES} bytes and no NUL"
                ));
            }
            (Version::Symlink { target }, mtime_ms)
        }
        Change::Delete { .. } => (Version::Deleted, 0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locates_wire_paths() {
        let mount = MountPoint::new("/srv/work");
        assert_eq!(mount.locate("/srv//work/./a/x/../b/"), Ok(Located::Inside("a/b".into())));
        assert_eq!(mount.locate("/srv/work/"), Ok(Located::MountPoint));
        for ancestor in ["/", "/srv"] {
            assert_eq!(mount.locate(ancestor), Ok(Located::Ancestor));
        }
        for outside in ["/srv/worker", "/srv/work/../etc", "/sr"] {
            assert_eq!(mount.locate(outside), Ok(Located::Outside));
        }
        for bad in ["", "a", "/..", "/srv/work/a\0", &format!("/srv/work/{}", "n".repeat(256))] {
            assert!(mount.locate(bad).is_err(), "{bad:?}");
        }
        assert_eq!(mount.to_wire(""), "/srv/work");
        assert_eq!(mount.to_wire("a/b"), "/srv/work/a/b");
    }
}
