//! What is mounted where, read without touching any mount.
//!
//! Not with `procfs-core`, which leaves spaces escaped and fails on a path that is not UTF-8.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

pub struct MountTable(Vec<Entry>);

struct Entry {
    path: PathBuf,
    filesystem: Vec<u8>,
}

impl MountTable {
    pub fn read() -> anyhow::Result<Self> {
        let text = std::fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
        Ok(Self::parse(&text))
    }

    fn parse(text: &[u8]) -> Self {
        let entry = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ').skip(1);
            Some(Entry { path: unescape(fields.next()?), filesystem: fields.next()?.to_vec() })
        };
        Self(text.split(|&byte| byte == b'\n').filter_map(entry).collect())
    }

    /// Whether the uppermost mount at `path` is of this type.
    pub fn has(&self, path: &Path, filesystem: &str) -> bool {
        let uppermost = self.0.iter().rfind(|entry| entry.path == path);
        uppermost.is_some_and(|entry| entry.filesystem == filesystem.as_bytes())
    }

    pub fn is_mount(&self, path: &Path) -> bool {
        self.paths().any(|mount| mount.as_os_str() == path.as_os_str())
    }

    pub fn mount_below(&self, path: &Path) -> Option<&Path> {
        self.paths().find(|mount| *mount != path && mount.starts_with(path))
    }

    /// Whether `path` is on a mount other than the root filesystem.
    pub fn is_on_volume(&self, path: &Path) -> bool {
        self.paths().any(|mount| mount.parent().is_some() && path.starts_with(mount))
    }

    fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|entry| entry.path.as_path())
    }
}

/// The kernel writes white space and backslashes as `\ooo`.
fn unescape(field: &[u8]) -> PathBuf {
    let mut pieces = field.split(|&byte| byte == b'\\');
    let mut path = pieces.next().unwrap_or_default().to_vec();
    for (octal, rest) in pieces.filter_map(|piece| piece.split_at_checked(3)) {
        path.push(octal.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_stacked_nested_and_escaped_mounts() {
        let table = MountTable::parse(
            b"/dev/a / ext4 rw 0 0\nv /my\\040ws\\134 tmpfs rw 0 0\n\
              c /my\\040ws\\134 fuse.computerd rw 0 0\nv /w/cache tmpfs rw 0 0\n",
        );
        assert!(table.has(Path::new("/my ws\\"), "fuse.computerd"));
        assert!(!table.has(Path::new("/my ws\\"), "tmpfs"));
        assert_eq!(table.mount_below(Path::new("/w")), Some(Path::new("/w/cache")));
        assert_eq!(table.mount_below(Path::new("/w/cache")), None);
        assert!(table.is_on_volume(Path::new("/w/cache/x")));
        assert!(!table.is_on_volume(Path::new("/w")));
    }
}
