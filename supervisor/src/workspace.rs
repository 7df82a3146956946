//! The workspace as the supervisor sees it: its user, its state, its tree, and the mount over it.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use ipc::config::{Backend, FuseConnection};
use rustix::fs::Access;

use crate::mount::{self, Mount};
use crate::mount_table::MountTable;
use crate::paths;
use crate::settings::{FuseMount, Settings};
use crate::state::{self, State};
use crate::tree::{self, Tree};
use crate::users::Users;

pub struct Workspace {
    pub users: Users,
    pub state: State,
    pub tree: Tree,
    path: PathBuf,
    /// From before the mount.
    mounts: MountTable,
}

/// How the tree reaches commands.
pub struct Served {
    pub backend: Backend,
    pub mount: Option<Mount>,
    pub connection: Option<FuseConnection>,
    pub fallback_reason: Option<String>,
}

impl Served {
    pub fn backend_name(&self) -> String {
        format!("{:?}", self.backend).to_lowercase()
    }
}

impl Workspace {
    /// `mount_point` has its symlinks resolved.
    pub fn open(settings: &Settings, mount_point: &Path) -> anyhow::Result<Self> {
        let root =
            settings.state_dir.clone().map_or_else(|| state::default_root(mount_point), Ok)?;
        let state = State::open(&paths::resolve(&root), mount_point)?;
        let visible = settings.fuse_mount != FuseMount::None;
        let path = if visible { mount_point.to_owned() } else { state.path.join("tree") };
        let mounts = mount::clear_stale(&path)?;
        let users = Users::choose(settings.exec_user.as_deref(), visible.then_some(&path))?;
        match &users.workers {
            Err(reason) => tracing::warn!("no privilege separation, because {reason}"),
            Ok(_) if !users.commands_confined() => {
                tracing::warn!("commands run as root, unconfined")
            }
            Ok(_) => {}
        }
        let tree = Tree::open(&path, &users)?;
        if visible {
            tree::ensure_reachable(&path, &users)?;
            tree::ensure_writable(&path, &users)?;
        }
        Ok(Self { users, state, tree, path, mounts })
    }

    pub fn on_volume(&self) -> bool {
        self.mounts.is_on_volume(&self.path)
    }

    /// The workspace user's home, or a stand-in for it.
    pub fn home(&self) -> anyhow::Result<PathBuf> {
        let account = &self.users.workspace;
        if let Some(home) = &account.home {
            return Ok(home.clone());
        }
        let name = format!("home-{}", account.user.uid);
        self.state.private_directory(&name, self.users.of_commands())
    }

    /// The daemon's own directory, unless that is closed to commands.
    pub fn starting_directory(&self, home: &Path) -> PathBuf {
        let own = std::env::current_dir().unwrap_or_default();
        let is_open = |path: &&Path| self.users.workspace_access(path, Access::EXEC_OK).is_ok();
        [&own, home].into_iter().find(is_open).unwrap_or(Path::new("/")).to_owned()
    }

    /// After this, the supervisor must not use the mount point's path.
    pub fn serve(&self, wanted: FuseMount) -> anyhow::Result<Served> {
        let unmounted = |backend, fallback_reason| Served {
            backend,
            mount: None,
            connection: None,
            fallback_reason,
        };
        let served = match wanted {
            FuseMount::None => unmounted(Backend::None, None),
            FuseMount::Shim => unmounted(Backend::Shim, None),
            FuseMount::Fuse => self.mount().context("FUSE_MOUNT=\"fuse\"")?,
            FuseMount::Auto => self.mount().unwrap_or_else(|error| {
                tracing::warn!("using the shim, because FUSE is not available: {error:#}");
                unmounted(Backend::Shim, Some(format!("{error:#}")))
            }),
        };
        let wanted = format!("{wanted:?}").to_lowercase();
        tracing::info!("FUSE_MOUNT={wanted} resolved to backend={}", served.backend_name());
        Ok(served)
    }

    fn mount(&self) -> anyhow::Result<Served> {
        ensure_no_mount_below(&self.mounts, &self.path)?;
        let (mount, connection) = Mount::new(&self.path)?;
        let (mount, connection) = (Some(mount), Some(connection));
        Ok(Served { backend: Backend::Fuse, mount, connection, fallback_reason: None })
    }
}

pub fn ensure_no_mount_below(mounts: &MountTable, path: &Path) -> anyhow::Result<()> {
    if let Some(inner) = mounts.mount_below(path) {
        bail!("FUSE would hide the mount at {inner:?}");
    }
    Ok(())
}
