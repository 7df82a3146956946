//! The backends, which find what commands change and show them what the store changes.

mod fuse;
mod inotify;
mod shim;

use std::sync::Arc;

use anyhow::{Context, Result};
use ipc::config::{self, MountdConfig};
use store::{Backend, Files};

use self::fuse::Mount;
use self::inotify::Watcher;
use self::shim::Shim;
use crate::vital::spawn_vital;

/// No command can reach the tree.
struct Unshared;

impl Backend for Unshared {}

pub fn start(config: &MountdConfig, files: &Arc<Files>) -> Result<Arc<dyn Backend>> {
    let watch = |under_mount| {
        let watcher = Watcher::new(files.clone(), under_mount, config.inotify.clone());
        watcher.map(Arc::new).context("cannot start inotify (see fs.inotify.max_user_instances)")
    };
    if let Some(connection) = config.fuse.clone() {
        let watcher = config.shared_volume.then(|| watch(true)).transpose()?;
        let mount = Mount::serve(connection, files.clone(), watcher.clone(), config)?;
        if let Some((watcher, mount)) = watcher.zip(Some(mount.clone())) {
            spawn_vital("watcher", move || watcher.run(|touched| mount.refresh(touched)))?;
        }
        Ok(mount)
    } else if config.backend == config::Backend::Shim {
        let watcher = watch(false)?;
        let shim = Shim::new(files.clone(), watcher.clone(), config.witness.clone());
        spawn_vital("watcher", move || watcher.run(drop))?;
        Ok(Arc::new(shim))
    } else {
        Ok(Arc::new(Unshared))
    }
}
