//! The SQLite index: the revs, hashes, deletes and cursors that sync needs. Never file contents.

mod columns;
mod db;
mod format1;
mod intent;
mod rows;

use std::path::Path;

pub(crate) use self::columns::{decode_version, encode_version};
pub(crate) use self::db::FIRST_SETTINGS;
pub use self::db::Index;
pub(crate) use self::intent::{Intent, StagedStep};
use crate::error::Result;

impl Index {
    /// Opens the index, migrates it, or makes an empty one.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let (mut index, format) = Self::connect(path)?;
        if format < db::FORMAT {
            if format == 1 {
                index.db.execute_batch("PRAGMA synchronous = FULL")?;
            }
            index.db.execute_batch(concat!("BEGIN;", include_str!("schema.sql")))?;
            if format == 1 {
                format1::migrate(&mut index)?;
            }
            index.db.execute_batch("COMMIT")?;
        }
        index.load_ledger()?;
        Ok(index)
    }

    /// Forgets everything but the revs that have been used.
    pub(crate) fn start_afresh(&mut self) -> Result<()> {
        self.db = rusqlite::Connection::open_in_memory()?;
        Self::delete(&self.path)?;
        let used = self.rev;
        *self = Self::open(&self.path)?;
        self.rev = self.rev.max(used);
        Ok(())
    }
}
