//! Files, by their paths in the workspace. mountd checks the paths, and follows no symlink.

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_RANGE, ETAG, RANGE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use ipc::workspace::{self, ByteRange, NewNode, Precondition, Remove, Write};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answer::Binary;
use super::conditions::{allows_range, precondition};
use super::download::{Download, WHOLE_FILE, parse_range};
use super::file_types::{FileInfo, FileKind, Listing, quoted};
use super::problem::{Code, Problem, Result};
use super::request::{Checked, Pieces, Shared, switch};
use super::upload::upload;
use crate::caller::Caller;
use crate::http::{Hangup, header};
use crate::workspace::{Mountd, MountdCall, lost};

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

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[allow(dead_code, reason = "it only lends the document a schema")]
struct Conditions {
    /// `*` or ETags. Unless the node has one of them, the answer is 412.
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// `*` or ETags. If the node has one of them, the answer is 304 to a read, and 412 to a change.
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ReadQuery {
    /// Describe the node instead of reading it.
    #[serde(default, deserialize_with = "switch")]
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
    mtime_ms: Option<f64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RemoveQuery {
    /// Also remove a directory that is not empty.
    #[serde(default, deserialize_with = "switch")]
    recursive: bool,
}

/// Read a file, or list a directory
#[utoipa::path(get, path = "/api/files/{path}",
    params(FilePath, ReadQuery, Conditions, ("Range" = Option<String>, Header, nullable = false, description = "One range of bytes")),
    responses(
        (status = 200, description = "The bytes, a `Listing`, or with `stat` a `FileInfo`", content(
            (Binary = "application/octet-stream"),
            (Description = "application/json"),
        )),
        (status = 206, description = "The range", body = Binary, content_type = "application/octet-stream"),
        (status = 304, description = "It has an ETag that `If-None-Match` names"),
    ),
)]
pub async fn read(
    State(daemon): Shared,
    uri: Uri,
    Extension(hangup): Extension<Hangup>,
    Checked(Query(query)): Checked<Query<ReadQuery>>,
    headers: HeaderMap,
) -> Result<Response> {
    let FilePath { path } = FilePath::of(&uri)?;
    let mut precondition = precondition(&headers)?;
    let known = precondition.if_none_match.take();
    let download = Download { mountd: daemon.mountd.clone(), path, hangup };
    let mut asked = parse_range(header(&headers, RANGE)).filter(|_| !query.stat);
    let (ticket, opened) = loop {
        let range = if query.stat { ByteRange::Last(0) } else { asked.unwrap_or(WHOLE_FILE) };
        let (ticket, opened) = download.open(range).await?;
        if asked.take_if(|_| !allows_range(&headers, &opened.info.etag)).is_none() {
            break (ticket, opened);
        }
    };
    let (path, info) = (&download.path, &opened.info);
    let conflict = |what| Err(Problem::new(Code::Conflict, format_args!("{path} is {what}")));
    match (info.kind, &info.target) {
        _ if query.stat => {}
        (_, Some(target)) => return conflict(format!("a symlink to {target}")),
        (workspace::FileKind::Other, _) => return conflict("not a regular file".to_owned()),
        _ => {}
    }
    precondition.check(path, Some(info))?;
    if info.kind == workspace::FileKind::Dir && !query.stat {
        // A directory's etag does not cover the sizes and times in its listing.
        return download.listing(ticket).await;
    }
    let validator = [(ETAG, quoted(&info.etag)), (CACHE_CONTROL, "no-cache".to_owned())];
    let answer = if known.is_some_and(|etags| etags.matches(info)) {
        StatusCode::NOT_MODIFIED.into_response()
    } else if query.stat {
        Json(FileInfo::from(opened.info)).into_response()
    } else {
        download.file(ticket, opened, asked)?
    };
    Ok((validator, answer).into_response())
}

/// Create or replace a file, directory or symlink
///
/// Missing parents are made. A file's body is streamed, and takes the path's place in one step.
#[utoipa::path(put, path = "/api/files/{path}", params(FilePath, WriteQuery, Conditions),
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
) -> Result<Response> {
    let mut body = Pieces::new(body);
    let (FilePath { path }, Checked(Query(query))) = (FilePath::of(&uri)?, query?);
    if headers.contains_key(CONTENT_RANGE) || headers.contains_key(RANGE) {
        return Err(Problem::invalid(
            "an upload cannot be resumed: send it whole, with no Content-Range or Range",
        ));
    }
    let mode = query.mode.as_deref().map(parse_mode).transpose()?;
    let mtime_ms = query.mtime_ms.map(whole_milliseconds).transpose()?;
    let node = query.bodiless_node(mode)?;
    if !path.is_empty() && uri.path().ends_with('/') && !matches!(node, Some(NewNode::Dir)) {
        return Err(Problem::invalid("a path that ends in a slash needs kind=dir"));
    }
    let precondition = precondition(&headers)?;
    let is_repeatable = precondition == Precondition::default();
    let write =
        |node| Write { path, node, mode, mtime_ms, precondition, caller: caller.to_string() };
    let info = FileInfo::from(match node {
        None => upload(&daemon.mountd, write, &mut body).await?,
        Some(_) if body.next().await?.is_some() => {
            return Err(Problem::invalid("only kind=file takes a body"));
        }
        Some(node) if is_repeatable => {
            let _ticket = daemon.mountd.files.enter(1).await;
            daemon.mountd.open(write(node)).await?.0
        }
        Some(node) => call_once(&daemon.mountd, write(node)).await?,
    });
    Ok(([(ETAG, info.etag.clone())], Json(info)).into_response())
}

impl WriteQuery {
    /// `None` for a file.
    fn bodiless_node(self, mode: Option<u32>) -> Result<Option<NewNode>> {
        let fault = match (self.kind.unwrap_or(FileKind::File), self.target) {
            (FileKind::Other, _) => "'kind' must be file, dir or symlink",
            (FileKind::Symlink, _) if mode.is_some_and(|mode| mode != 0o777) => {
                "'mode' of a symlink is always 777"
            }
            (FileKind::Symlink, Some(target)) if !target.is_empty() && !target.contains('\0') => {
                return Ok(Some(NewNode::Symlink { target }));
            }
            (FileKind::Symlink, _) => {
                "kind=symlink needs a 'target' that is not empty and has no NUL"
            }
            (_, Some(_)) => "'target' needs kind=symlink",
            (FileKind::Dir, None) => return Ok(Some(NewNode::Dir)),
            (FileKind::File, None) => return Ok(None),
        };
        Err(Problem::invalid(fault))
    }
}

fn parse_mode(digits: &str) -> Result<u32> {
    let mode = u32::from_str_radix(digits, 8).ok();
    mode.filter(|_| digits.len() <= 4 && !digits.starts_with('+'))
        .ok_or_else(|| Problem::invalid("'mode' must be one to four octal digits, such as 755"))
}

/// Node's `mtimeMs` has a fraction.
fn whole_milliseconds(ms: f64) -> Result<i64> {
    let whole = ms.is_finite().then_some(ms.floor() as i64);
    whole.ok_or_else(|| Problem::invalid("'mtimeMs' must be a time in milliseconds"))
}

/// Remove a file, directory or symlink
#[utoipa::path(delete, path = "/api/files/{path}", params(FilePath, RemoveQuery, Conditions), responses((status = 204, description = "Removed")))]
pub async fn remove(
    State(daemon): Shared,
    uri: Uri,
    Extension(caller): Extension<Caller>,
    Checked(Query(RemoveQuery { recursive })): Checked<Query<RemoveQuery>>,
    headers: HeaderMap,
) -> Result<StatusCode> {
    let (FilePath { path }, precondition) = (FilePath::of(&uri)?, precondition(&headers)?);
    call_once(&daemon.mountd, Remove { path, recursive, precondition, caller: caller.to_string() })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}

/// For a change that may have been made when mountd died: a repeat would find the path changed.
async fn call_once<C: MountdCall>(mountd: &Mountd, call: C) -> Result<C::Reply> {
    let _ticket = mountd.files.enter(1).await;
    Ok(mountd.call(call).await.map_err(lost)?.reply().await.map_err(lost)??)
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
