//! Opening the store, and the transaction that guards its index.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ipc::workspace::Checkpoint;
use parking_lot::Mutex;

use crate::backend::Backend;
use crate::error::{Context, Error, Result};
use crate::files::Files;
use crate::follow::{Follower, Followers};
use crate::hashing::HASHED_BYTES;
use crate::index::Index;
use crate::recovery::Recovery;
use crate::reserve::{Loan, Reserve};
use crate::table::{Origin, Rev, Table, Update};
use crate::tree::{Handle, KEEP_TIME};
use crate::txn::Txn;
use crate::version::Version;
use crate::{apply, identity, scan};

#[derive(Clone)]
pub struct Options {
    pub state_dir: PathBuf,
    pub index_path: PathBuf,
    /// The index lasts only as long as the daemon.
    pub discard_index: bool,
    /// False when this process replaces one that died.
    pub first_start: bool,
    /// The patterns that [`Files::ignore`] was made from.
    pub ignore: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unchecked,
    /// A plan may be half applied.
    Unrecovered,
    Serving,
}

pub struct Store {
    pub files: Arc<Files>,
    pub backend: Arc<dyn Backend>,
    /// Whether the index was started afresh when the store was opened.
    pub is_fresh: bool,
    options: Options,
    locked: Mutex<(Txn, Phase)>,
    /// The rev and the ledger's `host` as of the latest commit.
    committed: Mutex<(Rev, serde_json::Value)>,
    figures: Mutex<BTreeMap<&'static str, u64>>,
    followers: Followers,
    reserve: Reserve,
}

impl Store {
    pub fn open(files: Arc<Files>, backend: Arc<dyn Backend>, options: Options) -> Result<Self> {
        let path = &options.index_path;
        let index = open_index(&files.tree, &options);
        let index = index.context(|| format!("cannot open the index {path:?}"))?;
        let mut reserve = Reserve::default();
        reserve.cover(files.state.open_dir("")?, false)?;
        if let Some(Ok(dir)) = path.parent().map(std::fs::File::open) {
            reserve.cover(Handle::root(dir.into())?, false)?;
        }
        reserve.cover(files.tree.open_dir("")?, true)?;
        let leftovers = files.staging.leftovers()?.into_iter();
        let (left_out, taken, unread) = Default::default();
        let txn = Txn {
            files: files.clone(),
            backend: backend.clone(),
            index,
            recovery: Recovery::new(&options.state_dir),
            is_durable: !options.discard_index,
            left_out,
            taken,
            unread,
            interrupted: leftovers.map(|staged| (staged.name.clone(), Arc::new(staged))).collect(),
            scanned_paths: 0,
            found: None,
        };
        let phase = if options.first_start { Phase::Unchecked } else { Phase::Unrecovered };
        let is_fresh = txn.index.ledger.tree.is_empty();
        let committed = Mutex::new((txn.index.rev(), txn.index.ledger.host.clone()));
        let (locked, (figures, followers)) = (Mutex::new((txn, phase)), Default::default());
        Ok(Self {
            files,
            backend,
            is_fresh,
            options,
            locked,
            committed,
            figures,
            followers,
            reserve,
        })
    }

    /// The highest rev and the ledger's `host`, without waiting for a long transaction.
    pub fn committed(&self) -> (Rev, serde_json::Value) {
        self.committed.lock().clone()
    }

    pub fn committed_rev(&self) -> Rev {
        self.committed.lock().0
    }

    /// While this lasts, the room that is set aside for a full disk may be used.
    pub fn borrow_reserve(&self) -> Loan<'_> {
        self.reserve.lend()
    }

    pub fn follow(&self, after: Option<Rev>) -> Result<Follower> {
        self.transact(|txn| self.followers.add(txn, after))
    }

    /// Runs `work` alone, in a transaction that is committed if it succeeds.
    pub fn transact<T>(&self, work: impl FnOnce(&mut Txn) -> Result<T>) -> Result<T> {
        let _loan = self.reserve.lend();
        let (txn, phase) = &mut *self.locked.lock();
        if *phase == Phase::Unchecked {
            if let Err(error @ Error::Damaged(_)) = txn.index.check() {
                self.rebuild(txn, &error)?;
            }
            *phase = Phase::Unrecovered;
        }
        if *phase == Phase::Unrecovered {
            self.commit(txn, phase, |txn| self.recover(txn))?;
            *phase = Phase::Serving;
        }
        self.commit(txn, phase, work)
    }

    fn commit<T>(
        &self,
        txn: &mut Txn,
        phase: &mut Phase,
        work: impl FnOnce(&mut Txn) -> Result<T>,
    ) -> Result<T> {
        let result = txn.index.begin().and_then(|()| work(txn)).and_then(|value| {
            txn.index.sweep_deletes(|| self.followers.slowest())?;
            txn.index.commit().map(|()| value)
        });
        match &result {
            Ok(_) => {}
            Err(error @ Error::Damaged(_)) => {
                *phase = Phase::Unrecovered;
                self.rebuild(txn, error)?;
            }
            Err(_) => {
                txn.index.roll_back();
                if txn.index.covers_changes {
                    self.files.changes.note(|marks| marks.incomplete = true);
                }
                if txn.index.may_have_intent() || !txn.interrupted.is_empty() {
                    *phase = Phase::Unrecovered;
                }
            }
        }
        self.publish(&txn.index);
        result
    }

    fn publish(&self, index: &Index) {
        let mut committed = self.committed.lock();
        committed.0 = index.ledger.rev.max(committed.0);
        if committed.1 != index.ledger.host {
            committed.1 = index.ledger.host.clone();
        }
        drop(committed);
        // Followers wait for a commit as they do for a mark.
        self.files.changes.note(|_| ());
    }

    fn rebuild(&self, txn: &mut Txn, cause: &Error) -> Result<()> {
        tracing::warn!("{cause}; rebuilding it from the workspace");
        self.files.changes.note(|marks| marks.incomplete = true);
        txn.found = None;
        txn.index.start_afresh()
    }

    /// Brings what an earlier process left into line with this one's settings.
    fn recover(&self, txn: &mut Txn) -> Result<()> {
        self.backend.recover();
        apply::roll_forward(txn)?;
        txn.index.ledger.has_started |= self.options.first_start && txn.found.is_none();
        let is_successor = !self.options.first_start && txn.found.is_none();
        for (_, staged) in txn.interrupted.drain().filter(|_| is_successor) {
            // Without it, the host is told that the chunk is missing.
            let _ = self.files.objects.inherit(staged);
        }
        // Format 1 kept copies of chunks there.
        let _ = std::fs::remove_dir_all(self.options.state_dir.join("objects"));
        let (index, tree) = (&mut txn.index, &self.files.tree);
        if index.ledger.tree.is_empty() {
            // Its real mode is the sandbox's own business.
            let root =
                Update::new(Version::Dir { mode: 0o755 }, Origin::Local, tree.stat()?.mtime_ms());
            index.record("", None, root)?;
        }
        index.ledger.tree = identity::of(tree)?;
        if index.ledger.ignore != self.options.ignore {
            index.drop_where(|path| self.files.is_ignored(path))?;
            index.ledger.ignore.clone_from(&self.options.ignore);
        }
        Ok(())
    }

    /// By their names in the stats. A host has fetched through `delivered`.
    pub fn figures(&self, delivered: Rev) -> BTreeMap<&'static str, u64> {
        // During a long transaction the index's figures are those of the last look.
        if let Some(mut locked) = self.locked.try_lock_for(Duration::from_millis(200)) {
            let (txn, phase) = &mut *locked;
            if *phase == Phase::Serving && txn.found.is_some() {
                // On a full disk, the figures are those from before.
                let _ = self.commit(txn, phase, scan::notice);
            }
            if let Ok(figures) = index_figures(txn, delivered) {
                *self.figures.lock() = figures;
            }
        }
        let mut figures = self.figures.lock().clone();
        figures.extend([
            ("held_chunks", self.files.objects.count() as u64),
            ("held_bytes", self.files.objects.stored_bytes()),
            ("hashed_bytes_total", HASHED_BYTES.load(Ordering::Relaxed)),
        ]);
        figures.extend(self.backend.figures());
        figures
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.transact(scan::settle)?;
        self.locked.lock().0.index.checkpoint()
    }

    /// Leaves the index tidy, unless work in progress holds it: the next start copes with either.
    /// No transaction can begin afterwards.
    pub fn close(&self) -> Result<()> {
        let _loan = self.reserve.lend();
        let Some(mut locked) = self.locked.try_lock_for(Duration::from_secs(1)) else {
            return Ok(());
        };
        let (txn, phase) = &mut *locked;
        self.files.objects.release_all();
        if self.options.discard_index {
            Index::delete(&self.options.index_path)?;
        } else if *phase == Phase::Serving {
            // With its deletes unrecorded, the tree could be taken for another at the next start.
            self.commit(txn, phase, scan::notice_names)?;
            txn.index.checkpoint()?;
        }
        std::mem::forget(locked);
        Ok(())
    }
}

fn open_index(tree: &Handle, options: &Options) -> Result<Index> {
    let path = &options.index_path;
    if options.first_start {
        if options.discard_index {
            Index::delete(path)?;
        }
        // On overlayfs the first change makes a new root, so that comes before its identity is taken.
        let _ = tree.set_times(KEEP_TIME, tree.stat()?.mtime);
    }
    let checked = Index::open(path).and_then(|mut index| {
        if options.first_start
            && !index.ledger.tree.is_empty()
            && !identity::describes(&index, tree)?
        {
            tracing::warn!(
                "the index describes other files than the workspace holds; \
                 starting it afresh, so that nothing is deleted on the host"
            );
            index.start_afresh()?;
        }
        Ok(index)
    });
    match checked {
        Err(error @ Error::Damaged(_)) => {
            tracing::warn!("{error}; rebuilding it from the workspace");
            Index::delete(path).and_then(|()| Index::open(path))
        }
        other => other,
    }
}

fn index_figures(txn: &Txn, delivered: Rev) -> Result<BTreeMap<&'static str, u64>> {
    let mut unsynced = txn.index.count_unsent(delivered)?;
    for path in txn.unread.keys() {
        let row =
            txn.index.get(path)?.filter(|row| !row.version.is_deleted() || !row.past.is_empty());
        unsynced +=
            u64::from(row.is_none_or(|row| row.origin == Origin::Host || row.rev <= delivered));
    }
    Ok(BTreeMap::from([
        ("entries", txn.index.ledger.live_entries),
        ("unsynced_changes", unsynced),
        ("unsyncable_paths", txn.left_out.count()),
        ("scanned_paths_total", txn.scanned_paths),
        ("store_size_bytes", txn.index.size_bytes()?),
        ("recovered_total", txn.recovery.count),
    ]))
}
