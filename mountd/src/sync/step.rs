//! One step of a push: its change to the tree and to the index, and what it spares or keeps.

use anyhow::{Context, Result};
use ipc::workspace::Hash;
use rustix::fs::FileType;

use super::apply::Intent;
use super::left_out::Why;
use super::plan::{Action, Pushed, Step};
use crate::changes::Mark;
use crate::editor::{Dir, Editor, PARENT_MODE, Policy};
use crate::index::{Index, Row};
use crate::path;
use crate::staging::Batch;
use crate::tree::{Stat, printable};
use crate::version::{Stamp, Summary, Version, now};
use crate::workspace::Workspace;

const MAX_LOGGED_RECOVERIES: usize = 10;
const CANNOT_KEEP: &str = "cannot keep the unsynced version that it displaces";

pub struct Applier<'a> {
    workspace: &'a Workspace,
    index: &'a mut Index,
    intent: &'a Intent,
    /// These two are of the step being applied.
    action: Action,
    prior: Option<Hash>,
    recovered: usize,
}

impl<'a> Applier<'a> {
    pub fn new(workspace: &'a Workspace, index: &'a mut Index, intent: &'a Intent) -> Self {
        Self { workspace, index, intent, action: Action::Place, prior: None, recovered: 0 }
    }

    pub fn finish(self) {
        if self.recovered > MAX_LOGGED_RECOVERIES {
            tracing::warn!("the push displaced {} unsynced files in all", self.recovered);
        }
        if self.recovered > 0
            && let Err(error) = self.workspace.recovery.trim()
        {
            tracing::warn!("cannot trim the recovery directory: {error}");
        }
    }

    pub fn apply(
        &mut self,
        editor: &mut Editor<'_>,
        step: &Step,
        batch: &Batch<'_>,
        number: usize,
    ) -> Result<()> {
        let Step { entry, action } = step;
        (self.action, self.prior) = (*action, entry.prior());
        let (parent, name) = path::split(&entry.path);
        let name = name.as_bytes();
        let stat = match entry.version {
            Version::Deleted { .. } => return self.delete(editor, entry),
            Version::Dir { mode } => {
                let dir = editor.ensure_dir(parent, self)?;
                match editor.make_dir(&dir, name, mode, self)? {
                    None => {
                        editor.adjust(&dir, name, FileType::Directory, |dir| dir.set_mode(mode))?
                    }
                    made => made,
                }
            }
            Version::File { mode, .. } if *action == Action::SetFileMode => {
                match editor.open_dir(parent)? {
                    Some(dir) => editor
                        .adjust(&dir, name, FileType::RegularFile, |file| file.set_mode(mode))?,
                    None => None,
                }
            }
            _ => {
                let dir = editor.ensure_dir(parent, self)?;
                let stat = editor.place(&dir, name, batch, number, self)?;
                self.index.forget_inode(stat.inode)?;
                Some(stat)
            }
        };
        if stat.is_none() || *action == Action::SetFileMode {
            // The tree may differ from the entry, through a command's change or another owner.
            self.workspace
                .files
                .changes
                .note(|marks| marks.mark_path(entry.path.clone().into_bytes(), Mark::ENTRY));
        }
        self.record(entry, stat.filter(|_| *action != Action::SetFileMode))
    }

    fn delete(&mut self, editor: &mut Editor<'_>, entry: &Pushed) -> Result<()> {
        let (parent, name) = path::split(&entry.path);
        if let Some(dir) = editor.open_dir(parent)? {
            let names =
                if name.is_empty() { dir.handle.list()? } else { vec![name.as_bytes().into()] };
            for name in names {
                editor.remove(&dir, &name, self)?;
            }
        }
        self.note_pushed(entry, self.index.get(&entry.path)?, None)
    }

    /// Without `stat`, the next look at the path reads it again.
    pub fn record(&mut self, entry: &Pushed, stat: Option<Stat>) -> Result<()> {
        let old = self.index.get(&entry.path)?;
        let stamp = match (stat, &old) {
            (Some(stat), _) if stat.is_dir() => Stamp::of_dir(&stat),
            (Some(stat), _) => Stamp::new(&stat, now()),
            (None, Some(old))
                if old.version.content().is_some()
                    && old.version.content() == entry.version.content() =>
            {
                old.stamp
            }
            (None, _) => Stamp::default(),
        };
        if entry.path.is_empty() {
            return Ok(());
        }
        if stat.is_some_and(|stat| stat.is_dir()) {
            self.watch(&entry.path);
        }
        self.note_pushed(entry, old, Some(stamp))
    }

    /// For the parents that an earlier process may have made: they are the push's, not a command's.
    pub fn record_parents(&mut self, path: &str) -> Result<()> {
        for parent in path::prefixes(path::split(path).0) {
            let old = self.index.get(parent)?;
            if !old.as_ref().is_some_and(|row| row.version.is_dir()) {
                let version = Version::Dir { mode: PARENT_MODE };
                self.index.record(parent, old, version, 0, Stamp::default(), self.intent.origin)?;
            }
        }
        Ok(())
    }

    /// With a stamp, the row takes the entry's version too.
    fn note_pushed(
        &mut self,
        entry: &Pushed,
        old: Option<Row>,
        stamp: Option<Stamp>,
    ) -> Result<()> {
        let (origin, mut row) =
            (self.intent.origin, old.unwrap_or_else(|| Row::never_used(&entry.path)));
        if origin != 0 {
            row.history.last_push = Some(entry.key());
        }
        let Some(stamp) = stamp.filter(|_| !row.version.same_as(&entry.version)) else {
            row.stamp = stamp.unwrap_or(row.stamp);
            return self.index.update(&mut row);
        };
        self.index
            .record(&entry.path, Some(row), entry.version.clone(), entry.mtime_ms, stamp, origin)
            .map(drop)
    }

    /// Has the next look walk the directory, which is what gives it a watch.
    fn watch(&self, path: &str) {
        let files = &self.workspace.files;
        if files.watcher.is_some() {
            files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
        }
    }

    fn row_at(&self, path: &[u8]) -> Result<Option<Row>> {
        std::str::from_utf8(path).map_or(Ok(None), |path| self.index.get(path))
    }

    /// Whether the host has, or has knowingly deleted, exactly what is at `path`.
    fn is_exchanged(&self, path: &[u8], stat: &Stat) -> Result<bool> {
        let Some(row) = self.row_at(path)? else { return Ok(false) };
        let files = &self.workspace.files;
        let is_unchanged = row.stamp.fits(stat)
            && row.version.content().is_none_or(|content| content.size == stat.size)
            && !(files.sees_every_write()
                && files.changes.marks.lock().wrote(&row.path, stat.inode));
        let is_named = || self.prior.is_some() && self.prior == row.version.summary().digest();
        Ok(is_unchanged && (self.index.is_exchanged(&row, self.intent.origin) || is_named()))
    }
}

impl Policy for Applier<'_> {
    fn spares(&mut self, path: &[u8], stat: &Stat) -> Result<bool> {
        let files = &self.workspace.files;
        let why = Why::of(stat, &files.user);
        let is_local = std::str::from_utf8(path)
            .map_or(true, |path| files.is_ignored(path) || path.len() > path::MAX_PATH_BYTES)
            || why.is_some_and(|why| why != Why::Special);
        let is_spared = match self.action {
            Action::Delete => is_local,
            Action::DeleteExchanged => {
                is_local || !(stat.is_dir() || self.is_exchanged(path, stat)?)
            }
            // Something has to take the directory's place.
            _ => false,
        };
        if is_spared
            && let Some(mut row) = self.row_at(path)?.filter(|row| !row.version.is_deleted())
        {
            // The host has deleted whatever it had there.
            self.index.send_again(&mut row)?;
        }
        Ok(is_spared)
    }

    fn displacing(&mut self, dir: &Dir, name: &[u8], stat: &Stat) -> Result<()> {
        let path = dir.child_path(name);
        if !matches!(stat.kind, FileType::RegularFile | FileType::Symlink)
            || self.is_exchanged(&path, stat)?
        {
            return Ok(());
        }
        let Workspace { recovery, files, mount, .. } = self.workspace;
        let kept = match recovery.keep(&self.intent.batch, &path, &dir.handle, stat) {
            Ok(kept) => kept,
            Err(_) if dir.stat_child(name)?.is_none() => return Ok(()),
            // In the root, another user's file could be open to commands.
            Err(_) if stat.permits_as_owner(&files.user) => {
                let kept =
                    recovery.keep_in_tree(&files.tree, &dir.handle, name).context(CANNOT_KEEP)?;
                files.changes.note(|marks| marks.mark_path(kept.clone().into_bytes(), Mark::ENTRY));
                mount.iter().for_each(|mount| mount.note_new_name_in_root());
                self.workspace.mount_point.to_wire(&kept).into()
            }
            Err(error) => return Err(error.context(CANNOT_KEEP)),
        };
        self.recovered += 1;
        if self.recovered <= MAX_LOGGED_RECOVERIES {
            let path = printable(&path);
            tracing::warn!(
                "a push displaced a version of {path:?} that the host never had; it is kept as {kept:?}"
            );
        }
        Ok(())
    }

    fn removed(&mut self, path: &[u8], is_gone: bool) -> Result<()> {
        let row = self.row_at(path)?;
        match row {
            Some(row) if is_gone => {
                drop(self.index.record_deleted(&row.path.clone(), Some(row), self.intent.origin)?)
            }
            // The host has deleted its own copy.
            Some(mut row) => self.index.send_again(&mut row)?,
            // It may have been counted as left out.
            None => {
                self.workspace.files.changes.note(|marks| marks.mark_path(path.into(), Mark::ENTRY))
            }
        }
        Ok(())
    }

    fn made_parent(&mut self, path: &str, stat: &Stat) -> Result<()> {
        let (old, version) = (self.index.get(path)?, Version::Dir { mode: stat.mode });
        // If a command removed it, the host still has it with a mode of its own, and must be told.
        let mut known = old.iter().flat_map(|row| &row.history.known);
        let differs =
            known.any(|known| matches!(known.summary, Summary::Dir { mode } if mode != stat.mode));
        let origin = if differs { 0 } else { self.intent.origin };
        self.index.record(path, old, version, stat.mtime_ms(), Stamp::of_dir(stat), origin)?;
        self.watch(path);
        Ok(())
    }
}
