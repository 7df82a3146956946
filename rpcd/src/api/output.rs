//! A job's output, as server-sent events or as bare bytes.

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response, sse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use ipc::jobs::{Error, Event, Info, Outcome, Position, Read, Update};
use serde::Deserialize;
use utoipa::IntoParams;

use super::excerpt::{Excerpt, MAX_BYTES};
use super::{
    Binary, Checked, Code, Exit, INERT_BYTES, Problem, Result, Shared, Stream, event_stream,
    resume_after,
};
use crate::daemon::Daemon;
use crate::jobs::{Follower, lost};

const LOST: &str = "the job's keeper was killed, so the end of its output may be missing";

type Events = BoxStream<'static, Result<(u64, Event)>>;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct JobPath {
    /// The job's id.
    #[param(example = "build")]
    pub id: String,
}

pub type JobId = Checked<Path<JobPath>>;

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
    /// Give what there is, even if the start has left the log or the job was lost.
    #[serde(default, deserialize_with = "super::request::switch")]
    partial: bool,
    /// Go on to the job's end. With false, give the output so far.
    #[serde(default = "yes", deserialize_with = "super::request::switch")]
    #[param(default = true)]
    follow: bool,
    /// Start with only this many lines of the output so far.
    #[param(format = "uint32")]
    tail: Option<u32>,
}

fn yes() -> bool {
    true
}

/// Follow a job's events
///
/// Server-sent events whose id is the seq: `stdout` and `stderr` with `{"base64":…}`, then `exit`
/// with an `Exit`, or `error` with a `Problem`. `Last-Event-ID` takes the place of `after`. Without
/// either, `gap` comes first if the start has left the log, with `stdoutBytes` and `stderrBytes`.
#[utoipa::path(get, path = "/api/jobs/{id}/events", params(JobPath, After), responses(
    (status = 200, description = "Up to the job's end", body = String, content_type = "text/event-stream"),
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
    if info.exit.is_some() && after >= Some(info.last_seq) {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let [stdout, stderr] = [Stream::Stdout, Stream::Stderr].map(|of| missing_bytes(info, Some(of)));
    let gap = (after.is_none() && stdout + stderr > 0).then(|| {
        let missing = serde_json::json!({"stdoutBytes": stdout, "stderrBytes": stderr});
        Ok(sse::Event::default().event("gap").data(missing.to_string()))
    });
    Ok(event_stream(stream::iter(gap).chain(sent_events(follower))))
}

/// Read a job's output
///
/// Output that is known to be incomplete is refused with `output_gone`, unless `partial` is set. If
/// it turns out so later, the connection is cut before the body's end.
#[utoipa::path(get, path = "/api/jobs/{id}/output", params(JobPath, OutputQuery), responses(
    (status = 200, description = "Up to the job's end", body = Binary, content_type = "application/octet-stream",
        headers(("Computerd-Missing-Bytes" = u64, description = "How much of the start is left out"))),
))]
pub async fn output(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    Checked(Query(query)): Checked<Query<OutputQuery>>,
) -> Result<Response> {
    let OutputQuery { after, stream: only, partial, .. } = query;
    // It comes first, so that nothing is lost between the last lines and what follows them.
    let later = match query.follow && query.tail.is_some() {
        true => Some(daemon.jobs.follow(id.clone(), Position::Tail).await?),
        false => None,
    };
    let (info, events) = if query.follow && later.is_none() {
        let follower = follow(&daemon, id, after).await?;
        (follower.info.clone(), updates(follower).boxed())
    } else {
        logged(&daemon, id, false).await?
    };
    if after.is_some_and(|after| after < info.whole_after) {
        return Err(Error::Truncated.into());
    }
    let mut missing = if after.is_none() { missing_bytes(&info, only) } else { 0 };
    let last = later.as_ref().map_or(u64::MAX, |later| later.info.last_seq);
    let events =
        events.try_filter(move |&(seq, _)| std::future::ready(Some(seq) > after && seq <= last));
    let mut bytes = bytes_of(events, only, partial).boxed();
    if let Some(lines) = query.tail {
        let mut excerpt = Excerpt::new(MAX_BYTES, Some(lines as usize), missing);
        while let Some(output) = bytes.try_next().await? {
            excerpt.push(&output);
        }
        excerpt.trim();
        missing = if excerpt.is_partial { excerpt.cut_bytes } else { 0 };
        let later = bytes_of(stream::iter(later).flat_map(updates), only, partial);
        bytes = stream::iter([Ok(Bytes::from_owner(excerpt))]).chain(later).boxed();
    }
    if missing > 0 && !query.partial {
        return Err(incomplete(format_args!("the first {missing} bytes have left the log")));
    }
    if info.exit.is_some_and(|exit| exit.outcome == Outcome::Lost) && !query.partial {
        return Err(incomplete(LOST));
    }
    let header = [("computerd-missing-bytes", missing.to_string())];
    Ok((header, INERT_BYTES, Body::from_stream(bytes)).into_response())
}

fn missing_bytes(info: &Info, of: Option<Stream>) -> u64 {
    match of {
        Some(Stream::Stdout) => info.missing_stdout_bytes,
        Some(Stream::Stderr) => info.missing_stderr_bytes,
        None => info.missing_stdout_bytes + info.missing_stderr_bytes,
    }
}

fn incomplete(cause: impl std::fmt::Display) -> Problem {
    Problem::new(Code::OutputGone, format_args!("{cause}; add partial=true for what is there"))
}

pub async fn follow(daemon: &Daemon, id: String, after: Option<u64>) -> Result<Follower> {
    Ok(daemon.jobs.follow(id, after.map_or(Position::Oldest, Position::After)).await?)
}

/// What the log holds now, or at the job's end.
pub async fn logged(daemon: &Daemon, id: String, at_end: bool) -> Result<(Info, Events)> {
    let (info, call) = daemon.jobs.open(Read { id, at_end }).await?;
    let events = stream::try_unfold(call, |mut call| async move {
        match call.item().await.map_err(lost)?? {
            Update::Event { seq, event } => Ok(Some(((seq, event), call))),
            Update::End => Ok(None),
            Update::Disposed => Err(deleted()),
        }
    });
    Ok((info, events.boxed()))
}

fn deleted() -> Problem {
    Problem::new(Code::NotFound, "the job was deleted")
}

pub fn events_of(follower: Follower) -> Response {
    event_stream(sent_events(follower))
}

fn sent_events(follower: Follower) -> impl futures_util::Stream<Item = Result<sse::Event>> {
    updates(follower).map_ok(|(seq, event)| {
        let output = |bytes| format!(r#"{{"base64":"{}"}}"#, STANDARD.encode(bytes));
        let (name, data) = match event {
            Event::Stdout(bytes) => ("stdout", output(bytes)),
            Event::Stderr(bytes) => ("stderr", output(bytes)),
            Event::Exit(exit) => ("exit", serde_json::json!(Exit::from(exit)).to_string()),
        };
        sse::Event::default().id(seq.to_string()).event(name).data(data)
    })
}

pub fn output_of(follower: Follower) -> Response {
    (INERT_BYTES, Body::from_stream(bytes_of(updates(follower), None, false))).into_response()
}

fn bytes_of(
    events: impl futures_util::Stream<Item = Result<(u64, Event)>>,
    only: Option<Stream>,
    partial: bool,
) -> impl futures_util::Stream<Item = Result<Bytes>> {
    events.try_filter_map(move |(_, event)| {
        std::future::ready(match event {
            Event::Stdout(bytes) if only != Some(Stream::Stderr) => Ok(Some(bytes)),
            Event::Stderr(bytes) if only != Some(Stream::Stdout) => Ok(Some(bytes)),
            Event::Exit(exit) if exit.outcome == Outcome::Lost && !partial => Err(incomplete(LOST)),
            _ => Ok(None),
        })
    })
}

/// The job's next event. Its deletion is an error, since it ends the events without an exit.
pub async fn next(follower: &mut Follower) -> Result<Option<(u64, Event)>> {
    match follower.next().await? {
        None if follower.was_disposed => Err(deleted()),
        next => Ok(next),
    }
}

fn updates(follower: Follower) -> impl futures_util::Stream<Item = Result<(u64, Event)>> {
    stream::try_unfold(follower, |mut follower| async move {
        Ok(next(&mut follower).await?.map(|update| (update, follower)))
    })
}
