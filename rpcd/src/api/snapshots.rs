//! Snapshots, diffs, restores and undos. mountd writes the long answers, and they are passed on.

use std::io;

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::stream;
use ipc::call::Calling;
use ipc::jobs::Inspect;
use ipc::snapshots::{
    Compare, DeleteSnapshot, Difference, Form, Goal, ListSnapshots, Piece, Restore, Restored,
    Snapshot, SnapshotList, Span, TakeSnapshot,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::answer::INERT_BYTES;
use super::output::{JobId, JobPath};
use super::problem::{Code, Problem, Result};
use super::request::{Checked, Shared, parse_json, read_body};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::{Hangup, json};
use crate::lane::Ticket;
use crate::workspace::{MountdCall, lost};

const MAX_PATHS: usize = 10_000;

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSnapshot {
    /// Not a number. A snapshot with a name is never dropped to make room.
    #[schema(min_length = 1, max_length = 100, examples("clean"))]
    pub name: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RestoreRequest {
    /// Only what is at or below these. Default: everything.
    #[schema(min_items = 1)]
    pub paths: Option<Vec<String>>,
    /// Change nothing, and say what would change.
    pub dry_run: Option<bool>,
}

#[derive(Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct UndoRequest {
    /// Go ahead although others wrote while the job ran. It does not override a conflict.
    pub force: Option<bool>,
    /// Change nothing, and say what would change.
    pub dry_run: Option<bool>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct SnapshotPath {
    /// The snapshot's id or name.
    #[param(example = "clean")]
    id: String,
}

#[derive(Default, IntoParams)]
#[into_params(parameter_in = Query)]
struct DiffQuery {
    /// A snapshot's id or name. Give this or `job`.
    #[param(example = "clean")]
    from: Option<String>,
    /// Another snapshot. Default: the workspace as it is.
    to: Option<String>,
    /// An undoable job, from its start to its end.
    job: Option<String>,
    /// Only what is at or below these.
    #[param(required = false)]
    path: Vec<String>,
}

type Parameters = Checked<Query<Vec<(String, String)>>>;

/// Take a snapshot
#[utoipa::path(post, path = "/api/snapshots", operation_id = "takeSnapshot", request_body = Option<NewSnapshot>,
    responses((status = 201, description = "Taken", body = Snapshot)),
)]
pub async fn take(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<(StatusCode, Json<Snapshot>)> {
    let NewSnapshot { name } = read_options(body).await?;
    let taken = daemon.mountd.change_once(TakeSnapshot { name, caller: caller.to_string() });
    Ok((StatusCode::CREATED, Json(taken.await?)))
}

/// List snapshots
#[utoipa::path(get, path = "/api/snapshots", operation_id = "listSnapshots",
    responses((status = 200, description = "The snapshots", body = SnapshotList)),
)]
pub async fn list(State(daemon): Shared, Extension(hangup): Extension<Hangup>) -> Result<Response> {
    Ok(json(text_of(&daemon, ListSnapshots, hangup).await?))
}

/// Delete a snapshot
#[utoipa::path(delete, path = "/api/snapshots/{id}", operation_id = "deleteSnapshot", params(SnapshotPath),
    responses((status = 204, description = "Deleted")),
)]
pub async fn delete(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    Checked(Path(SnapshotPath { id })): Checked<Path<SnapshotPath>>,
) -> Result<StatusCode> {
    daemon.mountd.change_once(DeleteSnapshot { snapshot: id, caller: caller.to_string() }).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Restore a snapshot
///
/// It first takes a snapshot, which undoes it. What no snapshot has is left alone.
#[utoipa::path(post, path = "/api/snapshots/{id}/restore", operation_id = "restoreSnapshot", params(SnapshotPath),
    request_body = Option<RestoreRequest>, responses((status = 200, description = "What changed", body = Restored)),
)]
pub async fn restore(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    Extension(hangup): Extension<Hangup>,
    Checked(Path(SnapshotPath { id })): Checked<Path<SnapshotPath>>,
    body: Body,
) -> Result<Response> {
    let RestoreRequest { paths, dry_run } = read_options(body).await?;
    if paths.as_ref().is_some_and(Vec::is_empty) {
        return Err(Problem::invalid(
            "'paths' may not be empty: leave it out to restore everything",
        ));
    }
    let goal = Goal::Snapshot { snapshot: id, paths: checked(paths.unwrap_or_default())? };
    put_back(&daemon, goal, dry_run, &caller, hangup).await
}

/// Undo a job
///
/// Puts back the paths that an undoable job changed. If one of them has changed since, nothing is
/// done, and the answer is `conflict`.
#[utoipa::path(post, path = "/api/jobs/{id}/undo", operation_id = "undoJob", params(JobPath),
    request_body = Option<UndoRequest>, responses((status = 200, description = "What changed", body = Restored)),
)]
pub async fn undo(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    Extension(hangup): Extension<Hangup>,
    Checked(Path(JobPath { id })): JobId,
    body: Body,
) -> Result<Response> {
    let UndoRequest { force, dry_run } = read_options(body).await?;
    if check_job(&daemon, &id).await? {
        return Err(Problem::new(Code::JobRunning, "the job is still running"));
    }
    put_back(&daemon, Goal::Undo { job: id, force: force == Some(true) }, dry_run, &caller, hangup)
        .await
}

/// Returns whether it is running. mountd may know an earlier job by the same id.
async fn check_job(daemon: &Daemon, id: &str) -> Result<bool> {
    match daemon.jobs.ask(Inspect { id: id.to_owned() }).await {
        Ok(job) if job.is_undoable => Ok(job.exit.is_none()),
        Ok(_) => Err(Problem::new(
            Code::Conflict,
            "the job was not undoable, so no snapshot has its start",
        )),
        Err(ipc::jobs::Error::Unknown) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// The call is made once: a repeat would name the wrong snapshot to undo it.
async fn put_back(
    daemon: &Daemon,
    goal: Goal,
    dry_run: Option<bool>,
    caller: &Caller,
    hangup: Hangup,
) -> Result<Response> {
    let call = Restore { goal, dry_run: dry_run == Some(true), caller: caller.to_string() };
    let ticket = daemon.mountd.files.enter(1).await;
    let mut calling = daemon.mountd.call(call).await.map_err(lost)?;
    calling.reply().await.map_err(lost)??;
    Ok(json(pass_on(ticket, calling, hangup).await?))
}

/// Show changes as a unified diff
///
/// `git apply` takes it. A binary file is only named.
#[utoipa::path(get, path = "/api/diff", operation_id = "diff", params(DiffQuery),
    responses((status = 200, description = "The diff", body = String, content_type = "text/plain")),
)]
pub async fn diff(
    State(daemon): Shared,
    Extension(hangup): Extension<Hangup>,
    Checked(Query(parameters)): Parameters,
) -> Result<Response> {
    let body =
        text_of(&daemon, comparison(&daemon, parameters, Form::Patch).await?, hangup).await?;
    Ok(([("content-type", "text/plain; charset=utf-8")], (INERT_BYTES, body)).into_response())
}

/// List the paths that changed
#[utoipa::path(get, path = "/api/diff/paths", operation_id = "diffPaths",
    params(DiffQuery, ("lines" = Option<bool>, Query, nullable = false, description = "Count the lines that were added and removed")),
    responses((status = 200, description = "The paths", body = Difference)),
)]
pub async fn diff_paths(
    State(daemon): Shared,
    Extension(hangup): Extension<Hangup>,
    Checked(Query(mut parameters)): Parameters,
) -> Result<Response> {
    let lines = parameters.iter().position(|(name, _)| name == "lines");
    let lines = lines.map_or(Ok(false), |at| ipc::units::boolean(&parameters.remove(at).1));
    let lines = lines.map_err(|fault| Problem::invalid(format_args!("'lines' {fault}")))?;
    let form = if lines { Form::PathsAndLines } else { Form::Paths };
    Ok(json(text_of(&daemon, comparison(&daemon, parameters, form).await?, hangup).await?))
}

async fn comparison(
    daemon: &Daemon,
    parameters: Vec<(String, String)>,
    form: Form,
) -> Result<Compare> {
    let mut query = DiffQuery::default();
    for (name, value) in parameters {
        match &*name {
            "from" if query.from.is_none() => query.from = Some(value),
            "to" if query.to.is_none() => query.to = Some(value),
            "job" if query.job.is_none() => query.job = Some(value),
            "path" => query.path.push(value),
            _ => {
                return Err(Problem::invalid(format_args!(
                    "parameter '{name:.40}' is unknown, or given twice"
                )));
            }
        }
    }
    let span = match (query.from, query.to, query.job) {
        (Some(from), to, None) => Span::Between { from, to },
        (None, None, Some(job)) => check_job(daemon, &job).await.map(|_| Span::Job(job))?,
        _ => return Err(Problem::invalid("give either 'from', with or without 'to', or 'job'")),
    };
    Ok(Compare { span, paths: checked(query.path)?, form })
}

/// An empty one is more likely an unset variable than a wish for everything.
fn checked(paths: Vec<String>) -> Result<Vec<String>> {
    if paths.len() > MAX_PATHS {
        return Err(Problem::invalid(format_args!("at most {MAX_PATHS} paths may be given")));
    }
    if paths.iter().any(String::is_empty) {
        return Err(Problem::invalid("a path may not be empty; '.' is the workspace"));
    }
    Ok(paths)
}

/// No body is as good as `{}`.
async fn read_options<T: DeserializeOwned + Default>(body: Body) -> Result<T> {
    let (bytes, _room) = read_body(body).await?;
    if bytes.trim_ascii().is_empty() { Ok(T::default()) } else { parse_json(&bytes) }
}

async fn text_of<C: MountdCall<Reply = (), Item = Piece> + 'static>(
    daemon: &Daemon,
    call: C,
    hangup: Hangup,
) -> Result<Body> {
    let ticket = daemon.mountd.files.enter(1).await;
    pass_on(ticket, daemon.mountd.open(call).await?.1, hangup).await
}

/// An error before the first piece is the answer. A later one breaks the body off.
async fn pass_on<C: MountdCall<Item = Piece> + 'static>(
    ticket: Ticket,
    mut calling: Calling<C>,
    hangup: Hangup,
) -> Result<Body> {
    let Some(first) = calling.item().await.map_err(lost)?? else { return Ok(Body::empty()) };
    let pieces = stream::unfold(calling, |mut calling| async move {
        Some((calling.item().await.map_err(lost).flatten(), calling))
    });
    let pieces = ticket.relay(pieces, move || hangup.0.cancel());
    Ok(Body::from_stream(stream::try_unfold(
        (Some(first), pieces),
        |(first, mut pieces)| async move {
            let piece = match first {
                None => pieces
                    .next()
                    .await?
                    .ok_or_else(|| lost(io::ErrorKind::UnexpectedEof.into()))??,
                first => first,
            };
            Result::Ok(piece.map(|piece| (piece, (None, pieces))))
        },
    )))
}
