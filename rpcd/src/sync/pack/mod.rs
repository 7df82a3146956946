//! Change packs: one gzip stream of records, each a tag, a big-endian `u32` length and a payload.

mod read;
mod write;

pub use read::{PackReader, Record};
pub use write::{PackWriter, opening};

const VERSION: u64 = 1;
const FRAME_BYTES: usize = 5;
const HASH_BYTES: usize = 32;

const HEADER: u8 = 1;
const OBJECT: u8 = 2;
const ENTRY: u8 = 3;
const FOOTER: u8 = 4;

/// 32-bit FNV-1a, over the object and entry records with their frames.
struct Digest(u32);

impl Digest {
    fn new() -> Self {
        Self(0x811c_9dc5)
    }

    fn update(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = (self.0 ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        }
    }

    fn hex(&self) -> String {
        format!("{:x}", self.0)
    }
}

#[cfg(test)]
mod tests;
