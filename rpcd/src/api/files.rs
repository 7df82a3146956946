//! Files, by their paths in the workspace. mountd checks the paths, and follows no symlink.

use std::io;
use std::os::unix::net::UnixStream;

use axum::Json;
use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{Extension, Query, State};
use axum::http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE, IF_RANGE, RANGE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use ipc::codec::Fd;
use ipc::workspace::{
    self, ByteRange, ListDirectory, Listed, NewNode, Opened, ReadFile, Remove, Reply, Whole, Write,
};
use nix::sys::socket::{setsockopt, sockopt};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use utoipa::{IntoParams, ToSchema};

use super::{Binary, Checked, Code, INERT_BYTES, Problem, Result, Shared, drain};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::header;
use crate::workspace::{is_cut, lost};

const PIECE_BYTES: usize = 512 << 10;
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
    /// How many are left out because a name or a target is not UTF-8, if any.
    #[serde(default)]
    pub omitted: u64,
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
    let Opened { info, content } =
        daemon.workspace.ask(ReadFile { path: path.clone(), range }).await?;
    let conflict = |what| Err(Problem::new(Code::Conflict, format_args!("{path} is {what}")));
    match info.kind {
        _ if query.stat => Ok(Json(FileInfo::from(info)).into_response()),
        workspace::FileKind::File => download(content, info.size, asked),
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

fn download(content: Option<Fd>, size: u64, asked: Option<ByteRange>) -> Result<Response> {
    let (start, end) = match asked.unwrap_or(WHOLE_FILE) {
        ByteRange::Span { start, length } => (start, size.min(start.saturating_add(length))),
        ByteRange::Last(length) => (size.saturating_sub(length), size),
    };
    if asked.is_some() && start >= end {
        let problem =
            Problem::new(Code::RangeNotSatisfiable, format_args!("the file has {size} bytes"));
        return Ok(([(CONTENT_RANGE, format!("bytes */{size}"))], problem).into_response());
    }
    let body = content
        .map(|socket| pieces(socket, end - start))
        .transpose()
        .map_err(lost)?
        .unwrap_or_default();
    let headers =
        [(ACCEPT_RANGES, "bytes".to_owned()), (CONTENT_LENGTH, (end - start).to_string())];
    let answer = (INERT_BYTES, headers, body).into_response();
    if asked.is_none() {
        return Ok(answer);
    }
    let range = [(CONTENT_RANGE, format!("bytes {start}-{}/{size}", end - 1))];
    Ok((StatusCode::PARTIAL_CONTENT, range, answer).into_response())
}

/// Fails if the socket ends before `length`.
fn pieces(socket: Fd, length: u64) -> io::Result<Body> {
    let start = (into_async(socket.into_owned()?.into())?, length);
    Ok(Body::from_stream(stream::try_unfold(start, |(mut socket, left)| async move {
        if left == 0 {
            return Ok(None);
        }
        let mut piece = Vec::with_capacity(left.min(PIECE_BYTES as u64) as usize);
        match socket.read_buf(&mut piece).await? {
            0 => Err(io::Error::from(io::ErrorKind::UnexpectedEof)),
            read => Ok(Some((piece, (socket, left - read as u64)))),
        }
    })))
}

fn into_async(socket: UnixStream) -> io::Result<tokio::net::UnixStream> {
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

/// Streamed, since a directory may be huge.
async fn list(daemon: &Daemon, path: String) -> Result<Response> {
    let ((), listing) = daemon.workspace.open(ListDirectory { path }).await?;
    let rest = stream::try_unfold(Some((listing, "")), |next| async move {
        let Some((mut listing, mut separator)) = next else { return Reply::Ok(None) };
        let entries = match listing.item().await.map_err(lost)?? {
            Listed::Entries(entries) => entries,
            Listed::End { omitted: 0 } => return Ok(Some(("]}".into(), None))),
            Listed::End { omitted } => {
                return Ok(Some((format!(r#"],"omitted":{omitted}}}"#).into(), None)));
            }
        };
        let mut json = Vec::new();
        for info in entries {
            json.extend(std::mem::replace(&mut separator, ",").bytes());
            serde_json::to_writer(&mut json, &FileInfo::from(info)).expect("a Vec takes any write");
        }
        Ok(Some((Bytes::from(json), Some((listing, separator)))))
    });
    let opening = stream::iter([Ok(Bytes::from_static(br#"{"entries":["#))]);
    Ok(crate::http::json(Body::from_stream(opening.chain(rest))))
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
    Extension(caller): Extension<Caller>,
    query: Result<Checked<Query<WriteQuery>>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<FileInfo>> {
    let mut body = body.into_data_stream();
    let written =
        async { store(&daemon, caller, &uri, query?.0.0, &headers, &mut body).await }.await;
    drain(body);
    Ok(Json(written?.into()))
}

async fn store(
    daemon: &Daemon,
    caller: Caller,
    uri: &Uri,
    query: WriteQuery,
    headers: &HeaderMap,
    body: &mut BodyDataStream,
) -> Result<workspace::FileInfo> {
    let FilePath { path } = FilePath::of(uri)?;
    if headers.contains_key(CONTENT_RANGE) {
        return Err(Problem::invalid(
            "an upload cannot be resumed: send it whole, with no Content-Range",
        ));
    }
    let mode = query.mode.as_deref().map(parse_mode).transpose()?;
    let is_slashed = !path.is_empty() && uri.path().ends_with('/');
    let request = |node| Write {
        path,
        node,
        mode,
        mtime_ms: query.mtime_ms,
        precondition: <_>::default(),
        caller: caller.to_string(),
    };
    let node = match (query.kind.unwrap_or(FileKind::File), query.target) {
        (FileKind::Dir, None) => NewNode::Dir,
        _ if is_slashed => {
            return Err(Problem::invalid("a path that ends in a slash needs kind=dir"));
        }
        (FileKind::File, None) => return upload(daemon, request, body).await,
        (FileKind::Symlink, Some(target)) => NewNode::Symlink { target },
        _ => return Err(Problem::invalid("'kind' must be file, dir, or symlink with a 'target'")),
    };
    Ok(daemon.workspace.ask(request(node)).await?)
}

async fn upload(
    daemon: &Daemon,
    request: impl FnOnce(NewNode) -> Write,
    body: &mut BodyDataStream,
) -> Result<workspace::FileInfo> {
    let (near, far) = UnixStream::pair().map_err(lost)?;
    setsockopt(&near, sockopt::SndBuf, &PIECE_BYTES).map_err(|errno| lost(errno.into()))?;
    let mut content = into_async(near).map_err(lost)?;
    let request = request(NewNode::File { content: Fd::new(far) });
    let mut channel = daemon.workspace.call(request).await.map_err(lost)?;
    let cut_short = |error| Problem::invalid(format_args!("the body is incomplete: {error}"));
    let mut sent = Ok(());
    while sent.is_ok()
        && let Some(piece) = body.next().await
    {
        sent = content.write_all(&piece.map_err(cut_short)?).await;
    }
    drop(content);
    if sent.is_ok() {
        sent = channel.send(&Whole).await;
    }
    match sent {
        Err(error) if !is_cut(&error) => Err(lost(error).into()),
        // mountd hangs up after an early refusal, which can still be read.
        _ => Ok(channel.reply().await.map_err(lost)??),
    }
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
    Extension(caller): Extension<Caller>,
    Checked(Query(query)): Checked<Query<RemoveQuery>>,
) -> Result<StatusCode> {
    let request = Remove {
        precondition: <_>::default(),
        caller: caller.to_string(),
        path: FilePath::of(&uri)?.path,
        recursive: query.recursive,
    };
    // Never repeated: the path may have been made again.
    let mut channel = daemon.workspace.call(request).await.map_err(lost)?;
    channel.reply().await.map_err(lost)??;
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
        if path.split('/').any(|name| name == "..") {
            return Err(Problem::invalid("the path may not contain '..'"));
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
        let workspace::FileInfo { name, kind, mode, size, mtime_ms, target, .. } = info;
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
