//! A keeper's life: it waits as a spare, serves one call to its end, and waits again.

use std::io::{self, ErrorKind};

use ipc::config::ExecdConfig;
use nix::sys::prctl;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags};

use crate::launch::Launcher;
use crate::pool::Roster;
use crate::registry::Registry;
use crate::{calls, sys};

/// A keeper that has grown past this leaves, which returns its memory. It would also distort
/// the next job's peak, which the kernel starts from the peak of the process that spawns it.
const MAX_REUSED_KIB: i64 = 8 << 10;

pub struct Keeper<'a> {
    pub config: &'a ExecdConfig,
    pub registry: Registry,
    pub launcher: Launcher<'a>,
    pub child_exits: SignalFd,
}

pub fn run(config: &ExecdConfig, roster: &Roster) -> io::Result<()> {
    nix::unistd::setsid()?;
    // A job's orphans stay its keeper's descendants, which is how signals find them.
    prctl::set_child_subreaper(true)?;
    sys::block_and_reset_signals()?;
    let keeper = Keeper {
        config,
        registry: Registry::open()?,
        launcher: Launcher::new(config)?,
        child_exits: sys::child_exits()?,
    };

    loop {
        let mut fds =
            [PollFd::new(roster, PollFlags::IN), PollFd::new(&config.calls, PollFlags::IN)];
        sys::poll_until(&mut fds, None)?;
        if !fds[0].revents().is_empty() && roster.is_dismissed() {
            return Ok(());
        }
        let call = match config.calls.accept() {
            Ok(call) => call,
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::InvalidData => continue,
                ErrorKind::UnexpectedEof => return Ok(()),
                _ => return Err(error),
            },
        };
        roster.report(false);
        calls::serve(&keeper, call)?;
        if getrusage(UsageWho::RUSAGE_SELF)?.max_rss() > MAX_REUSED_KIB {
            return Ok(());
        }
        roster.report(true);
    }
}
