//! Paths that work locally and cannot be synced.

use std::collections::BTreeMap;

use rustix::io::Errno;

use crate::path;
use crate::tree::printable;

/// Paths past this are left out all the same, and not counted.
const MAX_BYTES: usize = 16 << 20;
const ENTRY_BYTES: usize = 64;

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
    /// For an error that is about one node, so that the others can still be synced.
    pub fn of(errno: Errno) -> Option<Self> {
        match errno {
            Errno::ACCESS | Errno::PERM => Some(Self::Forbidden),
            Errno::XDEV => Some(Self::Mount),
            Errno::IO => Some(Self::Unreadable),
            _ => None,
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
    bytes: usize,
    logged: Vec<Why>,
}

impl LeftOut {
    pub fn count(&self) -> u64 {
        self.paths.len() as u64
    }

    /// Those that are UTF-8.
    pub fn paths(&self) -> impl Iterator<Item = &str> {
        self.paths.keys().filter_map(|path| str::from_utf8(path).ok())
    }

    pub fn add(&mut self, path: Vec<u8>, why: Why) {
        if !self.logged.contains(&why) {
            self.logged.push(why);
            let (path, why) = (printable(&path), why.describe());
            tracing::warn!(
                "{path:?} is left out of sync: {why}; others like it are only counted in stats"
            );
        }
        self.forget(&path);
        if self.bytes < MAX_BYTES {
            self.bytes += ENTRY_BYTES + path.len();
            self.paths.insert(path, why);
        }
    }

    pub fn forget(&mut self, path: &[u8]) {
        self.bytes -= self.paths.remove(path).map_or(0, |_| ENTRY_BYTES + path.len());
    }

    pub fn forget_below(&mut self, dir: &str) {
        if dir.is_empty() {
            (self.paths, self.bytes) = Default::default();
        } else if !self.paths.is_empty() {
            let forgotten = self.paths.extract_if(below(dir), |_, _| true);
            self.bytes -= forgotten.map(|(path, _)| ENTRY_BYTES + path.len()).sum::<usize>();
        }
    }

    pub fn has_below(&self, dir: &str) -> bool {
        !self.paths.is_empty() && self.paths.range(below(dir)).next().is_some()
    }

    pub fn is_on_another_mount(&self, path: &str) -> bool {
        path::prefixes(path).any(|prefix| self.paths.get(prefix.as_bytes()) == Some(&Why::Mount))
    }
}

fn below(dir: &str) -> std::ops::Range<Vec<u8>> {
    let range = path::below(dir);
    range.start.into_bytes()..range.end.into_bytes()
}
