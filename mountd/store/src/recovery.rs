//! Keeps the versions that a push displaced before the host had seen them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};

use crate::error::Result;
use crate::private;
use crate::tree::{Handle, Stat, printable};

const DIRECTORY: &str = "recovery";
/// Past this, the oldest directories go. The newest always stays.
const MAX_BYTES: u64 = 1 << 30;
/// Of the files that one push displaces.
const MAX_LOGGED: u64 = 10;

pub struct Recovery {
    dir: PathBuf,
    /// The versions that have lost a conflict.
    pub(crate) count: u64,
}

impl Recovery {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self { dir: state_dir.join(DIRECTORY), count: 0 }
    }

    /// Saves `name` of `dir` as `path` in the directory `id`. Returns whether that is a second name
    /// of the same file, which later writes reach too.
    pub(crate) fn keep(&self, id: &str, path: &[u8], dir: &Handle, stat: &Stat) -> Result<bool> {
        let mut segments = path.split(|&byte| byte == b'/');
        let name = segments.next_back().unwrap_or_default();
        let mut into = Handle::root(File::open(self.dir.with_file_name(""))?.into())?;
        for segment in [DIRECTORY, id].map(str::as_bytes).into_iter().chain(segments) {
            into = private::directory(&into, segment)?;
        }
        // An interrupted push may have left part of a copy.
        let _ = into.remove_child(name, false);
        if stat.kind == FileType::Symlink {
            rustix::fs::symlinkat(dir.read_link(name)?, &into, name)?;
            return Ok(false);
        }
        let (file, _) = dir.open_file(name)?;
        // A file with other names could still be changed through them.
        if stat.links == 1 && into.link_child(name, &file).is_ok() {
            return Ok(true);
        }
        let copied = copy(&file, stat, &into, name);
        if copied.is_err() {
            let _ = into.remove_child(name, false);
        }
        Ok(copied.map(|()| false)?)
    }

    /// Counts and logs the versions in the directory `id`, which the host never had. Directories
    /// older than `since` may go to make room.
    pub fn report(&mut self, id: &str, since: &str) {
        let (top, mut count) = (self.dir.join(id), 0);
        let walked = walk(&top, |kept, metadata| {
            count += u64::from(!metadata.is_dir());
            if !metadata.is_dir() && count <= MAX_LOGGED {
                log(kept.strip_prefix(&top).unwrap_or(kept).as_os_str(), kept.as_os_str());
            }
        });
        if count > MAX_LOGGED {
            tracing::warn!("the push displaced {count} unsynced files in all");
        }
        self.count += count;
        if let Err(error) = walked.and_then(|()| self.trim(&self.dir.join(since)))
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::warn!("cannot trim the recovery directory: {error}");
        }
    }

    /// For a version that found no room here, and has another name in the tree.
    pub(crate) fn report_in_tree(&mut self, path: &[u8], kept: &str) {
        self.count += 1;
        log(printable(path), OsStr::from_bytes(kept.as_bytes()));
    }

    /// The host turned out to have had every version in the directory `id`.
    pub fn discard(&self, id: &str) {
        // What stays behind goes when it is the oldest.
        let _ = fs::remove_dir_all(self.dir.join(id));
    }

    fn trim(&self, newest: &Path) -> io::Result<()> {
        let mut dirs: Vec<_> =
            fs::read_dir(&self.dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        // Their names begin with the time.
        dirs.sort();
        let mut total = 0;
        for dir in dirs.iter().rev() {
            walk(dir, |_, metadata| total += metadata.len().max(4096))?;
            if total > MAX_BYTES && dir.as_path() < newest {
                tracing::warn!("removing {dir:?} to keep recovered files under {MAX_BYTES} bytes");
                fs::remove_dir_all(dir)?;
            }
        }
        Ok(())
    }
}

fn log(path: &OsStr, kept: &OsStr) {
    tracing::warn!(
        "a push displaced a version of {path:?} that the host never had; it is kept as {kept:?}"
    );
}

fn copy(file: &Handle, stat: &Stat, into: &Handle, name: &[u8]) -> rustix::io::Result<()> {
    let copy =
        into.create(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, stat.mode & 0o777)?;
    while rustix::fs::sendfile(&copy, file, None, 1 << 30)? > 0 {}
    copy.sync()
}

fn walk(top: &Path, mut visit: impl FnMut(&Path, &fs::Metadata)) -> io::Result<()> {
    let mut pending = vec![top.to_owned()];
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let (path, metadata) = (entry.path(), entry.metadata()?);
            visit(&path, &metadata);
            pending.extend(metadata.is_dir().then_some(path));
        }
    }
    Ok(())
}
