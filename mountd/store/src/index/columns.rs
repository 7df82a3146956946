//! A row's form in the columns of `schema.sql`.

use ipc::workspace::Hash;
use rusqlite::types::Type;

use crate::path;
use crate::stamp::Stamp;
use crate::table::{Origin, Past, Rev, Row, RowId};
use crate::tree::Inode;
use crate::version::{CHUNK, Content, Summary, Version, join_hashes, split_hashes};

const ORIGINS: [Origin; 4] = [Origin::Local, Origin::Host, Origin::Unknown, Origin::Remnant];
const PAST_BYTES: usize = 64;

/// The kind, mode, size and data.
pub fn encode_version(version: &Version) -> (u8, u32, i64, Vec<u8>) {
    match version {
        Version::Deleted => (0, 0, 0, Vec::new()),
        Version::File { mode, content } => {
            (1, *mode, content.size as i64, join_hashes(&content.hashes))
        }
        Version::Dir { mode } => (2, *mode, 0, Vec::new()),
        Version::Symlink { target } => (3, 0, 0, target.clone().into_bytes()),
    }
}

/// From the columns that hold what [`encode_version`] gave.
pub fn decode_version(row: &rusqlite::Row<'_>, columns: [usize; 4]) -> rusqlite::Result<Version> {
    let damaged = || rusqlite::Error::InvalidColumnType(columns[3], "data".into(), Type::Blob);
    let (mode, size) =
        (row.get::<_, i64>(columns[1])? as u32, row.get::<_, i64>(columns[2])? as u64);
    let data = row.get_ref(columns[3])?.as_blob()?;
    Ok(match row.get::<_, i64>(columns[0])? {
        0 => Version::Deleted,
        1 if data.len() as u64 / 32 == size.div_ceil(CHUNK) => {
            Version::File { mode, content: Content { size, hashes: split_hashes(data) } }
        }
        2 => Version::Dir { mode },
        3 => Version::Symlink { target: String::from_utf8(data.into()).map_err(|_| damaged())? },
        _ => return Err(damaged()),
    })
}

pub fn encode_past(past: &[Past]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for Past { rev, until, origin, summary, mtime_ms } in past {
        let (kind, mode, hash) = match *summary {
            Summary::Deleted => (0, 0, Hash([0; 32])),
            Summary::File { mode, manifest } => (1, mode, manifest),
            Summary::Dir { mode } => (2, mode, Hash([0; 32])),
            Summary::Symlink { digest } => (3, 0, digest),
        };
        let small = u64::from(mode) | (*origin as u64) << 32 | kind << 48;
        bytes
            .extend([rev.0, until.0, *mtime_ms as u64, small].map(u64::to_le_bytes).as_flattened());
        bytes.extend(hash.0);
    }
    bytes
}

fn decode_past(bytes: &[u8; PAST_BYTES]) -> Option<Past> {
    let [rev, until, mtime_ms, small] =
        std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
    let (mode, hash) = (small as u32, Hash(*bytes.last_chunk()?));
    let summary = match small >> 48 {
        0 => Summary::Deleted,
        1 => Summary::File { mode, manifest: hash },
        2 => Summary::Dir { mode },
        3 => Summary::Symlink { digest: hash },
        _ => return None,
    };
    let origin = *ORIGINS.get((small >> 32) as u16 as usize)?;
    Some(Past { rev: Rev(rev), until: Rev(until), origin, summary, mtime_ms: mtime_ms as i64 })
}

pub fn decode_path(row: &rusqlite::Row<'_>, column: usize) -> rusqlite::Result<String> {
    Ok(path::join(row.get_ref(column)?.as_str()?, row.get_ref(column + 1)?.as_str()?))
}

pub fn decode(row: &rusqlite::Row<'_>) -> rusqlite::Result<Row> {
    let damaged = |column| rusqlite::Error::InvalidColumnType(column, "entries".into(), Type::Blob);
    let unsigned = |column| row.get::<_, i64>(column).map(|value| value as u64);
    let version = decode_version(row, [5, 6, 7, 9])?;
    let stamp = Stamp {
        inode: Inode(unsigned(10)?),
        mtime_ns: row.get(11)?,
        ctime_ns: Some(row.get(12)?).filter(|ctime_ns| *ctime_ns != 0),
        has_other_links: row.get(13)?,
    };
    let past = row.get_ref(14)?.as_blob()?.as_chunks().0.iter().map(decode_past);
    Ok(Row {
        id: Some(RowId(row.get(0)?)),
        path: decode_path(row, 1)?,
        rev: Rev(unsigned(3)?),
        origin: *ORIGINS.get(unsigned(4)? as usize).ok_or_else(|| damaged(4))?,
        version,
        mtime_ms: row.get(8)?,
        stamp: Some(stamp).filter(|stamp| stamp.inode.0 != 0),
        past: past.collect::<Option<_>>().ok_or_else(|| damaged(14))?,
    })
}
