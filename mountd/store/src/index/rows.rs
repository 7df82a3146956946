//! Reading and writing the index's rows.

use ipc::workspace::Hash;
use rusqlite::{OptionalExtension, Params, params};

use super::columns::{decode, decode_path, encode_past, encode_version};
use super::db::Index;
use crate::error::Result;
use crate::path;
use crate::table::{Rev, Row, RowId, Table};
use crate::tree::Inode;
use crate::version::Version;

/// The newest deletes stay for a follower that resumes, whatever the host needs.
const KEPT_DELETES: i64 = 10_000;
/// A page of rows ends early once they name this many chunks.
const CHUNKS_PER_PAGE: usize = 1 << 16;

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT id, dir, name, rev, origin, kind, mode, size, mtime_ms, data, inode, mtime_ns, \
             ctime_ns, has_other_links, history FROM entries ",
            $rest
        )
    };
}

macro_rules! below {
    ($start:literal, $end:literal) => {
        concat!($start, " (dir = ?1 OR (dir > ?2 AND dir < ?3)) AND name != '' ", $end)
    };
}

impl Table for Index {
    fn get(&self, path: &str) -> Result<Option<Row>> {
        Ok(self.page(select!("WHERE dir = ? AND name = ?"), path::split(path))?.pop())
    }

    fn live_below(&self, dir: &str) -> Result<Vec<String>> {
        let query =
            below!("SELECT dir, name FROM entries WHERE", "AND kind != 0 ORDER BY dir, name");
        let range = path::below(dir);
        self.paths(query, [dir, &range.start, &range.end])
    }

    fn after(&self, rev: Rev) -> Result<Vec<Row>> {
        self.page(select!("WHERE rev > ? ORDER BY rev LIMIT 1024"), [signed(rev)])
    }

    fn put(&mut self, row: &mut Row, old: Option<&Version>) -> Result<()> {
        let (kind, mode, size, data) = encode_version(&row.version);
        let (dir, name) = path::split(&row.path);
        let (inode, mtime_ns, ctime_ns, has_other_links) =
            row.stamp.map_or((0, 0, 0, false), |it| {
                (it.inode.0 as i64, it.mtime_ns, it.ctime_ns.unwrap_or(0), it.has_other_links)
            });
        // With `OR FAIL`, SQLite keeps no journal for the statement. Its caller rolls back anyway.
        let statement = match row.id {
            None => {
                "INSERT OR FAIL INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            }
            Some(_) => {
                "UPDATE OR FAIL entries SET rev = ?4, origin = ?5, kind = ?6, mode = ?7, size = ?8, \
                mtime_ms = ?9, data = ?10, inode = ?11, mtime_ns = ?12, ctime_ns = ?13, \
                has_other_links = ?14, history = ?15 WHERE id = ?1"
            }
        };
        #[rustfmt::skip]
        let changed = self.db.prepare_cached(statement)?.execute(params![
            row.id.map(|id| id.0), dir, name, signed(row.rev), row.origin as u8, kind, mode, size,
            row.mtime_ms, data, inode, mtime_ns, ctime_ns, has_other_links, encode_past(&row.past),
        ])?;
        if changed != 1 {
            return Err(rusqlite::Error::StatementChangedRows(changed).into());
        }
        row.id.get_or_insert(RowId(self.db.last_insert_rowid()));
        self.new_deletes += u64::from(row.version.is_deleted());
        self.account(row, old, Some(&row.version));
        Ok(())
    }

    fn rev(&self) -> Rev {
        self.rev
    }

    fn next_rev(&mut self) -> Rev {
        self.rev.0 += Rev::STEP;
        self.rev
    }

    fn seen_rev(&self) -> Rev {
        self.ledger.seen_rev
    }

    fn note_seen(&mut self, rev: Rev) {
        self.ledger.seen_rev = self.ledger.seen_rev.max(rev);
    }
}

impl Index {
    pub fn get_by_id(&self, id: RowId) -> Result<Option<Row>> {
        Ok(self.page(select!("WHERE id = ?"), [id.0])?.pop())
    }

    /// The next rows directly in `dir` after the name `after`, deleted ones included, by name.
    pub(crate) fn children(&self, dir: &str, after: &str) -> Result<Vec<Row>> {
        self.page(select!("WHERE dir = ? AND name > ? ORDER BY name LIMIT 1024"), [dir, after])
    }

    pub(crate) fn rows_after(&self, id: RowId) -> Result<Vec<Row>> {
        self.page(select!("WHERE id > ? ORDER BY id LIMIT 256"), [id.0])
    }

    pub(crate) fn is_last(&self, rev: Rev) -> Result<bool> {
        let mut select = self.db.prepare_cached("SELECT 1 FROM entries WHERE rev > ?")?;
        Ok(!select.exists([signed(rev)])?)
    }

    /// One of the rows for this inode.
    pub(crate) fn get_by_inode(&self, inode: Inode) -> Result<Option<Row>> {
        Ok(self.page(select!("WHERE inode = ? AND inode != 0 LIMIT 1"), [inode.0 as i64])?.pop())
    }

    pub(crate) fn names_of(&self, inode: Inode) -> Result<Vec<String>> {
        self.paths("SELECT dir, name FROM entries WHERE inode = ? AND inode != 0", [inode.0 as i64])
    }

    pub(crate) fn files_with_other_links(&self) -> Result<Vec<String>> {
        self.paths("SELECT dir, name FROM entries WHERE has_other_links", [])
    }

    /// Of the changes that a host lacks, if it has fetched through `rev`.
    pub(crate) fn count_unsent(&self, rev: Rev) -> Result<u64> {
        let query = "SELECT count(*) FROM entries WHERE rev > ? AND origin IN (0, 2) AND name != '' \
                     AND (kind != 0 OR history != x'')";
        Ok(self.db.query_row(query, [signed(rev)], |row| row.get::<_, i64>(0))? as u64)
    }

    /// A new file has this inode, so rows that name it are about one that is gone.
    pub(crate) fn forget_inode(&self, inode: Inode) -> Result<()> {
        let update = "UPDATE entries SET inode = 0 WHERE inode = ? AND inode != 0";
        self.db.prepare_cached(update)?.execute([inode.0 as i64])?;
        Ok(())
    }

    /// Changes at and below `path` have gone unread, so the next look there trusts no row.
    pub(crate) fn forget_stamps(&self, path: &str) -> Result<()> {
        let update = "UPDATE entries SET inode = 0 WHERE dir = ? AND name = ? AND inode != 0";
        self.db.prepare_cached(update)?.execute(path::split(path))?;
        let update = below!("UPDATE entries SET inode = 0 WHERE", "AND +inode != 0");
        let range = path::below(path);
        self.db.prepare_cached(update)?.execute([path, &range.start, &range.end])?;
        Ok(())
    }

    /// Some of the places, as row and chunk position, that may hold this chunk as of the last commit.
    pub(crate) fn locate(&self, hash: &Hash) -> Result<Vec<(RowId, usize)>> {
        let query = "SELECT entry, position FROM chunks WHERE prefix = ? LIMIT 8";
        let mut select = self.db.prepare_cached(query)?;
        let places = select.query_map([prefix(hash)], |row| {
            Ok((RowId(row.get(0)?), row.get::<_, u32>(1)? as usize))
        })?;
        Ok(places.collect::<rusqlite::Result<_>>()?)
    }

    /// Drops rows without a trace, so that no host hears of them.
    pub(crate) fn drop_where(&mut self, is_dropped: impl Fn(&str) -> bool) -> Result<()> {
        let mut rev = Rev::START;
        while let page = self.after(rev)?
            && let Some(last) = page.last()
        {
            rev = last.rev;
            for row in page.iter().filter(|row| is_dropped(&row.path)) {
                let delete = "DELETE FROM entries WHERE id = ?";
                self.db.prepare_cached(delete)?.execute([row.id.map(|id| id.0)])?;
                self.account(row, Some(&row.version), None);
            }
        }
        Ok(())
    }

    /// Now and then, drops the deletes that neither the host nor a follower at `followed` needs.
    pub(crate) fn sweep_deletes(&mut self, followed: impl FnOnce() -> Rev) -> Result<()> {
        let answered = self.ledger.answered_rev;
        if self.new_deletes < KEPT_DELETES as u64 / 4
            && self.swept_at.is_none_or(|it| it == answered)
        {
            return Ok(());
        }
        let query = "SELECT rev FROM entries WHERE kind = 0 ORDER BY rev DESC LIMIT 1 OFFSET ?";
        let newest_spare = |db: &rusqlite::Connection| {
            db.query_row(query, [KEPT_DELETES], |row| row.get::<_, i64>(0)).optional()
        };
        if let Some(end) = newest_spare(&self.db)?.map(|end| end.min(signed(followed()))) {
            let delete = "DELETE FROM entries WHERE kind = 0 AND rev <= ? \
                          AND (origin = 1 OR history = x'' OR (origin = 0 AND rev <= ?))";
            if self.db.execute(delete, [end, signed(answered)])? > 0 {
                self.ledger.forgotten_rev = self.ledger.forgotten_rev.max(Rev(end as u64));
                self.db.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
            }
        }
        (self.new_deletes, self.swept_at) = (0, newest_spare(&self.db)?.map(|_| answered));
        Ok(())
    }

    /// Keeps the chunk table and the count of entries in step with a row.
    fn account(&mut self, row: &Row, old: Option<&Version>, new: Option<&Version>) {
        let [was_live, is_live] = [old, new]
            .map(|version| !row.path.is_empty() && version.is_some_and(|v| !v.is_deleted()));
        self.ledger.live_entries =
            (self.ledger.live_entries + u64::from(is_live)).saturating_sub(was_live.into());
        let [old, new] = [old, new]
            .map(|version| version.and_then(Version::content).map_or(&[][..], |c| &c.hashes));
        for (hashes, others, is_there) in [(old, new, false), (new, old, true)] {
            for (position, hash) in hashes.iter().enumerate() {
                if others.get(position) != Some(hash) {
                    let key = (prefix(hash), row.id.map(|id| id.0), position as i64);
                    self.moved_chunks.insert(key, is_there);
                }
            }
        }
    }

    fn page(&self, query: &str, parameters: impl Params) -> Result<Vec<Row>> {
        let (mut select, mut page, mut chunks) = (self.db.prepare_cached(query)?, Vec::new(), 0);
        let mut rows = select.query_map(parameters, decode)?;
        while chunks < CHUNKS_PER_PAGE
            && let Some(row) = rows.next().transpose()?
        {
            chunks += row.version.content().map_or(0, |content| content.hashes.len());
            page.push(row);
        }
        Ok(page)
    }

    fn paths(&self, query: &str, parameters: impl Params) -> Result<Vec<String>> {
        let mut select = self.db.prepare_cached(query)?;
        let paths = select.query_map(parameters, |row| decode_path(row, 0))?;
        Ok(paths.collect::<rusqlite::Result<_>>()?)
    }
}

fn signed(rev: Rev) -> i64 {
    i64::try_from(rev.0).unwrap_or(i64::MAX)
}

fn prefix(hash: &Hash) -> i64 {
    i64::from_le_bytes(std::array::from_fn(|byte| hash.0[byte]))
}
