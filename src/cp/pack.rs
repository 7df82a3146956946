//! A directory or some files on this machine, as a tar stream.

use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use indicatif::ProgressBar;
use tarball::{Entry, Kind, Writer};

use super::{Report, Step};
use crate::client::printable;

pub struct Tree {
    top: PathBuf,
    entries: Vec<Entry>,
}

impl Tree {
    pub fn survey(step: &Step, report: &Report) -> anyhow::Result<Self> {
        let top = PathBuf::from(&step.from);
        let (mut entries, mut pending, mut not_utf8) = (Vec::new(), vec![PathBuf::new()], 0);
        if !step.is_contents_only {
            entries.push(entry("".as_ref(), Kind::Dir, &top.metadata()?));
        }
        while let Some(below) = pending.pop() {
            let dir = top.join(&below);
            for child in fs::read_dir(&dir).with_context(|| format!("{dir:?}"))? {
                let child = child?;
                let metadata = child.metadata().with_context(|| format!("{:?}", child.path()))?;
                let path = below.join(child.file_name());
                let target =
                    metadata.is_symlink().then(|| fs::read_link(child.path())).transpose()?;
                let kind = match target {
                    _ if path.to_str().is_none() => None,
                    Some(target) => target.to_str().map(|it| Kind::Symlink { target: it.into() }),
                    None if metadata.is_file() => Some(Kind::File { size: metadata.len() }),
                    None if metadata.is_dir() => Some(Kind::Dir),
                    None => Some(Kind::Special),
                };
                match kind {
                    None => not_utf8 += 1,
                    Some(Kind::Special) => report.skipped_special(child.path()),
                    Some(kind) => {
                        entries.push(entry(&path, kind, &metadata));
                        pending.extend(metadata.is_dir().then_some(path));
                    }
                }
            }
        }
        report.skipped_not_utf8(not_utf8, &step.from);
        Ok(Self { top, entries })
    }

    pub fn bytes(&self) -> u64 {
        self.entries.iter().map(|it| if let Kind::File { size } = it.kind { size } else { 0 }).sum()
    }

    pub fn pack(self, out: impl Write, progress: &ProgressBar) -> anyhow::Result<()> {
        let mut writer = Writer::new(out);
        for surveyed in &self.entries {
            let below = Path::new(std::ffi::OsStr::from_bytes(&surveyed.path));
            let mut add = || {
                let Kind::File { .. } = surveyed.kind else {
                    return writer.add(surveyed, io::empty());
                };
                // It may have changed since.
                let file = File::open(self.top.join(below))?;
                let metadata = file.metadata()?;
                let entry = entry(below, Kind::File { size: metadata.len() }, &metadata);
                writer.add(&entry, progress.wrap_read(file))
            };
            add().with_context(|| format!("{below:?}"))?;
        }
        Ok(writer.finish().map(drop)?)
    }
}

/// Each gets the last name of its destination.
pub fn pack_files(steps: &[Step], out: impl Write, progress: &ProgressBar) -> anyhow::Result<()> {
    let mut writer = Writer::new(out);
    for Step { from, to, .. } in steps {
        let mut add = || {
            // Its stated size may be wrong, as in /proc.
            let (mut file, mut content) = (File::open(from)?, Vec::new());
            let kind = Kind::File { size: file.read_to_end(&mut content)? as u64 };
            let name = to.rsplit('/').next().unwrap_or_default();
            writer.add(
                &entry(name.as_ref(), kind, &file.metadata()?),
                progress.wrap_read(&content[..]),
            )
        };
        add().with_context(|| printable(from))?;
    }
    Ok(writer.finish().map(drop)?)
}

fn entry(path: &Path, kind: Kind, metadata: &Metadata) -> Entry {
    let path = path.as_os_str().as_bytes().into();
    Entry { path, kind, mode: metadata.mode() & 0o1777, mtime_ms: mtime_ms(metadata) }
}

pub fn mtime_ms(metadata: &Metadata) -> i64 {
    metadata.mtime().saturating_mul(1000).saturating_add(metadata.mtime_nsec() / 1_000_000)
}
