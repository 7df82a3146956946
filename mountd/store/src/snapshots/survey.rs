//! Brings the draft up to date with the index. No file is copied.

use ipc::snapshots::Obstacle;

use super::db::{Db, OPEN};
use super::versions::{self, Draft, Omissions};
use crate::error::Result;
use crate::path;
use crate::table::{Rev, Row, Table};
use crate::tree::Handle;
use crate::txn::Txn;
use crate::version::Version;

const CACHE_TAG: &str = "CACHEDIR.TAG";
const CACHE_SIGNATURE: &[u8; 43] = b"Signature: 8a477f597d28d172789f06886806bc55";

/// How far the draft has followed the index. A new process compares every row.
#[derive(Default)]
pub struct Progress {
    pub rev: Rev,
    /// The draft may differ from their rows.
    pub strays: Vec<String>,
}

pub fn is_omitted(omissions: &Omissions, path: &str) -> bool {
    !omissions.is_empty() && path::prefixes(path).any(|prefix| omissions.contains_key(prefix))
}

/// Call it after a settle.
pub fn survey(db: &Db, txn: &Txn, progress: &Progress) -> Result<()> {
    let (draft, index, tree) = (Draft::load(db)?, &txn.index, &txn.files.tree);
    let earlier = versions::omissions(db, draft.id)?;
    let mut omitted = earlier.clone();
    omitted.retain(|dir, why| *why == Obstacle::Cache && is_cache(tree, dir));
    omitted.extend(txn.left_out.paths().map(|path| (path.to_owned(), Obstacle::NotCaptured)));

    // A new index has a new root, and knows nothing of earlier deletes.
    let (mut rev, mut lacks_deletes) = (progress.rev, index.ledger.forgotten_rev > progress.rev);
    while let page = index.after(rev)?
        && let Some(last) = page.last()
    {
        rev = last.rev;
        for row in page {
            match path::split(&row.path) {
                ("", "") => lacks_deletes = true,
                (dir, CACHE_TAG) if !dir.is_empty() && is_cache(tree, dir) => {
                    omitted.entry(dir.into()).or_insert(Obstacle::Cache);
                }
                _ if is_omitted(&omitted, &row.path) => {}
                _ => draft.set(db, &row.path, &row.version, mtime_ns(&row))?,
            }
        }
    }
    let look_again = |path: &str| match index.get(path)?.filter(|_| !is_omitted(&omitted, path)) {
        Some(row) => draft.set(db, path, &row.version, mtime_ns(&row)),
        None => draft.set(db, path, &Version::Deleted, 0),
    };
    if lacks_deletes {
        let look = |page: Vec<versions::Entry>| page.iter().try_for_each(|it| look_again(&it.path));
        versions::pages(db, "NOT INDEXED WHERE until = 1 << 62", look)?;
    }
    progress.strays.iter().try_for_each(|path| look_again(path))?;

    for (top, _) in earlier.iter().filter(|(top, why)| omitted.get(*top) != Some(why)) {
        let close = "UPDATE omissions SET until = ? WHERE until = ? AND path = ?";
        db.run(close, (draft.id, OPEN, top))?;
        index.live_below(top)?.iter().chain([top]).try_for_each(|path| look_again(path))?;
    }
    for (top, why) in omitted.iter().filter(|(top, why)| earlier.get(*top) != Some(why)) {
        let insert = "INSERT INTO omissions VALUES (?, ?, ?, ?)";
        db.run(insert, (top, draft.id, OPEN, *why == Obstacle::Cache))?;
        let query = "SELECT path FROM versions WHERE path >= ? AND path < ? AND +until = 1 << 62";
        let below = path::below(top);
        let held: Vec<String> = db.column(query, [below.start, below.end])?;
        held.iter().chain([top]).try_for_each(|path| look_again(path))?;
    }
    Ok(())
}

fn mtime_ns(row: &Row) -> i64 {
    row.stamp.map_or(row.mtime_ms.saturating_mul(1_000_000), |stamp| stamp.mtime_ns)
}

fn is_cache(tree: &Handle, dir: &str) -> bool {
    let mut start = [0; CACHE_SIGNATURE.len()];
    let tag = tree.open_file(path::join(dir, CACHE_TAG));
    tag.and_then(|(tag, _)| tag.read_at(&mut start, 0)).is_ok() && start == *CACHE_SIGNATURE
}
