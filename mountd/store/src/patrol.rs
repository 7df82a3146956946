//! Looks, a little at a time, for writes of which the backend gets no sign.

use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use crate::error::Result;
use crate::marks::Mark;
use crate::store::Store;
use crate::table::RowId;
use crate::tree::nanoseconds;

#[derive(Default)]
pub struct Patrol {
    /// The last row looked at, during a round.
    after: Option<RowId>,
}

impl Patrol {
    /// Marks the files whose times are not the index's, for about `duration`.
    pub fn go_on(&mut self, store: &Store, duration: Duration) -> Result<()> {
        let began = Instant::now();
        self.after = self.after.or_else(|| store.backend.wants_patrol().then_some(RowId(0)));
        while let Some(after) = self.after.filter(|_| began.elapsed() < duration) {
            let rows = store.transact(|txn| txn.index.rows_after(after))?;
            self.after = rows.last().and_then(|row| row.id);
            for row in rows.into_iter().filter(|row| row.version.content().is_some()) {
                let stat = store.files.tree.open(&row.path, OFlags::PATH).and_then(|it| it.stat());
                if let Some((stamp, stat)) = row.stamp.zip(stat.ok())
                    && !(stamp.fits(&stat)
                        && stamp.ctime_ns.is_none_or(|ctime| ctime == nanoseconds(stat.ctime)))
                {
                    store.files.changes.note(|marks| marks.mark_path(row.path.into(), Mark::ENTRY));
                }
            }
        }
        Ok(())
    }
}
