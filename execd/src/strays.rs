//! Finds a job's processes when its keeper has been killed, and they are no longer below it.
//!
//! Each job has a random number as its soft `RLIMIT_LOCKS`. Linux has enforced that limit in no
//! release since 2.4, yet it passes through `fork`, `exec`, `setsid` and a change of user, and
//! anyone can read it.

use std::collections::HashSet;
use std::io;

use nix::unistd::Pid;
use procfs_core::FromRead;
use procfs_core::process::{LimitValue, Limits};
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};

use crate::{descendants, identity};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mark(u64);

impl Mark {
    pub fn new() -> io::Result<Self> {
        let mut bytes = [0; 8];
        getrandom(&mut bytes, GetRandomFlags::INSECURE)?;
        // Above any limit that a person would set, and positive for a program that reads it as signed.
        Ok(Self(1 << 62 | u64::from_ne_bytes(bytes) >> 2))
    }

    pub fn limit(self) -> u64 {
        self.0
    }

    /// Kills the processes that bear this mark, and all below them. Returns how many bore it.
    pub fn kill_bearers(self) -> usize {
        let mut killed = HashSet::new();
        loop {
            // One may fork between being found and being killed.
            let found: Vec<_> = identity::as_workspace_user(|| {
                let pids = descendants::all_pids();
                pids.filter(|&pid| self.is_on(pid) && killed.insert(pid)).collect()
            });
            let _ = descendants::kill_below(found.clone());
            if found.into_iter().filter(|&pid| descendants::kill(pid).is_ok()).count() == 0 {
                return killed.len();
            }
        }
    }

    fn is_on(self, pid: Pid) -> bool {
        Limits::from_file(format!("/proc/{pid}/limits")).is_ok_and(
            |limits| matches!(limits.max_file_locks.soft_limit, LimitValue::Value(n) if n == self.0),
        )
    }
}
