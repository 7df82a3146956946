//! The database file, its transactions, and what it knows besides its rows.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ipc::workspace::Checkpoint;
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::private;
use crate::table::Rev;
use crate::tree::{nanoseconds, now};

pub(super) const FORMAT: i64 = ipc::config::INDEX_FORMAT;
/// The disk is never more than this many revs behind, so most commits need not wait for it.
const MAX_UNSYNCED_REVS: u64 = 1_000_000;

/// For a new database. Until it has a log, it needs no journal file, which would not be private.
pub(crate) const FIRST_SETTINGS: &str =
    "PRAGMA journal_mode = MEMORY; PRAGMA auto_vacuum = INCREMENTAL";

/// Stored as JSON: changing it changes the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// The identity of the tree's root. Empty in a new index.
    pub(crate) tree: String,
    pub(crate) ignore: Vec<String>,
    pub(crate) rev: Rev,
    pub(crate) seen_rev: Rev,
    pub(crate) live_entries: u64,
    /// The time of the newest file that was written in the sandbox.
    pub(crate) written_ms: i64,
    /// Deletes up to here may have been dropped.
    pub(crate) forgotten_rev: Rev,
    /// The host has no more use for deletes up to here.
    pub answered_rev: Rev,
    /// The daemon has started since `host` last took note of that.
    pub has_started: bool,
    /// The caller's own state, which changes in one transaction with the rows.
    pub host: serde_json::Value,
}

pub struct Index {
    pub(super) db: Connection,
    pub(super) path: PathBuf,
    pub ledger: Ledger,
    stored: Ledger,
    pub(super) rev: Rev,
    synced_rev: Rev,
    /// The next commit must survive a power loss.
    pub(crate) needs_sync: bool,
    /// The open transaction stands for changes to the tree that nothing else remembers.
    pub(crate) covers_changes: bool,
    /// Since the deletes were last swept.
    pub(super) new_deletes: u64,
    /// What `answered_rev` was then, if the sweep had to leave some.
    pub(super) swept_at: Option<Rev>,
    /// Keys of the chunk table, and whether each is to be there. Writing them in order is quicker.
    pub(super) moved_chunks: BTreeMap<(i64, Option<i64>, i64), bool>,
}

impl Index {
    /// Returns the format too. The tables may be missing, or of an earlier one.
    pub(super) fn connect(path: &Path) -> Result<(Self, i64)> {
        private::database(path)?;
        // A mountd that was killed can keep its file locks for as long as the kernel waits for
        // its successor. The supervisor sees to it that only one runs.
        let db = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-none")?;
        db.set_prepared_statement_cache_capacity(32);
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF")?;
        let found: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if found > FORMAT {
            return Err(Error::NewerFormat { path: path.into(), found, known: FORMAT });
        }
        if found == 0 {
            db.execute_batch(FIRST_SETTINGS)?;
        }
        db.execute_batch("PRAGMA journal_mode = WAL")?;
        private::database(path)?;
        db.execute_batch(
            "PRAGMA temp_store = MEMORY; PRAGMA cache_size = -4096;
             PRAGMA journal_size_limit = 4194304;",
        )?;
        let (ledger, stored, rev, synced_rev, needs_sync, covers_changes) = Default::default();
        let (path, new_deletes, swept_at) = (path.into(), 0, Some(Rev(u64::MAX)));
        #[rustfmt::skip]
        let index = Self {
            db, path, ledger, stored, rev, synced_rev, needs_sync, covers_changes, new_deletes, swept_at,
            moved_chunks: BTreeMap::new(),
        };
        Ok((index, found))
    }

    pub(super) fn load_ledger(&mut self) -> Result<()> {
        self.db.execute_batch("PRAGMA synchronous = NORMAL")?;
        self.stored = self.state("ledger")?.unwrap_or_default();
        self.ledger = self.stored.clone();
        // The clock keeps revs rising when the index is lost or restored from a backup.
        let (clock, stored) = (nanoseconds(now()).max(0) as u64 / 1000, self.ledger.rev.0);
        self.rev = Rev(if clock > stored { clock } else { stored + MAX_UNSYNCED_REVS });
        Ok(())
    }

    pub(crate) fn delete(path: &Path) -> Result<()> {
        for suffix in ["-wal", "-journal", ""] {
            let mut file = path.as_os_str().to_owned();
            file.push(suffix);
            match std::fs::remove_file(&file) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                other => other.context(|| format!("cannot remove {file:?}"))?,
            }
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        let verdict: String = self.db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if verdict == "ok" { Ok(()) } else { Err(Error::Damaged("its pages do not add up".into())) }
    }

    pub(crate) fn begin(&mut self) -> Result<()> {
        self.db.prepare_cached("BEGIN")?.execute([])?;
        self.covers_changes = false;
        Ok(())
    }

    /// Commits what has been done so far, and goes on in a new transaction.
    pub(crate) fn commit_so_far(&mut self) -> Result<()> {
        self.commit()?;
        self.begin()
    }

    pub(crate) fn commit(&mut self) -> Result<()> {
        for (key, is_there) in std::mem::take(&mut self.moved_chunks) {
            let statement = match is_there {
                true => "INSERT OR IGNORE INTO chunks VALUES (?, ?, ?)",
                false => "DELETE FROM chunks WHERE prefix = ? AND entry = ? AND position = ?",
            };
            self.db.prepare_cached(statement)?.execute(key)?;
        }
        self.ledger.rev = self.rev;
        self.needs_sync |= self.rev.0 >= self.synced_rev.0 + MAX_UNSYNCED_REVS;
        let has_changed = self.ledger != self.stored;
        if has_changed {
            self.set_state("ledger", Some(&self.ledger))?;
        }
        self.db.prepare_cached("COMMIT")?.execute([])?;
        if has_changed {
            self.stored = self.ledger.clone();
        }
        if self.needs_sync {
            // `PRAGMA synchronous` cannot change once a transaction has shown that it matters.
            let mut log = self.path.clone().into_os_string();
            log.push("-wal");
            std::fs::File::open(log)?.sync_data()?;
            (self.needs_sync, self.synced_rev) = (false, self.rev);
        }
        Ok(())
    }

    pub(crate) fn roll_back(&mut self) {
        // SQLite has already rolled back after some errors.
        let _ = self.db.execute_batch("ROLLBACK");
        self.moved_chunks.clear();
        self.ledger = self.stored.clone();
    }

    pub(super) fn raw_state(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut select = self.db.prepare_cached("SELECT value FROM state WHERE key = ?")?;
        Ok(select.query_row([key], |row| row.get(0)).optional()?)
    }

    pub(super) fn state<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        Ok(self.raw_state(key)?.map(|json| serde_json::from_slice(&json)).transpose()?)
    }

    pub(super) fn set_state(&self, key: &str, value: Option<&impl Serialize>) -> Result<()> {
        match value.map(serde_json::to_vec).transpose()? {
            Some(json) => {
                self.db.prepare_cached("REPLACE INTO state VALUES (?, ?)")?.execute((key, json))?
            }
            None => self.db.prepare_cached("DELETE FROM state WHERE key = ?")?.execute([key])?,
        };
        Ok(())
    }

    pub(crate) fn size_bytes(&self) -> Result<u64> {
        let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        Ok(self.db.query_row(query, [], |row| row.get::<_, i64>(0))? as u64)
    }

    /// Moves the write-ahead log into the main file. Not inside a transaction.
    pub(crate) fn checkpoint(&self) -> Result<Checkpoint> {
        let frames: i64 = self.db.query_row("PRAGMA wal_checkpoint", [], |row| row.get(1))?;
        self.db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        Ok(Checkpoint { wal_frames: frames.max(0) as u64, size_bytes: self.size_bytes()? })
    }
}
