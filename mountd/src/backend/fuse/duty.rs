//! Which of the serving threads wait for requests.
//!
//! The kernel wakes waiting threads in turn, which would cost a lone command a cold thread for each
//! request. So one thread is on duty, and others join it only while several commands are reading.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ipc::Fd;
use parking_lot::{Condvar, Mutex};

use super::liveness::has_request;

/// A thread leaves when only one command has been reading for this long.
const CALM: Duration = Duration::from_millis(2);
/// Changes are made one at a time, so among many of them more threads would only queue.
const MIN_READS_IN_A_ROW: u32 = 16;
const LONGEST_WAIT: Duration = Duration::from_micros(100);
/// After this many waits in vain, only every `RETRY`th answer is followed by one.
const MAX_MISSES: u32 = 8;
const RETRY: u32 = 16;

pub struct Duty {
    device: Fd,
    roster: Mutex<Roster>,
    call: Condvar,
    misses: AtomicU32,
}

struct Roster {
    on_duty: usize,
    last_reader: u32,
    reads_in_a_row: u32,
    crowded_at: Instant,
}

impl Duty {
    /// All of the `threads` begin on duty.
    pub fn new(device: Fd, threads: usize) -> Self {
        let roster = Roster {
            on_duty: threads,
            last_reader: 0,
            reads_in_a_row: 0,
            crowded_at: Instant::now() - CALM,
        };
        Self { device, roster: Mutex::new(roster), call: Condvar::new(), misses: 0.into() }
    }

    pub fn note_change(&self) {
        self.roster.lock().reads_in_a_row = 0;
    }

    /// For a request that changes nothing. Returns whether other threads are on duty.
    pub fn note_reader(&self, command: u32) -> bool {
        let mut roster = self.roster.lock();
        let is_another = std::mem::replace(&mut roster.last_reader, command) != command;
        roster.reads_in_a_row = roster.reads_in_a_row.saturating_add(1);
        if is_another
            && roster.reads_in_a_row >= MIN_READS_IN_A_ROW
            && (roster.on_duty > 1 || has_request(&self.device))
        {
            roster.crowded_at = Instant::now();
            roster.on_duty += usize::from(self.call.notify_one());
        }
        roster.on_duty > 1
    }

    /// Call after an answer. Returns when this thread is needed, and whether it is alone then.
    pub fn rest(&self) -> bool {
        let mut roster = self.roster.lock();
        if roster.on_duty > 1 && roster.crowded_at.elapsed() >= CALM {
            roster.on_duty -= 1;
            self.call.wait(&mut roster);
        }
        roster.on_duty == 1
    }

    /// Stays awake for a moment, if the next request is likely to follow at once.
    pub fn linger(&self) {
        let misses = self.misses.load(Relaxed);
        let is_worth_it =
            store::cores() > 1 && (misses < MAX_MISSES || misses.is_multiple_of(RETRY));
        let is_hit = is_worth_it && self.request_arrives();
        self.misses.store(if is_hit { 0 } else { misses.wrapping_add(1) }, Relaxed);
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
