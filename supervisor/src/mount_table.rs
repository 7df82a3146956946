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
    /// The directory of the filesystem that is seen at `path`.
    root: PathBuf,
    filesystem: Vec<u8>,
    options: Vec<u8>,
}

impl MountTable {
    pub fn read() -> anyhow::Result<Self> {
        let text = std::fs::read("/proc/self/mountinfo")
            .context("cannot read /proc/self/mountinfo; mount /proc")?;
        Ok(Self::parse(&text))
    }

    fn parse(text: &[u8]) -> Self {
        let entry = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b' ').skip(3);
            let (root, path) = (unescape(fields.next()?), unescape(fields.next()?));
            fields.find(|&field| field == b"-")?;
            Some(Entry {
                path,
                root,
                filesystem: fields.next()?.into(),
                options: fields.nth(1)?.into(),
            })
        };
        Self(text.split(|&byte| byte == b'\n').filter_map(entry).collect())
    }

    /// Whether the uppermost mount at `path` is of this type.
    pub fn has(&self, path: &Path, filesystem: &str) -> bool {
        let uppermost = self.0.iter().rfind(|entry| entry.path == path);
        uppermost.is_some_and(|entry| entry.filesystem == filesystem.as_bytes())
    }

    /// Where `cgroup` can be seen, in the v1 hierarchy with `controller` or else in v2.
    pub fn cgroup(&self, controller: Option<&String>, cgroup: &Path) -> Option<PathBuf> {
        let is_wanted = |entry: &&Entry| match controller {
            None => entry.filesystem == b"cgroup2",
            Some(name) => {
                let mut options = entry.options.split(|&byte| byte == b',');
                entry.filesystem == b"cgroup" && options.any(|option| option == name.as_bytes())
            }
        };
        let show = |entry: &Entry| Some(entry.path.join(cgroup.strip_prefix(&entry.root).ok()?));
        self.0.iter().rev().filter(is_wanted).find_map(show)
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
            b"1 0 8:0 / / rw - ext4 /dev/a rw\n2 1 0:2 / /my\\040ws\\134 rw shared:1 - tmpfs v rw\n\
              3 2 0:3 / /my\\040ws\\134 rw - fuse.computerd c rw\n4 1 0:4 / /w/cache rw - tmpfs v rw\n\
              5 1 0:5 /docker/a /cg rw - cgroup cgroup rw,cpu,cpuacct\n",
        );
        assert!(table.has(Path::new("/my ws\\"), "fuse.computerd"));
        assert!(!table.has(Path::new("/my ws\\"), "tmpfs"));
        assert_eq!(table.mount_below(Path::new("/w")), Some(Path::new("/w/cache")));
        assert_eq!(table.mount_below(Path::new("/w/cache")), None);
        assert!(table.is_on_volume(Path::new("/w/cache/x")));
        assert!(!table.is_on_volume(Path::new("/w")));
        let cgroup = |name: &str, path| table.cgroup(Some(&name.to_owned()), Path::new(path));
        assert_eq!(cgroup("cpu", "/docker/a/b"), Some("/cg/b".into()));
        assert_eq!([cgroup("cpu", "/docker/b"), cgroup("cpuset", "/docker/a")], [None, None]);
    }
}
