//! Telling the kernel, and through it file watchers, of changes that were made beneath the mount.
//!
//! The kernel may need a request answered before an invalidation returns, so none is made while
//! the filesystem is locked.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ipc::witness::{self, Action, Repeat};
use parking_lot::MutexGuard;

use super::Mount;
use super::arena::Cell;
use super::fs::{Fs, content_stamp};
use super::nodes::Access;
use crate::editor::Dir;
use crate::tree::{Inode, Name, Stat};
use crate::watcher::Touched;

/// A push does not wait longer than this for execd, which may be restarting.
const WITNESS_PATIENCE: Duration = Duration::from_secs(5);

/// A change to a directory, or to a node, that the kernel knows.
pub struct Effect {
    pub parent: Inode,
    pub name: Box<[u8]>,
    pub action: Action,
    /// What had the name before.
    pub old: Option<Stat>,
    /// `None` if no watcher can be looking.
    path: Option<String>,
}

/// Holds the kernel's requests back during one change to the tree. Without a mount it is nothing.
pub struct Paused<'a>(Option<MutexGuard<'a, Fs>>);

impl<'a> Paused<'a> {
    pub fn new(mount: Option<&'a Mount>) -> Self {
        let mut fs = mount.map(|mount| mount.fs.lock());
        fs.iter_mut().for_each(|fs| fs.nodes.arena.set(Cell::Unannounced, 1));
        Self(fs)
    }

    pub fn before_unlink(&mut self, dir: &Dir, name: &[u8], old: &Stat) -> rustix::io::Result<()> {
        self.0
            .as_mut()
            .map_or(Ok(()), |fs| fs.nodes.before_unlink(old.inode, dir.inode, &dir.handle, name))
    }

    pub fn finish(
        self,
        dir: &Dir,
        name: &[u8],
        action: Action,
        old: Option<Stat>,
    ) -> Option<Effect> {
        let nodes = &mut self.0?.nodes;
        if let Some(old) = old.filter(|_| action != Action::ChangeMode) {
            nodes.remove_link(old.inode, dir.inode, name);
        }
        let is_visible = nodes.knows(dir.inode);
        let path = is_visible.then(|| String::from_utf8(dir.child_path(name)).ok()).flatten();
        (is_visible || old.is_some_and(|old| nodes.knows(old.inode))).then(|| Effect {
            parent: dir.inode,
            name: name.into(),
            action,
            old,
            path,
        })
    }
}

impl Mount {
    pub fn announce(self: &Arc<Self>, effects: Vec<Effect>) {
        let has_witness = !effects.is_empty() && !self.is_repeating.swap(true, Ordering::AcqRel);
        if has_witness {
            self.fs.lock().write_script(&effects);
        }
        for effect in &effects {
            self.invalidate(effect);
        }
        for dir in effects.iter().map(|effect| effect.parent).collect::<HashSet<_>>() {
            self.drop_cached_content(dir);
        }
        self.fs.lock().nodes.arena.set(Cell::Unannounced, 0);
        if has_witness {
            let repeats = effects
                .into_iter()
                .filter_map(|Effect { path, action, .. }| Some(Repeat { path: path?, action }));
            self.have_repeated(repeats.collect());
        }
    }

    fn invalidate(&self, effect: &Effect) {
        let (parent, name) = (self.to_kernel(effect.parent), OsStr::from_bytes(&effect.name));
        // These fail when the kernel has nothing cached, which is as good.
        let _ = match effect.old {
            None => self.expire(effect.parent, &effect.name),
            Some(_) if effect.action == Action::ChangeMode => Ok(()),
            // This also tells those who watch the file itself.
            Some(old) if !old.is_dir() && old.links == 1 => {
                self.notifier().delete(parent, self.to_kernel(old.inode), name)
            }
            Some(_) => self.notifier().inval_entry(parent, name),
        };
        effect.old.inspect(|old| self.drop_cached_attributes(old.inode));
    }

    /// Has the name looked up again, without detaching a directory that is in use.
    fn expire(&self, parent: Inode, name: &[u8]) -> io::Result<()> {
        let (parent, name) = (self.to_kernel(parent), OsStr::from_bytes(name));
        match self.notifier().expire_entry(parent, name) {
            // Before Linux 6.2.
            Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => {
                self.notifier().inval_entry(parent, name)
            }
            other => other,
        }
    }

    fn drop_cached_attributes(&self, id: Inode) {
        let _ = self.notifier().inval_inode(self.to_kernel(id), -1, 0);
    }

    fn drop_cached_content(&self, id: Inode) {
        let _ = self.notifier().inval_inode(self.to_kernel(id), 0, 0);
    }

    /// The script lasts for as long as the witness is at work, even if the push goes on without.
    fn have_repeated(self: &Arc<Self>, repeats: Vec<Repeat>) {
        let (done, finished) = std::sync::mpsc::channel::<()>();
        let mount = self.clone();
        let spawned = std::thread::Builder::new().name("witness".into()).spawn(move || {
            let repeated = mount.witness.call(&witness::Request::Repeat).and_then(|mut call| {
                let thread: u32 = call.recv()?;
                mount.fs.lock().nodes.arena.set(Cell::Witness, thread.into());
                call.send(&repeats)?;
                call.recv::<()>()
            });
            if let Err(error) = repeated {
                tracing::debug!("file watchers may have missed a push: {error}");
            }
            mount.fs.lock().nodes.arena.set(Cell::Witness, 0);
            mount.end_repeating();
            drop(done);
        });
        match spawned {
            Ok(_) => drop(finished.recv_timeout(WITNESS_PATIENCE)),
            Err(_) => self.end_repeating(),
        }
    }

    fn end_repeating(&self) {
        self.fs.lock().end_script();
        self.is_repeating.store(false, Ordering::Release);
    }

    /// Makes up for what an earlier mountd had not told the kernel, or has missed.
    pub fn recover(self: &Arc<Self>) {
        let fs = self.fs.lock();
        let (unannounced, witness) =
            (fs.nodes.arena.get(Cell::Unannounced), fs.nodes.arena.get(Cell::Witness));
        let is_shared = fs.files.watcher.is_some();
        drop(fs);
        if unannounced != 0 || is_shared {
            self.refresh(None);
            self.fs.lock().nodes.arena.set(Cell::Unannounced, 0);
        }
        // The witness takes one call at a time, so its answer shows that it has finished.
        if witness != 0 && !self.is_repeating.swap(true, Ordering::AcqRel) {
            self.have_repeated(Vec::new());
        }
    }

    /// Drops what the kernel has cached of names that others may have changed.
    pub fn refresh(&self, touched: Touched) {
        let Some(touched) = touched else { return self.refresh_all() };
        let mut dirs = HashSet::new();
        for (dir, name) in touched {
            let mut fs = self.fs.lock();
            let Ok(handle) = fs.nodes.handle(dir, Access::Path) else { continue };
            let stat = handle.stat_child(&name).ok().filter(|stat| fs.nodes.knows(stat.inode));
            let is_linked = stat.is_some_and(|stat| {
                name.is_empty() || fs.nodes.links(stat.inode).any(|link| link == (dir, &name[..]))
            });
            let is_stale = stat.is_some_and(|stat| has_new_content(&mut fs, &stat));
            drop(fs);
            match stat {
                Some(stat) if is_stale => self.drop_cached_content(stat.inode),
                Some(stat) => self.drop_cached_attributes(stat.inode),
                None => {}
            }
            if !is_linked {
                let _ = self.expire(dir, &name);
                dirs.insert(dir);
            }
        }
        dirs.into_iter().for_each(|dir| self.drop_cached_content(dir));
    }

    fn refresh_all(&self) {
        let ids = self.fs.lock().nodes.ids();
        for id in ids {
            let mut fs = self.fs.lock();
            let mut names: Vec<Name> =
                fs.nodes.links(id).map(|(parent, name)| (parent, name.into())).collect();
            for (parent, name) in &names {
                let leads_to =
                    fs.nodes.handle(*parent, Access::Path).and_then(|dir| dir.stat_child(name));
                if leads_to.map_or_else(crate::tree::is_absent, |stat| stat.inode != id) {
                    fs.nodes.remove_link(id, *parent, name);
                }
            }
            let stat = fs.nodes.stat(id).ok();
            let is_stale =
                stat.is_some_and(|stat| stat.is_dir() || has_new_content(&mut fs, &stat));
            let dir =
                stat.filter(Stat::is_dir).and_then(|_| fs.nodes.handle(id, Access::Path).ok());
            if let Some((dir, watcher)) = dir.as_ref().zip(fs.files.watcher.as_ref()) {
                watcher.watch_dir(dir, id, None);
            }
            drop(fs);
            // The kernel may have any of these cached as missing.
            names.extend(
                dir.and_then(|dir| dir.list().ok()).into_iter().flatten().map(|name| (id, name)),
            );
            for (parent, name) in names {
                let _ = self.expire(parent, &name);
            }
            if is_stale { self.drop_cached_content(id) } else { self.drop_cached_attributes(id) }
        }
    }
}

/// Whether someone beneath the mount has changed the file since this was last asked.
fn has_new_content(fs: &mut Fs, stat: &Stat) -> bool {
    let stamp = content_stamp(stat);
    let is_shared = fs.files.watcher.is_some();
    is_shared
        && stat.is_file()
        && fs
            .nodes
            .get(stat.inode)
            .is_ok_and(|node| node.cached_content.replace(stamp) != Some(stamp))
}
