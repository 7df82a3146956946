//! What would hinder commands, though the daemon can start. Each must run as the workspace user.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, access};

use crate::accounts::Account;
use crate::environment::{self, Environment};
use crate::handover::STAGING_IN_TREE;
use crate::mount_table::MountTable;

/// What works, or what is wrong and how to fix it.
pub type Verdict = anyhow::Result<String>;

pub fn name(account: &Account) -> Verdict {
    let Account { name, user, is_listed, .. } = account;
    let uid = user.uid;
    ensure!(
        is_listed,
        "the workspace user (uid {uid}) is not in /etc/passwd, so ssh and other tools will refuse to run; \
         run `useradd --uid {uid} --no-create-home {name}`"
    );
    Ok(name.clone())
}

pub fn shell(path: &Path) -> Verdict {
    access(path, Access::EXEC_OK).with_context(|| {
        format!("commands cannot run {path:?}; install it, or change EXEC_SHELL")
    })?;
    Ok(path.display().to_string())
}

pub fn search_path(environment: &Environment, mount_point: &Path) -> Verdict {
    let path = environment.variables.iter().filter(|(name, _)| name == "PATH");
    let entries = path.flat_map(|(_, value)| std::env::split_paths(value));
    let closed: Vec<_> = entries
        .filter(|entry| environment::is_closed(entry, Access::EXEC_OK, mount_point))
        .collect();
    ensure!(
        closed.is_empty(),
        "commands cannot enter {closed:?} on PATH; install those tools elsewhere, \
         or run `chmod o+x` on each and on the directories above it"
    );
    Ok("commands can enter all of it".to_owned())
}

pub fn variables(environment: &Environment) -> Verdict {
    ensure!(
        environment.withheld.is_empty(),
        "commands do not get {}; put that right, or name the variable in EXEC_ENV_PASS",
        environment.withheld.join(", ")
    );
    let names: Vec<_> =
        environment.variables.iter().map(|(name, _)| name.to_string_lossy()).collect();
    Ok(format!("commands get {}", names.join(", ")))
}

pub fn shared_memory() -> Verdict {
    access("/dev/shm", Access::WRITE_OK | Access::EXEC_OK).context(
        "commands cannot write to /dev/shm, which browsers and Python's multiprocessing need; \
         run `mkdir -p /dev/shm && mount -t tmpfs -o mode=1777 shm /dev/shm`",
    )?;
    Ok("writable".to_owned())
}

pub fn terminals() -> Verdict {
    let usable = access("/dev/pts/ptmx", Access::EXISTS);
    usable.and_then(|()| access("/dev/ptmx", Access::READ_OK | Access::WRITE_OK)).context(
        "commands cannot have a terminal, which needs /dev/pts and /dev/ptmx; \
         run `mkdir -p /dev/pts && mount -t devpts -o ptmxmode=666 devpts /dev/pts`",
    )?;
    Ok("available".to_owned())
}

/// Looks at `most` entries, from the top down. What the user has closed to itself is its own affair.
pub fn content(tree: &Path, account: &Account, mounts: &MountTable, most: usize) -> Verdict {
    let (uid, gid) = (account.user.uid, account.user.gid);
    let (mut directories, mut seen) = (VecDeque::from([tree.to_owned()]), 0);
    while let Some(directory) = directories.pop_front().filter(|_| seen < most) {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten().take(most - seen) {
            seen += 1;
            let (path, name) = (entry.path(), entry.file_name());
            let Ok(kind) = entry.file_type() else { continue };
            let is_apart =
                name == "lost+found" || name.as_encoded_bytes() == STAGING_IN_TREE.to_bytes();
            if is_apart || kind.is_symlink() || mounts.is_mount(&path) {
                continue;
            }
            if access(&path, Access::READ_OK | Access::WRITE_OK).is_err()
                && let Some(owner) = entry.metadata().ok().map(|found| found.uid())
                && owner != uid
            {
                bail!(
                    "neither commands nor the host can change {path:?}, which belongs to uid {owner}; \
                     run `chown -R {uid}:{gid} {tree:?}` while the daemon is stopped"
                );
            }
            directories.extend(kind.is_dir().then_some(path));
        }
    }
    Ok(format!("commands can change the {seen} entries that were tried"))
}
