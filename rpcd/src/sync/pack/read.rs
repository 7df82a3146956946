//! Checks and unpacks a pack as it arrives, holding one record at a time.

use std::fmt::Display;

use bytes::Bytes;
use flate2::{Decompress, FlushDecompress, Status};
use ipc::workspace::{CHUNK_BYTES, Cursor, Entry, Hash, Object};
use rustc_hash::FxHashSet;

use super::{Digest, ENTRY, FOOTER, FRAME_BYTES, HASH_BYTES, HEADER, OBJECT, VERSION};
use crate::capnweb::{Error, Fields, FromValue, MAX_MESSAGE_BYTES, Value, decode_plain};
use crate::sync::wire::read_entry;

/// Gzip can be padded without end, so the compressed size is tied to what it has yielded.
const COMPRESSED_SLACK_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub expanded_bytes: u64,
    pub entry_bytes: u64,
    /// Of objects, and of entries.
    pub records: u64,
}

pub(super) const LIMITS: Limits =
    Limits { expanded_bytes: 64 << 30, entry_bytes: 256 << 20, records: 1_000_000 };

#[derive(Debug)]
pub enum Record {
    Object(Object),
    Entry(Entry),
}

pub struct PackReader {
    pub(super) limits: Limits,
    generation: String,
    gzip: Decompress,
    gzip_ended: bool,
    /// The record being read, at its full length once its frame is known.
    record: Vec<u8>,
    filled: usize,
    digest: Digest,
    objects: FxHashSet<Hash>,
    entries: u64,
    entry_bytes: u64,
    header_seen: bool,
    /// From a footer that has been checked.
    block_cursor: Option<Cursor>,
}

impl PackReader {
    pub fn new(generation: String) -> Self {
        Self {
            limits: LIMITS,
            generation,
            gzip: Decompress::new_gzip(15),
            gzip_ended: false,
            record: vec![0; FRAME_BYTES],
            filled: 0,
            digest: Digest::new(),
            objects: FxHashSet::default(),
            entries: 0,
            entry_bytes: 0,
            header_seen: false,
            block_cursor: None,
        }
    }

    /// The next record, or `None` once `input` is used up. Trust none before `finish`.
    pub fn read(&mut self, input: &mut &[u8]) -> Result<Option<Record>, Error> {
        while self.fill(input)? {
            if self.record.len() == FRAME_BYTES {
                let length = self.check_frame()?;
                self.record.resize(FRAME_BYTES + length, 0);
                continue;
            }
            self.filled = 0;
            let record = std::mem::replace(&mut self.record, vec![0; FRAME_BYTES]);
            if let Some(record) = self.accept(record)? {
                return Ok(Some(record));
            }
        }
        Ok(None)
    }

    /// The pack's cursor and how many entries it held.
    pub fn finish(self) -> Result<(Cursor, u64), Error> {
        match self.block_cursor {
            _ if !self.gzip_ended => Err(broken("the gzip stream is cut short")),
            _ if self.filled > 0 => Err(broken("the last record is cut short")),
            Some(cursor) => Ok((cursor, self.entries)),
            None => Err(broken("there is no footer")),
        }
    }

    /// Returns whether `record` is full.
    fn fill(&mut self, input: &mut &[u8]) -> Result<bool, Error> {
        while self.filled < self.record.len() {
            if self.gzip_ended {
                return if input.is_empty() {
                    Ok(false)
                } else {
                    Err(broken("data after its end"))
                };
            }
            let (read, written) = (self.gzip.total_in(), self.gzip.total_out());
            let status = self
                .gzip
                .decompress(input, &mut self.record[self.filled..], FlushDecompress::None)
                .map_err(|error| broken(format_args!("bad gzip data: {error}")))?;
            let (total_read, total_written) = (self.gzip.total_in(), self.gzip.total_out());
            *input = &input[(total_read - read) as usize..];
            self.filled += (total_written - written) as usize;
            self.gzip_ended = status == Status::StreamEnd;
            if total_read > 2 * total_written + COMPRESSED_SLACK_BYTES {
                return Err(broken("it is far larger compressed than expanded"));
            }
            if !self.gzip_ended && (total_read, total_written) == (read, written) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Refuses a record before its payload is expanded. Returns its length, which is never zero.
    fn check_frame(&mut self) -> Result<usize, Error> {
        let &[tag, a, b, c, d] = &self.record[..] else { unreachable!("a frame is five bytes") };
        let length = u32::from_be_bytes([a, b, c, d]) as usize;
        let (name, allowed) = match tag {
            _ if self.block_cursor.is_some() => return Err(broken("a record follows the footer")),
            _ if self.header_seen == (tag == HEADER) => {
                return Err(broken("the header must come first, and only once"));
            }
            HEADER => ("header", 1..=64 << 10),
            OBJECT => ("object", HASH_BYTES..=HASH_BYTES + CHUNK_BYTES),
            ENTRY => ("entry", 1..=MAX_MESSAGE_BYTES),
            FOOTER => ("footer", 1..=64 << 10),
            _ => return Err(broken(format_args!("unknown record tag {tag}"))),
        };
        if !allowed.contains(&length) {
            let (least, most) = allowed.into_inner();
            return Err(broken(format_args!(
                "{name} of {length} bytes; allowed: {least} to {most}"
            )));
        }
        if tag == ENTRY {
            self.entries += 1;
            self.entry_bytes += length as u64;
        }
        let Limits { expanded_bytes, entry_bytes, records } = self.limits;
        for (used, limit, what) in [
            (self.gzip.total_out() + length as u64, expanded_bytes, "bytes when expanded"),
            (self.entry_bytes, entry_bytes, "bytes of entries"),
            (self.entries, records, "entries"),
            (self.objects.len() as u64 + u64::from(tag == OBJECT), records, "objects"),
        ] {
            if used > limit {
                return Err(broken(format_args!("more than {limit} {what}")));
            }
        }
        Ok(length)
    }

    fn accept(&mut self, record: Vec<u8>) -> Result<Option<Record>, Error> {
        let (tag, payload) = (record[0], &record[FRAME_BYTES..]);
        if matches!(tag, OBJECT | ENTRY) {
            self.digest.update(&record);
        }
        if tag == OBJECT {
            let hash = Hash(*payload.first_chunk().expect("the length was checked"));
            if !self.objects.insert(hash) {
                return Err(broken(format_args!("object {} comes twice", hex::encode(hash.0))));
            }
            let bytes = Bytes::from(record).slice(FRAME_BYTES + HASH_BYTES..);
            return Ok(Some(Record::Object(Object { hash, bytes })));
        }
        let json = decode_plain(str::from_utf8(payload).map_err(broken)?).map_err(broken)?;
        if tag == ENTRY {
            return Ok(Some(Record::Entry(read_entry(json)?)));
        }
        self.check_header_or_footer(tag, json).map_err(broken)?;
        Ok(None)
    }

    fn check_header_or_footer(&mut self, tag: u8, json: Value) -> Result<(), Error> {
        let mut fields = Fields::named("header or footer", json)?;
        expect(&mut fields, "version", VERSION)?;
        expect(&mut fields, "generation", self.generation.clone())?;
        self.header_seen = true;
        if tag == FOOTER {
            expect(&mut fields, "entryCount", self.entries)?;
            expect(&mut fields, "objectCount", self.objects.len() as u64)?;
            expect(&mut fields, "digest", self.digest.hex())?;
            self.block_cursor = Some(fields.take("blockCursor")?);
        }
        Ok(())
    }
}

fn expect<T>(fields: &mut Fields, key: &str, expected: T) -> Result<(), Error>
where
    T: FromValue + PartialEq + Display,
{
    match fields.take::<T>(key)? {
        found if found == expected => Ok(()),
        found => Err(Error::new(format_args!("'{key}' is {found:.200}, not {expected:.200}"))),
    }
}

fn broken(cause: impl Display) -> Error {
    Error::coded("EPACK_PROTOCOL", format_args!("change pack: {cause}"))
}
