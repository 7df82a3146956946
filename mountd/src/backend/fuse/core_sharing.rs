//! Sparing a busy command the wait for a sleeping core, which costs more than most requests do.
//!
//! When one command makes requests in quick succession, the supervisor is told, and moves the
//! serving thread to that command's core.

use std::time::Instant;

use ipc::Fd;
use ipc::burst::{Burst, REPORT_INTERVAL};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

/// In one interval. With fewer, the command spends its time elsewhere.
const MIN_REQUESTS: u32 = 12;

pub struct CoreSharing {
    supervisor: Option<Fd>,
    command: Option<Pid>,
    since: Instant,
    requests: u32,
    is_reported: bool,
}

impl CoreSharing {
    pub fn new(supervisor: Option<Fd>) -> Self {
        Self { supervisor, command: None, since: Instant::now(), requests: 0, is_reported: false }
    }

    /// Returns whether the thread is likely to be on the command's core.
    pub fn note_request(&mut self, command: u32) -> bool {
        self.count_request(command);
        self.is_reported
    }

    /// The kernel's own requests have no command.
    fn count_request(&mut self, command: u32) {
        let Some(supervisor) = &self.supervisor else { return };
        let Some(command) = Pid::from_raw(command.cast_signed()) else { return };
        let (now, is_same) = (Instant::now(), self.command.replace(command) == Some(command));
        self.requests += 1;
        let lasted = now - self.since;
        if is_same && lasted < REPORT_INTERVAL {
            return;
        }
        let is_burst = is_same && self.requests >= MIN_REQUESTS && lasted < 2 * REPORT_INTERVAL;
        (self.since, self.requests, self.is_reported) = (now, 0, false);
        if is_burst {
            let sent = Burst { server: rustix::thread::gettid(), command }.send(supervisor);
            self.is_reported = sent.is_ok();
            self.supervisor.take_if(|_| sent.is_err_and(|errno| errno != Errno::AGAIN));
        }
    }

    /// For a request that is better served beside the command than in turns with it.
    pub fn end_burst(&mut self) {
        self.command = None;
    }
}

/// For other threads: a shared core looks idle to the kernel, which then wakes them there.
pub fn leave_core() -> rustix::io::Result<()> {
    let allowed = sched_getaffinity(Some(rustix::process::getpid()))?;
    let mut others = allowed;
    others.unset(sched_getcpu());
    sched_setaffinity(None, &others)?;
    sched_setaffinity(None, &allowed)
}
