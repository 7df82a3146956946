//! The part of the store that a backend works with. It is ready before the index is.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use ipc::ignore::Matcher;

use crate::error::{Context, Result};
use crate::marks::Changes;
use crate::objects::Objects;
use crate::private;
use crate::staging::{self, Staging};
use crate::tree::{Handle, Inode};
use crate::writers::Writers;

pub struct Files {
    pub tree: Handle,
    pub ignore: Matcher,
    pub changes: Changes,
    pub objects: Objects,
    pub staging: Arc<Staging>,
    pub(crate) state: Handle,
    pub(crate) writers: Writers,
}

impl Files {
    pub fn open(tree: OwnedFd, state_dir: &Path, ignore: Matcher) -> Result<Self> {
        let tree = Handle::root(tree)?;
        tree.open_dir("").context(|| "cannot enter the workspace")?;
        let state = std::fs::File::open(state_dir).context(|| format!("cannot open {state_dir:?}"));
        let state = Handle::root(state?.into())?;
        let journal = private::file(&state, "lifted-modes");
        // On a full disk, serving matters more.
        let _ = journal.map(|journal| tree.undo_and_record_lifts(journal));
        let staging = Staging::new(&state, &tree)?;
        let objects = Objects::new(state.open_dir("")?, staging.clone());
        let writers = Writers::new(state.open_dir("")?);
        Ok(Self { tree, ignore, changes: Changes::unknown(), objects, staging, state, writers })
    }

    pub fn is_ignored(&self, path: &str) -> bool {
        staging::is_hidden(path) || self.ignore.is_ignored(path)
    }

    /// Whether held chunks are in the way of a write.
    pub fn must_save(&self, inode: Inode, bytes: &Range<u64>) -> bool {
        !self.objects.in_the_way(inode, bytes).is_empty()
    }

    /// Call before changing `bytes` of a file. A chunk that is pinned later is not trusted.
    pub fn begin_write(self: &Arc<Self>, inode: Inode, bytes: Range<u64>) -> Writing {
        self.changes.begin_write(inode, bytes.clone());
        Writing { files: self.clone(), inode, bytes: Some(bytes) }
    }
}

/// A write in progress. Ending or dropping it marks the write.
pub struct Writing {
    files: Arc<Files>,
    inode: Inode,
    bytes: Option<Range<u64>>,
}

impl Writing {
    /// Copies the held chunks that are in the way, which may take seconds.
    pub fn save(&self) {
        self.bytes.iter().for_each(|bytes| self.files.objects.save(self.inode, bytes));
    }

    /// Returns whether the file was unmarked until now, so that its path needs a mark.
    pub fn end(&mut self) -> bool {
        self.bytes.take().is_some_and(|bytes| self.files.changes.end_write(self.inode, bytes))
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        self.end();
    }
}
