//! Gives mountd's files to the user that it now acts as, and closes their directories to commands.
//!
//! Whatever is in those directories may have been planted. So no symlink is followed, no mount is
//! crossed, and a node changes hands only if it belongs to a user that mountd has been.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ipc::beneath::{self, Mounts};
use ipc::config::User;
use rustix::fs::{self, AtFlags, Dir, FileType, Gid, Mode, OFlags, Stat, Uid};
use rustix::io::{Errno, Result};

/// Beside mountd's directory, out of its reach. Its owner is the user who has the files in there.
const MARKER: &str = "mountd.owner";
/// Where mountd stages a push, in a tree that is on another mount than its state.
pub const STAGING_IN_TREE: &CStr = c".computerd-staging";

/// `directory` is mountd's in the state. Does little unless the user has changed.
pub fn state(directory: &Path, user: &User, group: u32) -> std::io::Result<()> {
    let marker = directory.with_file_name(MARKER);
    let marked = marker.symlink_metadata().ok().map(|found| found.uid());
    // Version 0.1 left no marker, and gave the directory to mountd's own uid.
    let owner = Some(directory.metadata()?.uid()).filter(|&uid| uid != 0 || marked.is_none());
    let earlier: Vec<_> = marked.into_iter().chain(owner).filter(|&uid| uid != user.uid).collect();
    if !earlier.is_empty() {
        let top = open(directory, OFlags::DIRECTORY)?;
        names(&top)?.iter().try_for_each(|name| tree(&top, name, &earlier, user))?;
    }
    if marked != Some(user.uid) {
        std::os::unix::fs::fchown(File::create(&marker)?, Some(user.uid), None)?;
    }
    Ok(close(directory, group)?)
}

/// Lets only root and `group` in. Were the workspace user its owner, a command could open it again.
pub fn close(directory: &Path, group: u32) -> Result<()> {
    let directory = open(directory, OFlags::DIRECTORY)?;
    fs::fchown(&directory, Some(Uid::ROOT), Some(Gid::from_raw(group)))?;
    fs::fchmod(&directory, Mode::RWXU | Mode::RWXG)
}

/// Gives away a file whoever owns it, unless it has another name. A missing one is no error.
pub fn lone_file(path: &Path, user: &User) -> Result<()> {
    let file = match open(path, OFlags::PATH) {
        Err(Errno::NOENT) => return Ok(()),
        file => file?,
    };
    let stat = fs::fstat(&file)?;
    let is_lone = FileType::from_raw_mode(stat.st_mode).is_file() && stat.st_nlink == 1;
    if is_lone && stat.st_uid != user.uid { give(&file, user) } else { Ok(()) }
}

/// Gives `user` what belongs to any of `earlier` at and below `name`. A directory changes hands
/// after its contents, so its owner shows whether a run was cut short.
fn tree(parent: impl AsFd, name: &CStr, earlier: &[u32], user: &User) -> Result<()> {
    let mut open: Vec<_> = Node::open(parent, name)?.into_iter().collect();
    while let Some(mut node) = open.pop() {
        if let Some(name) = node.unvisited.pop() {
            let child = Node::open(&node.fd, &name)?;
            open.extend([node].into_iter().chain(child));
        } else if earlier.contains(&node.stat.st_uid) {
            give(&node.fd, user)?;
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
        Ok(found) if is_earlier(found.st_uid) => tree(parent, name, &[found.st_uid], user),
        _ => Ok(()),
    }
}

struct Node {
    fd: OwnedFd,
    stat: Stat,
    unvisited: Vec<CString>,
}

impl Node {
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

fn give(node: impl AsFd, user: &User) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(user.uid), Gid::from_raw(user.gid));
    fs::chownat(node, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)
}
