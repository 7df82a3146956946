//! The versions of every path, in the order in which they came.
//!
//! [`Table`] has the rules for giving a change its rev. The index implements it on SQLite.

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::stamp::Stamp;
use crate::version::{Summary, Version};

/// A place in the order of changes. No two rows share one, and none is used twice.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Rev(pub u64);

impl Rev {
    /// Before every change.
    pub const START: Self = Self(0);
    /// Revs rise by this much, which leaves room for an entry that has to go just before a row.
    pub const STEP: u64 = 2;

    pub fn just_before(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

/// Where a version came from. Stored in the index by its number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Origin {
    /// From the sandbox.
    Local = 0,
    /// The host has shown that it holds this.
    Host = 1,
    /// Nobody knows whether the host holds this, or something newer.
    Unknown = 2,
    /// A directory that the host deleted, and that stays because of what it holds.
    Remnant = 3,
}

/// A version that a path had, and that the host may know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Past {
    pub rev: Rev,
    /// The rev of what came next.
    pub until: Rev,
    pub origin: Origin,
    pub summary: Summary,
    pub mtime_ms: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowId(pub i64);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Row {
    /// `None` until the row is stored.
    pub id: Option<RowId>,
    pub path: String,
    pub rev: Rev,
    pub origin: Origin,
    pub version: Version,
    pub mtime_ms: i64,
    /// Without one, the next look at the path reads it again.
    pub stamp: Option<Stamp>,
    /// Oldest first.
    pub past: Vec<Past>,
}

impl Row {
    pub fn as_past(&self, until: Rev) -> Past {
        let Self { rev, origin, mtime_ms, .. } = *self;
        Past { rev, until, origin, summary: self.version.summary(), mtime_ms }
    }
}

/// What a path holds now.
#[derive(Clone, Debug)]
pub struct Update {
    pub version: Version,
    pub origin: Origin,
    pub mtime_ms: i64,
    pub stamp: Option<Stamp>,
    /// A rev that was set aside for this change.
    pub rev: Option<Rev>,
}

impl Update {
    pub fn new(version: Version, origin: Origin, mtime_ms: i64) -> Self {
        Self { version, origin, mtime_ms, stamp: None, rev: None }
    }

    pub fn deleted(origin: Origin) -> Self {
        Self::new(Version::Deleted, origin, 0)
    }
}

pub trait Table {
    fn get(&self, path: &str) -> Result<Option<Row>>;
    /// The paths below `dir` that are not deleted, each directory before its contents.
    fn live_below(&self, dir: &str) -> Result<Vec<String>>;
    /// The next few rows after `rev`, in order. None are left when this is empty.
    fn after(&self, rev: Rev) -> Result<Vec<Row>>;
    /// `old` is the version that the stored row has, if there is one.
    fn put(&mut self, row: &mut Row, old: Option<&Version>) -> Result<()>;
    /// The highest rev in use.
    fn rev(&self) -> Rev;
    fn next_rev(&mut self) -> Rev;
    /// The highest rev that may have reached a host.
    fn seen_rev(&self) -> Rev;
    fn note_seen(&mut self, rev: Rev);

    /// Stores a row whose version has not changed.
    fn save(&mut self, row: &mut Row) -> Result<()> {
        self.put(row, Some(&row.version.clone()))
    }

    /// Makes the row's version the latest local change.
    fn renew(&mut self, row: &mut Row) -> Result<()> {
        let rev = self.next_rev();
        retire(row, rev, self.seen_rev());
        (row.rev, row.origin) = (rev, Origin::Local);
        self.save(row)
    }

    /// Stores what `path` holds now, where `old` is its row. Only another version takes a rev.
    fn record(&mut self, path: &str, old: Option<Row>, new: Update) -> Result<Row> {
        if old.as_ref().is_some_and(|row| row.version.is_dir()) && !new.version.is_dir() {
            // First, or a host would delete through the symlink that replaces the directory.
            for below in self.live_below(path)?.iter().rev() {
                self.record_alone(below, self.get(below)?, Update::deleted(new.origin))?;
            }
        }
        self.record_alone(path, old, new)
    }

    /// Like [`Self::record`], when nothing below `path` has to go.
    fn record_alone(&mut self, path: &str, old: Option<Row>, new: Update) -> Result<Row> {
        let Update { version, origin, mtime_ms, stamp, rev } = new;
        let Some(mut row) = old else {
            let (path, rev) = (path.to_owned(), rev.unwrap_or_else(|| self.next_rev()));
            let mut row =
                Row { id: None, path, rev, origin, version, mtime_ms, stamp, past: vec![] };
            return self.put(&mut row, None).map(|()| row);
        };
        if row.version == version && origin != Origin::Host {
            if row.stamp != stamp {
                // A host is told of a new time only with a new version.
                if row.origin == Origin::Local && row.rev > self.seen_rev() {
                    row.mtime_ms = mtime_ms;
                }
                row.stamp = stamp;
                self.save(&mut row)?;
            }
            return Ok(row);
        }
        let rev = rev.filter(|rev| *rev > row.rev).unwrap_or_else(|| self.next_rev());
        match origin {
            // What the host holds now is all that it can send again.
            Origin::Host => row.past.clear(),
            _ => retire(&mut row, rev, self.seen_rev()),
        }
        (row.rev, row.origin, row.mtime_ms, row.stamp) = (rev, origin, mtime_ms, stamp);
        let old_version = std::mem::replace(&mut row.version, version);
        self.put(&mut row, Some(&old_version)).map(|()| row)
    }
}

/// Moves the row's version to its past, if a host may know it.
fn retire(row: &mut Row, until: Rev, seen: Rev) {
    match row.origin {
        Origin::Local if row.rev > seen => {}
        Origin::Remnant => {
            let deleted =
                Past { origin: Origin::Host, summary: Summary::Deleted, ..row.as_past(until) };
            row.past = vec![deleted];
        }
        _ => row.past.push(row.as_past(until)),
    }
}
