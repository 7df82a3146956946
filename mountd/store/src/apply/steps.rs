//! One step's change to the tree and to the index, and what it spares or keeps.

use rustix::fs::FileType;
use rustix::io::Errno;

use super::editor::{ATTEMPTS, Editor, MayGo, Outcome, PARENT_MODE};
use crate::backend::Dir;
use crate::error::{Context, Error, Result};
use crate::index::Intent;
use crate::marks::Mark;
use crate::path::{self, MAX_PATH_BYTES};
use crate::staging::Staged;
use crate::stamp::Stamp;
use crate::step::{Keep, Step};
use crate::table::{Origin, Row, Table, Update};
use crate::tree::{Stat, now};
use crate::txn::Txn;
use crate::version::Version;

pub struct Applier<'a> {
    pub txn: &'a mut Txn,
    pub intent: &'a Intent,
}

/// What a step is about to displace, and what is to become of it.
#[derive(Clone, Copy)]
struct Loser<'a> {
    row: Option<&'a Row>,
    keep: Keep,
}

const UNKNOWN: Loser = Loser { row: None, keep: Keep::Copy };

impl Applier<'_> {
    pub fn apply(
        &mut self,
        editor: &mut Editor,
        step: &Step,
        staged: Option<&Staged>,
    ) -> Result<()> {
        let row = self.txn.index.get(&step.path)?;
        let (parent, name) = path::split(&step.path);
        let (name, loser) = (name.as_bytes(), Loser { row: row.as_ref(), keep: step.keep });
        let stat = match (&step.version, staged) {
            (Version::Deleted, _) => {
                match self.delete(editor, &step.path, loser) {
                    Err(error) if is_forbidden(&error) => {
                        tracing::warn!("{:?} stays, as it cannot be deleted: {error}", step.path);
                    }
                    Ok(true) => return self.record(step, row, None),
                    other => drop(other?),
                }
                return self.record_survivor(step, row);
            }
            (&Version::Dir { mode }, _) => {
                let dir = self.ensure_dir(editor, parent)?;
                match self.make_dir(editor, &dir, name, mode, loser)? {
                    None => {
                        editor.adjust(&dir, name, FileType::Directory, |it| it.set_mode(mode))?
                    }
                    made => made,
                }
            }
            (_, Some(staged)) => {
                let dir = self.ensure_dir(editor, parent)?;
                let place =
                    |editor: &mut Editor, may_go: MayGo| editor.place(&dir, name, staged, may_go);
                let stat = self.displace(editor, &dir, name, loser, place)?;
                stat.iter().try_for_each(|stat| self.txn.index.forget_inode(stat.inode))?;
                stat
            }
            (version, None) => {
                if let (Version::File { mode, .. }, Some(dir)) = (version, editor.open_dir(parent)?)
                {
                    editor
                        .adjust(&dir, name, FileType::RegularFile, |file| file.set_mode(*mode))?;
                }
                None
            }
        };
        self.record(step, row, stat)
    }

    /// For a step that an earlier process has taken.
    pub fn record_done(&mut self, step: &Step) -> Result<()> {
        let row = self.txn.index.get(&step.path)?;
        match step.version.is_deleted() && self.txn.files.tree.open_dir(&step.path).is_ok() {
            true if row.as_ref().is_some_and(|row| row.version.is_dir()) => {
                self.record_survivor(step, row)
            }
            _ => self.record(step, row, None),
        }
    }

    /// Without `stat` the tree may differ from the step, so the next scan looks at the path.
    fn record(&mut self, step: &Step, row: Option<Row>, stat: Option<Stat>) -> Result<()> {
        let Txn { files, backend, index, .. } = &mut *self.txn;
        // A walk is what gives a directory its watch.
        let needs_walk = step.version.is_dir() && !backend.sees_every_write();
        if needs_walk || (stat.is_none() && !step.version.is_deleted()) {
            let mark = if needs_walk { Mark::SUBTREE } else { Mark::ENTRY };
            files.changes.note(|marks| marks.mark_path(step.path.clone().into_bytes(), mark));
        }
        let has_bytes =
            |row: &&Row| row.version.content().is_some_and(|it| Some(it) == step.version.content());
        let stamp = stat.map(|stat| Stamp::new(&stat, now()));
        let stamp = stamp.or_else(|| row.as_ref().filter(has_bytes)?.stamp);
        let update =
            Update { stamp, ..Update::new(step.version.clone(), step.origin, step.mtime_ms) };
        index.record(&step.path, row, update).map(drop)
    }

    /// The host has deleted its copy of what stays here.
    fn record_survivor(&mut self, step: &Step, row: Option<Row>) -> Result<()> {
        let Txn { files, index, .. } = &mut *self.txn;
        files.changes.note(|marks| marks.mark_path(step.path.clone().into_bytes(), Mark::ENTRY));
        match row.filter(|_| step.origin == Origin::Host) {
            Some(row) if row.version.is_dir() => {
                index.save(&mut Row { origin: Origin::Remnant, past: Vec::new(), ..row })
            }
            Some(mut row) => index.renew(&mut row),
            None => Ok(()),
        }
    }

    /// False if the node stays: a file that has changed, or a directory that holds something.
    fn delete(&mut self, editor: &mut Editor, path: &str, loser: Loser) -> Result<bool> {
        let (parent, name) = path::split(path);
        let Some(dir) = editor.open_dir(parent)? else { return Ok(true) };
        let name = name.as_bytes();
        let is_dir = loser.row.is_some_and(|row| row.version.is_dir());
        let may_go = |stat: &mut Stat| match stat.is_dir() {
            true => is_dir,
            false => loser.keep == Keep::Nothing && self.fits(loser, stat),
        };
        match editor.remove(&dir, name, &may_go)? {
            Outcome::Done(_) => Ok(true),
            Outcome::InTheWay(stat) if stat.is_dir() && is_dir => {
                // FIFOs and sockets hold nothing, so they do not keep a directory.
                let inside = Dir::new(dir.handle.open_dir(name)?, path.into())?;
                for name in inside.handle.list()? {
                    editor.remove(&inside, &name, &|stat| !has_bytes(stat) && !stat.is_dir())?;
                }
                self.txn.files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
                Ok(matches!(editor.remove(&dir, name, &|stat| stat.is_dir())?, Outcome::Done(_)))
            }
            Outcome::InTheWay(stat) if !stat.is_dir() && self.fits(loser, &stat) => {
                let remove = |editor: &mut Editor, may_go: MayGo| editor.remove(&dir, name, may_go);
                self.displace(editor, &dir, name, loser, remove).map(|_| true)
            }
            Outcome::InTheWay(_) => Ok(false),
        }
    }

    /// Opens a directory. It is made again, with its parents, if a command has just removed it.
    fn ensure_dir(&mut self, editor: &mut Editor, path: &str) -> Result<Dir> {
        if let Some(dir) = editor.open_dir(path)? {
            return Ok(dir);
        }
        let mut dir = editor.open_dir("")?.ok_or(Errno::NOENT)?;
        for prefix in path::prefixes(path) {
            let name = path::split(prefix).1.as_bytes();
            let mode = match self.txn.index.get(prefix)?.map(|row| row.version) {
                Some(Version::Dir { mode }) => mode,
                _ => PARENT_MODE,
            };
            if self.make_dir(editor, &dir, name, mode, UNKNOWN)?.is_some() {
                self.txn.files.changes.note(|marks| marks.mark_path(prefix.into(), Mark::SUBTREE));
            }
            dir = Dir::new(dir.handle.open_dir(name)?, prefix.into())?;
        }
        Ok(dir)
    }

    /// `None` if a directory is there already.
    fn make_dir(
        &mut self,
        editor: &mut Editor,
        dir: &Dir,
        name: &[u8],
        mode: u32,
        loser: Loser,
    ) -> Result<Option<Stat>> {
        self.displace(editor, dir, name, loser, |editor, may_go| {
            if dir.handle.find_child(name)?.is_some_and(|stat| stat.is_dir()) {
                return Ok(Outcome::Done(None));
            }
            match editor.remove(dir, name, &|stat| !stat.is_dir() && may_go(stat))? {
                Outcome::Done(_) => editor.make_dir(dir, name, mode),
                in_the_way => Ok(in_the_way),
            }
        })
    }

    /// Tries `change` until nothing is in its way. What is gets saved first, while commands go on.
    fn displace(
        &mut self,
        editor: &mut Editor,
        dir: &Dir,
        name: &[u8],
        loser: Loser,
        change: impl Fn(&mut Editor, MayGo) -> rustix::io::Result<Outcome>,
    ) -> Result<Option<Stat>> {
        let (mut saved, mut is_in_doubt) = (None::<(Stat, bool)>, false);
        for attempt in 1..=ATTEMPTS {
            let may_go = |stat: &mut Stat| match saved.filter(|(it, _)| it.inode == stat.inode) {
                // A write since then is in no doubt: the host never had it.
                Some(_) if is_in_doubt && !self.fits(loser, stat) => false,
                Some((before, true)) => {
                    stat.links = before.links;
                    true
                }
                Some((before, false)) => before.ctime == stat.ctime,
                None => !has_bytes(stat) || (loser.keep == Keep::Nothing && self.fits(loser, stat)),
            };
            let stat = match change(editor, &may_go)? {
                Outcome::Done(stat) => return Ok(stat),
                Outcome::InTheWay(stat) => stat,
            };
            let path = dir.child_path(name);
            let kept = if attempt == ATTEMPTS - 1 || path.len() > MAX_PATH_BYTES {
                Err(Errno::BUSY.into())
            } else if stat.is_dir() {
                self.clear(editor, dir, name)
            } else {
                is_in_doubt = loser.keep == Keep::InDoubt && self.fits(loser, &stat);
                let id = if is_in_doubt { &self.intent.doubts } else { &self.intent.id };
                let kept = self.txn.recovery.keep(id, &path, &dir.handle, &stat);
                kept.map(|is_linked| saved = Some((stat, is_linked)))
            };
            match kept {
                Err(Error::System(..)) if dir.handle.find_child(name)?.is_none() => {}
                Err(error) if path.len() > MAX_PATH_BYTES => return Err(error),
                Err(Error::System(..)) => {
                    let aside = editor.set_aside(dir, name);
                    let aside =
                        aside.context(|| "cannot keep the unsynced version that it displaces")?;
                    self.txn.recovery.report_in_tree(&path, &aside);
                }
                other => other?,
            }
        }
        Err(Errno::BUSY.into())
    }

    /// Removes a directory, and keeps every file in it.
    fn clear(&mut self, editor: &mut Editor, top: &Dir, name: &[u8]) -> Result<()> {
        editor.empty(top, name, |editor, dir, name| {
            let remove = |editor: &mut Editor, may_go: MayGo| editor.remove(dir, name, may_go);
            self.displace(editor, dir, name, UNKNOWN, remove).map(drop)
        })?;
        self.txn.left_out.forget_below(&String::from_utf8_lossy(&top.child_path(name)));
        Ok(editor.remove(top, name, &|stat| stat.is_dir()).map(drop)?)
    }

    fn fits(&self, loser: Loser, stat: &Stat) -> bool {
        loser.row.is_some_and(|row| self.txn.fits(row, stat))
    }
}

fn has_bytes(stat: &Stat) -> bool {
    matches!(stat.kind, FileType::RegularFile | FileType::Symlink)
}

/// Refusing the whole push for it would keep the host from ever running a command again.
fn is_forbidden(error: &Error) -> bool {
    matches!(error.errno(), Some(Errno::ACCESS | Errno::PERM | Errno::BUSY | Errno::XDEV))
}
