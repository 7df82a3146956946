//! A keeper's life: it waits as a spare, serves one call to its end, and waits again.

use std::io::{self, ErrorKind};

use ipc::config::ExecdConfig;
use ipc::jobs::{Request, Start};
use nix::sys::prctl;
use nix::sys::resource::{UsageWho, getrusage};
use rustix::event::{PollFd, PollFlags};

use crate::job::Tools;
use crate::launch::Launcher;
use crate::registry::Registry;
use crate::roster::Roster;
use crate::{route, start, sys};

/// A keeper that has grown past this leaves, which returns its memory. It would also distort
/// the next job's peak, which the kernel starts from the peak of the process that spawns it.
/// A debug build's code alone comes to the usual limit.
const MAX_REUSED_KIB: i64 = if cfg!(debug_assertions) { 16 << 10 } else { 8 << 10 };

/// An error means that this keeper can no longer look after its job.
pub fn run(config: &ExecdConfig, registry: Registry<'_>, roster: &Roster) -> io::Result<()> {
    nix::unistd::setsid()?;
    // A job's orphans stay its keeper's descendants, which is how signals find them.
    prctl::set_child_subreaper(true)?;
    sys::block_and_reset_signals()?;
    let (launcher, child_exits) = (Launcher::new(config)?, sys::child_exits()?);
    let tools = Tools { config, registry, launcher, child_exits };

    loop {
        let mut fds =
            [PollFd::new(roster, PollFlags::IN), PollFd::new(&config.calls, PollFlags::IN)];
        sys::poll_until(&mut fds, None)?;
        if !fds[0].revents().is_empty() && roster.is_dismissed() {
            return Ok(());
        }
        let mut call = match config.calls.accept() {
            Ok(call) => call,
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::InvalidData => continue,
                ErrorKind::UnexpectedEof => return Ok(()),
                _ => return Err(error),
            },
        };
        roster.report(false);
        match call.recv() {
            Ok(Request::Start(Start(spec))) => {
                start::start(&tools, *spec, call).map_or(Ok(()), |job| job.serve())?;
                tools.registry.sweep_if_crowded()?;
            }
            Ok(request) => route::serve(&tools.registry, request, call),
            Err(error) => tracing::debug!("a call came without its request: {error}"),
        }
        if getrusage(UsageWho::RUSAGE_SELF)?.max_rss() > MAX_REUSED_KIB {
            return Ok(());
        }
        roster.report(true);
    }
}
