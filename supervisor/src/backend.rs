//! How the tree reaches commands: through FUSE, as it is, or not at all.

use std::path::Path;

use anyhow::{Context, bail};
use ipc::config::{Backend, FuseConnection};

use crate::mount::Mount;
use crate::mount_table::MountTable;
use crate::settings::FuseMount;

pub struct Served {
    pub backend: Backend,
    pub mount: Option<Mount>,
    pub connection: Option<FuseConnection>,
    pub fallback_reason: Option<String>,
}

impl Served {
    /// After this, the supervisor must not use the tree's path.
    pub fn start(wanted: FuseMount, tree: &Path, mounts: &MountTable) -> anyhow::Result<Self> {
        let unmounted = |backend, fallback_reason| Self {
            backend,
            mount: None,
            connection: None,
            fallback_reason,
        };
        let mounted = || {
            ensure_no_mount_below(mounts, tree)?;
            let (mount, connection) = Some(Mount::new(tree)?).unzip();
            anyhow::Ok(Self { backend: Backend::Fuse, mount, connection, fallback_reason: None })
        };
        let served = match wanted {
            FuseMount::None => unmounted(Backend::None, None),
            FuseMount::Shim => unmounted(Backend::Shim, None),
            FuseMount::Fuse => mounted().context("FUSE_MOUNT=\"fuse\"")?,
            FuseMount::Auto => mounted().unwrap_or_else(|error| {
                tracing::warn!("using the shim, because FUSE is not available: {error:#}");
                unmounted(Backend::Shim, Some(format!("{error:#}")))
            }),
        };
        let wanted = format!("{wanted:?}").to_lowercase();
        tracing::info!("FUSE_MOUNT={wanted} resolved to backend={}", served.backend_name());
        Ok(served)
    }

    pub fn backend_name(&self) -> String {
        format!("{:?}", self.backend).to_lowercase()
    }
}

pub fn ensure_no_mount_below(mounts: &MountTable, path: &Path) -> anyhow::Result<()> {
    if let Some(inner) = mounts.mount_below(path) {
        bail!("FUSE would hide the mount at {inner:?}; move that mount, or set FUSE_MOUNT=shim");
    }
    Ok(())
}
