//! Makes a pack, a piece at a time.

use std::io::Write;

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use ipc::workspace::{Cursor, Entry, Hash, Object};
use rustc_hash::FxHashSet;

use super::{Digest, ENTRY, FOOTER, HEADER, OBJECT, VERSION};
use crate::capnweb::{Value, encode_plain};
use crate::sync::wire::{HashAs, entry_value};

/// In base64, the largest is still under 1 MiB.
const PIECE_BYTES: std::ops::Range<usize> = 128 << 10..704 << 10;
const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b];

/// The first piece of every pack, which a [`PackWriter`] leaves out.
pub fn opening() -> Bytes {
    Bytes::from_static(GZIP_MAGIC)
}

pub struct PackWriter {
    gzip: GzEncoder<Vec<u8>>,
    /// How much of the output is the opening.
    skip: usize,
    generation: String,
    digest: Digest,
    objects: FxHashSet<Hash>,
    object_bytes: u64,
    entries: u64,
}

impl PackWriter {
    pub fn new(generation: String) -> Self {
        let header = [("version", VERSION.into()), ("generation", generation.as_str().into())];
        let mut pack = Self {
            gzip: GzEncoder::new(Vec::new(), Compression::fast()),
            skip: GZIP_MAGIC.len(),
            generation,
            digest: Digest::new(),
            objects: FxHashSet::default(),
            object_bytes: 0,
            entries: 0,
        };
        pack.json(HEADER, &Value::object(header));
        pack
    }

    /// A repeat, which a resumed fetch can bring, is left out.
    pub fn object(&mut self, object: &Object) {
        if self.objects.insert(object.hash) {
            self.object_bytes += object.bytes.len() as u64;
            self.record(OBJECT, &object.hash.0, &object.bytes);
        }
    }

    pub fn entry(&mut self, entry: Entry) {
        self.entries += 1;
        self.json(ENTRY, &entry_value(entry, HashAs::Hex));
    }

    /// The output so far, if it is worth a message.
    pub fn full_pieces(&mut self) -> Vec<Bytes> {
        if self.gzip.get_ref().len() < PIECE_BYTES.start { Vec::new() } else { self.pieces() }
    }

    pub fn finish(mut self, [after, block_cursor, target]: [Cursor; 3]) -> Vec<Bytes> {
        let footer = Value::object([
            ("version", VERSION.into()),
            ("generation", self.generation.as_str().into()),
            ("after", after.into()),
            ("blockCursor", block_cursor.into()),
            ("target", target.into()),
            ("entryCount", self.entries.into()),
            ("objectCount", (self.objects.len() as u64).into()),
            ("objectBytes", self.object_bytes.into()),
            ("digest", self.digest.hex().into()),
        ]);
        self.json(FOOTER, &footer);
        self.gzip.try_finish().expect("a Vec takes any write");
        self.pieces()
    }

    fn pieces(&mut self) -> Vec<Bytes> {
        let output = Bytes::from(std::mem::take(self.gzip.get_mut()));
        let pieces = output[std::mem::take(&mut self.skip)..].chunks(PIECE_BYTES.end);
        pieces.map(|piece| output.slice_ref(piece)).collect()
    }

    fn json(&mut self, tag: u8, value: &Value) {
        let mut json = Vec::with_capacity(256);
        encode_plain(value, &mut json);
        self.record(tag, &[], &json);
    }

    fn record(&mut self, tag: u8, prefix: &[u8], payload: &[u8]) {
        let length = (prefix.len() + payload.len()) as u32;
        let head = [&[tag][..], &length.to_be_bytes(), prefix].concat();
        for part in [&head[..], payload] {
            if matches!(tag, OBJECT | ENTRY) {
                self.digest.update(part);
            }
            self.gzip.write_all(part).expect("a Vec takes any write");
        }
    }
}
