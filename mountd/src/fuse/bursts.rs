//! Notices when one command makes requests in quick succession, and tells the supervisor, which
//! moves the serving thread to that command's core.

use std::time::Instant;

use ipc::Fd;
use ipc::burst::{Burst, REPORT_INTERVAL};
use rustix::io::Errno;
use rustix::process::Pid;

/// In one interval. With fewer, the command spends its time elsewhere.
const MIN_REQUESTS: u32 = 12;

pub struct Bursts {
    supervisor: Option<Fd>,
    command: Option<Pid>,
    since: Instant,
    requests: u32,
    is_reported: bool,
}

impl Bursts {
    pub fn new(supervisor: Option<Fd>) -> Self {
        Self { supervisor, command: None, since: Instant::now(), requests: 0, is_reported: false }
    }

    /// Call on the serving thread. The kernel's own requests have no command.
    pub fn note(&mut self, command: u32) {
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

    /// Whether the serving thread is likely to be on the command's core.
    pub fn shares_core(&self) -> bool {
        self.is_reported
    }

    /// For a request that is better served beside the command than in turns with it.
    pub fn interrupt(&mut self) {
        self.command = None;
    }
}
