//! The directory under `STATE_DIR` that belongs to one mount point.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use ipc::config::User;
use ipc::worker::Role;
use rustix::process::geteuid;
use sha2::{Digest, Sha256};

use crate::paths;
use crate::users::{self, Users};

const JOBS: &str = "jobs";

pub struct State {
    pub path: PathBuf,
    /// The usual place could not be used, so it is in a directory that anyone could have prepared.
    pub is_temporary: bool,
    mount_point: PathBuf,
}

impl State {
    /// Changes nothing. `mount_point` has its symlinks resolved.
    pub fn locate(wanted: Option<&Path>, mount_point: &Path) -> anyhow::Result<Self> {
        let usable = |path: &PathBuf| {
            !paths::resolve(path).starts_with(mount_point)
                && paths::ensure_directory("STATE_DIR", path).is_ok()
        };
        let lasting = wanted.map(Path::to_owned).or_else(|| usual_root().filter(usable));
        let is_temporary = lasting.is_none();
        let name = format!("computerd-{}", geteuid().as_raw());
        let temporary = [std::env::temp_dir().join(&name), Path::new("/dev/shm").join(&name)];
        let root = lasting.or_else(|| temporary.into_iter().find(usable));
        let root =
            root.context("found no writable directory for the daemon's state; set STATE_DIR")?;
        if is_temporary {
            ensure_own(&root)?;
        }
        let path = paths::resolve(&root).join(directory_name(mount_point));
        Ok(Self { path, is_temporary, mount_point: mount_point.to_owned() })
    }

    /// Fails where [`Self::claim`] would, and changes nothing.
    pub fn verify(&self) -> anyhow::Result<()> {
        ensure_own(&self.path)?;
        paths::ensure_directory("STATE_DIR", &self.path)?;
        let lock = self.path.join("lock");
        paths::ensure_file("STATE_DIR", &lock)?;
        File::open(lock).map_or(Ok(()), |file| self.lock(&file))
    }

    /// Creates the directory. It is this daemon's for as long as the returned file is open.
    pub fn claim(&self) -> anyhow::Result<File> {
        let refused = |error| paths::refusal("STATE_DIR", &self.path, &error);
        paths::create_reachable(&self.path).map_err(refused)?;
        // Another user may have been quicker.
        for directory in self.path.ancestors().take(1 + usize::from(self.is_temporary)) {
            ensure_own(directory)?;
            // Others may pass through, to reach the workspace user's home.
            fs::set_permissions(directory, Permissions::from_mode(0o711)).map_err(refused)?;
        }
        let lock =
            File::options().append(true).create(true).mode(0o600).open(self.path.join("lock"));
        let lock = lock.map_err(refused)?;
        self.lock(&lock).map(|()| lock)
    }

    fn lock(&self, file: &File) -> anyhow::Result<()> {
        match file.try_lock() {
            Ok(()) => Ok(()),
            Err(TryLockError::WouldBlock) => bail!(paths::in_use(&self.mount_point)),
            Err(TryLockError::Error(error)) => Err(paths::refusal("STATE_DIR", &self.path, &error)),
        }
    }

    /// Fails where the workers could not use their directories, and changes nothing.
    pub fn ensure_usable(&self, users: &Users) -> anyhow::Result<()> {
        for path in [self.of_mountd(), self.path.join(JOBS), self.home_of(&users.workspace.user)] {
            let is_in_the_way = path.symlink_metadata().is_ok() && !path.is_dir();
            ensure!(!is_in_the_way, "STATE_DIR: {path:?} is not a directory; remove it");
        }
        // No worker has a capability that opens the way to its directory.
        let mountd = users.identity(Role::Mountd).map(|identity| identity.acts_as);
        for user in [users.own(Role::Execd), mountd.as_ref()] {
            if let Some(closed) = users::closed_ancestor(user, &self.path) {
                bail!(
                    "the workers cannot reach the state; run `chmod o+x {closed:?}`, or change STATE_DIR"
                );
            }
        }
        Ok(())
    }

    pub fn of_mountd(&self) -> PathBuf {
        self.path.join("mountd")
    }

    /// For a workspace user who has none.
    pub fn home_of(&self, user: &User) -> PathBuf {
        self.path.join(format!("home-{}", user.uid))
    }

    /// Empty, because no job survives the daemon.
    pub fn jobs_directory(&self, users: &Users) -> anyhow::Result<PathBuf> {
        let path = self.path.join(JOBS);
        let _ = fs::remove_dir_all(&path);
        create_private(&path, users.own(Role::Execd))?;
        if users.commands_confined() {
            // Where there is no `setfsuid`, execd enters by its group.
            fs::set_permissions(&path, Permissions::from_mode(0o770))
                .map_err(|error| paths::refusal("STATE_DIR", &path, &error))?;
        }
        Ok(path)
    }
}

/// A directory that only `owner` can enter. `None` leaves the owner as it is.
pub fn create_private(path: &Path, owner: Option<&User>) -> anyhow::Result<()> {
    let create = || -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(path)?;
        std::os::unix::fs::lchown(path, owner.map(|o| o.uid), owner.map(|o| o.gid))
    };
    create().map_err(|error| paths::refusal("STATE_DIR", path, &error))
}

fn usual_root() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).map(PathBuf::from).filter(|p| p.is_absolute());
    let parent = if geteuid().is_root() {
        PathBuf::from("/var/lib")
    } else {
        variable("XDG_STATE_HOME").or_else(|| Some(variable("HOME")?.join(".local/state")))?
    };
    Some(parent.join("computerd"))
}

fn ensure_own(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    ensure!(
        found.is_dir(),
        "STATE_DIR: {path:?} is not a directory; remove it, or change STATE_DIR"
    );
    ensure!(
        found.uid() == geteuid().as_raw(),
        "STATE_DIR: {path:?} belongs to uid {}; start as that user, or change STATE_DIR",
        found.uid()
    );
    Ok(())
}

/// Such as `workspace-c52ddf65534d`.
fn directory_name(mount_point: &Path) -> String {
    let last = mount_point.file_name().unwrap_or_default().to_string_lossy();
    let readable: String = last.chars().filter(char::is_ascii_alphanumeric).take(16).collect();
    let hash = Sha256::digest(mount_point.as_os_str().as_encoded_bytes());
    format!("{readable}-{}", hex::encode(&hash[..6]))
}
