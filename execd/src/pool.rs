//! execd's own loop: it keeps spare keepers and the witness alive, and has old logs swept.
//!
//! It touches neither the mount nor a job, so nothing that a command does can stall it.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use ipc::config::ExecdConfig;
use ipc::control::{Order, Report};
use ipc::{Channel, Fd};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid, getppid};
use rustix::event::{PollFd, PollFlags};
use rustix::net::{RecvFlags, SendFlags};

use crate::registry::Registry;
use crate::sys::{self, Reaped};
use crate::{calls, identity, keeper, witness};

/// With two, jobs that follow one another cause no fork.
const MAX_SPARES: usize = 2;
const RETRY_DELAY: Duration = Duration::from_millis(100);
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// A keeper's end of the socket that all keepers share with execd. It is readable when a spare
/// should leave: there are too many, or execd is gone.
pub struct Roster(Fd);

impl Roster {
    pub fn report(&self, spare: bool) {
        let pid = getpid().as_raw();
        let report = if spare { pid } else { -pid };
        let _ = rustix::net::send(&self.0, &report.to_ne_bytes(), SendFlags::NOSIGNAL);
    }

    /// Only one spare gets each dismissal.
    pub fn is_dismissed(&self) -> bool {
        rustix::net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT) != Err(rustix::io::Errno::AGAIN)
    }
}

impl AsFd for Roster {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub struct Pool {
    config: ExecdConfig,
    control: Channel,
    child_exits: SignalFd,
    reports: Fd,
    roster: Roster,
    spares: HashSet<Pid>,
    witness: Option<Pid>,
    sweeper: Option<Pid>,
    sweep_at: Option<Instant>,
    /// No forks until then: one failed, or a child did.
    retry_at: Option<Instant>,
    fork_error: Option<io::Error>,
}

impl Pool {
    pub fn new(config: ExecdConfig, control: Channel) -> io::Result<Self> {
        let (reports, roster) = ipc::link::packet_pair()?;
        Ok(Self {
            config,
            control,
            child_exits: sys::child_exits()?,
            reports,
            roster: Roster(roster),
            spares: HashSet::new(),
            witness: None,
            sweeper: None,
            sweep_at: Some(Instant::now() + SWEEP_INTERVAL),
            retry_at: None,
            fork_error: None,
        })
    }

    pub fn run(mut self) -> anyhow::Result<()> {
        self.control.send(&Report::Ready)?;
        self.control.socket().set_nonblocking(true)?;
        // An order may have been read along with the configuration.
        let mut ready = [true, false, false, false];
        loop {
            let [ordered, reported, child_ended, called] = ready;
            if ordered && !self.obey()? {
                return Ok(());
            }
            if reported || child_ended {
                self.read_reports();
            }
            if std::env::current_dir().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                let reason = format!("{:?} was removed, so no job can start", self.config.jobs_dir);
                return Ok(self.control.send(&Report::Fatal(reason))?);
            }
            if child_ended {
                self.reap()?;
            }
            if let Some(error) = self.fork_error.as_ref().filter(|_| called) {
                calls::serve_without_keeper(&self.config, error);
            }
            if self.retry_at.is_none_or(|at| at <= Instant::now()) {
                self.fork_error = self.fork_missing().err();
                self.retry_at = self.fork_error.is_some().then(|| Instant::now() + RETRY_DELAY);
            }
            ready = self.wait()?;
        }
    }

    fn wait(&self) -> io::Result<[bool; 4]> {
        let unserved = self.fork_error.is_some() && self.spares.is_empty();
        let mut fds = [
            PollFd::new(&self.control, PollFlags::IN),
            PollFd::new(&self.reports, PollFlags::IN),
            PollFd::new(&self.child_exits, PollFlags::IN),
            PollFd::new(&self.config.calls, PollFlags::IN),
        ];
        let watched = if unserved { 4 } else { 3 };
        sys::poll_until(&mut fds[..watched], self.retry_at.or(self.sweep_at))?;
        Ok(fds.map(|fd| !fd.revents().is_empty()))
    }

    /// Returns whether to go on.
    fn obey(&mut self) -> io::Result<bool> {
        loop {
            match self.control.recv() {
                Ok(Order::Ping) => self.control.send(&Report::Pong)?,
                Ok(Order::Stop) => return Ok(false),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    fn read_reports(&mut self) {
        let mut report = [0; 4];
        while rustix::net::recv(&self.reports, &mut report, RecvFlags::DONTWAIT).is_ok() {
            let report = i32::from_ne_bytes(report);
            if report < 0 {
                self.spares.remove(&Pid::from_raw(-report));
                self.sweep_soon();
            } else if self.spares.insert(Pid::from_raw(report)) && self.spares.len() > MAX_SPARES {
                let _ = rustix::net::send(&self.reports, &[0], SendFlags::DONTWAIT);
            }
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        self.child_exits.read_signal()?;
        while let Reaped::Child { pid, status, .. } = sys::reap() {
            // Its last report must not be read after it has been forgotten.
            self.read_reports();
            if self.sweeper.take_if(|sweeper| *sweeper == pid).is_some() {
                if !status.success() {
                    self.sweep_soon();
                }
                continue;
            }
            let was_witness = self.witness.take_if(|witness| *witness == pid).is_some();
            let was_spare = self.spares.remove(&pid);
            if was_witness || !status.success() {
                let name = if was_witness { "the witness" } else { "a keeper" };
                tracing::warn!("{name} (pid {pid}) ended with {status}");
                if was_witness || was_spare {
                    self.retry_at = Some(Instant::now() + RETRY_DELAY);
                }
            }
        }
        Ok(())
    }

    fn sweep_soon(&mut self) {
        self.sweep_at.get_or_insert_with(|| Instant::now() + SWEEP_INTERVAL);
    }

    fn fork_missing(&mut self) -> io::Result<()> {
        if self.spares.is_empty() {
            let serve = || keeper::run(&self.config, &self.roster).map(|()| true);
            self.spares.insert(self.fork(c"computerd-keep", serve)?);
        }
        if let (None, Some(calls)) = (self.witness, &self.config.witness) {
            let execd = getpid();
            self.witness = Some(self.fork(c"computerd-watch", || {
                identity::use_workspace_files();
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                if getppid() == execd {
                    witness::serve(calls.clone(), self.config.mount_point.clone());
                }
                Ok(true)
            })?);
        }
        if self.sweep_at.is_some_and(|at| at <= Instant::now()) {
            if self.sweeper.is_none() {
                self.sweeper = Some(self.fork(c"computerd-sweep", || Registry::open()?.sweep())?);
            }
            self.sweep_at = None;
        }
        Ok(())
    }

    /// The child exits 0 if `work` is complete.
    fn fork(&self, name: &CStr, work: impl FnOnce() -> io::Result<bool>) -> io::Result<Pid> {
        let withheld = [self.control.as_fd(), self.reports.as_fd(), self.child_exits.as_fd()];
        sys::fork(&withheld, || {
            let result = sys::set_title(name).and_then(|()| work());
            let complete = result.inspect_err(|error| tracing::error!("{name:?}: {error}"));
            i32::from(!complete.unwrap_or(false))
        })
    }
}
