//! Where new files are put together, so that each enters the tree whole, by one rename.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::tree::{Handle, now, present};

/// In the tree's root, when the state directory is on another mount. It exists only while it is
/// in use, and neither the mount nor sync shows it.
pub const HIDDEN_NAME: &str = ".computerd-staging";

pub fn is_hidden(path: &str) -> bool {
    path.strip_prefix(HIDDEN_NAME).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A file name that no other has had. Later names sort after earlier ones.
pub fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let (now, count) = (now(), COUNT.fetch_add(1, Ordering::Relaxed) % 0x1_0000);
    format!("{}.{:09}-{count:04x}", now.tv_sec, now.tv_nsec)
}

pub struct Staging {
    parent: Handle,
    name: &'static str,
    area: Mutex<Weak<Area>>,
}

/// The staging directory, for as long as anything is in it.
struct Area {
    staging: Arc<Staging>,
    dir: Handle,
}

/// A staged file, symlink or tree. It is removed when dropped, unless it has been given up.
pub struct Staged {
    area: Arc<Area>,
    pub(crate) name: String,
    is_given_up: AtomicBool,
}

impl Staging {
    pub(crate) fn new(state: &Handle, tree: &Handle) -> Result<Arc<Self>> {
        // The kernel compares the mounts before it looks for the name.
        let crosses_mounts =
            fs::renameat(state, "no such file", tree, HIDDEN_NAME) == Err(Errno::XDEV);
        let (parent, name) = if crosses_mounts { (tree, HIDDEN_NAME) } else { (state, "staging") };
        // Through the tree's handle, so that a staged file has the identity that it will keep.
        let parent = tree.adopt(rustix::io::fcntl_dupfd_cloexec(parent, 0)?);
        Ok(Arc::new(Self { parent, name, area: Mutex::default() }))
    }

    pub fn create_file(self: &Arc<Self>, prefix: &str) -> Result<(Staged, Handle)> {
        let staged = self.adopt(format!("{prefix}{}", unique_name()))?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
        let file = staged.dir().create(&staged.name, flags, 0o600)?;
        Ok((staged, file))
    }

    pub fn create_symlink(self: &Arc<Self>, target: &str) -> Result<(Staged, Handle)> {
        let staged = self.adopt(unique_name())?;
        fs::symlinkat(target, staged.dir(), &staged.name)?;
        let link = staged.dir().open(&staged.name, OFlags::PATH)?;
        Ok((staged, link))
    }

    /// Every directory in it must stay open to its owner, so that it can be moved and removed.
    pub fn create_dir(self: &Arc<Self>) -> Result<(Staged, Handle)> {
        let staged = self.adopt(unique_name())?;
        fs::mkdirat(staged.dir(), &staged.name, Mode::RWXU)?;
        let dir = staged.dir().open_dir(&staged.name)?;
        Ok((staged, dir))
    }

    /// What an earlier process staged. Call it before anything else is.
    pub(crate) fn leftovers(self: &Arc<Self>) -> Result<Vec<Staged>> {
        if self.open_own()?.is_none() {
            return Ok(Vec::new());
        }
        let area = self.area()?;
        let names =
            area.dir.list()?.into_iter().filter_map(|name| String::from_utf8(name.into()).ok());
        names.map(|name| self.adopt(name)).collect()
    }

    fn adopt(self: &Arc<Self>, name: String) -> Result<Staged> {
        Ok(Staged { area: self.area()?, name, is_given_up: false.into() })
    }

    fn area(self: &Arc<Self>) -> Result<Arc<Area>> {
        let mut current = self.area.lock();
        if let Some(area) = current.upgrade() {
            return Ok(area);
        }
        let dir = match self.open_own()? {
            Some(dir) => dir,
            None => {
                // A command can put anything under the name, even another user's directory.
                let aside = format!("{}-{}", self.name, unique_name());
                present(fs::renameat(&self.parent, self.name, &self.parent, aside))?;
                self.parent
                    .with_mode_lifted(|| fs::mkdirat(&self.parent, self.name, Mode::RWXU))?;
                self.open_own()?.ok_or(Errno::EXIST)?
            }
        };
        let area = Arc::new(Area { staging: self.clone(), dir });
        *current = Arc::downgrade(&area);
        Ok(area)
    }

    fn open_own(&self) -> Result<Option<Handle>> {
        let Some(dir) = present(self.parent.open_dir(self.name))? else { return Ok(None) };
        let stat = dir.stat()?;
        let is_usable = stat.is_own() && stat.mode & 0o777 == 0o700;
        is_usable.then(|| dir.reopen(OFlags::RDONLY | OFlags::DIRECTORY)).transpose()
    }
}

impl Drop for Area {
    fn drop(&mut self) {
        let Staging { parent, name, area } = &*self.staging;
        let current = area.lock();
        if *name == HIDDEN_NAME && current.strong_count() == 0 {
            // Fails while an interrupted push still has files here.
            let _ = parent.remove_child(name.as_bytes(), true);
        }
    }
}

impl Staged {
    pub(crate) fn dir(&self) -> &Handle {
        &self.area.dir
    }

    /// It is in the tree now, or the index says that it is to be.
    pub(crate) fn give_up(&self) {
        self.is_given_up.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_given_up(&self) -> bool {
        self.is_given_up.load(Ordering::Relaxed)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        // What stays behind is removed at the next start.
        if !self.is_given_up()
            && self.dir().remove_child(self.name.as_bytes(), false) == Err(Errno::ISDIR)
        {
            let _ = std::fs::remove_dir_all(format!("{}/{}", self.dir().magic_link(), self.name));
        }
    }
}
