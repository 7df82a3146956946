//! A keeper's loop over one job, from its start until its last process and follower have gone.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use ipc::Channel;
use ipc::jobs::{
    Error, Info, JobSpec, MAX_NAME_BYTES, Outcome, Position, Program, Reply, Request, Stdin,
    StdinState,
};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::MemfdFlags;

use crate::calls::{self, Handover, answer, refuse};
use crate::cgroup::Cgroup;
use crate::followers::{Followers, Wanted};
use crate::input::Input;
use crate::keeper::Keeper;
use crate::launch::{Ends, Failure};
use crate::log::{Extent, Log, STREAMS, Stream};
use crate::output::{MAX_READ_BYTES, Output};
use crate::processes::Processes;
use crate::sys;

/// Between SIGTERM and SIGKILL when the daemon stops.
const STOP_GRACE: Duration = Duration::from_millis(500);
/// Of a command, in its [`Info`].
const SUMMARY_BYTES: usize = 1024;

struct Job<'a> {
    keeper: &'a Keeper<'a>,
    info: Info,
    retention: Duration,
    until_outputs_close: bool,
    log: Log,
    listener: Option<UnixListener>,
    processes: Processes,
    input: Input,
    outputs: [Output; 2],
    followers: Followers,
    daemon_is_stopping: bool,
    log_has_failed: bool,
}

/// Starts the job, with `call` as its first follower, and sees it through.
pub fn run(keeper: &Keeper<'_>, spec: JobSpec, call: Channel) -> io::Result<()> {
    let (cgroup, file, listener) = match reserve(keeper, &spec) {
        Ok(reserved) => reserved,
        Err(error) => {
            refuse(&call, error);
            return Ok(());
        }
    };
    let (started, started_at) = (Instant::now(), SystemTime::now());
    let (leader, ends, failure) = match keeper.launcher.launch(&spec, cgroup.as_ref()) {
        Ok((pid, ends)) => (Ok(pid), ends, None),
        Err(failure) => {
            (Err(Outcome::NotStarted(failure.errno as i32)), Ends::default(), Some(failure))
        }
    };

    let processes = Processes::new(leader, cgroup, &spec, started);
    let terminal = matches!(spec.stdin, Stdin::Terminal(_));
    let input = Input::new(ends.input, spec.stdin);
    let own_cap = spec.retention.bytes_per_stream;
    let extent = Extent::empty(own_cap.unwrap_or(keeper.config.log_max_bytes), own_cap.is_some());
    let mut job = Job {
        keeper,
        info: Info {
            id: spec.id,
            label: spec.label,
            program: summarise(&spec.program),
            pid: leader.ok().map(|pid| pid.as_raw() as u32),
            started_at,
            terminal,
            stdin: input.state(),
            last_seq: 0,
            stdout_bytes: 0,
            stderr_bytes: 0,
            exit: None,
        },
        retention: spec.retention.after_end,
        until_outputs_close: spec.until_outputs_close,
        log: Log::new(file, extent),
        listener,
        processes,
        input,
        outputs: ends.outputs.map(|source| Output::new(source, spec.text)),
        followers: Followers::default(),
        daemon_is_stopping: false,
        log_has_failed: false,
    };
    job.save();
    job.follow(call, Wanted::From(Position::After(0)));
    if let Some(Failure { reason, is_about_cwd, .. }) = failure {
        let reason = &reason[..reason.floor_char_boundary(MAX_READ_BYTES)];
        job.emit(Stream::Stderr, format!("spawn failed: {reason}\n").into());
        if is_about_cwd && !spec.retention.without_cwd {
            job.retention = Duration::ZERO;
        }
    }
    job.serve()
}

fn reserve(
    keeper: &Keeper<'_>,
    spec: &JobSpec,
) -> Reply<(Option<Cgroup>, File, Option<UnixListener>)> {
    if spec.id.len().max(spec.label.as_ref().map_or(0, String::len)) > MAX_NAME_BYTES {
        return Err(Error::Invalid(format!("an id may have at most {MAX_NAME_BYTES} bytes")));
    }
    if spec.id.is_empty() {
        return Err(Error::Invalid("an id may not be empty".into()));
    }
    let cgroup = Cgroup::create(keeper.config, spec.limits)?;
    let failed = |error: io::Error| Error::Failed(format!("cannot create the job's log: {error}"));
    match keeper.registry.claim(&spec.id) {
        Ok(Some((file, listener))) => Ok((cgroup, file, Some(listener))),
        Ok(None) => Err(Error::Busy),
        // The command may be the one that frees space.
        Err(error) if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) => {
            tracing::warn!("job {:?} runs, but cannot be found by its id: {error}", spec.id);
            let file = rustix::fs::memfd_create("log", MemfdFlags::CLOEXEC);
            Ok((cgroup, file.map_err(|errno| failed(errno.into()))?.into(), None))
        }
        Err(error) => Err(failed(error)),
    }
}

fn summarise(program: &Program) -> Program {
    let mut room = SUMMARY_BYTES;
    let mut fit = |text: &String| {
        let kept = (room > 0).then(|| text[..text.floor_char_boundary(room)].to_owned());
        room = room.saturating_sub(text.len() + 1);
        kept
    };
    match program {
        Program::Shell(source) => Program::Shell(fit(source).unwrap_or_default()),
        Program::Argv(words) => Program::Argv(words.iter().map_while(fit).collect()),
    }
}

impl Job<'_> {
    fn serve(&mut self) -> io::Result<()> {
        loop {
            self.input.advance();
            self.followers.advance(&self.log, &self.info);
            if let Some(outcome) = self.due_outcome() {
                self.end(outcome);
                for call in self.followers.take_awaiting_end() {
                    self.follow(call, Wanted::Snapshot);
                }
                self.followers.advance(&self.log, &self.info);
            }
            let is_over = self.has_ended() && self.followers.is_empty();
            if !self.processes.any_left() && (is_over || self.daemon_is_stopping) {
                return Ok(());
            }
            self.wait_and_act()?;
        }
    }

    fn has_ended(&self) -> bool {
        self.info.exit.is_some()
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
        let lifeline = self.keeper.config.lifeline.as_ref().filter(|_| !self.daemon_is_stopping);
        let sources = [
            (Some(self.keeper.child_exits.as_fd()), PollFlags::IN),
            (lifeline.map(AsFd::as_fd), PollFlags::IN),
            (self.listener.as_ref().map(AsFd::as_fd), PollFlags::IN),
            (self.input.blocked_sink(), PollFlags::OUT),
            (self.outputs[0].source().filter(|_| reads), PollFlags::IN),
            (self.outputs[1].source().filter(|_| reads), PollFlags::IN),
        ];
        let present =
            sources.iter().filter_map(|(fd, flags)| Some(PollFd::from_borrowed_fd((*fd)?, *flags)));
        let mut fds: Vec<_> = present.chain(self.followers.poll_fds()).collect();
        sys::poll_until(&mut fds, self.processes.deadline())?;
        let mut events = fds.iter().map(PollFd::revents);
        let [child, lifeline, listener, input, stdout, stderr] =
            sources.map(|(fd, _)| fd.and_then(|_| events.next()).unwrap_or(PollFlags::empty()));
        let follower_events: Vec<_> = events.collect();

        self.followers.drop_departed(&follower_events);
        if !child.is_empty() {
            self.keeper.child_exits.read_signal()?;
            self.processes.reap();
        }
        if input.contains(PollFlags::HUP) {
            self.input.abandon(Error::StdinClosed);
        }
        // Both are read in one round, so that neither can starve the other.
        self.followers.begin_round(false);
        for (stream, events) in STREAMS.into_iter().zip([stdout, stderr]) {
            if !events.is_empty() {
                self.read(stream);
            }
        }
        if !lifeline.is_empty() {
            self.daemon_is_stopping = true;
            self.processes.terminate(STOP_GRACE);
        }
        if !listener.is_empty() {
            match self.accept() {
                Ok((request, call)) => self.handle(request, call),
                Err(error) => {
                    tracing::debug!("a call for job {:?} was lost: {error}", self.info.id)
                }
            }
        }
        if self.due_outcome().is_none() {
            self.processes.meet_deadline();
        }
        Ok(())
    }

    /// Returns how many bytes there were. What background processes write after the end is dropped.
    fn read(&mut self, stream: Stream) -> usize {
        // An event that is larger than the log would leave nothing of the tail.
        let limit = self.log.cap().min(MAX_READ_BYTES as u64) as usize;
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
        self.info.last_seq += 1;
        match stream {
            Stream::Stdout => self.info.stdout_bytes += output.len() as u64,
            Stream::Stderr => self.info.stderr_bytes += output.len() as u64,
        }
        let logged = self.log.append(self.info.last_seq, stream, &output);
        self.check_log(logged);
        self.followers.offer(self.info.last_seq, stream, output, &self.log);
    }

    fn end(&mut self, outcome: Outcome) {
        let exit = self.processes.finish(outcome);
        self.followers.begin_round(true);
        for stream in STREAMS {
            // A background process may go on writing, so this stops at what is there now.
            let mut backlog = self.outputs[stream as usize].backlog(self.info.terminal);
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
        self.info.last_seq += 1;
        self.info.exit = Some(exit);
        if self.retention.is_zero() {
            let forgotten = self.keeper.registry.forget(&self.info.id, &self.log);
            return self.check_log(forgotten);
        }
        // Whoever hears of the exit may use the id again at once.
        self.save();
    }

    fn save(&mut self) {
        let saved = self.keeper.registry.save(&self.info, &self.log, self.retention);
        self.check_log(saved);
    }

    fn check_log(&mut self, result: io::Result<()>) {
        if let Err(error) = result
            && !std::mem::replace(&mut self.log_has_failed, true)
        {
            tracing::warn!("the output of job {:?} cannot be replayed: {error}", self.info.id);
        }
    }

    fn accept(&self) -> io::Result<(Request, Channel)> {
        let listener = self.listener.as_ref().ok_or(ErrorKind::NotConnected)?;
        let mut router = Channel::new(listener.accept()?.0);
        let Handover { caller, request } = router.recv()?;
        router.send(&())?;
        Ok((request, Channel::new(caller.into_owned()?)))
    }

    fn handle(&mut self, request: Request, call: Channel) {
        let ended = self.has_ended();
        let reply = match request {
            Request::Follow { from, .. } => return self.follow(call, Wanted::From(from)),
            Request::Read { at_end: true, .. } if !ended => return self.followers.add_at_end(call),
            Request::Read { .. } => return self.follow(call, Wanted::Snapshot),
            Request::Inspect { .. } => return answer(&call, Ok(&self.info)),
            Request::Signal { signal, after_end, .. } => self.signal(signal, !ended || after_end),
            Request::Dispose { id } => {
                if !ended {
                    self.processes.signal(libc::SIGKILL);
                    self.followers.dismiss();
                }
                calls::dispose(&self.keeper.registry, &id, &self.log)
            }
            Request::CloseStdin { .. } if self.info.stdin == StdinState::Closed => Ok(()),
            _ if ended => Err(Error::Ended),
            Request::Write { data, .. } => return self.input.write(data, call),
            Request::CloseStdin { .. } => self.input.close(),
            Request::Resize { size, .. } => self.input.resize(size),
            Request::Start(_) | Request::List => return,
        };
        self.info.stdin = self.input.state();
        answer(&call, reply);
    }

    fn signal(&mut self, signal: i32, applies: bool) -> Reply<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Err(Error::Invalid(format!("there is no signal {signal}")));
        }
        if applies {
            self.processes.signal(signal);
        }
        Ok(())
    }

    fn follow(&mut self, call: Channel, wanted: Wanted) {
        if call.socket().set_nonblocking(true).is_ok() {
            self.followers.add(call, wanted, &self.log, &self.info);
        }
    }
}
