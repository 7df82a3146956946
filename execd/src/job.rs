//! A keeper's loop over one job, from its start until its last process and follower have gone.

use std::io;
use std::os::fd::AsFd;

use bytes::Bytes;
use ipc::Channel;
use ipc::config::ExecdConfig;
use ipc::jobs::{
    CloseStdin, Dispose, Error, Follow, Outcome, Position, Read, Reply, Request, Resize, Signal,
    StdinState, Write,
};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags};

use crate::door::Door;
use crate::followers::{Followers, Wanted};
use crate::input::Input;
use crate::launch::Launcher;
use crate::log::{STREAMS, Stream};
use crate::output::{MAX_READ_BYTES, Output};
use crate::processes::Processes;
use crate::record::Record;
use crate::registry::Registry;
use crate::reply::{answer, refuse};
use crate::undo::Undo;
use crate::{audit, descendants, route, sys};

/// What a keeper has for all its jobs.
pub struct Tools<'a> {
    pub config: &'a ExecdConfig,
    pub registry: Registry<'a>,
    pub launcher: Launcher<'a>,
    pub child_exits: SignalFd,
}

pub struct Job<'a> {
    pub tools: &'a Tools<'a>,
    pub record: Record,
    pub door: Door,
    pub undo: Undo<'a>,
    pub processes: Processes,
    pub input: Input,
    pub outputs: [Output; 2],
    pub until_outputs_close: bool,
    pub followers: Followers,
    pub daemon_is_stopping: bool,
    pub record_has_failed: bool,
}

impl Job<'_> {
    /// Answers the call that started the job. `failure` is why it has no process.
    pub fn begin(&mut self, call: Channel, failure: Option<String>) {
        self.save();
        self.follow(call, Wanted::From(Position::After(0)));
        if let Some(reason) = failure {
            let reason = &reason[..reason.floor_char_boundary(MAX_READ_BYTES)];
            self.emit(Stream::Stderr, format!("spawn failed: {reason}\n").into());
        }
        self.followers.advance(&self.record);
    }

    pub fn serve(mut self) -> io::Result<()> {
        loop {
            self.input.advance();
            self.followers.advance(&self.record);
            self.settle();
            let is_over = self.has_ended() && self.followers.is_empty();
            if !self.processes.any_left() && (is_over || self.daemon_is_stopping) {
                return Ok(());
            }
            self.wait_and_act()?;
        }
    }

    /// Records the job's end, and then that of its last process, as soon as each is due.
    fn settle(&mut self) {
        if let Some(outcome) = self.due_outcome() {
            self.end(outcome);
        } else if self.has_ended() && self.record.header.is_held && !self.processes.any_left() {
            let released = self.tools.registry.release(&mut self.record);
            self.check_record(released);
        }
    }

    fn has_ended(&self) -> bool {
        self.record.header.exit.is_some()
    }

    fn due_outcome(&self) -> Option<Outcome> {
        let awaits_outputs = self.until_outputs_close
            && self.processes.any_left()
            && self.outputs.iter().any(|output| output.source().is_some());
        let must_wait = self.has_ended() || awaits_outputs || self.followers.hold_the_log();
        self.processes.outcome().filter(|_| !must_wait)
    }

    fn wait_and_act(&mut self) -> io::Result<()> {
        let reads = self.has_ended() || self.followers.want_output();
        let lifeline = self.tools.config.lifeline.as_ref().filter(|_| !self.daemon_is_stopping);
        let sources = [
            (Some(self.tools.child_exits.as_fd()), PollFlags::IN),
            (self.processes.memory_alarm(), PollFlags::IN),
            (lifeline.map(AsFd::as_fd), PollFlags::IN),
            (Some(self.door.as_fd()), PollFlags::IN),
            self.input.awaited(),
            (self.outputs[0].source().filter(|_| reads), PollFlags::IN),
            (self.outputs[1].source().filter(|_| reads), PollFlags::IN),
        ];
        let present =
            sources.iter().filter_map(|(fd, flags)| Some(PollFd::from_borrowed_fd((*fd)?, *flags)));
        let mut fds: Vec<_> = present.chain(self.followers.poll_fds()).collect();
        sys::poll_until(&mut fds, self.processes.deadline())?;
        let mut events = fds.iter().map(PollFd::revents);
        let [child, memory, lifeline, door, input, stdout, stderr] =
            sources.map(|(fd, _)| fd.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        let follower_events: Vec<_> = events.collect();

        self.followers.drop_departed(&follower_events);
        if !memory.is_empty() {
            self.processes.heed_memory_alarm(&self.tools.child_exits);
        }
        if !child.is_empty() {
            self.tools.child_exits.read_signal()?;
            self.processes.reap();
        }
        self.input.heed(input);
        // Both are read in one round, so that neither can starve the other.
        self.followers.begin_round(false);
        for (stream, events) in STREAMS.into_iter().zip([stdout, stderr]) {
            if !events.is_empty() {
                self.read(stream);
            }
        }
        if !lifeline.is_empty() {
            self.daemon_is_stopping = true;
            self.processes.terminate(self.tools.config.stop_grace);
        }
        if !door.is_empty() {
            match self.door.open(descendants::name) {
                Ok(Some((request, call))) => self.handle(request, call),
                Ok(None) => {}
                Err(error) => tracing::debug!(id = self.record.header.id, "lost a call: {error}"),
            }
        }
        if self.due_outcome().is_none() {
            self.processes.meet_deadline(&self.tools.child_exits);
        }
        Ok(())
    }

    /// Returns how many bytes there were. What background processes write after the end is dropped.
    fn read(&mut self, stream: Stream) -> usize {
        // An event that is larger than the log would leave nothing of the tail.
        let limit = self.record.log.cap_bytes().min(MAX_READ_BYTES as u64) as usize;
        let (count, output) = self.outputs[stream as usize].read(limit);
        if !self.has_ended() {
            self.emit(stream, output);
        }
        count
    }

    fn emit(&mut self, stream: Stream, output: Bytes) {
        if output.is_empty() {
            return;
        }
        let (registry, is_in_memory) = (&self.tools.registry, self.record.is_in_memory);
        let grant = |growth| registry.grant(is_in_memory, growth);
        let logged = self.record.log.append(stream, &output, grant);
        self.check_record(logged);
        self.followers.offer(stream, output, &self.record.log);
    }

    fn end(&mut self, outcome: Outcome) {
        let mut exit = self.processes.finish(outcome);
        self.followers.begin_round(true);
        for stream in STREAMS {
            // A background process may go on writing, so this stops at what is there now.
            let mut backlog = self.outputs[stream as usize].backlog(self.record.header.terminal);
            while backlog > 0 {
                match self.read(stream) {
                    0 => break,
                    count => backlog = backlog.saturating_sub(count as u64),
                }
            }
            let rest = self.outputs[stream as usize].finish();
            self.emit(stream, rest);
        }
        self.input.abandon(Error::Ended);
        exit.changes = self
            .undo
            .end(&self.tools.registry, &self.record.header, self.daemon_is_stopping)
            .map(Box::new);
        // Before anyone hears of the exit, who may then use the id again at once.
        let (record, door) = (&mut self.record, &mut self.door);
        let recorded = self.tools.registry.end(record, door, &exit, self.processes.any_left());
        self.check_record(recorded);
        for (call, selection) in self.followers.take_awaiting_end() {
            self.follow(call, Wanted::Snapshot(selection));
        }
        self.followers.advance(&self.record);
        audit::ended(&self.record.header, &exit);
    }

    fn save(&mut self) {
        let saved = self.tools.registry.save(&self.record);
        self.check_record(saved);
    }

    fn check_record(&mut self, result: io::Result<()>) {
        if let Err(error) = result
            && !std::mem::replace(&mut self.record_has_failed, true)
        {
            tracing::warn!(id = self.record.header.id, "cannot keep all of a job: {error}");
        }
    }

    /// A call that was routed to a running job may find it ended.
    fn handle(&mut self, request: Request, call: Channel) {
        let ended = self.has_ended();
        match request {
            Request::Follow(Follow { from, .. }) => self.follow(call, Wanted::From(from)),
            Request::Read(Read { at_end: true, selection, .. }) if !ended => {
                self.followers.add_at_end(call, selection)
            }
            Request::Read(Read { selection, .. }) => self.follow(call, Wanted::Snapshot(selection)),
            Request::Signal(Signal { signal, .. }) => {
                let sent = self.processes.signal(signal, &self.tools.child_exits);
                self.settle();
                answer::<Signal>(&call, sent);
            }
            Request::Dispose(Dispose { spare_leftovers, .. }) => {
                answer::<Dispose>(&call, self.dispose(!ended || !spare_leftovers));
            }
            Request::CloseStdin(_) if self.input.state() == StdinState::Closed => {
                answer::<CloseStdin>(&call, Ok(()));
            }
            _ if ended => refuse(&call, Error::Ended),
            Request::Write(Write { data, .. }) => self.input.write(data, call),
            Request::BorrowStdin(_) => self.input.lend(call),
            Request::CloseStdin(_) => {
                let closed = self.input.close();
                self.record.header.stdin = self.input.state();
                self.save();
                answer::<CloseStdin>(&call, closed);
            }
            Request::Resize(Resize { size, .. }) => {
                answer::<Resize>(&call, self.input.resize(size))
            }
            Request::Start(_) | Request::Inspect(_) | Request::List(_) | Request::Count(_) => {}
            Request::ListPorts(_) | Request::ConnectPort(_) => {}
        }
    }

    fn dispose(&mut self, kills: bool) -> Reply<()> {
        if kills && self.processes.any_left() {
            self.processes.signal(libc::SIGKILL, &self.tools.child_exits)?;
        }
        if !self.has_ended() {
            self.followers.dismiss();
        }
        self.settle();
        route::forget(&self.tools.registry, &mut self.record)
    }

    fn follow(&mut self, call: Channel, wanted: Wanted) {
        if call.socket().set_nonblocking(true).is_ok() {
            self.followers.add(call, wanted, &self.record);
        }
    }
}
