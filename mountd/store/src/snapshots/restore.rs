//! Puts versions from a snapshot back into the tree, and destroys nothing that no snapshot has.

use std::collections::{BTreeMap, HashSet};

use ipc::snapshots::{LeftAlone, Obstacle, Occasion, Restored};
use ipc::workspace::{ErrorKind, SessionId};
use rustix::fs::OFlags;

use super::db::Id;
use super::vault::{Comparison, Vault, failed};
use super::versions::{self, Change};
use crate::apply::{Plan, apply_from};
use crate::error::{Context, Error, Result};
use crate::staging::unique_name;
use crate::step::{Keep, Step};
use crate::store::Store;
use crate::table::{Origin, Table};
use crate::tree::{is_absent, nanoseconds, now, present};
use crate::txn::Txn;
use crate::version::Version;
use crate::writers::Writer;
use crate::{path, scan};

const MAX_NAMED_CONFLICTS: usize = 100;

pub struct Restoration<'a> {
    pub target: Id,
    /// Other snapshots that `choose` needs.
    pub spared: Option<Id>,
    /// Gives the changes that lead from a snapshot of the present to the goal.
    pub choose: &'a dyn Fn(&Vault, Id) -> Result<Comparison>,
    /// A path that cannot be put back stops it all.
    pub is_whole: bool,
    pub dry_run: bool,
}

impl Restoration<'_> {
    pub fn run(self, vault: &mut Vault, store: &Store) -> Result<Restored> {
        let mut present = vault.survey(store)?;
        if !self.dry_run {
            // A refusal should not cost a snapshot.
            (self.choose)(vault, present)?;
            vault.capture(store, &[self.target, self.spared.unwrap_or(self.target)])?;
            present = vault.db.atomically(|| vault.seal(None, Occasion::Restore, None))?;
        }
        let Comparison { mut changes, omitted, ignored } = (self.choose)(vault, present)?;
        add_parents(vault, present, self.target, &mut changes)?;
        let mut blocked = store.transact(|txn| {
            scan::settle(txn)?;
            let mut blocked = find_obstacles(txn, &changes)?;
            let stops_all = |change: &&Change| match blocked.get(&change.path) {
                Some(Obstacle::NotEmpty) => !change.new.is_deleted(),
                other => other.is_some(),
            };
            if self.is_whole {
                refuse_conflicts(changes.iter().filter(stops_all).map(|it| &*it.path).collect())?;
            }
            changes.retain(|it| !blocked.contains_key(&it.path) && !is_below(&blocked, &it.path));
            if !self.dry_run && !changes.is_empty() {
                put_back(txn, vault, &changes).context(|| {
                    format!(
                        "the restore may be incomplete, and snapshot {present} has what was there"
                    )
                })?;
                for change in changes.iter().filter(|change| change.new.is_deleted()) {
                    if !version_now(txn, &change.path)?.is_deleted() {
                        blocked.insert(change.path.clone(), Obstacle::InUse);
                    }
                }
                changes.retain(|change| !blocked.contains_key(&change.path));
            }
            Ok(blocked)
        })?;
        blocked.extend(omitted);
        Ok(Restored {
            changes: changes.into_iter().map(|change| change.describe()).collect(),
            left_alone: blocked
                .into_iter()
                .map(|(path, reason)| LeftAlone { path, reason })
                .collect(),
            ignored,
            undo_snapshot: (!self.dry_run).then(|| present.to_string()),
        })
    }
}

pub fn refuse_conflicts(paths: Vec<&str>) -> Result<()> {
    let Some(first) = paths.first() else { return Ok(()) };
    let named: Vec<_> =
        paths.iter().take(MAX_NAMED_CONFLICTS).map(|it| format!("{it:?}")).collect();
    let mut message =
        format!("nothing was undone, as later work is in the way: {}", named.join(", "));
    if paths.len() > named.len() {
        message += &format!(" and {} more", paths.len() - named.len());
    }
    Err(Error::refusal(ErrorKind::Conflict, message, Some(first)))
}

/// The directories that are missing above what is to be put back.
fn add_parents(vault: &Vault, present: Id, target: Id, changes: &mut Vec<Change>) -> Result<()> {
    let (mut seen, mut parents) = (HashSet::new(), Vec::new());
    for change in changes.iter().filter(|change| !change.new.is_deleted()) {
        for dir in path::ancestors(&change.path).filter(|dir| seen.insert(*dir)) {
            if changes.binary_search_by(|other| (*other.path).cmp(dir)).is_err()
                && versions::get(&vault.db, present, dir)?.is_none()
            {
                let new = versions::version(&vault.db, target, dir)?;
                parents.push(Change { path: dir.into(), old: Version::Deleted, new, mtime_ns: 0 });
            }
        }
    }
    changes.extend(parents);
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(())
}

type Blocked = BTreeMap<String, Obstacle>;

/// A directory that only has to stay does not keep what it holds.
fn is_below(blocked: &Blocked, path: &str) -> bool {
    path::ancestors(path).any(|dir| blocked.get(dir).is_some_and(|why| *why != Obstacle::NotEmpty))
}

fn version_now(txn: &Txn, path: &str) -> Result<Version> {
    Ok(txn.index.get(path)?.map_or(Version::Deleted, |row| row.version))
}

fn find_obstacles(txn: &Txn, changes: &[Change]) -> Result<Blocked> {
    let (tree, mut blocked, mut dirs) = (&txn.files.tree, Blocked::new(), HashSet::from([""]));
    for Change { path, old, new, .. } in changes {
        let parent = path::split(path).0;
        let is_taken = || !tree.reach(path, OFlags::PATH).is_err_and(is_absent);
        let obstacle = if is_below(&blocked, path) {
            continue;
        } else if version_now(txn, path)? != *old {
            Obstacle::InUse
        } else if txn.files.is_ignored(path) || (old.is_deleted() && is_taken()) {
            Obstacle::NotCaptured
        } else if !new.is_deleted() && !dirs.contains(parent) && !version_now(txn, parent)?.is_dir()
        {
            Obstacle::NoParent
        } else {
            dirs.extend(new.is_dir().then_some(&**path));
            continue;
        };
        blocked.insert(path.clone(), obstacle);
    }
    for Change { path, old, new, .. } in changes.iter().rev() {
        if !old.is_dir() || new.is_dir() || blocked.contains_key(path) || is_below(&blocked, path) {
            continue;
        }
        let goes = |name: &[u8]| {
            let Ok(child) = str::from_utf8(name).map(|name| path::join(path, name)) else {
                return false;
            };
            changes.binary_search_by(|it| it.path.cmp(&child)).is_ok()
                && !blocked.contains_key(&child)
        };
        let names = present(tree.open_dir(path).and_then(|dir| dir.list()))?;
        if !names.iter().flatten().all(|name| goes(name)) {
            blocked.insert(path.clone(), Obstacle::NotEmpty);
        }
    }
    Ok(blocked)
}

fn put_back(txn: &mut Txn, vault: &Vault, changes: &[Change]) -> Result<()> {
    let deletes = changes.iter().rev().filter(|change| change.new.is_deleted());
    let dirs = changes.iter().filter(|change| change.new.is_dir());
    let mut rest: Vec<_> =
        changes.iter().filter(|it| !it.new.is_deleted() && !it.new.is_dir()).collect();
    // Files get their times in the order of their steps.
    rest.sort_by_key(|change| change.mtime_ns);
    let mtime_ms = nanoseconds(now()) / 1_000_000;
    let steps = deletes.chain(dirs).chain(rest).map(|change| {
        let (path, version) = (change.path.clone(), change.new.clone());
        Step { path, version, origin: Origin::Local, mtime_ms, keep: Keep::Nothing }
    });
    let (doubts, host) = (unique_name(), txn.index.ledger.host.clone());
    // No session has the id 0, so no upload is taken for one of these files.
    let plan = Plan { steps: steps.collect(), session: SessionId(0), doubts, host };
    txn.files.writers.note(Writer::Restore);
    txn.index.ledger.written_ms = txn.index.ledger.written_ms.max(mtime_ms);
    match apply_from(txn, plan, &mut |_, hash, buffer| vault.read(hash, buffer), &str::to_owned) {
        Err(Error::Refused(refusal)) if refusal.kind == ErrorKind::MissingChunk => {
            let path = refusal.path.unwrap_or_default();
            Err(failed(format!("nothing was restored: the snapshot's copy of {path:?} is damaged")))
        }
        other => other,
    }
}
