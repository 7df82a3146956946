//! Keeps the versions that a push displaced before the host had seen them.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;

use crate::tree::{Handle, Stat};

/// Past this, the oldest batches go. The newest always stays.
const MAX_BYTES: u64 = 1 << 30;

/// Commands wait while a file is copied.
const MAX_COPY_BYTES: u64 = 64 << 20;

pub struct Recovery {
    dir: PathBuf,
    count: AtomicU64,
}

impl Recovery {
    pub fn new(dir: PathBuf) -> Self {
        Self { dir, count: AtomicU64::new(0) }
    }

    pub fn count(&self) -> u64 {
        self.count.load(Ordering::Relaxed)
    }

    /// Saves `name` of `dir` as `path` in the directory of `batch`, and returns where that is.
    pub fn keep(&self, batch: &str, path: &[u8], dir: &Handle, stat: &Stat) -> Result<PathBuf> {
        let mut segments = path.split(|&byte| byte == b'/');
        let name = segments.next_back().unwrap_or_default();
        fs::create_dir_all(self.dir.join(batch))?;
        let mut into = Handle::root(File::open(self.dir.join(batch))?.into())?;
        for segment in segments {
            match rustix::fs::mkdirat(&into, segment, Mode::RWXU) {
                Ok(()) | Err(Errno::EXIST) => into = into.open_dir(segment)?,
                Err(errno) => return Err(errno.into()),
            }
        }
        // An interrupted push may have left part of a copy.
        let _ = into.remove_child(name, false);
        if stat.kind == FileType::Symlink {
            rustix::fs::symlinkat(dir.read_link(name)?, &into, name)?;
        } else {
            let (file, _) = dir.open_file(name)?;
            // A file with other names could still be changed through them.
            if stat.links > 1 || into.link_child(name, &file).is_err() {
                copy(&file, stat, &into, name).inspect_err(|_| {
                    let _ = into.remove_child(name, false);
                })?;
            }
        }
        self.count.fetch_add(1, Ordering::Relaxed);
        Ok(self.dir.join(batch).join(OsStr::from_bytes(path)))
    }

    /// Gives the file a second name in the tree's root, which takes no room and no time.
    pub fn keep_in_tree(&self, tree: &Handle, dir: &Handle, name: &[u8]) -> Result<String> {
        let shown: String = String::from_utf8_lossy(name).chars().take(40).collect();
        let kept = format!("displaced-{}-{shown}", crate::unique_name());
        tree.link_child(kept.as_bytes(), &dir.open(name, OFlags::PATH)?)?;
        self.count.fetch_add(1, Ordering::Relaxed);
        Ok(kept)
    }

    pub fn trim(&self) -> io::Result<()> {
        let mut batches: Vec<_> =
            fs::read_dir(&self.dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<_>>()?;
        // Their names begin with the time.
        batches.sort();
        let mut total = batches.pop().map_or(Ok(0), |newest| disk_usage(&newest))?;
        for batch in batches.iter().rev() {
            total += disk_usage(batch)?;
            if total > MAX_BYTES {
                tracing::warn!(
                    "removing {batch:?} to keep recovered files under {MAX_BYTES} bytes"
                );
                fs::remove_dir_all(batch)?;
            }
        }
        Ok(())
    }
}

fn copy(file: &Handle, stat: &Stat, into: &Handle, name: &[u8]) -> rustix::io::Result<()> {
    if stat.size > MAX_COPY_BYTES {
        return Err(Errno::FBIG);
    }
    let copy =
        into.create(name, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, stat.mode & 0o777)?;
    while rustix::fs::sendfile(&copy, file, None, 1 << 30)? > 0 {}
    copy.sync()
}

fn disk_usage(top: &Path) -> io::Result<u64> {
    let (mut total, mut pending) = (0, vec![top.to_owned()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(dir)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            total += metadata.len().max(4096);
            if metadata.is_dir() {
                pending.push(entry.path());
            }
        }
    }
    Ok(total)
}
