//! Does for mountd what only the workspace user can.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use ipc::Channel;
use ipc::link::Acceptor;
use ipc::witness::{Action, Repeat, Request, STAGE};
use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMaps};
use rustix::fs::{self, AtFlags, Mode, OFlags, ResolveFlags, Timespec, Timestamps};

use crate::descendants;

/// Runs in a process of its own, which dies with execd and is replaced if it ends.
pub fn serve(calls: Acceptor, mount_point: PathBuf) {
    while let Ok(mut call) = calls.accept() {
        if let Err(error) = answer(&mut call, &mount_point) {
            tracing::debug!("a call from mountd failed: {error}");
        }
    }
}

fn answer(call: &mut Channel, mount_point: &Path) -> io::Result<()> {
    match call.recv()? {
        Request::Repeat => {
            call.send(&(rustix::thread::gettid().as_raw_pid() as u32))?;
            repeat_all(&call.recv::<Vec<Repeat>>()?, mount_point)?;
            call.send(&())
        }
        Request::MappedFiles => call.send(&Vec::from_iter(mapped_files(mount_point)?)),
    }
}

/// mountd answers these requests without changing anything. So that holds for all of them, no
/// path may lead off its mount.
fn repeat_all(repeats: &[Repeat], mount_point: &Path) -> io::Result<()> {
    let directory = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let root = fs::open(mount_point, directory, Mode::empty())?;
    if fs::fstatfs(&root)?.f_type != libc::FUSE_SUPER_MAGIC {
        return Err(io::Error::other("the workspace is not mounted"));
    }
    let resolve = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
    let stage = fs::openat2(&root, STAGE, directory, Mode::empty(), resolve).ok();
    let locate = |path: &str| {
        let (parent, name) = path.rsplit_once('/').unwrap_or((".", path));
        let dir = fs::openat2(&root, parent, directory, Mode::empty(), resolve).ok()?;
        Some((dir, name.to_owned()))
    };
    for Repeat { path, action, moved_from } in repeats {
        // One fails when a command has got there first, and its own change raised the event.
        let Some((dir, name)) = locate(path) else { continue };
        let source = moved_from.as_deref().and_then(locate);
        if source.is_none_or(|(from, old)| fs::renameat(from, old, &dir, &name).is_err()) {
            let _ = repeat(&dir, &name, *action, stage.as_ref());
        }
    }
    Ok(())
}

fn repeat(
    dir: &OwnedFd,
    name: &str,
    action: Action,
    stage: Option<&OwnedFd>,
) -> rustix::io::Result<()> {
    let some_time = Timespec::default();
    // inotify reports a new mtime alone as a modification, and both times as a new attribute.
    let touch = |last_access| {
        let times = Timestamps { last_access, last_modification: some_time };
        fs::utimensat(dir, name, &times, AtFlags::SYMLINK_NOFOLLOW)
    };
    let modify = || touch(Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT });
    match action {
        Action::CreateFile => {
            // Its closing tells watchers that the file is whole.
            let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
            let _file = fs::openat(dir, name, flags, Mode::RUSR);
            modify()
        }
        Action::CreateDir => fs::mkdirat(dir, name, Mode::RWXU),
        Action::CreateSymlink => fs::symlinkat(name, dir, name),
        Action::Modify => {
            // Opening it for writing would need the right to, and keep others from running it.
            let _ = stage.map(|stage| fs::renameat(stage, name, dir, name));
            // Last, so that the kernel is left knowing the real file by its name.
            modify()
        }
        Action::ChangeMode => touch(some_time),
        Action::Unlink => fs::unlinkat(dir, name, AtFlags::empty()),
        // If that fails, a look-up has the kernel let go of the directory.
        Action::RemoveDir => fs::unlinkat(dir, name, AtFlags::REMOVEDIR)
            .or_else(|_| fs::statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).map(drop)),
    }
}

fn mapped_files(mount_point: &Path) -> io::Result<BTreeSet<String>> {
    let prefix = format!("{}/", mount_point.canonicalize()?.display());
    let mut files = BTreeSet::new();
    for pid in descendants::all_pids() {
        // Another user's process, or one that has just ended.
        let Ok(maps) = std::fs::read(format!("/proc/{pid}/maps")) else { continue };
        let maps = String::from_utf8_lossy(&maps);
        files.extend(maps.lines().filter_map(|line| writable_shared_file(line, &prefix)));
    }
    Ok(files)
}

fn writable_shared_file(mapping: &str, prefix: &str) -> Option<String> {
    // The slash keeps the parser from trimming a name that ends in a space.
    let line = mapping.contains(prefix).then(|| format!("{mapping}/"))?;
    let map = MemoryMaps::from_buf_read(line.as_bytes()).ok()?.0.pop()?;
    let MMapPath::Path(path) = map.pathname else { return None };
    let name = path.to_str()?.strip_prefix(prefix)?.strip_suffix('/')?;
    let is_wanted = map.perms.contains(MMPermissions::WRITE | MMPermissions::SHARED);
    is_wanted.then(|| name.replace("\\012", "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn picks_writable_shared_mappings_in_the_workspace() {
        let file = |access, path| {
            writable_shared_file(&format!("7f00-7f01 {access} 00000000 fe:00 12     {path}"), "/w/")
        };
        assert_eq!(file("rw-s", "/w/my data\\012.db").as_deref(), Some("my data\n.db"));
        assert_eq!(file("rw-s", "/w/a ").as_deref(), Some("a "));
        assert_eq!(file("rw-p", "/w/a"), None);
        assert_eq!(file("r--s", "/w/a"), None);
        assert_eq!(file("rw-s", "/work/a"), None);
    }
}
