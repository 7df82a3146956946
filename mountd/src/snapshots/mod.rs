//! What the API asks of snapshots, beyond the store's own calls: diffs, and the files in them.

mod patch;

use std::io::Write;
use std::ops::Range;

use ipc::snapshots::{
    Compare, Difference, Form, Goal, PathChange, ReadSnapshotFile, Restore, Restored,
};
use ipc::workspace::{ByteRange, FileInfo, FileKind};
use rustix::io::Errno;
use store::snapshots::{Change, Snapshots};
use store::tree::present;
use store::version::{CHUNK, Content, Version};
use store::{Result, Store, path};

use self::patch::{FILE_MODE, SYMLINK_MODE, Side};
use crate::files::Paths;

/// A larger file is marked like a binary one.
const MAX_TEXT_BYTES: u64 = 8 << 20;
const MAX_TEXT_LINES: usize = 250_000;

pub fn restore(
    store: &Store,
    snapshots: &Snapshots,
    names: &Paths,
    call: &Restore,
) -> Result<Restored> {
    let mut goal = call.goal.clone();
    if let Goal::Snapshot { paths, .. } = &mut goal {
        *paths = plain_paths(names, paths)?;
    }
    let restored = snapshots.restore(store, &goal, call.dry_run)?;
    if let Some(undo_snapshot) = &restored.undo_snapshot {
        let (changed, caller) = (restored.changes.len(), &call.caller);
        match &goal {
            Goal::Snapshot { snapshot, .. } => {
                tracing::info!(snapshot, changed, undo_snapshot, %caller, "snapshot restored");
            }
            Goal::Undo { job, .. } => {
                tracing::info!(job, changed, undo_snapshot, %caller, "job undone")
            }
        }
    }
    Ok(restored)
}

fn plain_paths(names: &Paths, paths: &[String]) -> Result<Vec<String>> {
    paths.iter().map(|given| names.on_text("use", given, |path| Ok(path.to_owned()))).collect()
}

pub struct Diff<'a> {
    store: &'a Store,
    snapshots: &'a Snapshots,
    changes: Vec<Change>,
    /// The new side is the workspace.
    is_live: bool,
    form: Form,
}

impl<'a> Diff<'a> {
    pub fn new(
        store: &'a Store,
        snapshots: &'a Snapshots,
        names: &Paths,
        call: &Compare,
    ) -> Result<Self> {
        let (changes, is_live) =
            snapshots.compare(store, &call.span, &plain_paths(names, &call.paths)?)?;
        Ok(Self { store, snapshots, changes, is_live, form: call.form })
    }

    pub fn write(mut self, out: &mut impl Write) -> Result<()> {
        let mut changes = Vec::new();
        for change in std::mem::take(&mut self.changes) {
            let sides = if self.form == Form::Paths { [None, None] } else { self.sides(&change)? };
            let sides = Some(sides.each_ref().map(Option::as_ref))
                .filter(|it| it.iter().any(Option::is_some));
            match self.form {
                Form::Patch => sides.map_or(Ok(()), |it| patch::write(out, &change.path, it))?,
                _ => changes.push(PathChange {
                    lines: sides.and_then(patch::count_lines),
                    ..change.describe()
                }),
            }
        }
        if self.form == Form::Patch { Ok(()) } else { write_json(out, &Difference { changes }) }
    }

    fn sides(&self, Change { path, old, new, .. }: &Change) -> Result<[Option<Side>; 2]> {
        let has_same_bytes = old.content() == new.content();
        let side = |version: &Version, is_live| {
            Result::Ok(match version {
                Version::File { mode, content } => {
                    let text = if has_same_bytes {
                        Some(Vec::new())
                    } else {
                        self.text(path, content, is_live)?
                    };
                    Some(Side { mode: FILE_MODE | mode, text })
                }
                Version::Symlink { target } => {
                    Some(Side { mode: SYMLINK_MODE, text: Some(target.clone().into()) })
                }
                _ => None,
            })
        };
        Ok([side(old, false)?, side(new, self.is_live)?])
    }

    fn text(&self, path: &str, content: &Content, is_live: bool) -> Result<Option<Vec<u8>>> {
        if content.size > MAX_TEXT_BYTES {
            return Ok(None);
        }
        let mut bytes = Vec::new();
        if !is_live {
            copy(self.snapshots, path, content, 0..content.size, &mut bytes)?;
        } else if let Some((file, stat)) = present(self.store.files.tree.open_file(path))? {
            if stat.size > MAX_TEXT_BYTES {
                return Ok(None);
            }
            bytes.resize(stat.size as usize, 0);
            let read = file.read_at(&mut bytes, 0)?;
            bytes.truncate(read);
        }
        let lines = bytes.iter().filter(|byte| **byte == b'\n').count();
        Ok(Some(bytes).filter(|bytes| !bytes.contains(&0) && lines <= MAX_TEXT_LINES))
    }
}

pub fn write_json(out: &mut impl Write, value: &impl serde::Serialize) -> Result<()> {
    Ok(serde_json::to_writer(out, value).map_err(std::io::Error::from)?)
}

/// Some bytes of a file in a snapshot.
pub struct Excerpt(Content, Range<u64>);

impl Excerpt {
    /// So that damage is an error, and not an answer that stops short.
    pub fn check_start(&self, snapshots: &Snapshots, path: &str) -> Result<()> {
        copy(snapshots, path, &self.0, self.1.start..self.1.start + 1, &mut std::io::sink())
    }

    pub fn send_to(self, snapshots: &Snapshots, path: &str, mut out: impl Write) -> Result<()> {
        copy(snapshots, path, &self.0, self.1, &mut out)
    }
}

fn copy(
    snapshots: &Snapshots,
    path: &str,
    content: &Content,
    bytes: Range<u64>,
    out: &mut impl Write,
) -> Result<()> {
    let mut buffer = Vec::new();
    for position in (bytes.start / CHUNK) as usize..bytes.end.div_ceil(CHUNK) as usize {
        snapshots.read(path, &content.hashes[position], &mut buffer)?;
        let span = content.span(position);
        let [start, end] = [bytes.start, bytes.end]
            .map(|it| (it.clamp(span.start, span.end) - span.start) as usize);
        out.write_all(buffer.get(start..end).ok_or(Errno::IO)?)?;
    }
    Ok(())
}

pub fn read(
    store: &Store,
    snapshots: &Snapshots,
    call: &ReadSnapshotFile,
    path: &str,
) -> Result<(FileInfo, Option<Excerpt>)> {
    let (version, mtime_ns) = snapshots.get(store, &call.snapshot, path)?;
    let etag = hex::encode(&version.summary().digest().ok_or(Errno::NOENT)?.0[..16]);
    let kind = version.kind().unwrap_or(FileKind::Other);
    let (mode, content, target) = match version {
        Version::File { mode, content } => (mode, content, None),
        Version::Symlink { target } => (0o777, Content::default(), Some(target)),
        Version::Dir { mode } => (mode, Content::default(), None),
        Version::Deleted => return Err(Errno::NOENT.into()),
    };
    let bytes = match call.range {
        ByteRange::Span { start, length } => start..start.saturating_add(length).min(content.size),
        ByteRange::Last(length) => content.size.saturating_sub(length)..content.size,
    };
    let (name, mtime_ms) = (path::split(path).1.into(), mtime_ns.div_euclid(1_000_000));
    let size = target.as_ref().map_or(content.size, |target| target.len() as u64);
    let info = FileInfo { name, kind, mode, size, mtime_ms, target, etag };
    Ok((info, (!bytes.is_empty()).then_some(Excerpt(content, bytes))))
}
