//! Entries, cursors and errors as the host spells them.

use bytes::Bytes;
use ipc::workspace::{self, Change, Chunk, Cursor, Entry, ErrorKind, Hash, Object, Watermarks};

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::lane::Stalled;

#[derive(Clone, Copy)]
pub enum HashAs {
    Bytes,
    Hex,
}

impl HashAs {
    pub fn value(self, hash: Hash) -> Value {
        match self {
            Self::Bytes => Bytes::copy_from_slice(&hash.0).into(),
            Self::Hex => hex::encode(hash.0).into(),
        }
    }
}

pub fn entry_value(entry: Entry, hash_as: HashAs) -> Value {
    let mut members = Vec::with_capacity(7);
    let mut put = |key: &'static str, value: Value| members.push((key.into(), value));
    let (kind, attributes) = match entry.change {
        Change::File { mode, mtime_ms, .. } => ("file", Some((mode, mtime_ms))),
        Change::Dir { mode, mtime_ms } => ("dir", Some((mode, mtime_ms))),
        Change::Symlink { mtime_ms, .. } => ("symlink", Some((0o777, mtime_ms))),
        Change::Delete { .. } => ("delete", None),
    };
    put("kind", kind.into());
    put("rev", entry.rev.into());
    put("path", entry.path.into());
    if let Some((mode, mtime_ms)) = attributes {
        put("mode", mode.into());
        put("mtime", mtime_ms.into());
    }
    match entry.change {
        Change::File { size, chunks, .. } => {
            let chunk = |chunk: Chunk| {
                Value::object([("hash", hash_as.value(chunk.hash)), ("size", chunk.size.into())])
            };
            put("size", size.into());
            put("chunks", Value::List(chunks.into_iter().map(chunk).collect()));
        }
        Change::Symlink { target, .. } => put("target", target.into()),
        Change::Delete { prior: Some(prior) } => put("prior", HashAs::Hex.value(prior)),
        Change::Dir { .. } | Change::Delete { prior: None } => {}
    }
    Value::Object(members)
}

pub fn read_entry(value: Value) -> Result<Entry, Error> {
    let mut fields = Fields::named("entry", value)?;
    let path: String = fields.take("path")?;
    match fields.take("rev").and_then(|rev| Ok((rev, read_change(&mut fields)?))) {
        Ok((rev, change)) => Ok(Entry { rev, path, change }),
        Err(error) => {
            let message = format!("{path:.4096}: {error}");
            Err(Error { message, path: Some(path), ..error })
        }
    }
}

fn read_change(fields: &mut Fields) -> Result<Change, Error> {
    let mtime_ms = |fields: &mut Fields| fields.take("mtime").map(|Milliseconds(ms)| ms);
    Ok(match fields.take::<String>("kind")?.as_str() {
        "file" => Change::File {
            mode: fields.take("mode")?,
            mtime_ms: mtime_ms(fields)?,
            size: fields.take("size")?,
            chunks: fields.take("chunks")?,
        },
        "dir" => Change::Dir { mode: fields.take("mode")?, mtime_ms: mtime_ms(fields)? },
        "symlink" => {
            Change::Symlink { target: fields.take("target")?, mtime_ms: mtime_ms(fields)? }
        }
        "delete" => Change::Delete { prior: fields.take("prior")? },
        kind => return Err(Error::coded("EINVAL", format_args!("unknown kind '{kind:.40}'"))),
    })
}

struct Milliseconds(i64);

impl FromValue for Milliseconds {
    fn from_value(value: Value) -> Result<Self, String> {
        const DATE_RANGE_MS: f64 = 8.64e15;
        match value {
            Value::Number(ms) if ms.abs() <= DATE_RANGE_MS => Ok(Self(ms.floor() as i64)),
            _ => Err("must be a time in milliseconds".to_owned()),
        }
    }
}

impl FromValue for Hash {
    fn from_value(value: Value) -> Result<Self, String> {
        let hash = match value {
            Value::Bytes(bytes) => bytes[..].try_into().ok(),
            Value::String(digits) => hex::FromHex::from_hex(digits).ok(),
            _ => None,
        };
        hash.map(Self).ok_or_else(|| "must be a SHA-256 hash of 32 bytes".to_owned())
    }
}

impl FromValue for Chunk {
    fn from_value(value: Value) -> Result<Self, String> {
        Fields::nested(value, |f| Ok(Self { hash: f.take("hash")?, size: f.take("size")? }))
    }
}

impl FromValue for Object {
    fn from_value(value: Value) -> Result<Self, String> {
        Fields::nested(value, |f| Ok(Self { hash: f.take("hash")?, bytes: f.take("bytes")? }))
    }
}

impl FromValue for Cursor {
    fn from_value(value: Value) -> Result<Self, String> {
        Fields::nested(value, |f| Ok(Self { rev: f.take("rev")?, path: f.take("path")? }))
    }
}

impl From<Object> for Value {
    fn from(object: Object) -> Self {
        Self::object([("hash", HashAs::Bytes.value(object.hash)), ("bytes", object.bytes.into())])
    }
}

impl From<Cursor> for Value {
    fn from(cursor: Cursor) -> Self {
        Self::object([("rev", cursor.rev.into()), ("path", cursor.path.into())])
    }
}

impl From<Watermarks> for Value {
    fn from(marks: Watermarks) -> Self {
        Self::object([
            ("currentRev", marks.current_rev.into()),
            ("pushRev", 0u64.into()),
            ("fetchCursor", marks.fetch_cursor.into()),
        ])
    }
}

impl From<workspace::Error> for Error {
    fn from(error: workspace::Error) -> Self {
        let code = match error.kind {
            ErrorKind::Invalid => Some("EINVAL"),
            ErrorKind::UnknownHash => Some("EUNKNOWN_HASH"),
            ErrorKind::NoSpace => Some("ENOSPC"),
            ErrorKind::NotFound => Some("ENOENT"),
            ErrorKind::Denied => Some("EACCES"),
            ErrorKind::Busy => Some("EAGAIN"),
            ErrorKind::MissingChunk
            | ErrorKind::Conflict
            | ErrorKind::PreconditionFailed
            | ErrorKind::TextNotFound
            | ErrorKind::TextAmbiguous
            | ErrorKind::Gone
            | ErrorKind::Failed => None,
        };
        Self { code, path: error.path, ..Self::new(error.message) }
    }
}

impl From<Stalled> for Error {
    fn from(stalled: Stalled) -> Self {
        Self::coded("ETIMEDOUT", stalled)
    }
}
