//! Starting jobs, and acting on them.

use std::path::Path as FilePath;

use axum::body::{Body, Bytes};
use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::header::LOCATION;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::StreamExt;
use ipc::jobs::{
    self, CloseStdin, Dispose, Inspect, Interface, JobCall, JobSpec, Origin, Program, Resize,
    Signal, Stdin, Timeout, Write,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use super::feeder::Feeder;
use super::output::{self, JobId, JobPath};
use super::{
    Binary, Checked, Follow, Job, JobList, JobResult, NewJob, Problem, Result, Shared,
    SignalRequest, TerminalSize, drain, read_json, result,
};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::jobs::{Follower, signal_number, timeout};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartQuery {
    follow: Option<Follow>,
}

/// Start a job
///
/// A command that cannot start is a job too, which ends at once with the reason on stderr.
/// `?follow=result`, `output` or `events` answers with that in place of the job.
#[utoipa::path(post, path = "/api/jobs", request_body = NewJob, responses(
    (status = 201, description = "The job", body = Job),
))]
pub async fn start(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    Checked(Query(query)): Checked<Query<StartQuery>>,
    body: Body,
) -> Result<Response> {
    let mut job: NewJob = read_json(body).await?;
    let (most_bytes, wait_ms) = match query.follow {
        Some(Follow::Result) => (job.max_output_bytes.take(), job.wait_ms.take()),
        _ => (None, None),
    };
    let most_bytes = result::most_bytes(most_bytes)?;
    let follower = launch(&daemon, &caller, job).await?;
    let location = [(LOCATION, job_path(&follower.info.id))];
    let answer = match query.follow {
        None => Json(Job::from(follower.info)).into_response(),
        Some(Follow::Events) => output::events_of(follower),
        Some(Follow::Output) => output::output_of(follower),
        Some(Follow::Result) => result::of(follower, most_bytes, wait_ms).await?,
    };
    Ok((StatusCode::CREATED, location, answer).into_response())
}

/// Run a job, and answer with its output and status
///
/// The same as `POST /api/jobs?follow=result`.
#[utoipa::path(post, path = "/api/run", request_body = NewJob, responses(
    (status = 201, description = "It has ended, or `waitMs` is over", body = JobResult),
))]
pub async fn run(daemon: Shared, caller: Extension<Caller>, body: Body) -> Result<Response> {
    start(daemon, caller, Checked(Query(StartQuery { follow: Some(Follow::Result) })), body).await
}

/// Where a job is in the API.
pub fn job_path(id: &str) -> String {
    const RESERVED: &percent_encoding::AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    format!("/api/jobs/{}", utf8_percent_encode(id, RESERVED))
}

pub async fn launch(daemon: &Daemon, caller: &Caller, job: NewJob) -> Result<Follower> {
    let program = match (job.argv, job.source) {
        (Some(argv), None) if !argv.is_empty() => Program::Argv(argv),
        (None, Some(source)) => Program::Shell(source),
        _ => return Err(Problem::invalid("give either 'source' or an 'argv' that is not empty")),
    };
    if job.max_output_bytes.is_some() || job.wait_ms.is_some() {
        return Err(Problem::invalid("'maxOutputBytes' and 'waitMs' need ?follow=result"));
    }
    let stdin = match (job.input, job.terminal, job.stdin == Some(true)) {
        (None, Some(size), _) => Stdin::Terminal(size.into()),
        (None, None, true) => Stdin::Pipe,
        (None, None, false) => Stdin::Null,
        (Some(input), None, false) => Stdin::Bytes(input.into()),
        _ => return Err(Problem::invalid("'input' goes with neither 'stdin' nor 'terminal'")),
    };
    // Short, since people type it.
    let id = job.id.unwrap_or_else(|| hex::encode(&uuid::Uuid::new_v4().as_bytes()[10..]));
    let workspace = FilePath::new(&daemon.config.mount_point);
    let origin = Origin { interface: Interface::Api, caller: caller.to_string() };
    let limits = job.limits.unwrap_or_default();
    let env = job.env.into_iter().flatten();
    let own_timeout = job.timeout_ms.map(|ms| Timeout::Own(timeout(ms)));
    let spec = JobSpec {
        cwd: job.cwd.map(|cwd| workspace.join(cwd).to_string_lossy().into_owned()),
        env: env.filter_map(|(name, value)| Some((name, value?))).collect(),
        stdin,
        timeout: own_timeout.unwrap_or(Timeout::Unset { usual: None }),
        limits: jobs::Limits {
            memory_bytes: limits.memory_bytes,
            processes: limits.processes,
            cpu_weight: limits.cpu_weight,
        },
        retention: jobs::Retention { without_cwd: true, ..Default::default() },
        undoable: job.undoable,
        ..JobSpec::new(id, origin, program)
    };
    Ok(daemon.jobs.start(spec).await?)
}

/// List jobs
///
/// Those of every interface. An ended job is kept for `EXEC_RETENTION_MS`, and while it has leftovers.
#[utoipa::path(get, path = "/api/jobs", responses((status = 200, description = "The jobs", body = JobList)))]
pub async fn list(State(daemon): Shared) -> Result<Json<JobList>> {
    let mut jobs = daemon.jobs.list().await?;
    jobs.sort_by_key(|info| info.started_at);
    Ok(Json(JobList { jobs: jobs.into_iter().map(Job::from).collect() }))
}

/// Inspect a job
#[utoipa::path(get, path = "/api/jobs/{id}", params(JobPath), responses((status = 200, description = "The job", body = Job)))]
pub async fn inspect(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
) -> Result<Json<Job>> {
    Ok(Json(daemon.jobs.ask(Inspect { id }).await?.into()))
}

/// Kill a job and forget it
///
/// The leftovers of an ended job are killed too.
#[utoipa::path(delete, path = "/api/jobs/{id}", params(JobPath), responses((status = 204, description = "It is gone, or never was")))]
pub async fn dispose(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
) -> Result<StatusCode> {
    order(&daemon, Dispose { id, spare_leftovers: false }).await
}

/// Signal every process of a job
///
/// The leftovers of an ended job get it too. If there are none, the answer is `job_ended`.
#[utoipa::path(post, path = "/api/jobs/{id}/signal", params(JobPath), request_body = SignalRequest, responses((status = 204, description = "Sent")))]
pub async fn signal(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    body: Body,
) -> Result<StatusCode> {
    order(&daemon, signal_request(id, &read_json::<SignalRequest>(body).await?.signal)?).await
}

pub fn signal_request(id: String, name: &str) -> Result<Signal> {
    let unknown = || Problem::invalid(format_args!("'{name:.40}' is not a signal"));
    Ok(Signal { id, signal: signal_number(name).ok_or_else(unknown)? })
}

/// Write to a job's stdin
///
/// The body is streamed. The answer comes when the job's input has taken all of it.
#[utoipa::path(post, path = "/api/jobs/{id}/stdin", params(JobPath), request_body(content = Option<Binary>, content_type = "application/octet-stream"), responses((status = 204, description = "Written")))]
pub async fn write_stdin(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    body: Body,
) -> Result<StatusCode> {
    let mut body = body.into_data_stream();
    let written = async {
        // An empty write gives an empty body the same errors as any other.
        order(&daemon, Write { id: id.clone(), data: Bytes::new() }).await?;
        let mut feeder = Feeder::new(&daemon.jobs, &id);
        while let Some(data) = feeder.idle_until(body.next()).await {
            feeder.feed(data.map_err(Problem::invalid)?).await?;
        }
        Ok(StatusCode::NO_CONTENT)
    };
    let written = written.await;
    drain(body);
    written
}

/// Close a job's stdin
///
/// A terminal gets its end-of-file character, and stays open.
#[utoipa::path(delete, path = "/api/jobs/{id}/stdin", params(JobPath), responses((status = 204, description = "Closed")))]
pub async fn close_stdin(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
) -> Result<StatusCode> {
    order(&daemon, CloseStdin { id }).await
}

/// Resize a job's terminal
#[utoipa::path(put, path = "/api/jobs/{id}/terminal", params(JobPath), request_body = TerminalSize, responses((status = 204, description = "Resized")))]
pub async fn resize(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    body: Body,
) -> Result<StatusCode> {
    order(&daemon, Resize { id, size: read_json::<TerminalSize>(body).await?.into() }).await
}

pub async fn order(daemon: &Daemon, call: impl JobCall<Reply = ()>) -> Result<StatusCode> {
    daemon.jobs.ask(call).await?;
    Ok(StatusCode::NO_CONTENT)
}
