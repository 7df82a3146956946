//! Gives mountd its files, and closes their directories to commands. What is on its way into or out
//! of the tree belongs to the workspace user, and the rest to mountd's [own user](ipc::own_user).
//!
//! Whatever is in those directories may have been planted. So no symlink is followed, no mount is
//! crossed, and a node changes hands only if it belongs to a user or group that mountd has been.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ipc::beneath::{self, Mounts};
use ipc::config::User;
use ipc::own_user::{DIRECTORY_MODE, FILE_MODE};
use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::{Errno, Result};

/// Beside mountd's directory, out of its reach. Its owner is the workspace user of the last start.
const MARKER: &str = "mountd.owner";
/// Where mountd stages a push, in a tree that is on another mount than its state.
pub const STAGING_IN_TREE: &CStr = c".computerd-staging";

/// `directory` is mountd's in the state. Does little unless a user has changed.
pub fn state(directory: &Path, user: &User, own: &User) -> std::io::Result<()> {
    let marker = directory.with_file_name(MARKER);
    let marked = marker.symlink_metadata().ok().map(|found| found.uid());
    // Version 0.1 left no marker, and gave the directory to mountd's own uid.
    let found = directory.metadata()?;
    let owner = Some(found.uid()).filter(|&uid| uid != 0 || marked.is_none());
    let earlier: Vec<_> = marked.into_iter().chain(owner).filter(|&uid| uid != user.uid).collect();
    // mountd's own ids change when its account is added, as by the package.
    let was_closed = marked.is_some() && found.uid() == 0;
    let group = Some(found.gid()).filter(|&gid| was_closed && gid != 0 && gid != own.gid);
    let is_earlier = |node: &Stat| earlier.contains(&node.st_uid) || Some(node.st_gid) == group;
    if !earlier.is_empty() || group.is_some() {
        let top = open(directory, OFlags::DIRECTORY)?;
        for name in names(&top)? {
            tree(&top, &name, is_earlier, |node| match name.to_bytes() {
                b"staging" => give(&node.fd, user),
                b"recovery" if !node.kind().is_dir() => give(&node.fd, user),
                _ => make_private(&node.fd, node.kind(), own),
            })?;
        }
    }
    if marked != Some(user.uid) {
        std::os::unix::fs::fchown(File::create(&marker)?, Some(user.uid), None)?;
    }
    Ok(close(directory, own.gid)?)
}

/// Lets only root and `group` in. Were the workspace user its owner, a command could open it again.
pub fn close(directory: &Path, group: u32) -> Result<()> {
    let directory = open(directory, OFlags::DIRECTORY)?;
    fs::fchown(&directory, Some(Uid::ROOT), Some(Gid::from_raw(group)))?;
    fs::fchmod(&directory, Mode::from_raw_mode(DIRECTORY_MODE))
}

/// Gives `own` a file whoever owns it, unless it has another name. A missing one is no error.
pub fn lone_file(path: &Path, own: &User) -> Result<()> {
    let file = match open(path, OFlags::PATH) {
        Err(Errno::NOENT) => return Ok(()),
        file => file?,
    };
    let stat = fs::fstat(&file)?;
    let is_lone = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_nlink == 1;
    let is_done = (stat.st_uid, stat.st_gid, stat.st_mode & 0o777) == (own.uid, own.gid, FILE_MODE);
    if is_lone && !is_done { make_private(&file, FileType::RegularFile, own) } else { Ok(()) }
}

/// Hands over what `is_earlier` at and below `name`. A directory changes hands
/// after its contents, so its owner shows whether a run was cut short.
fn tree(
    parent: impl AsFd,
    name: &CStr,
    is_earlier: impl Fn(&Stat) -> bool,
    hand_over: impl Fn(&Node) -> Result<()>,
) -> Result<()> {
    let mut open: Vec<_> = Node::open(parent, name)?.into_iter().collect();
    while let Some(mut node) = open.pop() {
        if let Some(name) = node.unvisited.pop() {
            let child = Node::open(&node.fd, &name)?;
            open.extend([node].into_iter().chain(child));
        } else if is_earlier(&node.stat) {
            hand_over(&node)?;
        }
    }
    Ok(())
}

/// Gives `user` what the owner of `name` has at and below it, if that owner `is_earlier`.
pub fn tree_of_its_owner(
    parent: impl AsFd,
    name: &CStr,
    is_earlier: impl Fn(u32) -> bool,
    user: &User,
) -> Result<()> {
    match fs::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW) {
        Ok(found) if is_earlier(found.st_uid) => {
            tree(parent, name, |node| node.st_uid == found.st_uid, |node| give(&node.fd, user))
        }
        _ => Ok(()),
    }
}

struct Node {
    fd: OwnedFd,
    stat: Stat,
    unvisited: Vec<CString>,
}

impl Node {
    fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }

    /// `None` for a mount.
    fn open(parent: impl AsFd, name: &CStr) -> Result<Option<Self>> {
        let name = name.to_bytes();
        let fd = match beneath::open(parent, name, OFlags::PATH, Mode::empty(), Mounts::Refuse) {
            Err(Errno::XDEV | Errno::NOENT) => return Ok(None),
            fd => fd?,
        };
        let stat = fs::fstat(&fd)?;
        let is_directory = FileType::from_raw_mode(stat.st_mode).is_dir();
        let unvisited = if is_directory { names(&fd)? } else { Vec::new() };
        Ok(Some(Self { fd, stat, unvisited }))
    }
}

/// `path` is absolute.
pub fn open(path: &Path, flags: OFlags) -> Result<OwnedFd> {
    let root = fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let below_root = &path.as_os_str().as_encoded_bytes()[1..];
    beneath::open(root, below_root, flags, Mode::empty(), Mounts::Cross)
}

fn names(directory: impl AsFd) -> Result<Vec<CString>> {
    let listing = fs::openat(directory, ".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let names = Dir::new(listing)?.map(|entry| Ok(entry?.file_name().to_owned()));
    let mut names = names.collect::<Result<Vec<_>>>()?;
    names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
    Ok(names)
}

fn make_private(node: &OwnedFd, kind: FileType, own: &User) -> Result<()> {
    let mode = if kind.is_dir() { DIRECTORY_MODE } else { FILE_MODE };
    if !kind.is_symlink() {
        fs::chmod(format!("/proc/self/fd/{}", node.as_raw_fd()), Mode::from_raw_mode(mode))?;
    }
    give(node, own)
}

fn give(node: impl AsFd, user: &User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    fs::chownat(node, "", Some(uid), Some(gid), beneath::ITSELF)
}
