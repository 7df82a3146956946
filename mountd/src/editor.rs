//! Changes that mountd itself makes to the tree, for a push or for the file API.
//!
//! Under a mount each one is made between two of the kernel's requests, and the kernel and file
//! watchers are told afterwards.

use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::Result;
use ipc::config::Backend;
use ipc::witness::Action;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use crate::fuse::{Effect, Paused};
use crate::path;
use crate::staging::{Batch, hand_over};
use crate::tree::{Handle, Inode, KEEP_TIME, Stat, present};
use crate::workspace::Workspace;

/// The kernel is told this often, so that it lets go of the files that have been replaced.
const EFFECTS_PER_ANNOUNCEMENT: usize = 512;
/// How often a change is tried again when a command gets in its way.
const ATTEMPTS: usize = 8;

/// Of a directory that is made only because something in it is.
pub const PARENT_MODE: u32 = 0o755;

pub struct Dir {
    pub handle: Handle,
    pub inode: Inode,
    pub path: Vec<u8>,
}

impl Dir {
    fn new(handle: Handle, path: Vec<u8>) -> rustix::io::Result<Rc<Self>> {
        Ok(Rc::new(Self { inode: handle.stat()?.inode, handle, path }))
    }

    pub fn child_path(&self, name: &[u8]) -> Vec<u8> {
        path::join_bytes(&self.path, name)
    }

    fn open_child(&self, name: &[u8]) -> rustix::io::Result<Rc<Self>> {
        Self::new(self.handle.insisting(|| self.handle.open_dir(name))?, self.child_path(name))
    }

    pub fn stat_child(&self, name: &[u8]) -> rustix::io::Result<Option<Stat>> {
        present(self.handle.insisting(|| self.handle.stat_child(name)))
    }
}

/// Decides about, and hears of, what an edit does besides its own purpose.
pub trait Policy {
    /// Whether a node, and all below it, stays when it or a directory above it is removed.
    fn spares(&mut self, path: &[u8], stat: &Stat) -> Result<bool>;
    /// A node that is no directory is about to lose its name. Commands wait meanwhile.
    fn displacing(&mut self, dir: &Dir, name: &[u8], stat: &Stat) -> Result<()>;
    /// `is_gone` is false for a directory that stays because of what it holds.
    fn removed(&mut self, path: &[u8], is_gone: bool) -> Result<()>;
    fn made_parent(&mut self, path: &str, stat: &Stat) -> Result<()>;
}

pub struct Editor<'a> {
    workspace: &'a Workspace,
    effects: Vec<Effect>,
    /// The paths of the nodes whose entries or attributes have changed.
    pub touched: BTreeSet<Vec<u8>>,
}

impl<'a> Editor<'a> {
    pub fn new(workspace: &'a Workspace) -> Self {
        Self { workspace, effects: Vec::new(), touched: BTreeSet::new() }
    }

    /// `None` if no directory is there. A symlink is not one.
    pub fn open_dir(&self, path: &str) -> Result<Option<Rc<Dir>>> {
        let tree = &self.workspace.files.tree;
        let opened = match tree.open_dir(path) {
            Err(Errno::ACCESS) if !path.is_empty() => {
                let (parent, name) = path::split(path);
                let Some(parent) = self.open_dir(parent)? else { return Ok(None) };
                parent.open_child(name.as_bytes())
            }
            other => other.and_then(|handle| Dir::new(handle, path.into())),
        };
        Ok(present(opened)?)
    }

    /// Opens the directory, making it and its parents in the place of whatever is in their way.
    pub fn ensure_dir(&mut self, path: &str, policy: &mut impl Policy) -> Result<Rc<Dir>> {
        if let Some(dir) = self.open_dir(path)? {
            return Ok(dir);
        }
        let mut dir = self.open_dir("")?.ok_or(Errno::NOENT)?;
        for prefix in path::prefixes(path) {
            let name = path::split(prefix).1.as_bytes();
            if let Some(stat) = self.make_dir(&dir, name, PARENT_MODE, policy)? {
                policy.made_parent(prefix, &stat)?;
            }
            dir = dir.open_child(name)?;
        }
        Ok(dir)
    }

    /// `None` if a directory is there already.
    pub fn make_dir(
        &mut self,
        dir: &Dir,
        name: &[u8],
        mode: u32,
        policy: &mut impl Policy,
    ) -> Result<Option<Stat>> {
        let user = &self.workspace.files.user;
        for _ in 0..ATTEMPTS {
            match dir.stat_child(name)? {
                Some(stat) if stat.is_dir() => return Ok(None),
                Some(_) => drop(self.remove_entry(dir, name, policy)?),
                None => {}
            }
            let paused = self.pause();
            match dir
                .handle
                .insisting(|| fs::mkdirat(&dir.handle, name, Mode::from_raw_mode(mode & 0o777)))
            {
                Err(Errno::EXIST) => continue,
                other => other?,
            }
            let made = dir.open_child(name)?;
            hand_over(&made.handle, user, Some(mode), None)?;
            self.note(paused, dir, name, Action::CreateDir, None);
            return Ok(Some(made.handle.stat()?));
        }
        Err(Errno::EXIST.into())
    }

    /// Moves a staged file or symlink to `name`, in the place of whatever is there.
    pub fn place(
        &mut self,
        dir: &Rc<Dir>,
        name: &[u8],
        batch: &Batch<'_>,
        number: usize,
        policy: &mut impl Policy,
    ) -> Result<Stat> {
        let staged_name = batch.name(number);
        let staged = batch.dir.open(&staged_name, OFlags::PATH)?;
        let is_shim = self.workspace.files.backend == Backend::Shim;
        for _ in 0..ATTEMPTS {
            let mut paused = self.pause();
            let old = dir.stat_child(name)?;
            if let Some(old) = &old {
                if old.is_dir() {
                    drop(paused);
                    self.remove(dir, name, policy)?;
                    continue;
                }
                policy.displacing(dir, name, old)?;
                paused.before_unlink(dir, name, old)?;
            }
            let moved = dir.handle.insisting(|| match old {
                // Watchers see a link as a creation, and a rename as a move.
                None if is_shim => {
                    fs::linkat(&batch.dir, &staged_name, &dir.handle, name, AtFlags::empty())
                        .and_then(|()| batch.dir.remove_child(staged_name.as_bytes(), false))
                }
                None => fs::renameat_with(
                    &batch.dir,
                    &staged_name,
                    &dir.handle,
                    name,
                    RenameFlags::NOREPLACE,
                ),
                Some(_) => fs::renameat(&batch.dir, &staged_name, &dir.handle, name),
            });
            match moved {
                Err(Errno::EXIST | Errno::ISDIR) => continue,
                other => other?,
            }
            let stat = staged.stat()?;
            let action = match old {
                Some(_) => Action::Modify,
                None if stat.kind == FileType::Symlink => Action::CreateSymlink,
                None => Action::CreateFile,
            };
            if is_shim && old.is_some() {
                // Setting this time alone is what inotify reports as a modification.
                staged.set_times(KEEP_TIME, stat.mtime)?;
            }
            self.note(paused, dir, name, action, old);
            return Ok(stat);
        }
        Err(Errno::NOTEMPTY.into())
    }

    /// Changes the node in place, if it is the workspace user's and of the expected kind.
    pub fn adjust(
        &mut self,
        dir: &Dir,
        name: &[u8],
        kind: FileType,
        change: impl FnOnce(&Handle) -> rustix::io::Result<()>,
    ) -> Result<Option<Stat>> {
        let paused = self.pause();
        let Some(node) = present(dir.handle.insisting(|| dir.handle.open(name, OFlags::PATH)))?
        else {
            return Ok(None);
        };
        let (stat, user) = (node.stat()?, &self.workspace.files.user);
        let may_change =
            if stat.is_dir() { stat.permits_as_owner(user) } else { stat.belongs_to(user) };
        if stat.kind != kind || !may_change {
            return Ok(None);
        }
        change(&node)?;
        self.touched.insert(dir.child_path(name));
        self.note(paused, dir, name, Action::ChangeMode, Some(stat));
        Ok(Some(node.stat()?))
    }

    /// Removes `name` and all below it, but for what the policy spares.
    pub fn remove(&mut self, top: &Rc<Dir>, name: &[u8], policy: &mut impl Policy) -> Result<()> {
        // Each name comes up once to be entered, and a directory again to be removed.
        let mut pending = vec![(top.clone(), Box::<[u8]>::from(name), false)];
        while let Some((dir, name, is_emptied)) = pending.pop() {
            let Some(stat) = dir.stat_child(&name)? else { continue };
            let path = dir.child_path(&name);
            if !is_emptied && policy.spares(&path, &stat)? {
                continue;
            }
            if is_emptied || !stat.is_dir() {
                let is_gone = self.remove_entry(&dir, &name, policy)?;
                policy.removed(&path, is_gone)?;
            } else if let Some(child) = present(dir.open_child(&name))? {
                pending.push((dir, name, true));
                let names = present(child.handle.list())?.unwrap_or_default();
                pending.extend(names.into_iter().map(|name| (child.clone(), name, false)));
            }
        }
        Ok(())
    }

    /// False for a directory that is not empty.
    pub fn remove_entry(
        &mut self,
        dir: &Dir,
        name: &[u8],
        policy: &mut impl Policy,
    ) -> Result<bool> {
        let mut paused = self.pause();
        let Some(stat) = dir.stat_child(name)? else { return Ok(true) };
        if !stat.is_dir() {
            policy.displacing(dir, name, &stat)?;
        }
        paused.before_unlink(dir, name, &stat)?;
        match dir.handle.remove_child(name, stat.is_dir()) {
            Err(Errno::NOTEMPTY) => return Ok(false),
            other => drop(present(other)?),
        }
        let action = if stat.is_dir() { Action::RemoveDir } else { Action::Unlink };
        self.note(paused, dir, name, action, Some(stat));
        Ok(true)
    }

    fn pause(&self) -> Paused<'a> {
        Paused::new(self.workspace.mount.as_deref())
    }

    fn note(
        &mut self,
        paused: Paused<'_>,
        dir: &Dir,
        name: &[u8],
        action: Action,
        old: Option<Stat>,
    ) {
        self.effects.extend(paused.finish(dir, name, action, old));
        if !self.touched.contains(&dir.path) {
            self.touched.insert(dir.path.clone());
        }
        if self.effects.len() >= EFFECTS_PER_ANNOUNCEMENT.min(crate::descriptor_share() / 2) {
            self.announce();
        }
    }

    /// When this returns, commands see every change so far and watchers have been told.
    pub fn announce(&mut self) {
        if let Some(mount) = &self.workspace.mount {
            mount.announce(std::mem::take(&mut self.effects));
        }
    }
}

impl Drop for Editor<'_> {
    fn drop(&mut self) {
        self.announce();
    }
}
