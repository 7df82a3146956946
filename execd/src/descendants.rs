//! Signals every process of a job: its keeper's descendants, whatever session they moved to.

use std::collections::{BTreeSet, HashMap};
use std::fs;

use nix::unistd::{Pid, getpid};

use crate::{identity, sys};

struct Process {
    pid: i32,
    group: i32,
}

/// Signals whole process groups, which no fork escapes. A job starts in a session of its own, so
/// a group that holds one descendant holds nothing else. `leader` is the first process, while it
/// has not been reaped.
pub fn signal(leader: Option<Pid>, signal: i32) {
    // With `hidepid`, only their own user sees commands.
    let mut children = identity::as_workspace_user(children_by_parent);
    let mut groups = BTreeSet::new();
    let mut parents = vec![getpid().as_raw()];
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            groups.insert(child.group);
            parents.push(child.pid);
        }
    }
    // First, or it could see a child die and carry on with its next command.
    if let Some(leader) = leader {
        groups.remove(&leader.as_raw());
        sys::kill(-leader.as_raw(), signal);
    }
    // To `kill`, 0 and -1 mean something else.
    for group in groups.into_iter().filter(|group| *group > 1) {
        sys::kill(-group, signal);
    }
}

fn children_by_parent() -> HashMap<i32, Vec<Process>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let Some(pid) = entry.file_name().to_str().and_then(|name| name.parse().ok()) else {
            continue;
        };
        let stat = fs::read(entry.path().join("stat")).unwrap_or_default();
        if let Some((parent, group)) = parent_and_group(&stat) {
            children.entry(parent).or_default().push(Process { pid, group });
        }
    }
    children
}

fn parent_and_group(stat: &[u8]) -> Option<(i32, i32)> {
    // The process chooses its name, which ends at the last parenthesis.
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_ascii_whitespace().skip(1);
    Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_pose_as_other_fields() {
        assert_eq!(super::parent_and_group(b"9 (\xff) S 1 1) S 7 8 8 0"), Some((7, 8)));
    }
}
