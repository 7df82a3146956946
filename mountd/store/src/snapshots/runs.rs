//! Undoable jobs: the snapshots at their start and end, and who else wrote between the two.

use ipc::snapshots::{JobChanges, Occasion, Restored, Run};
use ipc::workspace::ErrorKind;

use super::db::Id;
use super::restore::{Restoration, refuse_conflicts};
use super::survey::is_omitted;
use super::vault::Vault;
use super::versions;
use crate::error::{Error, Result};
use crate::store::Store;

/// A job's result is kept with its log, in a header of a fixed size.
const MAX_LISTED_PATHS: usize = 100;
const MAX_LISTED_BYTES: usize = 8 << 10;

/// The snapshots at a run's start and, once there is one, at its end.
pub type Ends = (Id, Option<Id>);

pub fn find(vault: &Vault, run: &Run) -> Result<Option<Ends>> {
    let query = "SELECT before, after FROM runs WHERE job = ? AND token = ?";
    Ok(vault.db.tuples(query, (&run.job, run.token))?.pop())
}

/// Of the latest run with this id.
pub fn latest(vault: &Vault, job: &str) -> Result<Ends> {
    let query = "SELECT before, after FROM runs WHERE job = ? ORDER BY before DESC LIMIT 1";
    let ends: Ends = vault.db.tuples(query, [job])?.pop().ok_or_else(|| no_run(job))?;
    let is_kept = "SELECT EXISTS (SELECT 1 FROM snapshots WHERE id = ?)";
    match vault.db.value(is_kept, [ends.1.unwrap_or(ends.0)])? {
        true => Ok(ends),
        false => Err(no_run(job)),
    }
}

pub fn no_run(job: &str) -> Error {
    let message = format!("job {job:.100?} was not undoable, or its snapshots are no longer kept");
    Error::refusal(ErrorKind::NotFound, message, None)
}

pub fn begin(vault: &mut Vault, store: &Store, run: &Run) -> Result<()> {
    if find(vault, run)?.is_some() {
        return Ok(());
    }
    vault.capture(store, &[])?;
    vault.db.atomically(|| {
        let before = vault.seal(None, Occasion::JobStart, Some(&run.job))?;
        let insert = "INSERT INTO runs VALUES (?, NULL, ?, ?, 1)";
        vault.db.run(insert, (before, &run.job, run.token)).map(drop)
    })
}

pub fn end(vault: &mut Vault, store: &Store, run: &Run, others: &[String]) -> Result<JobChanges> {
    let (before, after) = find(vault, run)?.ok_or_else(|| no_run(&run.job))?;
    let after = after.map_or_else(|| record_end(vault, store, run, before), Ok)?;
    for who in others {
        vault.db.run("INSERT OR IGNORE INTO overlaps VALUES (?, ?)", (before, who))?;
    }
    let changes = vault.compare(before, after, &[])?.changes;
    let mut room = MAX_LISTED_BYTES;
    let listed = changes.iter().take(MAX_LISTED_PATHS).map_while(|change| {
        room = room.checked_sub(serde_json::json!(change.path).to_string().len())?;
        Some(change.describe())
    });
    Ok(JobChanges {
        not_undoable: None,
        before: Some(before.to_string()),
        after: Some(after.to_string()),
        count: changes.len() as u64,
        paths: listed.collect(),
        overlaps: if changes.is_empty() { Vec::new() } else { overlaps(vault, before)? },
    })
}

fn record_end(vault: &mut Vault, store: &Store, run: &Run, before: Id) -> Result<Id> {
    let (captured, db) = (vault.capture(store, &[]), &vault.db);
    let after = db.atomically(|| {
        let seal = |_| vault.seal(None, Occasion::JobEnd, Some(&run.job));
        let after = captured.as_ref().ok().map(seal).transpose()?;
        db.run("UPDATE runs SET after = ?, is_running = 0 WHERE before = ?", (after, before))?;
        Ok(after)
    });
    captured.and(after)?.ok_or_else(|| no_run(&run.job))
}

fn overlaps(vault: &Vault, before: Id) -> Result<Vec<String>> {
    vault.db.column("SELECT who FROM overlaps WHERE run = ?", [before])
}

pub fn undo(
    vault: &mut Vault,
    store: &Store,
    job: &str,
    force: bool,
    dry_run: bool,
) -> Result<Restored> {
    let (before, after) = latest(vault, job)?;
    let doubt = |doubt: String| {
        let message = format!("nothing was undone: {doubt}; force it to go ahead");
        if force { Ok(()) } else { Err(Error::refusal(ErrorKind::Conflict, message, None)) }
    };
    let choose = |vault: &Vault, present: Id| {
        let Some(after) = after else {
            doubt("no snapshot has the job's end, so all work since its start would go".into())?;
            return vault.compare(present, before, &[]);
        };
        let mut wanted = vault.compare(after, before, &[])?;
        let others = overlaps(vault, before)?.join(", ");
        if !wanted.changes.is_empty() && !others.is_empty() {
            doubt(format!("some of the job's changes may be those of {others}"))?;
        }
        let (omitted, mut conflicts) = (versions::omissions(&vault.db, present)?, Vec::new());
        for change in &mut wanted.changes {
            let now = versions::version(&vault.db, present, &change.path)?;
            if is_omitted(&omitted, &change.path) || (now != change.old && now != change.new) {
                conflicts.push(&*change.path);
            }
            change.old = now;
        }
        refuse_conflicts(conflicts)?;
        wanted.changes.retain(|change| change.old != change.new);
        Ok(wanted)
    };
    let restoration =
        Restoration { target: before, spared: after, choose: &choose, is_whole: true, dry_run };
    restoration.run(vault, store)
}
