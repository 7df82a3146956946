//! How the backends differ: in what they see of commands, and whom they tell of the store's changes.

use std::io;

use ipc::witness::Action;
use rustix::fs::RenameFlags;

use crate::path;
use crate::tree::{Handle, Inode, Stat};

/// The defaults are those of a tree that nothing but the store changes.
pub trait Backend: Send + Sync {
    /// Whether every write is marked, down to the chunk.
    fn sees_every_write(&self) -> bool {
        true
    }

    /// Whether a pinned chunk is saved before a command overwrites it.
    fn intercepts_writes(&self) -> bool {
        true
    }

    /// Whether some changes are found only by looking for them.
    fn needs_polling(&self) -> bool {
        false
    }

    /// Marks the changes that it has been told of.
    fn catch_up(&self) -> io::Result<()> {
        Ok(())
    }

    /// Marks the files whose bytes may have changed without a sign.
    fn mark_suspects(&self) {}

    /// The daemon is stopping, so no other worker will answer.
    fn note_stop(&self) {}

    /// Whether to begin another round of [`crate::Patrol`].
    fn wants_patrol(&self) -> bool {
        false
    }

    /// Called before the directory is read, so that nothing falls between the two.
    fn watch_dir(&self, _dir: &Handle, _inode: Inode, _path: &str) {}

    /// Called before the file is read.
    fn watch_file(&self, _dir: &Handle, _name: &str, _inode: Inode) {}

    /// Makes up for what an earlier process left unsaid.
    fn recover(&self) {}

    /// Holds commands back, where it can, during one change to the tree.
    fn pause(&self) -> Option<Box<dyn Pause + '_>> {
        None
    }

    /// Moves a staged node into the tree.
    fn enter(
        &self,
        from: (&Handle, &str),
        to: (&Handle, &[u8]),
        is_new: bool,
    ) -> rustix::io::Result<()> {
        let flags = if is_new { RenameFlags::NOREPLACE } else { RenameFlags::empty() };
        rustix::fs::renameat_with(from.0, from.1, to.0, to.1, flags)
    }

    /// When this returns, commands see every change so far and watchers have been told.
    fn announce(&self) {}

    /// Returns once commands are seen to be served, or to wait for the disk. That may be never.
    fn wait_for_sign_of_life(&self) {}

    /// By their names in the stats.
    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

/// Dropping it without `finish` means that nothing changed.
pub trait Pause {
    fn before_unlink(&mut self, dir: &Dir, name: &[u8], old: &Stat) -> rustix::io::Result<()>;
    /// `node` is about to get `name`.
    fn before_move(&mut self, node: &Stat, dir: &Dir, name: &[u8]) -> rustix::io::Result<()>;
    /// It has left `name`. `finish` follows, with its new one.
    fn moved_from(&mut self, dir: &Dir, name: &[u8], node: Stat);
    /// `old` is what had the name before.
    fn finish(self: Box<Self>, dir: &Dir, name: &[u8], action: Action, old: Option<Stat>);
}

/// A directory in which the store is changing something.
pub struct Dir {
    pub handle: Handle,
    pub inode: Inode,
    pub path: Vec<u8>,
}

impl Dir {
    pub fn new(handle: Handle, path: Vec<u8>) -> rustix::io::Result<Self> {
        Ok(Self { inode: handle.stat()?.inode, handle, path })
    }

    /// A path that is too long to be of use grows no further.
    pub fn child_path(&self, name: &[u8]) -> Vec<u8> {
        let is_useless = self.path.len() > path::MAX_PATH_BYTES;
        if is_useless { self.path.clone() } else { path::join_bytes(&self.path, name) }
    }
}
