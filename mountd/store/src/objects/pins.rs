//! Chunks that stay readable where they are: their file is kept open, and the mount has them copied
//! just before it overwrites them.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use ipc::workspace::Chunk;
use parking_lot::Mutex;

use super::segment::Piece;
use crate::tree::{Handle, Inode, descriptor_share};
use crate::version::{CHUNK, hash};

pub struct PinnedFile {
    pub handle: Handle,
    pub inode: Inode,
    /// So its strong count is the number of descriptors that pins keep open.
    by_offset: Arc<Mutex<ByOffset>>,
}

pub struct Pin {
    file: Arc<PinnedFile>,
    offset: u64,
    pub chunk: Chunk,
    pub saved: OnceLock<Piece>,
}

impl Pin {
    /// False if the bytes are gone. Those that come from the file are always checked.
    pub fn read(&self, buffer: &mut Vec<u8>) -> rustix::io::Result<bool> {
        if self.saved.get().is_none() {
            buffer.resize(self.chunk.size as usize, 0);
            let read = self.file.handle.read_at(buffer, self.offset)?;
            if read == buffer.len() && hash(buffer) == self.chunk.hash {
                return Ok(true);
            }
        }
        // Also reached when the chunk was saved and overwritten during the read above.
        self.saved.get().map_or(Ok(false), |piece| piece.read(buffer))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut by_offset = self.file.by_offset.lock();
        if let Entry::Occupied(mut here) = by_offset.entry((self.file.inode, self.offset)) {
            here.get_mut().retain(|pin| pin.strong_count() > 0);
            if here.get().is_empty() {
                here.remove();
            }
        }
    }
}

/// No pin may be dropped while this is locked.
type ByOffset = BTreeMap<(Inode, u64), Vec<Weak<Pin>>>;

#[derive(Default)]
pub struct Pins {
    by_offset: Arc<Mutex<ByOffset>>,
}

impl Pins {
    fn open_files(&self) -> usize {
        Arc::strong_count(&self.by_offset) - 1
    }

    /// Small files give way first, since copying them is cheap.
    pub fn has_room(&self, for_large_file: bool) -> bool {
        self.open_files() < descriptor_share() * if for_large_file { 5 } else { 4 } / 4
    }

    pub fn keep_open(&self, handle: Handle, inode: Inode) -> Arc<PinnedFile> {
        Arc::new(PinnedFile { handle, inode, by_offset: self.by_offset.clone() })
    }

    pub fn pin(&self, file: &Arc<PinnedFile>, position: usize, chunk: Chunk) -> Arc<Pin> {
        let offset = position as u64 * CHUNK;
        let pin = Arc::new(Pin { file: file.clone(), offset, chunk, saved: OnceLock::new() });
        self.by_offset.lock().entry((file.inode, offset)).or_default().push(Arc::downgrade(&pin));
        pin
    }

    /// The pins that a write to `bytes` would spoil.
    pub fn in_the_way(&self, inode: Inode, bytes: &Range<u64>) -> Vec<Arc<Pin>> {
        if self.open_files() == 0 || bytes.is_empty() {
            return Vec::new();
        }
        let range = (inode, bytes.start / CHUNK * CHUNK)..(inode, bytes.end);
        let by_offset = self.by_offset.lock();
        let pins = by_offset.range(range).flat_map(|(_, pins)| pins).filter_map(Weak::upgrade);
        let mut pins: Vec<_> = pins.collect();
        drop(by_offset);
        let overlaps = |pin: &Pin| bytes.start < pin.offset + u64::from(pin.chunk.size);
        pins.retain(|pin| pin.saved.get().is_none() && overlaps(pin));
        pins
    }
}
