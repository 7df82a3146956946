//! One worker's place in the daemon, which a succession of processes fills.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use ipc::Fd;
use ipc::config::{Config, User};
use ipc::confine::Protection;
use ipc::control::{Order, Report, WorkerStatus};
use nix::sys::signal::Signal;
use rustix::fs::inotify::{self, CreateFlags};
use rustix::process::{Pid, WaitStatus};

use crate::backoff::{Backoff, CRASH_LOOP_LENGTH};
use crate::log::{Log, Pipe};
use crate::process::Process;
use crate::spec::Spec;
use crate::{core_sharing, users};

/// Starting may include finishing a large push.
const TIMEOUTS_TO_START: u32 = 6;
const DYING_CHECK_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// No process until this time.
    Waiting(Instant),
    Confining,
    /// Waiting for its configuration.
    Confined,
    Starting,
    Ready,
    /// Killed or hung up, and not yet reaped.
    Dying,
    Stopped,
}

pub struct Worker {
    pub spec: Spec,
    pub phase: Phase,
    /// Of the last process that became ready.
    pub status: Option<WorkerStatus>,
    process: Option<Process>,
    life: Life,
    output: Pipe,
    starts: u32,
    backoff: Backoff,
    stopping: bool,
}

/// What is known of the current process.
#[derive(Default)]
struct Life {
    protections: Vec<Protection>,
    ready_at: Option<Instant>,
    served: Option<Duration>,
    unanswered_beats: u32,
    /// A worker may leave any of them unanswered, and may answer each only once.
    open_pings: u64,
    /// As of the last beat that it left unanswered.
    waits_for_disk: bool,
    /// Why the supervisor killed it.
    offence: Option<String>,
}

impl Worker {
    pub fn new(spec: Spec, log: &Log) -> io::Result<Self> {
        Ok(Self {
            output: Pipe::new(spec.role().name(), log)?,
            spec,
            phase: Phase::Waiting(Instant::now()),
            status: None,
            process: None,
            life: Life::default(),
            starts: 0,
            backoff: Backoff::default(),
            stopping: false,
        })
    }

    pub fn name(&self) -> &'static str {
        self.spec.role().name()
    }

    pub fn pid(&self) -> Option<Pid> {
        self.process.as_ref().map(|process| process.pid)
    }

    /// Readable when [`Self::advance`] has something to do.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let of_process = self.process.iter().flat_map(|process| {
            let control = process.control.as_ref().map(AsFd::as_fd);
            control.into_iter().chain(process.tripwire.as_ref().map(AsFd::as_fd))
        });
        of_process.chain([self.output.as_fd()])
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        match self.phase {
            Phase::Waiting(until) => Some(until),
            Phase::Dying => Some(now + DYING_CHECK_INTERVAL),
            _ => None,
        }
    }

    /// Does whatever is due. An error ends the daemon.
    pub fn advance(&mut self, now: Instant) -> anyhow::Result<()> {
        self.output.relay();
        self.read_reports(now)?;
        if let Some(process) = &mut self.process {
            if process.has_tripped() {
                process.kill();
                self.phase = Phase::Dying;
            }
            if self.phase == Phase::Dying && process.is_stuck(now) {
                self.died(None, now)?;
            }
        }
        if matches!(self.phase, Phase::Waiting(until) if until <= now) {
            self.start(now)?;
        }
        Ok(())
    }

    fn start(&mut self, now: Instant) -> anyhow::Result<()> {
        self.life = Life::default();
        self.starts += 1;
        match Process::spawn(&self.spec, self.output.writer()) {
            Ok(process) => (self.process, self.phase) = (Some(process), Phase::Confining),
            Err(error) => {
                self.plan_restart(&format!("could not be started: {error}"), false, now)?
            }
        }
        Ok(())
    }

    fn read_reports(&mut self, now: Instant) -> anyhow::Result<()> {
        while let Some(control) = self.process.as_mut().and_then(|p| p.control.as_mut()) {
            let received = match self.phase {
                Phase::Confining => control.recv().map(|protections| {
                    (self.life.protections, self.phase) = (protections, Phase::Confined);
                    None
                }),
                _ => control.recv().map(Some),
            };
            match received {
                Ok(None) => {}
                Ok(Some(Report::Fatal(reason))) => bail!("{}: {reason}", self.name()),
                Ok(Some(Report::Ready)) if self.phase == Phase::Starting => self.became_ready(now),
                Ok(Some(Report::Pong))
                    if self.phase == Phase::Ready && self.life.open_pings > 0 =>
                {
                    self.life.open_pings -= 1;
                    (self.life.unanswered_beats, self.life.waits_for_disk) = (0, false);
                    self.life.served = self.life.ready_at.map(|since| now - since);
                }
                Ok(Some(Report::StopRequested))
                    if matches!(self.spec.config, Config::JobRpcd { .. }) =>
                {
                    nix::sys::signal::raise(Signal::SIGTERM)?
                }
                Ok(Some(report)) => self.kill(format!("sent {report:?} out of turn")),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => self.lost_contact(&error),
            }
        }
        Ok(())
    }

    fn became_ready(&mut self, now: Instant) {
        self.phase = Phase::Ready;
        (self.life.ready_at, self.life.served) = (Some(now), Some(Duration::ZERO));
        (self.life.unanswered_beats, self.life.waits_for_disk) = (0, false);
        let (status, first) = (self.current_status(), self.status.is_none());
        if first {
            let names: Vec<_> = status.protections.iter().map(|active| active.name()).collect();
            let (name, pid, uid) = (&status.name, status.pid, status.uid);
            tracing::info!("{name} is ready: pid={pid} uid={uid} protections={}", names.join(","));
        } else {
            tracing::info!("{} is ready again: pid={}", status.name, status.pid);
        }
        self.status = Some(status);
    }

    pub fn current_status(&self) -> WorkerStatus {
        let identity = self.spec.confinement.identity.as_ref();
        WorkerStatus {
            name: self.name().to_owned(),
            pid: Pid::as_raw(self.pid()).unsigned_abs(),
            uid: identity.map_or_else(|| rustix::process::geteuid().as_raw(), |own| own.own_uid),
            restarts: self.starts - 1,
            protections: self.life.protections.clone(),
        }
    }

    /// Hands a confined worker its configuration.
    pub fn configure(&mut self) {
        let Some(process) = &self.process else { return };
        if let Config::Mountd(config) = &mut self.spec.config {
            config.first_start = self.starts == 1;
            config.bursts =
                config.fuse.as_ref().and_then(|_| core_sharing::offer(process.pid).ok());
            let identity = self.spec.confinement.identity.as_ref();
            config.inotify = identity.and_then(|identity| inotify_of(identity.own_uid).ok());
        }
        self.phase = Phase::Starting;
        let sent = process.send_large(&self.spec.config);
        if let Config::Mountd(config) = &mut self.spec.config {
            // Its watches end with this mountd.
            config.inotify = None;
        }
        if let Err(error) = sent {
            self.lost_contact(&error);
        }
    }

    pub fn order(&mut self, order: &Order) {
        if let Some(Err(error)) = self.process.as_ref().map(|process| process.send(order)) {
            self.lost_contact(&error);
        }
    }

    /// Whether it answered the last ping.
    pub fn is_responsive(&self) -> bool {
        self.phase == Phase::Ready && self.life.unanswered_beats == 0
    }

    pub fn waits_for_disk(&self) -> bool {
        self.life.waits_for_disk && self.process.is_some()
    }

    /// Beats are counted, not timed, so that a paused machine does not look like a hang. One at
    /// which the worker waits for the disk is not counted: a successor would have to wait too.
    pub fn beat(&mut self, beats_per_timeout: u32) {
        let (limit, offence) = match self.phase {
            Phase::Ready => (beats_per_timeout, "stopped answering heartbeats"),
            Phase::Confining | Phase::Starting => {
                (TIMEOUTS_TO_START * beats_per_timeout, "took too long to start")
            }
            _ => return,
        };
        let Some(process) = &self.process else { return };
        let was_waiting = self.life.waits_for_disk;
        self.life.waits_for_disk = self.life.unanswered_beats > 0 && process.waits_for_disk();
        if !self.life.waits_for_disk {
            self.life.unanswered_beats += 1;
        } else if !was_waiting {
            tracing::warn!("{} is waiting for the disk", self.name());
        }
        if self.life.unanswered_beats > limit {
            self.kill(offence.to_owned());
        } else if self.phase == Phase::Ready && process.keeps_up_with_orders() {
            self.life.open_pings += 1;
            self.order(&Order::Ping);
        }
    }

    /// A worker that hangs up is on its way out, and is left to say why and set its exit status.
    fn lost_contact(&mut self, error: &io::Error) {
        use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
        if !matches!(error.kind(), UnexpectedEof | BrokenPipe | ConnectionReset) {
            self.kill(format!("broke its control channel ({error})"));
        } else if let Some(process) = &mut self.process {
            process.control = None;
        }
    }

    pub fn kill(&mut self, offence: String) {
        if let Some(process) = &mut self.process {
            process.kill();
            self.life.offence.get_or_insert(offence);
            self.phase = Phase::Dying;
        }
    }

    /// From now on, the worker is not replaced.
    pub fn retire(&mut self) {
        self.stopping = true;
        match self.phase {
            Phase::Waiting(_) => self.phase = Phase::Stopped,
            Phase::Confining | Phase::Confined => self.kill("was not needed".to_owned()),
            _ => self.order(&Order::Stop),
        }
    }

    /// `status` is `None` for a process that cannot be reaped yet.
    pub fn died(&mut self, status: Option<WaitStatus>, now: Instant) -> anyhow::Result<()> {
        self.output.relay_unfinished();
        let reported = self.read_reports(now);
        let pid = Pid::as_raw(self.process.take().map(|process| process.pid));
        if self.stopping || reported.is_err() {
            self.phase = Phase::Stopped;
            return reported;
        }
        let signal = status.and_then(WaitStatus::terminating_signal).map(Signal::try_from);
        let how = match (&self.life.offence, signal, status.and_then(WaitStatus::exit_status)) {
            (Some(offence), ..) => format!("{offence} and was killed"),
            (_, Some(Ok(signal)), _) => format!("was killed by {signal}"),
            (_, _, Some(code)) => format!("exited with status {code}"),
            _ => "died, with a status that is not known yet".to_owned(),
        };
        let sent = matches!(signal, Some(Ok(Signal::SIGKILL | Signal::SIGTERM)));
        self.plan_restart(&format!("(pid {pid}) {how}"), sent && self.life.offence.is_none(), now)
    }

    fn plan_restart(&mut self, how: &str, from_outside: bool, now: Instant) -> anyhow::Result<()> {
        let name = self.name();
        self.phase = Phase::Stopped;
        if self.status.is_none() {
            bail!("{name} {how} before it was ready");
        }
        let delay =
            self.backoff.after_death(self.life.served, from_outside).with_context(|| {
                format!("{name} {how}: giving up on a crash loop of {CRASH_LOOP_LENGTH} failures")
            })?;
        tracing::error!("{name} {how}; restart {} in {} ms", self.starts, delay.as_millis());
        self.phase = Phase::Waiting(now + delay);
        Ok(())
    }
}

/// The kernel charges an instance and its watches to the effective uid that made it.
fn inotify_of(uid: u32) -> rustix::io::Result<Fd> {
    let make = || inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map(Fd::new);
    users::as_user(Some(&User { uid, gid: 0, groups: Vec::new() }), make)?
}
