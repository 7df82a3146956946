//! Picks what a reader has asked for out of a log that stands still.

use std::io;

use ipc::jobs::{Selection, Window};

use crate::log::{Cursor, Log, Logged, STREAMS};

const MAX_MERGED_BYTES: u64 = 64 << 10;

pub struct Selector {
    selection: Selection,
    /// The offset of each stream's next event.
    at: [u64; 2],
    skipped_bytes: [u64; 2],
}

impl Selector {
    pub fn new(mut selection: Selection, log: &Log) -> Self {
        let at = STREAMS.map(|stream| log.missing_bytes(stream));
        for (window, oldest) in selection.windows.iter_mut().zip(at) {
            window.from = window.from.max(oldest);
        }
        Self { selection, at, skipped_bytes: [0; 2] }
    }

    /// The next output, and how much of its stream was skipped before it. `cursor` began at the oldest.
    pub fn next(&mut self, log: &Log, cursor: &mut Cursor) -> io::Result<Option<(u64, Logged)>> {
        let mut found: Option<Logged> = None;
        while let Some((stream, prefix)) = log.seek(cursor)? {
            let index = stream as usize;
            let Window { from, head, tail } = self.selection.windows[index];
            let (start, end) = (self.at[index], self.at[index] + prefix.length);
            let is_wanted = start.max(from) < end.min(from.saturating_add(head))
                || end.saturating_add(tail) > log.written_bytes(stream);
            let can_join = |found: &Logged| {
                let has_room = found.output.len() as u64 + prefix.length <= MAX_MERGED_BYTES;
                is_wanted && self.selection.is_merged && found.stream == stream && has_room
            };
            if !found.as_ref().is_none_or(can_join) {
                break;
            }
            if is_wanted {
                let found = found.get_or_insert(Logged { seq: 0, stream, output: Vec::new() });
                found.seq = prefix.seq;
                log.take(cursor, stream, prefix, &mut found.output)?;
            } else {
                self.skipped_bytes[index] += prefix.length;
                cursor.pass(stream, prefix);
            }
            self.at[index] = end;
        }
        Ok(found
            .map(|found| (std::mem::take(&mut self.skipped_bytes[found.stream as usize]), found)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::log::{Cap, Extent};

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn gives_every_byte_of_its_windows_at_its_true_offset_and_little_else(
            writes in prop::collection::vec((0..2usize, 1..300u64), 0..200),
            (from, head, tail) in (0..9000u64, 0..2000u64, 0..2000u64),
            is_merged: bool,
        ) {
            let file = tempfile::tempfile().unwrap();
            let mut log = Log::new(file, Cap::new(20_000, false), Extent::default());
            let byte_at = |offset: u64| (offset % 251) as u8;
            for (index, length) in writes {
                let at = log.written_bytes(STREAMS[index]);
                let output = Vec::from_iter((at..at + length).map(byte_at));
                log.append(STREAMS[index], &output, |_| true).unwrap();
            }
            let selection = Selection { windows: [Window { from, head, tail }; 2], is_merged };
            let (mut selector, mut cursor) = (Selector::new(selection, &log), Cursor::after(0));
            let (mut at, mut given) = (STREAMS.map(|it| log.missing_bytes(it)), [vec![], vec![]]);
            while let Some((skipped, event)) = selector.next(&log, &mut cursor).unwrap() {
                let (index, length) = (event.stream as usize, event.output.len() as u64);
                let offsets = at[index] + skipped..at[index] + skipped + length;
                prop_assert!(offsets.clone().map(byte_at).eq(event.output));
                at[index] = offsets.end;
                given[index].extend(offsets);
            }
            for (stream, given) in STREAMS.into_iter().zip(given) {
                let (oldest, end) = (log.missing_bytes(stream), log.written_bytes(stream));
                let first = from.max(oldest);
                let is_wanted = |at: &u64| (first..first + head).contains(at) || at + tail >= end;
                prop_assert!((oldest..end).filter(is_wanted).all(|at| given.binary_search(&at).is_ok()));
                prop_assert!(given.len() as u64 <= head + tail + 3 * 300);
            }
        }
    }
}
