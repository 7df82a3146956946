//! Checks the entries of a push, and decides which of them change the tree.

use std::collections::HashSet;

use anyhow::Result;
use ipc::workspace::{Change, Cursor, Entry, ErrorKind, Hash};
use serde::{Deserialize, Serialize};

use crate::chunks::{CHUNK, Content, MAX_FILE_BYTES, hash};
use crate::index::{Index, Known, Row};
use crate::path::{self, MAX_PATH_BYTES, MountPoint, Place};
use crate::refusal;
use crate::version::{Summary, Version};

/// A checked entry. Stored in the index during a push: changing it changes the format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Pushed {
    /// The host's rev.
    pub rev: u64,
    pub path: String,
    pub version: Version,
    pub mtime_ms: i64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Step {
    pub entry: Pushed,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Move the staged file or symlink into place.
    Place,
    SetFileMode,
    MakeDir,
    Delete,
    /// The host deleted something that it never had from here: remove only what it has had.
    DeleteExchanged,
}

impl Pushed {
    /// `None` for a well-formed entry about something outside the workspace.
    pub fn check(entry: Entry, mount_point: &MountPoint) -> Result<Option<Self>> {
        let invalid = |cause: String| {
            let shown: String = entry.path.chars().take(MAX_PATH_BYTES).collect();
            refusal(ErrorKind::Invalid, format!("cannot apply {shown:?}: {cause}"), Some(&shown))
        };
        let place = mount_point.locate(&entry.path).map_err(invalid)?;
        let (version, mtime_ms) = check_change(entry.change).map_err(invalid)?;
        let path = match place {
            Place::Inside(path) => path,
            Place::Enclosing if version.is_deleted() || version.is_dir() => String::new(),
            Place::Enclosing | Place::Outside => return Ok(None),
        };
        Ok(Some(Self { rev: entry.rev, path, version, mtime_ms }))
    }

    /// Equal for an entry that is sent again.
    pub fn key(&self) -> u64 {
        let shape = format!(
            "{} {} {:?}",
            self.rev,
            self.mtime_ms,
            self.version.summary().digest().map(|d| hex::encode(d.0))
        );
        let digest = hash(shape.as_bytes());
        u64::from_le_bytes(std::array::from_fn(|byte| digest.0[byte]))
    }

    /// For a delete: which version the host deleted, if it says.
    pub fn prior(&self) -> Option<Hash> {
        match self.version {
            Version::Deleted { last } => last,
            _ => None,
        }
    }
}

fn check_change(change: Change) -> Result<(Version, i64), String> {
    Ok(match change {
        Change::File { mode, mtime_ms, size, chunks } => {
            if size > MAX_FILE_BYTES {
                return Err(format!("its size is {size}, and the limit is {MAX_FILE_BYTES}"));
            }
            let total: u64 = chunks.iter().map(|chunk| u64::from(chunk.size)).sum();
            if total != size {
                return Err(format!("its size is {size}, and its chunks add up to {total}"));
            }
            let content = Content { size, hashes: chunks.iter().map(|chunk| chunk.hash).collect() };
            if chunks.len() as u64 != size.div_ceil(CHUNK) || !content.chunks().eq(chunks) {
                return Err(format!(
                    "every chunk but the last must have {CHUNK} bytes, and none may be empty"
                ));
            }
            (Version::File { mode: mode & 0o7777, content }, mtime_ms)
        }
        Change::Dir { mode, mtime_ms } => (Version::Dir { mode: mode & 0o7777 }, mtime_ms),
        Change::Symlink { target, mtime_ms } => {
            if target.is_empty() || target.contains('\0') || target.len() > MAX_PATH_BYTES {
                return Err(format!(
                    "a symlink's target must have 1 to {MAX_PATH_BYTES} bytes and no NUL"
                ));
            }
            (Version::Symlink { target }, mtime_ms)
        }
        Change::Delete { prior } => (Version::Deleted { last: prior }, 0),
    })
}

pub struct Planner<'a> {
    index: &'a mut Index,
    /// The pushing session, or zero for an outside writer.
    origin: u64,
    /// Paths whose rows, and those below, earlier steps make out of date.
    rewritten: HashSet<String>,
    /// Paths that earlier steps make directories.
    directories: HashSet<String>,
}

impl<'a> Planner<'a> {
    pub fn new(index: &'a mut Index, origin: u64) -> Self {
        Self { index, origin, rewritten: HashSet::new(), directories: HashSet::new() }
    }

    /// A host goes on from the cursor that it was given, or repeats itself. Another does neither.
    pub fn check_host(
        &mut self,
        entries: &[Pushed],
        cursor: &Cursor,
        mount_point: &MountPoint,
    ) -> Result<()> {
        let applied = &self.index.ledger.fetch_cursor;
        let mut is_new_host = cursor < applied;
        for entry in
            entries.iter().filter(|entry| entry.rev <= applied.rev && !entry.path.is_empty())
        {
            if is_new_host {
                break;
            }
            is_new_host = Cursor { rev: entry.rev, path: Some(mount_point.to_wire(&entry.path)) }
                <= *applied
                && self
                    .index
                    .get(&entry.path)?
                    .is_none_or(|row| row.history.last_push != Some(entry.key()));
        }
        if is_new_host {
            self.index.meet_new_host();
        }
        Ok(())
    }

    /// `None` if the entry leaves the tree as it is. Its row is then brought up to date here.
    pub fn plan(
        &mut self,
        entry: Pushed,
        may_change_in_place: impl FnOnce(&str) -> bool,
    ) -> Result<Option<Step>> {
        let row = self.index.get(&entry.path)?;
        let is_current = !self.rewritten.contains("")
            && !path::prefixes(&entry.path).any(|prefix| self.rewritten.contains(prefix))
            && (entry.version.is_dir() || !self.directories.contains(&entry.path));
        let is_root = entry.path.is_empty() && entry.version.is_dir();
        let matches = row
            .as_ref()
            .map_or(entry.version.is_deleted(), |row| row.version.same_as(&entry.version));
        if is_root || (is_current && matches) {
            self.note_match(&entry, row)?;
            return Ok(None);
        }
        let mut action = match entry.version {
            Version::Dir { .. } => Action::MakeDir,
            Version::Deleted { .. } => Action::Delete,
            _ => Action::Place,
        };
        if let Some(mut row) = row {
            if self.origin != 0
                && (row.history.last_push == Some(entry.key()) && !matches
                    || self.is_echo(&entry, &row))
            {
                row.history.last_push = Some(entry.key());
                // The host has just shown that it lacks this version.
                if row.origin == 0 && row.rev <= self.index.ledger.offered_rev {
                    self.index.send_again(&mut row)?;
                } else {
                    self.index.update(&mut row)?;
                }
                return Ok(None);
            }
            let content = entry.version.content();
            if entry.prior().is_some() && !self.may_know_path(&row) {
                action = Action::DeleteExchanged;
            } else if is_current
                && content.is_some()
                && content == row.version.content()
                && may_change_in_place(&entry.path)
            {
                action = Action::SetFileMode;
            }
        }
        let parents = path::prefixes(path::split(&entry.path).0);
        for dir in parents.chain((action == Action::MakeDir).then_some(entry.path.as_str())) {
            if !self.directories.contains(dir) {
                self.directories.insert(dir.to_owned());
            }
        }
        if action != Action::MakeDir || !is_current {
            self.rewritten.insert(entry.path.clone());
        }
        Ok(Some(Step { entry, action }))
    }

    /// Both sides have the version, so it need not be sent.
    fn note_match(&mut self, entry: &Pushed, row: Option<Row>) -> Result<()> {
        if self.origin == 0 {
            return Ok(());
        }
        let mut row = row.unwrap_or_else(|| Row::never_used(&entry.path));
        row.history.last_push = Some(entry.key());
        // What the host got from here, it can still echo once the path has changed again.
        if row.origin != 0 || !self.index.is_exchanged(&row, self.origin) {
            row.origin = self.origin;
        }
        self.index.update(&mut row)
    }

    /// Whether the host is pushing back an earlier version that it fetched from here.
    fn is_echo(&self, entry: &Pushed, row: &Row) -> bool {
        // Only a later fetch proves that the host applied what it read.
        let is_applied =
            row.rev <= self.index.ledger.last_window.0.min(self.index.ledger.delivered_rev);
        if row.history.known.is_empty() || row.origin != 0 || is_applied {
            return false;
        }
        let (pushed, current) = (entry.version.summary(), row.version.summary());
        let is_unsent = row.rev > self.index.ledger.offered_rev;
        let is_about_current =
            !is_unsent && entry.prior().is_some() && entry.prior() == current.digest();
        let last = row.history.known.len() - 1;
        row.history.known.iter().enumerate().any(|(position, known)| {
            let was_fetched = !known.pushed && known.summary == pushed;
            if pushed == Summary::Deleted {
                let cleared_the_way = !is_unsent && known.summary.differs_only_in_mode(&current);
                (was_fetched || cleared_the_way)
                    && !is_about_current
                    && !self.index.is_exchanged(row, self.origin)
            } else {
                // The host keeps the time of what it fetches, and gives its own writes a new one.
                was_fetched && (known.mtime_ms == entry.mtime_ms || (is_unsent && position == last))
            }
        })
    }

    /// Whether any version of the path may have passed between here and this host.
    fn may_know_path(&self, row: &Row) -> bool {
        let ledger = &self.index.ledger;
        let was_offered = |rev| (1..=ledger.offered_to_host_rev).contains(&rev);
        let may_know = |known: &Known| was_offered(known.rev) || known.rev > ledger.host_since_rev;
        was_offered(row.rev)
            || self.index.is_exchanged(row, self.origin)
            || row.history.known.iter().any(may_know)
    }
}
