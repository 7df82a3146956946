//! Mounting and unmounting. Nothing here waits for mountd without a limit.

use std::collections::VecDeque;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ipc::Fd;
use ipc::config::{FuseConnection, NODE_TABLE_BYTES};
use rustix::fs::{AtFlags, CWD, MemfdFlags, Mode, OFlags, ResolveFlags, StatxFlags, statx};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Resource, geteuid, getrlimit};

use crate::mount_table::MountTable;
use crate::paths;

pub const FILESYSTEM: &str = "fuse.computerd";
const PATIENCE: Duration = Duration::from_secs(2);

/// Dropping it aborts the connection and detaches the mount.
pub struct Mount {
    path: PathBuf,
}

impl Mount {
    /// `path` has its symlinks resolved.
    pub fn new(path: &Path) -> anyhow::Result<(Self, FuseConnection)> {
        // The witness needs it. This also keeps FUSE off gVisor, whose own has no notifications.
        rustix::fs::openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::empty()).context(
            "FUSE needs openat2, which gVisor lacks and systemd's RestrictSUIDSGID disables",
        )?;
        ensure!(
            getrlimit(Resource::Fsize).current.is_none_or(|most| most >= NODE_TABLE_BYTES),
            "FUSE needs a sparse file of {} GiB in memory; raise `ulimit -f`",
            NODE_TABLE_BYTES >> 30
        );
        let device = if geteuid().is_root() { mount_as_root(path) } else { mount_as_user(path) }?;
        let mount = Self { path: path.to_owned() };
        let mut init_request = vec![0; 16 << 10];
        let length =
            rustix::io::read(&device, &mut init_request).context("cannot read /dev/fuse")?;
        init_request.truncate(length);
        let memory = Fd::new(
            rustix::fs::memfd_create("computerd-nodes", MemfdFlags::CLOEXEC)
                .context("cannot make FUSE's table of nodes")?,
        );
        let parking = ipc::link::packet_pair().context("cannot make a socket for FUSE")?;
        let clone_of_device = clone_device(&device).context("cannot clone /dev/fuse")?;
        Ok((mount, FuseConnection { device, clone_of_device, init_request, memory, parking }))
    }

    /// Unmounts if nothing uses the mount. mountd may be asked to write cached pages meanwhile.
    pub fn release(&self) {
        if self.is_in_place() {
            let path = self.path.clone();
            patiently(move || unmount(&path, UnmountFlags::empty()));
        }
    }

    fn is_in_place(&self) -> bool {
        MountTable::read().is_ok_and(|table| table.has(&self.path, FILESYSTEM))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if self.is_in_place()
            && let Err(error) = force_unmount(&self.path)
        {
            tracing::error!("{error:#}");
        }
    }
}

/// Whether the computerd mount at `path` is served.
fn is_alive(path: &Path) -> bool {
    let path = path.to_owned();
    patiently(move || rustix::fs::statfs(path).is_ok()) == Some(true)
}

/// Fails if a daemon serves `path`, and may remove what a killed one left. Returns the mounts that remain.
pub fn ensure_unserved(path: &Path, may_unmount: bool) -> anyhow::Result<MountTable> {
    loop {
        let table = MountTable::read()?;
        if !table.has(path, FILESYSTEM) {
            return Ok(table);
        }
        ensure!(!is_alive(path), paths::in_use(path));
        if !may_unmount {
            return Ok(table);
        }
        force_unmount(path)?;
        tracing::info!("removed a stale mount from {path:?}");
    }
}

fn mount_as_root(path: &Path) -> anyhow::Result<Fd> {
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device.context("cannot open /dev/fuse (a container needs --device /dev/fuse)")?;
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    ))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOATIME;
    rustix::mount::mount("computerd", path, FILESYSTEM, flags, options.as_c_str()).context(
        "the mount was refused (a container needs CAP_SYS_ADMIN, and no AppArmor rule against it)",
    )?;
    Ok(Fd::new(device))
}

#[allow(unsafe_code)]
fn clone_device(device: &Fd) -> anyhow::Result<Fd> {
    nix::ioctl_read!(fuse_dev_ioc_clone, 229, 0, u32);
    let clone = File::options().read(true).write(true).open("/dev/fuse")?;
    let mut original = device.as_fd().as_raw_fd() as u32;
    // SAFETY: both descriptors are open, and the kernel reads one `u32` from the pointer.
    unsafe { fuse_dev_ioc_clone(clone.as_raw_fd(), &raw mut original) }?;
    Ok(Fd::new(clone))
}

fn mount_as_user(path: &Path) -> anyhow::Result<Fd> {
    let (ours, theirs) = UnixStream::pair()?;
    let options = "-ofsname=computerd,subtype=computerd,default_permissions,nosuid,nodev,noatime";
    fusermount(options, path, OwnedFd::from(theirs).into())?;
    let mut fds = VecDeque::new();
    ipc::frame::receive_with_fds(ours.as_fd(), &mut [0], &mut fds)?;
    fds.pop_front().context("fusermount3 sent no descriptor")
}

fn force_unmount(path: &Path) -> anyhow::Result<()> {
    let owned = path.to_owned();
    let result = patiently(move || unmount(&owned, UnmountFlags::FORCE | UnmountFlags::DETACH));
    result.context("timed out").flatten().with_context(|| format!("cannot unmount {path:?}"))
}

fn unmount(path: &Path, flags: UnmountFlags) -> anyhow::Result<()> {
    if geteuid().is_root() {
        return Ok(rustix::mount::unmount(path, flags | UnmountFlags::NOFOLLOW)?);
    }
    // fusermount3 cannot force, but the connection's files belong to the user who mounted.
    if flags.contains(UnmountFlags::FORCE)
        && let Ok(root) = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())
    {
        let _ = fs::write(format!("/sys/fs/fuse/connections/{}/abort", root.stx_dev_minor), "1");
    }
    fusermount(if flags.is_empty() { "-u" } else { "-uz" }, path, Stdio::null())
}

/// When it mounts, fusermount3 sends the open device to the socket that is its standard input.
fn fusermount(option: &str, path: &Path, socket: Stdio) -> anyhow::Result<()> {
    let mut command = Command::new("fusermount3");
    command.args([option, "--"]).arg(path).env("_FUSE_COMMFD", "0").stdin(socket);
    let output = command.env_remove("RPC_CLIENT_SECRET").output();
    let output = output.context("cannot run fusermount3 (it is in the fuse3 package)")?;
    if !output.status.success() {
        bail!("{}", String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}

/// `None` if `work` takes too long. Its thread is freed when the connection is aborted.
fn patiently<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (done, result) = mpsc::channel();
    std::thread::Builder::new().spawn(move || done.send(work())).ok()?;
    result.recv_timeout(PATIENCE).ok()
}
