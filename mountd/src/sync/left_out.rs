//! Paths that work locally and cannot be synced.

use std::collections::BTreeMap;

use ipc::config::User;
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::chunks::MAX_FILE_BYTES;
use crate::path;
use crate::tree::{Stat, printable};

/// More than this many are left out all the same, and not counted.
const MAX_COUNTED: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Why {
    Special,
    NotUtf8,
    Mount,
    Forbidden,
    Unreadable,
    TooLarge,
    TooLong,
}

impl Why {
    /// The reason that `stat` alone gives.
    pub fn of(stat: &Stat, user: &User) -> Option<Self> {
        use FileType::{Directory, RegularFile, Symlink};
        if stat.is_mount {
            Some(Self::Mount)
        } else if !matches!(stat.kind, RegularFile | Directory | Symlink) {
            Some(Self::Special)
        } else if !stat.readable_by(user) {
            Some(Self::Forbidden)
        } else {
            (stat.size > MAX_FILE_BYTES).then_some(Self::TooLarge)
        }
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Special => "it is a FIFO, socket or device",
            Self::NotUtf8 => "its name or target is not UTF-8",
            Self::Mount => "another filesystem is mounted there",
            Self::Forbidden => "the workspace user may not read it",
            Self::Unreadable => "reading it fails",
            Self::TooLarge => "it is larger than 128 GiB",
            Self::TooLong => "its path is longer than 4095 bytes",
        }
    }
}

#[derive(Default)]
pub struct LeftOut {
    paths: BTreeMap<Vec<u8>, Why>,
    logged: Vec<Why>,
}

impl LeftOut {
    /// Whether the error is about one node, so that the others can still be synced.
    pub fn is_unreadable(errno: Errno) -> bool {
        matches!(errno, Errno::ACCESS | Errno::PERM | Errno::IO | Errno::XDEV)
    }

    pub fn count(&self) -> u64 {
        self.paths.len() as u64
    }

    pub fn add(&mut self, path: Vec<u8>, why: Why) {
        if !self.logged.contains(&why) {
            self.logged.push(why);
            let (path, why) = (printable(&path), why.describe());
            tracing::warn!(
                "{path:?} is left out of sync: {why}; others like it are only counted in stats"
            );
        }
        if self.paths.len() < MAX_COUNTED {
            self.paths.insert(path, why);
        }
    }

    /// Returns whether the path was left out.
    pub fn forget(&mut self, path: &[u8]) -> bool {
        self.paths.remove(path).is_some()
    }

    pub fn forget_below(&mut self, dir: &str) {
        if dir.is_empty() {
            self.paths.clear();
        } else if !self.paths.is_empty() {
            self.paths.extract_if(below(dir), |_, _| true).for_each(drop);
        }
    }

    pub fn has_below(&self, dir: &str) -> bool {
        self.paths.range(below(dir)).next().is_some()
    }

    pub fn is_on_another_mount(&self, path: &str) -> bool {
        path::prefixes(path).any(|prefix| self.paths.get(prefix.as_bytes()) == Some(&Why::Mount))
    }
}

fn below(dir: &str) -> std::ops::Range<Vec<u8>> {
    // '0' follows '/'.
    format!("{dir}/").into_bytes()..format!("{dir}0").into_bytes()
}
