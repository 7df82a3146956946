//! A job's output, as server-sent events or as bare bytes.

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response, sse};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use ipc::jobs::{Error, Event, Info, Outcome, Position, Read, Selection, Update, Window};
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

/// How far back to look for the last lines, until they are found.
const LOOK_BACK_BYTES: [u64; 3] = [64 << 10, 2 << 20, u64::MAX];

pub struct Logged {
    pub seq: u64,
    /// Of its stream, just before it.
    pub skipped_bytes: u64,
    pub event: Event,
}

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

impl OutputQuery {
    fn missing_bytes(&self, info: &Info) -> u64 {
        if self.after.is_none() { missing_bytes(info, self.stream) } else { 0 }
    }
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
    let mut missing = None;
    let (info, bytes) = if let Some(lines) = query.tail {
        // It comes first, so that nothing is lost between the last lines and what follows them.
        let later = match query.follow {
            true => Some(daemon.jobs.follow(id.clone(), Position::Tail).await?),
            false => None,
        };
        let last = later.as_ref().map_or(u64::MAX, |later| later.info.last_seq);
        let (info, excerpt) = last_lines(&daemon, &id, &query, lines, last).await?;
        missing = Some(if excerpt.is_partial { excerpt.cut_bytes } else { 0 });
        let later = bytes_of(stream::iter(later).flat_map(updates), only, partial);
        (info, stream::iter([Ok(Bytes::from_owner(excerpt))]).chain(later).boxed())
    } else if query.follow {
        let follower = follow(&daemon, id, after).await?;
        (follower.info.clone(), bytes_of(updates(follower), only, partial).boxed())
    } else {
        let selection = Selection { windows: windows(only, u64::MAX), is_merged: after.is_none() };
        let (info, events) = logged(&daemon, Read { id, at_end: false, selection }).await?;
        let events = events.try_filter(move |logged| std::future::ready(Some(logged.seq) > after));
        (info, bytes_of(events.map_ok(|it| (it.seq, it.event)), only, partial).boxed())
    };
    if after.is_some_and(|after| after < info.whole_after) {
        return Err(Error::Truncated.into());
    }
    let missing = missing.unwrap_or_else(|| query.missing_bytes(&info));
    if missing > 0 && !query.partial {
        return Err(incomplete(format_args!("the first {missing} bytes have left the log")));
    }
    if info.exit.is_some_and(|exit| exit.outcome == Outcome::Lost) && !query.partial {
        return Err(incomplete(LOST));
    }
    let header = [("computerd-missing-bytes", missing.to_string())];
    Ok((header, INERT_BYTES, Body::from_stream(bytes)).into_response())
}

/// Of the output up to the seq `last`.
async fn last_lines(
    daemon: &Daemon,
    id: &str,
    query: &OutputQuery,
    lines: u32,
    last: u64,
) -> Result<(Info, Excerpt)> {
    let begin = |missing| Excerpt::new(MAX_BYTES, Some(lines as usize), missing);
    for tail in LOOK_BACK_BYTES {
        let is_merged = query.after.is_none() && !query.follow;
        let selection = Selection { windows: windows(query.stream, tail), is_merged };
        let (info, mut events) =
            logged(daemon, Read { id: id.into(), at_end: false, selection }).await?;
        let (mut excerpt, mut is_whole) = (begin(query.missing_bytes(&info)), true);
        while let Some(Logged { seq, skipped_bytes, event }) = events.try_next().await? {
            // What came before has gaps.
            if skipped_bytes > 0 {
                (excerpt, is_whole) = (begin(skipped_bytes), false);
            }
            if let Event::Stdout(output) | Event::Stderr(output) = event
                && Some(seq) > query.after
                && seq <= last
            {
                excerpt.push(&output);
            }
        }
        excerpt.trim();
        if is_whole || !excerpt.is_partial {
            return Ok((info, excerpt));
        }
    }
    Err(Error::Failed("the log was not given whole".into()).into())
}

fn windows(only: Option<Stream>, tail: u64) -> [Window; 2] {
    let is_wanted = |stream| only.is_none_or(|only| only == stream);
    [Stream::Stdout, Stream::Stderr].map(|it| Window::last(if is_wanted(it) { tail } else { 0 }))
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

pub async fn logged(
    daemon: &Daemon,
    read: Read,
) -> Result<(Info, BoxStream<'static, Result<Logged>>)> {
    let (info, call) = daemon.jobs.open(read).await?;
    let events = stream::try_unfold(call, |mut call| async move {
        match call.item().await.map_err(lost)?? {
            Update::Event { seq, skipped_bytes, event } => {
                Ok(Some((Logged { seq, skipped_bytes, event }, call)))
            }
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
