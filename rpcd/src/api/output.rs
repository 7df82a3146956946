//! A job's output, as server-sent events or as bare bytes.

use axum::body::Body;
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response, sse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::{TryStreamExt, stream};
use ipc::jobs::{Event, Outcome, Position};
use serde::Deserialize;
use utoipa::IntoParams;

use super::jobs::{JobId, JobPath};
use super::{
    Binary, Checked, Exit, INERT_BYTES, Result, SentEvent, Shared, Stream, event_stream,
    resume_after,
};
use crate::daemon::Daemon;
use crate::jobs::Follower;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct After {
    /// Resume after this seq. Default: from the oldest event in the log.
    #[param(format = "uint64")]
    pub after: Option<u64>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct OutputQuery {
    /// Resume after this seq. Default: from the oldest output in the log.
    #[param(format = "uint64")]
    after: Option<u64>,
    /// Default: both, in the order they were read.
    stream: Option<Stream>,
}

/// Follow a job's events
///
/// Server-sent events whose id is the seq: `stdout` and `stderr` with `{"base64":…}`, then `exit`
/// with an `Exit`, or `error` with a `Problem`. `Last-Event-ID` takes the place of `after`.
#[utoipa::path(get, path = "/api/jobs/{id}/events", params(JobPath, After), responses(
    (status = 200, description = "Up to the job's end", body = SentEvent, content_type = "text/event-stream"),
    (status = 204, description = "The exit has been seen, so an `EventSource` stops"),
))]
pub async fn events(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    Checked(Query(query)): Checked<Query<After>>,
    headers: HeaderMap,
) -> Result<Response> {
    let after = resume_after(&headers, query.after)?;
    let follower = follow(&daemon, id, after).await?;
    let info = &follower.info;
    // A lost job's exit follows whatever was seen, so its seq is not known.
    let is_over = info
        .exit
        .is_some_and(|exit| !matches!(exit.outcome, Outcome::Lost) || after > Some(info.last_seq));
    if is_over && after >= Some(info.last_seq) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    Ok(events_of(follower))
}

/// Follow a job's output
#[utoipa::path(get, path = "/api/jobs/{id}/output", params(JobPath, OutputQuery), responses(
    (status = 200, description = "Up to the job's end", body = Binary, content_type = "application/octet-stream"),
))]
pub async fn output(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    Checked(Query(query)): Checked<Query<OutputQuery>>,
) -> Result<Response> {
    Ok(output_of(follow(&daemon, id, query.after).await?, query.stream))
}

pub async fn follow(daemon: &Daemon, id: String, after: Option<u64>) -> Result<Follower> {
    Ok(daemon.jobs.follow(id, after.map_or(Position::Oldest, Position::After)).await?)
}

pub fn events_of(follower: Follower) -> Response {
    event_stream(updates(follower).map_ok(|(seq, event)| {
        let output = |bytes| format!(r#"{{"base64":"{}"}}"#, STANDARD.encode(bytes));
        let (name, data) = match event {
            Event::Stdout(bytes) => ("stdout", output(bytes)),
            Event::Stderr(bytes) => ("stderr", output(bytes)),
            Event::Exit(exit) => ("exit", serde_json::json!(Exit::from(exit)).to_string()),
        };
        sse::Event::default().id(seq.to_string()).event(name).data(data)
    }))
}

pub fn output_of(follower: Follower, only: Option<Stream>) -> Response {
    let bytes = updates(follower).try_filter_map(move |(_, event)| {
        std::future::ready(Ok(match event {
            Event::Stdout(bytes) if only != Some(Stream::Stderr) => Some(bytes),
            Event::Stderr(bytes) if only != Some(Stream::Stdout) => Some(bytes),
            _ => None,
        }))
    });
    (INERT_BYTES, Body::from_stream(bytes)).into_response()
}

fn updates(follower: Follower) -> impl futures_util::Stream<Item = Result<(u64, Event)>> {
    stream::try_unfold(follower, |mut follower| async move {
        Ok(follower.next().await?.map(|update| (update, follower)))
    })
}
