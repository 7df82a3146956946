//! What has happened to the tree since the index last caught up with it.
//!
//! This is all that a file operation pays for sync. It is not kept across a crash: each start
//! compares the whole tree with the index.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::chunks::CHUNK;
use crate::tree::Inode;

/// Past this many marks, comparing the whole tree is cheaper than remembering them.
const MAX_MARKS: usize = 400_000;

/// Which chunks of a file have been written.
#[derive(Clone, Debug, Default)]
pub struct Written {
    positions: BTreeSet<u64>,
    /// This chunk and all after it.
    tail: Option<u64>,
}

impl Written {
    fn add(&mut self, bytes: Range<u64>) {
        let (first, end) = (bytes.start / CHUNK, bytes.end.div_ceil(CHUNK));
        if self.tail.is_some_and(|tail| tail <= first) {
            return;
        }
        if end - first > 64 {
            self.tail = Some(first);
        } else {
            self.positions.extend(first..end);
        }
    }

    pub fn touches(&self, position: usize) -> bool {
        let position = position as u64;
        self.tail.is_some_and(|tail| tail <= position) || self.positions.contains(&position)
    }

    pub fn is_empty(&self) -> bool {
        self.tail.is_none() && self.positions.is_empty()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Mark {
    /// Whatever is below the path may have changed too.
    pub subtree: bool,
    /// The file was written, whatever its times say.
    pub content: bool,
}

impl Mark {
    pub const ENTRY: Self = Self { subtree: false, content: false };
    pub const SUBTREE: Self = Self { subtree: true, content: false };
    pub const CONTENT: Self = Self { subtree: false, content: true };
}

#[derive(Debug, Default)]
pub struct Marks {
    pub paths: HashMap<Vec<u8>, Mark>,
    pub inodes: FxHashMap<Inode, Written>,
    /// Changes have gone unrecorded, so only a comparison of the whole tree finds them.
    pub incomplete: bool,
}

impl Marks {
    pub fn mark_path(&mut self, path: Vec<u8>, mark: Mark) {
        self.make_room();
        let known = self.paths.entry(path).or_default();
        known.subtree |= mark.subtree;
        known.content |= mark.content;
    }

    /// Marks every indexed name of the file. Returns whether it was unmarked until now.
    pub fn mark_inode(&mut self, inode: Inode, written: Range<u64>) -> bool {
        self.make_room();
        let before = self.inodes.len();
        self.inodes.entry(inode).or_default().add(written);
        self.inodes.len() > before
    }

    pub fn is_empty(&self) -> bool {
        !self.incomplete && self.paths.is_empty() && self.inodes.is_empty()
    }

    /// Whether the marks say that the file's bytes were written.
    pub fn wrote(&self, path: &str, inode: Inode) -> bool {
        self.inodes.get(&inode).is_some_and(|written| !written.is_empty())
            || self.paths.get(path.as_bytes()).is_some_and(|mark| mark.content)
    }

    fn make_room(&mut self) {
        if self.paths.len() + self.inodes.len() >= MAX_MARKS {
            *self = Self { incomplete: true, ..Self::default() };
        }
    }
}

pub struct Changes {
    /// Held across a write through the mount, so that the write and its mark are seen together.
    pub marks: Mutex<Marks>,
    /// Notified after the marks or the index change.
    pub activity: Condvar,
}

impl Changes {
    /// Nothing is known about the time before this process.
    pub fn unknown() -> Self {
        let marks = Marks { incomplete: true, ..Marks::default() };
        Self { marks: Mutex::new(marks), activity: Condvar::new() }
    }

    pub fn note<T>(&self, note: impl FnOnce(&mut Marks) -> T) -> T {
        let result = note(&mut self.marks.lock());
        self.activity.notify_all();
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_marks_only_the_chunks_that_it_touches() {
        let mut written = Written::default();
        written.add(0..0);
        assert!(written.is_empty());
        written.add(2 * CHUNK - 1..2 * CHUNK + 1);
        written.add(5 * CHUNK..u64::MAX);
        let touched: Vec<_> = (0..7).filter(|&position| written.touches(position)).collect();
        assert_eq!(touched, [1, 2, 5, 6]);
    }
}
