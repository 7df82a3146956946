//! A backend that crashes, or fails a change, at a chosen point.

use std::sync::atomic::{AtomicUsize, Ordering};

use ipc::witness::Action;
use rustix::io::{Errno, Result};
use store::tree::{Handle, Stat};
use store::{Backend, Dir, Pause};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Crash,
    Failure,
}

pub struct Faulty {
    fault: Fault,
    /// Counts down at each point where the fault could strike, and is out of reach unless armed.
    left: AtomicUsize,
}

impl Faulty {
    pub fn new(fault: Fault) -> Self {
        Self { fault, left: usize::MAX.into() }
    }

    pub fn arm(&self, point: usize) {
        self.left.store(point, Ordering::Relaxed);
    }

    /// Returns whether the fault struck.
    pub fn disarm(&self) -> bool {
        self.left.swap(usize::MAX, Ordering::Relaxed) > usize::MAX / 2
    }

    fn strikes(&self, fault: Fault) -> bool {
        self.fault == fault && self.left.fetch_sub(1, Ordering::Relaxed) == 0
    }

    fn crash_point(&self) {
        if self.strikes(Fault::Crash) {
            std::panic::resume_unwind(Box::new(()));
        }
    }

    fn failure_point(&self) -> Result<()> {
        if self.strikes(Fault::Failure) { Err(Errno::IO) } else { Ok(()) }
    }
}

impl Backend for Faulty {
    fn pause(&self) -> Option<Box<dyn Pause + '_>> {
        self.crash_point();
        Some(Box::new(self))
    }

    fn enter(&self, from: (&Handle, &str), to: (&Handle, &[u8]), _: bool) -> Result<()> {
        self.failure_point()?;
        rustix::fs::renameat(from.0, from.1, to.0, to.1)
    }

    fn announce(&self) {
        self.crash_point();
    }
}

impl Pause for &Faulty {
    fn before_unlink(&mut self, _: &Dir, _: &[u8], _: &Stat) -> Result<()> {
        self.failure_point()
    }

    fn before_move(&mut self, _: &Stat, _: &Dir, _: &[u8]) -> Result<()> {
        self.failure_point()
    }

    fn moved_from(&mut self, _: &Dir, _: &[u8], _: Stat) {}

    fn finish(self: Box<Self>, _: &Dir, _: &[u8], _: Action, _: Option<Stat>) {
        self.crash_point();
    }
}
