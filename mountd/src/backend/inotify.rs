//! Finds changes that do not pass through the mount, with inotify.

use std::collections::{BTreeSet, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use inotify::{EventMask, Inotify, WatchMask};
use ipc::Fd;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};
use rustix::fs::inotify::WatchFlags;
use rustix::io::Errno;
use store::marks::{Changes, Mark, Marks};
use store::tree::{Handle, Inode, Name};
use store::{Files, path};

/// Events are left to gather this long, since waking for each would slow the command down.
const GATHER: Duration = Duration::from_millis(10);

/// Past this many changed names beneath a mount, everything that the kernel knows is checked.
const MAX_TOUCHED: usize = 65_536;

const RENAMED: EventMask = EventMask::MOVED_FROM.union(EventMask::MOVED_TO);
const NAMING: EventMask = RENAMED.union(EventMask::CREATE).union(EventMask::DELETE);
// A store through a mapping raises nothing until the mapping goes, which closes the file.
const WRITING: EventMask = EventMask::MODIFY.union(EventMask::CLOSE_WRITE);

enum Watch {
    /// `path` is `None` for a directory that is watched only for the kernel's caches.
    Dir { inode: Inode, path: Option<Box<str>> },
    /// A new hard link tells the file's own watchers, and not those of its directory.
    File { inode: Inode },
}

/// Names that changed beneath the mount, by directory. `None` means anything may have.
pub type Touched = Option<HashSet<Name>>;

struct State {
    inotify: Inotify,
    watches: FxHashMap<i32, Watch>,
    file_watches_left: usize,
    /// Directories for which no watch was left.
    unwatched: BTreeSet<String>,
    is_exhausted: bool,
    /// Collected only under a mount.
    touched: Option<Touched>,
}

pub struct Watcher {
    state: Mutex<State>,
    readable: OwnedFd,
    /// Tells the thread that someone else has read events for it.
    nudge: OwnedFd,
    files: Arc<Files>,
}

impl Watcher {
    /// `given` counts against another user's limits than the commands', who could use theirs up.
    pub fn new(files: Arc<Files>, under_mount: bool, given: Option<Fd>) -> io::Result<Self> {
        let inotify = given.map_or_else(Inotify::init, |fd| fd.into_owned().map(Inotify::from))?;
        let readable = inotify.as_fd().try_clone_to_owned()?;
        let nudge = rustix::event::eventfd(0, rustix::event::EventfdFlags::NONBLOCK)?;
        let state = State {
            inotify,
            watches: FxHashMap::default(),
            file_watches_left: if under_mount { 0 } else { 32_768 },
            unwatched: BTreeSet::new(),
            is_exhausted: false,
            touched: under_mount.then(|| Some(HashSet::new())),
        };
        Ok(Self { state: Mutex::new(state), readable, nudge, files })
    }

    /// Call before reading the directory, so that nothing falls between the two.
    pub fn watch_dir(&self, dir: &Handle, inode: Inode, path: Option<&str>) {
        let events = NAMING | WRITING | EventMask::ATTRIB;
        let mask = WatchFlags::from_bits_retain(events.bits()) | WatchFlags::EXCL_UNLINK;
        let mut state = self.state.lock();
        // A watch takes the right to read.
        let add = |state: &State| {
            dir.with_mode_lifted(|| {
                rustix::fs::inotify::add_watch(&state.inotify, dir.magic_link(), mask)
            })
        };
        let mut added = add(&state);
        if added == Err(Errno::NOSPC) && !std::mem::replace(&mut state.is_exhausted, true) {
            self.files.changes.note(|marks| state.give_up_file_watches(marks));
            added = add(&state);
            tracing::warn!(
                "inotify watches are used up, so each fetch compares the directories without one; \
                 raise fs.inotify.max_user_watches"
            );
        }
        match (added, path) {
            (Ok(id), _) => {
                if path.is_some() || !state.watches.contains_key(&id) {
                    state.watches.insert(id, Watch::Dir { inode, path: path.map(Box::from) });
                }
            }
            (Err(_), Some(path)) => drop(state.unwatched.insert(path.to_owned())),
            (Err(_), None) => {}
        }
    }

    /// Reports the file once, when its link count or another attribute changes.
    pub fn watch_links(&self, dir: &Handle, name: &str, inode: Inode) {
        let mut state = self.state.lock();
        if state.file_watches_left == 0 {
            return;
        }
        // Never ONESHOT: when such a file is unlinked on an overlay, all of gVisor deadlocks.
        let mask = WatchMask::ATTRIB | WatchMask::DONT_FOLLOW;
        let mask = mask | WatchMask::from_bits_retain(libc::IN_MASK_CREATE);
        let added = state.inotify.watches().add(format!("{}/{name}", dir.magic_link()), mask);
        if let Ok(descriptor) = &added {
            // gVisor ignores IN_MASK_CREATE, and returns the watch that there is.
            let id = descriptor.get_watch_descriptor_id();
            let is_new = state.watches.insert(id, Watch::File { inode }).is_none();
            state.file_watches_left -= usize::from(is_new);
        } else if added.is_err_and(|error| error.kind() == io::ErrorKind::StorageFull) {
            // Without root, commands need watches from the same allowance.
            self.files.changes.note(|marks| state.give_up_file_watches(marks));
        }
    }

    pub fn is_exhausted(&self) -> bool {
        self.state.lock().is_exhausted
    }

    /// Marks everything that has happened up to now.
    pub fn catch_up(&self) -> io::Result<()> {
        let mut state = self.state.lock();
        if state.read_events(&self.files.changes)? && state.touched.is_some() {
            rustix::io::write(&self.nudge, &1u64.to_ne_bytes())?;
        }
        for dir in std::mem::take(&mut state.unwatched) {
            self.files.changes.note(|marks| marks.mark_path(dir.into_bytes(), Mark::SUBTREE));
        }
        Ok(())
    }

    /// Keeps the kernel's queue from overflowing, and passes on what changed beneath a mount.
    pub fn run(&self, mut refresh: impl FnMut(Touched)) -> io::Result<()> {
        loop {
            let mut sources =
                [&self.readable, &self.nudge].map(|fd| PollFd::new(fd, PollFlags::IN));
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
            let _ = rustix::io::read(&self.nudge, &mut [0; 8]);
            let mut state = self.state.lock();
            state.read_events(&self.files.changes)?;
            let touched = state.touched.as_mut().map(|all| all.replace(HashSet::new()));
            drop(state);
            if let Some(touched) = touched {
                refresh(touched);
            }
            std::thread::sleep(GATHER);
        }
    }
}

impl State {
    /// Reads what is queued now, and returns whether there was anything.
    fn read_events(&mut self, changes: &Changes) -> io::Result<bool> {
        let mut buffer = [0; 32 * 1024];
        // Counted first, so that a busy command cannot keep this going.
        let queued = rustix::io::ioctl_fionread(&self.inotify)?;
        for _ in 0..queued.div_ceil(buffer.len() as u64 / 2) {
            let events = match self.inotify.read_events(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                other => other?,
            };
            changes.note(|marks| {
                for event in events {
                    let name = event.name.map(OsStrExt::as_bytes);
                    self.note(marks, event.wd.get_watch_descriptor_id(), event.mask, name);
                }
            });
        }
        Ok(queued > 0)
    }

    fn note(&mut self, marks: &mut Marks, watch: i32, event: EventMask, name: Option<&[u8]>) {
        if event.contains(EventMask::Q_OVERFLOW) {
            marks.incomplete = true;
            self.touched = self.touched.take().map(|_| None);
            return;
        }
        match self.watches.get(&watch) {
            Some(&Watch::File { inode }) => {
                marks.mark_inode(inode, 0..0);
                let _ = rustix::fs::inotify::remove_watch(&self.inotify, watch);
                self.watches.remove(&watch);
                self.file_watches_left += usize::from(!self.is_exhausted);
            }
            Some(Watch::Dir { .. }) if event.contains(EventMask::IGNORED) => {
                self.watches.remove(&watch);
            }
            Some(Watch::Dir { inode, path }) => {
                if let Some(touched) = &mut self.touched {
                    touched.take_if(|names| {
                        names.insert((*inode, name.unwrap_or_default().into()));
                        names.len() > MAX_TOUCHED
                    });
                }
                if let (Some(dir), Some(name)) = (path, name) {
                    let mark = Mark {
                        subtree: event.contains(EventMask::ISDIR) && event.intersects(NAMING),
                        content: event.intersects(WRITING),
                    };
                    marks.mark_path(path::join_bytes(dir.as_bytes(), name), mark);
                }
            }
            None => {}
        }
    }

    fn give_up_file_watches(&mut self, marks: &mut Marks) {
        self.file_watches_left = 0;
        for (id, watch) in self.watches.extract_if(|_, watch| matches!(watch, Watch::File { .. })) {
            let _ = rustix::fs::inotify::remove_watch(&self.inotify, id);
            // Its event may be in the queue.
            if let Watch::File { inode } = watch {
                marks.mark_inode(inode, 0..0);
            }
        }
    }
}
