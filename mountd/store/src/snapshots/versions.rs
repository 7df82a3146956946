//! The table of versions: what each path holds in each snapshot, and in the draft.

use std::collections::BTreeMap;

use ipc::snapshots::{ChangeKind, NodeKind, Obstacle, PathChange};
use rusqlite::Params;

use super::db::{Db, Id, OPEN};
use super::packs;
use crate::error::Result;
use crate::index::{decode_version, encode_version};
use crate::version::Version;

pub const SEEN: u8 = 0;
pub const COUNTED: u8 = 1;
pub const STORED: u8 = 2;
/// Few enough that the chunk lists of large files fit in memory.
const PAGE: i64 = 512;

pub struct Entry {
    pub row: i64,
    pub path: String,
    pub first: Id,
    pub version: Version,
    pub mtime_ns: i64,
    pub stage: u8,
}

/// A path with two different versions.
#[derive(Clone, Debug)]
pub struct Change {
    pub path: String,
    pub old: Version,
    pub new: Version,
    /// When `new` was written.
    pub(super) mtime_ns: i64,
}

impl Change {
    pub fn describe(&self) -> PathChange {
        let (change, shown) = match (&self.old, &self.new) {
            (old, Version::Deleted) => (ChangeKind::Deleted, old),
            (Version::Deleted, new) => (ChangeKind::Added, new),
            (_, new) => (ChangeKind::Modified, new),
        };
        let kind = match shown {
            Version::Dir { .. } => NodeKind::Dir,
            Version::Symlink { .. } => NodeKind::Symlink,
            _ => NodeKind::File,
        };
        PathChange { path: self.path.clone(), change, kind, lines: None }
    }
}

pub fn select(db: &Db, rest: &str, parameters: impl Params) -> Result<Vec<Entry>> {
    let columns = "id, path, first, kind, mode, size, data, mtime_ns, stage";
    db.all(&format!("SELECT {columns} FROM versions {rest}"), parameters, |row| {
        Ok(Entry {
            row: row.get(0)?,
            path: row.get(1)?,
            first: row.get(2)?,
            version: decode_version(row, [3, 4, 5, 6])?,
            mtime_ns: row.get(7)?,
            stage: row.get(8)?,
        })
    })
}

/// Shows `visit` the entries that meet `condition`, a page at a time. It may change them.
pub fn pages(
    db: &Db,
    condition: &str,
    mut visit: impl FnMut(Vec<Entry>) -> Result<()>,
) -> Result<()> {
    let (rest, mut after) = (format!("{condition} AND id > ? ORDER BY id LIMIT {PAGE}"), 0);
    while let page = select(db, &rest, [after])?
        && let Some(last) = page.last()
    {
        after = last.row;
        visit(page)?;
    }
    Ok(())
}

pub fn get(db: &Db, snapshot: Id, path: &str) -> Result<Option<Entry>> {
    let found = select(db, "WHERE path = ? AND until > ? ORDER BY until LIMIT 1", (path, snapshot));
    Ok(found?.pop().filter(|entry| entry.first <= snapshot))
}

pub fn version(db: &Db, snapshot: Id, path: &str) -> Result<Version> {
    Ok(get(db, snapshot, path)?.map_or(Version::Deleted, |entry| entry.version))
}

pub fn set_stage(db: &Db, entry: &Entry, stage: u8) -> Result<()> {
    match (entry.version.content(), entry.stage, stage) {
        (Some(content), SEEN, COUNTED..) => packs::add_user(db, content)?,
        (Some(content), COUNTED.., SEEN) => packs::drop_user(db, content)?,
        _ => {}
    }
    db.run("UPDATE versions SET stage = ? WHERE id = ?", (stage, entry.row)).map(drop)
}

fn remove(db: &Db, entry: &Entry) -> Result<()> {
    let counted = entry.version.content().filter(|_| entry.stage != SEEN);
    counted.map_or(Ok(()), |content| packs::drop_user(db, content))?;
    db.run("DELETE FROM versions WHERE id = ?", [entry.row]).map(drop)
}

/// The snapshot that is yet to be taken.
#[derive(Clone, Copy)]
pub struct Draft {
    pub id: Id,
    /// The latest that has been, or 0.
    pub newest: Id,
}

impl Draft {
    pub fn load(db: &Db) -> Result<Self> {
        let newest = db.value("SELECT coalesce(max(id), 0) FROM snapshots", [])?;
        Ok(Self { id: db.value("SELECT id FROM draft", [])?, newest })
    }

    pub fn set(self, db: &Db, path: &str, version: &Version, mtime_ns: i64) -> Result<()> {
        match get(db, self.id, path)? {
            Some(old) if old.version == *version => return Ok(()),
            Some(old) if old.first > self.newest => remove(db, &old)?,
            Some(old) => {
                db.run("UPDATE versions SET until = ? WHERE id = ?", [self.id, old.row])?;
            }
            None => {}
        }
        if !version.is_deleted() {
            let (kind, mode, size, data) = encode_version(version);
            let stage = if size > 0 { SEEN } else { STORED };
            let insert = "INSERT INTO versions VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
            db.run(insert, (path, self.id, OPEN, kind, mode, size, data, mtime_ns, stage))?;
        }
        Ok(())
    }

    /// Lets go of the chunks that only the draft uses.
    pub fn release(self, db: &Db) -> Result<()> {
        let condition =
            format!("NOT INDEXED WHERE until = {OPEN} AND first > {} AND size > 0", self.newest);
        pages(db, &condition, |page| page.iter().try_for_each(|it| set_stage(db, it, SEEN)))
    }
}

/// Removes a snapshot, and the versions that nothing else has.
pub fn drop_snapshot(db: &Db, id: Id) -> Result<()> {
    db.run("DELETE FROM snapshots WHERE id = ?", [id])?;
    db.run("DELETE FROM runs WHERE before = ?", [id])?;
    db.run("DELETE FROM overlaps WHERE run = ?", [id])?;
    let previous: Id = db.value("SELECT coalesce(max(id), 0) FROM snapshots WHERE id < ?", [id])?;
    let next: Option<Id> = db.value("SELECT min(id) FROM snapshots WHERE id > ?", [id])?;
    let gap = [previous, next.unwrap_or(OPEN - 1)];
    db.run("DELETE FROM omissions WHERE first > ?1 AND until > ?1 AND until <= ?2", gap)?;
    let unused = format!(
        "INDEXED BY versions_by_until \
         WHERE until < 1 << 62 AND until > ?1 AND until <= ?2 AND first > ?1 LIMIT {PAGE}"
    );
    while let page = select(db, &unused, gap)?
        && !page.is_empty()
    {
        page.iter().try_for_each(|entry| remove(db, entry))?;
    }
    Ok(())
}

/// By path, so a directory comes before what it holds.
pub fn changes(db: &Db, from: Id, to: Id) -> Result<Vec<Change>> {
    let ended = "INDEXED BY versions_by_until \
                 WHERE until < 1 << 62 AND until > ?1 AND until <= ?2 AND first <= ?1";
    let begun = "INDEXED BY versions_by_first WHERE first > ?1 AND first <= ?2 AND until > ?2";
    let (span, mut changes) = ([from.min(to), from.max(to)], Vec::new());
    let (old, new) = if from <= to { (ended, begun) } else { (begun, ended) };
    for Entry { path, version, .. } in select(db, old, span)? {
        changes.push(Change { path, old: version, new: Version::Deleted, mtime_ns: 0 });
    }
    for Entry { path, version, mtime_ns, .. } in select(db, new, span)? {
        changes.push(Change { path, old: Version::Deleted, new: version, mtime_ns });
    }
    changes.sort_by(|a, b| a.path.cmp(&b.path));
    changes.dedup_by(|new, old| {
        let is_pair = new.path == old.path;
        if is_pair {
            std::mem::swap(&mut old.new, &mut new.new);
            old.mtime_ns = new.mtime_ns;
        }
        is_pair
    });
    changes.retain(|change| change.old != change.new);
    Ok(changes)
}

pub type Omissions = BTreeMap<String, Obstacle>;

pub fn omissions(db: &Db, snapshot: Id) -> Result<Omissions> {
    let query = "SELECT path, is_cache FROM omissions WHERE until > ?1 AND first <= ?1";
    let why = |is_cache| if is_cache { Obstacle::Cache } else { Obstacle::NotCaptured };
    let rows = db.tuples::<(String, bool)>(query, [snapshot])?;
    Ok(rows.into_iter().map(|(path, is_cache)| (path, why(is_cache))).collect())
}
