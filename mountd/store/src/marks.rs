//! What may have changed in the tree since the index last caught up with it.
//!
//! This is all that a file operation pays for sync. It is not kept across a crash: each start
//! compares the whole tree with the index.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustc_hash::FxHashMap;

use crate::path::{MAX_NAME_BYTES, MAX_PATH_BYTES};
use crate::tree::Inode;
use crate::version::CHUNK;

/// Past this, comparing the whole tree is cheaper than remembering what changed.
pub(crate) const MAX_BYTES: usize = 48 << 20;
/// What a mark takes besides its path, and a chunk's position in one.
const MARK_BYTES: usize = 96;
const POSITION_BYTES: usize = 16;

/// Which chunks of a file have been written.
#[derive(Clone, Debug, Default)]
pub struct Written {
    positions: BTreeSet<u64>,
    /// This chunk and all after it.
    tail: Option<u64>,
}

impl Written {
    fn add(&mut self, bytes: &Range<u64>) {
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

    fn merge(&mut self, other: &Self) {
        self.positions.extend(&other.positions);
        self.tail = self.tail.into_iter().chain(other.tail).min();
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
    pub(crate) paths: HashMap<Vec<u8>, Mark>,
    pub(crate) inodes: FxHashMap<Inode, Written>,
    /// Changes have gone unrecorded, so only a comparison of the whole tree finds them.
    pub incomplete: bool,
    pub(crate) bytes: usize,
    pub(crate) has_overflowed: bool,
}

/// What some marks say of one file.
#[derive(Default)]
pub(crate) struct FileMarks {
    /// `None` if its inode has no mark.
    pub written: Option<Written>,
    content: bool,
    pub incomplete: bool,
}

impl FileMarks {
    pub fn wrote(&self) -> bool {
        self.content || self.written.as_ref().is_some_and(|written| !written.is_empty())
    }
}

impl Marks {
    pub fn mark_path(&mut self, path: Vec<u8>, mark: Mark) {
        // Its directory is too long to be synced already.
        if path.len() > MAX_PATH_BYTES + 1 + MAX_NAME_BYTES {
            return;
        }
        self.make_room();
        let (before, bytes) = (self.paths.len(), MARK_BYTES + path.len());
        let known = self.paths.entry(path).or_default();
        known.subtree |= mark.subtree;
        known.content |= mark.content;
        self.bytes += (self.paths.len() - before) * bytes;
    }

    /// Marks every indexed name of the file. Returns whether it was unmarked until now.
    pub fn mark_inode(&mut self, inode: Inode, written: Range<u64>) -> bool {
        self.change_inode(inode, |known| known.add(&written))
    }

    fn change_inode(&mut self, inode: Inode, change: impl FnOnce(&mut Written)) -> bool {
        self.make_room();
        let count = self.inodes.len();
        let written = self.inodes.entry(inode).or_default();
        let positions = written.positions.len();
        change(written);
        self.bytes += (written.positions.len() - positions) * POSITION_BYTES;
        self.bytes += (self.inodes.len() - count) * MARK_BYTES;
        self.inodes.len() > count
    }

    pub fn is_empty(&self) -> bool {
        !self.incomplete && self.paths.is_empty() && self.inodes.is_empty()
    }

    pub(crate) fn merge(&mut self, other: Self) {
        if self.is_empty() {
            return *self = other;
        }
        self.incomplete |= other.incomplete;
        other.paths.into_iter().for_each(|(path, mark)| self.mark_path(path, mark));
        for (inode, written) in other.inodes {
            self.change_inode(inode, |known| known.merge(&written));
        }
    }

    pub(crate) fn describe(&self, path: &str, inode: Inode, file: &mut FileMarks) {
        if let Some(written) = self.inodes.get(&inode) {
            file.written.get_or_insert_default().merge(written);
        }
        file.content |= self.paths.get(path.as_bytes()).is_some_and(|mark| mark.content);
        file.incomplete |= self.incomplete;
    }

    fn make_room(&mut self) {
        if self.bytes >= MAX_BYTES {
            *self = Self { incomplete: true, has_overflowed: true, ..Self::default() };
        }
    }
}

#[derive(Default)]
struct Pending {
    marks: Marks,
    /// Writes that have begun, and are marked when they end.
    writes: Vec<(Inode, Range<u64>)>,
}

/// The marks, shared between whoever makes them and the scan that takes them.
pub struct Changes {
    pending: Mutex<Pending>,
    activity: Condvar,
}

impl Changes {
    /// Nothing is known about the time before this process.
    pub(crate) fn unknown() -> Self {
        let marks = Marks { incomplete: true, ..Marks::default() };
        Self { pending: Mutex::new(Pending { marks, writes: vec![] }), activity: Condvar::new() }
    }

    pub fn note<T>(&self, note: impl FnOnce(&mut Marks) -> T) -> T {
        let result = note(&mut self.pending.lock().marks);
        self.activity.notify_all();
        result
    }

    pub(crate) fn begin_write(&self, inode: Inode, bytes: Range<u64>) {
        self.pending.lock().writes.push((inode, bytes));
    }

    /// Returns whether the file was unmarked until now.
    pub(crate) fn end_write(&self, inode: Inode, bytes: Range<u64>) -> bool {
        let Pending { marks, writes } = &mut *self.pending.lock();
        if let Some(own) = writes.iter().position(|other| *other == (inode, bytes.clone())) {
            writes.swap_remove(own);
        }
        self.activity.notify_all();
        marks.mark_inode(inode, bytes)
    }

    pub(crate) fn describe(&self, path: &str, inode: Inode, file: &mut FileMarks) {
        let pending = self.pending.lock();
        pending.marks.describe(path, inode, file);
        for (_, bytes) in pending.writes.iter().filter(|(other, _)| *other == inode) {
            file.written.get_or_insert_default().add(bytes);
        }
    }

    pub(crate) fn is_incomplete(&self) -> bool {
        self.pending.lock().marks.incomplete
    }

    /// Returns whether there are marks. It waits for some, or for a commit, but only so long.
    pub fn wait(&self, patience: Duration, is_over: impl Fn() -> bool) -> bool {
        let mut pending = self.pending.lock();
        if pending.marks.is_empty() && !is_over() {
            self.activity.wait_for(&mut pending, patience);
        }
        !pending.marks.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_marks_only_the_chunks_that_it_touches() {
        let mut written = Written::default();
        written.add(&(0..0));
        assert!(written.is_empty());
        written.add(&(2 * CHUNK - 1..2 * CHUNK + 1));
        written.add(&(5 * CHUNK..u64::MAX));
        let touched: Vec<_> = (0..7).filter(|&position| written.touches(position)).collect();
        assert_eq!(touched, [1, 2, 5, 6]);
    }

    #[test]
    fn long_paths_fill_the_marks_by_their_bytes() {
        let mut marks = Marks::default();
        for number in 0..MAX_BYTES / 4000 {
            marks.mark_path(format!("{number:04000}").into_bytes(), Mark::ENTRY);
        }
        assert!(marks.incomplete && marks.paths.len() < 1000);
    }
}
