//! What a push shows about its sender, and which of its entries are only aliases.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};

use ipc::workspace::{Cursor, Hash, SessionId};
use store::version::Version;
use store::{Result, Table, path};

use super::Host;

/// A checked entry.
#[derive(Clone, Debug)]
pub struct Pushed {
    /// The host's rev, and the path as on the wire.
    pub cursor: Cursor,
    pub path: String,
    pub version: Version,
    pub mtime_ms: i64,
    /// For a delete: which version the host deleted, if it says.
    pub prior: Option<Hash>,
}

impl Host {
    pub(super) fn receive(
        &mut self,
        rows: &mut impl Table,
        session: SessionId,
        cursor: &Cursor,
        entries: &mut Vec<&Pushed>,
    ) -> Result<()> {
        self.connect(session, rows);
        if entries.is_empty() || !self.connection.is_unsure {
            self.taken = self.taken.max(self.connection.offered);
        }
        let twins = twins(entries);
        let has_twin: HashSet<_> = twins.iter().flatten().copied().collect();
        let single = entries.iter().copied().filter(|entry| !has_twin.contains(&*entry.path));
        if self.is_another(rows, cursor, single)? {
            self.doubt(rows)?;
            (self.highest, self.floor) = Default::default();
        }
        let aliases = self.aliases(rows, entries, &twins)?;
        // A repeat can have an alias that was a delete the first time, and leave out its symlink.
        let is_old_twin = |it: &Pushed| {
            has_twin.contains(&*it.path) && it.cursor <= self.highest && !self.is_refilling
        };
        entries.retain(|entry| !aliases.contains(&*entry.path) && !is_old_twin(entry));
        Ok(())
    }

    /// A host goes on from its cursor, or repeats itself. Another does neither.
    fn is_another<'a>(
        &self,
        rows: &impl Table,
        cursor: &Cursor,
        entries: impl Iterator<Item = &'a Pushed>,
    ) -> Result<bool> {
        if cursor.path.is_none() && *cursor < self.floor {
            return Ok(true);
        }
        for entry in entries.filter(|entry| entry.cursor <= self.highest) {
            let is_root = entry.path.is_empty();
            if entry.version.is_deleted() || (entry.version.is_dir() && !is_root) {
                continue;
            }
            let is_known = rows.get(&entry.path)?.map_or(self.is_refilling, |row| {
                let pushed = entry.version.summary();
                // Each host makes the workspace's directory at a time of its own.
                row.past.iter().chain([&row.as_past(row.rev)]).any(|it| {
                    it.summary.equals_but_for_mode(&pushed)
                        && (!is_root || it.mtime_ms == entry.mtime_ms)
                })
            });
            if !is_known {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Applying an alias would put a directory in its symlink's place.
    fn aliases<'a>(
        &self,
        rows: &impl Table,
        entries: &[&Pushed],
        twins: &[Vec<&'a str>],
    ) -> Result<HashSet<&'a str>> {
        if twins.is_empty() {
            return Ok(HashSet::new());
        }
        let mut links: HashMap<_, _> = entries
            .iter()
            .map(|it| (&*it.path, matches!(it.version, Version::Symlink { .. })))
            .collect();
        // A resumed push may leave out the symlink.
        for dir in twins.iter().flatten().flat_map(|twin| path::ancestors(twin)) {
            if let Entry::Vacant(link) = links.entry(dir) {
                link.insert(rows.get(dir)?.is_some_and(|row| {
                    self.may_hold_symlink(&row, self.has(&row) || self.was_offered(&row))
                }));
            }
        }
        let is_linked = |path: &&str| path::ancestors(path).any(|dir| links[dir]);
        let aliased = twins.iter().filter(|paths| !paths.iter().all(is_linked));
        Ok(aliased.flatten().copied().filter(is_linked).collect())
    }
}

/// The paths of entries that differ only in their paths.
fn twins<'a>(entries: &[&'a Pushed]) -> Vec<Vec<&'a str>> {
    let mut paths = HashMap::<_, Vec<_>>::new();
    for it in entries.iter().filter(|entry| !entry.version.is_deleted()) {
        paths.entry((it.cursor.rev, it.mtime_ms, &it.version)).or_default().push(&*it.path);
    }
    paths.into_values().filter(|paths| paths.len() > 1).collect()
}
