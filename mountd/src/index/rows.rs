//! Reading and writing the index's rows.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use anyhow::Result;
use ipc::workspace::Hash;
use rusqlite::types::Type;
use rusqlite::{Params, params};

use super::{History, Index};
use crate::chunks::{CHUNK, Content};
use crate::path;
use crate::tree::Inode;
use crate::version::{Stamp, Version};

#[derive(Clone, Debug)]
pub struct Row {
    /// Zero until the row is stored.
    pub id: i64,
    pub path: String,
    pub rev: u64,
    /// The session that pushed this version, or zero for a local change.
    pub origin: u64,
    pub version: Version,
    pub mtime_ms: i64,
    pub stamp: Stamp,
    pub history: History,
}

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT id, dir, name, rev, origin, kind, mode, size, mtime_ms, data, inode, mtime_ns, \
             ctime_ns, has_other_links, history FROM entries ",
            $rest
        )
    };
}

impl Index {
    pub fn get(&self, path: &str) -> Result<Option<Row>> {
        Ok(self.rows(select!("WHERE dir = ? AND name = ?"), path::split(path))?.pop())
    }

    pub fn get_by_id(&self, id: i64) -> Result<Option<Row>> {
        Ok(self.rows(select!("WHERE id = ?"), [id])?.pop())
    }

    /// The next rows directly in `dir` after the name `after`, deleted ones included, by name.
    pub fn children(&self, dir: &str, after: &str) -> Result<Vec<Row>> {
        self.rows(select!("WHERE dir = ? AND name > ? ORDER BY name LIMIT 1024"), [dir, after])
    }

    /// The ids of all rows below `dir`, each directory before its contents.
    pub fn descendants(&self, dir: &str) -> Result<Vec<i64>> {
        let mut select = self.db.prepare_cached(
            "SELECT id FROM entries WHERE dir = ?1 OR (dir > ?1 || '/' AND dir < ?1 || '0') \
             ORDER BY dir, name",
        )?;
        Ok(select.query_map([dir], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    /// One of the rows for this inode.
    pub fn get_by_inode(&self, inode: Inode) -> Result<Option<Row>> {
        Ok(self.rows(select!("WHERE inode = ? AND inode != 0 LIMIT 1"), [inode as i64])?.pop())
    }

    pub fn names_of(&self, inode: Inode) -> Result<Vec<String>> {
        self.paths("SELECT dir, name FROM entries WHERE inode = ? AND inode != 0", [inode as i64])
    }

    pub fn files_with_other_links(&self) -> Result<Vec<String>> {
        self.paths("SELECT dir, name FROM entries WHERE has_other_links", [])
    }

    /// Visits the rows with revs from `first` through `last`, in that order.
    pub fn visit_revs(
        &self,
        first: u64,
        last: u64,
        mut visit: impl FnMut(Row) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let mut select =
            self.db.prepare_cached(select!("WHERE rev BETWEEN ? AND ? ORDER BY rev"))?;
        let bounds = [first, last].map(|rev| i64::try_from(rev).unwrap_or(i64::MAX));
        for row in select.query_map(bounds, decode)? {
            if visit(row?)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    pub fn count_local_changes(&self, after: u64) -> Result<u64> {
        let query = "SELECT count(*) FROM entries WHERE rev > ? AND origin = 0 AND name != ''";
        Ok(self.db.query_row(query, [after as i64], |row| row.get::<_, i64>(0))? as u64)
    }

    /// A new file has this inode, so rows that name it are about one that is gone.
    pub fn forget_inode(&self, inode: Inode) -> Result<()> {
        let update = "UPDATE entries SET inode = 0 WHERE inode = ? AND inode != 0";
        self.db.prepare_cached(update)?.execute([inode as i64])?;
        Ok(())
    }

    /// Changes below `dir` have gone unread, so its files' rows cannot be trusted by their inodes.
    pub fn forget_inodes_below(&self, dir: &str) -> Result<()> {
        let update =
            "UPDATE entries SET inode = 0 WHERE dir = ?1 OR (dir > ?1 || '/' AND dir < ?1 || '0')";
        self.db.prepare_cached(update)?.execute([dir])?;
        Ok(())
    }

    /// Some of the places, as row id and chunk position, that may hold this chunk.
    pub fn locate(&self, hash: &Hash) -> Result<Vec<(i64, usize)>> {
        let query = "SELECT entry, position FROM chunks WHERE prefix = ? LIMIT 8";
        let mut select = self.db.prepare_cached(query)?;
        let places = select
            .query_map([prefix(hash)], |row| Ok((row.get(0)?, row.get::<_, u32>(1)? as usize)))?;
        Ok(places.collect::<Result<_, _>>()?)
    }

    /// Stores `row`. `old` is the version that the stored row has, if there is one.
    pub fn put(&mut self, row: &mut Row, old: Option<&Version>) -> Result<()> {
        let (kind, mode, size, data) = match &row.version {
            Version::Deleted { last } => (0, 0, 0, last.map_or(Vec::new(), |last| last.0.into())),
            Version::File { mode, content } => {
                (1, *mode, content.size as i64, content.hashes.iter().flat_map(|h| h.0).collect())
            }
            Version::Dir { mode } => (2, *mode, 0, Vec::new()),
            Version::Symlink { target } => (3, 0, 0, target.clone().into_bytes()),
        };
        let mut history = Vec::new();
        ipc::codec::encode(&row.history, &mut history)?;
        let (dir, name) = path::split(&row.path);
        let Stamp { inode, mtime_ns, ctime_ns, has_other_links } = row.stamp;
        let replace = "REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)";
        #[rustfmt::skip]
        self.db.prepare_cached(replace)?.execute(params![
            (row.id != 0).then_some(row.id), dir, name, row.rev as i64, row.origin as i64, kind,
            mode, size, row.mtime_ms, data, inode as i64, mtime_ns, ctime_ns, has_other_links,
            history,
        ])?;
        row.id = self.db.last_insert_rowid();
        self.account(row, old, Some(&row.version))
    }

    /// Drops a row without a trace, so that no host hears of it.
    pub fn remove(&mut self, row: &Row) -> Result<()> {
        self.db.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([row.id])?;
        self.account(row, Some(&row.version), None)
    }

    /// Keeps the chunk table and the count of entries in step with a row.
    fn account(&mut self, row: &Row, old: Option<&Version>, new: Option<&Version>) -> Result<()> {
        let [was_live, is_live] = [old, new]
            .map(|version| !row.path.is_empty() && version.is_some_and(|v| !v.is_deleted()));
        self.ledger.live_entries =
            (self.ledger.live_entries + u64::from(is_live)).saturating_sub(was_live.into());
        let [old, new] = [old, new]
            .map(|version| version.and_then(Version::content).map_or(&[][..], |c| &c.hashes));
        for (hashes, others, statement) in [
            (old, new, "DELETE FROM chunks WHERE prefix = ? AND entry = ? AND position = ?"),
            (new, old, "INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)"),
        ] {
            for (position, hash) in hashes.iter().enumerate() {
                if others.get(position) != Some(hash) {
                    let key = [prefix(hash), row.id, position as i64];
                    self.db.prepare_cached(statement)?.execute(key)?;
                }
            }
        }
        Ok(())
    }

    fn rows(&self, query: &str, parameters: impl Params) -> Result<Vec<Row>> {
        let mut select = self.db.prepare_cached(query)?;
        Ok(select.query_map(parameters, decode)?.collect::<Result<_, _>>()?)
    }

    fn paths(&self, query: &str, parameters: impl Params) -> Result<Vec<String>> {
        let mut select = self.db.prepare_cached(query)?;
        let paths = select.query_map(parameters, |row| decode_path(row, 0))?;
        Ok(paths.collect::<Result<_, _>>()?)
    }
}

fn prefix(hash: &Hash) -> i64 {
    i64::from_le_bytes(std::array::from_fn(|byte| hash.0[byte]))
}

fn decode_path(row: &rusqlite::Row<'_>, column: usize) -> rusqlite::Result<String> {
    Ok(path::join(row.get_ref(column)?.as_str()?, row.get_ref(column + 1)?.as_str()?))
}

fn decode(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let damaged = |column| rusqlite::Error::InvalidColumnType(column, "entries".into(), Type::Blob);
    let unsigned = |column| row.get::<_, i64>(column).map(|value| value as u64);
    let (mode, size) = (unsigned(6)? as u32, unsigned(7)?);
    let data = row.get_ref(9)?.as_blob()?;
    let mut hashes = data.as_chunks().0.iter().map(|hash| Hash(*hash));
    let version = match unsigned(5)? {
        0 => Version::Deleted { last: hashes.next() },
        1 if hashes.len() as u64 == size.div_ceil(CHUNK) => {
            Version::File { mode, content: Content { size, hashes: hashes.collect() } }
        }
        2 => Version::Dir { mode },
        3 => Version::Symlink { target: String::from_utf8(data.into()).map_err(|_| damaged(9))? },
        _ => return Err(damaged(9)),
    };
    let history = ipc::codec::decode(row.get_ref(14)?.as_blob()?, &mut VecDeque::new());
    Ok(Row {
        id: row.get(0)?,
        path: decode_path(row, 1)?,
        rev: unsigned(3)?,
        origin: unsigned(4)?,
        version,
        mtime_ms: row.get(8)?,
        stamp: Stamp {
            inode: unsigned(10)?,
            mtime_ns: row.get(11)?,
            ctime_ns: row.get(12)?,
            has_other_links: row.get(13)?,
        },
        history: history.map_err(|_| damaged(14))?,
    })
}
