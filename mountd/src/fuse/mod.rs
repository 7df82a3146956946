//! The FUSE backend: a mount whose files the kernel caches, and that outlives this process.

mod announce;
mod arena;
mod background;
mod bursts;
mod content;
mod convert;
mod fs;
mod linger;
mod listing;
mod nodes;
mod notices;
mod parking;
mod refresh;
mod requests;
mod script;

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use fuser::{INodeNo, Session, SessionACL};
use ipc::Fd;
use ipc::config::{FuseConnection, MountdConfig};
use ipc::link::{Dialer, packet_pair};
use parking_lot::Mutex;
use rustix::thread::CapabilitySet;

pub use self::announce::{Effect, Paused};
use self::arena::Cell;
use self::bursts::Bursts;
use self::fs::Fs;
use self::nodes::Nodes;
use self::notices::{Notice, Notices};
use self::requests::Requests;
use crate::spawn_vital;
use crate::tree::Inode;
use crate::workspace::Files;

pub struct Mount {
    fs: Mutex<Fs>,
    root: Inode,
    notices: OnceLock<Notices>,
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
        let (listings, script, unannounced, read_buffer) = Default::default();
        let fs = Mutex::new(Fs {
            files,
            nodes,
            listings,
            script,
            unannounced,
            read_buffer,
            is_overlay,
            may_give_away: has_cap_chown().context("cannot read /proc/self/status")?,
            requests: 0,
            bursts: Bursts::new(config.bursts.clone()),
        });
        let (notices, is_repeating) = Default::default();
        let mount =
            Arc::new(Self { fs, root, notices, witness: config.witness.clone(), is_repeating });

        let session =
            handshake(Requests::new(mount.clone(), connection.device.clone())?, &connection)
                .context("cannot set up the FUSE session")?;
        let serving = session.as_fd().as_raw_fd();
        let _ = mount.notices.set(Notices::start(
            session.notifier(),
            root,
            serving,
            connection.clone_of_device,
        )?);
        if !config.first_start && session.notifier().resend().is_err() {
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

    fn notify(&self, notices: Vec<Notice>) {
        if !notices.is_empty() {
            self.notices.wait().deliver(notices);
        }
    }

    fn to_kernel(&self, id: Inode) -> INodeNo {
        INodeNo(swap_root(self.root, id))
    }

    fn to_tree(&self, node: INodeNo) -> Inode {
        swap_root(self.root, node.0)
    }
}

fn has_cap_chown() -> Result<bool> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let set = status.lines().find_map(|line| line.strip_prefix("CapEff:")).context("no CapEff")?;
    Ok(u64::from_str_radix(set.trim(), 16)? & CapabilitySet::CHOWN.bits() != 0)
}

/// The kernel's root is node 1, so that number and the root's own change places.
fn swap_root(root: Inode, id: u64) -> u64 {
    match id {
        1 => root,
        id if id == root => 1,
        id => id,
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
    replace_descriptor(session.as_fd().as_raw_fd(), connection.device.as_fd())?;
    Ok(session)
}

/// Makes the session's descriptor `number` lead to what `with` does.
#[expect(unsafe_code)]
fn replace_descriptor(number: RawFd, with: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: both are open, and the session goes on owning an open descriptor of that number.
    let result = unsafe { libc::dup3(with.as_raw_fd(), number, libc::O_CLOEXEC) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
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
