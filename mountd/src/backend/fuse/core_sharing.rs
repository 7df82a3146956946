//! Sparing a busy command the wait for a sleeping core, which costs more than most requests do.
//!
//! When one command makes requests in quick succession, the supervisor is told, and moves the
//! serving thread to that command's core. Otherwise the thread stays awake for a moment after an
//! answer, if the next request is likely to follow at once.

use std::time::{Duration, Instant};

use ipc::Fd;
use ipc::burst::{Burst, REPORT_INTERVAL};
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{sched_getaffinity, sched_getcpu, sched_setaffinity};

use super::liveness::has_request;

/// In one interval. With fewer, the command spends its time elsewhere.
const MIN_REQUESTS: u32 = 12;
const LONGEST_WAIT: Duration = Duration::from_micros(100);
/// After this many waits in vain, only every `RETRY`th answer is followed by one.
const MAX_MISSES: u32 = 8;
const RETRY: u32 = 16;

/// For the serving thread alone.
pub struct CoreSharing {
    supervisor: Option<Fd>,
    command: Option<Pid>,
    since: Instant,
    requests: u32,
    /// The serving thread is then likely to be on the command's core.
    is_reported: bool,
    device: Fd,
    /// On one core, the command cannot run while this waits for it.
    has_spare_core: bool,
    misses: u32,
}

impl CoreSharing {
    pub fn new(device: Fd, supervisor: Option<Fd>) -> Self {
        let has_spare_core = sched_getaffinity(None).is_ok_and(|cores| cores.count() > 1);
        let (since, (command, requests, is_reported, misses)) =
            (Instant::now(), Default::default());
        Self { supervisor, command, since, requests, is_reported, device, has_spare_core, misses }
    }

    /// The kernel's own requests have no command.
    pub fn note_request(&mut self, command: u32) {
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

    /// Call after an answer.
    pub fn linger(&mut self) {
        if !self.is_reported {
            let is_worth_it = self.has_spare_core
                && (self.misses < MAX_MISSES || self.misses.is_multiple_of(RETRY));
            let is_hit = is_worth_it && self.request_arrives();
            self.misses = if is_hit { 0 } else { self.misses.wrapping_add(1) };
        }
    }

    fn request_arrives(&self) -> bool {
        let began = Instant::now();
        while began.elapsed() < LONGEST_WAIT {
            if has_request(&self.device) {
                return true;
            }
            // The command may be waiting for this very core.
            rustix::thread::sched_yield();
        }
        false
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
