//! What one operation at a time may use, inside a transaction of the index.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use crate::backend::Backend;
use crate::files::Files;
use crate::index::Index;
use crate::left_out::LeftOut;
use crate::marks::{FileMarks, Marks, Written};
use crate::recovery::Recovery;
use crate::staging::Staged;
use crate::stamp::Stamp;
use crate::table::{Rev, Row};
use crate::tree::{Inode, Stat};
use crate::version::Content;

pub struct Txn {
    pub files: Arc<Files>,
    pub(crate) backend: Arc<dyn Backend>,
    pub index: Index,
    pub recovery: Recovery,
    /// Whether the index has to survive a power loss.
    pub(crate) is_durable: bool,
    pub(crate) left_out: LeftOut,
    /// Marks that a scan has taken, until the files that they name have been read.
    pub(crate) taken: Marks,
    /// Files that have changed and have not been read, with the revs set aside for them.
    pub(crate) unread: BTreeMap<String, (Rev, Stamp)>,
    /// The staged files that an intent may name, by name.
    pub(crate) interrupted: HashMap<String, Arc<Staged>>,
    pub(crate) scanned_paths: u64,
    pub(crate) found: Option<Rev>,
}

impl Txn {
    /// The rows through this rev were there when the process started. Call it after a settle.
    pub fn found(&self) -> Rev {
        self.found.unwrap_or_default()
    }

    pub fn is_on_another_mount(&self, path: &str) -> bool {
        self.left_out.is_on_another_mount(path)
    }

    pub(crate) fn marks_of(&self, path: &str, inode: Inode) -> FileMarks {
        let mut marks = FileMarks::default();
        self.taken.describe(path, inode, &mut marks);
        self.files.changes.describe(path, inode, &mut marks);
        marks
    }

    /// What `row` says of the bytes of the file at `path`, and which chunks may have changed since.
    pub(crate) fn reusable<'a>(
        &self,
        path: &str,
        row: &'a Row,
        stat: &Stat,
    ) -> Option<(&'a Content, Written)> {
        let stamp = row.stamp.filter(|stamp| stamp.inode == stat.inode)?;
        let (content, marks) = (row.version.content()?, self.marks_of(path, stat.inode));
        let is_valid = if self.backend.sees_every_write() && !marks.incomplete {
            marks.written.is_some() || stamp.fits(stat)
        } else {
            stamp.proves_unchanged(stat) && content.size == stat.size && !marks.wrote()
        };
        is_valid.then(|| (content, marks.written.unwrap_or_default()))
    }

    /// Whether the file or symlink shows no sign of a write since `row` was recorded.
    pub(crate) fn fits(&self, row: &Row, stat: &Stat) -> bool {
        row.stamp.is_some_and(|stamp| stamp.fits(stat))
            && row.version.content().is_none_or(|content| content.size == stat.size)
            && !(self.backend.sees_every_write() && self.marks_of(&row.path, stat.inode).wrote())
    }
}

impl Drop for Txn {
    fn drop(&mut self) {
        // The next process needs them.
        self.interrupted.values().for_each(|staged| staged.give_up());
    }
}
