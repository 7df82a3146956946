//! Signals, read from a descriptor in the main loop.

use nix::sys::signal::{SigHandler, SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

const HANDLED: [Signal; 5] =
    [Signal::SIGCHLD, Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM];

/// Must be called before any thread is started.
#[allow(unsafe_code)]
pub fn capture() -> nix::Result<SignalFd> {
    let handled = SigSet::from_iter(HANDLED);
    handled.thread_block()?;
    // Whatever `nohup` or a shell's `&` ignored would otherwise stay ignored in every command.
    for signal in HANDLED {
        // SAFETY: this installs no handler.
        unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }?;
    }
    SignalFd::with_flags(&handled, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)
}
