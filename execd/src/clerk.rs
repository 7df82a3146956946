//! The process that does execd's work on the disk, so that execd never waits for it.
//!
//! It sweeps the registry. And when no keeper can be forked, it serves every call but a start, so
//! that the jobs which have used up the processes can still be listed and killed.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use ipc::jobs::{Error, Request};
use ipc::{Channel, Fd};
use serde::{Deserialize, Serialize};

use crate::registry::Registry;
use crate::reply::refuse;
use crate::route;

const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
/// For a caller that neither sends nor reads, while others wait.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub enum Errand {
    Sweep,
    Serve { call: Fd, why_no_keeper: String },
}

/// Runs until execd has gone.
pub fn run(registry: &Registry<'_>, mut execd: Channel) -> io::Result<()> {
    let mut sweep_at = Instant::now();
    loop {
        if sweep_at <= Instant::now() {
            if let Err(error) = registry.sweep() {
                tracing::warn!("cannot sweep the jobs' directory: {error}");
            }
            sweep_at = Instant::now() + SWEEP_INTERVAL;
        }
        let pause = sweep_at.saturating_duration_since(Instant::now());
        execd.socket().set_read_timeout(Some(pause.max(Duration::from_millis(1))))?;
        match execd.recv() {
            Ok(Errand::Sweep) => sweep_at = Instant::now(),
            Ok(Errand::Serve { call, why_no_keeper }) => drop(serve(registry, call, why_no_keeper)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(_) => return Ok(()),
        }
    }
}

fn serve(registry: &Registry<'_>, call: Fd, why_no_keeper: String) -> io::Result<()> {
    let mut call = Channel::new(call.into_owned()?);
    call.socket().set_read_timeout(Some(PATIENCE))?;
    call.socket().set_write_timeout(Some(PATIENCE))?;
    match call.recv()? {
        Request::Start(_) => refuse(&call, Error::Crowded(why_no_keeper)),
        request => route::serve(registry, request, call),
    }
    Ok(())
}
