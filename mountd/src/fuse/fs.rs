//! The filesystem's state, and the operations on names. `content.rs` has those on one file.
//!
//! Requests are served one at a time. So when mountd dies, at most one has taken effect without
//! an answer, and the arena says which.

use std::collections::HashSet;
use std::sync::Arc;

use rustix::fs::{self, FileType, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::arena::Cell;
use super::bursts::Bursts;
use super::listing::Listings;
use super::nodes::{Access, Nodes};
use super::script::Script;
use crate::changes::Mark;
use crate::staging::HIDDEN_NAME;
use crate::tree::{Handle, Inode, Name, Stat, present};
use crate::version::nanoseconds;
use crate::workspace::Files;

/// The kernel sets this bit in the id of a request that it sends again.
const RESENT: u64 = 1 << 63;
const SET_GID: u32 = 0o2000;

/// Who a new node belongs to, and its mode.
#[derive(Clone, Copy)]
pub struct Creation {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

pub enum NewKind<'a> {
    Node(FileType),
    Dir,
    Symlink(&'a [u8]),
}

pub struct Fs {
    pub files: Arc<Files>,
    pub nodes: Nodes,
    pub listings: Listings,
    pub script: Script,
    /// Names that mountd has changed, and that the kernel may still have cached as they were.
    pub unannounced: HashSet<Name>,
    pub read_buffer: Vec<u8>,
    pub is_overlay: bool,
    /// Without `CAP_CHOWN`, whatever anyone creates belongs to the user that mountd acts as.
    pub may_give_away: bool,
    pub requests: u64,
    pub bursts: Bursts,
}

impl Fs {
    /// Notes a request that must take effect once. True if an earlier mountd may have done it.
    pub fn begin_once(&mut self, request: u64) -> bool {
        let arena = &mut self.nodes.arena;
        let is_repeat = arena.get(Cell::Request) == request & !RESENT;
        if !is_repeat {
            arena.set(Cell::Subject, 0);
            arena.set(Cell::Request, request & !RESENT);
        }
        is_repeat
    }

    pub fn is_hidden(&self, parent: Inode, name: &[u8]) -> bool {
        parent == self.nodes.root && name == HIDDEN_NAME.as_bytes()
    }

    /// Opens the directory in which `name` is about to change.
    fn dir_to_change(&mut self, parent: Inode, name: &[u8]) -> Result<Arc<Handle>> {
        if self.is_hidden(parent, name) {
            return Err(Errno::PERM);
        }
        if !self.unannounced.is_empty() && self.unannounced.contains(&(parent, name.into())) {
            // The kernel looks the name up again, and asks once more.
            return Err(Errno::STALE);
        }
        self.nodes.handle(parent, Access::Path)
    }

    pub fn lookup(&mut self, parent: Inode, name: &[u8]) -> Result<Option<Stat>> {
        if !self.unannounced.is_empty() {
            self.unannounced.remove(&(parent, name.into()));
        }
        let dir = self.nodes.handle(parent, Access::Path)?;
        let Some(stat) = self.inspect(parent, &dir, name)? else { return Ok(None) };
        self.found(parent, name, &stat)?;
        Ok(Some(stat))
    }

    /// What the kernel would be told about `name`.
    pub fn inspect(&mut self, parent: Inode, dir: &Handle, name: &[u8]) -> Result<Option<Stat>> {
        if self.is_hidden(parent, name) {
            return Ok(None);
        }
        let stat = present(dir.insisting(|| dir.stat_child(name)))?;
        // Overlayfs parts the names of a lower file at the first write, by the name that was
        // opened. Writes do not say which that was here, so they are parted before there is one.
        let may_split = |stat: &Stat| self.is_overlay && stat.is_file() && stat.links > 1;
        if stat.as_ref().is_some_and(|stat| may_split(stat) && !self.nodes.knows(stat.inode)) {
            let _ = dir.open(name, OFlags::PATH).and_then(|file| file.reopen(OFlags::WRONLY));
            return present(dir.stat_child(name));
        }
        Ok(stat)
    }

    /// Call before the reply that tells the kernel of `name`.
    pub fn found(&mut self, parent: Inode, name: &[u8], stat: &Stat) -> Result<()> {
        let is_new = !self.nodes.knows(stat.inode);
        self.nodes.count_lookup(stat.inode)?.may_be_set_id = stat.mode & 0o6000 != 0;
        self.nodes.add_link(stat.inode, parent, name)?;
        let Some(watcher) = &self.files.watcher else { return Ok(()) };
        if stat.is_dir() {
            // It has one name, so any other is from before a move beneath the mount.
            self.nodes.remove_links(stat.inode, |other_parent, other| {
                (other_parent, other) != (parent, name)
            });
            if is_new {
                watcher.watch_dir(&*self.nodes.handle(stat.inode, Access::Path)?, stat.inode, None);
            }
        } else if is_new {
            self.nodes.get(stat.inode)?.cached_content = Some(content_stamp(stat));
        }
        Ok(())
    }

    pub fn make(
        &mut self,
        parent: Inode,
        name: &[u8],
        kind: &NewKind<'_>,
        creation: Creation,
        is_repeat: bool,
    ) -> Result<Stat> {
        let dir = self.dir_to_change(parent, name)?;
        // Set-id bits wait until the node has its owner.
        let mode = creation.mode & 0o1777;
        let made = dir.insisting(|| match *kind {
            NewKind::Node(FileType::RegularFile) => {
                dir.create(name, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL, mode).map(Some)
            }
            NewKind::Node(kind) => {
                fs::mknodat(&dir, name, kind, Mode::from_raw_mode(mode), 0).map(|()| None)
            }
            NewKind::Dir => fs::mkdirat(&dir, name, Mode::from_raw_mode(mode)).map(|()| None),
            NewKind::Symlink(target) => fs::symlinkat(target, &dir, name).map(|()| None),
        });
        let (handle, access) = match made {
            Ok(Some(file)) => (file, Access::Write),
            // The kernel took the name for free, so it has to look again.
            Err(Errno::EXIST) if !is_repeat => return Err(Errno::STALE),
            Err(errno) if errno != Errno::EXIST => return Err(errno),
            _ => (dir.open(name, OFlags::PATH)?, Access::Path),
        };
        let stat = self.give_away(&dir, &handle, creation).inspect_err(|_| {
            let _ = dir.remove_child(name, matches!(kind, NewKind::Dir));
        })?;
        self.mark_name(parent, name, &stat, true);
        self.found(parent, name, &stat)?;
        self.nodes.keep_open(stat.inode, handle, access)?;
        Ok(stat)
    }

    fn give_away(&self, dir: &Handle, node: &Handle, creation: Creation) -> Result<Stat> {
        if self.may_give_away
            && (creation.uid, creation.gid) != (self.files.own_uid, self.files.own_gid)
        {
            // In a set-gid directory the node already has the right group.
            let gid = (dir.stat()?.mode & SET_GID == 0).then_some(creation.gid);
            node.set_owner(Some(creation.uid), gid)?;
        }
        if creation.mode & 0o6000 != 0 && !node.stat()?.is_dir() {
            node.set_mode(creation.mode)?;
        }
        node.stat()
    }

    pub fn make_unnamed(&mut self, parent: Inode, creation: Creation) -> Result<Stat> {
        let dir = self.nodes.handle(parent, Access::Path)?;
        let file = dir.create("", OFlags::RDWR | OFlags::TMPFILE, creation.mode & 0o1777)?;
        let stat = self.give_away(&dir, &file, creation)?;
        self.files.changes.note(|marks| marks.mark_inode(stat.inode, 0..u64::MAX));
        self.nodes.count_lookup(stat.inode)?;
        self.nodes
            .park(stat.inode, (Arc::new(file), Access::Write))
            .inspect_err(|_| self.nodes.forget(stat.inode, 1))?;
        Ok(stat)
    }

    pub fn link(&mut self, id: Inode, parent: Inode, name: &[u8], is_repeat: bool) -> Result<Stat> {
        let (file, dir) = (self.nodes.handle(id, Access::Path)?, self.dir_to_change(parent, name)?);
        match dir.link_child(name, &file) {
            Err(Errno::EXIST) if is_repeat => {}
            other => other?,
        }
        let stat = Stat { inode: id, ..file.stat()? };
        self.mark_name(parent, name, &stat, false);
        self.found(parent, name, &stat)?;
        self.nodes.unpark(id);
        Ok(stat)
    }

    pub fn remove(
        &mut self,
        parent: Inode,
        name: &[u8],
        is_dir: bool,
        is_repeat: bool,
    ) -> Result<()> {
        let dir = self.dir_to_change(parent, name)?;
        let stat = match dir.stat_child(name) {
            Err(Errno::NOENT) if is_repeat => {
                self.nodes.remove_link(self.nodes.arena.get(Cell::Subject), parent, name);
                return Ok(());
            }
            other => other?,
        };
        self.nodes.arena.set(Cell::Subject, stat.inode);
        self.nodes.before_unlink(stat.inode, parent, &dir, name)?;
        dir.remove_child(name, is_dir).inspect_err(|_| self.nodes.unpark(stat.inode))?;
        self.nodes.remove_link(stat.inode, parent, name);
        self.mark_name(parent, name, &stat, false);
        Ok(())
    }

    pub fn rename(
        &mut self,
        from: (Inode, &[u8]),
        to: (Inode, &[u8]),
        flags: RenameFlags,
        is_repeat: bool,
    ) -> Result<()> {
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL);
        }
        let from_dir = self.dir_to_change(from.0, from.1)?;
        let to_dir = self.dir_to_change(to.0, to.1)?;
        let target = present(to_dir.stat_child(to.1))?;
        let subject = self.nodes.arena.get(Cell::Subject);
        if !(is_repeat && target.is_some_and(|target| target.inode == subject)) {
            let source = from_dir.stat_child(from.1)?;
            self.nodes.arena.set(Cell::Displaced, target.map_or(0, |target| target.inode));
            self.nodes.arena.set(Cell::Subject, source.inode);
            self.nodes.add_link(source.inode, to.0, to.1)?;
            let renamed = match target {
                Some(target) if flags.contains(RenameFlags::EXCHANGE) => {
                    self.nodes.add_link(target.inode, from.0, from.1)
                }
                Some(target) => self.nodes.before_unlink(target.inode, to.0, &to_dir, to.1),
                None => Ok(()),
            };
            if let Err(errno) =
                renamed.and_then(|()| fs::renameat_with(&from_dir, from.1, &to_dir, to.1, flags))
            {
                self.nodes.remove_link(source.inode, to.0, to.1);
                if let Some(target) = target {
                    self.nodes.remove_link(target.inode, from.0, from.1);
                    self.nodes.unpark(target.inode);
                }
                return Err(errno);
            }
        }
        self.nodes.remove_link(self.nodes.arena.get(Cell::Subject), from.0, from.1);
        self.nodes.remove_link(self.nodes.arena.get(Cell::Displaced), to.0, to.1);
        for (parent, name) in [from, to] {
            self.mark_path(parent, Some(name), Mark::SUBTREE);
        }
        Ok(())
    }

    fn mark_name(&self, parent: Inode, name: &[u8], stat: &Stat, is_new: bool) {
        if is_new && stat.is_file() {
            // Its inode number may be that of a file that the index still remembers.
            self.files.changes.marks.lock().mark_inode(stat.inode, 0..u64::MAX);
        }
        self.mark_path(parent, Some(name), if stat.is_dir() { Mark::SUBTREE } else { Mark::ENTRY });
    }

    /// Marks the path of a node, or of `name` in it.
    pub fn mark_path(&self, id: Inode, name: Option<&[u8]>, mark: Mark) {
        let Some(path) = self.nodes.path(id, name) else { return };
        if !std::str::from_utf8(&path).is_ok_and(|path| self.files.ignore.is_ignored(path)) {
            self.files.changes.note(|marks| marks.mark_path(path, mark));
        }
    }
}

pub fn content_stamp(stat: &Stat) -> (u64, i64) {
    (stat.size, nanoseconds(stat.mtime))
}
