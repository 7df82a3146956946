//! Making files on this machine. The daemon runs in the sandbox, so what it sends is not trusted
//! with our disk.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps, futimens, utimensat};
use tarball::{Entry, Kind};

use super::{Report, Step};

pub fn unpack(stream: impl Read, step: &Step, report: &Report) -> anyhow::Result<()> {
    // Each is known to be a directory and no symlink. No entry may lie anywhere else.
    let mut parents: HashSet<_> = step.is_contents_only.then(PathBuf::new).into_iter().collect();
    let (top, mut dirs, mut not_utf8, mut buffer) =
        (Path::new(&step.to), Vec::new(), 0, vec![0; 1 << 20]);
    tarball::read(stream, |entry, content| {
        let below = Path::new(OsStr::from_bytes(&entry.path));
        let path = if entry.path.is_empty() { top.to_owned() } else { top.join(below) };
        match &entry.kind {
            Kind::Dir if entry.path.is_empty() && step.is_contents_only => {}
            _ if below.to_str().is_none() => not_utf8 += 1,
            Kind::Symlink { target } if str::from_utf8(target).is_err() => not_utf8 += 1,
            Kind::Special => report.skipped_special(Path::new(&step.from).join(below)),
            kind => {
                let is_placed =
                    below.parent().map_or(*kind == Kind::Dir, |it| parents.contains(it));
                ensure!(is_placed, "the daemon sent {below:?} without its directory");
                let fill = |file: &mut File| loop {
                    match content.read(&mut buffer)? {
                        0 => return Ok(()),
                        count => file
                            .write_all(&buffer[..count])
                            .map(|()| report.progress.inc(count as u64))?,
                    }
                };
                place(&path, &entry, fill).with_context(|| format!("{below:?}"))?;
                if *kind == Kind::Dir {
                    parents.insert(below.to_owned());
                    dirs.push((path, entry));
                }
            }
        }
        Ok(())
    })?;
    report.skipped_not_utf8(not_utf8, &step.from);
    // Last, since a directory may be read-only, and filling it changes its time.
    for (path, entry) in dirs.iter().rev() {
        let set =
            fs::set_permissions(path, permissions(entry)).and_then(|()| set_time(path, entry));
        set.with_context(|| format!("{path:?}"))?;
    }
    Ok(())
}

/// A file or link is made beside its place and then renamed: never written through a symlink, and
/// never onto a directory.
pub fn place(
    path: &Path,
    entry: &Entry,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> anyhow::Result<()> {
    let existing = path.symlink_metadata().ok().map(|metadata| metadata.file_type());
    let parent = path.parent().unwrap_or(path);
    let mut builder = tempfile::Builder::new();
    let beside = builder.prefix(".computerd-");
    let temporary = match &entry.kind {
        Kind::Dir if existing.is_some_and(|kind| kind.is_dir()) => return Ok(()),
        Kind::Dir => return Ok(fs::create_dir(path)?),
        _ if existing.is_some_and(|kind| !kind.is_file() && !kind.is_symlink()) => {
            bail!("a directory or a special file is in the way")
        }
        Kind::Symlink { target } => {
            let link = beside.make_in(parent, |link| symlink(OsStr::from_bytes(target), link))?;
            set_time(link.path(), entry)?;
            link.into_temp_path()
        }
        Kind::File { .. } => {
            let mut file = beside.tempfile_in(parent)?;
            fill(file.as_file_mut())?;
            file.as_file().set_permissions(permissions(entry))?;
            futimens(&file, &times(entry))?;
            file.into_temp_path()
        }
        Kind::HardLink { .. } | Kind::Special => {
            bail!("it is not a file, a directory or a symlink")
        }
    };
    Ok(temporary.persist(path)?)
}

/// Set-id bits from a sandbox are dropped.
fn permissions(entry: &Entry) -> Permissions {
    Permissions::from_mode(entry.mode & 0o1777)
}

fn set_time(path: &Path, entry: &Entry) -> io::Result<()> {
    Ok(utimensat(CWD, path, &times(entry), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn times(entry: &Entry) -> Timestamps {
    let (seconds, ms) = (entry.mtime_ms.div_euclid(1000), entry.mtime_ms.rem_euclid(1000));
    let time = Timespec { tv_sec: seconds, tv_nsec: ms * 1_000_000 };
    Timestamps { last_access: time, last_modification: time }
}
