//! The open snapshots of one workspace: taking, finding, comparing and deleting them.

use std::path::Path;

use ipc::ignore::Matcher;
use ipc::snapshots::{Occasion, Snapshot};
use ipc::workspace::{ErrorKind, Hash};
use rusqlite::Params;

use super::budget::Budget;
use super::capture;
use super::db::{Db, Id};
use super::packs::{Appender, Packs};
use super::survey::{Progress, is_omitted, survey};
use super::versions::{self, Change, Draft, Omissions};
use crate::error::{Context, Error, Result};
use crate::store::Store;
use crate::table::Table;
use crate::tree::{Handle, nanoseconds, now};
use crate::{path, scan};

/// By their numbers in the database.
const OCCASIONS: [Occasion; 4] =
    [Occasion::Request, Occasion::JobStart, Occasion::JobEnd, Occasion::Restore];
/// How often a snapshot starts over for files that change while they are copied.
const ROUNDS: usize = 3;

pub struct Vault {
    pub db: Db,
    pub packs: Packs,
    budget: Budget,
    progress: Progress,
    /// The patterns in force at the last survey.
    ignored: Vec<String>,
}

/// What differs between two snapshots, and what one of them says nothing about.
pub struct Comparison {
    pub changes: Vec<Change>,
    pub omitted: Omissions,
    pub ignored: Vec<String>,
}

impl Vault {
    pub fn open(path: &Path, dir: Handle, budget: Budget) -> Result<Self> {
        let db = Db::open(&path.join("snapshots.db"), budget.log_bytes())?;
        let packs = Packs { dir, pack_bytes: budget.pack_bytes() };
        let vault = Self { db, packs, budget, progress: Progress::default(), ignored: Vec::new() };
        if vault.db.atomically(|| vault.packs.recover(&vault.db))? {
            tracing::error!("snapshots have lost some of their bytes, as after a power loss");
        }
        Ok(vault)
    }

    /// Makes the draft describe the workspace, and returns its id.
    pub fn survey(&mut self, store: &Store) -> Result<Id> {
        let db = &self.db;
        let rev = store.transact(|txn| {
            scan::settle(txn)?;
            db.atomically(|| {
                let note =
                    "INSERT OR IGNORE INTO overlaps SELECT before, ? FROM runs WHERE is_running";
                txn.files.writers.names().try_for_each(|who| db.run(note, [who]).map(drop))?;
                survey(db, txn, &self.progress)
            })?;
            txn.files.writers.clear();
            self.ignored.clone_from(&txn.index.ledger.ignore);
            Ok(txn.index.rev())
        })?;
        self.progress = Progress { rev, strays: Vec::new() };
        Ok(Draft::load(db)?.id)
    }

    /// Stores all of the draft, which [`Self::seal`] can then make a snapshot.
    pub fn capture(&mut self, store: &Store, spared: &[Id]) -> Result<()> {
        for round in 1..=ROUNDS {
            self.survey(store)?;
            let (db, files) = (&self.db, &*store.files);
            let room = self.budget.make_room(db, &self.packs, spared)?;
            let copied = db.atomically(|| {
                let appender = Appender::new(&self.packs, db, room)?;
                let changed = capture::copy_missing(db, files, &appender)?;
                for path in changed.iter().filter(|_| round == ROUNDS) {
                    capture::copy_as_it_is(db, files, &appender, path)?;
                }
                Ok(changed)
            });
            if copied.is_err() {
                self.packs.trim(db)?;
            }
            self.progress.strays = copied.context(|| "cannot take a snapshot")?;
            if self.progress.strays.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Call it inside a transaction, after [`Self::capture`].
    pub fn seal(&self, name: Option<&str>, occasion: Occasion, job: Option<&str>) -> Result<Id> {
        let number = OCCASIONS.iter().position(|it| *it == occasion).map(|it| it as i64);
        let (taken_ms, ignored) = (nanoseconds(now()) / 1_000_000, serde_json::json!(self.ignored));
        let insert = "INSERT INTO snapshots SELECT id, ?, ?, ?, ?, ? FROM draft";
        let id = self.db.insert(insert, (name, taken_ms, number, job, ignored.to_string()))?;
        self.db.run("UPDATE draft SET id = id + 1", []).map(|_| id)
    }

    pub fn describe(&self, rest: &str, parameters: impl Params) -> Result<Vec<Snapshot>> {
        let query = format!("SELECT id, name, taken_ms, occasion, job FROM snapshots {rest}");
        let rows = self.db.tuples::<(Id, _, _, u8, _)>(&query, parameters)?.into_iter();
        let snapshots = rows.map(|(id, name, taken_at_ms, occasion, job)| {
            let occasion = OCCASIONS[usize::from(occasion) % OCCASIONS.len()];
            Snapshot { id: id.to_string(), name, taken_at_ms, occasion, job }
        });
        Ok(snapshots.collect())
    }

    /// By its name or its id.
    pub fn find(&self, given: &str) -> Result<Id> {
        let query = "SELECT id FROM snapshots WHERE name = ? OR id = ?";
        let found = self.db.column(query, (given, given.parse::<Id>().ok()))?.pop();
        found.ok_or_else(|| no_snapshot(given))
    }

    pub fn delete(&self, id: Id) -> Result<()> {
        let db = &self.db;
        db.atomically(|| {
            versions::drop_snapshot(db, id)?;
            let draft = Draft::load(db)?;
            if draft.newest < id { draft.release(db) } else { Ok(()) }
        })?;
        if let Err(error) = self.packs.compact(db, 0).and_then(|()| db.shrink()) {
            tracing::warn!("cannot give back all the room of a snapshot yet: {error}");
        }
        Ok(())
    }

    /// Of what is at or below `paths`, or with none of everything.
    pub fn compare(&self, from: Id, to: Id, paths: &[String]) -> Result<Comparison> {
        let (mut omitted, mut ignored) = (Omissions::new(), Vec::new());
        let mut changes = versions::changes(&self.db, from, to)?;
        let [of_from, of_to] = [from, to].map(|id| self.ignored_in(id));
        let (of_from, of_to) = (of_from?, of_to?);
        for (id, patterns) in [(from, &of_from), (to, &of_to)] {
            omitted.extend(versions::omissions(&self.db, id)?);
            if of_from != of_to {
                let matcher = Matcher::new(patterns).map_err(|error| failed(error.to_string()))?;
                changes.retain(|change| !matcher.is_ignored(&change.path));
            }
            let new: Vec<_> =
                patterns.iter().filter(|it| !ignored.contains(*it)).cloned().collect();
            ignored.extend(new);
        }
        let wanted: std::collections::HashSet<_> = paths.iter().map(String::as_str).collect();
        let is_all = wanted.is_empty() || wanted.contains("");
        let is_wanted = |path: &str| is_all || path::prefixes(path).any(|it| wanted.contains(it));
        changes.retain(|change| is_wanted(&change.path) && !is_omitted(&omitted, &change.path));
        let is_above = |top: &str| paths.iter().any(|it| path::ancestors(it).any(|it| it == top));
        omitted.retain(|top, _| is_wanted(top) || is_above(top));
        for path in paths.iter().filter(|path| !path.is_empty() && !is_omitted(&omitted, path)) {
            if versions::get(&self.db, from, path)?.or(versions::get(&self.db, to, path)?).is_none()
            {
                let message = format!("{path:?} is on neither side, or is left out of snapshots");
                return Err(Error::refusal(ErrorKind::NotFound, message, Some(path)));
            }
        }
        Ok(Comparison { changes, omitted, ignored })
    }

    fn ignored_in(&self, id: Id) -> Result<Vec<String>> {
        match self.db.column::<String>("SELECT ignored FROM snapshots WHERE id = ?", [id])?.pop() {
            Some(json) => serde_json::from_str(&json).map_err(|error| failed(error.to_string())),
            None => Ok(self.ignored.clone()),
        }
    }

    /// False if it is missing or damaged.
    pub fn read(&self, hash: &Hash, buffer: &mut Vec<u8>) -> Result<bool> {
        self.packs.read(&self.db, hash, buffer)
    }

    /// How many snapshots there are, and their bytes on the disk.
    pub fn usage(&self) -> Result<(u64, u64)> {
        let bytes = self.db.bytes("SELECT sum(length) FROM packs")? + self.db.size_bytes()?;
        Ok((self.db.bytes("SELECT count(*) FROM snapshots")?, bytes))
    }
}

pub fn no_snapshot(given: &str) -> Error {
    Error::refusal(ErrorKind::NotFound, format!("there is no snapshot {given:.100?}"), None)
}

pub fn failed(message: String) -> Error {
    Error::refusal(ErrorKind::Failed, message, None)
}
