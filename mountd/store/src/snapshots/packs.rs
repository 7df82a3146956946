//! The chunks of snapshots: who uses each, and the files that hold them.
//!
//! A snapshot does not wait for the disk. Packs are flushed soon after, and what was not flushed is
//! checked at the next start, so that no later snapshot counts on bytes that a power loss took.

use std::sync::Arc;

use ipc::workspace::{CHUNK_BYTES, Chunk, ErrorKind, Hash};
use parking_lot::Mutex;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::db::Db;
use crate::error::{Error, Result};
use crate::hashing::ZEROS;
use crate::private;
use crate::tree::{Handle, present};
use crate::version::{Content, hash};

/// A pack, and an offset in it.
pub type Place = (i64, i64);

/// Those of its chunks that take room, with their positions.
pub fn chunks_of(content: &Content) -> impl Iterator<Item = (usize, Chunk)> {
    content.chunks().enumerate().filter(|(_, chunk)| chunk.hash != *ZEROS)
}

pub fn add_user(db: &Db, content: &Content) -> Result<()> {
    let add = "INSERT INTO chunks (hash, size, users) VALUES (?, ?, 1) \
               ON CONFLICT (hash) DO UPDATE SET users = users + 1";
    chunks_of(content).try_for_each(|(_, it)| db.run(add, (it.hash.0, it.size)).map(drop))
}

pub fn drop_user(db: &Db, content: &Content) -> Result<()> {
    for (_, Chunk { hash, .. }) in chunks_of(content) {
        if db.run("DELETE FROM chunks WHERE hash = ? AND users <= 1", [hash.0])? == 0 {
            db.run("UPDATE chunks SET users = users - 1 WHERE hash = ?", [hash.0])?;
        }
    }
    Ok(())
}

pub fn is_stored(db: &Db, hash: &Hash) -> Result<bool> {
    db.value("SELECT EXISTS (SELECT 1 FROM chunks WHERE hash = ? AND pack != 0)", [hash.0])
}

pub fn record_place(db: &Db, hash: &Hash, (pack, start): Place) -> Result<()> {
    db.run("UPDATE chunks SET pack = ?, start = ? WHERE hash = ?", (pack, start, hash.0)).map(drop)
}

pub struct Packs {
    pub dir: Handle,
    /// A pack that has reached this takes no more.
    pub pack_bytes: u64,
}

impl Packs {
    fn open(&self, pack: i64) -> Result<Option<Handle>> {
        Ok(present(self.dir.open(format!("{pack}.pack"), OFlags::RDWR))?)
    }

    /// False if the chunk is not here. One that is damaged is stored again by the next snapshot
    /// that finds it in the workspace.
    pub fn read(&self, db: &Db, wanted: &Hash, buffer: &mut Vec<u8>) -> Result<bool> {
        if *wanted == *ZEROS {
            *buffer = vec![0; CHUNK_BYTES];
            return Ok(true);
        }
        let query = "SELECT pack, start, size FROM chunks WHERE hash = ? AND pack != 0";
        let Some((pack, start, size)) = db.tuples::<(i64, i64, u32)>(query, [wanted.0])?.pop()
        else {
            return Ok(false);
        };
        buffer.resize(CHUNK_BYTES.min(size as usize), 0);
        let read = self.open(pack)?.map(|file| file.read_at(buffer, start as u64)).transpose()?;
        let is_whole = read == Some(buffer.len()) && hash(buffer) == *wanted;
        if !is_whole {
            db.run("UPDATE draft SET has_lost_chunks = 1", [])?;
            record_place(db, wanted, (0, 0))?;
        }
        Ok(is_whole)
    }

    /// Makes the files agree with the database. Returns whether any chunk is lost.
    pub fn recover(&self, db: &Db) -> Result<bool> {
        let (mut buffer, mut has_lost) = (Vec::new(), false);
        for (pack, flushed) in db.tuples::<(i64, i64)>("SELECT id, flushed FROM packs", [])? {
            let size =
                self.open(pack)?.map(|file| file.stat()).transpose()?.map_or(0, |it| it.size);
            let query = "SELECT hash FROM chunks WHERE pack = ?1 AND start + size > ?2 \
                         AND ?2 < (SELECT length FROM packs WHERE id = ?1)";
            for hash in db.column(query, [pack, flushed.min(size as i64)])? {
                has_lost |= !self.read(db, &Hash(hash), &mut buffer)?;
            }
        }
        self.trim(db).map(|()| has_lost)
    }

    /// Removes what the database does not know of.
    pub fn trim(&self, db: &Db) -> Result<()> {
        for name in self.dir.list()? {
            let number = str::from_utf8(&name).ok().and_then(|name| name.strip_suffix(".pack"));
            let Some(pack) = number.and_then(|number| number.parse().ok()) else { continue };
            let length = db.column::<i64>("SELECT length FROM packs WHERE id = ?", [pack])?.pop();
            match length.zip(self.open(pack)?) {
                Some((length, file)) if file.stat()?.size > length as u64 => {
                    rustix::fs::ftruncate(file, length as u64)?;
                }
                Some(_) => {}
                None => self.dir.remove_child(&name, false)?,
            }
        }
        Ok(())
    }

    /// Gives back the room of unused chunks: at least `wanted` bytes if there are so many, and in
    /// any case that of each pack which is mostly unused.
    pub fn compact(&self, db: &Db, mut wanted: u64) -> Result<()> {
        let query = "SELECT id, length, live FROM packs WHERE live < length \
                     ORDER BY 1.0 * live / length";
        for (pack, length, live) in db.tuples::<(i64, i64, i64)>(query, [])? {
            if wanted == 0 && live > length / 2 {
                break;
            }
            let moved = db.atomically(|| self.empty(db, pack));
            if moved.is_ok() && live > 0 {
                db.shrink()?;
            }
            self.trim(db).and(moved)?;
            wanted = wanted.saturating_sub((length - live) as u64);
        }
        Ok(())
    }

    /// Moves a pack's chunks as they are. A damaged one is found when it is read.
    fn empty(&self, db: &Db, pack: i64) -> Result<()> {
        db.run("DELETE FROM packs WHERE id = ?", [pack])?;
        let (appender, mut buffer) = (Appender::new(self, db, u64::MAX)?, Vec::new());
        let (file, query) =
            (self.open(pack)?, "SELECT hash, start, size FROM chunks WHERE pack = ?");
        for (hash, start, size) in db.tuples::<([u8; 32], i64, u32)>(query, [pack])? {
            buffer.resize(CHUNK_BYTES.min(size as usize), 0);
            file.as_ref().map(|file| file.read_at(&mut buffer, start as u64)).transpose()?;
            record_place(db, &Hash(hash), appender.append(&buffer)?)?;
        }
        for pack in appender.record(db)? {
            self.flush(pack)?;
        }
        Ok(())
    }

    pub fn flush(&self, pack: i64) -> Result<()> {
        Ok(self.open(pack)?.iter().chain([&self.dir]).try_for_each(Handle::sync)?)
    }
}

/// Adds chunks to the packs, from any thread. They count once it is recorded.
pub struct Appender<'a> {
    packs: &'a Packs,
    tail: Mutex<Tail>,
}

struct Tail {
    pack: i64,
    length: u64,
    file: Option<Arc<Handle>>,
    /// The packs that it has added to, and their lengths.
    grown: Vec<(i64, u64)>,
    room: u64,
}

impl<'a> Appender<'a> {
    /// It refuses to add more than `room` bytes.
    pub fn new(packs: &'a Packs, db: &Db, room: u64) -> Result<Self> {
        let query = "SELECT seq, (SELECT length FROM packs WHERE id = seq) FROM sqlite_sequence";
        let (pack, length) = db.tuples::<(i64, Option<i64>)>(query, [])?.pop().unwrap_or_default();
        let length = length.map_or(u64::MAX, |length| length as u64);
        Ok(Self { packs, tail: Mutex::new(Tail { pack, length, file: None, grown: vec![], room }) })
    }

    pub fn append(&self, bytes: &[u8]) -> Result<Place> {
        let (mut tail, size) = (self.tail.lock(), bytes.len() as u64);
        tail.room = tail.room.checked_sub(size).ok_or_else(|| {
            let message = "no room for a snapshot: the workspace grew while it was taken";
            Error::refusal(ErrorKind::NoSpace, message.into(), None)
        })?;
        if tail.length >= self.packs.pack_bytes {
            (tail.pack, tail.length, tail.file) = (tail.pack + 1, 0, None);
        }
        let (pack, start) = (tail.pack, tail.length);
        if tail.file.is_none() {
            tail.file = Some(private::file(&self.packs.dir, format!("{pack}.pack"))?.into());
        }
        tail.length += size;
        tail.grown.pop_if(|(last, _)| *last == pack);
        tail.grown.push((pack, start + size));
        let file = tail.file.clone().ok_or(Errno::BADF)?;
        drop(tail);
        file.write_all_at(bytes, start)?;
        Ok((pack, start as i64))
    }

    /// Returns the packs that have grown since the last call.
    pub fn record(&self, db: &Db) -> Result<Vec<i64>> {
        let grown = std::mem::take(&mut self.tail.lock().grown);
        for &(pack, length) in &grown {
            // A new row has missed what the triggers count.
            let record = "INSERT INTO packs (id, length, live) VALUES (?1, ?2, \
                          (SELECT coalesce(sum(size), 0) FROM chunks WHERE pack = ?1))";
            let sizes = [pack, length as i64];
            if db.run("UPDATE packs SET length = ?2 WHERE id = ?1", sizes)? == 0 {
                db.run(record, sizes)?;
            }
        }
        Ok(grown.into_iter().map(|(pack, _)| pack).collect())
    }
}
