//! The FUSE backend: a mount whose files the kernel caches, and that outlives this process.

mod announce;
mod arena;
mod content;
mod fs;
mod linger;
mod listing;
mod nodes;
mod parking;
mod requests;
mod script;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use fuser::{INodeNo, Notifier, Session, SessionACL};
use ipc::Fd;
use ipc::config::{FuseConnection, MountdConfig};
use ipc::link::{Dialer, packet_pair};
use parking_lot::Mutex;

pub use self::announce::{Effect, Paused};
use self::arena::Cell;
use self::fs::Fs;
use self::nodes::Nodes;
use self::requests::Requests;
use crate::spawn_vital;
use crate::tree::Inode;
use crate::workspace::Files;

pub struct Mount {
    fs: Mutex<Fs>,
    root: Inode,
    notifier: OnceLock<Notifier>,
    witness: Dialer,
    is_repeating: AtomicBool,
}

impl Mount {
    /// Takes the connection over where an earlier mountd left it, and serves it on a thread.
    pub fn serve(
        connection: FuseConnection,
        files: Arc<Files>,
        config: &MountdConfig,
    ) -> Result<Arc<Self>> {
        let nodes = Nodes::restore(&connection, &files.tree, files.watcher.is_some())
            .context("cannot restore the node table")?;
        let (root, parking, latest_request) =
            (nodes.root, nodes.parking.clone(), nodes.arena.get(Cell::LatestRequest));
        let is_overlay = rustix::fs::fstatfs(&files.tree)?.f_type == libc::OVERLAYFS_SUPER_MAGIC;
        let (listings, script, read_buffer) = Default::default();
        let fs =
            Mutex::new(Fs { files, nodes, listings, script, read_buffer, is_overlay, requests: 0 });
        let (notifier, is_repeating) = Default::default();
        let mount =
            Arc::new(Self { fs, root, notifier, witness: config.witness.clone(), is_repeating });

        let session =
            handshake(Requests::new(mount.clone(), connection.device.clone()), &connection)
                .context("cannot set up the FUSE session")?;
        let notifier = mount.notifier.get_or_init(|| session.notifier());
        if !config.first_start && notifier.resend().is_err() {
            fail_lost_requests(&connection.device, latest_request);
        }
        spawn_vital("fuse", move || session.run())?;
        spawn_vital("parking", move || parking.run())?;
        Ok(mount)
    }

    /// False while one request keeps the others waiting.
    pub fn is_responsive(&self) -> bool {
        self.fs.try_lock_for(Duration::from_secs(1)).is_some()
    }

    pub fn figures(&self) -> Vec<(&'static str, u64)> {
        let fs = self.fs.try_lock_for(Duration::from_millis(200));
        fs.map_or(Vec::new(), |fs| {
            vec![("fuse_requests_total", fs.requests), ("fuse_nodes", fs.nodes.len() as u64)]
        })
    }

    fn notifier(&self) -> &Notifier {
        self.notifier.wait()
    }

    /// The kernel's root is node 1, so that number and the root's own change places.
    fn to_kernel(&self, id: Inode) -> INodeNo {
        INodeNo(self.to_tree(INodeNo(id)))
    }

    fn to_tree(&self, node: INodeNo) -> Inode {
        match node.0 {
            1 => self.root,
            id if id == self.root => 1,
            id => id,
        }
    }
}

/// fuser insists on a handshake, and the kernel makes only one. So fuser gets the saved request
/// over a socket, and the device then takes that socket's place.
fn handshake(requests: Requests, connection: &FuseConnection) -> io::Result<Session<Requests>> {
    let (ours, fusers) = packet_pair()?;
    rustix::io::write(&ours, &connection.init_request)?;
    let session = Session::from_fd(
        requests,
        fusers.into_owned()?,
        SessionACL::All,
        fuser::Config::default(),
    )?;
    let mut answer = [0; 256];
    let length = rustix::io::read(&ours, &mut answer)?;
    match rustix::io::write(&connection.device, &answer[..length]) {
        // An earlier mountd has answered.
        Ok(_) | Err(rustix::io::Errno::NOENT) => {}
        Err(errno) => return Err(errno.into()),
    }
    let (device, replaced) = (connection.device.as_fd().as_raw_fd(), session.as_fd().as_raw_fd());
    #[expect(unsafe_code)]
    // SAFETY: both descriptors are open, and the session goes on owning the one that is replaced.
    let result = unsafe { libc::dup3(device, replaced, libc::O_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(session) }
}

/// Before Linux 6.9 the kernel cannot send requests again, and they would wait for ever. It
/// numbers them in steps of two, and ignores an answer to one that is not waiting.
fn fail_lost_requests(device: &Fd, latest: u64) {
    for request in (latest.saturating_sub(16_384)..latest + 1024).step_by(2) {
        let answer =
            [&16u32.to_ne_bytes()[..], &(-libc::EIO).to_ne_bytes(), &request.to_ne_bytes()]
                .concat();
        let _ = rustix::io::write(device, &answer);
    }
}
