//! A directory as one tar stream, which only mountd reads or makes.

use axum::Json;
use axum::body::Body;
use axum::extract::{Extension, State};
use axum::http::Uri;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use ipc::workspace::{self, Pack, Unpack, Whole};

use super::answer::{Binary, INERT_BYTES};
use super::download::pieces_of;
use super::file_path::FilePath;
use super::file_types::Unpacked;
use super::problem::Result;
use super::request::{Pieces, Shared};
use super::upload::upload;
use crate::caller::Caller;
use crate::http::Hangup;
use crate::workspace::lost;

/// Download a directory as a tar stream
///
/// Its paths are relative to the directory. If something in it cannot be read, the answer is cut short.
#[utoipa::path(get, path = "/api/archive/{path}", params(FilePath), responses(
    (status = 200, description = "The stream", body = Binary, content_type = "application/octet-stream"),
))]
pub async fn read_archive(
    State(daemon): Shared,
    uri: Uri,
    Extension(hangup): Extension<Hangup>,
) -> Result<Response> {
    let (path, ticket) = (FilePath::of(&uri)?, daemon.mountd.files.enter(1).await);
    let (content, mut calling) = daemon.mountd.open(Pack { path }).await?;
    let end = async move { calling.item().await.map_err(lost)?.map(|Whole| Vec::new()) };
    let pieces = pieces_of(content, u64::MAX)?.map_err(lost).chain(stream::once(end));
    let pieces = ticket.relay(pieces, move || hangup.0.cancel());
    let body = stream::try_unfold(pieces, |mut pieces| async move {
        Result::Ok(pieces.next().await?.transpose()?.map(|piece| (piece, pieces)))
    });
    Ok((INERT_BYTES, Body::from_stream(body)).into_response())
}

/// Unpack a tar stream into a directory
///
/// The directory is made if it is missing, and files replace those that are there. An archive that
/// is bad, cut short or leads outside changes nothing.
#[utoipa::path(put, path = "/api/archive/{path}", params(FilePath),
    request_body(content = Binary, content_type = "application/octet-stream"),
    responses((status = 200, description = "What it held", body = Unpacked)),
)]
pub async fn write_archive(
    State(daemon): Shared,
    uri: Uri,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Json<Unpacked>> {
    let mut body = Pieces::new(body);
    let (path, caller) = (FilePath::of(&uri)?, caller.to_string());
    let workspace::Unpacked { entries, bytes, skipped } =
        upload(&daemon.mountd, |content| Unpack { path, content, caller }, &mut body).await?;
    Ok(Json(Unpacked { entries, bytes, skipped }))
}
