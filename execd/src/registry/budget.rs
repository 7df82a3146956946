//! Keeps all records together within their share of the disk.
//!
//! One rule shares it out: a ring may grow only while it stays smaller than what is left, of the
//! budget and of the disk. So floods level off, and there is always room for a newcomer. Ended jobs
//! give up their output before a running one is refused.

use std::fs::File;
use std::io;
use std::time::SystemTime;

use super::Registry;
use super::medium::{Disk, Key, Medium, Shelf};
use crate::log::{Extent, Growth};
use crate::record::Record;

/// With less than this free, a new record goes to memory.
const MIN_FREE_BYTES: u64 = 1 << 20;
const MAX_RING_IN_MEMORY_BYTES: u64 = 512 << 10;
/// For a file system that does not tell its size.
const USUAL_BUDGET_BYTES: u64 = 1 << 30;
/// Discarding a log of this size gains little, so together these may keep a quarter of the budget.
const SMALL_LOG_BYTES: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub struct Budget {
    output_bytes: u64,
    ended_jobs: u64,
}

impl Budget {
    /// By default, a tenth of the file system. A quarter of it is for the blocks of headers.
    pub fn new(total_bytes: Option<u64>, directory: &File) -> io::Result<Self> {
        let disk = rustix::fs::fstatvfs(directory)?;
        let tenth = Some(disk.f_blocks.saturating_mul(disk.f_frsize) / 10).filter(|&n| n > 0);
        let total = total_bytes.or(tenth).unwrap_or(USUAL_BUDGET_BYTES);
        let ended_jobs = (total / 4 / 4096).clamp(64, 16_384);
        Ok(Self { output_bytes: total.saturating_sub(ended_jobs * 4096), ended_jobs })
    }
}

impl Registry<'_> {
    /// Whether one of the record's rings may grow. If so, the room is counted as taken.
    pub fn grant(&self, is_in_memory: bool, growth: Growth) -> bool {
        if is_in_memory {
            return growth.to <= MAX_RING_IN_MEMORY_BYTES;
        }
        let granted = self.locked(|| {
            let wanted = growth.to - growth.from;
            let fits = self.room()? >= growth.to || self.make_room(growth.to)?;
            if fits {
                self.ledger.update(|sums| sums.figures.log_bytes += wanted)?;
            }
            Ok(fits)
        });
        granted.unwrap_or(false)
    }

    /// Forgets the jobs that have expired, or are too many, and finds those that lost their keeper.
    pub fn sweep(&self) -> io::Result<()> {
        self.is_crowded.set(false);
        let mut waiting = Vec::new();
        for key in Disk.keys()? {
            // The time of a file that only waits is when it expires, so it need not be opened.
            match Disk.modified(&key) {
                Ok(expiry) if expiry > SystemTime::now() => waiting.push((expiry, key)),
                _ => drop(self.locked(|| self.load_from(false, &key))?),
            }
        }
        self.locked(|| {
            // This mends the sums, should a keeper or the machine have died while they changed.
            let is_empty = waiting.is_empty() && Disk.keys()?.is_empty();
            let _ = self.ledger.update(|sums| {
                sums.waiting = waiting.len() as u64;
                sums.give_back(if is_empty { u64::MAX } else { 0 });
            });
            self.shelf.keys()?.iter().try_for_each(|key| self.load_from(true, key).map(drop))
        })?;
        let most = self.budget.ended_jobs as usize;
        if waiting.len() > most {
            // Down to three quarters, so that this is not done for every job.
            waiting.sort_by_key(|(expiry, _)| *expiry);
            for (_, key) in &waiting[..waiting.len() - most * 3 / 4] {
                self.locked(|| match self.load_from(false, key)? {
                    Some(record) if !record.header.is_held => self.remove(&record),
                    _ => Ok(()),
                })?;
            }
        }
        Ok(())
    }

    /// For a keeper that has finished with a job.
    pub fn sweep_if_crowded(&self) -> io::Result<()> {
        if self.is_crowded.get() { self.sweep() } else { Ok(()) }
    }

    pub(super) fn note_waiting(&self, count: u64) {
        self.is_crowded.set(count > self.budget.ended_jobs);
    }

    pub(super) fn disk_has_room(&self) -> io::Result<bool> {
        Ok(self.free_bytes()? >= MIN_FREE_BYTES)
    }

    /// Forgets the job in memory that ended first, if another would not fit.
    pub(super) fn make_room_on_shelf(&self) -> io::Result<()> {
        let keys = self.shelf.keys()?;
        if keys.len() < Shelf::MAX_RECORDS {
            return Ok(());
        }
        let records = keys.iter().flat_map(|key| self.load_from(true, key)).flatten();
        let (held, ended): (Vec<Record>, _) = records.partition(|record| record.header.is_held);
        match ended.iter().min_by_key(|record| record.header.ended_at) {
            Some(first) => self.remove(first),
            None if held.len() < Shelf::MAX_RECORDS => Ok(()),
            None => Err(io::Error::new(
                io::ErrorKind::ResourceBusy,
                format!(
                    "the disk is full, and {} jobs that started since are still running",
                    held.len()
                ),
            )),
        }
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let disk = rustix::fs::fstatvfs(&self.directory)?;
        Ok(if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail.saturating_mul(disk.f_frsize) })
    }

    fn room(&self) -> io::Result<u64> {
        let used = self.ledger.read()?.figures.log_bytes;
        Ok(self.budget.output_bytes.saturating_sub(used).min(self.free_bytes()? / 2))
    }

    /// Discards the output of ended jobs, oldest first. Returns whether `bytes` are left then.
    fn make_room(&self, bytes: u64) -> io::Result<bool> {
        if self.room()? + self.ledger.read()?.discardable_bytes < bytes {
            return Ok(false);
        }
        let mut logs: Vec<(u64, SystemTime, Key)> = Vec::new();
        for key in Disk.keys()? {
            let Some(file) = Disk.open(&key)? else { continue };
            logs.push((Extent::read(&file)?.growth(), file.metadata()?.modified()?, key));
        }
        self.ledger.update(|sums| sums.figures.log_bytes = logs.iter().map(|log| log.0).sum())?;
        logs.retain(|(size, ..)| *size > 0);
        logs.sort_by_key(|(size, time, _)| (*size <= SMALL_LOG_BYTES, *time));
        // Some more than is needed, so that searches are rare.
        let plenty = bytes + self.budget.output_bytes / 16;
        let mut small: u64 = logs.iter().map(|log| log.0).filter(|&n| n <= SMALL_LOG_BYTES).sum();
        for (size, _, key) in logs {
            let is_small = size <= SMALL_LOG_BYTES;
            if self.room()? >= plenty {
                return Ok(true);
            } else if is_small && small <= self.budget.output_bytes / 4 {
                break;
            }
            if let Some(mut record) = self.load_from(false, &key)?
                && record.header.exit.is_some()
            {
                record.log.discard()?;
                super::stamp(&record)?;
                small -= if is_small { size } else { 0 };
                self.ledger.update(|sums| sums.give_back(size))?;
            }
        }
        self.ledger.update(|sums| sums.discardable_bytes = 0)?;
        Ok(self.room()? >= bytes)
    }
}
