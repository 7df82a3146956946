//! Copies of chunks on disk, in append-only files that go when nothing needs any chunk in them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use ipc::workspace::{CHUNK_BYTES, Hash};
use parking_lot::Mutex;

const MAX_BYTES: u64 = 1 << 30;
const SEGMENT_BYTES: u64 = 64 << 20;
/// A record is the hash, the length as a little-endian `u32`, then the chunk.
const HEADER_BYTES: usize = 36;

struct Segment {
    file: File,
    path: PathBuf,
}

impl Drop for Segment {
    fn drop(&mut self) {
        // What stays behind is removed at the next start.
        let _ = std::fs::remove_file(&self.path);
    }
}

/// One chunk in the spool.
#[derive(Clone)]
pub struct Piece {
    segment: Arc<Segment>,
    offset: u64,
    pub size: u32,
    _charge: Arc<Charge>,
}

/// A piece's share of the spool's total, for as long as any clone of it lives.
struct Charge(u64, Arc<AtomicU64>);

impl Drop for Charge {
    fn drop(&mut self) {
        self.1.fetch_sub(self.0, Ordering::Relaxed);
    }
}

impl Piece {
    pub fn read(&self, buffer: &mut Vec<u8>) -> io::Result<()> {
        buffer.resize(self.size as usize, 0);
        self.segment.file.read_exact_at(buffer, self.offset)
    }
}

pub struct Spool {
    dir: PathBuf,
    /// The segment being filled, and where it ends.
    current: Mutex<(Weak<Segment>, u64)>,
    bytes: Arc<AtomicU64>,
}

impl Spool {
    /// Returns what an earlier process left too. Dropping those pieces reclaims them.
    pub fn open(dir: PathBuf) -> io::Result<(Self, Vec<(Hash, Piece)>)> {
        std::fs::create_dir_all(&dir)?;
        let spool = Self { dir, current: Mutex::default(), bytes: Arc::default() };
        let mut pieces = Vec::new();
        for entry in std::fs::read_dir(&spool.dir)? {
            let path = entry?.path();
            let segment = Arc::new(Segment { file: File::open(&path)?, path });
            let end = segment.file.metadata()?.len();
            let (mut offset, mut header) = (0, [0; HEADER_BYTES]);
            while segment.file.read_exact_at(&mut header, offset).is_ok() {
                let hash = Hash(std::array::from_fn(|byte| header[byte]));
                let size = u32::from_le_bytes(std::array::from_fn(|byte| header[32 + byte]));
                let start = offset + HEADER_BYTES as u64;
                offset = start + u64::from(size);
                if offset > end || size as usize > CHUNK_BYTES {
                    break;
                }
                pieces.push((hash, spool.piece(segment.clone(), start, size)));
            }
        }
        Ok((spool, pieces))
    }

    fn piece(&self, segment: Arc<Segment>, offset: u64, size: u32) -> Piece {
        self.bytes.fetch_add(size.into(), Ordering::Relaxed);
        Piece { segment, offset, size, _charge: Arc::new(Charge(size.into(), self.bytes.clone())) }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Uploads are always taken. Other copies are made only while this holds.
    pub fn has_room(&self) -> bool {
        self.bytes() < MAX_BYTES
    }

    pub fn append(&self, hash: &Hash, bytes: &[u8]) -> io::Result<Piece> {
        let mut current = self.current.lock();
        // Taken, so that nothing is appended after a record that failed half-way.
        let (segment, end) = std::mem::take(&mut *current);
        let (segment, end) = match segment.upgrade().filter(|_| end < SEGMENT_BYTES) {
            Some(segment) => (segment, end),
            None => {
                let path = self.dir.join(crate::unique_name());
                (Arc::new(Segment { file: File::create_new(&path)?, path }), 0)
            }
        };
        let size = bytes.len() as u32;
        let offset = end + HEADER_BYTES as u64;
        segment.file.write_all_at(&[&hash.0[..], &size.to_le_bytes()].concat(), end)?;
        segment.file.write_all_at(bytes, offset)?;
        *current = (Arc::downgrade(&segment), offset + u64::from(size));
        Ok(self.piece(segment, offset, size))
    }
}
