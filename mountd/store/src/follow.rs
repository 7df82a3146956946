//! Telling followers which paths have changed, without reading any file.

use std::sync::{Arc, Weak};

use ipc::workspace::{ChangedPath, Changes, ErrorKind, FileKind};
use parking_lot::Mutex;

use crate::error::{Error, Result};
use crate::scan;
use crate::table::{Rev, Table};
use crate::txn::Txn;

const PATHS_PER_BATCH: usize = 1024;

/// The cursors of those who follow. No delete after one of them is dropped.
#[derive(Default)]
pub(crate) struct Followers(Mutex<Vec<Weak<Mutex<Rev>>>>);

impl Followers {
    pub fn slowest(&self) -> Rev {
        let cursors = self.0.lock();
        cursors.iter().filter_map(Weak::upgrade).map(|it| *it.lock()).min().unwrap_or(Rev(u64::MAX))
    }

    /// Without `after`, it follows what changes from now on.
    pub fn add(&self, txn: &mut Txn, after: Option<Rev>) -> Result<Follower> {
        scan::notice(txn)?;
        let after = after.unwrap_or(txn.index.rev());
        if after != Rev::START && after < txn.index.ledger.forgotten_rev {
            let message = "some deletes since that cursor are forgotten; start again with after=0";
            return Err(Error::refusal(ErrorKind::Gone, message.into(), None));
        }
        let (cursor, mut cursors) = (Arc::new(Mutex::new(after)), self.0.lock());
        cursors.retain(|cursor| cursor.strong_count() > 0);
        cursors.push(Arc::downgrade(&cursor));
        Ok(Follower(cursor))
    }
}

pub struct Follower(Arc<Mutex<Rev>>);

impl Follower {
    pub fn cursor(&self) -> Rev {
        *self.0.lock()
    }

    /// The next few paths, each in its present state.
    pub fn next(&self, txn: &mut Txn) -> Result<Changes> {
        scan::notice(txn)?;
        let after = self.cursor();
        let rows = txn.index.after(after)?;
        let is_last_page = rows.last().map_or(Ok(true), |it| txn.index.is_last(it.rev))?;
        let mut end = rows.last().filter(|_| !is_last_page).map_or(txn.index.rev(), |row| row.rev);
        let rows = rows
            .into_iter()
            .filter(|row| !row.path.is_empty() && !txn.unread.contains_key(&row.path));
        let mut changed: Vec<_> = rows.map(|row| (row.rev, row.path, row.version.kind())).collect();
        let unread = txn.unread.iter().filter(|(_, (rev, _))| after < *rev && *rev <= end);
        changed.extend(unread.map(|(path, (rev, _))| (*rev, path.clone(), Some(FileKind::File))));
        changed.sort_unstable_by_key(|(rev, ..)| *rev);
        let is_caught_up = is_last_page && changed.len() <= PATHS_PER_BATCH;
        if changed.len() > PATHS_PER_BATCH {
            changed.truncate(PATHS_PER_BATCH);
            end = changed[PATHS_PER_BATCH - 1].0;
        }
        *self.0.lock() = end;
        let paths = changed.into_iter().map(|(_, path, kind)| ChangedPath { path, kind }).collect();
        Ok(Changes { cursor: end.0, paths, is_caught_up })
    }
}
