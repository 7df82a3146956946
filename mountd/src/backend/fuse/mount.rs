//! Starting to serve the mount, and what the threads that are not serving it share.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use ipc::Fd;
use ipc::config::{FuseConnection, MountdConfig};
use ipc::link::Dialer;
use parking_lot::Mutex;
use store::Files;

use super::duty::Duty;
use super::effect::Effect;
use super::filesystem::Filesystem;
use super::notices::Notices;
use super::serving::Requests;
use super::session;
use crate::backend::inotify::Watcher;
use crate::vital::spawn_vital;

pub struct Mount {
    pub(super) fs: Arc<Mutex<Filesystem>>,
    pub(super) notices: Notices,
    pub(super) witness: Dialer,
    pub(super) device: Fd,
    pub(super) watcher: Option<Arc<Watcher>>,
    /// The store's changes since the last announcement.
    pub(super) effects: Mutex<Vec<Effect>>,
}

impl Mount {
    /// Takes the connection over where an earlier mountd left it, and serves it on threads.
    pub fn serve(
        connection: FuseConnection,
        files: Arc<Files>,
        watcher: Option<Arc<Watcher>>,
        config: &MountdConfig,
    ) -> Result<Arc<Self>> {
        let fs = Filesystem::restore(&connection, files, watcher.clone())
            .context("cannot restore the node table")?;
        let (parking, unanswered) = (fs.nodes.parking.clone(), fs.possibly_unanswered());
        let (fs, device) = (Arc::new(Mutex::new(fs)), connection.device.clone());
        // Without resending, a successor has to know which requests were read, so they go in order.
        let threads = if session::can_resend(&connection) { store::cores() } else { 1 };
        let duty = Duty::new(device.clone(), threads);
        let requests = Requests::new(fs.clone(), duty, config.bursts.clone())?;
        let session = session::resume(requests, threads, &connection)
            .context("cannot set up the FUSE session")?;
        let serving = session.as_fd().as_raw_fd();
        let notices = Notices::start(session.notifier(), serving, connection.clone_of_device)?;
        if !config.first_start && session.notifier().resend().is_err() {
            session::fail_requests(&device, unanswered);
        }
        spawn_vital("fuse", move || session.run())?;
        spawn_vital("parking", move || parking.run())?;
        let (witness, effects) = (config.witness.clone(), Mutex::default());
        Ok(Arc::new(Self { fs, notices, witness, device, watcher, effects }))
    }
}
