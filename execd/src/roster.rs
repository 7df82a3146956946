//! The socket on which keepers tell execd whether they are spare, and execd dismisses one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use ipc::Fd;
use nix::unistd::{Pid, getpid};
use rustix::net::{RecvFlags, SendFlags};

pub fn pair() -> io::Result<(Reports, Roster)> {
    ipc::link::packet_pair().map(|(execd, keepers)| (Reports(execd), Roster(keepers)))
}

/// The end that all keepers share. It is readable when a spare should leave: there are too many,
/// or execd is gone.
pub struct Roster(Fd);

impl Roster {
    pub fn report(&self, is_spare: bool) {
        let pid = getpid().as_raw();
        let report = if is_spare { pid } else { -pid };
        let _ = rustix::net::send(&self.0, &report.to_ne_bytes(), SendFlags::NOSIGNAL);
    }

    /// Only one spare gets each dismissal.
    pub fn is_dismissed(&self) -> bool {
        rustix::net::recv(&self.0, &mut [0], RecvFlags::DONTWAIT) != Err(rustix::io::Errno::AGAIN)
    }
}

/// execd's end.
pub struct Reports(Fd);

impl Reports {
    /// A keeper, and whether it is spare now.
    pub fn next(&self) -> Option<(Pid, bool)> {
        let mut report = [0; 4];
        rustix::net::recv(&self.0, &mut report, RecvFlags::DONTWAIT).ok()?;
        let report = i32::from_ne_bytes(report);
        Some((Pid::from_raw(report.abs()), report > 0))
    }

    pub fn dismiss_one(&self) {
        let _ = rustix::net::send(&self.0, &[0], SendFlags::DONTWAIT);
    }
}

impl AsFd for Roster {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
