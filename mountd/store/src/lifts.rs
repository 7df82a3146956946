//! Keeps a lifted mode from being seen by this process, and from outlasting it.
//!
//! To get into a node that the user has closed to itself, its owner's bits are added for a moment.

use std::cell::Cell;
use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use parking_lot::{RwLock, RwLockReadGuard, RwLockWriteGuard};
use rustix::io::{pread, pwrite};

/// The journal has one record for each lift in progress: the added bits, the inode, and the path
/// with a NUL. A rename lifts two directories.
const RECORD_BYTES: usize = 8192;
const RECORDS: usize = 4;

thread_local!(static DEPTH: Cell<usize> = const { Cell::new(0) });

#[derive(Debug, Default)]
pub struct Lifts {
    gate: RwLock<()>,
    journal: OnceLock<OwnedFd>,
}

/// While it lasts, no other thread looks at a mode or sets one.
pub struct Lift<'a> {
    lifts: &'a Lifts,
    _gate: Option<RwLockWriteGuard<'a, ()>>,
}

pub struct Record {
    pub added: u32,
    pub inode: u64,
    pub path: Vec<u8>,
}

impl Lifts {
    /// Keeps other threads from lifting.
    pub fn exclude(&self) -> Option<RwLockReadGuard<'_, ()>> {
        (DEPTH.get() == 0).then(|| self.gate.read())
    }

    pub fn begin(&self) -> Lift<'_> {
        let is_outermost = DEPTH.replace(DEPTH.get() + 1) == 0;
        Lift { lifts: self, _gate: is_outermost.then(|| self.gate.write()) }
    }

    /// Has what an earlier process left in `journal` undone, and then writes to it.
    pub fn keep_journal(&self, journal: OwnedFd, undo: impl Fn(Record)) {
        let mut bytes = vec![0; RECORDS * RECORD_BYTES];
        let _ = pread(&journal, &mut bytes[..], 0);
        bytes.chunks(RECORD_BYTES).filter_map(Record::parse).for_each(undo);
        // All of it, so that a record needs no room on the disk.
        bytes.fill(0);
        let _ = pwrite(&journal, &bytes, 0);
        let _ = self.journal.set(journal);
    }
}

impl Record {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (added, rest) = bytes.split_first_chunk()?;
        let (inode, rest) = rest.split_first_chunk()?;
        let (added, inode) = (u32::from_le_bytes(*added), u64::from_le_bytes(*inode));
        let path = rest.split(|&byte| byte == 0).next()?.to_vec();
        (added != 0).then_some(Self { added, inode, path })
    }
}

impl Lift<'_> {
    /// Call before the mode changes. The work goes on even if this cannot be written.
    pub fn record(&self, Record { added, inode, path }: &Record) {
        self.write(&[&added.to_le_bytes()[..], &inode.to_le_bytes(), path, &[0]].concat());
    }

    fn write(&self, bytes: &[u8]) {
        let offset = ((DEPTH.get() - 1) * RECORD_BYTES) as u64;
        self.lifts.journal.get().inspect(|journal| _ = pwrite(journal, bytes, offset));
    }
}

impl Drop for Lift<'_> {
    fn drop(&mut self) {
        self.write(&[0; 4]);
        DEPTH.set(DEPTH.get() - 1);
    }
}
