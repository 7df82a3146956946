//! The backend without a mount: commands use the tree itself, and inotify reports what they do.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use ipc::link::Dialer;
use ipc::witness;
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, OFlags};
use store::marks::Mark;
use store::tree::{Handle, Inode, KEEP_TIME};
use store::{Backend, Files};

use super::inotify::Watcher;

pub struct Shim {
    files: Arc<Files>,
    watcher: Arc<Watcher>,
    witness: Dialer,
    /// The files that commands had mapped at the last look.
    mapped_files: Mutex<Vec<String>>,
    /// Someone has asked for changes since the last patrol began.
    was_asked: AtomicBool,
    is_stopping: AtomicBool,
}

impl Shim {
    pub fn new(files: Arc<Files>, watcher: Arc<Watcher>, witness: Dialer) -> Self {
        let (mapped_files, was_asked, is_stopping) = Default::default();
        Self { files, watcher, witness, mapped_files, was_asked, is_stopping }
    }
}

impl Backend for Shim {
    fn sees_every_write(&self) -> bool {
        false
    }

    fn intercepts_writes(&self) -> bool {
        false
    }

    fn needs_polling(&self) -> bool {
        self.watcher.is_exhausted()
    }

    fn catch_up(&self) -> io::Result<()> {
        self.watcher.catch_up()
    }

    /// For new links to files without a watch, and mappings that the witness cannot see.
    fn wants_patrol(&self) -> bool {
        self.was_asked.swap(false, Ordering::Relaxed)
    }

    fn note_stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    /// A store through a mapping raises no event, and need not move the file's times.
    fn mark_suspects(&self) {
        self.was_asked.store(true, Ordering::Relaxed);
        let ask = |mut call: ipc::Channel| {
            call.socket().set_read_timeout(Some(Duration::from_secs(10)))?;
            call.recv::<Vec<String>>()
        };
        let asked = match self.is_stopping.load(Ordering::Relaxed) {
            true => Err(io::ErrorKind::NotConnected.into()),
            false => self.witness.call(&witness::Request::MappedFiles).and_then(ask),
        };
        let mut earlier = self.mapped_files.lock();
        // Those unmapped since the last look too: their event may still be on its way.
        for path in earlier.iter().chain(asked.iter().flatten()) {
            self.files.changes.note(|marks| marks.mark_path(path.clone().into(), Mark::CONTENT));
        }
        match asked {
            Ok(mapped) => *earlier = mapped,
            Err(error) => tracing::debug!("execd did not say which files are mapped: {error}"),
        }
    }

    fn watch_dir(&self, dir: &Handle, inode: Inode, path: &str) {
        self.watcher.watch_dir(dir, inode, Some(path));
    }

    fn watch_file(&self, dir: &Handle, name: &str, inode: Inode) {
        self.watcher.watch_links(dir, name, inode);
    }

    /// Raises the events of an editor's save. Failing to is no reason to fail the change.
    fn enter(
        &self,
        from: (&Handle, &str),
        to: (&Handle, &[u8]),
        is_new: bool,
    ) -> rustix::io::Result<()> {
        if is_new {
            // Watchers see a link as a creation, and a rename as a move.
            fs::linkat(from.0, from.1, to.0, to.1, AtFlags::empty())?;
            let _ = from.0.remove_child(from.1.as_bytes(), false);
            let _ = to.0.reach(to.1, OFlags::WRONLY | OFlags::NONBLOCK);
        } else {
            let node = from.0.open(from.1, OFlags::PATH)?;
            fs::renameat(from.0, from.1, to.0, to.1)?;
            // Setting this time alone is what inotify reports as a modification.
            let _ = node.stat().and_then(|stat| node.set_times(KEEP_TIME, stat.mtime));
        }
        Ok(())
    }
}
