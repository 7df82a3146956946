//! Cutting files into chunks and hashing them.

use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ipc::workspace::{CHUNK_BYTES, Hash};
use rustix::buffer::spare_capacity;
use rustix::fs::SeekFrom;
use rustix::io::{Errno, pread};

use crate::error::Result;
use crate::marks::Written;
use crate::tree::{Handle, Stat};
use crate::version::{CHUNK, Content, hash};

/// The hash of a full chunk of zeros.
pub static ZEROS: LazyLock<Hash> = LazyLock::new(|| hash(&vec![0; CHUNK_BYTES]));
pub static HASHED_BYTES: AtomicU64 = AtomicU64::new(0);

/// Reads and hashes a file up to the size in `stat`, and shows `seen` each chunk that it read.
/// With `earlier`, chunks that have not been written since are not read again.
pub fn read_content(
    file: &Handle,
    stat: &Stat,
    earlier: Option<(&Content, &Written)>,
    mut seen: impl FnMut(usize, Hash, &[u8]) -> Result<()>,
) -> Result<Content> {
    let mut content = Content { size: stat.size, hashes: Vec::new() };
    let is_sparse = stat.blocks * 512 + CHUNK <= stat.size;
    let mut buffer = Vec::with_capacity(stat.size.min(CHUNK) as usize);
    let mut seen_a_hole = false;
    for position in 0..stat.size.div_ceil(CHUNK) as usize {
        let span = content.span(position);
        if let Some((earlier, written)) = earlier
            && earlier.span(position) == span
            && !written.touches(position)
        {
            content.hashes.push(earlier.hashes[position]);
            continue;
        }
        let length = (span.end - span.start) as usize;
        let is_hole = is_sparse && length == CHUNK_BYTES && is_hole(file, &span);
        if is_hole && std::mem::replace(&mut seen_a_hole, true) {
            content.hashes.push(*ZEROS);
            continue;
        }
        buffer.clear();
        buffer.resize(if is_hole { length } else { 0 }, 0);
        while let filled = buffer.len()
            && filled < length
            && pread(file, spare_capacity(&mut buffer), span.start + filled as u64)? > 0
        {}
        let read = buffer.len().min(length);
        if read > 0 {
            HASHED_BYTES.fetch_add(read as u64, Ordering::Relaxed);
            let hash = hash(&buffer[..read]);
            content.hashes.push(hash);
            seen(position, hash, &buffer[..read])?;
        }
        if read < length {
            // The file shrank meanwhile.
            content.size = span.start + read as u64;
            break;
        }
    }
    Ok(content)
}

fn is_hole(file: &Handle, span: &Range<u64>) -> bool {
    match rustix::fs::seek(file, SeekFrom::Data(span.start)) {
        Ok(data) => data >= span.end,
        Err(errno) => errno == Errno::NXIO,
    }
}
