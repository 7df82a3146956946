//! The directory under `STATE_DIR` that belongs to one mount point.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ipc::config::User;
use ipc::worker::Role;
use rustix::fs::Access;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use crate::paths;
use crate::users::{self, Users};

pub struct State {
    pub path: PathBuf,
    _lock: File,
}

impl State {
    /// Creates the directory and locks it. `mount_point` has its symlinks resolved.
    pub fn open(root: &Path, mount_point: &Path) -> anyhow::Result<Self> {
        let path = root.join(directory_name(mount_point));
        let open = || -> anyhow::Result<File> {
            paths::create_reachable(root)?;
            // Others may pass through, to reach the workspace user's home.
            own_directory(&path, 0o711)?;
            let mut options = File::options();
            Ok(options.append(true).create(true).mode(0o600).open(path.join("lock"))?)
        };
        let lock = open().with_context(|| format!("STATE_DIR={root:?}: cannot use {path:?}"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(paths::in_use(mount_point)),
            Err(TryLockError::Error(error)) => Err(error).context(format!("cannot lock {path:?}")),
        }
    }

    /// A subdirectory that only `owner` can enter. `None` is the daemon's own user.
    pub fn private_directory(&self, name: &str, owner: Option<&User>) -> anyhow::Result<PathBuf> {
        let path = self.path.join(name);
        let create = || -> io::Result<()> {
            DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            std::os::unix::fs::lchown(&path, owner.map(|o| o.uid), owner.map(|o| o.gid))
        };
        create().with_context(|| format!("cannot create {path:?}"))?;
        Ok(path)
    }

    /// Empty, because no job survives the daemon.
    pub fn jobs_directory(&self, users: &Users) -> anyhow::Result<PathBuf> {
        let _ = fs::remove_dir_all(self.path.join("jobs"));
        let path = self.private_directory("jobs", users.own(Role::Execd))?;
        ensure_reachable(&path, users).map(|()| path)
    }
}

/// Unlike mountd, execd has no capability that opens the way to its directory.
pub fn ensure_reachable(path: &Path, users: &Users) -> anyhow::Result<()> {
    if let Some(closed) = users::closed_ancestor(users.own(Role::Execd), path) {
        bail!("execd cannot reach the state; run `chmod o+x {closed:?}`, or change STATE_DIR");
    }
    Ok(())
}

/// The usual place, or a temporary one where that is read-only or inside the workspace.
pub fn default_root(mount_point: &Path) -> anyhow::Result<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
    let usual = if geteuid().is_root() {
        Some(PathBuf::from("/var/lib"))
    } else {
        variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))
    };
    let usable = |path: &PathBuf| {
        !paths::resolve(path).starts_with(mount_point)
            && rustix::fs::access(paths::nearest_existing(path), Access::WRITE_OK).is_ok()
    };
    if let Some(root) = usual.map(|parent| parent.join("computerd")).filter(usable) {
        return Ok(root);
    }
    let name = format!("computerd-{}", geteuid().as_raw());
    let temporary = [std::env::temp_dir().join(&name), Path::new("/dev/shm").join(&name)];
    let root = temporary.into_iter().find(usable);
    let root = root.context("found no writable directory for the daemon's state; set STATE_DIR")?;
    own_directory(&root, 0o711).with_context(|| format!("cannot use {root:?}; set STATE_DIR"))?;
    tracing::warn!("keeping state in {root:?}, which may not last; set STATE_DIR to a volume");
    Ok(root)
}

/// Creates `path`, or makes sure that no other user prepared it.
fn own_directory(path: &Path, mode: u32) -> anyhow::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path)?;
    let found = fs::symlink_metadata(path)?;
    ensure!(found.is_dir(), "it is a symbolic link");
    ensure!(found.uid() == geteuid().as_raw(), "it belongs to uid {}", found.uid());
    Ok(fs::set_permissions(path, Permissions::from_mode(mode))?)
}

/// Such as `workspace-c52ddf65534d`.
fn directory_name(mount_point: &Path) -> String {
    let last = mount_point.file_name().unwrap_or_default().to_string_lossy();
    let readable: String = last.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
    let hash = Sha256::digest(mount_point.as_os_str().as_encoded_bytes());
    format!("{readable}-{}", hex::encode(&hash[..6]))
}
