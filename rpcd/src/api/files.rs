//! Files, by their paths in the workspace. mountd checks the paths, and follows no symlink.

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, IF_RANGE, RANGE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipc::AsyncChannel;
use ipc::workspace::{self, ByteRange, NewNode, Reply, Request};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Binary, Checked, Code, INERT_BYTES, Problem, Result, Shared};
use crate::daemon::Daemon;
use crate::http::header;
use crate::workspace::{is_cut, lost};

const WHOLE_FILE: ByteRange = ByteRange::Span { start: 0, length: u64::MAX };

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct FileInfo {
    pub name: String,
    pub kind: FileKind,
    /// Permissions in octal, such as `644`.
    pub mode: String,
    pub size: u64,
    /// Since the Unix epoch.
    pub mtime_ms: i64,
    /// Of a symlink.
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileKind {
    File,
    Dir,
    Symlink,
    /// A FIFO or a socket. These cannot be read or made here.
    Other,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Listing {
    /// Sorted by name.
    pub entries: Vec<FileInfo>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[allow(dead_code, reason = "it only lends the document a schema")]
enum Description {
    Listing(Listing),
    Info(FileInfo),
}

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
pub struct FilePath {
    /// Relative to the workspace, and empty for the workspace itself. Slashes need no escaping.
    #[param(example = "README.md")]
    path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ReadQuery {
    /// Describe the node instead of reading it.
    #[serde(default)]
    stat: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WriteQuery {
    /// Default: `file`.
    kind: Option<FileKind>,
    /// For a symlink.
    target: Option<String>,
    /// Permissions in octal, such as `755`.
    #[param(pattern = "^[0-7]{1,4}$")]
    mode: Option<String>,
    /// Since the Unix epoch. Default: now.
    mtime_ms: Option<i64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RemoveQuery {
    /// Also remove a directory that is not empty.
    #[serde(default)]
    recursive: bool,
}

/// Read a file, or list a directory
#[utoipa::path(get, path = "/api/files/{path}",
    params(FilePath, ReadQuery, ("Range" = Option<String>, Header, nullable = false, description = "One range of bytes")),
    responses(
        (status = 200, description = "The bytes, a `Listing`, or with `stat` a `FileInfo`", content(
            (Binary = "application/octet-stream"),
            (Description = "application/json"),
        )),
        (status = 206, description = "The range", body = Binary, content_type = "application/octet-stream"),
    ),
)]
pub async fn read(
    State(daemon): Shared,
    uri: Uri,
    Checked(Query(query)): Checked<Query<ReadQuery>>,
    headers: HeaderMap,
) -> Result<Response> {
    let FilePath { path } = FilePath::of(&uri)?;
    // No validator is ever sent, so an `If-Range` cannot match.
    let asked = parse_range(header(&headers, RANGE)).filter(|_| !headers.contains_key(IF_RANGE));
    let range = if query.stat { ByteRange::Last(0) } else { asked.unwrap_or(WHOLE_FILE) };
    let request = Request::ReadFile { path: path.clone(), range };
    let (info, channel): (workspace::FileInfo, _) = daemon.workspace.open(&request).await?;
    let conflict = |what| Err(Problem::new(Code::Conflict, format_args!("{path} is {what}")));
    match info.kind {
        _ if query.stat => Ok(Json(FileInfo::from(info)).into_response()),
        workspace::FileKind::File => Ok(download(channel, info.size, asked)),
        workspace::FileKind::Dir => list(&daemon, path).await,
        workspace::FileKind::Symlink => {
            conflict(format!("a symlink to {}", info.target.unwrap_or_default()))
        }
        workspace::FileKind::Other => conflict("not a regular file".to_owned()),
    }
}

/// What it cannot read, several ranges too, is ignored, as RFC 9110 allows.
fn parse_range(header: &str) -> Option<ByteRange> {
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

fn download(channel: AsyncChannel, size: u64, asked: Option<ByteRange>) -> Response {
    let (start, end) = match asked.unwrap_or(WHOLE_FILE) {
        ByteRange::Span { start, length } => (start, size.min(start.saturating_add(length))),
        ByteRange::Last(length) => (size.saturating_sub(length), size),
    };
    if asked.is_some() && start >= end {
        let problem =
            Problem::new(Code::RangeNotSatisfiable, format_args!("the file has {size} bytes"));
        return ([(CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response();
    }
    let body = Body::from_stream(replies(channel, |body| match body {
        workspace::Body::Data(bytes) => Some(bytes),
        workspace::Body::End => None,
    }));
    let headers =
        [(ACCEPT_RANGES, "bytes".to_owned()), (CONTENT_LENGTH, (end - start).to_string())];
    let answer = (INERT_BYTES, headers, body).into_response();
    if asked.is_none() {
        return answer;
    }
    let range = [(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))];
    (StatusCode::PARTIAL_CONTENT, range, answer).into_response()
}

/// Streamed, since a directory may be huge.
async fn list(daemon: &Daemon, path: String) -> Result<Response> {
    type Batch = Vec<workspace::FileInfo>;
    let (first, channel): (Batch, _) =
        daemon.workspace.open(&Request::ListDirectory { path }).await?;
    let more =
        (!first.is_empty()).then(|| replies(channel, |b: Batch| (!b.is_empty()).then_some(b)));
    let mut separator = "";
    let batches = stream::iter([Ok(first)]).chain(stream::iter(more).flatten());
    let entries = batches.map_ok(move |batch| {
        let mut json = Vec::new();
        for info in batch {
            json.extend(std::mem::replace(&mut separator, ",").bytes());
            serde_json::to_writer(&mut json, &FileInfo::from(info)).expect("a Vec takes any write");
        }
        Bytes::from(json)
    });
    let text = |text| stream::iter([Ok(Bytes::from_static(text))]);
    Ok(crate::http::json(Body::from_stream(
        text(b"{\"entries\":[").chain(entries).chain(text(b"]}")),
    )))
}

/// A call's further answers, up to one for which `item` gives `None`.
fn replies<M: DeserializeOwned, T>(
    channel: AsyncChannel,
    item: fn(M) -> Option<T>,
) -> impl futures_util::Stream<Item = Reply<T>> {
    stream::try_unfold(channel, move |mut channel| async move {
        let message = channel.recv::<Reply<M>>().await.map_err(lost)??;
        Ok(item(message).map(|item| (item, channel)))
    })
}

/// Create or replace a file, directory or symlink
///
/// Missing parents are made. A file's body is streamed, and takes the path's place in one step.
#[utoipa::path(put, path = "/api/files/{path}", params(FilePath, WriteQuery),
    request_body(content = Option<Binary>, content_type = "application/octet-stream"),
    responses((status = 200, description = "What is there now", body = FileInfo)),
)]
pub async fn write(
    State(daemon): Shared,
    uri: Uri,
    Checked(Query(query)): Checked<Query<WriteQuery>>,
    body: Body,
) -> Result<Json<FileInfo>> {
    let FilePath { path } = FilePath::of(&uri)?;
    let node = match (query.kind.unwrap_or(FileKind::File), query.target) {
        (FileKind::File, None) => NewNode::File,
        (FileKind::Dir, None) => NewNode::Dir,
        (FileKind::Symlink, Some(target)) => NewNode::Symlink { target },
        _ => return Err(Problem::invalid("'kind' must be file, dir, or symlink with a 'target'")),
    };
    let is_file = matches!(node, NewNode::File);
    let mode = query.mode.as_deref().map(parse_mode).transpose()?;
    let request = Request::Write { path, node, mode, mtime_ms: query.mtime_ms };
    if !is_file {
        return Ok(Json(daemon.workspace.ask::<workspace::FileInfo>(&request).await?.into()));
    }
    let mut channel = daemon.workspace.call(&request).await.map_err(lost)?;
    let data = body.into_data_stream().map_ok(workspace::Body::Data);
    let mut messages = data.chain(stream::iter([Ok(workspace::Body::End)]));
    while let Some(message) = messages.next().await {
        let cut_short = |error| Problem::invalid(format_args!("the body is incomplete: {error}"));
        match channel.send(&message.map_err(cut_short)?).await {
            Ok(()) => {}
            // mountd hangs up after an early refusal, which can still be read.
            Err(error) if is_cut(&error) => break,
            Err(error) => return Err(lost(error).into()),
        }
    }
    let answer = channel.recv::<Reply<workspace::FileInfo>>().await;
    // Closing with the body unread would reset the connection, and the client would miss why.
    tokio::spawn(messages.take_while(|message| std::future::ready(message.is_ok())).count());
    Ok(Json(answer.map_err(lost)??.into()))
}

fn parse_mode(digits: &str) -> Result<u32> {
    let mode = u32::from_str_radix(digits, 8).ok();
    mode.filter(|_| digits.len() <= 4 && !digits.starts_with('+'))
        .ok_or_else(|| Problem::invalid("'mode' must be one to four octal digits, such as 755"))
}

/// Remove a file, directory or symlink
#[utoipa::path(delete, path = "/api/files/{path}", params(FilePath, RemoveQuery), responses((status = 204, description = "Removed")))]
pub async fn remove(
    State(daemon): Shared,
    uri: Uri,
    Checked(Query(query)): Checked<Query<RemoveQuery>>,
) -> Result<StatusCode> {
    let request = Request::Remove { path: FilePath::of(&uri)?.path, recursive: query.recursive };
    // Never repeated: the path may have been made again.
    let mut channel = daemon.workspace.call(&request).await.map_err(lost)?;
    channel.recv::<Reply<()>>().await.map_err(lost)??;
    Ok(StatusCode::NO_CONTENT)
}

impl FilePath {
    fn of(uri: &Uri) -> Result<Self> {
        let escaped = uri.path().strip_prefix("/api/files/").unwrap_or_default();
        let path = percent_encoding::percent_decode_str(escaped).decode_utf8();
        let path = path.map_err(|_| Problem::invalid("the path is not UTF-8"))?;
        if path.starts_with('/') {
            return Err(Problem::invalid("the path must be relative to the workspace"));
        }
        Ok(Self { path: path.trim_end_matches('/').to_owned() })
    }
}

impl From<workspace::FileKind> for FileKind {
    fn from(kind: workspace::FileKind) -> Self {
        match kind {
            workspace::FileKind::File => Self::File,
            workspace::FileKind::Dir => Self::Dir,
            workspace::FileKind::Symlink => Self::Symlink,
            workspace::FileKind::Other => Self::Other,
        }
    }
}

impl From<workspace::FileInfo> for FileInfo {
    fn from(info: workspace::FileInfo) -> Self {
        let workspace::FileInfo { name, kind, mode, size, mtime_ms, target } = info;
        Self {
            name,
            kind: kind.into(),
            mode: format!("{:03o}", mode & 0o7777),
            size,
            mtime_ms,
            target,
        }
    }
}
