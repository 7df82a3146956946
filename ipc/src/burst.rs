//! How mountd tells the supervisor that one command is making requests in quick succession.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::io::{Errno, Result};
use rustix::net::{RecvFlags, SendFlags};
use rustix::process::Pid;

/// A burst is reported this often, for as long as it lasts.
pub const REPORT_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Burst {
    /// mountd's thread that answers.
    pub server: Pid,
    /// The thread that asks.
    pub command: Pid,
}

impl Burst {
    /// Never waits. `socket` is one of a [`packet_pair`](crate::link::packet_pair).
    pub fn send(self, socket: impl AsFd) -> Result<()> {
        let threads = [self.server, self.command].map(|id| id.as_raw_pid().to_ne_bytes());
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        rustix::net::send(socket, threads.as_flattened(), flags).map(drop)
    }

    /// `None` once the peer has gone.
    pub fn receive(socket: impl AsFd) -> Result<Option<Self>> {
        let mut threads = [[0; 4]; 2];
        let (_, length) = rustix::net::recv(socket, threads.as_flattened_mut(), RecvFlags::TRUNC)?;
        match threads.map(|id| Pid::from_raw(i32::from_ne_bytes(id).max(0))) {
            [Some(server), Some(command)] if length == size_of_val(&threads) => {
                Ok(Some(Self { server, command }))
            }
            _ if length == 0 => Ok(None),
            _ => Err(Errno::PROTO),
        }
    }
}
