//! Changes that a client asks for, which need no intent and read no file. To sync they are like a command's.

use rustix::fs::FileType;
use rustix::io::Errno;

use super::editor::{ATTEMPTS, Editor, Outcome, PARENT_MODE, check_way};
use crate::backend::Dir;
use crate::error::Result;
use crate::marks::Mark;
use crate::path;
use crate::staging::Staged;
use crate::tree::{KEEP_TIME, Stat, time_from_ms};
use crate::txn::Txn;
use crate::writers::Writer;

pub enum Edit<'a> {
    Place(&'a Staged),
    MakeDir { mode: Option<u32>, mtime_ms: Option<i64> },
    Remove { recursive: bool },
}

/// Makes the change, and the parents that it needs. Nothing of another kind is replaced, and
/// `check` has the last word on what is at `path`, while commands wait.
pub fn edit(
    txn: &mut Txn,
    path: &str,
    edit: &Edit<'_>,
    check: impl Fn(Option<&Stat>) -> Result<()>,
) -> Result<()> {
    txn.files.writers.note(Writer::FileApi);
    let mut editor = Editor::new(&txn.files, &txn.backend);
    let result = run(&mut editor, path, edit, check);
    txn.files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
    result
}

/// Moves a node, and makes the parents that it needs. `check` has the last word on the node and on
/// what it would replace.
pub fn rename(
    txn: &mut Txn,
    from: &str,
    to: &str,
    check: impl Fn(&Stat, Option<&Stat>) -> Result<()>,
) -> Result<()> {
    txn.files.writers.note(Writer::FileApi);
    let mut editor = Editor::new(&txn.files, &txn.backend);
    let ((from_dir, from_name), (to_dir, to_name)) = (path::split(from), path::split(to));
    let source = editor.open_dir(from_dir)?.ok_or(Errno::NOENT)?;
    // So that a refusal leaves no new parents.
    check(&source.handle.find_child(from_name)?.ok_or(Errno::NOENT)?, None)?;
    check_way(&txn.files.tree, from)?;
    let target = make_parents(&mut editor, to_dir)?;
    editor.rename((&source, from_name.as_bytes()), (&target, to_name.as_bytes()), check)?;
    for path in [from, to] {
        txn.files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
    }
    Ok(())
}

pub(super) fn run(
    editor: &mut Editor,
    path: &str,
    edit: &Edit<'_>,
    check: impl Fn(Option<&Stat>) -> Result<()>,
) -> Result<()> {
    let (parent, name) = path::split(path);
    let (name, existing) = (name.as_bytes(), editor.open_dir(parent)?);
    let found = existing.as_ref().map_or(Ok(None), |dir| dir.handle.find_child(name))?;
    check(found.as_ref())?;
    let dir = match (existing, edit) {
        (Some(dir), _) => dir,
        (None, Edit::Remove { .. }) => return Err(Errno::NOENT.into()),
        (None, _) => make_parents(editor, parent)?,
    };
    let may_go = |stat: &mut Stat| check(Some(stat)).is_ok();
    match *edit {
        Edit::Place(staged) => {
            for _ in 0..ATTEMPTS {
                match editor.place(&dir, name, staged, &may_go)? {
                    Outcome::InTheWay(stat) if stat.is_dir() => return Err(Errno::ISDIR.into()),
                    Outcome::InTheWay(stat) => check(Some(&stat))?,
                    Outcome::Done(stat) => {
                        let whole = |stat: Stat| (stat.inode, 0..u64::MAX);
                        let changes = &editor.files.changes;
                        stat.map(whole)
                            .map(|it| changes.note(|marks| marks.mark_inode(it.0, it.1)));
                        return Ok(());
                    }
                }
            }
            Err(Errno::EXIST.into())
        }
        Edit::MakeDir { .. } if name.is_empty() => Ok(()),
        Edit::MakeDir { mode, mtime_ms } => {
            match editor.make_dir(&dir, name, mode.unwrap_or(PARENT_MODE))? {
                Outcome::InTheWay(stat) if !stat.is_dir() => return Err(Errno::EXIST.into()),
                Outcome::InTheWay(stat) => check(Some(&stat))?,
                Outcome::Done(_) => {}
            }
            let adjusted = editor.adjust(&dir, name, FileType::Directory, |dir| {
                mode.map_or(Ok(()), |mode| dir.set_mode(mode))?;
                mtime_ms.map_or(Ok(()), |ms| dir.set_times(KEEP_TIME, time_from_ms(ms)))
            });
            Ok(adjusted?.map(drop).ok_or(Errno::PERM)?)
        }
        Edit::Remove { recursive } => {
            let is_emptied = found.ok_or(Errno::NOENT)?.is_dir() && recursive;
            if is_emptied {
                editor.empty(&dir, name, |editor, dir, name| {
                    Ok(editor.remove(dir, name, &|_| true).map(drop)?)
                })?;
            }
            match editor.remove(&dir, name, &|stat| is_emptied || may_go(stat))? {
                Outcome::Done(_) => Ok(()),
                Outcome::InTheWay(stat) if !is_emptied => {
                    check(Some(&stat)).and(Err(Errno::NOTEMPTY.into()))
                }
                Outcome::InTheWay(_) => Err(Errno::NOTEMPTY.into()),
            }
        }
    }
}

pub(super) fn make_parents(editor: &mut Editor, path: &str) -> Result<Dir> {
    let mut dir = editor.open_dir("")?.ok_or(Errno::NOENT)?;
    for prefix in path::prefixes(path) {
        let name = path::split(prefix).1.as_bytes();
        if dir.handle.find_child(name)?.is_none() {
            let made = editor.make_dir(&dir, name, PARENT_MODE);
            editor.files.changes.note(|marks| marks.mark_path(prefix.into(), Mark::SUBTREE));
            made?;
        }
        dir = Dir::new(dir.handle.open_dir(name)?, prefix.into())?;
    }
    Ok(dir)
}
