//! A job's standard input: writes wait here, in order, until the job takes them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::{Buf, Bytes};
use ipc::Channel;
use ipc::jobs::{self, Error, Reply, Stdin, StdinState, WindowSize};
use rustix::io::Errno;
use rustix::termios::{self, SpecialCodeIndex, Winsize};

use crate::reply::{answer, refuse};

/// Callers await each write, so these are reached only by many callers or impatient ones.
const MAX_WAITING_WRITES: usize = 256;
const MAX_WAITING_BYTES: usize = 64 << 20;

struct Write {
    data: Bytes,
    caller: Option<Channel>,
}

pub struct Input {
    /// Non-blocking.
    sink: Option<OwnedFd>,
    is_terminal: bool,
    last_byte: Option<u8>,
    state: StdinState,
    waiting: VecDeque<Write>,
}

impl Input {
    pub fn new(sink: Option<OwnedFd>, stdin: Stdin) -> Self {
        let (is_terminal, state) = (matches!(stdin, Stdin::Terminal(_)), first_state(&stdin));
        let waiting = match stdin {
            Stdin::Bytes(data) => [Write { data, caller: None }].into(),
            _ => VecDeque::new(),
        };
        Self { sink, is_terminal, last_byte: None, state, waiting }
    }

    pub fn state(&self) -> StdinState {
        self.state
    }

    /// The descriptor, if data is waiting for room in it.
    pub fn blocked_sink(&self) -> Option<BorrowedFd<'_>> {
        self.sink.as_ref().filter(|_| !self.waiting.is_empty()).map(AsFd::as_fd)
    }

    /// Answers `caller` when the job has taken `data`.
    pub fn write(&mut self, data: Bytes, caller: Channel) {
        let waiting_bytes: usize = self.waiting.iter().map(|write| write.data.len()).sum();
        let error = match self.state {
            StdinState::Absent => Error::NoStdin,
            StdinState::Closed => Error::StdinClosed,
            _ if self.sink.is_none() => Error::StdinClosed,
            _ if self.waiting.len() >= MAX_WAITING_WRITES || waiting_bytes >= MAX_WAITING_BYTES => {
                Error::Crowded("the job is not reading, and too many writes are waiting".into())
            }
            _ => {
                self.last_byte = data.last().copied().or(self.last_byte);
                return self.waiting.push_back(Write { data, caller: Some(caller) });
            }
        };
        refuse(&caller, error);
    }

    pub fn close(&mut self) -> Reply<()> {
        match (self.state, &self.sink) {
            (StdinState::Absent, _) => return Err(Error::NoStdin),
            (_, Some(terminal)) if self.is_terminal => {
                let settings = termios::tcgetattr(terminal).map_err(failed)?;
                let end = settings.special_codes[SpecialCodeIndex::VEOF];
                // After an unfinished line, the first only hands that line over.
                let mid_line =
                    self.last_byte.take().is_some_and(|byte| ![b'\n', b'\r', end].contains(&byte));
                let data = vec![end; 1 + usize::from(mid_line)].into();
                self.waiting.push_back(Write { data, caller: None });
            }
            _ => self.state = StdinState::Closed,
        }
        Ok(())
    }

    pub fn resize(&self, size: WindowSize) -> Reply<()> {
        let terminal = self.sink.as_ref().filter(|_| self.is_terminal).ok_or(Error::NoTerminal)?;
        set_size(terminal.as_fd(), size).map_err(failed)
    }

    /// Writes as much as the job takes.
    pub fn advance(&mut self) {
        let Some(sink) = &self.sink else { return };
        while let Some(write) = self.waiting.front_mut() {
            if write.data.is_empty() {
                if let Some(caller) = self.waiting.pop_front().and_then(|write| write.caller) {
                    answer::<jobs::Write>(&caller, Ok(()));
                }
                continue;
            }
            match rustix::io::write(sink, &write.data) {
                Ok(count) => write.data.advance(count),
                Err(Errno::AGAIN | Errno::INTR) => return,
                Err(errno) => return self.abandon(failed(errno)),
            }
        }
        if self.state != StdinState::Open {
            self.sink = None;
        }
    }

    /// Fails the writes that are waiting. A terminal stays open, since closing it would hang up.
    pub fn abandon(&mut self, error: Error) {
        self.sink.take_if(|_| !self.is_terminal);
        for caller in self.waiting.drain(..).filter_map(|write| write.caller) {
            refuse(&caller, error.clone());
        }
    }
}

pub fn first_state(stdin: &Stdin) -> StdinState {
    match stdin {
        Stdin::Null | Stdin::Bytes(_) => StdinState::Absent,
        Stdin::Pipe | Stdin::Terminal(_) => StdinState::Open,
    }
}

pub fn set_size(terminal: BorrowedFd<'_>, size: WindowSize) -> rustix::io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    termios::tcsetwinsize(terminal, size)
}

fn failed(errno: Errno) -> Error {
    Error::Failed(io::Error::from(errno).to_string())
}
