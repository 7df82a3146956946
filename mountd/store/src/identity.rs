//! Whether an index describes this tree. If it does not, what is missing here was never deleted.

use rustix::fs::{FileType, OFlags};

use crate::error::Result;
use crate::index::Index;
use crate::table::{Rev, Table};
use crate::tree::{Handle, is_absent};
use crate::version::Version;

pub fn of(tree: &Handle) -> Result<String> {
    let root = tree.stat()?;
    // Not the device: its number changes between boots.
    Ok(format!("{}:{}.{}", root.inode.0, root.born.tv_sec, root.born.tv_nsec))
}

pub fn describes(index: &Index, tree: &Handle) -> Result<bool> {
    if index.ledger.tree != of(tree)? {
        return is_copy(index, tree);
    }
    // Where nothing at the top level is left, the files are more likely elsewhere than deleted.
    for name in tree.list()? {
        let row = str::from_utf8(&name).map_or(Ok(None), |name| index.get(name))?;
        if row.is_some_and(|row| !row.version.is_deleted()) {
            return Ok(true);
        }
    }
    Ok(index.ledger.live_entries == 0)
}

/// A copy lacks nothing and has kept its times, so a file is as indexed or newer. What lies beneath
/// a volume that was not attached lacks something, is older, or is all new.
fn is_copy(index: &Index, tree: &Handle) -> Result<bool> {
    let (mut rev, mut same, mut newer) = (Rev::START, 0, 0);
    while let page = index.after(rev)?
        && let Some(last) = page.last()
    {
        rev = last.rev;
        for row in page.iter().filter(|row| !row.version.is_deleted()) {
            let stat = match tree.reach(&row.path, OFlags::PATH).and_then(|node| node.stat()) {
                Err(errno) if is_absent(errno) => return Ok(false),
                Err(_) => continue,
                Ok(stat) => stat,
            };
            // Some archives keep whole seconds.
            let seconds = row.stamp.map(|stamp| stamp.mtime_ns.div_euclid(1_000_000_000));
            match (&row.version, stat.kind) {
                (Version::Dir { .. }, FileType::Directory) => {}
                (Version::Symlink { .. }, FileType::Symlink) => {}
                (Version::File { .. }, FileType::RegularFile)
                    if seconds <= Some(stat.mtime.tv_sec) =>
                {
                    *if seconds == Some(stat.mtime.tv_sec) { &mut same } else { &mut newer } += 1;
                }
                _ => return Ok(false),
            }
        }
    }
    Ok(same > 0 || newer == 0)
}
