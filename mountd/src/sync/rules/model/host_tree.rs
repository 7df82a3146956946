//! The host's files: how it numbers their changes, lists them for a push, and applies what it pulls.

use std::collections::BTreeMap;

use ipc::workspace::Cursor;
use store::path;

use super::tree::{Call, Entry, NEW_DIR, Node, PATHS, Path, Shape, TARGET, Tree, intern};

pub fn cursor(rev: u64, path: &str) -> Cursor {
    Cursor { rev, path: Some(path.into()) }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostTree {
    pub tree: Tree,
    /// The last delete of each path: its rev, and what it says was deleted.
    pub tombstones: BTreeMap<Path, (u64, Shape)>,
    pub rev: u64,
    pub pushed: Cursor,
}

impl HostTree {
    /// It has made the workspace's directory, and nothing else.
    pub fn new(time: u8) -> Self {
        let tree = Tree([("", Node { shape: NEW_DIR, time, rev: 1 })].into());
        Self { tree, tombstones: BTreeMap::new(), rev: 1, pushed: Cursor::default() }
    }

    pub fn call(&mut self, call: Call, time: u8) {
        self.rev += 1;
        let is_nameless = matches!(call, Call::Rename(from, _) if self.tree.shape(from).is_dir());
        for (path, node) in self.tree.call(call, time, self.rev) {
            let prior = if is_nameless { Shape::Gone } else { node.shape };
            self.tombstones.insert(path, (self.rev, prior));
        }
    }

    /// The rev of the last change that the host would push for `path`.
    pub fn last_rev(&self, path: Path) -> Option<u64> {
        let deleted = || self.tombstones.get(path).map(|(rev, _)| *rev);
        self.tree.0.get(path).map(|node| node.rev).or_else(deleted)
    }

    /// Where `path` leads once symlinks among its parents are followed, if its parent exists.
    pub fn resolve(&self, path: Path) -> Option<Path> {
        let (dir, name) = path::split(path);
        if dir.is_empty() {
            return Some(path);
        }
        let dir = self.resolve(dir)?;
        let dir = if self.tree.shape(dir) == Shape::Symlink { TARGET } else { dir };
        self.tree.shape(dir).is_dir().then(|| intern(&path::join(dir, name)))
    }

    fn find(&self, path: Path) -> Option<(Path, Node)> {
        let real = self.resolve(path)?;
        Some((real, *self.tree.0.get(real)?))
    }

    /// What it has yet to push through `target`. A deleted path that leads to a node stands for it.
    pub fn changes(&self, target: u64) -> Vec<Entry> {
        let is_due = |rev, path| rev <= target && cursor(rev, path) > self.pushed;
        let changed = PATHS.iter().filter_map(|&path| Some((self.last_rev(path)?, path)));
        let mut changed: Vec<_> = changed.filter(|&(rev, path)| is_due(rev, path)).collect();
        changed.sort_unstable();
        let entries = changed.into_iter().map(|(rev, path)| match self.find(path) {
            Some((_, Node { shape, time, rev })) => Entry { rev, path, shape, time, prior: None },
            None => {
                let prior = self.tombstones[path].1.digest();
                Entry { rev, path, shape: Shape::Gone, time: 0, prior }
            }
        });
        entries.filter(|entry| is_due(entry.rev, entry.path)).collect()
    }

    /// The deleted paths that a push through `end` passes and that lead to a node, with their symlinks.
    pub fn aliases(&self, end: &Cursor) -> Vec<(Path, Path)> {
        let due = self.tombstones.iter().filter(|(path, (rev, _))| {
            cursor(*rev, path) > self.pushed && cursor(*rev, path) <= *end
        });
        let led = due.map(|(path, _)| *path).filter(|path| self.find(path).is_some());
        led.filter_map(|path| {
            Some((path, path::ancestors(path).find(|dir| self.tree.shape(dir) == Shape::Symlink)?))
        })
        .collect()
    }

    pub fn has_nothing_to_push(&self) -> bool {
        let is_pushed = |path| self.last_rev(path).is_none_or(|rev| rev <= self.pushed.rev);
        self.pushed.path.is_none() && PATHS.into_iter().all(is_pushed)
    }

    /// Applies a pulled entry. Revs after `own_through` came from this same batch.
    /// False for a directory's delete that is refused, and is tried again at the end of the batch.
    pub fn apply(&mut self, entry: &Entry, own_through: u64) -> bool {
        let found = self.find(entry.path);
        if entry.shape == Shape::Gone {
            let Some((real, node)) = found else { return true };
            let doomed = self.tree.subtree(real);
            let is_named = doomed.len() == 1 && entry.prior == node.shape.digest();
            let is_unpushed = |(path, node): &(Path, Node)| {
                let path = path.replacen(real, entry.path, 1);
                node.rev <= own_through && cursor(node.rev, &path) > self.pushed
            };
            if !is_named && doomed.iter().any(is_unpushed) {
                return !node.shape.is_dir();
            }
            self.call(Call::Remove(real), 0);
        } else if !found.is_some_and(|(_, node)| node.shape.has_bytes_of(entry.shape)) {
            let real = self.resolve(entry.path).unwrap_or_else(|| self.make_parents(entry));
            if !entry.shape.is_dir() {
                // What an entry replaces gets no tombstone.
                self.tree.remove(real);
            }
            self.call(Call::Set(real, entry.shape), entry.time);
        }
        true
    }

    pub fn is_empty_dir(&self, path: Path) -> bool {
        self.find(path)
            .is_some_and(|(real, node)| node.shape.is_dir() && self.tree.subtree(real).len() == 1)
    }

    fn make_parents(&mut self, entry: &Entry) -> Path {
        self.rev += 1;
        for dir in path::ancestors(entry.path) {
            if !self.tree.shape(dir).is_dir() {
                self.tree.call(Call::Set(dir, NEW_DIR), entry.time, self.rev);
            }
        }
        entry.path
    }
}
