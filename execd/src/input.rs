//! A job's standard input: writes wait here, in order, until the job takes them.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bytes::{Buf, Bytes};
use ipc::jobs::{self, BorrowStdin, Error, Recall, Reply, Stdin, StdinState, WindowSize};
use ipc::{Channel, Fd};
use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::termios::{self, SpecialCodeIndex, Winsize};

use crate::reply::{answer, refuse};

/// Callers await each write, so these are reached only by many callers or impatient ones.
const MAX_WAITING_WRITES: usize = 256;
const MAX_WAITING_BYTES: usize = 64 << 20;

enum Turn {
    Write { data: Bytes, caller: Option<Channel> },
    Loan(Channel),
}

/// The caller that has the pipe. All other turns wait until it hangs up.
struct Borrower {
    call: Channel,
    is_recalled: bool,
}

pub struct Input {
    /// Non-blocking.
    sink: Option<OwnedFd>,
    is_terminal: bool,
    last_byte: Option<u8>,
    state: StdinState,
    borrower: Option<Borrower>,
    waiting: VecDeque<Turn>,
}

impl Input {
    pub fn new(sink: Option<OwnedFd>, stdin: Stdin) -> Self {
        let (is_terminal, state) = (matches!(stdin, Stdin::Terminal(_)), first_state(&stdin));
        let waiting = match stdin {
            Stdin::Bytes(data) => [Turn::Write { data, caller: None }].into(),
            _ => VecDeque::new(),
        };
        Self { sink, is_terminal, last_byte: None, state, borrower: None, waiting }
    }

    pub fn state(&self) -> StdinState {
        self.state
    }

    /// What the next turn waits for: the end of a loan, or room.
    pub fn awaited(&self) -> (Option<BorrowedFd<'_>>, PollFlags) {
        let blocked = self.sink.as_ref().filter(|_| !self.waiting.is_empty());
        match &self.borrower {
            Some(borrower) => (Some(borrower.call.as_fd()), PollFlags::IN),
            None => (blocked.map(AsFd::as_fd), PollFlags::OUT),
        }
    }

    /// `events` are the result for [`awaited`](Self::awaited).
    pub fn heed(&mut self, events: PollFlags) {
        if !events.is_empty() && self.borrower.take().is_none() && events.contains(PollFlags::HUP) {
            self.abandon(Error::StdinClosed);
        }
    }

    /// Answers `caller` when the job has taken `data`.
    pub fn write(&mut self, data: Bytes, caller: Channel) {
        if let Err(error) = self.admit() {
            return refuse(&caller, error);
        }
        self.last_byte = data.last().copied().or(self.last_byte);
        self.waiting.push_back(Turn::Write { data, caller: Some(caller) });
    }

    /// Answers `caller` when the job has taken all earlier writes.
    pub fn lend(&mut self, caller: Channel) {
        match self.admit() {
            Err(error) => refuse(&caller, error),
            // Closing one depends on the last byte, which a borrower would not tell.
            Ok(()) if self.is_terminal => answer::<BorrowStdin>(&caller, Ok(None)),
            Ok(()) => self.waiting.push_back(Turn::Loan(caller)),
        }
    }

    fn admit(&self) -> Reply<()> {
        let bytes = |turn: &Turn| if let Turn::Write { data, .. } = turn { data.len() } else { 0 };
        let writes = self.waiting.len() + usize::from(self.borrower.is_some());
        let is_crowded = writes >= MAX_WAITING_WRITES
            || self.waiting.iter().map(bytes).sum::<usize>() >= MAX_WAITING_BYTES;
        Err(match self.state {
            StdinState::Absent => Error::NoStdin,
            StdinState::Closed => Error::StdinClosed,
            _ if self.sink.is_none() => Error::StdinClosed,
            _ if is_crowded => {
                Error::Crowded("the job is not reading, and too many writes are waiting".into())
            }
            _ => return Ok(()),
        })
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
                self.waiting.push_back(Turn::Write { data, caller: None });
            }
            _ => self.state = StdinState::Closed,
        }
        // Before the caller hears of it, so that no later write gets in.
        self.recall();
        Ok(())
    }

    pub fn resize(&self, size: WindowSize) -> Reply<()> {
        let terminal = self.sink.as_ref().filter(|_| self.is_terminal).ok_or(Error::NoTerminal)?;
        set_size(terminal.as_fd(), size).map_err(failed)
    }

    /// Writes as much as the job takes.
    pub fn advance(&mut self) {
        let Some(sink) = &self.sink else { return };
        while self.borrower.is_none()
            && let Some(turn) = self.waiting.pop_front()
        {
            match turn {
                Turn::Loan(call) => match sink.try_clone() {
                    Ok(pipe) => {
                        answer::<BorrowStdin>(&call, Ok(Some(Fd::new(pipe))));
                        self.borrower = Some(Borrower { call, is_recalled: false });
                    }
                    Err(_) => answer::<BorrowStdin>(&call, Ok(None)),
                },
                Turn::Write { data, caller } if data.is_empty() => {
                    caller.inspect(|caller| answer::<jobs::Write>(caller, Ok(())));
                }
                Turn::Write { mut data, caller } => {
                    let written = rustix::io::write(sink, &data).map(|count| data.advance(count));
                    self.waiting.push_front(Turn::Write { data, caller });
                    match written {
                        Ok(()) => {}
                        Err(Errno::AGAIN | Errno::INTR) => return,
                        Err(Errno::PIPE) => return self.abandon(Error::BrokenPipe),
                        Err(errno) => return self.abandon(failed(errno)),
                    }
                }
            }
        }
        if self.state != StdinState::Open || !self.waiting.is_empty() {
            self.recall();
        }
        if self.state != StdinState::Open && self.waiting.is_empty() {
            self.sink = None;
        }
    }

    fn recall(&mut self) {
        if let Some(borrower) = self.borrower.as_mut().filter(|borrower| !borrower.is_recalled) {
            borrower.is_recalled = true;
            let _ = borrower.call.send(&Reply::Ok(Recall));
        }
    }

    /// Fails the writes that are waiting. A terminal stays open, since closing it would hang up.
    pub fn abandon(&mut self, error: Error) {
        self.sink.take_if(|_| !self.is_terminal);
        let waiting = self.waiting.drain(..).filter_map(|turn| match turn {
            Turn::Write { caller, .. } => caller,
            Turn::Loan(caller) => Some(caller),
        });
        for caller in self.borrower.take().map(|borrower| borrower.call).into_iter().chain(waiting)
        {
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
