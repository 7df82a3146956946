//! Opens a path below a directory, through no symlink: by `openat2`, or without it as under gVisor.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{
    self, AtFlags, FileType, Mode, OFlags, ResolveFlags, Statx, StatxAttributes, StatxFlags,
};
use rustix::io::{Errno, Result};

const NODE: OFlags = OFlags::PATH.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

/// For a call about a descriptor itself. Without the second, gVisor follows one that is a symlink.
pub const ITSELF: AtFlags = AtFlags::EMPTY_PATH.union(AtFlags::SYMLINK_NOFOLLOW);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mounts {
    Cross,
    /// With `EXDEV`.
    Refuse,
}

/// With `O_PATH`, a symlink at the end is opened as itself. `path` has no `..` in it.
pub fn open(
    dir: impl AsFd,
    path: &[u8],
    flags: OFlags,
    mode: Mode,
    mounts: Mounts,
) -> Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
    let mut resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
    resolve.set(ResolveFlags::NO_XDEV, mounts == Mounts::Refuse);
    match fs::openat2(&dir, path, flags, mode, resolve) {
        Err(Errno::NOSYS) => open_by_steps(dir.as_fd(), path, flags, mode, mounts),
        opened => opened,
    }
}

/// cap-std keeps each step below the last. Given a whole path, it would follow symlinks that stay
/// inside, and it knows nothing of mounts.
fn open_by_steps(
    top: BorrowedFd<'_>,
    path: &[u8],
    flags: OFlags,
    mode: Mode,
    mounts: Mounts,
) -> Result<OwnedFd> {
    let errno = |error| Errno::from_io_error(&error).unwrap_or(Errno::XDEV);
    let mut names = path.split(|&byte| byte == b'/');
    let last = names.next_back().unwrap_or_default();
    if last == b".." || path.starts_with(b"/") {
        return Err(Errno::XDEV);
    }
    let admit = |dir: &File, name: &[u8], node: OwnedFd| {
        if mounts == Mounts::Refuse && name != b"." {
            let found = fs::statx(&node, "", ITSELF, StatxFlags::TYPE)?;
            if is_mount(dir, name, &found, fs::fstat(dir)?.st_dev)? {
                return Err(Errno::XDEV);
            }
        }
        Ok(node)
    };
    let mut dir = File::from(top.try_clone_to_owned().map_err(errno)?);
    for name in names.filter(|name| !name.is_empty()) {
        let next = cap_primitives::fs::open_dir_nofollow(&dir, OsStr::from_bytes(name).as_ref());
        dir = admit(&dir, name, next.map_err(errno)?.into())?.into();
    }
    admit(&dir, last, fs::openat(&dir, last, flags, mode)?)
}

/// Whether `found`, which is `name` in `dir` on `device`, is the root of a mount.
pub fn is_mount(dir: impl AsFd, name: &[u8], found: &Statx, device: u64) -> Result<bool> {
    if found.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT) {
        return Ok(found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT));
    }
    // gVisor does not say, but gives each filesystem a device of its own.
    let is_elsewhere = fs::makedev(found.stx_dev_major, found.stx_dev_minor) != device;
    if !is_elsewhere || FileType::from_raw_mode(found.stx_mode.into()).is_dir() {
        return Ok(is_elsewhere);
    }
    // The files of an overlay have the devices of its layers.
    let filesystem = match name {
        b"" => fs::fstatfs(dir),
        _ => fs::fstatfs(fs::openat(dir, name, NODE, Mode::empty())?),
    };
    Ok(filesystem?.f_type != libc::OVERLAYFS_SUPER_MAGIC)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn steps_reach_what_openat2_reaches() {
        let root = tempfile::tempdir().unwrap();
        let inside = |path| root.path().join("top").join(path);
        std::fs::create_dir_all(inside("a/b")).unwrap();
        for path in ["a/b/file", "../outside"] {
            std::fs::write(inside(path), "").unwrap();
        }
        for (target, name) in [("a", "in"), ("..", "out"), ("/etc", "a/far"), ("b/file", "a/link")]
        {
            symlink(target, inside(name)).unwrap();
        }
        let top = File::open(inside("")).unwrap();
        let inode = |opened: Result<OwnedFd>| opened.and_then(fs::fstat).ok().map(|it| it.st_ino);
        let reached = [".", "a", "a/b", "a//b/./file"];
        let links = ["in", "a/link"];
        let refused =
            ["in/b", "out/outside", "a/far/passwd", "..", "../outside", "a/../..", "/etc"];
        for flags in [NODE, NODE - OFlags::PATH] {
            for path in reached.iter().chain(&links).chain(&refused) {
                let (bytes, none) = (path.as_bytes(), Mode::empty());
                let by_steps =
                    inode(open_by_steps(top.as_fd(), bytes, flags, none, Mounts::Refuse));
                assert_eq!(
                    by_steps,
                    inode(open(&top, bytes, flags, none, Mounts::Refuse)),
                    "{path}"
                );
                let is_open = reached.contains(path) || flags == NODE && links.contains(path);
                assert_eq!(by_steps.is_some(), is_open, "{path}");
            }
        }
    }

    #[test]
    fn steps_stop_at_a_mount() {
        let root = File::open("/").unwrap();
        let open = |path, mounts| open_by_steps(root.as_fd(), path, NODE, Mode::empty(), mounts);
        for path in [&b"proc"[..], b"proc/version"] {
            assert_eq!(open(path, Mounts::Refuse).unwrap_err(), Errno::XDEV);
            open(path, Mounts::Cross).unwrap();
        }
    }
}
