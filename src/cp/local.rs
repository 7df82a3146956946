//! This machine's end of a copy.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use http_body_util::BodyExt;
use indicatif::ProgressBar;
use rpcd::api::{FileInfo, FileKind, Listing};
use rustix::fs::{
    AtFlags, CWD, Mode, OFlags, ResolveFlags, Timespec, Timestamps, openat2, utimensat,
};

use super::remote::Remote;
use super::{Landing, Plan, Side, Step, join};
use crate::client::printable;
use crate::signals::{Signal, Signals};

pub struct Local;

impl Side for Local {
    async fn stat(&self, path: &str) -> anyhow::Result<Option<FileInfo>> {
        match fs::symlink_metadata(path) {
            Ok(metadata) => describe(path, String::new(), &metadata).map(Some),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error).with_context(|| path.to_owned()),
        }
    }

    async fn list(&self, path: &str) -> anyhow::Result<Listing> {
        let mut listing = Listing { entries: Vec::new(), omitted: 0 };
        for entry in fs::read_dir(path)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            match utf8(entry.file_name())
                .and_then(|name| describe(&join(path, &name), name, &metadata))
            {
                Ok(info) => listing.entries.push(info),
                Err(error) if error.is::<io::Error>() => return Err(error),
                Err(_) => listing.omitted += 1,
            }
        }
        Ok(listing)
    }

    fn follow(&self, path: &str, _: &FileInfo) -> anyhow::Result<Landing> {
        let target = fs::metadata(path).with_context(|| format!("cannot follow {path}"))?;
        // A link such as /dev/stdout means an open file, whatever name that has.
        let by_name = openat2(CWD, path, OFlags::PATH, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
        if !target.is_file() || by_name.is_err() {
            return Ok(Landing::Stream);
        }
        utf8(fs::canonicalize(path)?.into()).map(Landing::Path)
    }
}

fn describe(path: &str, name: String, metadata: &Metadata) -> anyhow::Result<FileInfo> {
    let (kind, target) = match metadata.file_type() {
        kind if kind.is_file() => (FileKind::File, None),
        kind if kind.is_dir() => (FileKind::Dir, None),
        kind if kind.is_symlink() => (FileKind::Symlink, Some(utf8(fs::read_link(path)?.into())?)),
        _ => (FileKind::Other, None),
    };
    let mode = format!("{:o}", metadata.mode() & 0o1777);
    let mtime_ms =
        metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000);
    Ok(FileInfo { name, kind, mode, size: metadata.len(), mtime_ms, target, etag: String::new() })
}

fn utf8(name: std::ffi::OsString) -> anyhow::Result<String> {
    name.into_string().map_err(|name| anyhow!("{name:?} is not UTF-8, so it cannot be sent"))
}

pub async fn download(remote: &Remote, plan: &Plan) -> anyhow::Result<()> {
    if let (true, [step]) = (plan.is_stream, &plan.steps[..]) {
        let stream = fs::File::create(&step.to).with_context(|| step.to.clone())?;
        return fill(remote, step, stream, &plan.progress).await;
    }
    let mut signals = Signals::catch(&[Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM])?;
    // Giving up removes the unfinished file.
    let signal = tokio::select! {
    created = create_all(remote, plan) => return created,
    signal = signals.next() => signal,
    };
    std::process::exit(128 + signal as i32)
}

async fn create_all(remote: &Remote, plan: &Plan) -> anyhow::Result<()> {
    for step in &plan.steps {
        create(remote, step, &plan.progress).await.with_context(|| printable(&step.to))?;
    }
    // Last, since a directory may be read-only, and filling it changes its time.
    for step in plan.steps.iter().rev().filter(|step| step.info.kind == FileKind::Dir) {
        set_attributes(step.to.as_ref(), &step.info).with_context(|| printable(&step.to))?;
    }
    Ok(())
}

/// A file or link is made beside its place and then renamed: never written through a symlink, and
/// never onto a directory.
async fn create(remote: &Remote, step: &Step, progress: &ProgressBar) -> anyhow::Result<()> {
    let path = Path::new(&step.to);
    let existing = path.symlink_metadata().ok().map(|metadata| metadata.file_type());
    let parent = path.parent().unwrap_or(path);
    let mut builder = tempfile::Builder::new();
    let beside = builder.prefix(".computerd-");
    let temporary = match step.info.kind {
        FileKind::Dir if existing.is_some_and(|kind| kind.is_dir()) => return Ok(()),
        FileKind::Dir => return Ok(fs::create_dir(path)?),
        _ if existing.is_some_and(|kind| !kind.is_file() && !kind.is_symlink()) => {
            bail!("a directory or a special file is in the way")
        }
        FileKind::Symlink => {
            let target = step.info.target.as_deref().unwrap_or_default();
            beside.make_in(parent, |link| symlink(target, link))?.into_temp_path()
        }
        _ => {
            let mut file = beside.tempfile_in(parent)?;
            fill(remote, step, &mut file, progress).await?;
            file.into_temp_path()
        }
    };
    set_attributes(&temporary, &step.info)?;
    Ok(temporary.persist(path)?)
}

async fn fill(
    remote: &Remote,
    step: &Step,
    mut file: impl Write,
    progress: &ProgressBar,
) -> anyhow::Result<()> {
    let mut answer = remote.read(&step.from).await?;
    while let Some(frame) = answer.frame().await {
        let bytes = frame.context("the download was cut short")?.into_data().unwrap_or_default();
        file.write_all(&bytes)?;
        progress.inc(bytes.len() as u64);
    }
    Ok(())
}

/// Set-id bits from a sandbox are dropped.
fn set_attributes(path: &Path, info: &FileInfo) -> anyhow::Result<()> {
    if info.kind != FileKind::Symlink {
        let mode = u32::from_str_radix(&info.mode, 8)? & 0o1777;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    let (seconds, ms) = (info.mtime_ms.div_euclid(1000), info.mtime_ms.rem_euclid(1000));
    let time = Timespec { tv_sec: seconds, tv_nsec: ms * 1_000_000 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
