//! How much disk snapshots may use, and which of them go to make room.

use ipc::workspace::ErrorKind;

use super::db::{Db, Id};
use super::packs::Packs;
use super::{capture, versions};
use crate::error::{Error, Result};
use crate::tree::Handle;

const MAX_SNAPSHOTS: i64 = 10_000;

#[derive(Clone, Copy)]
pub struct Budget {
    pub max_bytes: u64,
}

impl Budget {
    /// `dir` is on the filesystem that holds the snapshots.
    pub fn new(given: Option<u64>, dir: &Handle) -> Result<Self> {
        // A filesystem that reports no total has no fixed limit.
        let usual = |total| if total == 0 { 10 << 30 } else { total / 5 };
        Ok(Self { max_bytes: given.unwrap_or(usual(disk(dir)?.0)) })
    }

    pub fn pack_bytes(self) -> u64 {
        (self.max_bytes / 32).min(32 << 20)
    }

    pub fn log_bytes(self) -> u64 {
        (self.max_bytes / 32).clamp(16 << 10, 4 << 20)
    }

    /// Makes room for the draft's missing chunks, and returns how many bytes may be added. If that
    /// cannot be done, no snapshot goes. Those in `spared` never do.
    pub fn make_room(self, db: &Db, packs: &Packs, spared: &[Id]) -> Result<u64> {
        let (total, free) = disk(&packs.dir)?;
        let on_disk =
            if total == 0 { u64::MAX } else { free.saturating_sub((total / 20).min(1 << 30)) };
        let length = || db.bytes("SELECT sum(length) FROM packs");
        let by_disk = on_disk.saturating_add(length()?);
        // The rest is for the log, and for a pack that is being compacted.
        let usable = self.max_bytes.saturating_sub(self.log_bytes() + self.pack_bytes());
        let (limit, missing, has_dropped) = db.atomically(|| {
            capture::count_chunks(db)?;
            let missing = db.bytes("SELECT sum(size) FROM chunks WHERE pack = 0")?;
            let mut has_dropped = false;
            loop {
                let by_budget = usable.saturating_sub(db.size_bytes()?);
                let needed = db.bytes("SELECT sum(live) FROM packs")? + missing;
                let is_crowded =
                    db.value::<i64>("SELECT count(*) FROM snapshots", [])? >= MAX_SNAPSHOTS;
                if needed < by_budget && needed <= by_disk && !is_crowded {
                    return Ok((by_budget.min(by_disk), missing, has_dropped));
                }
                let Some(id) = first_to_go(db, spared)? else {
                    let (missing, max) = (mebibytes(missing), mebibytes(self.max_bytes));
                    let cause = match () {
                        () if is_crowded => format!("{MAX_SNAPSHOTS} are kept, which is the limit"),
                        () if needed > by_disk => {
                            format!("it needs {missing} more, and the disk is too full for that")
                        }
                        () => format!(
                            "it needs {missing} more, and SNAPSHOT_MAX_BYTES allows {max} in all; \
                             delete named snapshots or large files, or raise it"
                        ),
                    };
                    let message = format!("no room for a snapshot: {cause}");
                    return Err(Error::refusal(ErrorKind::NoSpace, message, None));
                };
                versions::drop_snapshot(db, id)?;
                has_dropped = true;
            }
        })?;
        let excess = (length()? + missing).saturating_sub(limit);
        if has_dropped || excess > 0 {
            packs.compact(db, excess)?;
        }
        Ok(limit.saturating_sub(length()?))
    }
}

/// Automatic snapshots, and then others without a name. A running job keeps its own.
fn first_to_go(db: &Db, spared: &[Id]) -> Result<Option<Id>> {
    let query = "SELECT id FROM snapshots WHERE name IS NULL AND (occasion = 0) = ? \
                 AND id NOT IN (SELECT before FROM runs WHERE is_running) ORDER BY id LIMIT ?";
    let oldest = |was_asked_for| db.column(query, (was_asked_for, spared.len() as i64 + 1));
    let free = |ids: Vec<Id>| ids.into_iter().find(|id| !spared.contains(id));
    free(oldest(false)?).map_or_else(|| oldest(true).map(free), |id| Ok(Some(id)))
}

/// Its size, and how much of that is free.
fn disk(dir: &Handle) -> Result<(u64, u64)> {
    let room = rustix::fs::fstatvfs(dir)?;
    Ok((room.f_blocks * room.f_frsize, room.f_bavail * room.f_frsize))
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}
