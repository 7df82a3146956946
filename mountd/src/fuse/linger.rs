//! Stays awake for a moment after an answer, when the next request is likely to follow at once.
//!
//! Waking a sleeping core costs more than most requests do, and a busy command waits for it on
//! every one of them.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use fuser::Request;
use ipc::Fd;
use parking_lot::{Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::arena::Cell;
use super::fs::Fs;

const LONGEST_WAIT: Duration = Duration::from_micros(100);
/// After this many waits in vain, only every `RETRY`th answer is followed by one.
const MAX_MISSES: u32 = 8;
const RETRY: u32 = 16;

pub struct Linger {
    device: Fd,
    /// On one core, the command cannot run while this waits for it.
    has_spare_core: bool,
    misses: AtomicU32,
}

impl Linger {
    pub fn new(device: Fd) -> Self {
        let has_spare_core =
            rustix::thread::sched_getaffinity(None).is_ok_and(|cores| cores.count() > 1);
        Self { device, has_spare_core, misses: AtomicU32::new(0) }
    }

    fn until_next_request(&self) {
        let misses = self.misses.load(Ordering::Relaxed);
        let is_worth_it =
            self.has_spare_core && (misses < MAX_MISSES || misses.is_multiple_of(RETRY));
        let misses = if is_worth_it && self.request_arrives() { 0 } else { misses.wrapping_add(1) };
        self.misses.store(misses, Ordering::Relaxed);
    }

    fn request_arrives(&self) -> bool {
        let began = Instant::now();
        while began.elapsed() < LONGEST_WAIT {
            let device = &mut [PollFd::new(&self.device, PollFlags::IN)];
            if rustix::event::poll(device, Some(&Timespec::default())) != Ok(0) {
                return true;
            }
            // The command may be waiting for this very core.
            rustix::thread::sched_yield();
        }
        false
    }
}

/// The filesystem, locked for one request. Drop it after the answer.
pub struct Entered<'a> {
    fs: MutexGuard<'a, Fs>,
    _then: Option<Lingering<'a>>,
}

impl<'a> Entered<'a> {
    pub fn new(fs: &'a Mutex<Fs>, linger: &'a Linger, request: &Request) -> Self {
        let mut fs = fs.lock();
        fs.requests += 1;
        fs.bursts.note(request.pid());
        fs.nodes.arena.set(Cell::LatestRequest, request.request_id().0);
        let _then = (!fs.bursts.shares_core()).then(|| Lingering(linger));
        Self { fs, _then }
    }
}

struct Lingering<'a>(&'a Linger);

impl Drop for Lingering<'_> {
    fn drop(&mut self) {
        self.0.until_next_request();
    }
}

impl Deref for Entered<'_> {
    type Target = Fs;

    fn deref(&self) -> &Fs {
        &self.fs
    }
}

impl DerefMut for Entered<'_> {
    fn deref_mut(&mut self) -> &mut Fs {
        &mut self.fs
    }
}
