//! Sends a job's events to those who follow it, each at its own pace.
//!
//! One that is up to date gets output straight from the pipe, so it loses nothing even when the
//! log is tiny or the disk is full. The others catch up from the log.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;

use bytes::Bytes;
use ipc::Channel;
use ipc::frame::Outgoing;
use ipc::jobs::{Error, Event, Info, Outcome, Position, Reply, Update};
use rustix::event::{PollFd, PollFlags};

use crate::calls::refuse;
use crate::log::{Cursor, Log, Stream};

#[derive(Clone, Copy)]
pub enum Wanted {
    From(Position),
    /// What the log holds now.
    Snapshot,
}

struct Follower {
    call: Channel,
    unsent: VecDeque<Outgoing>,
    cursor: Cursor,
    is_snapshot: bool,
    has_room: bool,
    /// Its last update is in `unsent`.
    is_finished: bool,
}

#[derive(Default)]
pub struct Followers {
    active: Vec<Follower>,
    /// These are sent nothing until the job ends.
    awaiting_end: Vec<Channel>,
}

impl Followers {
    pub fn add(&mut self, call: Channel, wanted: Wanted, log: &Log, info: &Info) {
        let cursor = match wanted {
            Wanted::From(Position::After(seq))
                if seq < log.whole_after() && info.exit.is_none() =>
            {
                return refuse(&call, Error::Truncated);
            }
            Wanted::From(Position::After(seq)) => Cursor::after(seq),
            Wanted::From(Position::Oldest) => Cursor::after(log.whole_after()),
            Wanted::From(Position::Tail) => log.end(info.last_seq),
            Wanted::Snapshot => Cursor::after(0),
        };
        let Ok(reply) = Outgoing::new(&Reply::Ok(info)) else { return };
        let is_snapshot = matches!(wanted, Wanted::Snapshot);
        self.active.push(Follower {
            call,
            unsent: [reply].into(),
            cursor,
            is_snapshot,
            has_room: true,
            is_finished: false,
        });
    }

    pub fn add_at_end(&mut self, call: Channel) {
        self.awaiting_end.push(call);
    }

    pub fn take_awaiting_end(&mut self) -> Vec<Channel> {
        std::mem::take(&mut self.awaiting_end)
    }

    pub fn is_empty(&self) -> bool {
        self.active.is_empty()
    }

    /// While a snapshot is being taken, the log must stand still.
    pub fn hold_the_log(&self) -> bool {
        self.active.iter().any(|follower| follower.is_snapshot && !follower.is_finished)
    }

    /// The fastest sets the pace. After [`advance`](Self::advance), one with nothing unsent is up to date.
    pub fn want_output(&self) -> bool {
        let mut live = self.active.iter().filter(|follower| !follower.is_finished).peekable();
        !self.hold_the_log()
            && (live.peek().is_none() || live.any(|follower| follower.unsent.is_empty()))
    }

    /// Starts a round of reads, whose output goes straight to those with nothing unsent. The last
    /// round is bounded by what the pipes hold, so it may queue behind other updates too.
    pub fn begin_round(&mut self, is_last: bool) {
        for follower in &mut self.active {
            follower.has_room = !follower.is_finished && (is_last || follower.unsent.is_empty());
        }
    }

    /// Offers the output that has just been logged as `seq`.
    pub fn offer(&mut self, seq: u64, stream: Stream, output: Bytes, log: &Log) {
        let update = output_update(seq, stream, output);
        for follower in &mut self.active {
            if follower.has_room
                && follower.cursor.next_seq == seq
                && follower.queue(&update).is_ok()
            {
                follower.cursor = log.end(seq);
            }
        }
    }

    /// Ends every stream here, without an exit.
    pub fn dismiss(&mut self) {
        self.awaiting_end.drain(..).for_each(|call| refuse(&call, Error::Unknown));
        self.active
            .retain_mut(|follower| follower.is_finished || follower.finish(Update::End).is_ok());
    }

    /// Sends as much as each follower takes, and drops those that are done or gone.
    pub fn advance(&mut self, log: &Log, info: &Info) {
        self.active.retain_mut(|follower| match follower.advance(log, info) {
            Ok(()) => !follower.is_finished,
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let active = self.active.iter().map(|follower| match follower.unsent.is_empty() {
            true => PollFd::new(&follower.call, PollFlags::empty()),
            false => PollFd::new(&follower.call, PollFlags::OUT),
        });
        active.chain(self.awaiting_end.iter().map(|call| PollFd::new(call, PollFlags::empty())))
    }

    /// `events` are the results for [`poll_fds`](Self::poll_fds).
    pub fn drop_departed(&mut self, events: &[PollFlags]) {
        let mut departed =
            events.iter().map(|events| events.intersects(PollFlags::HUP | PollFlags::ERR));
        self.active.retain(|_| departed.next() != Some(true));
        self.awaiting_end.retain(|_| departed.next() != Some(true));
    }
}

impl Follower {
    fn advance(&mut self, log: &Log, info: &Info) -> io::Result<()> {
        loop {
            while let Some(frame) = self.unsent.front_mut() {
                if frame.write_to(self.call.as_fd())? {
                    self.unsent.pop_front();
                }
            }
            if self.is_finished {
                return Ok(());
            }
            self.queue_next(log, info)?;
            if self.unsent.is_empty() {
                return Ok(());
            }
        }
    }

    fn queue_next(&mut self, log: &Log, info: &Info) -> io::Result<()> {
        if !self.is_snapshot && self.cursor.next_seq <= log.whole_after() {
            return self.finish(Update::Failed(Error::Truncated));
        }
        match log.next(&mut self.cursor) {
            Ok(Some(record)) => {
                return self.queue(&output_update(record.seq, record.stream, record.output.into()));
            }
            Ok(None) => {}
            Err(error) => {
                return self.finish(Update::Failed(Error::Failed(format!(
                    "cannot read the log: {error}"
                ))));
            }
        }
        if let Some(exit) = info.exit {
            // Nobody knows how far a lost job got, so its exit follows whatever was seen.
            let seq = match exit.outcome {
                Outcome::Lost => info.last_seq.max(self.cursor.next_seq),
                _ => info.last_seq,
            };
            if self.cursor.next_seq <= seq {
                self.queue(&Update::Event { seq, event: Event::Exit(exit) })?;
            }
        }
        if info.exit.is_some() || self.is_snapshot {
            self.finish(Update::End)?;
        }
        Ok(())
    }

    fn queue(&mut self, update: &Update) -> io::Result<()> {
        self.unsent.push_back(Outgoing::new(update)?);
        Ok(())
    }

    fn finish(&mut self, update: Update) -> io::Result<()> {
        self.is_finished = true;
        self.queue(&update)
    }
}

fn output_update(seq: u64, stream: Stream, output: Bytes) -> Update {
    let event = match stream {
        Stream::Stdout => Event::Stdout(output),
        Stream::Stderr => Event::Stderr(output),
    };
    Update::Event { seq, event }
}
