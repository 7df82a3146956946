//! Files, by their paths in the workspace. mountd resolves the paths.

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, Query, State};
use axum::http::header::{CACHE_CONTROL, CONTENT_RANGE, ETAG, RANGE};
use axum::http::{HeaderMap, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use ipc::workspace::{self, ByteRange, NewNode, Precondition, Remove, Write};
use serde::Deserialize;
use utoipa::IntoParams;

use super::answer::Binary;
use super::conditions::{Conditions, allows_range, precondition};
use super::download::{Download, WHOLE_FILE, parse_range};
use super::file_path::FilePath;
use super::file_types::{FileInfo, FileKind, quoted};
use super::problem::{Code, Problem, Result};
use super::request::{Checked, Pieces, Shared, switch};
use super::upload::upload;
use crate::caller::Caller;
use crate::http::{Hangup, header};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ReadQuery {
    /// As `/api/stat`. The document leaves it out, so that a read has one type of answer.
    #[serde(default, deserialize_with = "switch")]
    stat: bool,
    snapshot: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct StatQuery {
    /// Describe what a symlink leads to, and not the link.
    #[serde(default, deserialize_with = "switch")]
    follow: bool,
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
    /// If the path is a symlink, write what it leads to. Default: replace the link.
    #[serde(default, deserialize_with = "switch")]
    follow: bool,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct RemoveQuery {
    /// Also remove a directory that is not empty.
    #[serde(default, deserialize_with = "switch")]
    recursive: bool,
}

/// Read a file
///
/// A directory gives its entries as JSON, for which `/api/list` has a typed answer.
#[utoipa::path(get, path = "/api/files/{path}",
    params(FilePath, Conditions, ("snapshot" = Option<String>, Query, nullable = false, description = "Read the file as it is in the snapshot with this id or name"), ("Range" = Option<String>, Header, nullable = false, description = "One range of bytes")),
    responses(
        (status = 200, description = "The bytes", body = Binary, content_type = "application/octet-stream"),
        (status = 206, description = "The range", body = Binary, content_type = "application/octet-stream"),
        (status = 304, description = "It has an ETag that `If-None-Match` names"),
    ),
)]
pub async fn read(
    State(daemon): Shared,
    uri: Uri,
    Extension(hangup): Extension<Hangup>,
    Checked(Query(ReadQuery { stat, snapshot })): Checked<Query<ReadQuery>>,
    headers: HeaderMap,
) -> Result<Response> {
    let path = FilePath::of(&uri)?;
    let download =
        Download { mountd: daemon.mountd.clone(), path, follow: !stat, snapshot, hangup };
    get(download, stat, headers).await
}

/// Describe a file, directory or symlink
#[utoipa::path(get, path = "/api/stat/{path}", params(FilePath, StatQuery),
    responses((status = 200, description = "What is there", body = FileInfo)),
)]
pub async fn stat(
    State(daemon): Shared,
    uri: Uri,
    Extension(hangup): Extension<Hangup>,
    Checked(Query(StatQuery { follow })): Checked<Query<StatQuery>>,
    headers: HeaderMap,
) -> Result<Response> {
    let download = Download {
        mountd: daemon.mountd.clone(),
        path: FilePath::of(&uri)?,
        follow,
        snapshot: None,
        hangup,
    };
    get(download, true, headers).await
}

async fn get(download: Download, stat: bool, headers: HeaderMap) -> Result<Response> {
    let mut precondition = precondition(&headers)?;
    let known = precondition.if_none_match.take();
    let mut asked = parse_range(header(&headers, RANGE)).filter(|_| !stat);
    let (ticket, opened) = loop {
        let range = if stat { ByteRange::Last(0) } else { asked.unwrap_or(WHOLE_FILE) };
        let (ticket, opened) = download.open(range).await?;
        if asked.take_if(|_| !allows_range(&headers, &opened.info.etag)).is_none() {
            break (ticket, opened);
        }
    };
    let (path, info) = (&download.path, &opened.info);
    if !stat && !matches!(info.kind, workspace::FileKind::File | workspace::FileKind::Dir) {
        return Err(Problem::new(Code::Conflict, format_args!("{path} is not a regular file")));
    }
    if !stat && download.snapshot.is_some() && info.kind == workspace::FileKind::Dir {
        let cause = format!("{path} is a directory, and those of a snapshot are not listed");
        return Err(Problem::new(Code::Conflict, cause));
    }
    precondition.check(path, Some(info))?;
    if info.kind == workspace::FileKind::Dir && !stat {
        // A directory's etag does not cover the sizes and times in its listing.
        return download.listing(ticket).await;
    }
    let validator = [(ETAG, quoted(&info.etag)), (CACHE_CONTROL, "no-cache".to_owned())];
    let answer = if known.is_some_and(|etags| etags.matches(info)) {
        StatusCode::NOT_MODIFIED.into_response()
    } else if stat {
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
    let (path, Checked(Query(query))) = (FilePath::of(&uri)?, query?);
    if headers.contains_key(CONTENT_RANGE) || headers.contains_key(RANGE) {
        return Err(Problem::invalid(
            "an upload cannot be resumed: send it whole, with no Content-Range or Range",
        ));
    }
    let mode = query.mode.as_deref().map(parse_mode).transpose()?;
    let mtime_ms = query.mtime_ms.map(whole_milliseconds).transpose()?;
    let (follow, node) = (query.follow, query.bodiless_node(mode)?);
    if !path.is_empty() && uri.path().ends_with('/') && !matches!(node, Some(NewNode::Dir)) {
        return Err(Problem::invalid("a path that ends in a slash needs kind=dir"));
    }
    let precondition = precondition(&headers)?;
    let is_repeatable = precondition == Precondition::default();
    let write = |node| Write {
        path,
        follow,
        node,
        mode,
        mtime_ms,
        precondition,
        caller: caller.to_string(),
    };
    let info = FileInfo::from(match node {
        None => {
            upload(&daemon.mountd, |content| write(NewNode::File { content }), &mut body).await?
        }
        Some(_) if body.next().await?.is_some() => {
            return Err(Problem::invalid("only kind=file takes a body"));
        }
        Some(node) if is_repeatable => daemon.mountd.ask_of_files(write(node)).await?,
        Some(node) => daemon.mountd.change_once(write(node)).await?,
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
    let (path, precondition) = (FilePath::of(&uri)?, precondition(&headers)?);
    daemon
        .mountd
        .change_once(Remove { path, recursive, precondition, caller: caller.to_string() })
        .await?;
    Ok(StatusCode::NO_CONTENT)
}
