//! Writing, in GNU's format, with pax records for the times that it cannot hold.

use std::io::{self, Read, Write};

use tar::{EntryType, Header};

use crate::entry::{Entry, FAILURE, Kind};

const BLOCK: usize = 512;
const PIECE_BYTES: usize = 256 << 10;

/// Unlike `tar::Builder`, it ends the archive only when told to, so one that fails never looks whole.
pub struct Writer<W> {
    out: W,
    buffer: Box<[u8]>,
    filled: usize,
}

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self { out, buffer: vec![0; PIECE_BYTES].into(), filled: 0 }
    }

    /// `content` is read only for a file.
    pub fn add(&mut self, entry: &Entry, content: impl Read) -> io::Result<()> {
        let (kind, size, target) = match &entry.kind {
            Kind::File { size } => (EntryType::Regular, *size, &[][..]),
            Kind::Dir => (EntryType::Directory, 0, &[][..]),
            Kind::Symlink { target } => (EntryType::Symlink, 0, &target[..]),
            Kind::HardLink { target } => (EntryType::Link, 0, &target[..]),
            Kind::Special => (EntryType::Fifo, 0, &[][..]),
        };
        let ms = entry.mtime_ms;
        if ms < 0 || ms % 1000 != 0 {
            let (sign, ms) = (if ms < 0 { "-" } else { "" }, ms.unsigned_abs());
            self.record(
                EntryType::XHeader,
                &format!("mtime={sign}{}.{:03}", ms / 1000, ms % 1000),
            )?;
        }
        let mut header = header(kind, size);
        header.set_mode(entry.mode);
        header.set_mtime(ms.max(0) as u64 / 1000);
        let path = if entry.path.is_empty() { b"." } else { &entry.path[..] };
        let path = [path, if kind.is_dir() { b"/" } else { b"" }].concat();
        self.name(&mut header.as_old_mut().name, &path, EntryType::GNULongName)?;
        self.name(&mut header.as_old_mut().linkname, target, EntryType::GNULongLink)?;
        self.member(header, size, content)
    }

    pub fn finish(mut self) -> io::Result<W> {
        self.copy(2 * BLOCK as u64, io::repeat(0))?;
        self.flush().map(|()| self.out)
    }

    /// Stops between two entries, and tells the reader why.
    pub fn fail(mut self, cause: &str) -> io::Result<()> {
        self.record(EntryType::XGlobalHeader, &format!("comment={FAILURE}{cause}"))?;
        // An entry without its bytes, since most readers take a missing end for the end.
        self.member(header(EntryType::XHeader, BLOCK as u64), 0, io::empty())?;
        self.flush()
    }

    fn name(&mut self, field: &mut [u8], name: &[u8], long: EntryType) -> io::Result<()> {
        let fitting = name.len().min(field.len());
        field[..fitting].copy_from_slice(&name[..fitting]);
        if fitting < name.len() { self.extension(long, &[name, &[0]].concat()) } else { Ok(()) }
    }

    /// A record starts with its length, which counts its own digits.
    fn record(&mut self, kind: EntryType, pair: &str) -> io::Result<()> {
        let with_digits_of = |length: usize| pair.len() + 3 + length.ilog10() as usize;
        let length = with_digits_of(with_digits_of(pair.len() + 3));
        self.extension(kind, format!("{length} {pair}\n").as_bytes())
    }

    fn extension(&mut self, kind: EntryType, bytes: &[u8]) -> io::Result<()> {
        let mut header = header(kind, bytes.len() as u64);
        header.as_old_mut().name[..13].copy_from_slice(b"././@LongLink");
        self.member(header, bytes.len() as u64, bytes)
    }

    fn member(&mut self, mut header: Header, size: u64, content: impl Read) -> io::Result<()> {
        header.set_cksum();
        self.copy(BLOCK as u64, &header.as_bytes()[..])?;
        self.copy(size, content)?;
        self.copy(size.wrapping_neg() % BLOCK as u64, io::repeat(0))
    }

    fn copy(&mut self, mut left: u64, mut from: impl Read) -> io::Result<()> {
        while left > 0 {
            if self.filled == PIECE_BYTES {
                self.flush()?;
            }
            let count = left.min((PIECE_BYTES - self.filled) as u64) as usize;
            from.read_exact(&mut self.buffer[self.filled..][..count]).map_err(
                |error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => io::Error::other("it shrank as it was read"),
                    _ => error,
                },
            )?;
            (self.filled, left) = (self.filled + count, left - count as u64);
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.write_all(&self.buffer[..std::mem::take(&mut self.filled)])
    }
}

fn header(kind: EntryType, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    header
}
