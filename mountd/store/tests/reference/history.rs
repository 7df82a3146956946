//! Snapshots, restores and undos, held to copies of the tree.

use std::collections::BTreeMap;

use ipc::snapshots::{Goal, Run, Span};
use ipc::workspace::ErrorKind;
use proptest::prelude::*;
use store::Error;
use store::version::Version;

use crate::commands::{self, Command, any_command};
use crate::sandbox::Sandbox;
use crate::tree::{self, Node, Tree};

/// A number picks one of the snapshots or jobs that there are.
#[derive(Clone, Debug)]
pub enum Act {
    Take { is_named: bool },
    Delete(usize),
    Diff(usize),
    Restore(usize),
    Job(Vec<(&'static str, Command)>),
    Undo(usize),
}

pub fn any_act() -> impl Strategy<Value = Act> {
    prop_oneof![
        3 => prop::bool::weighted(0.2).prop_map(|is_named| Act::Take { is_named }),
        1 => (0..9usize).prop_map(Act::Delete),
        1 => (0..9usize).prop_map(Act::Diff),
        2 => (0..9usize).prop_map(Act::Restore),
        2 => prop::collection::vec(any_command(), 1..4).prop_map(Act::Job),
        2 => (0..9usize).prop_map(Act::Undo),
    ]
}

#[derive(Default)]
pub struct History {
    /// By id, with whether it has a name.
    trees: BTreeMap<String, (Tree, bool)>,
    /// Each job's id, and the snapshots at its start and end.
    jobs: Vec<[String; 3]>,
    count: i64,
}

/// `None` for a refusal of this kind.
fn unless<T>(kind: ErrorKind, result: store::Result<T>) -> Option<T> {
    match result {
        Err(Error::Refused(refusal)) if refusal.kind == kind => None,
        other => Some(other.unwrap()),
    }
}

fn differing<'a>(old: &'a Tree, new: &'a Tree) -> Vec<&'a String> {
    let paths = std::collections::BTreeSet::from_iter(old.keys().chain(new.keys()));
    paths.into_iter().filter(|path| old.get(*path) != new.get(*path)).collect()
}

pub fn whole(snapshot: &str) -> Goal {
    Goal::Snapshot { snapshot: snapshot.into(), paths: Vec::new() }
}

impl History {
    pub fn act(&mut self, sandbox: &Sandbox, act: &Act) {
        self.count += 1;
        self.try_act(sandbox, act);
        let list = sandbox.snapshots.list(&sandbox.store).unwrap();
        assert!(list.used_bytes <= list.max_bytes);
        self.trees.retain(|id, (_, is_named)| {
            let is_kept = list.snapshots.iter().any(|snapshot| snapshot.id == *id);
            assert!(is_kept || !*is_named, "the named snapshot {id} was dropped");
            is_kept
        });
        self.jobs.retain(|[_, ends @ ..]| ends.iter().all(|id| self.trees.contains_key(id)));
    }

    /// `None` if there was nothing to act on, or no room.
    fn try_act(&mut self, sandbox: &Sandbox, act: &Act) -> Option<()> {
        let (Sandbox { store, snapshots, root, .. }, present) =
            (sandbox, tree::read(&sandbox.root));
        let pick =
            |number: usize| self.trees.keys().nth(number.checked_rem(self.trees.len())?).cloned();
        match act {
            &Act::Take { is_named } => {
                let name = is_named.then(|| format!("n{}", self.count));
                let taken = unless(ErrorKind::NoSpace, snapshots.take(store, name.as_deref()))?;
                self.trees.insert(taken.id, (present, is_named));
            }
            &Act::Delete(number) => {
                let id = pick(number)?;
                snapshots.delete(store, &id).unwrap();
                self.trees.remove(&id);
            }
            &Act::Diff(number) => {
                let from = pick(number)?;
                let expected = differing(&self.trees[&from].0, &present);
                let (changes, _) =
                    snapshots.compare(store, &Span::Between { from, to: None }, &[]).unwrap();
                assert_eq!(Vec::from_iter(changes.iter().map(|change| &change.path)), expected);
            }
            &Act::Restore(number) => {
                let id = pick(number)?;
                let restored =
                    unless(ErrorKind::NoSpace, snapshots.restore(store, &whole(&id), false))?;
                assert_eq!(tree::read(root), self.trees[&id].0);
                self.trees.insert(restored.undo_snapshot.unwrap(), (present, false));
            }
            Act::Job(commands) => {
                let run = Run { job: format!("j{}", self.count), token: self.count };
                unless(ErrorKind::NoSpace, snapshots.begin_run(store, &run))?;
                for (path, command) in commands {
                    drop(commands::run(&store.files, root, path, command));
                }
                let changes = unless(ErrorKind::NoSpace, snapshots.end_run(store, &run, &[]))?;
                let (end, before, after) =
                    (tree::read(root), changes.before.unwrap(), changes.after.unwrap());
                assert_eq!(
                    Vec::from_iter(changes.paths.iter().map(|it| &it.path)),
                    differing(&present, &end)
                );
                self.trees
                    .extend([(before.clone(), (present, false)), (after.clone(), (end, false))]);
                self.jobs.push([run.job, before, after]);
            }
            &Act::Undo(number) => {
                let [job, before, after] = &self.jobs[number.checked_rem(self.jobs.len())?];
                let (before, after) = (&self.trees[before].0, &self.trees[after].0);
                let undone =
                    snapshots.restore(store, &Goal::Undo { job: job.clone(), force: false }, false);
                let now = tree::read(root);
                if let Err(Error::Refused(refusal)) = &undone {
                    assert_eq!(now, present);
                    let may_conflict = refusal.kind == ErrorKind::Conflict && present != *after;
                    assert!(may_conflict || refusal.kind == ErrorKind::NoSpace, "{refusal}");
                    return None;
                }
                let undone = undone.unwrap();
                let is_left = |path: &String| undone.left_alone.iter().any(|it| it.path == *path);
                let its_own = differing(before, after);
                for path in its_own.iter().filter(|path| !is_left(path)) {
                    assert_eq!(now.get(*path), before.get(*path), "{path} is not undone");
                }
                for path in
                    differing(&present, &now).into_iter().filter(|it| present.contains_key(*it))
                {
                    assert!(
                        its_own.contains(&path) && present.get(path) == after.get(path),
                        "later work on {path} is lost"
                    );
                }
                self.trees.insert(undone.undo_snapshot.unwrap(), (present, false));
            }
        }
        Some(())
    }

    /// Every snapshot still has its tree, byte for byte, and deleting them all leaves no pack.
    pub fn finish(self, sandbox: &Sandbox) {
        let (Sandbox { store, snapshots, .. }, mut buffer) = (sandbox, Vec::new());
        let listed = snapshots.list(store).unwrap().snapshots;
        for id in listed.iter().map(|snapshot| &snapshot.id) {
            for (tree, path) in self
                .trees
                .get(id)
                .iter()
                .flat_map(|it| tree::PATHS.iter().map(|path| (&it.0, *path)))
            {
                let (version, _) = snapshots.get(store, id, path).unwrap();
                assert_eq!(version, tree.get(path).map_or(Version::Deleted, Node::version));
                for hash in version.content().iter().flat_map(|content| &content.hashes) {
                    snapshots.read(path, hash, &mut buffer).unwrap();
                    assert_eq!(store::version::hash(&buffer), *hash);
                }
            }
            snapshots.delete(store, id).unwrap();
        }
        let files =
            std::fs::read_dir(sandbox.root.with_file_name("state/snapshots")).into_iter().flatten();
        let packs =
            files.filter(|file| file.as_ref().unwrap().path().extension() == Some("pack".as_ref()));
        assert!(listed.is_empty() || packs.count() == 0, "packs are left over");
    }
}
