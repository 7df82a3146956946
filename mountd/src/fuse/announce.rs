//! Telling the kernel, and through it file watchers, of mountd's own changes to the tree.
//!
//! The kernel may need a request answered before an invalidation returns, so none is made while
//! the filesystem is locked.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use ipc::witness::{self, Action, Repeat};
use parking_lot::MutexGuard;

use super::Mount;
use super::arena::Cell;
use super::fs::Fs;
use super::notices::Notice;
use crate::editor::Dir;
use crate::tree::{Inode, Stat};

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

impl Effect {
    /// The kernel would forget a removed directory before the script could hold on to it.
    fn waits_for_script(&self) -> bool {
        self.action == Action::RemoveDir
    }

    fn notices(&self) -> impl Iterator<Item = Notice> {
        let name = (self.parent, self.name.clone());
        let about_name = match self.old {
            None => Some(Notice::Expired(name)),
            Some(_) if self.action == Action::ChangeMode => None,
            Some(old) if !old.is_dir() && old.links == 1 => Some(Notice::Deleted(name, old.inode)),
            Some(_) => Some(Notice::Detached(name)),
        };
        about_name.into_iter().chain(self.old.map(|old| Notice::NewAttributes(old.inode)))
    }
}

/// Holds the kernel's requests back during one change to the tree. Without a mount it is nothing.
pub struct Paused<'a>(Option<(&'a Mount, MutexGuard<'a, Fs>)>);

impl<'a> Paused<'a> {
    pub fn new(mount: Option<&'a Mount>) -> Self {
        Self(mount.map(|mount| {
            let mut fs = mount.fs.lock();
            fs.nodes.arena.set(Cell::Unannounced, 1);
            (mount, fs)
        }))
    }

    pub fn before_unlink(&mut self, dir: &Dir, name: &[u8], old: &Stat) -> rustix::io::Result<()> {
        self.0.as_mut().map_or(Ok(()), |(_, fs)| {
            fs.nodes.before_unlink(old.inode, dir.inode, &dir.handle, name)
        })
    }

    pub fn finish(
        self,
        dir: &Dir,
        name: &[u8],
        action: Action,
        old: Option<Stat>,
    ) -> Option<Effect> {
        let (mount, mut fs) = self.0?;
        let is_visible = fs.nodes.knows(dir.inode);
        if !is_visible && !old.is_some_and(|old| fs.nodes.knows(old.inode)) {
            return None;
        }
        if action != Action::ChangeMode {
            old.inspect(|old| fs.nodes.remove_link(old.inode, dir.inode, name));
            fs.unannounced.insert((dir.inode, name.into()));
        }
        let path = is_visible.then(|| String::from_utf8(dir.child_path(name)).ok()).flatten();
        let effect = Effect { parent: dir.inode, name: name.into(), action, old, path };
        if !effect.waits_for_script() {
            // At once, since what a command writes to a replaced file goes nowhere.
            mount.notices.wait().post(effect.notices().collect());
        }
        Some(effect)
    }
}

impl Mount {
    pub fn announce(self: &Arc<Self>, effects: Vec<Effect>) {
        let has_witness = !effects.is_empty() && !self.is_repeating.swap(true, Ordering::AcqRel);
        if has_witness {
            self.fs.lock().write_script(&effects);
        }
        let dirs: HashSet<_> = effects.iter().map(|effect| effect.parent).collect();
        let notices =
            effects.iter().filter(|effect| effect.waits_for_script()).flat_map(Effect::notices);
        self.notify(notices.chain(dirs.into_iter().map(Notice::NewContent)).collect());
        let mut fs = self.fs.lock();
        fs.unannounced.clear();
        fs.nodes.arena.set(Cell::Unannounced, 0);
        drop(fs);
        if has_witness {
            let repeats = effects
                .into_iter()
                .filter_map(|Effect { path, action, .. }| Some(Repeat { path: path?, action }));
            self.have_repeated(repeats.collect());
        }
    }

    /// For a name that mountd has added there, and that nobody can have looked for.
    pub fn note_new_name_in_root(&self) {
        self.notices.wait().post(vec![Notice::NewContent(self.root)]);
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
}
