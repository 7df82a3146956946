//! The local terminal, and the keys that are not for the job.

use std::io::{self, stdin, stdout};
use std::num::NonZero;

use rpcd::api::TerminalSize;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

pub const DEFAULT_SIZE: TerminalSize =
    TerminalSize { rows: NonZero::new(24).unwrap(), columns: NonZero::new(80).unwrap() };

/// Ctrl-P, Ctrl-Q.
const DETACH_KEYS: [u8; 2] = [0x10, 0x11];

/// Every terminal answers this, after all earlier questions.
pub const STATUS_QUESTION: &[u8] = b"\x1b[5n";
pub const STATUS_ANSWER: &[u8] = b"\x1b[0n";

/// Undoes what a full-screen program has set: the other screen, with the cursor kept in place if
/// it was not in use, a hidden cursor, key modes, mouse and focus reports, paste marks, colours.
pub const RESET_MODES: &[u8] =
    b"\x1b[?1047l\x1b[?25h\x1b[?1l\x1b>\x1b[?1000;1002;1003;1004;1006;2004l\x1b[0m\r\n";

pub fn size() -> Option<TerminalSize> {
    let size = tcgetwinsize(stdin()).or_else(|_| tcgetwinsize(stdout())).ok()?;
    Some(TerminalSize { rows: NonZero::new(size.ws_row)?, columns: NonZero::new(size.ws_col)? })
}

/// Keys go to the job untouched for as long as this lives.
pub struct RawMode(Termios);

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        tcsetattr(stdin(), OptionalActions::Drain, &self.0).ok();
    }
}

/// Holds back the first detach key until the next key shows what it meant.
#[derive(Default)]
pub struct DetachKeys {
    held: bool,
}

impl DetachKeys {
    /// What the job gets of `typed`, and whether to detach after it.
    pub fn filter(&mut self, typed: &[u8]) -> (Vec<u8>, bool) {
        let mut keys = Vec::new();
        for &key in typed {
            if self.held && key == DETACH_KEYS[1] {
                return (keys, true);
            }
            keys.extend(self.held.then_some(DETACH_KEYS[0]));
            self.held = key == DETACH_KEYS[0];
            keys.extend((!self.held).then_some(key));
        }
        (keys, false)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_both_keys_in_a_row_detach() {
        let mut keys = DetachKeys::default();
        assert_eq!(keys.filter(b"a\x10"), (b"a".to_vec(), false));
        assert_eq!(keys.filter(b"b\x11\x10\x10"), (b"\x10b\x11\x10".to_vec(), false));
        assert_eq!(keys.filter(b"\x11c"), (Vec::new(), true));
    }
}
