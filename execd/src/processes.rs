//! A job's processes: when they are signalled, how the first one ended, and what they used.

use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use ipc::jobs::{Cause, Error, Exit, Outcome, Reply, Usage};
use libc::{SIGCONT, SIGKILL, SIGTERM};
use nix::sys::signalfd::SignalFd;
use nix::unistd::{Pid, getpid};
use rustix::event::{PollFd, PollFlags};

use crate::cgroup::Cgroup;
use crate::descendants::{self, Refused};
use crate::sys::{self, Reaped};

/// How long a kill waits for the processes to go. One that is stuck in the kernel takes longer.
const KILL_PATIENCE: Duration = Duration::from_secs(1);
/// Between rounds of SIGKILL, unless a child ends first: during that wait, and after it.
const KILL_INTERVALS: [Duration; 2] = [Duration::from_millis(5), Duration::from_secs(1)];

pub struct Processes {
    /// The first process while it runs, then how it ended.
    leader: Result<Pid, Outcome>,
    any_left: bool,
    cgroup: Option<Cgroup>,
    started: Instant,
    usage: Usage,
    timeout_at: Option<Instant>,
    timed_out: bool,
    grace: Duration,
    kill_at: Option<Instant>,
    is_being_killed: bool,
}

impl Processes {
    pub fn new(
        leader: Result<Pid, Outcome>,
        cgroup: Option<Cgroup>,
        started: Instant,
        timeout: Option<Duration>,
        grace: Duration,
    ) -> Self {
        let mut processes = Self {
            leader,
            any_left: true,
            cgroup,
            started,
            usage: Usage::default(),
            timeout_at: timeout.and_then(|timeout| started.checked_add(timeout)),
            timed_out: false,
            grace,
            kill_at: None,
            is_being_killed: false,
        };
        if leader.is_err() {
            // There may never have been a child, and then no SIGCHLD comes.
            processes.reap();
        }
        processes
    }

    pub fn any_left(&self) -> bool {
        self.any_left
    }

    pub fn outcome(&self) -> Option<Outcome> {
        self.leader.err()
    }

    pub fn reap(&mut self) {
        self.any_left = loop {
            match sys::reap() {
                Reaped::Child { pid, status, cpu, peak_memory_bytes } => {
                    self.usage.cpu += cpu;
                    self.usage.peak_memory_bytes =
                        self.usage.peak_memory_bytes.max(peak_memory_bytes);
                    if self.leader == Ok(pid) {
                        let signalled = || Outcome::Signalled(status.signal().unwrap_or(SIGKILL));
                        self.leader = Err(status.code().map_or_else(signalled, Outcome::Exited));
                    }
                }
                Reaped::NoneEnded => break true,
                Reaped::NoChildren => break false,
            }
        };
    }

    pub fn signal(&mut self, signal: i32, child_exits: &SignalFd) -> Reply<()> {
        if !(1..=libc::SIGRTMAX()).contains(&signal) {
            return Err(Error::Invalid(format!("there is no signal {signal}")));
        }
        let sent = match signal {
            _ if !self.any_left => return Err(Error::Ended),
            SIGKILL => self.kill(child_exits),
            _ => descendants::signal(self.leader.ok(), &[signal]),
        };
        sent.map_err(|Refused(pid)| {
            Error::Failed(format!("process {pid} of the job belongs to another user"))
        })
    }

    /// A process may fork and change its group just as it is killed, so this goes on until none is
    /// left.
    fn kill(&mut self, child_exits: &SignalFd) -> Result<(), Refused> {
        let give_up_at = Instant::now() + KILL_PATIENCE;
        while self.any_left && Instant::now() < give_up_at {
            self.kill_once()?;
            let mut ended = [PollFd::new(child_exits, PollFlags::IN)];
            let _ = sys::poll_until(&mut ended, Some(Instant::now() + KILL_INTERVALS[0]));
            let _ = child_exits.read_signal();
            self.reap();
        }
        Ok(())
    }

    fn kill_once(&mut self) -> Result<(), Refused> {
        self.is_being_killed = true;
        self.kill_at = Some(Instant::now() + KILL_INTERVALS[1]);
        // First, or it could see a child die and carry on with its next command.
        let leader = self.leader.map_or(Ok(()), descendants::kill);
        descendants::kill_below(vec![getpid()]).and(leader)
    }

    pub fn memory_alarm(&self) -> Option<BorrowedFd<'_>> {
        self.cgroup.as_ref()?.alarm()
    }

    pub fn heed_memory_alarm(&mut self, child_exits: &SignalFd) {
        if self.cgroup.as_mut().is_some_and(Cgroup::must_be_killed) {
            let _ = self.kill(child_exits);
        }
    }

    /// SIGTERM now, and SIGKILL after `grace`.
    pub fn terminate(&mut self, grace: Duration) {
        // A stopped process would not see the first.
        let _ = descendants::signal(self.leader.ok(), &[SIGTERM, SIGCONT]);
        self.kill_at =
            [self.kill_at, Instant::now().checked_add(grace)].into_iter().flatten().min();
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.timeout_at, self.kill_at].into_iter().flatten().min().filter(|_| self.any_left)
    }

    pub fn meet_deadline(&mut self, child_exits: &SignalFd) {
        let now = Instant::now();
        if self.timeout_at.take_if(|at| *at <= now).is_some() && self.any_left {
            self.timed_out = true;
            self.terminate(self.grace);
        }
        if self.any_left && self.kill_at.is_some_and(|at| at <= now) {
            // What has outlasted one wait is not waited for again.
            let _ = if self.is_being_killed { self.kill_once() } else { self.kill(child_exits) };
        }
    }

    /// Processes that are left live on, unless they are already being terminated.
    pub fn finish(&mut self, outcome: Outcome) -> Exit {
        self.timeout_at = None;
        let cgroup = self.cgroup.as_ref();
        let usage = Usage {
            wall: self.started.elapsed(),
            cpu: cgroup.and_then(Cgroup::cpu_time).unwrap_or(self.usage.cpu),
            peak_memory_bytes: cgroup
                .and_then(Cgroup::peak_memory_bytes)
                .unwrap_or(self.usage.peak_memory_bytes),
        };
        let cause = if self.timed_out {
            Some(Cause::Timeout)
        } else if outcome != Outcome::Exited(0) && cgroup.is_some_and(Cgroup::ran_out_of_memory) {
            Some(Cause::Memory)
        } else {
            None
        };
        Exit { outcome, cause, usage, changes: None }
    }
}
