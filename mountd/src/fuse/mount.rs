//! The mount as the rest of mountd sees it. `announce` and `refresh` tell the kernel of changes.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use ipc::Fd;
use ipc::config::{FuseConnection, MountdConfig};
use ipc::link::Dialer;
use parking_lot::Mutex;

use super::filesystem::Filesystem;
use super::liveness;
use super::notices::Notices;
use super::requests::Requests;
use super::session;
use crate::spawn_vital;
use crate::workspace::Files;

const LOCK_PATIENCE: Duration = Duration::from_millis(100);

pub struct Mount {
    pub(super) fs: Arc<Mutex<Filesystem>>,
    pub(super) notices: Notices,
    pub(super) witness: Dialer,
    device: Fd,
}

impl Mount {
    /// Takes the connection over where an earlier mountd left it, and serves it on a thread.
    pub fn serve(
        connection: FuseConnection,
        files: Arc<Files>,
        config: &MountdConfig,
    ) -> Result<Arc<Self>> {
        let fs =
            Filesystem::restore(&connection, files).context("cannot restore the node table")?;
        let (parking, unanswered) = (fs.nodes.parking.clone(), fs.possibly_unanswered());
        let (fs, device) = (Arc::new(Mutex::new(fs)), connection.device.clone());
        let requests = Requests::new(fs.clone(), device.clone(), config.bursts.clone())?;
        let session =
            session::resume(requests, &connection).context("cannot set up the FUSE session")?;
        let serving = session.as_fd().as_raw_fd();
        let notices = Notices::start(session.notifier(), serving, connection.clone_of_device)?;
        if !config.first_start && session.notifier().resend().is_err() {
            session::fail_requests(&device, unanswered);
        }
        spawn_vital("fuse", move || session.run())?;
        spawn_vital("parking", move || parking.run())?;
        Ok(Arc::new(Self { fs, notices, witness: config.witness.clone(), device }))
    }

    /// Returns once requests are seen to be served, or to wait for the disk. If the mount is
    /// stuck, that is never.
    pub fn wait_for_sign_of_life(&self) {
        let mut earlier = None;
        loop {
            if let Some(served) = self.fs.try_lock_for(LOCK_PATIENCE).map(|fs| fs.requests) {
                if !liveness::has_request(&self.device) || *earlier.get_or_insert(served) != served
                {
                    return;
                }
                std::thread::sleep(LOCK_PATIENCE / 10);
            }
            if liveness::waits_for_disk() {
                return;
            }
        }
    }

    pub fn figures(&self) -> Vec<(&'static str, u64)> {
        self.fs.try_lock_for(2 * LOCK_PATIENCE).map_or(Vec::new(), |fs| {
            vec![
                ("fuse_requests_total", fs.requests),
                ("fuse_nodes", fs.nodes.len() as u64),
                ("fuse_parked_nodes", fs.nodes.parking.len() as u64),
            ]
        })
    }
}
