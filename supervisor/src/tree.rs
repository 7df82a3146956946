//! The real directory that holds the workspace's files.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{bail, ensure};
use ipc::Fd;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::Access;

use crate::paths;
use crate::users::{self, Users};

pub struct Tree {
    pub directory: Fd,
    _lock: File,
}

impl Tree {
    /// Creates the directory if need be, locks it, and gives an empty one to the workspace user.
    pub fn open(path: &Path, users: &Users) -> anyhow::Result<Self> {
        let refused = |error| paths::refusal("MOUNT_POINT", path, &error);
        let directory =
            paths::create_reachable(path).and_then(|()| File::open(path)).map_err(refused)?;
        let lock = lock(path)?;
        if is_empty(path) {
            // Some volumes refuse either change. What matters is checked next.
            let user = &users.workspace.user;
            if users.privsep() {
                let _ = std::os::unix::fs::fchown(&directory, Some(user.uid), Some(user.gid));
            }
            let _ = directory.set_permissions(Permissions::from_mode(0o750));
        }
        Ok(Self { directory: Fd::new(directory), _lock: lock })
    }
}

/// Fails where [`Tree::open`] would, or where commands could not use the tree. Changes nothing.
pub fn verify(path: &Path, users: &Users) -> anyhow::Result<()> {
    ensure_reachable(path, users)?;
    if path.is_dir() {
        lock(path)?;
        // An empty one will be given to the workspace user, or is its own already.
        if !is_empty(path) {
            return ensure_writable(path, users);
        }
    }
    paths::ensure_directory("MOUNT_POINT", path)
}

/// A new filesystem counts as empty.
fn is_empty(path: &Path) -> bool {
    let filler = |entry: fs::DirEntry| entry.file_name() == "lost+found";
    fs::read_dir(path).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(filler)))
}

fn ensure_reachable(path: &Path, users: &Users) -> anyhow::Result<()> {
    if let Some(closed) = users::closed_ancestor(users.of_commands(), path) {
        bail!(
            "MOUNT_POINT={path:?}: the workspace user (uid {}) cannot reach it; \
             run `chmod o+x {closed:?}`, or change MOUNT_POINT or EXEC_USER",
            users.workspace.user.uid
        );
    }
    Ok(())
}

pub fn ensure_writable(path: &Path, users: &Users) -> anyhow::Result<()> {
    let user = &users.workspace.user;
    match users.workspace_access(path, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK) {
        Ok(()) => Ok(()),
        Err(rustix::io::Errno::ROFS) => {
            bail!("MOUNT_POINT={path:?}: it is on a read-only filesystem; put a volume there")
        }
        Err(_) => bail!(
            "MOUNT_POINT={path:?}: the workspace user (uid {uid}) cannot write to it; \
             run `chown -R {uid}:{gid} {path:?}`, or set EXEC_USER to a user who can",
            uid = user.uid,
            gid = user.gid
        ),
    }
}

/// Keeps out a daemon with another `STATE_DIR`, even in another container. `flock` would block a
/// command's `flock .`, so this is a record lock; a directory can take only shared ones.
fn lock(path: &Path) -> anyhow::Result<File> {
    let byte = |kind: libc::c_int| libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: libc::off_t::MAX - 1,
        l_len: 1,
        l_pid: 0,
    };
    let directory =
        File::open(path).map_err(|error| paths::refusal("MOUNT_POINT", path, &error))?;
    let mut rival = byte(libc::F_WRLCK);
    let locked = fcntl(&directory, FcntlArg::F_OFD_SETLK(&byte(libc::F_RDLCK)))
        .and_then(|_| fcntl(&directory, FcntlArg::F_OFD_GETLK(&mut rival)));
    match locked {
        Ok(_) => ensure!(libc::c_int::from(rival.l_type) == libc::F_UNLCK, paths::in_use(path)),
        Err(error) => tracing::debug!("cannot lock {path:?}: {error}"),
    }
    Ok(directory)
}
