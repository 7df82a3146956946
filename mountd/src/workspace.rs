//! Everything that mountd knows about the workspace, and the transaction that guards the index.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result};
use ipc::config::{Backend, MountdConfig, User};
use ipc::ignore::Matcher;
use ipc::link::Dialer;
use ipc::workspace::{Checkpoint, Cursor, Stats, Watermarks};
use parking_lot::Mutex;
use rustix::fs::OFlags;

use crate::changes::Changes;
use crate::chunks::HASHED_BYTES;
use crate::fuse::Mount;
use crate::holds::Holds;
use crate::index::Index;
use crate::path::{self, MountPoint};
use crate::recovery::Recovery;
use crate::staging::{self, Staging};
use crate::sync::{LeftOut, Sessions};
use crate::tree::{self, Handle};
use crate::version::{Stamp, Version};
use crate::watcher::Watcher;

/// What serving the mount needs. It is ready before the index is, so that a restart is quick.
pub struct Files {
    pub tree: Handle,
    pub user: User,
    /// Who owns a node from when mountd makes it until it gives it away.
    pub own_uid: u32,
    pub ignore: Matcher,
    pub changes: Arc<Changes>,
    pub holds: Holds,
    pub watcher: Option<Watcher>,
    pub backend: Backend,
}

impl Files {
    pub fn open(config: &MountdConfig) -> Result<Self> {
        let changes = Arc::new(Changes::unknown());
        let watcher = match config.backend {
            Backend::Shim => Some(Watcher::new(changes.clone(), false)),
            Backend::Fuse if config.shared_volume => Some(Watcher::new(changes.clone(), true)),
            Backend::Fuse | Backend::None => None,
        };
        let tree = Handle::root(config.tree.clone().into_owned()?)?;
        tree.open_dir("").context("cannot use openat2, which needs Linux 5.9 and no filter against it (such as RestrictSUIDSGID)")?;
        Ok(Self {
            tree,
            user: config.workspace_user.clone(),
            own_uid: rustix::process::geteuid().as_raw(),
            ignore: Matcher::new(&config.ignore)?,
            changes,
            holds: Holds::open(config.state_dir.join("objects"), !config.first_start)?,
            watcher: watcher
                .transpose()
                .context("cannot start inotify (see fs.inotify.max_user_instances)")?,
            backend: config.backend,
        })
    }

    pub fn is_ignored(&self, path: &str) -> bool {
        staging::is_hidden(path) || self.ignore.is_ignored(path)
    }

    /// Whether every write is marked, down to the chunk.
    pub fn sees_every_write(&self) -> bool {
        self.watcher.is_none()
    }

    /// Whether a pinned chunk is saved before a command overwrites it.
    pub fn intercepts_writes(&self) -> bool {
        self.backend != Backend::Shim
    }
}

/// What one sync operation at a time may use.
pub struct Core {
    pub index: Index,
    pub left_out: LeftOut,
    pub scanned_paths: u64,
    /// The files that commands had mapped when the index last caught up.
    pub mapped_files: Vec<String>,
    phase: Phase,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unchecked,
    /// An earlier process may have left a push half applied.
    Unrecovered,
    Serving,
}

pub struct Workspace {
    pub files: Arc<Files>,
    pub mount: Option<Arc<Mount>>,
    pub mount_point: MountPoint,
    pub staging: Staging,
    pub recovery: Recovery,
    pub sessions: Sessions,
    pub witness: Dialer,
    /// Whether the index has to survive a power loss.
    pub is_durable: bool,
    core: Mutex<Core>,
    /// As of the latest commit, so that asking for them never waits for a long transaction.
    watermarks: Mutex<Watermarks>,
    index_figures: Mutex<BTreeMap<String, u64>>,
    fresh_index: bool,
    host_tag: String,
    patterns: Vec<String>,
}

impl Workspace {
    pub fn open(
        config: &MountdConfig,
        files: Arc<Files>,
        mount: Option<Arc<Mount>>,
    ) -> Result<Self> {
        let path = &config.index_path;
        if config.discard_index && config.first_start {
            Index::delete(path)?;
        }
        let index = Index::open(path).or_else(|error| {
            if !Index::is_damage(&error) {
                return Err(error);
            }
            tracing::warn!("the index is damaged ({error:#}); rebuilding it from the workspace");
            Index::delete(path).and_then(|()| Index::open(path))
        });
        let index = index.with_context(|| format!("cannot open the index {path:?}"))?;
        let state = Handle::root(std::fs::File::open(&config.state_dir)?.into())?;
        let phase = if config.first_start { Phase::Unchecked } else { Phase::Unrecovered };
        let (left_out, mapped_files) = Default::default();
        let mut workspace = Self {
            staging: Staging::new(state, &files.tree)?,
            recovery: Recovery::new(config.state_dir.join("recovery")),
            files,
            mount,
            mount_point: MountPoint::new(&config.mount_point),
            sessions: Sessions::default(),
            witness: config.witness.clone(),
            is_durable: !config.discard_index,
            core: Mutex::new(Core { index, left_out, scanned_paths: 0, mapped_files, phase }),
            watermarks: Mutex::default(),
            index_figures: Mutex::default(),
            fresh_index: false,
            host_tag: config.host_tag.clone(),
            patterns: config.ignore.clone(),
        };
        if config.first_start {
            // On overlayfs the first change makes a new root, so that comes before its identity is taken.
            let tree = &workspace.files.tree;
            let _ = tree.set_times(tree::KEEP_TIME, tree.stat()?.mtime);
        }
        let mut core = workspace.core.lock();
        let is_foreign = config.first_start && !workspace.describes_this_tree(&core.index)?;
        if is_foreign && !core.index.ledger.tree.is_empty() {
            tracing::warn!(
                "the index describes other files than the workspace holds; \
                 starting it afresh, so that nothing is deleted on the host"
            );
            core.index.start_afresh()?;
        }
        let fresh_index = core.index.ledger.tree.is_empty();
        workspace.publish(&core.index);
        drop(core);
        workspace.fresh_index = fresh_index;
        Ok(workspace)
    }

    fn tree_identity(&self) -> Result<String> {
        let root = self.files.tree.stat()?;
        // Not the device: its number changes between boots.
        Ok(format!("{}:{}.{}", root.inode, root.born.tv_sec, root.born.tv_nsec))
    }

    /// False too when nothing at the top level is left, as when a volume was not attached.
    fn describes_this_tree(&self, index: &Index) -> Result<bool> {
        if index.ledger.tree != self.tree_identity()? {
            return Ok(false);
        }
        for name in self.files.tree.list()? {
            match std::str::from_utf8(&name).map(|name| index.get(name)) {
                Ok(Ok(Some(row))) if !row.version.is_deleted() => return Ok(true),
                Ok(Err(_)) => return Ok(false),
                _ => {}
            }
        }
        Ok(index.ledger.live_entries == 0)
    }

    /// Whether the host has to push everything again, which a cursor at the start asks of it.
    fn needs_refill(&self, index: &Index) -> bool {
        index.ledger.host_tag != self.host_tag || index.ledger.ignore != self.patterns
    }

    fn publish(&self, index: &Index) {
        let applied = (!self.needs_refill(index)).then(|| index.ledger.fetch_cursor.clone());
        *self.watermarks.lock() =
            Watermarks { current_rev: index.rev(), fetch_cursor: applied.unwrap_or_default() };
    }

    pub fn watermarks(&self) -> Watermarks {
        self.watermarks.lock().clone()
    }

    /// Runs `work` alone, in a transaction that is committed if it succeeds.
    pub fn transact<T>(&self, work: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let core = &mut *self.core.lock();
        if core.phase == Phase::Unchecked {
            core.phase = Phase::Unrecovered;
            if !core.index.is_intact().unwrap_or(false) {
                self.rebuild(core, "its pages do not add up")?;
            }
        }
        if core.phase == Phase::Unrecovered {
            self.commit(core, |core| self.recover(core))?;
            core.phase = Phase::Serving;
        }
        self.commit(core, work)
    }

    pub fn wait_until_serving(&self) -> Result<()> {
        self.transact(|_| Ok(()))
    }

    fn commit<T>(&self, core: &mut Core, work: impl FnOnce(&mut Core) -> Result<T>) -> Result<T> {
        let result = core.index.begin().and_then(|()| work(core));
        let result = result.and_then(|value| core.index.commit().map(|()| value));
        match &result {
            Ok(_) => self.publish(&core.index),
            Err(error) if Index::is_damage(error) => self.rebuild(core, &format!("{error:#}"))?,
            Err(_) => {
                core.index.roll_back();
                if core.index.is_behind() {
                    self.files.changes.note(|marks| marks.incomplete = true);
                }
                if !matches!(core.index.state("intent"), Ok(None)) {
                    core.phase = Phase::Unrecovered;
                }
            }
        }
        result
    }

    fn rebuild(&self, core: &mut Core, cause: &str) -> Result<()> {
        tracing::warn!("the index is damaged ({cause}); rebuilding it from the workspace");
        self.files.changes.note(|marks| marks.incomplete = true);
        core.phase = Phase::Unrecovered;
        core.index.start_afresh()?;
        self.publish(&core.index);
        Ok(())
    }

    /// Brings what an earlier process left into line with this one's settings.
    fn recover(&self, core: &mut Core) -> Result<()> {
        if let Some(mount) = &self.mount {
            mount.recover();
        }
        self.roll_forward(core)?;
        core.index.commit_so_far()?;
        self.staging.clear()?;
        let index = &mut core.index;
        if index.ledger.tree.is_empty() {
            index.ledger.tree = self.tree_identity()?;
            // Its real mode is the sandbox's own business.
            let root = Version::Dir { mode: 0o755 };
            let mtime_ms = self.files.tree.stat()?.mtime_ms();
            index.record("", None, root, mtime_ms, Stamp::default(), 0)?;
        }
        if index.ledger.ignore != self.patterns {
            index.drop_where(|path| self.files.is_ignored(path))?;
        }
        if index.ledger.host_tag != self.host_tag {
            index.meet_new_host();
        }
        if self.needs_refill(index) {
            index.ledger.fetch_cursor = Cursor::default();
            index.ledger.host_tag.clone_from(&self.host_tag);
            index.ledger.ignore.clone_from(&self.patterns);
        }
        Ok(())
    }

    /// Opens a directory of the tree if the workspace user could enter it.
    pub fn open_as_user(&self, dir: &str) -> rustix::io::Result<Handle> {
        let mut handle = self.files.tree.open("", OFlags::PATH)?;
        for prefix in path::prefixes(dir) {
            handle = handle.open_dir(path::split(prefix).1)?;
            if !handle.stat()?.permits(&self.files.user, 0o1) {
                return Err(rustix::io::Errno::ACCESS);
            }
        }
        Ok(handle)
    }

    /// Opens a file for sync, unless it is gone or the workspace user may not read it.
    pub fn open_for_sync(&self, path: &str) -> Result<Option<(Handle, tree::Stat)>> {
        match self.files.tree.open_file(path) {
            Ok((file, stat)) => Ok(stat.readable_by(&self.files.user).then_some((file, stat))),
            Err(errno) if tree::is_absent(errno) || LeftOut::is_unreadable(errno) => Ok(None),
            Err(errno) => Err(errno).with_context(|| format!("cannot open {path:?}")),
        }
    }

    pub fn stats(&self) -> Result<Stats> {
        // During a long transaction the index's figures are those of the last look.
        if let Some(core) = self.core.try_lock_for(Duration::from_millis(200)) {
            let Core { index, left_out, scanned_paths, .. } = &*core;
            *self.index_figures.lock() = BTreeMap::from([
                ("entries".into(), index.ledger.live_entries),
                (
                    "unsynced_changes".into(),
                    index.count_local_changes(
                        index.ledger.delivered_rev.max(self.sessions.delivered_rev()),
                    )?,
                ),
                ("unsyncable_paths".into(), left_out.count()),
                ("scanned_paths_total".into(), *scanned_paths),
                ("store_size_bytes".into(), index.size_bytes()?),
            ]);
        }
        let mut figures = self.index_figures.lock().clone();
        let Files { holds, changes, .. } = &*self.files;
        *figures.entry("unsynced_changes".into()).or_default() +=
            changes.marks.lock().paths.len() as u64;
        let mut add = |name: &str, value| figures.insert(name.into(), value);
        add("held_chunks", holds.count() as u64);
        add("held_bytes", holds.copied_bytes());
        add("recovered_total", self.recovery.count());
        add("hashed_bytes_total", HASHED_BYTES.load(Ordering::Relaxed));
        for (name, value) in self.mount.iter().flat_map(|mount| mount.figures()) {
            add(name, value);
        }
        Ok(Stats { fresh_index: self.fresh_index, figures })
    }

    pub fn checkpoint(&self) -> Result<Checkpoint> {
        self.transact(|core| self.settle(core))?;
        self.core.lock().index.checkpoint()
    }

    /// Leaves the index tidy, unless work in progress holds it: the next start copes with either.
    pub fn close(&self, config: &MountdConfig) -> Result<()> {
        let Some(mut core) = self.core.try_lock_for(Duration::from_secs(1)) else { return Ok(()) };
        if core.phase == Phase::Serving {
            self.staging.clear()?;
            // Without this, an emptied workspace would look like a volume that is missing.
            self.commit(&mut core, |core| self.settle_deletions_at_top(core))?;
        }
        self.files.holds.release_all();
        if config.discard_index {
            Index::delete(&config.index_path)?;
        } else {
            core.index.checkpoint()?;
        }
        // No other thread may begin anything now.
        std::mem::forget(core);
        Ok(())
    }
}
