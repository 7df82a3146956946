//! The snapshots' own database. Its errors are never taken for damage to the index.

use std::path::Path;

use ipc::workspace::ErrorKind;
use rusqlite::types::FromSql;
use rusqlite::{Connection, ErrorCode, OpenFlags, Params, Row};

use crate::error::{Error, Result};
use crate::index::FIRST_SETTINGS;
use crate::private;

const FORMAT: i64 = 1;
const PAGE_BYTES: u64 = 4096;

/// A snapshot's number.
pub type Id = i64;
/// The `until` of what the draft has. Queries spell it `1 << 62`, which partial indexes need.
pub const OPEN: Id = 1 << 62;

pub struct Db(Connection);

impl Db {
    /// Its log is kept to about `log_bytes`.
    pub fn open(path: &Path, log_bytes: u64) -> Result<Self> {
        private::database(path)?;
        // Without file locks, for the same reason as the index.
        let opened = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-none");
        let db = Self(opened.map_err(failed)?);
        db.0.set_prepared_statement_cache_capacity(64);
        db.script("PRAGMA locking_mode = EXCLUSIVE")?;
        let found: i64 = db.value("PRAGMA user_version", [])?;
        if found > FORMAT {
            let message = format!(
                "the snapshots in {path:?} have format {found}, and this computerd reads up to \
                 format {FORMAT}: run a newer computerd"
            );
            return Err(Error::refusal(ErrorKind::Failed, message, None));
        }
        if found == 0 {
            db.script(FIRST_SETTINGS)?;
        }
        db.script("PRAGMA journal_mode = WAL")?;
        private::database(path)?;
        db.script(&format!(
            "PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -6144;
             PRAGMA journal_size_limit = {log_bytes}; PRAGMA wal_autocheckpoint = {}",
            log_bytes / PAGE_BYTES
        ))?;
        if found == 0 {
            db.atomically(|| db.script(include_str!("schema.sql")))?;
        }
        Ok(db)
    }

    pub fn atomically<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.run("BEGIN", [])?;
        let result = work().and_then(|value| self.run("COMMIT", []).map(|_| value));
        if result.is_err() {
            // SQLite has already rolled back after some errors.
            let _ = self.script("ROLLBACK");
        }
        result
    }

    fn script(&self, statements: &str) -> Result<()> {
        self.0.execute_batch(statements).map_err(failed)
    }

    /// Returns how many rows it changed.
    pub fn run(&self, statement: &str, parameters: impl Params) -> Result<usize> {
        self.0.prepare_cached(statement).and_then(|mut it| it.execute(parameters)).map_err(failed)
    }

    /// Returns the new row's id.
    pub fn insert(&self, statement: &str, parameters: impl Params) -> Result<i64> {
        self.run(statement, parameters).map(|_| self.0.last_insert_rowid())
    }

    pub fn all<T>(
        &self,
        query: &str,
        parameters: impl Params,
        decode: impl FnMut(&Row<'_>) -> rusqlite::Result<T>,
    ) -> Result<Vec<T>> {
        let mut select = self.0.prepare_cached(query).map_err(failed)?;
        select.query_map(parameters, decode).and_then(Iterator::collect).map_err(failed)
    }

    /// For rows of a few plain columns.
    pub fn tuples<T>(&self, query: &str, parameters: impl Params) -> Result<Vec<T>>
    where
        T: for<'a> TryFrom<&'a Row<'a>, Error = rusqlite::Error>,
    {
        self.all(query, parameters, |row| row.try_into())
    }

    pub fn column<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<Vec<T>> {
        self.all(query, parameters, |row| row.get(0))
    }

    /// For a query that always gives one row.
    pub fn value<T: FromSql>(&self, query: &str, parameters: impl Params) -> Result<T> {
        let value = self.column(query, parameters)?.pop();
        value.ok_or_else(|| failed(rusqlite::Error::QueryReturnedNoRows))
    }

    pub fn bytes(&self, query: &str) -> Result<u64> {
        Ok(self.value::<Option<i64>>(query, [])?.unwrap_or(0) as u64)
    }

    /// Without its free pages.
    pub fn size_bytes(&self) -> Result<u64> {
        Ok((self.bytes("PRAGMA page_count")? - self.bytes("PRAGMA freelist_count")?) * PAGE_BYTES)
    }

    /// Gives back its free pages and its log, and makes every commit survive a power loss.
    pub fn shrink(&self) -> Result<()> {
        self.0.pragma_query(None, "incremental_vacuum", |_| Ok(())).map_err(failed)?;
        self.script("PRAGMA wal_checkpoint(TRUNCATE)")
    }
}

fn failed(error: rusqlite::Error) -> Error {
    match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => {
            Error::refusal(ErrorKind::NoSpace, "the disk has no room for a snapshot".into(), None)
        }
        _ => Error::refusal(ErrorKind::Failed, format!("cannot use snapshots.db: {error}"), None),
    }
}
