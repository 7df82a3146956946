//! How other keepers reach the keeper of a job.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::time::Duration;

use ipc::jobs::{Leftover, Request};
use ipc::link::{Acceptor, Dialer};
use ipc::{Channel, Fd};
use serde::{Deserialize, Serialize};

/// For the keeper of an ended job, which has nothing to wait for.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
enum Message {
    /// The receiver answers before it acts, so a call that got no answer can be routed again.
    HandOver {
        call: Fd,
        request: Request,
    },
    NameLeftovers,
}

/// The keeper's end.
pub enum Door {
    Named(UnixListener),
    Linked(Acceptor),
}

impl Door {
    /// Takes one message, and returns the call if it brings one.
    pub fn open(
        &self,
        leftovers: impl FnOnce() -> Vec<Leftover>,
    ) -> io::Result<Option<(Request, Channel)>> {
        let mut visitor = match self {
            Self::Named(listener) => Channel::new(listener.accept()?.0),
            Self::Linked(acceptor) => acceptor.accept()?,
        };
        match visitor.recv()? {
            Message::HandOver { call, request } => {
                visitor.send(&())?;
                Ok(Some((request, Channel::new(call.into_owned()?))))
            }
            Message::NameLeftovers => visitor.send(&leftovers()).map(|()| None),
        }
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Named(listener) => listener.as_fd(),
            Self::Linked(acceptor) => acceptor.as_fd(),
        }
    }
}

/// Leads to a [`Door`].
pub enum Address {
    Named(PathBuf),
    Linked(Dialer),
}

impl Address {
    pub fn hand_over(&self, request: &Request, call: &Channel) -> io::Result<()> {
        let call = Fd::new(call.socket().try_clone()?);
        self.send(&Message::HandOver { call, request: request.clone() })?.recv()
    }

    pub fn leftovers(&self) -> io::Result<Vec<Leftover>> {
        let mut keeper = self.send(&Message::NameLeftovers)?;
        keeper.socket().set_read_timeout(Some(PATIENCE))?;
        keeper.recv()
    }

    fn send(&self, message: &Message) -> io::Result<Channel> {
        match self {
            Self::Named(path) => {
                let keeper = Channel::new(UnixStream::connect(path)?);
                keeper.send(message).map(|()| keeper)
            }
            Self::Linked(dialer) => dialer.call(message),
        }
    }
}
