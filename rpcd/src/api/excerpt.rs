//! The part of a job's output that an answer has room for.

use tokio::sync::{Semaphore, SemaphorePermit};

pub const DEFAULT_BYTES: usize = 1 << 20;
pub const MAX_BYTES: usize = 16 << 20;
/// Any excerpt may have this much.
const SMALL_BYTES: usize = 64 << 10;
/// For the larger excerpts together. One that finds no room here leaves out more.
static ROOM: Semaphore = Semaphore::const_new(128 << 20);

pub struct Excerpt {
    /// The start of the output, and then its end.
    bytes: Vec<u8>,
    /// Where the two meet.
    cut_at: usize,
    pub cut_bytes: u64,
    /// Something that was asked for is left out.
    pub is_partial: bool,
    most_bytes: usize,
    last_lines: Option<usize>,
    trim_at: usize,
    room: Option<SemaphorePermit<'static>>,
}

impl Excerpt {
    /// The first `missing` bytes will not be pushed.
    pub fn new(most_bytes: usize, last_lines: Option<usize>, missing: u64) -> Self {
        Self {
            bytes: Vec::new(),
            cut_at: 0,
            cut_bytes: missing,
            is_partial: missing > 0,
            most_bytes,
            last_lines,
            trim_at: SMALL_BYTES,
            room: None,
        }
    }

    pub fn push(&mut self, output: &[u8]) {
        self.bytes.extend_from_slice(output);
        // Seldom, so that each byte is moved about once.
        if self.bytes.len() > self.trim_at {
            self.trim();
            self.trim_at = self.bytes.len() * 2 + SMALL_BYTES;
        }
    }

    /// Counts output that is not pushed. More than the excerpt holds must follow, and unless it is of
    /// last lines, must also have come before.
    pub fn leave_out(&mut self, bytes: u64) {
        if bytes > 0 {
            self.trim();
            self.cut_to(self.bytes.len());
            (self.cut_bytes, self.is_partial) = (self.cut_bytes + bytes, true);
        }
    }

    pub fn trim(&mut self) {
        if let Some(start) = self.last_lines.and_then(|lines| start_of_last(lines, &self.bytes)) {
            self.cut_to(start);
            self.is_partial = false;
        }
        self.take_room();
        if self.bytes.len() > self.most_bytes {
            if self.cut_bytes == 0 && self.last_lines.is_none() {
                self.cut_at = whole_characters(&self.bytes[..self.most_bytes / 2]);
            }
            let end = self.bytes.len() - (self.most_bytes - self.cut_at);
            let split = self.bytes[end..].iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80);
            self.cut_to(end + split.count());
            self.is_partial = true;
        }
    }

    fn cut_to(&mut self, end: usize) {
        self.cut_bytes += self.bytes.drain(self.cut_at..end).len() as u64;
    }

    fn take_room(&mut self) {
        let held = SMALL_BYTES + self.room.as_ref().map_or(0, SemaphorePermit::num_permits);
        let wanted = self.bytes.len().min(self.most_bytes).saturating_sub(held);
        match (ROOM.try_acquire_many(wanted as u32), &mut self.room) {
            (Ok(more), Some(room)) => room.merge(more),
            (Ok(more), None) => self.room = Some(more),
            (Err(_), _) => self.most_bytes = held,
        }
    }

    /// Takes back a last character whose rest has yet to come, and returns its length.
    pub fn withhold_unfinished_character(&mut self) -> usize {
        let whole = whole_characters(&self.bytes).max(self.cut_at);
        self.bytes.drain(whole..).len()
    }

    pub fn is_utf8(&self) -> bool {
        str::from_utf8(&self.bytes).is_ok()
    }

    /// With a line in place of what is left out.
    pub fn text(&self) -> String {
        let (start, end) = self.bytes.split_at(self.cut_at);
        let [start, end] = [start, end].map(String::from_utf8_lossy);
        let newline = if start.is_empty() || start.ends_with('\n') { "" } else { "\n" };
        match self.is_partial {
            true => format!("{start}{newline}[{} bytes left out]\n{end}", self.cut_bytes),
            false => format!("{start}{end}"),
        }
    }
}

impl AsRef<[u8]> for Excerpt {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// `None` if no line comes before them.
fn start_of_last(lines: usize, bytes: &[u8]) -> Option<usize> {
    let Some(skipped) = lines.checked_sub(1) else { return Some(bytes.len()) };
    let body = bytes.strip_suffix(b"\n").unwrap_or(bytes);
    (0..body.len()).rev().filter(|&at| body[at] == b'\n').nth(skipped).map(|at| at + 1)
}

/// The length without a last character that is only begun.
fn whole_characters(bytes: &[u8]) -> usize {
    let is_begun = |&at: &usize| {
        str::from_utf8(&bytes[at..]).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(is_begun).unwrap_or(bytes.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn excerpt(text: &str, piece: usize, most: usize, lines: Option<usize>) -> Excerpt {
        let mut excerpt = Excerpt::new(most, lines, 0);
        for piece in text.as_bytes().chunks(piece) {
            excerpt.push(piece);
            excerpt.trim();
        }
        excerpt
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn keeps_whole_characters_of_both_ends(
            text in "[aé€😀\n]{0,60}", piece in 1..40usize, most in 8..100usize,
        ) {
            let kept = excerpt(&text, piece, most, None);
            let (start, end) = kept.bytes.split_at(kept.cut_at);
            prop_assert!(text.as_bytes().starts_with(start) && text.as_bytes().ends_with(end));
            prop_assert_eq!(kept.bytes.len() + kept.cut_bytes as usize, text.len());
            prop_assert_eq!(kept.is_partial, text.len() > most);
            prop_assert!(kept.is_utf8() && kept.bytes.len() <= most);
            prop_assert!(kept.bytes.len() + 3 >= most.min(text.len()));
        }

        #[test]
        fn a_middle_that_is_left_out_changes_nothing(
            text in "[aé€😀\n]{30,90}", most in 0..14usize, lines in prop::option::of(0..5usize),
        ) {
            let (head, end) = (if lines.is_none() { most + 1 } else { 0 }, text.len() - most - 1);
            let mut kept = Excerpt::new(most, lines, 0);
            kept.push(&text.as_bytes()[..head]);
            kept.leave_out((end - head) as u64);
            kept.push(&text.as_bytes()[end..]);
            kept.trim();
            let whole = excerpt(&text, usize::MAX, most, lines);
            prop_assert_eq!((kept.text(), kept.cut_bytes), (whole.text(), whole.cut_bytes));
        }

        #[test]
        fn keeps_the_last_lines(text in "[ab\n]{0,60}", piece in 1..40usize, count in 0..9usize) {
            let lines: Vec<_> = text.split_inclusive('\n').collect();
            let last = lines[lines.len().saturating_sub(count)..].concat();
            prop_assert_eq!(excerpt(&text, piece, 100, Some(count)).text(), last);
        }
    }
}
