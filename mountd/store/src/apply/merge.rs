//! Adding a staged tree to a directory. What is new enters by one rename, however much it holds.

use std::collections::{HashMap, HashSet};

use ipc::workspace::ErrorKind;
use rustix::fs::Access;
use rustix::io::Errno;

use super::direct::{self, Edit, make_parents};
use super::editor::{Editor, Outcome, PARENT_MODE};
use crate::backend::Dir;
use crate::error::{Context, Error, Result};
use crate::marks::Mark;
use crate::path;
use crate::staging::Staged;
use crate::tree::{Handle, Inode, KEEP_TIME, time_from_ms};
use crate::txn::Txn;
use crate::writers::Writer;

const OWNER: u32 = 0o700;

#[derive(Clone, Copy)]
pub struct Attributes {
    pub mode: u32,
    pub mtime_ms: i64,
}

pub struct StagedTree {
    pub staged: Staged,
    pub top: Handle,
    /// Every directory, by its path from `top`, with what it is to get, if anything.
    pub dirs: HashMap<String, Option<Attributes>>,
    pub files: Vec<Inode>,
}

impl StagedTree {
    /// Call it once the tree is filled, which moves the directories' times.
    pub fn seal(&self) -> Result<()> {
        for (path, attributes) in &self.dirs {
            let dir = self.top.open_dir(path)?;
            dir.set_mode(attributes.map_or(PARENT_MODE, |it| it.mode | OWNER))?;
            attributes.map_or(Ok(()), |it| dir.set_times(KEEP_TIME, time_from_ms(it.mtime_ms)))?;
        }
        Ok(())
    }
}

/// Files and symlinks replace those that are there. If a directory meets anything else, nothing
/// changes.
pub fn merge(txn: &mut Txn, path: &str, tree: &StagedTree) -> Result<()> {
    txn.files.writers.note(Writer::FileApi);
    let mut editor = Editor::new(&txn.files, &txn.backend);
    let result = run(&mut editor, path, tree);
    txn.files.changes.note(|marks| {
        marks.mark_path(path.into(), Mark::SUBTREE);
        // A new file may have the number of one that the index knows.
        tree.files.iter().for_each(|&inode| _ = marks.mark_inode(inode, 0..u64::MAX));
    });
    result
}

fn run(editor: &mut Editor, path: &str, tree: &StagedTree) -> Result<()> {
    let mut shared = HashSet::new();
    if editor.open_dir(path)?.is_some() {
        each_arrival(editor, path, tree, |_, dir, _| match dir.handle.stat()?.is_own() {
            true => Ok(()),
            false => Ok(dir.handle.check_access(b"", Access::WRITE_OK | Access::EXEC_OK)?),
        })?;
        shared =
            each_arrival(editor, path, tree, |editor, dir, from| bring(editor, dir, from.1, from))?;
    } else {
        let (parent, name) = path::split(path);
        let dir = make_parents(editor, parent)?;
        bring(editor, &dir, name, (tree.staged.dir(), &tree.staged.name))?;
    }
    let dirs = tree.dirs.iter().filter_map(|(below, it)| Some((below, (*it)?)));
    let mut unset: Vec<_> =
        dirs.filter(|(below, it)| shared.contains(*below) || it.mode & OWNER != OWNER).collect();
    // Children first, while the way to them is open.
    unset.sort_unstable_by(|a, b| b.0.cmp(a.0));
    for (below, Attributes { mode, mtime_ms }) in unset {
        let change = Edit::MakeDir { mode: Some(mode), mtime_ms: Some(mtime_ms) };
        direct::run(editor, &within(path, below), &change, |_| Ok(()))?;
    }
    Ok(())
}

/// Visits each staged node that has no directory to merge with. Returns the others.
fn each_arrival(
    editor: &mut Editor,
    path: &str,
    tree: &StagedTree,
    mut visit: impl FnMut(&mut Editor, &Dir, (&Handle, &str)) -> Result<()>,
) -> Result<HashSet<String>> {
    let (mut pending, mut shared) = (vec![String::new()], HashSet::new());
    while let Some(below) = pending.pop() {
        let from = tree.top.open_dir(&below)?;
        let dir = editor.open_dir(&within(path, &below))?.ok_or(Errno::NOENT)?;
        for name in from.list()? {
            let name = str::from_utf8(&name).or(Err(Errno::INVAL))?;
            let child = path::join(&below, name);
            match (tree.dirs.contains_key(&child), dir.handle.find_child(name)?) {
                (true, Some(old)) if old.is_dir() => pending.push(child),
                (is_dir, Some(old)) if is_dir || old.is_dir() => {
                    return Err(in_the_way(&dir, name, old.is_dir()));
                }
                _ => visit(editor, &dir, (&from, name)).context(|| format!("at {child:?}"))?,
            }
        }
        shared.insert(below);
    }
    Ok(shared)
}

fn bring(editor: &mut Editor, dir: &Dir, name: &str, from: (&Handle, &str)) -> Result<()> {
    match editor.bring(dir, name.as_bytes(), from, &|_| true, || ())? {
        Outcome::Done(_) => Ok(()),
        Outcome::InTheWay(old) => Err(in_the_way(dir, name, old.is_dir())),
    }
}

fn within(path: &str, below: &str) -> String {
    if below.is_empty() { path.to_owned() } else { path::join(path, below) }
}

fn in_the_way(dir: &Dir, name: &str, is_dir: bool) -> Error {
    let path = path::join(&String::from_utf8_lossy(&dir.path), name);
    let cause = if is_dir { "it is a directory" } else { "it exists and is not a directory" };
    Error::refusal(ErrorKind::Conflict, format!("cannot replace {path:?}: {cause}"), Some(&path))
}
