//! Telling by `stat` alone that a file has not changed.

use rustix::fs::Timespec;

use crate::tree::{Inode, Stat, nanoseconds};

/// What `stat` said when a version was read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub inode: Inode,
    pub mtime_ns: i64,
    /// `None` when the file was read so soon after a change that another might not move its times.
    pub ctime_ns: Option<i64>,
    pub has_other_links: bool,
}

impl Stamp {
    /// `read_since` is a moment before anything was learnt about the node.
    pub fn new(stat: &Stat, read_since: Timespec) -> Self {
        // One tick of the kernel's clock, or of a filesystem that keeps whole seconds.
        let tick_ns = if stat.ctime.tv_nsec == 0 { 2_000_000_000 } else { 20_000_000 };
        let ctime_ns = nanoseconds(stat.ctime);
        let is_settled = ctime_ns.saturating_add(tick_ns) < nanoseconds(read_since);
        // A directory's times follow its contents, which have stamps of their own.
        Self {
            inode: stat.inode,
            mtime_ns: if stat.is_dir() { 0 } else { nanoseconds(stat.mtime) },
            ctime_ns: (is_settled && !stat.is_dir()).then_some(ctime_ns),
            has_other_links: stat.is_file() && stat.links > 1,
        }
    }

    /// No sign of a write, which is weaker than [`Self::proves_unchanged`].
    pub fn fits(&self, stat: &Stat) -> bool {
        self.inode == stat.inode && self.mtime_ns == nanoseconds(stat.mtime)
    }

    pub fn proves_unchanged(&self, stat: &Stat) -> bool {
        self.fits(stat) && self.ctime_ns == Some(nanoseconds(stat.ctime))
    }
}
