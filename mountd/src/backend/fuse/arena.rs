//! The part of the mount's state that outlives mountd, in memory that the supervisor holds.
//!
//! The process can die between any two stores, so a record is filled first and typed last.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, compiler_fence};

pub use fuser::INodeNo as NodeId;
use memmap2::MmapMut;
use store::tree::Inode;

const CAPACITY: u64 = ipc::config::NODE_TABLE_BYTES;
/// Each mountd has its own set of the last three cells, since it may serve other requests before
/// the one that an earlier one left unanswered.
const ONCE_SETS: usize = 8;
const ONCE_BYTES: usize = 24;
const FIRST_RECORD: usize = Cell::Request as usize + ONCE_SETS * ONCE_BYTES;
/// Records are multiples of this: a type, a size in units, a name's length, two words, the name.
/// In the name's place a node has its file's birth time, then its inode number unless that is its id.
const UNIT: usize = 32;
const NAME: usize = 24;
const MAX_UNITS: usize = (NAME + 255).div_ceil(UNIT);

const FREE: u8 = 0;
const NODE: u8 = 1;
const LINK: u8 = 2;

/// Single values, by their offsets.
#[derive(Clone, Copy)]
pub enum Cell {
    RecordBytes = 0,
    /// The latest request that was read.
    LatestRequest = 8,
    /// The thread that is repeating changes for watchers.
    Witness = 16,
    /// Not zero while the tree has changes that the kernel has not been told of.
    Unannounced = 24,
    /// The oldest request that waits for another thread, if any.
    OldestDeferred = 32,
    /// When the first mountd began, in nanoseconds.
    MountedAt = 40,
    /// How many files could not have their inode number as their id.
    Renumbered = 48,
    /// The request of [`Arena::begin_once`], and the inodes that it is about.
    Request = 64,
    Subject = 72,
    Displaced = 80,
}

impl Cell {
    fn offset(self, set: usize) -> usize {
        self as usize + if self as usize >= Self::Request as usize { set * ONCE_BYTES } else { 0 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(u32);

pub enum Record {
    Node(Slot, NodeId),
    Link(Slot, NodeId),
}

pub struct Arena {
    memory: MmapMut,
    free: [Vec<Slot>; MAX_UNITS + 1],
    /// Which set of cells is this process's, and which the present request has.
    own_set: usize,
    set: usize,
}

impl Arena {
    /// Maps the memfd, and returns the records that an earlier process left in it.
    pub fn open(memfd: impl AsFd) -> io::Result<(Self, Vec<Record>)> {
        rustix::fs::ftruncate(&memfd, CAPACITY)?;
        #[expect(unsafe_code)]
        // SAFETY: only mountd maps this memfd or changes its size, and only one runs at a time.
        let memory = unsafe { MmapMut::map_mut(&memfd.as_fd()) }?;
        let mut arena = Self { memory, free: Default::default(), own_set: 0, set: 0 };
        arena.own_set = (0..ONCE_SETS).min_by_key(|&set| arena.request_of(set)).unwrap_or(0);
        let mut records = Vec::new();
        let mut offset = FIRST_RECORD;
        while offset < FIRST_RECORD + arena.get(Cell::RecordBytes) as usize {
            let (slot, units) = (Slot(offset as u32), usize::from(arena.memory[offset + 1]));
            match arena.memory[offset] {
                _ if !(1..=MAX_UNITS).contains(&units) => {
                    return Err(io::Error::other("the node table is damaged"));
                }
                NODE => records.push(Record::Node(slot, NodeId(arena.word(offset + 8)))),
                LINK => records.push(Record::Link(slot, NodeId(arena.word(offset + 8)))),
                _ => arena.free[units].push(slot),
            }
            offset += units * UNIT;
        }
        Ok((arena, records))
    }

    pub fn get(&self, cell: Cell) -> u64 {
        self.word(cell.offset(self.set))
    }

    pub fn set(&mut self, cell: Cell, value: u64) {
        self.set_word(cell.offset(self.set), value);
    }

    /// Notes a request that must not take effect twice. True if it has been noted before.
    pub fn begin_once(&mut self, request: u64) -> bool {
        let earlier = (0..ONCE_SETS).find(|&set| self.request_of(set) == request);
        self.set = earlier.unwrap_or(self.own_set);
        if earlier.is_none() {
            self.set(Cell::Subject, 0);
            self.set(Cell::Request, request);
        }
        earlier.is_some()
    }

    fn request_of(&self, set: usize) -> u64 {
        self.word(Cell::Request.offset(set))
    }

    pub fn add_node(&mut self, node: NodeId, inode: Inode, birth: u64) -> Option<Slot> {
        let file = [birth.to_ne_bytes(), inode.0.to_ne_bytes()];
        self.add(NODE, node, 0, file[..1 + usize::from(inode.0 != node.0)].as_flattened())
    }

    pub fn add_link(&mut self, node: NodeId, parent: NodeId, name: &[u8]) -> Option<Slot> {
        self.add(LINK, node, parent.0, name)
    }

    pub fn inode(&self, node: Slot) -> Inode {
        let offset = node.0 as usize;
        Inode(self.word(offset + if self.memory[offset + 2] > 8 { NAME + 8 } else { 8 }))
    }

    pub fn birth(&self, node: Slot) -> u64 {
        self.word(node.0 as usize + NAME)
    }

    pub fn set_birth(&mut self, node: Slot, birth: u64) {
        self.set_word(node.0 as usize + NAME, birth);
    }

    pub fn lookups(&self, node: Slot) -> u64 {
        self.word(node.0 as usize + 16)
    }

    pub fn set_lookups(&mut self, node: Slot, lookups: u64) {
        self.set_word(node.0 as usize + 16, lookups);
    }

    /// The link's parent and name.
    pub fn link(&self, link: Slot) -> (NodeId, &[u8]) {
        let offset = link.0 as usize;
        let length = usize::from(self.memory[offset + 2]);
        (NodeId(self.word(offset + 16)), &self.memory[offset + NAME..][..length])
    }

    pub fn remove(&mut self, slot: Slot) {
        let offset = slot.0 as usize;
        self.memory[offset] = FREE;
        compiler_fence(Ordering::SeqCst);
        self.free[usize::from(self.memory[offset + 1])].push(slot);
    }

    /// `None` when the arena is full or the name too long.
    fn add(&mut self, kind: u8, node: NodeId, value: u64, name: &[u8]) -> Option<Slot> {
        let length = u8::try_from(name.len()).ok()?;
        let units = (NAME + name.len()).div_ceil(UNIT);
        let slot = self.free[units].pop().or_else(|| {
            let offset = FIRST_RECORD + self.get(Cell::RecordBytes) as usize;
            let end = u32::try_from(offset + units * UNIT).ok()?;
            self.memory[offset + 1] = units as u8;
            self.set(Cell::RecordBytes, u64::from(end) - FIRST_RECORD as u64);
            Some(Slot(offset as u32))
        })?;
        let offset = slot.0 as usize;
        self.memory[offset + 2] = length;
        self.memory[offset + NAME..][..name.len()].copy_from_slice(name);
        self.set_word(offset + 8, node.0);
        self.set_word(offset + 16, value);
        self.memory[offset] = kind;
        compiler_fence(Ordering::SeqCst);
        Some(slot)
    }

    fn word(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.memory[offset..].first_chunk().copied().unwrap_or_default())
    }

    fn set_word(&mut self, offset: usize, value: u64) {
        compiler_fence(Ordering::SeqCst);
        if let Some(word) = self.memory[offset..].first_chunk_mut() {
            *word = value.to_ne_bytes();
        }
        compiler_fence(Ordering::SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_finds_the_live_records_and_reuses_the_others() {
        let memfd = rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let (mut arena, records) = Arena::open(&memfd).unwrap();
        assert!(records.is_empty());
        let node = arena.add_node(NodeId(7), Inode(9), 11).unwrap();
        arena.set_lookups(node, 3);
        let removed = arena.add_link(NodeId(7), NodeId(2), &[b'x'; 255]).unwrap();
        let link = arena.add_link(NodeId(7), NodeId(5), b"name").unwrap();
        arena.remove(removed);
        drop(arena);

        let (mut arena, records) = Arena::open(&memfd).unwrap();
        assert!(
            matches!(records[..], [Record::Node(a, NodeId(7)), Record::Link(b, NodeId(7))] if (a, b) == (node, link))
        );
        assert_eq!((arena.lookups(node), arena.link(link)), (3, (NodeId(5), &b"name"[..])));
        assert_eq!((arena.inode(node), arena.birth(node)), (Inode(9), 11));
        assert_eq!(arena.add_link(NodeId(8), NodeId(2), &[b'y'; 250]), Some(removed));
    }

    #[test]
    fn a_request_is_known_again_after_others_and_further_crashes() {
        let memfd = rustix::fs::memfd_create("arena", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        for crashes in 0..3 * ONCE_SETS as u64 {
            let (mut arena, _) = Arena::open(&memfd).unwrap();
            for request in [100 * crashes + 2, 100 * crashes + 4] {
                assert!(!arena.begin_once(request));
                assert_eq!(arena.get(Cell::Subject), 0);
                arena.set(Cell::Subject, request + 1);
            }
            for earlier in crashes.saturating_sub(ONCE_SETS as u64 - 1)..crashes {
                assert!(arena.begin_once(100 * earlier + 4));
                assert_eq!(arena.get(Cell::Subject), 100 * earlier + 5);
            }
        }
    }
}
