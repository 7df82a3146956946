//! Where new files are put together, so that each enters the tree whole, by one rename.

use ipc::config::User;
use parking_lot::Mutex;
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};

use crate::tree::{Handle, KEEP_TIME, present, time_from_ms};

/// In the tree's root, when the state directory is on another mount. It exists only while it is
/// in use, and neither the mount nor sync shows it.
pub const HIDDEN_NAME: &str = ".computerd-staging";

pub fn is_hidden(path: &str) -> bool {
    path.strip_prefix(HIDDEN_NAME).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

pub struct Staging {
    /// The state directory.
    pub state: Handle,
    parent: Handle,
    name: &'static str,
    /// How many batches there are.
    batches: Mutex<usize>,
}

impl Staging {
    pub fn new(state: Handle, tree: &Handle) -> Result<Self> {
        // The kernel compares the mounts before it looks for the name.
        let crosses_mounts =
            fs::renameat(&state, "no such file", tree, HIDDEN_NAME) == Err(Errno::XDEV);
        let (parent, name) = if crosses_mounts { (tree, HIDDEN_NAME) } else { (&state, "staging") };
        // Through the tree's handle, so that a staged file has the identity that it will keep.
        let parent = tree.adopt(rustix::io::fcntl_dupfd_cloexec(parent, 0)?);
        Ok(Self { state, parent, name, batches: Mutex::default() })
    }

    /// A batch whose files are named after `id`.
    pub fn batch(&self, id: String) -> Result<Batch<'_>> {
        let mut batches = self.batches.lock();
        let dir = match self.open_own()? {
            Some(dir) => dir,
            None => {
                // A command can put anything under the name, even another user's directory.
                let aside = format!("{}-{id}", self.name);
                present(fs::renameat(&self.parent, self.name, &self.parent, aside))?;
                self.parent.insisting(|| fs::mkdirat(&self.parent, self.name, Mode::RWXU))?;
                self.open_own()?.ok_or(Errno::EXIST)?
            }
        };
        *batches += 1;
        Ok(Batch { staging: self, dir, id, keep: false })
    }

    fn open_own(&self) -> Result<Option<Handle>> {
        let Some(dir) = present(self.parent.open_dir(self.name))? else { return Ok(None) };
        is_own(&dir)?.then(|| dir.reopen(OFlags::RDONLY | OFlags::DIRECTORY)).transpose()
    }

    /// Removes what an earlier process staged. While there are batches, that has to wait.
    pub fn clear(&self) -> Result<()> {
        let batches = self.batches.lock();
        if let Some(dir) = self.open_own()?.filter(|_| *batches == 0) {
            remove_staged(&dir, "");
            self.remove_if_hidden();
        }
        Ok(())
    }

    fn remove_if_hidden(&self) {
        if self.name == HIDDEN_NAME {
            // Fails while an interrupted push still has files here.
            let _ = self.parent.remove_child(self.name.as_bytes(), true);
        }
    }
}

fn remove_staged(dir: &Handle, prefix: &str) {
    // What stays behind is removed at the next start.
    for name in dir.list().unwrap_or_default() {
        if name.starts_with(prefix.as_bytes()) {
            let _ = dir.remove_child(&name, false);
        }
    }
}

/// Staged files, numbered by the caller. Those not moved into the tree go with the batch.
pub struct Batch<'a> {
    staging: &'a Staging,
    pub dir: Handle,
    pub id: String,
    /// Set while the index says that these files are to be applied.
    pub keep: bool,
}

impl Batch<'_> {
    pub fn name(&self, number: usize) -> String {
        format!("{}-{number}", self.id)
    }

    pub fn create_file(&self, number: usize) -> Result<Handle> {
        self.dir.create(self.name(number), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, 0o600)
    }

    pub fn create_symlink(&self, number: usize, target: &str) -> Result<Handle> {
        fs::symlinkat(target, &self.dir, self.name(number))?;
        self.dir.open(self.name(number), OFlags::PATH)
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if !self.keep {
            remove_staged(&self.dir, &self.id);
        }
        let mut batches = self.staging.batches.lock();
        *batches -= 1;
        if *batches == 0 {
            self.staging.remove_if_hidden();
        }
    }
}

/// Gives a new node to the workspace user. The owner comes first, so that a set-id mode is never
/// anyone else's.
pub fn hand_over(
    node: &Handle,
    user: &User,
    mode: Option<u32>,
    mtime_ms: Option<i64>,
) -> Result<()> {
    // Without a mount, a command can swap in a node that is someone else's.
    if !is_own(node)? {
        return Err(Errno::PERM);
    }
    node.set_owner(Some(user.uid), Some(user.gid))?;
    mode.map_or(Ok(()), |mode| node.set_mode(mode))?;
    mtime_ms.map_or(Ok(()), |ms| node.set_times(KEEP_TIME, time_from_ms(ms)))
}

fn is_own(node: &Handle) -> Result<bool> {
    Ok(node.stat()?.uid == rustix::process::geteuid().as_raw())
}
