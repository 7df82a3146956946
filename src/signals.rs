//! Signals to this process.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::task::Poll;

use nix::libc;
pub use nix::sys::signal::Signal;
use tokio::signal::unix;

pub struct Signals(Vec<(Signal, unix::Signal)>);

impl Signals {
    /// Leaves alone those that are ignored, as under `nohup`.
    pub fn catch(signals: &[Signal]) -> io::Result<Self> {
        let wanted = signals.iter().filter(|signal| !is_ignored(**signal));
        let caught = wanted.map(|&signal| Ok((signal, unix::signal((signal as i32).into())?)));
        caught.collect::<Result<_, _>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        poll_fn(|context| {
            let mut caught = self.0.iter_mut();
            let signal =
                caught.find_map(|(signal, s)| s.poll_recv(context).is_ready().then_some(*signal));
            signal.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

#[allow(unsafe_code)]
fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action the call only fills in `action`, for which zeros are valid too.
    let action = unsafe {
        libc::sigaction(signal as i32, std::ptr::null(), action.as_mut_ptr());
        action.assume_init()
    };
    action.sa_sigaction == libc::SIG_IGN
}
