//! A job's latest output, on disk: one ring of records for each stream, in one sparse file.
//!
//! Two rings let a quiet stream keep its tail while the other floods. Seqs merge them again.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

/// The start of the file belongs to the registry.
pub const HEADER_BYTES: u64 = 16 << 10;
/// A record starts with its seq and its length.
const PREFIX_BYTES: u64 = 12;
/// Keeps offsets within what file systems allow.
const MAX_CAP: u64 = 1 << 38;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// Offsets grow for ever, and wrap only on their way to the file.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Ring {
    oldest: u64,
    end: u64,
    output_bytes: u64,
}

/// What of the file is in use.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Extent {
    cap: u64,
    cap_is_per_stream: bool,
    rings: [Ring; 2],
    /// Every record after this seq is there.
    whole_after: u64,
}

impl Extent {
    pub fn empty(cap: u64, cap_is_per_stream: bool) -> Self {
        let cap = cap.clamp(1, MAX_CAP);
        Self { cap, cap_is_per_stream, rings: Default::default(), whole_after: 0 }
    }

    /// The cap, and room for several hundred thousand prefixes.
    fn ring_bytes(&self) -> u64 {
        self.cap + self.cap / 4 + (4 << 20)
    }
}

/// A reader's place.
#[derive(Clone, Copy)]
pub struct Cursor {
    pub next_seq: u64,
    /// No record before these is wanted.
    offsets: [u64; 2],
}

impl Cursor {
    pub fn after(seq: u64) -> Self {
        Self { next_seq: seq.saturating_add(1), offsets: [0; 2] }
    }
}

pub struct Record {
    pub seq: u64,
    pub stream: Stream,
    pub output: Vec<u8>,
}

#[derive(Clone, Copy)]
struct Prefix {
    seq: u64,
    length: u64,
}

pub struct Log {
    file: File,
    extent: Extent,
}

impl Log {
    pub fn new(file: File, extent: Extent) -> Self {
        Self { file, extent }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    pub fn cap(&self) -> u64 {
        self.extent.cap
    }

    pub fn whole_after(&self) -> u64 {
        self.extent.whole_after
    }

    /// The place after the latest record, whose seq is `last_seq`.
    pub fn end(&self, last_seq: u64) -> Cursor {
        Cursor { next_seq: last_seq + 1, offsets: self.extent.rings.map(|ring| ring.end) }
    }

    /// Drops the oldest records to make room. After an error, such as a full disk, the log is
    /// empty and still usable.
    pub fn append(&mut self, seq: u64, stream: Stream, output: &[u8]) -> io::Result<()> {
        self.try_append(seq, stream, output).inspect_err(|_| {
            for ring in &mut self.extent.rings {
                *ring = Ring { oldest: ring.end, end: ring.end, output_bytes: 0 };
            }
            self.extent.whole_after = seq;
        })
    }

    fn try_append(&mut self, seq: u64, stream: Stream, output: &[u8]) -> io::Result<()> {
        let length = output.len() as u64;
        while let Some((victim, prefix)) = self.in_the_way(stream, length)? {
            let ring = &mut self.extent.rings[victim as usize];
            ring.oldest += PREFIX_BYTES + prefix.length;
            ring.output_bytes -= prefix.length;
            self.extent.whole_after = self.extent.whole_after.max(prefix.seq);
        }
        let mut prefix = [0; PREFIX_BYTES as usize];
        prefix[..8].copy_from_slice(&seq.to_le_bytes());
        prefix[8..].copy_from_slice(&(length as u32).to_le_bytes());
        for bytes in [&prefix, output] {
            let end = self.extent.rings[stream as usize].end;
            for (part, position) in self.locate(stream, end, bytes.len()) {
                self.file.write_all_at(&bytes[part], position)?;
            }
            self.extent.rings[stream as usize].end += bytes.len() as u64;
        }
        self.extent.rings[stream as usize].output_bytes += length;
        Ok(())
    }

    /// The record to drop before `length` more bytes fit in `stream`.
    fn in_the_way(&self, stream: Stream, length: u64) -> io::Result<Option<(Stream, Prefix)>> {
        let Extent { cap, cap_is_per_stream, rings, .. } = self.extent;
        let ring = rings[stream as usize];
        let ring_is_full =
            ring.end - ring.oldest + PREFIX_BYTES + length > self.extent.ring_bytes();
        if ring_is_full || (cap_is_per_stream && ring.output_bytes + length > cap) {
            return Ok(self.prefix_at(stream, ring.oldest)?.map(|prefix| (stream, prefix)));
        }
        if !cap_is_per_stream && rings[0].output_bytes + rings[1].output_bytes + length > cap {
            return self.seek(&mut Cursor::after(0));
        }
        Ok(None)
    }

    /// The first record at or after `cursor`, which moves past it.
    pub fn next(&self, cursor: &mut Cursor) -> io::Result<Option<Record>> {
        let Some((stream, prefix)) = self.seek(cursor)? else { return Ok(None) };
        let offset = &mut cursor.offsets[stream as usize];
        let mut output = vec![0; prefix.length as usize];
        self.read(stream, *offset + PREFIX_BYTES, &mut output)?;
        *offset += PREFIX_BYTES + prefix.length;
        cursor.next_seq = prefix.seq + 1;
        Ok(Some(Record { seq: prefix.seq, stream, output }))
    }

    fn seek(&self, cursor: &mut Cursor) -> io::Result<Option<(Stream, Prefix)>> {
        let mut first: Option<(Stream, Prefix)> = None;
        for stream in STREAMS {
            let offset = &mut cursor.offsets[stream as usize];
            *offset = self.extent.rings[stream as usize].oldest.max(*offset);
            while let Some(prefix) = self.prefix_at(stream, *offset)? {
                if prefix.seq >= cursor.next_seq {
                    first = first
                        .filter(|(_, first)| first.seq < prefix.seq)
                        .or(Some((stream, prefix)));
                    break;
                }
                *offset += PREFIX_BYTES + prefix.length;
            }
        }
        Ok(first)
    }

    fn prefix_at(&self, stream: Stream, offset: u64) -> io::Result<Option<Prefix>> {
        if offset >= self.extent.rings[stream as usize].end {
            return Ok(None);
        }
        let mut bytes = [0; 16];
        self.read(stream, offset, &mut bytes[..PREFIX_BYTES as usize])?;
        let both = u128::from_le_bytes(bytes);
        Ok(Some(Prefix { seq: both as u64, length: (both >> 64) as u64 }))
    }

    fn read(&self, stream: Stream, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.locate(stream, offset, into.len())
            .into_iter()
            .try_for_each(|(part, position)| self.file.read_exact_at(&mut into[part], position))
    }

    /// Where `length` bytes at `offset` are in the file. The second part is empty unless they wrap.
    fn locate(&self, stream: Stream, offset: u64, length: usize) -> [(Range<usize>, u64); 2] {
        let size = self.extent.ring_bytes();
        let (base, start) = (HEADER_BYTES + stream as u64 * size, offset % size);
        let before_wrap = (size - start).min(length as u64) as usize;
        [(0..before_wrap, base + start), (before_wrap..length, base)]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn records(log: &Log, after: u64) -> Vec<(u64, Stream, Vec<u8>)> {
        let mut cursor = Cursor::after(after);
        std::iter::from_fn(|| log.next(&mut cursor).unwrap())
            .map(|record| (record.seq, record.stream, record.output))
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn holds_exactly_the_latest_records_that_fit(
            cap in 65_536u64..400_000,
            per_stream: bool,
            writes in prop::collection::vec((0..8usize, 1..65_536usize), 0..400),
        ) {
            let mut log = Log::new(tempfile::tempfile().unwrap(), Extent::empty(cap, per_stream));
            let mut all = Vec::new();
            for (seq, (choice, length)) in (1..).zip(writes) {
                let (stream, output) = (STREAMS[choice / 7], vec![seq as u8; length]);
                log.append(seq, stream, &output).unwrap();
                all.push((seq, stream, output));
            }

            let mut used = [0; 2];
            let (mut kept, dropped): (Vec<_>, Vec<_>) = all.into_iter().rev().partition(|record| {
                let used = &mut used[if per_stream { record.1 as usize } else { 0 }];
                *used += record.2.len() as u64;
                *used <= cap
            });
            kept.reverse();
            prop_assert_eq!(log.whole_after(), dropped.first().map_or(0, |record| record.0));
            prop_assert!(records(&log, 0) == kept);
            if let Some(middle) = kept.get(kept.len() / 2) {
                prop_assert!(records(&log, middle.0 - 1) == kept[kept.len() / 2..]);
            }
        }
    }

    #[test]
    fn a_failed_write_counts_as_dropped_output() {
        let full = File::options().read(true).write(true).open("/dev/full").unwrap();
        let mut log = Log::new(full, Extent::empty(100, false));
        assert!(log.append(1, Stream::Stdout, b"lost").is_err());
        assert_eq!((log.whole_after(), records(&log, 0)), (1, vec![]));
    }
}
