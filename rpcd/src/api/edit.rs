//! Changing what is there: replacing text in a file, and moving.

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, State};
use axum::http::header::ETAG;
use axum::http::{HeaderMap, Uri};
use axum::response::IntoResponse;
use ipc::workspace::{self, Move, ReplaceText};

use super::conditions::{Conditions, precondition};
use super::file_path::FilePath;
use super::file_types::{EditRequest, EditResult, FileInfo, MoveRequest, Replacement};
use super::problem::{Problem, Result};
use super::request::{Shared, read_json};
use crate::caller::Caller;

/// Replace exact text in a file
///
/// All the edits are made, or none. The mode and the line endings are kept. It fails with
/// `text_not_found` or `text_ambiguous` unless each `old` occurs once, or has `all`.
#[utoipa::path(post, path = "/api/edit/{path}", params(FilePath, Conditions), request_body = EditRequest,
    responses((status = 200, description = "Edited", body = EditResult)),
)]
pub async fn edit(
    State(daemon): Shared,
    uri: Uri,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Result<impl IntoResponse> {
    let EditRequest { edits } = read_json(body).await?;
    let convert = |Replacement { old, new, all }| workspace::Replacement { old, new, all };
    let (path, edits) = (FilePath::of(&uri)?, edits.into_iter().map(convert).collect());
    let call = ReplaceText {
        path,
        edits,
        precondition: precondition(&headers)?,
        caller: caller.to_string(),
    };
    let replaced = daemon.mountd.change_once(call).await?;
    let file = FileInfo::from(replaced.info);
    Ok(([(ETAG, file.etag.clone())], Json(EditResult { replacements: replaced.count, file })))
}

/// Move or rename a file, directory or symlink
///
/// In one step. The conditions are about `from`.
#[utoipa::path(post, path = "/api/move", params(Conditions), request_body = MoveRequest,
    responses((status = 200, description = "What is at the new path", body = FileInfo)),
)]
pub async fn move_path(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<FileInfo>> {
    let MoveRequest { from, to, overwrite } = read_json(body).await?;
    if to.ends_with('/') && !from.ends_with('/') {
        return Err(Problem::invalid("'to' ends in a slash: give the whole new path"));
    }
    let call = Move {
        from,
        to,
        overwrite,
        precondition: precondition(&headers)?,
        caller: caller.to_string(),
    };
    Ok(Json(daemon.mountd.change_once(call).await?.into()))
}
