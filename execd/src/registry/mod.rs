//! Finds jobs by id, for all keepers at once.
//!
//! A job is a [`Record`] and a way to its keeper. The keeper locks the record for as long as the job
//! has a process, so a free lock on one that says it is held means that the keeper was killed. A
//! lock on the directory orders the rest.

mod budget;
mod ledger;
mod medium;

use std::cell::Cell;
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use ipc::jobs::{Exit, Figures, MAX_NAME_BYTES, Outcome, Usage};

use self::budget::Budget;
use self::ledger::Ledger;
pub use self::medium::Shelf;
use self::medium::{Disk, Key, Medium};
use crate::door::{Address, Door};
use crate::log::{Extent, Log};
use crate::record::{Header, Record};
use crate::{audit, identity};

/// Time for the followers of a killed keeper to ask again.
const MIN_LOST_RETENTION: Duration = Duration::from_secs(10);

pub struct Registry<'a> {
    directory: File,
    shelf: &'a Shelf,
    ledger: Ledger,
    budget: Budget,
    is_crowded: Cell<bool>,
}

/// A record, and the way to its keeper if it is held.
pub type Found = (Record, Option<Address>);

impl<'a> Registry<'a> {
    /// A lock belongs to an open file, so each process opens its own.
    pub fn open(shelf: &'a Shelf, total_bytes: Option<u64>) -> io::Result<Self> {
        let directory = File::open(".")?;
        let budget = Budget::new(total_bytes, &directory)?;
        let (ledger, is_crowded) = Default::default();
        Ok(Self { directory, shelf, ledger, budget, is_crowded })
    }

    /// Takes the id for a new job, in place of one that has ended. `None` if that is still running.
    pub fn claim(&self, header: Header) -> io::Result<Option<(Record, Door)>> {
        self.locked(|| {
            match self.load(&Key::of(&header.id))? {
                Some(earlier) if earlier.header.exit.is_none() => return Ok(None),
                Some(mut earlier) => self.free_id(&mut earlier)?,
                None => {}
            }
            if self.disk_has_room()? {
                match self.create(false, &header, Extent::default()) {
                    Err(error) if is_full(&error) => {}
                    created => return created.map(Some),
                }
            }
            // The command may be the one that frees space.
            self.create(true, &header, Extent::default()).map(Some)
        })
    }

    /// For the keeper of a running job.
    pub fn save(&self, record: &Record) -> io::Result<()> {
        self.locked(|| record.save_header())
    }

    /// Records the exit, and frees the id. The record stays held if the job `has_leftovers`.
    pub fn end(
        &self,
        record: &mut Record,
        door: &mut Door,
        exit: &Exit,
        has_leftovers: bool,
    ) -> io::Result<()> {
        record.header.exit = Some(exit.clone());
        record.header.ended_at = Some(SystemTime::now());
        record.header.is_held = has_leftovers;
        self.locked(|| {
            if record.save_header().is_err() && !record.is_in_memory {
                // A file system that copies on write needs room even to overwrite.
                let (mut moved, new_door) =
                    self.create(true, &record.header, record.log.extent())?;
                moved.log.discard()?;
                *door = new_door;
                self.remove(&std::mem::replace(record, moved))?;
            }
            self.settle(record, Some(exit))
        })
    }

    /// For the keeper of an ended job whose last process has gone.
    pub fn release(&self, record: &mut Record) -> io::Result<()> {
        record.header.is_held = false;
        let released = self.locked(|| {
            if let Some(mut current) = self.reload(record)? {
                current.header.is_held = false;
                current.save_header()?;
                self.settle(&current, None)?;
            }
            Ok(())
        });
        record.log.file().unlock().and(released)
    }

    pub fn find(&self, id: &str) -> io::Result<Option<Found>> {
        self.find_key(&Key::of(id))
    }

    pub fn all(&self) -> io::Result<impl Iterator<Item = io::Result<Found>>> {
        let keys = [Disk.keys()?, self.locked(|| self.shelf.keys())?].concat();
        Ok(keys.into_iter().filter_map(|key| self.find_key(&key).transpose()))
    }

    pub fn figures(&self) -> io::Result<Figures> {
        match self.locked(|| self.ledger.read()) {
            Err(error) if is_full(&error) => Ok(Figures::default()),
            sums => Ok(sums?.figures),
        }
    }

    /// Frees the record's id, unless that has passed to another job.
    pub fn forget(&self, record: &mut Record) -> io::Result<()> {
        self.locked(|| {
            let Some(mut current) = self.reload(record)? else { return Ok(()) };
            self.free_id(&mut current)?;
            record.header = current.header;
            Ok(())
        })
    }

    fn find_key(&self, key: &Key) -> io::Result<Option<Found>> {
        self.locked(|| {
            let Some(record) = self.load(key)? else { return Ok(None) };
            let address = || self.medium(record.is_in_memory).address(key);
            let address = record.header.is_held.then(address).transpose()?;
            Ok(Some((record, address)))
        })
    }

    fn locked<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.directory.lock()?;
        let result = work();
        self.directory.unlock()?;
        result
    }
}

/// These need the lock.
impl Registry<'_> {
    fn medium(&self, is_in_memory: bool) -> &dyn Medium {
        if is_in_memory { self.shelf } else { &Disk }
    }

    fn create(
        &self,
        is_in_memory: bool,
        header: &Header,
        extent: Extent,
    ) -> io::Result<(Record, Door)> {
        if is_in_memory {
            self.make_room_on_shelf()?;
        }
        let (medium, key) = (self.medium(is_in_memory), Key::of(&header.id));
        let created = medium.create(&key).and_then(|(file, door)| {
            file.lock()?;
            let log = Log::new(file, header.cap, extent);
            let record = Record { header: header.clone(), log, is_in_memory };
            record.save_header().map(|()| (record, door))
        });
        created.inspect_err(|_| drop(medium.remove(&key)))
    }

    fn load(&self, key: &Key) -> io::Result<Option<Record>> {
        match self.load_from(false, key)? {
            None => self.load_from(true, key),
            on_disk => Ok(on_disk),
        }
    }

    /// Removes the record instead if it has expired, or has no header.
    fn load_from(&self, is_in_memory: bool, key: &Key) -> io::Result<Option<Record>> {
        let medium = self.medium(is_in_memory);
        let Some(file) = medium.open(key)? else { return Ok(None) };
        let Some(mut record) = Record::read(file, is_in_memory) else {
            return medium.remove(key).map(|()| None);
        };
        if record.header.is_held && !is_locked(record.log.file())? {
            self.take_over(&mut record)?;
        } else if has_expired(&record) {
            self.remove(&record)?;
        }
        Ok(Some(record).filter(|record| !has_expired(record)))
    }

    /// The record as it is now, since others may change that of an ended job. `None` if it is gone.
    fn reload(&self, record: &Record) -> io::Result<Option<Record>> {
        let Some(header) = Header::read(record.log.file()) else { return Ok(None) };
        let current = self.load_from(record.is_in_memory, &Key::of(&header.id))?;
        let inode = |record: &Record| record.log.file().metadata().map(|file| file.ino()).ok();
        Ok(current.filter(|current| inode(current) == inode(record)))
    }

    /// Ends a job whose keeper was killed. Nothing would read its output or time it out.
    fn take_over(&self, record: &mut Record) -> io::Result<()> {
        let header = &mut record.header;
        let processes = header.mark.kill_bearers();
        let wall = header.started_at.elapsed().unwrap_or_default();
        let usage = Usage { wall, ..Usage::default() };
        let lost = header.exit.is_none().then_some(Exit {
            outcome: Outcome::Lost,
            cause: None,
            usage,
            changes: None,
        });
        if let Some(exit) = lost.clone() {
            (header.exit, header.ended_at) = (Some(exit), Some(SystemTime::now()));
            header.retention = header.retention.max(MIN_LOST_RETENTION);
        }
        header.is_held = false;
        if record.save_header().is_err() {
            // Whoever looks next comes to the same result.
            return Ok(());
        }
        tracing::warn!(id = record.header.id, processes, "killed a job that had lost its keeper");
        lost.as_ref().inspect(|exit| audit::ended(&record.header, exit));
        self.settle(record, lost.as_ref())
    }

    /// Counts an `exit` that is new, and leaves a record that is no longer held to expire.
    fn settle(&self, record: &Record, exit: Option<&Exit>) -> io::Result<()> {
        let is_waiting = !record.header.is_held && !record.is_in_memory;
        // Figures are not worth failing for, and the sums that matter are mended when they are used.
        let _ = self.ledger.update(|sums| {
            if let Some(exit) = exit {
                sums.count(exit);
                sums.discardable_bytes += record.log.extent().growth();
            }
            sums.waiting += u64::from(is_waiting);
            self.note_waiting(sums.waiting);
        });
        if has_expired(record) { self.remove(record) } else { stamp(record) }
    }

    /// A job that still has processes must stay within reach, so it becomes `ID~PID`.
    fn free_id(&self, record: &mut Record) -> io::Result<()> {
        if !record.header.is_held {
            return self.remove(record);
        }
        let Header { id, pid, .. } = &record.header;
        let stem = &id[..id.floor_char_boundary(MAX_NAME_BYTES - 32)];
        let mut number = pid.unwrap_or_default();
        let new_id = loop {
            let candidate = format!("{stem}~{number}");
            if self.load(&Key::of(&candidate))?.is_none() {
                break candidate;
            }
            number += 1;
        };
        self.medium(record.is_in_memory).rename(&Key::of(id), &Key::of(&new_id))?;
        tracing::info!(id, new_id, "job renamed, since its processes outlive its id");
        (record.header.id, record.header.retention) = (new_id, Duration::ZERO);
        record.save_header()
    }

    fn remove(&self, record: &Record) -> io::Result<()> {
        self.medium(record.is_in_memory).remove(&Key::of(&record.header.id))?;
        if !record.is_in_memory {
            let _ = self.ledger.update(|sums| {
                sums.give_back(record.log.extent().growth());
                sums.waiting = sums.waiting.saturating_sub(1);
            });
        }
        Ok(())
    }
}

/// Sets the file's time to when it expires, if that is known.
fn stamp(record: &Record) -> io::Result<()> {
    let (Some(expiry), file) = (record.header.expires_at(), record.log.file()) else {
        return Ok(());
    };
    match identity::as_owner(|| file.set_modified(expiry)) {
        // No thread was to be had. The record is then only looked at sooner.
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(()),
        stamped => stamped,
    }
}

fn has_expired(record: &Record) -> bool {
    record.header.expires_at().is_some_and(|expiry| expiry <= SystemTime::now())
}

fn is_locked(file: &File) -> io::Result<bool> {
    match file.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}
