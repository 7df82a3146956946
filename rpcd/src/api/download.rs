//! Sends a file's bytes, or a directory's listing.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use ipc::codec::Fd;
use ipc::snapshots::ReadSnapshotFile;
use ipc::workspace::{ByteRange, ListDirectory, Listed, Opened, ReadFile, Reply};
use tokio::io::AsyncReadExt;

use super::answer::INERT_BYTES;
use super::file_types::FileInfo;
use super::problem::{Code, Problem, Result};
use crate::http::Hangup;
use crate::lane::{Relay, Ticket};
use crate::workspace::{CONTENT_PIECE_BYTES, Mountd, content_socket, lost};

pub const WHOLE_FILE: ByteRange = ByteRange::Span { start: 0, length: u64::MAX };

/// What it cannot read, several ranges too, is ignored, as RFC 9110 allows.
pub fn parse_range(header: &str) -> Option<ByteRange> {
    let (unit, range) = header.split_once('=')?;
    let (first, last) =
        range.trim().split_once('-').filter(|_| unit.eq_ignore_ascii_case("bytes"))?;
    if first.is_empty() {
        return last.parse().ok().map(ByteRange::Last);
    }
    let start: u64 = first.parse().ok()?;
    let last = if last.is_empty() { u64::MAX } else { last.parse().ok()? };
    Some(ByteRange::Span { start, length: last.checked_sub(start)?.saturating_add(1) })
}

/// What comes from one of mountd's sockets, which has at most so many bytes.
pub fn pieces_of(content: Fd, most: u64) -> Reply<impl Stream<Item = io::Result<Vec<u8>>>> {
    let socket = content.into_owned().and_then(content_socket).map_err(lost)?;
    let capacity = most.min(CONTENT_PIECE_BYTES as u64) as usize;
    Ok(stream::try_unfold(socket, move |mut socket| async move {
        let mut piece = Vec::with_capacity(capacity);
        Ok((socket.read_buf(&mut piece).await? > 0).then_some((piece, socket)))
    }))
}

pub struct Download {
    pub mountd: Arc<Mountd>,
    pub path: String,
    pub follow: bool,
    pub snapshot: Option<String>,
    pub hangup: Hangup,
}

impl Download {
    pub async fn open(&self, range: ByteRange) -> Reply<(Ticket, Opened)> {
        let ticket = self.mountd.files.enter(1).await;
        let opened = match (self.path.clone(), self.snapshot.clone()) {
            (path, None) => {
                self.mountd.open(ReadFile { path, follow: self.follow, range }).await?.0
            }
            (path, Some(snapshot)) => {
                self.mountd.open(ReadSnapshotFile { snapshot, path, range }).await?.0
            }
        };
        Ok((ticket, opened))
    }

    pub fn file(
        self,
        ticket: Ticket,
        opened: Opened,
        asked: Option<ByteRange>,
    ) -> Result<Response> {
        let size = opened.info.size;
        let (start, end) = match asked.unwrap_or(WHOLE_FILE) {
            ByteRange::Span { start, length } => (start, size.min(start.saturating_add(length))),
            ByteRange::Last(length) => (size.saturating_sub(length), size),
        };
        if asked.is_some() && start >= end {
            let problem =
                Problem::new(Code::RangeNotSatisfiable, format_args!("the file has {size} bytes"));
            return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response());
        }
        let body = match opened.content {
            Some(content) => self.body(ticket, content, opened.info.etag, start..end)?,
            None => Body::empty(),
        };
        let headers =
            [(ACCEPT_RANGES, "bytes".to_owned()), (CONTENT_LENGTH, (end - start).to_string())];
        let answer = (INERT_BYTES, headers, body).into_response();
        if asked.is_none() {
            return Ok(answer);
        }
        let range = [(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))];
        Ok((StatusCode::PARTIAL_CONTENT, range, answer).into_response())
    }

    /// A slow reader gives up its call, and mountd may die. The rest then comes from a new call,
    /// if the file is still the same.
    fn body(self, ticket: Ticket, content: Fd, etag: String, left: Range<u64>) -> Result<Body> {
        let start = (self.pieces(ticket, content, &left)?, self, etag, left);
        let body = stream::try_unfold(start, |(mut pieces, download, etag, mut left)| async move {
            if left.is_empty() {
                return Result::Ok(None);
            }
            let piece = match pieces.next().await {
                Ok(Some(piece)) => piece,
                Ok(None) | Err(_) => {
                    pieces = download.reopen(&etag, &left).await?;
                    pieces.next().await?.unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
                }
            };
            let piece = piece.map_err(lost)?;
            left.start += piece.len() as u64;
            Ok(Some((piece, (pieces, download, etag, left))))
        });
        Ok(Body::from_stream(body))
    }

    async fn reopen(&self, etag: &str, left: &Range<u64>) -> Result<Relay<io::Result<Vec<u8>>>> {
        let range = ByteRange::Span { start: left.start, length: left.end - left.start };
        match self.open(range).await? {
            (ticket, Opened { info, content: Some(content) }) if info.etag == etag => {
                self.pieces(ticket, content, left)
            }
            _ => {
                let cause = format!("{:?} changed during its download", self.path);
                Err(Problem::new(Code::Conflict, cause))
            }
        }
    }

    fn pieces(
        &self,
        ticket: Ticket,
        content: Fd,
        left: &Range<u64>,
    ) -> Result<Relay<io::Result<Vec<u8>>>> {
        let pieces = pieces_of(content, left.end - left.start)?;
        let hangup = self.hangup.clone();
        Ok(ticket.relay(pieces, move || hangup.0.cancel()))
    }

    /// Streamed, since a directory may be huge.
    pub async fn listing(self, ticket: Ticket) -> Result<Response> {
        let ((), calling) = self.mountd.open(ListDirectory { path: self.path }).await?;
        let items = stream::unfold(calling, |mut calling| async move {
            Some((calling.item().await.map_err(lost).flatten(), calling))
        });
        let items = ticket.relay(items, move || self.hangup.0.cancel());
        let rest = stream::try_unfold(Some((items, "")), |next| async move {
            let Some((mut items, mut separator)) = next else { return Result::Ok(None) };
            let cut = || lost(io::ErrorKind::UnexpectedEof.into());
            let entries = match items.next().await?.ok_or_else(cut)?? {
                Listed::Entries(entries) => entries,
                Listed::End { omitted: 0 } => return Ok(Some(("]}".into(), None))),
                Listed::End { omitted } => {
                    return Ok(Some((format!(r#"],"omitted":{omitted}}}"#).into(), None)));
                }
            };
            let mut json = Vec::new();
            for info in entries {
                json.extend(std::mem::replace(&mut separator, ",").bytes());
                serde_json::to_writer(&mut json, &FileInfo::from(info))
                    .expect("a Vec takes any write");
            }
            Ok(Some((Bytes::from(json), Some((items, separator)))))
        });
        let opening = stream::iter([Ok(Bytes::from_static(br#"{"entries":["#))]);
        Ok(crate::http::json(Body::from_stream(opening.chain(rest))))
    }
}
