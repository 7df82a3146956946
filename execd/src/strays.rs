//! Finds a job's processes when its keeper has been killed, and they are no longer below it.
//!
//! Each job has a random number as its soft `RLIMIT_LOCKS`. Linux has enforced that limit in no
//! release since 2.4, yet it passes through `fork`, `exec`, `setsid` and a change of user, and
//! anyone can read it. gVisor refuses to set it, and takes `RLIMIT_RSS`, of which the same is true.

use std::collections::HashSet;
use std::io;
use std::time::{Duration, Instant};

use nix::unistd::Pid;
use procfs_core::process::{LimitValue, Limits};
use procfs_core::{FromRead, LoadAverage};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::{descendants, identity, sys};

/// For a machine that creates processes faster than they can be looked at.
const MAX_CHASE: Duration = Duration::from_secs(2);
/// Above any limit that a person would set.
const LOWEST_MARK: u64 = 1 << 62;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark(u64);

impl Mark {
    pub fn new() -> io::Result<Self> {
        let mut bytes = [0; 8];
        // The flag saves a wait for entropy just after boot, and gVisor lacks it.
        getrandom(&mut bytes, GetRandomFlags::INSECURE)
            .or_else(|_| getrandom(&mut bytes, GetRandomFlags::empty()))?;
        // It is positive for a program that reads it as signed.
        Ok(Self(LOWEST_MARK | u64::from_ne_bytes(bytes) >> 2))
    }

    pub fn limit(self) -> u64 {
        self.0
    }

    /// Kills the processes that bear this mark, and all below them. Returns how many bore it.
    pub fn kill_bearers(self) -> usize {
        let (mut killed, give_up_at) = (HashSet::new(), Instant::now() + MAX_CHASE);
        let mut looked_up_to = None;
        // A bearer may fork and exit before it is looked at. So this follows the pids that are given
        // out meanwhile, until it has caught up.
        while let latest = latest_pid(looked_up_to)
            && looked_up_to != Some(latest)
            && Instant::now() < give_up_at
        {
            let pids: Vec<_> = match looked_up_to.replace(latest) {
                Some(earlier) if earlier < latest => {
                    (earlier + 1..=latest).map(Pid::from_raw).collect()
                }
                _ => identity::as_workspace_user(|| descendants::all_pids().collect()),
            };
            for pid in pids.into_iter().filter(|&pid| Self::of(pid) == Some(self)) {
                // Stopped, it keeps its children, which may bear the mark of a daemon within the job.
                let _ = sys::kill(pid.as_raw(), libc::SIGSTOP);
                let _ = descendants::kill_below(vec![pid]);
                killed.extend(descendants::kill(pid).is_ok().then_some(pid));
            }
        }
        killed.len()
    }

    pub fn of(pid: Pid) -> Option<Self> {
        let limits =
            identity::as_workspace_user(|| Limits::from_file(format!("/proc/{pid}/limits")));
        let Limits { max_file_locks, max_resident_set, .. } = limits.ok()?;
        [max_file_locks, max_resident_set].iter().find_map(|limit| match limit.soft_limit {
            LimitValue::Value(limit) if limit >= LOWEST_MARK => Some(Self(limit)),
            _ => None,
        })
    }
}

/// `earlier` is the last answer.
fn latest_pid(earlier: Option<i32>) -> i32 {
    if let Ok(LoadAverage { latest_pid: pid @ 1.., .. }) = LoadAverage::from_file("/proc/loadavg") {
        return pid as i32;
    }
    // gVisor does not tell, but a new thread gets the next one, which does not count as news.
    let thread = std::thread::Builder::new().spawn(nix::unistd::gettid);
    let next = thread.ok().and_then(|thread| thread.join().ok()).map_or(0, Pid::as_raw);
    earlier.filter(|earlier| earlier + 1 == next).unwrap_or(next)
}
