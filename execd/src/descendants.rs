//! Finds and signals the processes below some others, whatever session they have moved to.
//!
//! A job starts in a session of its own, so a process group that holds one of its processes holds
//! nothing else. Signals go to whole groups, which no fork escapes.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;

use ipc::jobs::{Leftover, MAX_LEFTOVERS};
use nix::errno::Errno;
use nix::unistd::{Pid, getpgid, getpgrp, getpid};
use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::{identity, sys};

/// A process that may not be signalled, such as one of `sudo`'s.
pub struct Refused(pub Pid);

/// Sends each signal once to all of this process's descendants. `leader` goes first, or it could
/// see a child die and carry on with its next command.
pub fn signal(leader: Option<Pid>, signals: &[i32]) -> Result<(), Refused> {
    let mut groups = Vec::from_iter(leader);
    walk(vec![getpid()], |pid| groups.extend(group_of(pid)));
    let (mut done, mut outcome) = (HashSet::new(), Ok(()));
    for group in groups.into_iter().filter(|group| done.insert(*group)) {
        for &signal in signals {
            if sys::kill(-group.as_raw(), signal) == Err(Errno::EPERM) {
                outcome = Err(Refused(group));
            }
        }
    }
    outcome
}

/// Kills each process below `roots` the moment it is found, before it can move on.
pub fn kill_below(roots: Vec<Pid>) -> Result<(), Refused> {
    let mut outcome = Ok(());
    walk(roots, |pid| {
        if let Err(refused) = kill(pid) {
            outcome = Err(refused);
        }
    });
    outcome
}

/// Kills a process of a job, and its group.
pub fn kill(pid: Pid) -> Result<(), Refused> {
    if let Some(group) = group_of(pid) {
        let _ = sys::kill(-group.as_raw(), libc::SIGKILL);
    }
    match sys::kill(pid.as_raw(), libc::SIGKILL) {
        Err(Errno::EPERM) => Err(Refused(pid)),
        _ => Ok(()),
    }
}

/// This process's descendants, parents first.
pub fn name() -> Vec<Leftover> {
    let (own, mut found) = (getpid(), Vec::new());
    walk(vec![own], |pid| {
        if found.len() == MAX_LEFTOVERS {
            return;
        }
        let name = match stat(pid) {
            // A child of its own that has just ended may have left a successor.
            Some(stat) if stat.state == 'Z' && stat.ppid != own.as_raw() => return,
            Some(stat) => stat.comm,
            None => "?".to_owned(),
        };
        found.push(Leftover { pid: pid.as_raw() as u32, name });
    });
    found
}

/// Every process that is visible.
pub fn all_pids() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(Pid::from_raw))
}

/// Never a number that means something else to `kill`, nor the keeper's own group.
fn group_of(pid: Pid) -> Option<Pid> {
    getpgid(Some(pid)).ok().filter(|group| group.as_raw() > 1 && *group != getpgrp())
}

pub fn stat(pid: Pid) -> Option<Stat> {
    Stat::from_file(format!("/proc/{pid}/stat")).ok()
}

/// Visits each process below `roots` once, before it looks for that one's children.
fn walk(roots: Vec<Pid>, mut visit: impl FnMut(Pid)) {
    // With `hidepid`, only their own user sees commands.
    identity::as_workspace_user(|| {
        let (parentage, mut seen) = (Parentage::read(), HashSet::new());
        // The roots come again last, for the orphans that they have adopted meanwhile.
        let mut parents = roots.repeat(2);
        while let Some(parent) = parents.pop() {
            for child in parentage.children(parent).into_iter().filter(|pid| seen.insert(*pid)) {
                visit(child);
                parents.push(child);
            }
        }
    })
}

enum Parentage {
    /// The kernel lists each thread's children.
    Listed,
    /// It was built without `CONFIG_PROC_CHILDREN`, so every process had to be read.
    Gathered(HashMap<Pid, Vec<Pid>>),
}

impl Parentage {
    fn read() -> Self {
        if Path::new("/proc/thread-self/children").exists() { Self::Listed } else { Self::gather() }
    }

    fn gather() -> Self {
        let mut children = HashMap::<_, Vec<_>>::new();
        for Stat { pid, ppid, .. } in all_pids().filter_map(stat) {
            children.entry(Pid::from_raw(ppid)).or_default().push(Pid::from_raw(pid));
        }
        Self::Gathered(children)
    }

    fn children(&self, parent: Pid) -> Vec<Pid> {
        if let Self::Gathered(children) = self {
            return children.get(&parent).cloned().unwrap_or_default();
        }
        let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
        let lists = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children")));
        lists.collect::<String>().split(' ').flat_map(str::parse).map(Pid::from_raw).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_child_is_found_with_and_without_the_kernels_lists() {
        let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
        let found = [Parentage::read(), Parentage::gather()].map(|way| way.children(getpid()));
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(found.iter().all(|pids| pids.contains(&Pid::from_raw(child.id() as i32))));
    }
}
