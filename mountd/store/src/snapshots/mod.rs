//! Snapshots: the synced part of the workspace at one moment, kept apart from the index.
//!
//! The *draft* is the next snapshot. A survey brings its rows up to date with the index, which is
//! all that a diff needs. A capture copies the chunks that it lacks into packs, and sealing gives it
//! its place in the list. Each costs only what has changed. This lock comes before the store's.

mod budget;
mod capture;
mod db;
mod packs;
mod restore;
mod runs;
mod survey;
mod vault;
mod versions;

use std::path::{Path, PathBuf};

use ipc::snapshots::{Goal, JobChanges, Occasion, Restored, Run, Snapshot, SnapshotList, Span};
use ipc::workspace::{ErrorKind, Hash};
use parking_lot::Mutex;
use rustix::io::Errno;

use self::budget::Budget;
use self::packs::Packs;
use self::restore::Restoration;
use self::vault::{Vault, no_snapshot};
pub use self::versions::Change;
use crate::error::{Context, Error, Result};
use crate::private;
use crate::store::Store;
use crate::tree::present;
use crate::version::Version;

const DIRECTORY: &str = "snapshots";
const MAX_NAME_BYTES: usize = 100;

/// Until the first is taken, they have no file and cost nothing.
pub struct Snapshots {
    path: PathBuf,
    budget: Budget,
    first_start: bool,
    vault: Mutex<Option<Vault>>,
    /// Their number and bytes, as of the last call.
    usage: Mutex<(u64, u64)>,
}

impl Snapshots {
    pub fn new(
        store: &Store,
        state_dir: &Path,
        max_bytes: Option<u64>,
        first_start: bool,
    ) -> Result<Self> {
        let (budget, (vault, usage)) =
            (Budget::new(max_bytes, &store.files.state)?, Default::default());
        Ok(Self { path: state_dir.join(DIRECTORY), budget, first_start, vault, usage })
    }

    /// `None` if no snapshot has ever been taken.
    fn with<T>(
        &self,
        store: &Store,
        work: impl FnOnce(&mut Vault) -> Result<T>,
    ) -> Result<Option<T>> {
        let mut locked = self.vault.lock();
        let _loan = store.borrow_reserve();
        let vault = match &mut *locked {
            Some(vault) => vault,
            closed => {
                let Some(dir) = present(store.files.state.open_dir(DIRECTORY))? else {
                    return Ok(None);
                };
                let vault = Vault::open(&self.path, dir, self.budget)?;
                if self.first_start {
                    vault.db.run("UPDATE runs SET is_running = 0 WHERE is_running", [])?;
                }
                store.files.writers.inherit();
                closed.insert(vault)
            }
        };
        let result = work(vault);
        if let Ok(usage) = vault.usage() {
            *self.usage.lock() = usage;
        }
        result.map(Some)
    }

    fn with_new<T>(&self, store: &Store, work: impl FnOnce(&mut Vault) -> Result<T>) -> Result<T> {
        private::directory(&store.files.state, DIRECTORY.as_bytes())
            .context(|| "cannot take a snapshot")?;
        Ok(self.with(store, work)?.ok_or(Errno::NOENT)?)
    }

    pub fn take(&self, store: &Store, name: Option<&str>) -> Result<Snapshot> {
        name.map_or(Ok(()), check_name)?;
        self.with_new(store, |vault| {
            if let Some(name) = name.filter(|name| vault.find(name).is_ok()) {
                let message = format!("there is a snapshot {name:?} already");
                return Err(Error::refusal(ErrorKind::Conflict, message, None));
            }
            vault.capture(store, &[])?;
            let id = vault.db.atomically(|| vault.seal(name, Occasion::Request, None))?;
            vault.describe("WHERE id = ?", [id])?.pop().ok_or_else(|| no_snapshot(&id.to_string()))
        })
    }

    pub fn list(&self, store: &Store) -> Result<SnapshotList> {
        let snapshots =
            self.with(store, |vault| vault.describe("ORDER BY id", []))?.unwrap_or_default();
        let (used_bytes, max_bytes) = (self.usage.lock().1, self.budget.max_bytes);
        Ok(SnapshotList { snapshots, used_bytes, max_bytes })
    }

    pub fn delete(&self, store: &Store, snapshot: &str) -> Result<()> {
        self.with(store, |vault| vault.delete(vault.find(snapshot)?))?
            .ok_or_else(|| no_snapshot(snapshot))
    }

    /// Says too whether the new side is the workspace, whose files no snapshot may have yet.
    pub fn compare(
        &self,
        store: &Store,
        span: &Span,
        paths: &[String],
    ) -> Result<(Vec<Change>, bool)> {
        let compared = self.with(store, |vault| {
            let (from, to) = match span {
                Span::Job(job) => runs::latest(vault, job)?,
                Span::Between { from, to } => {
                    (vault.find(from)?, to.as_ref().map(|to| vault.find(to)).transpose()?)
                }
            };
            let end = to.map_or_else(|| vault.survey(store), Ok)?;
            Ok((vault.compare(from, end, paths)?.changes, to.is_none()))
        });
        compared?.ok_or_else(|| match span {
            Span::Job(job) => runs::no_run(job),
            Span::Between { from, .. } => no_snapshot(from),
        })
    }

    /// What a snapshot has at `path`, and when that was written, in nanoseconds.
    pub fn get(&self, store: &Store, snapshot: &str, path: &str) -> Result<(Version, i64)> {
        let entry =
            self.with(store, |vault| versions::get(&vault.db, vault.find(snapshot)?, path))?;
        let entry = entry.ok_or_else(|| no_snapshot(snapshot))?;
        Ok(entry.map_or((Version::Deleted, 0), |entry| (entry.version, entry.mtime_ns)))
    }

    /// Reads a chunk of the file at `path`, and checks it against its hash.
    pub fn read(&self, path: &str, hash: &Hash, buffer: &mut Vec<u8>) -> Result<()> {
        if self.vault.lock().as_ref().map_or(Ok(false), |vault| vault.read(hash, buffer))? {
            return Ok(());
        }
        Err(vault::failed(format!(
            "the snapshot's copy of {path:?} is damaged, or has just been dropped"
        )))
    }

    pub fn restore(&self, store: &Store, goal: &Goal, dry_run: bool) -> Result<Restored> {
        match goal {
            Goal::Snapshot { snapshot, paths } => {
                let restored = self.with(store, |vault| {
                    let target = vault.find(snapshot)?;
                    let choose = &|vault: &Vault, present| vault.compare(present, target, paths);
                    Restoration { target, spared: None, choose, is_whole: false, dry_run }
                        .run(vault, store)
                });
                restored?.ok_or_else(|| no_snapshot(snapshot))
            }
            Goal::Undo { job, force } => {
                let undone =
                    self.with(store, |vault| runs::undo(vault, store, job, *force, dry_run));
                undone?.ok_or_else(|| runs::no_run(job))
            }
        }
    }

    pub fn begin_run(&self, store: &Store, run: &Run) -> Result<()> {
        self.with_new(store, |vault| runs::begin(vault, store, run))
    }

    pub fn cancel_run(&self, store: &Store, run: &Run) -> Result<()> {
        let cancel =
            |vault: &mut Vault| runs::find(vault, run)?.map_or(Ok(()), |it| vault.delete(it.0));
        self.with(store, cancel).map(drop)
    }

    /// `others` names the jobs that ran beside it.
    pub fn end_run(&self, store: &Store, run: &Run, others: &[String]) -> Result<JobChanges> {
        let ended = self.with(store, |vault| runs::end(vault, store, run, others));
        ended?.ok_or_else(|| runs::no_run(&run.job))
    }

    /// Makes the snapshots so far survive a power loss. Other calls do not wait for the disk.
    pub fn flush(&self, store: &Store) -> Result<()> {
        let query = "SELECT id, length FROM packs WHERE flushed < length";
        let unflushed = self.with(store, |vault| vault.db.tuples::<(i64, i64)>(query, []))?;
        for (pack, length) in unflushed.into_iter().flatten() {
            Packs { dir: store.files.state.open_dir(DIRECTORY)?, pack_bytes: 0 }.flush(pack)?;
            let record = "UPDATE packs SET flushed = ? WHERE id = ?";
            self.with(store, |vault| vault.db.run(record, [length, pack]))?;
        }
        Ok(())
    }

    /// By their names in the stats.
    pub fn figures(&self, store: &Store) -> [(&'static str, u64); 3] {
        if self.vault.try_lock().is_some_and(|vault| vault.is_none()) {
            // The next call that needs them reports what is wrong.
            let _ = self.with(store, |_| Ok(()));
        }
        let (count, bytes) = *self.usage.lock();
        [
            ("snapshots", count),
            ("snapshot_bytes", bytes),
            ("snapshot_max_bytes", self.budget.max_bytes),
        ]
    }
}

fn check_name(name: &str) -> Result<()> {
    let fault = if name.is_empty() || name.len() > MAX_NAME_BYTES {
        format!("must have 1 to {MAX_NAME_BYTES} bytes")
    } else if name.parse::<i128>().is_ok() || name.bytes().all(|byte| byte.is_ascii_digit()) {
        "may not be a number, which is an id".into()
    } else if name.contains(char::is_control) || matches!(name, "." | "..") {
        "may not be '.' or '..', or have a control character".into()
    } else {
        return Ok(());
    };
    Err(Error::refusal(ErrorKind::Invalid, format!("a snapshot's name {fault}"), None))
}
