//! Chunks that stay readable where they are: their file is kept open, and the mount copies them
//! to the spool just before it overwrites them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use ipc::workspace::Chunk;
use parking_lot::Mutex;

use super::spool::{Piece, Spool};
use crate::chunks::{CHUNK, hash};
use crate::tree::{Handle, Inode};

/// A file and an offset in it.
type Place = (Inode, u64);

pub struct PinnedFile {
    pub handle: Handle,
    pub inode: Inode,
    /// Its strong count is the number of descriptors that pins keep open.
    _counted: Arc<()>,
}

pub struct Pin {
    file: Arc<PinnedFile>,
    offset: u64,
    pub chunk: Chunk,
    saved: OnceLock<Piece>,
}

impl Pin {
    /// False if the bytes are gone. Those that come from the file are always checked.
    pub fn read(&self, buffer: &mut Vec<u8>) -> std::io::Result<bool> {
        if self.saved.get().is_none() {
            buffer.resize(self.chunk.size as usize, 0);
            let read = self.file.handle.read_at(buffer, self.offset)?;
            if read == buffer.len() && hash(buffer) == self.chunk.hash {
                return Ok(true);
            }
        }
        // Also reached when the chunk was saved and overwritten during the read above.
        self.saved.get().map_or(Ok(false), |piece| piece.read(buffer).map(|()| true))
    }
}

#[derive(Default)]
pub struct Pins {
    by_place: Mutex<BTreeMap<Place, Vec<Weak<Pin>>>>,
    open_files: Arc<()>,
}

impl Pins {
    pub fn open_files(&self) -> usize {
        Arc::strong_count(&self.open_files) - 1
    }

    /// Small files give way first, since copying them is cheap.
    pub fn has_room(&self, for_large_file: bool) -> bool {
        self.open_files() < crate::descriptor_share() * if for_large_file { 2 } else { 1 }
    }

    pub fn keep_open(&self, handle: Handle, inode: Inode) -> Arc<PinnedFile> {
        Arc::new(PinnedFile { handle, inode, _counted: self.open_files.clone() })
    }

    pub fn pin(&self, file: &Arc<PinnedFile>, position: usize, chunk: Chunk) -> Arc<Pin> {
        let offset = position as u64 * CHUNK;
        let pin = Arc::new(Pin { file: file.clone(), offset, chunk, saved: OnceLock::new() });
        let mut by_place = self.by_place.lock();
        let here = by_place.entry((file.inode, offset)).or_default();
        here.retain(|pin| pin.strong_count() > 0);
        here.push(Arc::downgrade(&pin));
        pin
    }

    /// Copies the pinned chunks that a write to `bytes` would change.
    pub fn save(&self, spool: &Spool, inode: Inode, bytes: &Range<u64>) {
        let places = (inode, bytes.start / CHUNK * CHUNK)..(inode, bytes.end);
        let pins: Vec<_> = {
            let by_place = self.by_place.lock();
            by_place.range(places).flat_map(|(_, pins)| pins).filter_map(Weak::upgrade).collect()
        };
        let mut buffer = Vec::new();
        for pin in pins {
            if pin.saved.get().is_none() && spool.has_room() && bytes.start < pin.offset + u64::from(pin.chunk.size)
                && pin.read(&mut buffer).unwrap_or(false)
                // Without room for the copy the write goes ahead, and the host fetches again.
                && let Ok(piece) = spool.append(&pin.chunk.hash, &buffer)
            {
                let _ = pin.saved.set(piece);
            }
        }
    }

    pub fn drop_released(&self) {
        self.by_place.lock().retain(|_, pins| pins.iter().any(|pin| pin.strong_count() > 0));
    }
}
