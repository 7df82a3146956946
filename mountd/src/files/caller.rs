//! Lets long work stop when nobody waits for its result.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use store::tree::Handle;

const INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    channel: BorrowedFd<'a>,
    last_seen: Instant,
}

impl<'a> Caller<'a> {
    pub fn new(channel: &'a impl AsFd) -> Self {
        Self { channel: channel.as_fd(), last_seen: Instant::now() }
    }

    /// Fails once the caller has gone. Cheap enough for every step.
    pub fn check(&mut self) -> rustix::io::Result<()> {
        if self.last_seen.elapsed() >= INTERVAL {
            let mut channel = [PollFd::new(&self.channel, PollFlags::RDHUP)];
            if poll(&mut channel, Some(&Default::default())).is_ok_and(|ready| ready > 0) {
                return Err(Errno::PIPE);
            }
            self.last_seen = Instant::now();
        }
        Ok(())
    }
}

/// Reads a file, and with a caller only for as long as that waits.
pub struct Reading<'a, 'b>(pub &'a Handle, pub Option<&'a mut Caller<'b>>);

impl io::Read for Reading<'_, '_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.1.as_mut().map_or(Ok(()), |caller| caller.check())?;
        Ok(rustix::io::read(self.0, buffer)?)
    }
}
