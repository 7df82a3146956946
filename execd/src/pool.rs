//! execd's own loop: it keeps spare keepers, the clerk and the witness alive.
//!
//! It touches neither the mount, nor the disk, nor a job, so nothing can stall it.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use ipc::config::ExecdConfig;
use ipc::control::{Order, Report};
use ipc::jobs::Error;
use ipc::{Channel, Fd};
use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid, getppid};
use rustix::event::{PollFd, PollFlags};

use crate::clerk::{self, Errand};
use crate::registry::{Registry, Shelf};
use crate::reply::refuse;
use crate::roster::{self, Reports, Roster};
use crate::sys::{self, Reaped};
use crate::{identity, keeper, witness};

/// With two, jobs that follow one another cause no fork.
const MAX_SPARES: usize = 2;
const MAX_KEEPERS: usize = 4096;
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Pool {
    config: ExecdConfig,
    control: Channel,
    child_exits: SignalFd,
    reports: Reports,
    roster: Roster,
    shelf: Shelf,
    keepers: HashSet<Pid>,
    spares: HashSet<Pid>,
    witness: Option<Pid>,
    /// With a non-blocking channel for errands.
    clerk: Option<(Pid, Channel)>,
    /// No forks until then: one failed, or a child did.
    retry_at: Option<Instant>,
    fork_error: Option<io::Error>,
}

impl Pool {
    pub fn new(config: ExecdConfig, control: Channel) -> io::Result<Self> {
        let (reports, roster) = roster::pair()?;
        Ok(Self {
            shelf: Shelf::new(config.shelf.clone())?,
            config,
            control,
            child_exits: sys::child_exits()?,
            reports,
            roster,
            keepers: HashSet::new(),
            spares: HashSet::new(),
            witness: None,
            clerk: None,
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
            // The kernel answers this from memory.
            if std::env::current_dir().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                let reason = format!("{:?} was removed, so no job can start", self.config.jobs_dir);
                return Ok(self.control.send(&Report::Fatal(reason))?);
            }
            if child_ended {
                self.reap()?;
            }
            if self.retry_at.is_none_or(|at| at <= Instant::now()) {
                self.fork_error = self.fork_missing().err();
                self.retry_at = self.fork_error.is_some().then(|| Instant::now() + RETRY_DELAY);
            }
            if let Some(why) = self.why_no_keeper().filter(|_| called) {
                self.pass_to_clerk(why);
            }
            ready = self.wait()?;
        }
    }

    fn why_no_keeper(&self) -> Option<String> {
        let error = self.fork_error.as_ref().filter(|_| self.spares.is_empty())?;
        Some(format!("cannot create a process: {error}"))
    }

    fn wait(&self) -> io::Result<[bool; 4]> {
        let mut fds = [
            PollFd::new(&self.control, PollFlags::IN),
            PollFd::new(&self.reports, PollFlags::IN),
            PollFd::new(&self.child_exits, PollFlags::IN),
            PollFd::new(&self.config.calls, PollFlags::IN),
        ];
        let watched = if self.why_no_keeper().is_some() { 4 } else { 3 };
        sys::poll_until(&mut fds[..watched], self.retry_at)?;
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

    fn pass_to_clerk(&self, why: String) {
        let Ok(call) = self.config.calls.accept() else { return };
        let errand = |call| Errand::Serve { call: Fd::new(call), why_no_keeper: why.clone() };
        if !call.socket().try_clone().is_ok_and(|call| self.tell_clerk(&errand(call))) {
            refuse(&call, Error::Crowded(why));
        }
    }

    fn tell_clerk(&self, errand: &Errand) -> bool {
        self.clerk.as_ref().is_some_and(|(_, errands)| errands.send(errand).is_ok())
    }

    fn read_reports(&mut self) {
        while let Some((keeper, is_spare)) = self.reports.next() {
            if !is_spare {
                self.spares.remove(&keeper);
            } else if self.spares.insert(keeper) && self.spares.len() > MAX_SPARES {
                self.reports.dismiss_one();
            }
        }
    }

    fn reap(&mut self) -> io::Result<()> {
        self.child_exits.read_signal()?;
        let mut may_have_lost_a_job = false;
        while let Reaped::Child { pid, status, .. } = sys::reap() {
            // Its last report must not be read after it has been forgotten.
            self.read_reports();
            let (was_keeper, was_spare) = (self.keepers.remove(&pid), self.spares.remove(&pid));
            let name = if self.witness.take_if(|witness| *witness == pid).is_some() {
                "the witness"
            } else if self.clerk.take_if(|(clerk, _)| *clerk == pid).is_some() {
                "the clerk"
            } else if status.success() {
                continue;
            } else {
                "a keeper"
            };
            tracing::warn!("{name} (pid {pid}) ended with {status}");
            if was_keeper && !was_spare {
                may_have_lost_a_job = true;
            } else {
                self.retry_at = Some(Instant::now() + RETRY_DELAY);
            }
        }
        if may_have_lost_a_job {
            self.tell_clerk(&Errand::Sweep);
        }
        Ok(())
    }

    /// A failure of one does not keep the others from being tried.
    fn fork_missing(&mut self) -> io::Result<()> {
        self.fork_spare().and(self.fork_clerk()).and(self.fork_witness())
    }

    fn fork_spare(&mut self) -> io::Result<()> {
        if !self.spares.is_empty() {
            return Ok(());
        }
        if self.keepers.len() >= MAX_KEEPERS {
            return Err(io::Error::other(format!("at most {MAX_KEEPERS} jobs may run at once")));
        }
        let work = || keeper::run(&self.config, self.registry()?, &self.roster);
        let keeper = self.fork(c"computerd-keep", self.errands(), work)?;
        self.keepers.insert(keeper);
        self.spares.insert(keeper);
        Ok(())
    }

    fn fork_clerk(&mut self) -> io::Result<()> {
        if self.clerk.is_none() {
            let (ours, theirs) = UnixStream::pair()?;
            ours.set_nonblocking(true)?;
            let work = || clerk::run(&self.registry()?, Channel::new(theirs));
            let pid = self.fork(c"computerd-clerk", Some(ours.as_fd()), work)?;
            self.clerk = Some((pid, Channel::new(ours)));
        }
        Ok(())
    }

    fn fork_witness(&mut self) -> io::Result<()> {
        if let (None, Some(calls)) = (self.witness, &self.config.witness) {
            let execd = getpid();
            self.witness = Some(self.fork(c"computerd-watch", self.errands(), || {
                identity::use_workspace_files();
                prctl::set_pdeathsig(Signal::SIGKILL)?;
                if getppid() == execd {
                    witness::serve(calls.clone(), self.config.mount_point.clone());
                }
                Ok(())
            })?);
        }
        Ok(())
    }

    /// Only for a child.
    fn registry(&self) -> io::Result<Registry<'_>> {
        Registry::open(&self.shelf, self.config.log_total_bytes)
    }

    fn errands(&self) -> Option<BorrowedFd<'_>> {
        self.clerk.as_ref().map(|(_, errands)| errands.as_fd())
    }

    /// The child does not hold execd's end of any socket, such as that for `errands`.
    fn fork(
        &self,
        name: &CStr,
        errands: Option<BorrowedFd<'_>>,
        work: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<Pid> {
        let own = [self.control.as_fd(), self.reports.as_fd(), self.child_exits.as_fd()];
        sys::fork(&Vec::from_iter(own.into_iter().chain(errands)), || {
            let result = sys::set_title(name).and_then(|()| work());
            i32::from(result.inspect_err(|error| tracing::error!("{name:?}: {error}")).is_err())
        })
    }
}
