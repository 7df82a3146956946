//! The SQLite index: the revs, hashes, deletes and cursors that sync needs. Never file contents.

mod history;
mod rows;

use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ipc::workspace::{Checkpoint, Cursor};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension};
use serde::{Deserialize, Serialize};

pub use self::history::{History, Known};
pub use self::rows::Row;
use crate::version::{nanoseconds, now};

const FORMAT: i64 = 1;
/// The disk is never more than this many revs behind, so most commits need not wait for it.
const MAX_UNSYNCED_REVS: u64 = 1_000_000;

#[derive(Debug)]
pub struct NewerFormat(i64);

impl std::error::Error for NewerFormat {}

impl std::fmt::Display for NewerFormat {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            out,
            "it has format {}, and this computerd reads up to format {FORMAT}: \
             run a newer computerd, or delete the index to have it rebuilt",
            self.0
        )
    }
}

/// What the index knows besides its rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub tree: String,
    pub host_tag: String,
    pub ignore: Vec<String>,
    /// The highest rev in use.
    pub rev: u64,
    /// How far the host's changes are applied.
    pub fetch_cursor: Cursor,
    /// The highest rev that may have reached a host.
    pub offered_rev: u64,
    /// The highest rev that may have reached the present host.
    pub offered_to_host_rev: u64,
    /// The present host has everything through this rev.
    pub delivered_rev: u64,
    /// What was pushed at or before this rev came from another host.
    pub host_since_rev: u64,
    /// The bounds of the latest window, by which a host that reconnects is recognised.
    pub last_window: (u64, u64),
    /// The sessions of the present host, oldest first. What they pushed is not sent back to it.
    pub host_sessions: Vec<u64>,
    /// Other sessions that have pushed since the latest fetch.
    pub other_pushers: Vec<u64>,
    pub live_entries: u64,
}

pub struct Index {
    db: Connection,
    path: PathBuf,
    pub ledger: Ledger,
    stored: Ledger,
    rev: u64,
    synced_rev: u64,
    /// The next commit must wait for the disk.
    needs_sync: bool,
    /// The open transaction stands for changes to the tree that nothing else remembers.
    covers_changes: bool,
}

impl Index {
    /// Opens the index, or makes an empty one.
    pub fn open(path: &Path) -> Result<Self> {
        // It names every file, and may be in a shared directory. SQLite gives its log the same mode.
        std::fs::File::options().append(true).create(true).mode(0o600).open(path)?;
        // A mountd that was killed can keep its file locks for as long as the kernel waits for
        // its successor. The supervisor sees to it that only one runs.
        let db = Connection::open_with_flags_and_vfs(path, OpenFlags::default(), "unix-none")?;
        db.set_prepared_statement_cache_capacity(32);
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF")?;
        let format: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
        if format > FORMAT {
            return Err(NewerFormat(format).into());
        }
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -4096;
             PRAGMA journal_size_limit = 4194304;",
        )?;
        if format == 0 {
            db.execute_batch(concat!("BEGIN;", include_str!("schema.sql"), "COMMIT;"))?;
        }
        db.execute_batch("PRAGMA synchronous = NORMAL")?;
        let (ledger, stored) = Default::default();
        let mut index = Self {
            db,
            path: path.into(),
            ledger,
            stored,
            rev: 0,
            synced_rev: 0,
            needs_sync: false,
            covers_changes: false,
        };
        if let Some(json) = index.state("ledger")? {
            index.stored = serde_json::from_slice(&json)?;
            index.ledger = index.stored.clone();
        }
        // The clock keeps revs rising when the index is lost or restored from a backup.
        let (clock, stored) = (nanoseconds(now()).max(0) as u64 / 1000, index.ledger.rev);
        index.rev = if clock > stored { clock } else { stored + MAX_UNSYNCED_REVS };
        Ok(index)
    }

    pub fn delete(path: &Path) -> Result<()> {
        for suffix in ["-wal", "-journal", ""] {
            let mut file = path.as_os_str().to_owned();
            file.push(suffix);
            match std::fs::remove_file(&file) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                other => other.with_context(|| format!("cannot remove {file:?}"))?,
            }
        }
        Ok(())
    }

    /// Forgets everything but the revs that have been used.
    pub fn start_afresh(&mut self) -> Result<()> {
        self.db = Connection::open_in_memory()?;
        Self::delete(&self.path)?;
        let used = self.rev;
        *self = Self::open(&self.path)?;
        self.rev = self.rev.max(used);
        Ok(())
    }

    /// Whether the error says that the file cannot be trusted, as opposed to not reached.
    pub fn is_damage(error: &anyhow::Error) -> bool {
        use rusqlite::Error::{
            FromSqlConversionFailure, InvalidColumnType, SqliteFailure, Utf8Error,
        };
        error.is::<serde_json::Error>()
            || error.downcast_ref().is_some_and(|error| match error {
                SqliteFailure(failure, message) => {
                    matches!(
                        failure.code,
                        ErrorCode::DatabaseCorrupt
                            | ErrorCode::NotADatabase
                            | ErrorCode::ConstraintViolation
                    ) || message
                        .as_ref()
                        .is_some_and(|message| message.starts_with("no such table"))
                }
                FromSqlConversionFailure(..) | InvalidColumnType(..) | Utf8Error(..) => true,
                _ => false,
            })
    }

    pub fn is_intact(&self) -> Result<bool> {
        let verdict: String = self.db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        Ok(verdict == "ok")
    }

    pub fn rev(&self) -> u64 {
        self.rev
    }

    /// The rev below the one returned stays free, for a delete that may have to precede it.
    pub fn next_rev(&mut self) -> u64 {
        self.rev += 2;
        self.rev
    }

    pub fn begin(&mut self) -> Result<()> {
        self.db.prepare_cached("BEGIN")?.execute([])?;
        self.covers_changes = false;
        Ok(())
    }

    /// Commits what has been done so far, and goes on in a new transaction.
    pub fn commit_so_far(&mut self) -> Result<()> {
        self.commit()?;
        self.begin()
    }

    /// Says that rolling back would leave the index behind the tree.
    pub fn cover_changes(&mut self) {
        self.covers_changes = true;
    }

    pub fn is_behind(&self) -> bool {
        self.covers_changes
    }

    /// Makes the next commit survive a power loss.
    pub fn require_sync(&mut self) {
        self.needs_sync = true;
    }

    pub fn commit(&mut self) -> Result<()> {
        self.ledger.rev = self.rev;
        self.needs_sync |= self.rev >= self.synced_rev + MAX_UNSYNCED_REVS;
        if self.ledger != self.stored {
            self.set_state("ledger", Some(&serde_json::to_vec(&self.ledger)?))?;
        }
        self.db.prepare_cached("COMMIT")?.execute([])?;
        self.stored = self.ledger.clone();
        if self.needs_sync {
            // `PRAGMA synchronous` cannot change once a transaction has shown that it matters.
            let mut log = self.path.clone().into_os_string();
            log.push("-wal");
            std::fs::File::open(log)?.sync_data()?;
            (self.needs_sync, self.synced_rev) = (false, self.rev);
        }
        Ok(())
    }

    pub fn roll_back(&mut self) {
        // SQLite has already rolled back after some errors.
        let _ = self.db.execute_batch("ROLLBACK");
        self.ledger = self.stored.clone();
    }

    pub fn state(&self, key: &str) -> Result<Option<Vec<u8>>> {
        let mut select = self.db.prepare_cached("SELECT value FROM state WHERE key = ?")?;
        Ok(select.query_row([key], |row| row.get(0)).optional()?)
    }

    pub fn set_state(&self, key: &str, value: Option<&[u8]>) -> Result<()> {
        match value {
            Some(value) => {
                self.db.prepare_cached("REPLACE INTO state VALUES (?, ?)")?.execute((key, value))?
            }
            None => self.db.prepare_cached("DELETE FROM state WHERE key = ?")?.execute([key])?,
        };
        Ok(())
    }

    pub fn size_bytes(&self) -> Result<u64> {
        let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
        Ok(self.db.query_row(query, [], |row| row.get::<_, i64>(0))? as u64)
    }

    /// Moves the write-ahead log into the main file. Not inside a transaction.
    pub fn checkpoint(&self) -> Result<Checkpoint> {
        let frames: i64 = self.db.query_row("PRAGMA wal_checkpoint", [], |row| row.get(1))?;
        self.db.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?;
        Ok(Checkpoint { wal_frames: frames.max(0) as u64, size_bytes: self.size_bytes()? })
    }
}
