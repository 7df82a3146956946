//! Reading a stream that nobody vouches for.

use std::cell::Cell;
use std::io::{self, BufReader, Read};

use tar::EntryType;

use crate::entry::{Entry, FAILURE, Kind};

/// All that describes one entry, which is held in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const PIECE_BYTES: usize = 256 << 10;
/// Of gzip, zstd, xz and zip.
const COMPRESSED: [&[u8]; 4] = [b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04"];

/// Shows `visit` each entry with its bytes, and reads `input` to its end. No path leads upwards.
/// A fault of the stream, or of reading it, is `InvalidData`.
pub fn read<E: From<io::Error>>(
    input: impl Read,
    mut visit: impl FnMut(Entry, &mut dyn Read) -> Result<(), E>,
) -> Result<(), E> {
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut input = BufReader::with_capacity(PIECE_BYTES, input);
    let start = io::BufRead::fill_buf(&mut input).map_err(bad)?;
    if COMPRESSED.iter().any(|magic| start.starts_with(magic)) {
        return Err(bad("it is compressed; send a plain tar stream").into());
    }
    let mut archive = tar::Archive::new(Guarded { input: &mut input, allowance: &allowance });
    for member in archive.entries()? {
        let mut member = member.map_err(bad)?;
        let entry = describe(&mut member).map_err(bad)?;
        allowance.set(u64::MAX);
        if let Some(entry) = entry {
            visit(entry, &mut member)?;
        }
        io::copy(&mut member, &mut io::sink())?;
        allowance.set(MAX_HEADER_BYTES);
    }
    Ok(io::copy(&mut input, &mut io::sink()).map(drop).map_err(bad)?)
}

fn bad(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}

/// The `tar` crate takes the end of its input for the end of the archive, and reads a header of
/// any size.
struct Guarded<'a, R> {
    input: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Guarded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer).map_err(bad)?;
        if count == 0 && !buffer.is_empty() {
            return Err(bad("it is cut short, or is no tar stream"));
        }
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| bad("an entry's headers are over 1 MiB"))?);
        Ok(count)
    }
}

/// `None` for what is about the whole archive.
fn describe(member: &mut tar::Entry<'_, impl Read>) -> io::Result<Option<Entry>> {
    let (kind, mut exact_ms) = (member.header().entry_type(), None);
    for record in member.pax_extensions()?.into_iter().flatten().flatten() {
        match (record.key_bytes(), record.value()) {
            (b"mtime", Ok(time)) => exact_ms = milliseconds(time),
            (b"comment", Ok(text)) if let Some(cause) = text.strip_prefix(FAILURE) => {
                return Err(bad(cause));
            }
            (key, _) if key.starts_with(b"GNU.sparse.") => {
                return Err(bad(
                    "it has a sparse file in the pax format; make it without --sparse",
                ));
            }
            _ => {}
        }
    }
    let (name, target) = (member.path_bytes(), member.link_name_bytes().unwrap_or_default());
    let kind = match kind {
        EntryType::XGlobalHeader => return Ok(None),
        // As the oldest format has it.
        EntryType::Regular if name.ends_with(b"/") => Kind::Dir,
        EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
            Kind::File { size: member.size() }
        }
        EntryType::Directory => Kind::Dir,
        EntryType::Symlink => Kind::Symlink { target: target.into_owned() },
        EntryType::Link => Kind::HardLink { target: plain(&target)? },
        EntryType::Fifo | EntryType::Char | EntryType::Block => Kind::Special,
        _ => return Err(bad(format_args!("{:?} is of an unknown type", shown(&name)))),
    };
    let mtime_ms = exact_ms.unwrap_or((member.header().mtime()? as i64).saturating_mul(1000));
    Ok(Some(Entry { path: plain(&name)?, kind, mode: member.header().mode()? & 0o7777, mtime_ms }))
}

fn milliseconds(seconds: &str) -> Option<i64> {
    let (whole, fraction) = seconds.split_once('.').unwrap_or((seconds, ""));
    format!("{whole}{fraction:0<3.3}").parse().ok()
}

fn plain(path: &[u8]) -> io::Result<Vec<u8>> {
    let names = path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"."));
    let names: Vec<_> = names.collect();
    if path.starts_with(b"/") || names.contains(&&b".."[..]) {
        return Err(bad(format_args!("{:?} leads outside the directory", shown(path))));
    }
    Ok(names.join(&b'/'))
}

fn shown(path: &[u8]) -> String {
    String::from_utf8_lossy(path).chars().take(300).collect()
}
