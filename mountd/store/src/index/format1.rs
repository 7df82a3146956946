//! Migrates an index of format 1, which had the same columns, with sessions as origins and bincode
//! in its blobs. The types here have the shapes that it stored.

use std::collections::{BTreeSet, VecDeque};

use ipc::workspace::{Cursor, Hash};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::columns::encode_past;
use super::db::{Index, Ledger};
use super::intent::Intent;
use crate::error::{Error, Result};
use crate::path;
use crate::step::{Keep, Step};
use crate::table::{Origin, Past, Rev, Table};
use crate::version::{Content, Summary, Version};

#[derive(Deserialize)]
struct OldLedger {
    tree: String,
    host_tag: String,
    ignore: Vec<String>,
    rev: Rev,
    fetch_cursor: Cursor,
    offered_rev: Rev,
    offered_to_host_rev: Rev,
    last_window: (Rev, Rev),
    host_sessions: Vec<u64>,
    other_pushers: Vec<u64>,
    live_entries: u64,
}

/// Versions as rev, summary, time and whether the host pushed it; then a digest of the last push.
type OldHistory = (Vec<(Rev, Summary, i64, bool)>, Option<u64>);
/// The batch, the session, the cursor and the steps.
type OldIntent = (String, u64, Cursor, Vec<OldStep>);
/// The host's rev, the path, the version, the time and the action, which is 0 for a staged node.
type OldStep = (u64, String, OldVersion, i64, u32);

#[derive(Deserialize)]
enum OldVersion {
    File(u32, u64, Vec<Hash>),
    Dir(u32),
    Symlink(String),
    Deleted(#[expect(dead_code)] Option<Hash>),
}

pub fn migrate(index: &mut Index) -> Result<()> {
    let Some(old) = index.state::<OldLedger>("ledger")? else { return Ok(()) };
    let sessions = json!([&old.host_sessions[..], &old.other_pushers].concat()).to_string();
    index.db.execute("DELETE FROM entries WHERE rev = 0", [])?;
    index.db.execute(
        "UPDATE entries SET origin = origin IN (SELECT value FROM json_each(?)),
                            data = iif(kind = 0, x'', data)",
        [sessions],
    )?;
    migrate_histories(index)?;

    let fetched = old.last_window.0.min(old.offered_rev);
    let host = |cursor: &Cursor| {
        json!({
            "tag": old.host_tag, "ignore": old.ignore, "applied": cursor, "highest": cursor,
            "offered": old.offered_to_host_rev, "selected": old.rev,
            "fetched": { "through": fetched, "as_of": old.rev },
            "reader": if fetched > Rev::START { "ThisHost" } else { "Nobody" },
        })
    };
    if let Some(intent) = index.raw_state("intent")? {
        let (id, session, cursor, old_steps): OldIntent = decode(&intent)?;
        let origin = if session == 0 { Origin::Local } else { Origin::Host };
        let step = |path: String, version, mtime_ms| {
            let row = index.get(&path)?;
            let is_safe = row.is_none_or(|row| row.origin == Origin::Host || row.rev <= fetched);
            let keep = if is_safe { Keep::Nothing } else { Keep::Copy };
            Ok::<_, Error>(Step { path, version, origin, mtime_ms, keep })
        };
        let mut steps = Vec::new();
        for (number, (_, path, version, mtime_ms, action)) in old_steps.into_iter().enumerate() {
            let staged = (action == 0).then(|| format!("{id}-{number}"));
            steps.push((step(path, version.into(), mtime_ms)?, staged));
        }
        // A delete took all below it. Those steps go last, since `progress` counts the others.
        let mut doomed = BTreeSet::new();
        for (Step { path, version, .. }, _) in &steps {
            if version.is_deleted() {
                doomed.extend(index.live_below(path)?.into_iter().chain([path.clone()]));
            } else {
                path::prefixes(path).for_each(|kept| _ = doomed.remove(kept));
            }
        }
        let named: BTreeSet<_> = steps.iter().map(|(step, _)| step.path.clone()).collect();
        let unnamed = doomed.difference(&named).flat_map(|path| path::prefixes(path));
        for path in BTreeSet::from_iter(unnamed.filter(|it| doomed.contains(*it))).into_iter().rev()
        {
            steps.push((step(path.into(), Version::Deleted, 0)?, None));
        }
        let host = host(if session == 0 { &old.fetch_cursor } else { &cursor });
        index.record_intent(&Intent { doubts: id.clone(), id, host }, &steps)?;
    }
    let ledger = Ledger {
        host: host(&old.fetch_cursor),
        tree: old.tree,
        ignore: old.ignore,
        rev: old.rev,
        seen_rev: old.offered_rev,
        live_entries: old.live_entries,
        ..Ledger::default()
    };
    index.set_state("ledger", Some(&ledger))
}

fn migrate_histories(index: &Index) -> Result<()> {
    let mut select = index
        .db
        .prepare("SELECT id, rev, history FROM entries WHERE id > ? ORDER BY id LIMIT 4096")?;
    let mut update = index.db.prepare("UPDATE entries SET history = ? WHERE id = ?")?;
    let mut last = 0;
    loop {
        let page = select.query_map([last], |row| <(i64, i64, Vec<u8>)>::try_from(row))?;
        let page = page.collect::<rusqlite::Result<Vec<_>>>()?;
        if page.is_empty() {
            return Ok(());
        }
        for (id, until, history) in page {
            let convert = |(rev, summary, mtime_ms, is_pushed)| {
                let origin = if is_pushed { Origin::Host } else { Origin::Unknown };
                Past { rev, until: Rev(until as u64), origin, summary, mtime_ms }
            };
            let past: Vec<_> = decode::<OldHistory>(&history)?.0.into_iter().map(convert).collect();
            update.execute((encode_past(&past), id))?;
            last = id;
        }
    }
}

fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    ipc::codec::decode(bytes, &mut VecDeque::new())
        .map_err(|error| Error::Damaged(error.to_string()))
}

impl From<OldVersion> for Version {
    fn from(old: OldVersion) -> Self {
        match old {
            OldVersion::File(mode, size, hashes) => {
                Self::File { mode, content: Content { size, hashes } }
            }
            OldVersion::Dir(mode) => Self::Dir { mode },
            OldVersion::Symlink(target) => Self::Symlink { target },
            OldVersion::Deleted(_) => Self::Deleted,
        }
    }
}
