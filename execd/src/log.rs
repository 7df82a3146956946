//! A job's latest output: one ring of events for each stream, in one sparse file.
//!
//! Two rings let a quiet stream keep its tail while the other floods. Seqs merge them again.
//!
//! The file starts with the [`Extent`] and the first bytes of both rings. These share a block with
//! the record's header, so a little output costs no more room, and fits on a disk that has filled.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use crate::words;

/// What the log leaves to the record's header.
pub const HEADER: Range<u64> = EXTENT_BYTES + 2 * SEED_BYTES..64 << 10;
const EXTENT_BYTES: u64 = 128;
/// The size that a ring starts with.
const SEED_BYTES: u64 = 1024;
const BLOCK_BYTES: u64 = 4096;
const MAX_GROWTH_BYTES: u64 = 1 << 20;
/// An event starts with its seq and its length.
const PREFIX_BYTES: u64 = 12;
/// Keeps offsets within what file systems allow.
const MAX_CAP: u64 = 1 << 38;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

pub const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// The most output that a log keeps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Cap {
    bytes: u64,
    is_per_stream: bool,
}

impl Cap {
    pub fn new(bytes: u64, is_per_stream: bool) -> Self {
        Self { bytes: bytes.clamp(1, MAX_CAP), is_per_stream }
    }

    /// The cap, and room for several hundred thousand prefixes.
    fn most_growth(self) -> u64 {
        (self.bytes + self.bytes / 4 + (4 << 20)).next_multiple_of(BLOCK_BYTES)
    }
}

/// Offsets grow for ever, and wrap only on their way to the file.
#[derive(Clone, Copy, Default)]
struct Ring {
    /// An offset that is at the start of the ring.
    origin: u64,
    oldest: u64,
    end: u64,
    /// Beyond the seed.
    growth: u64,
    held_bytes: u64,
    written_bytes: u64,
}

impl Ring {
    fn size(&self) -> u64 {
        SEED_BYTES + self.growth
    }

    fn has_room_for(&self, length: u64) -> bool {
        self.end - self.oldest + PREFIX_BYTES + length <= self.size()
    }
}

/// What of the file is in use. It is saved with every event, for those who look on.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    rings: [Ring; 2],
    last_seq: u64,
    /// Every event after this seq is there.
    whole_after: u64,
}

impl Extent {
    pub fn read(file: &File) -> io::Result<Self> {
        let mut extent = Self::default();
        words::read(file, extent.words()).map(|()| extent)
    }

    /// The room that the rings have been granted.
    pub fn growth(&self) -> u64 {
        self.rings[0].growth + self.rings[1].growth
    }

    fn words(&mut self) -> impl Iterator<Item = &mut u64> {
        let rings = self.rings.iter_mut().flat_map(|ring| {
            let Ring { origin, oldest, end, growth, held_bytes, written_bytes } = ring;
            [origin, oldest, end, growth, held_bytes, written_bytes]
        });
        rings.chain([&mut self.last_seq, &mut self.whole_after])
    }

    /// Drops all of a stream's events, which are not after `last_seq`.
    fn empty(&mut self, stream: Stream) {
        let ring = &mut self.rings[stream as usize];
        (ring.origin, ring.oldest, ring.held_bytes) = (ring.end, ring.end, 0);
        self.whole_after = self.last_seq;
    }
}

/// A ring's wish for more room.
#[derive(Clone, Copy)]
pub struct Growth {
    pub from: u64,
    pub to: u64,
}

/// A reader's place.
pub struct Cursor {
    pub next_seq: u64,
    /// No event before these is wanted.
    offsets: [u64; 2],
    /// An offset in each ring and the bytes there, so that small events do not each cost a read.
    ahead: [(u64, Vec<u8>); 2],
}

impl Cursor {
    pub fn after(seq: u64) -> Self {
        Self { next_seq: seq.saturating_add(1), offsets: [0; 2], ahead: Default::default() }
    }

    /// Moves past the event that [`Log::seek`] has found.
    pub fn pass(&mut self, stream: Stream, prefix: Prefix) {
        self.offsets[stream as usize] += PREFIX_BYTES + prefix.length;
        self.next_seq = prefix.seq + 1;
    }
}

#[derive(Debug, PartialEq)]
pub struct Logged {
    pub seq: u64,
    pub stream: Stream,
    pub output: Vec<u8>,
}

#[derive(Clone, Copy)]
pub struct Prefix {
    pub seq: u64,
    pub length: u64,
}

impl Prefix {
    fn read(fill: impl FnOnce(&mut [u8]) -> io::Result<()>) -> io::Result<Self> {
        let mut bytes = [0; 16];
        fill(&mut bytes[..PREFIX_BYTES as usize])?;
        let both = u128::from_le_bytes(bytes);
        Ok(Self { seq: both as u64, length: (both >> 64) as u64 })
    }
}

pub struct Log {
    file: File,
    cap: Cap,
    extent: Extent,
}

impl Log {
    pub fn new(file: File, cap: Cap, extent: Extent) -> Self {
        Self { file, cap, extent }
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn extent(&self) -> Extent {
        self.extent
    }

    pub fn cap_bytes(&self) -> u64 {
        self.cap.bytes
    }

    pub fn last_seq(&self) -> u64 {
        self.extent.last_seq
    }

    pub fn whole_after(&self) -> u64 {
        self.extent.whole_after
    }

    pub fn written_bytes(&self, stream: Stream) -> u64 {
        self.extent.rings[stream as usize].written_bytes
    }

    pub fn missing_bytes(&self, stream: Stream) -> u64 {
        self.written_bytes(stream).saturating_sub(self.extent.rings[stream as usize].held_bytes)
    }

    /// The place after the latest event.
    pub fn end(&self) -> Cursor {
        Cursor { offsets: self.extent.rings.map(|ring| ring.end), ..Cursor::after(self.last_seq()) }
    }

    /// Drops all output, and gives back the room that it took.
    pub fn discard(&mut self) -> io::Result<()> {
        for stream in STREAMS {
            self.extent.empty(stream);
            self.extent.rings[stream as usize].growth = 0;
        }
        self.save_extent()?;
        self.file.set_len(HEADER.end)
    }

    /// Gives `output` the next seq, and drops the oldest events to make room, unless `grant` allows
    /// more. After an error, such as a full disk, its stream is empty and still usable.
    pub fn append(
        &mut self,
        stream: Stream,
        output: &[u8],
        grant: impl FnOnce(Growth) -> bool,
    ) -> io::Result<()> {
        let length = output.len() as u64;
        let stored = self.store(stream, output, grant);
        self.extent.last_seq += 1;
        let ring = &mut self.extent.rings[stream as usize];
        ring.written_bytes += length;
        if let Ok(true) = stored {
            ring.end += PREFIX_BYTES + length;
            ring.held_bytes += length;
        } else {
            self.extent.empty(stream);
        }
        self.save_extent().and(stored.map(drop))
    }

    /// Writes the next event after the end of its ring. Returns whether the ring is large enough.
    fn store(
        &mut self,
        stream: Stream,
        output: &[u8],
        grant: impl FnOnce(Growth) -> bool,
    ) -> io::Result<bool> {
        let (length, saved) = (output.len() as u64, self.extent.rings[stream as usize]);
        self.grow(stream, PREFIX_BYTES + length, grant)?;
        while let Some((victim, prefix)) = self.in_the_way(stream, length)? {
            self.drop_oldest(victim, prefix);
        }
        if !self.extent.rings[stream as usize].has_room_for(length) {
            return Ok(false);
        }
        if !saved.has_room_for(length) {
            // If the keeper is killed now, the saved extent must not name what is overwritten.
            self.save_extent()?;
        }
        let both = u128::from(self.last_seq() + 1) | u128::from(length) << 64;
        let prefix = &both.to_le_bytes()[..PREFIX_BYTES as usize];
        for (part, position) in self.locate(stream, saved.end, prefix.len() + output.len()) {
            let of_prefix = part.start.min(prefix.len())..part.end.min(prefix.len());
            let of_output = part.start - of_prefix.start..part.end - of_prefix.end;
            let slices = [&prefix[of_prefix], &output[of_output]].map(IoSlice::new);
            if rustix::io::pwritev(&self.file, &slices, position)? < part.len() {
                return Err(ErrorKind::StorageFull.into());
            }
        }
        Ok(true)
    }

    /// A ring can grow only where it would wrap: its current lap then stays where it is.
    fn grow(
        &mut self,
        stream: Stream,
        bytes: u64,
        grant: impl FnOnce(Growth) -> bool,
    ) -> io::Result<()> {
        let ring = self.extent.rings[stream as usize];
        let laps = (ring.end - ring.origin).saturating_sub(1) / ring.size();
        let lap_start = ring.origin + laps * ring.size();
        let needed = (ring.end - lap_start + bytes).saturating_sub(SEED_BYTES);
        let generous = needed.max(ring.growth + ring.growth.min(MAX_GROWTH_BYTES));
        let to = generous.next_multiple_of(BLOCK_BYTES).min(self.cap.most_growth());
        if needed <= ring.growth || to == ring.growth || !grant(Growth { from: ring.growth, to }) {
            return Ok(());
        }
        while self.extent.rings[stream as usize].oldest < lap_start
            && let Some((_, prefix)) = self.oldest(stream)?
        {
            self.drop_oldest(stream, prefix);
        }
        let ring = &mut self.extent.rings[stream as usize];
        (ring.origin, ring.growth) = (lap_start, to);
        Ok(())
    }

    fn drop_oldest(&mut self, stream: Stream, prefix: Prefix) {
        let ring = &mut self.extent.rings[stream as usize];
        ring.oldest += PREFIX_BYTES + prefix.length;
        ring.held_bytes -= prefix.length;
        self.extent.whole_after = self.extent.whole_after.max(prefix.seq);
    }

    /// The event to drop before `length` more bytes fit in `stream`.
    fn in_the_way(&self, stream: Stream, length: u64) -> io::Result<Option<(Stream, Prefix)>> {
        let (cap, rings) = (self.cap, self.extent.rings);
        let ring = rings[stream as usize];
        if !ring.has_room_for(length) || (cap.is_per_stream && ring.held_bytes + length > cap.bytes)
        {
            return self.oldest(stream);
        }
        if !cap.is_per_stream && rings[0].held_bytes + rings[1].held_bytes + length > cap.bytes {
            let both = [self.oldest(Stream::Stdout)?, self.oldest(Stream::Stderr)?];
            return Ok(both.into_iter().flatten().min_by_key(|(_, prefix)| prefix.seq));
        }
        Ok(None)
    }

    fn save_extent(&mut self) -> io::Result<()> {
        words::write(&self.file, self.extent.words())
    }

    /// The first event at or after `cursor`, which moves past it.
    pub fn next(&self, cursor: &mut Cursor) -> io::Result<Option<Logged>> {
        let Some((stream, prefix)) = self.seek(cursor)? else { return Ok(None) };
        let mut output = Vec::new();
        self.take(cursor, stream, prefix, &mut output)?;
        Ok(Some(Logged { seq: prefix.seq, stream, output }))
    }

    /// Appends the event that [`seek`](Self::seek) has found to `output`, and moves past it.
    pub fn take(
        &self,
        cursor: &mut Cursor,
        stream: Stream,
        prefix: Prefix,
        output: &mut Vec<u8>,
    ) -> io::Result<()> {
        let start = output.len();
        output.resize(start + prefix.length as usize, 0);
        self.read_at(cursor, stream, PREFIX_BYTES, &mut output[start..])?;
        cursor.pass(stream, prefix);
        Ok(())
    }

    /// Moves `cursor` to the first event at or after it.
    pub fn seek(&self, cursor: &mut Cursor) -> io::Result<Option<(Stream, Prefix)>> {
        let mut first: Option<(Stream, Prefix)> = None;
        for (index, stream) in STREAMS.into_iter().enumerate() {
            let ring = &self.extent.rings[index];
            cursor.offsets[index] = ring.oldest.max(cursor.offsets[index]);
            while cursor.offsets[index] < ring.end {
                let prefix = Prefix::read(|bytes| self.read_at(cursor, stream, 0, bytes))?;
                if prefix.seq >= cursor.next_seq {
                    first = first
                        .filter(|(_, first)| first.seq < prefix.seq)
                        .or(Some((stream, prefix)));
                    break;
                }
                cursor.offsets[index] += PREFIX_BYTES + prefix.length;
            }
        }
        Ok(first)
    }

    fn oldest(&self, stream: Stream) -> io::Result<Option<(Stream, Prefix)>> {
        let Ring { oldest, end, .. } = self.extent.rings[stream as usize];
        let read = || Ok((stream, Prefix::read(|bytes| self.read(stream, oldest, bytes))?));
        (oldest < end).then(read).transpose()
    }

    /// Reads from `distance` past the cursor. What is at an offset never changes, so a copy stays true.
    fn read_at(
        &self,
        cursor: &mut Cursor,
        stream: Stream,
        distance: u64,
        into: &mut [u8],
    ) -> io::Result<()> {
        let offset = cursor.offsets[stream as usize] + distance;
        let (start, block) = &mut cursor.ahead[stream as usize];
        if offset < *start || offset + into.len() as u64 > *start + block.len() as u64 {
            let length =
                self.extent.rings[stream as usize].end.saturating_sub(offset).min(BLOCK_BYTES);
            if into.len() as u64 >= length {
                return self.read(stream, offset, into);
            }
            let mut next = vec![0; length as usize];
            self.read(stream, offset, &mut next)?;
            (*start, *block) = (offset, next);
        }
        into.copy_from_slice(&block[(offset - *start) as usize..][..into.len()]);
        Ok(())
    }

    /// `UnexpectedEof` if another process has discarded the output.
    fn read(&self, stream: Stream, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.locate(stream, offset, into.len())
            .try_for_each(|(part, position)| self.file.read_exact_at(&mut into[part], position))
    }

    /// The parts of `length` bytes at `offset`, and where each is in the file.
    fn locate(
        &self,
        stream: Stream,
        offset: u64,
        length: usize,
    ) -> impl Iterator<Item = (Range<usize>, u64)> {
        let (ring, index) = (self.extent.rings[stream as usize], stream as u64);
        let mut done = 0;
        std::iter::from_fn(move || {
            let at = (offset + done as u64 - ring.origin) % ring.size();
            let (position, room) = match at.checked_sub(SEED_BYTES) {
                None => (EXTENT_BYTES + index * SEED_BYTES + at, SEED_BYTES - at),
                Some(rest) => {
                    (HEADER.end + index * self.cap.most_growth() + rest, ring.size() - at)
                }
            };
            let part = done..length.min(done + room as usize);
            done = part.end;
            (!part.is_empty()).then_some((part, position))
        })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn new_log(cap: u64, per_stream: bool) -> Log {
        Log::new(tempfile::tempfile().unwrap(), Cap::new(cap, per_stream), Extent::default())
    }

    fn events(log: &Log, after: u64) -> Vec<Logged> {
        let mut cursor = Cursor::after(after);
        std::iter::from_fn(|| log.next(&mut cursor).unwrap()).collect()
    }

    fn append(log: &mut Log, stream: Stream, length: usize, granted: bool) -> Logged {
        let seq = log.last_seq() + 1;
        let output: Vec<_> = (0..length).map(|at| (seq as usize + at) as u8).collect();
        log.append(stream, &output, |_| granted).unwrap();
        Logged { seq, stream, output }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn holds_exactly_the_latest_events_that_fit(
            cap in 65_536u64..400_000,
            per_stream: bool,
            writes in prop::collection::vec((0..8usize, 1..65_536usize), 0..400),
        ) {
            let mut log = new_log(cap, per_stream);
            let write = |(choice, length): (usize, _)| append(&mut log, STREAMS[choice / 7], length, true);
            let all: Vec<_> = writes.into_iter().map(write).collect();

            let mut used = [0; 2];
            let (mut kept, dropped): (Vec<_>, Vec<_>) = all.into_iter().rev().partition(|event| {
                let used = &mut used[if per_stream { event.stream as usize } else { 0 }];
                *used += event.output.len() as u64;
                *used <= cap
            });
            kept.reverse();
            prop_assert_eq!(log.whole_after(), dropped.first().map_or(0, |event| event.seq));
            prop_assert!(events(&log, 0) == kept);
            if let Some(middle) = kept.get(kept.len() / 2) {
                prop_assert!(events(&log, middle.seq - 1) == kept[kept.len() / 2..]);
            }
        }

        #[test]
        fn whatever_is_granted_an_onlooker_finds_true_tails_within_the_grants(
            writes in prop::collection::vec((0..2usize, 0..13u32, prop::bool::weighted(0.1)), 1..200),
        ) {
            let (mut log, mut all) = (new_log(100_000, false), Vec::new());
            for (stream, magnitude, granted) in writes {
                all.push(append(&mut log, STREAMS[stream], 3 << magnitude >> 1, granted));
                let file = log.file().try_clone().unwrap();
                let (extent, blocks) = (Extent::read(&file).unwrap(), file.metadata().unwrap().blocks());
                prop_assert!(blocks * 512 <= extent.growth() + 2 * BLOCK_BYTES);
                let seen = Log::new(file, log.cap, extent);
                let held = events(&seen, 0);
                for stream in STREAMS {
                    let [held, all] = [&held, &all]
                        .map(|events| Vec::from_iter(events.iter().filter(|e| e.stream == stream)));
                    let (gone, tail) = all.split_at(all.len() - held.len());
                    prop_assert!(held == tail && gone.iter().all(|e| e.seq <= seen.whole_after()));
                    let missing: usize = gone.iter().map(|event| event.output.len()).sum();
                    prop_assert_eq!(seen.missing_bytes(stream), missing as u64);
                }
            }
        }
    }

    #[test]
    fn a_failed_write_counts_as_dropped_output() {
        let full = File::options().read(true).write(true).open("/dev/full").unwrap();
        let mut log = Log::new(full, Cap::new(100, false), Extent::default());
        assert!(log.append(Stream::Stdout, b"lost", |_| true).is_err());
        assert_eq!((log.whole_after(), log.missing_bytes(Stream::Stdout)), (1, 4));
        assert_eq!(events(&log, 0), []);
    }
}
