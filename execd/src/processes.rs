//! A job's processes: when they are signalled, how the first one ended, and what they used.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use ipc::jobs::{Cause, Exit, JobSpec, Outcome, Usage};
use libc::{SIGCONT, SIGKILL, SIGTERM};
use nix::unistd::Pid;

use crate::cgroup::Cgroup;
use crate::descendants;
use crate::sys::{self, Reaped};

/// A process may change its group just as it is signalled, so SIGKILL is sent until none is left.
const KILL_INTERVAL: Duration = Duration::from_millis(100);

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
}

impl Processes {
    pub fn new(
        leader: Result<Pid, Outcome>,
        cgroup: Option<Cgroup>,
        spec: &JobSpec,
        started: Instant,
    ) -> Self {
        let mut processes = Self {
            leader,
            any_left: true,
            cgroup,
            started,
            usage: Usage::default(),
            timeout_at: spec.timeout.and_then(|timeout| started.checked_add(timeout)),
            timed_out: false,
            grace: spec.grace,
            kill_at: None,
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

    pub fn signal(&mut self, signal: i32) {
        if self.any_left {
            descendants::signal(self.leader.ok(), signal);
        }
        if signal == SIGKILL {
            self.kill_at = Some(Instant::now() + KILL_INTERVAL);
        }
    }

    /// SIGTERM now, and SIGKILL after `grace`.
    pub fn terminate(&mut self, grace: Duration) {
        self.signal(SIGTERM);
        // A stopped process would not see it.
        self.signal(SIGCONT);
        self.kill_at =
            [self.kill_at, Instant::now().checked_add(grace)].into_iter().flatten().min();
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.timeout_at, self.kill_at].into_iter().flatten().min().filter(|_| self.any_left)
    }

    pub fn meet_deadline(&mut self) {
        let now = Instant::now();
        if self.timeout_at.take_if(|at| *at <= now).is_some() && self.any_left {
            self.timed_out = true;
            self.terminate(self.grace);
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            self.signal(SIGKILL);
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
        Exit { outcome, cause, usage }
    }
}
