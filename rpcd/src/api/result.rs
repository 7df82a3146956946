//! A job's output and status in one answer.

use std::time::Duration;

use axum::body::Bytes;
use axum::extract::{Path, Query, State};
use axum::response::Response;
use futures_util::TryStreamExt;
use ipc::jobs::{Event, Info, Read, Selection, Window};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::excerpt::{DEFAULT_BYTES, Excerpt, MAX_BYTES};
use super::output::{self, JobId, JobPath, Logged};
use super::{Checked, Code, Exit, Problem, Result, Shared};
use crate::jobs::Follower;
use crate::stop::{self, Stop};

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobResult {
    pub id: String,
    /// Where output is left out, a line says how much.
    pub stdout: String,
    pub stderr: String,
    /// Null while the job runs.
    pub exit: Option<Exit>,
    /// How much of each is left out.
    pub stdout_cut_bytes: u64,
    pub stderr_cut_bytes: u64,
    /// How far this answer reaches into each: where the next may start from.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// Some output is not UTF-8, and was replaced by U+FFFD.
    pub lossy: bool,
}

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct ResultQuery {
    /// Wait this long for the job's end. Default: 0.
    #[param(format = "uint64")]
    wait_ms: Option<u64>,
    /// For each stream. More loses its middle. Default: 1 MiB.
    #[param(maximum = 16777216)]
    max_output_bytes: Option<u32>,
    /// Only this many lines, from the end of each stream.
    #[param(format = "uint32")]
    tail: Option<u32>,
    /// Skip this much, such as the `stdoutBytes` of an earlier answer.
    #[param(format = "uint64")]
    stdout_from: Option<u64>,
    #[param(format = "uint64")]
    stderr_from: Option<u64>,
}

/// Read a job's result so far
#[utoipa::path(get, path = "/api/jobs/{id}/result", operation_id = "get_job_result", params(JobPath, ResultQuery), responses(
    (status = 200, description = "What the log holds", body = JobResult),
))]
pub async fn result(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    Checked(Query(query)): Checked<Query<ResultQuery>>,
) -> Result<Response> {
    let most_bytes = most_bytes(query.max_output_bytes)?;
    // With a byte more, the excerpt sees where it has to cut.
    let tail = most_bytes as u64 + 1;
    let head = if query.tail.is_none() { tail } else { 0 };
    let windows = [query.stdout_from, query.stderr_from].map(|from| Window {
        from: from.unwrap_or(0),
        head,
        tail,
    });
    let read = |at_end| {
        let selection = Selection { windows, is_merged: true };
        output::logged(&daemon, Read { id: id.clone(), at_end, selection })
    };
    let at_end = match query.wait_ms {
        None | Some(0) => None,
        wait_ms => within(wait_ms, read(true)).await?,
    };
    let (info, mut events) = match at_end {
        Some(logged) => logged,
        None => read(false).await?,
    };
    let mut gathered = Gathered::new(&info, most_bytes, &query);
    while let Some(Logged { skipped_bytes, event, .. }) = events.try_next().await? {
        gathered.add(skipped_bytes, event);
    }
    Ok(gathered.answer())
}

pub fn most_bytes(asked: Option<u32>) -> Result<usize> {
    let most = Some(asked.map_or(DEFAULT_BYTES, |n| n as usize)).filter(|&most| most <= MAX_BYTES);
    most.ok_or_else(|| Problem::invalid(format_args!("'maxOutputBytes' is over {MAX_BYTES}")))
}

/// Follows a job that has just started.
pub async fn of(mut follower: Follower, most: usize, wait_ms: Option<u64>) -> Result<Response> {
    let mut gathered = Gathered::new(&follower.info, most, &ResultQuery::default());
    let gather = async {
        while let Some((_, event)) = output::next(&mut follower).await? {
            gathered.add(0, event);
        }
        Ok(())
    };
    within(wait_ms, gather).await?;
    Ok(gathered.answer())
}

/// `None` if the time is up first.
pub async fn within<T>(
    ms: Option<u64>,
    work: impl Future<Output = Result<T>>,
) -> Result<Option<T>> {
    let mut stop = Stop::watch();
    tokio::select! {
        done = work => done.map(Some),
        () = tokio::time::sleep(ms.map_or(Duration::MAX, Duration::from_millis)) => Ok(None),
        () = stop.begun() => Err(Problem::new(Code::Stopping, stop::REASON)),
    }
}

struct Gathered {
    id: String,
    streams: [Gathering; 2],
    exit: Option<Exit>,
}

struct Gathering {
    excerpt: Excerpt,
    from: u64,
    /// The offset of the next event's output.
    at: u64,
}

impl Gathered {
    fn new(info: &Info, most_bytes: usize, query: &ResultQuery) -> Self {
        let streams = [
            (info.missing_stdout_bytes, query.stdout_from.unwrap_or(0)),
            (info.missing_stderr_bytes, query.stderr_from.unwrap_or(0)),
        ];
        let lines = query.tail.map(|lines| lines as usize);
        let streams = streams.map(|(at, from)| {
            let excerpt = Excerpt::new(most_bytes, lines, at.saturating_sub(from));
            Gathering { excerpt, from, at }
        });
        Self { id: info.id.clone(), streams, exit: None }
    }

    fn add(&mut self, skipped_bytes: u64, event: Event) {
        let (stream, output) = match event {
            Event::Stdout(output) => (&mut self.streams[0], output),
            Event::Stderr(output) => (&mut self.streams[1], output),
            Event::Exit(exit) => return self.exit = Some(exit.into()),
        };
        stream.at += skipped_bytes;
        stream.excerpt.leave_out(stream.at.saturating_sub(stream.from).min(skipped_bytes));
        let unwanted = stream.from.saturating_sub(stream.at).min(output.len() as u64);
        stream.excerpt.push(&output[unwanted as usize..]);
        stream.at += output.len() as u64;
    }

    fn answer(mut self) -> Response {
        for Gathering { excerpt, at, .. } in &mut self.streams {
            excerpt.trim();
            if self.exit.is_none() {
                *at -= excerpt.withhold_unfinished_character() as u64;
            }
        }
        let [stdout, stderr] = &self.streams;
        let result = JobResult {
            id: self.id,
            stdout: stdout.excerpt.text(),
            stderr: stderr.excerpt.text(),
            exit: self.exit,
            stdout_cut_bytes: stdout.excerpt.cut_bytes,
            stderr_cut_bytes: stderr.excerpt.cut_bytes,
            stdout_bytes: stdout.at,
            stderr_bytes: stderr.at,
            lossy: !(stdout.excerpt.is_utf8() && stderr.excerpt.is_utf8()),
        };
        let json = serde_json::to_vec(&result).expect("its keys are strings");
        crate::http::json(Bytes::from_owner(Unsent { json, _room: self.streams }))
    }
}

/// Keeps the excerpts' room until the client has taken the answer.
struct Unsent {
    json: Vec<u8>,
    _room: [Gathering; 2],
}

impl AsRef<[u8]> for Unsent {
    fn as_ref(&self) -> &[u8] {
        &self.json
    }
}
