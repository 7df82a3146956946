//! Giving changes their revs, and remembering which versions of a path the host has seen.

use std::ops::ControlFlow;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Index, Row};
use crate::version::{Stamp, Summary, Version};

const MAX_KNOWN: usize = 4;

/// Stored in the index: changing it changes the format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// Earlier versions that the host may hold, oldest first.
    pub known: Vec<Known>,
    /// Identifies the last entry that a host pushed for the path.
    pub last_push: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Known {
    pub rev: u64,
    pub summary: Summary,
    pub mtime_ms: i64,
    /// The host sent this version, as opposed to being offered it.
    pub pushed: bool,
}

impl History {
    pub fn remember(&mut self, known: Known) {
        if self.known.len() == MAX_KNOWN {
            // The first is the last that the host is sure to have had.
            self.known.remove(1);
        }
        self.known.push(known);
    }

    /// The earlier version that a host holds when it has fetched through `rev`.
    pub fn held_at(&self, rev: u64) -> Option<&Known> {
        self.known.iter().rfind(|known| known.pushed || known.rev <= rev)
    }

    pub fn has_symlink(&self) -> bool {
        self.known.iter().any(|known| matches!(known.summary, Summary::Symlink { .. }))
    }
}

impl Row {
    /// For a path that only a host's delete has named. With rev 0 it is in no window.
    pub fn never_used(path: &str) -> Self {
        let (stamp, history) = Default::default();
        let version = Version::Deleted { last: None };
        Self { id: 0, path: path.into(), rev: 0, origin: 0, version, mtime_ms: 0, stamp, history }
    }
    pub fn as_known(&self) -> Known {
        let (summary, pushed) = (self.version.summary(), self.origin != 0);
        Known { rev: self.rev, summary, mtime_ms: self.mtime_ms, pushed }
    }
}

impl Index {
    /// Whether the host behind `session` has the row's version.
    pub fn is_exchanged(&self, row: &Row, session: u64) -> bool {
        let pushed_by_it = row.origin == session || row.rev > self.ledger.host_since_rev;
        (row.origin != 0 && pushed_by_it) || row.rev <= self.ledger.delivered_rev
    }

    /// From here on, nothing counts as exchanged until it is pushed or fetched again.
    pub fn meet_new_host(&mut self) {
        self.ledger.host_since_rev = self.rev;
        (self.ledger.offered_to_host_rev, self.ledger.delivered_rev) = (0, 0);
    }

    /// Stores what `path` holds now, where `old` is its row. Only another version takes a rev.
    pub fn record(
        &mut self,
        path: &str,
        old: Option<Row>,
        version: Version,
        mtime_ms: i64,
        stamp: Stamp,
        origin: u64,
    ) -> Result<Row> {
        let Some(mut row) = old else {
            let (path, rev, history) = (path.to_owned(), self.next_rev(), History::default());
            let mut row = Row { id: 0, path, rev, origin, version, mtime_ms, stamp, history };
            self.put(&mut row, None)?;
            return Ok(row);
        };
        if row.version.same_as(&version) {
            if row.stamp != stamp {
                // The host is told of a new time only with a new version.
                if row.rev > self.ledger.offered_rev {
                    row.mtime_ms = mtime_ms;
                }
                row.stamp = stamp;
                self.update(&mut row)?;
            }
            return Ok(row);
        }
        if row.version.is_dir() && !version.is_dir() {
            // First, or a host would delete through the symlink that replaces the directory.
            for id in self.descendants(path)?.into_iter().rev() {
                if let Some(below) = self.get_by_id(id)? {
                    self.replace(below, None, origin)?;
                }
            }
        }
        let was_dir = row.version.is_dir();
        let row = self.replace(row, Some((version, mtime_ms, stamp)), origin)?;
        if was_dir && row.version.is_dir() && row.history.has_symlink() {
            // Afterwards, or a host would write through the symlink that it still has here.
            for id in self.descendants(path)? {
                if let Some(mut below) = self.get_by_id(id)? {
                    self.send_again(&mut below)?;
                }
            }
        }
        Ok(row)
    }

    pub fn record_deleted(&mut self, path: &str, old: Option<Row>, origin: u64) -> Result<Row> {
        self.record(path, old, Version::Deleted { last: None }, 0, Stamp::default(), origin)
    }

    /// Gives the row a new version, or with `None` deletes it.
    fn replace(
        &mut self,
        mut row: Row,
        new: Option<(Version, i64, Stamp)>,
        origin: u64,
    ) -> Result<Row> {
        let new = new.filter(|(version, ..)| !version.is_deleted());
        if new.is_none() && row.version.is_deleted() {
            return Ok(row);
        }
        let old = row.as_known();
        if old.rev == 0 {
            row.history.known.clear();
        } else if old.pushed || old.rev <= self.ledger.delivered_rev {
            row.history.known = vec![old];
        } else if old.rev <= self.ledger.offered_rev {
            row.history.remember(old);
        }
        let deleted = || (Version::Deleted { last: old.summary.digest() }, 0, Stamp::default());
        let version;
        (version, row.mtime_ms, row.stamp) = new.unwrap_or_else(deleted);
        (row.rev, row.origin) = (self.next_rev(), origin);
        let old_version = std::mem::replace(&mut row.version, version);
        self.put(&mut row, Some(&old_version))?;
        Ok(row)
    }

    /// Stores a row whose version has not changed.
    pub fn update(&mut self, row: &mut Row) -> Result<()> {
        self.put(row, Some(&row.version.clone()))
    }

    /// Puts the row into the next window, as a local change.
    pub fn send_again(&mut self, row: &mut Row) -> Result<()> {
        (row.rev, row.origin) = (self.next_rev(), 0);
        self.update(row)
    }

    /// Drops a row and all below it, so that no host hears of them.
    pub fn drop_subtree(&mut self, row: &Row) -> Result<()> {
        let mut ids = self.descendants(&row.path)?;
        ids.push(row.id);
        self.drop_ids(ids)
    }

    pub fn drop_where(&mut self, is_dropped: impl Fn(&str) -> bool) -> Result<()> {
        let mut ids = Vec::new();
        self.visit_revs(0, u64::MAX, |row| {
            ids.extend(is_dropped(&row.path).then_some(row.id));
            Ok(ControlFlow::Continue(()))
        })?;
        self.drop_ids(ids)
    }

    fn drop_ids(&mut self, ids: Vec<i64>) -> Result<()> {
        for id in ids {
            if let Some(row) = self.get_by_id(id)? {
                self.remove(&row)?;
            }
        }
        Ok(())
    }
}
