//! A job over a WebSocket. Binary messages carry input and output; text messages carry JSON.

use std::sync::Arc;

use axum::Extension;
use axum::extract::{Path, Query, Request, State};
use axum::response::Response;
use futures_util::{Sink, SinkExt, StreamExt};
use ipc::jobs::{CloseStdin, Event, Resize};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use utoipa::{IntoParams, ToSchema};

use super::feeder::Feeder;
use super::jobs::{launch, order, signal_request};
use super::output::{self, JobId, JobPath, follow};
use super::{
    Checked, Code, Exit, Job, Problem, Result, Shared, SignalRequest, Stream, TerminalSize,
    parse_json,
};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::socket::{Socket, close, close_patiently};
use crate::http::upgrade;
use crate::jobs::Follower;
use crate::stop::{self, Stop};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct AttachQuery {
    /// Resume after this seq. Default: from the oldest event in the log.
    #[param(format = "uint64")]
    after: Option<u64>,
    /// The end of the socket closes a stdin that is not a terminal, as in `/api/exec`.
    #[serde(default, deserialize_with = "super::request::switch")]
    close_stdin: bool,
}

/// A text message from the client.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Control {
    Resize(TerminalSize),
    Signal(SignalRequest),
    CloseStdin,
}

impl Control {
    /// serde loses track of fields inside a tagged enum, so its errors would name none.
    fn parse(text: &[u8]) -> Result<Self> {
        parse_json(text).or_else(|problem| {
            let mut fields: serde_json::Map<_, _> = parse_json(text)?;
            let (kind, fields) = (fields.remove("type"), serde_json::json!(fields).to_string());
            match kind.as_ref().and_then(|kind| kind.as_str()) {
                Some("resize") => parse_json(fields.as_bytes()).map(Self::Resize),
                Some("signal") => parse_json(fields.as_bytes()).map(Self::Signal),
                _ => Err(Problem::invalid("'type' must be resize, signal or closeStdin")),
            }
            .and(Err(problem))
        })
    }
}

/// A text message from the daemon.
#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Notice {
    /// Comes first.
    Job(Job),
    /// Comes last, unless an error does.
    Exit(Exit),
    /// A message was refused. If the socket then closes, this is why.
    Error(Problem),
}

/// A binary message from the daemon: the stream's number, a big-endian `u64` seq, and the output.
pub struct OutputFrame<'a> {
    pub stream: Stream,
    pub seq: u64,
    pub bytes: &'a [u8],
}

impl<'a> OutputFrame<'a> {
    pub fn parse(message: &'a [u8]) -> Option<Self> {
        let (&number, rest) = message.split_first()?;
        let (seq, bytes) = rest.split_first_chunk()?;
        let stream = [Stream::Stdout, Stream::Stderr].into_iter().find(|s| *s as u8 == number)?;
        Some(Self { stream, seq: u64::from_be_bytes(*seq), bytes })
    }

    fn message(&self) -> Message {
        Message::binary([&[self.stream as u8][..], &self.seq.to_be_bytes(), self.bytes].concat())
    }
}

impl Notice {
    fn message(&self) -> Message {
        Message::text(serde_json::json!(self).to_string())
    }
}

/// Start a job and attach to it
///
/// A WebSocket. The first message is a `NewJob`; the rest is as in `/api/jobs/{id}/attach`, except
/// that the end of the socket closes a stdin that is not a terminal.
#[utoipa::path(get, path = "/api/exec", responses((status = 101, description = "A WebSocket")))]
pub async fn exec(
    State(daemon): Shared,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Result<Response> {
    require_websocket(&request)?;
    Ok(upgrade::accept(request, |mut socket| async move {
        let started = loop {
            match socket.next().await {
                Some(Ok(Message::Text(text))) => break parse_json(text.as_bytes()),
                Some(Ok(Message::Binary(_))) => break Err(Problem::invalid("send the job first")),
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                _ => return,
            }
        };
        match async { launch(&daemon, &caller, started?).await }.await {
            Ok(follower) => relay(&daemon, socket, follower, true).await,
            Err(problem) => {
                close(socket, Some(Notice::Error(problem).message()), CloseCode::Normal, "").await;
            }
        }
    }))
}

/// Attach to a job
///
/// A WebSocket. Binary messages to the daemon are stdin. Those from it are one byte (1 for stdout,
/// 2 for stderr), the seq as 8 bytes, big-endian, and the output. Text messages to the daemon are
/// `Control`s, and those from it are `Notice`s.
#[utoipa::path(get, path = "/api/jobs/{id}/attach", params(JobPath, AttachQuery), responses((status = 101, description = "A WebSocket")))]
pub async fn attach(
    State(daemon): Shared,
    Checked(Path(JobPath { id })): JobId,
    Checked(Query(query)): Checked<Query<AttachQuery>>,
    request: Request,
) -> Result<Response> {
    require_websocket(&request)?;
    let follower = follow(&daemon, id, query.after).await?;
    Ok(upgrade::accept(request, move |socket| async move {
        relay(&daemon, socket, follower, query.close_stdin).await;
    }))
}

pub fn require_websocket(request: &Request) -> Result<()> {
    let wanted = upgrade::is_websocket(request.headers());
    wanted.then_some(()).ok_or_else(|| Problem::invalid("this route requires a websocket upgrade"))
}

async fn relay(daemon: &Arc<Daemon>, socket: Socket, follower: Follower, close_stdin: bool) {
    let close_stdin = close_stdin && !follower.info.terminal;
    let (mut sink, mut messages) = socket.split();
    let (refusals, refused) = mpsc::channel(1);
    let (id, mut stop) = (follower.info.id.clone(), Stop::watch());
    let input = async {
        let mut feeder = Feeder::new(&daemon.jobs, &id);
        while let Some(Ok(message)) = feeder.idle_until(messages.next()).await {
            let done = match message {
                Message::Binary(data) => feeder.feed(data).await.map_err(Problem::from),
                Message::Text(text) => obey(daemon, &id, text.as_bytes()).await,
                _ => Ok(()),
            };
            match done {
                // The exit is on its way, and says all that there is to say.
                Ok(()) | Err(Problem { code: Code::JobEnded, .. }) => {}
                Err(problem) => drop(refusals.send(problem).await),
            }
        }
    };
    let ended = tokio::select! {
        sent = send_output(&mut sink, follower, refused, &mut stop) => sent.is_ok(),
        () = input => false,
    };
    if close_stdin && !ended {
        order(daemon, CloseStdin { id }).await.ok();
    }
    if let Ok(socket) = sink.reunite(messages) {
        // The client may be far from having read the output, as with a pager.
        close_patiently(socket, None, CloseCode::Normal, "").await;
    }
}

async fn obey(daemon: &Daemon, id: &str, control: &[u8]) -> Result<()> {
    let id = id.to_owned();
    let done = match Control::parse(control)? {
        Control::Resize(size) => order(daemon, Resize { id, size: size.into() }).await,
        Control::Signal(request) => order(daemon, signal_request(id, &request.signal)?).await,
        Control::CloseStdin => order(daemon, CloseStdin { id }).await,
    };
    done.map(drop)
}

async fn send_output<S: Sink<Message> + Unpin>(
    sink: &mut S,
    mut follower: Follower,
    mut refused: mpsc::Receiver<Problem>,
    stop: &mut Stop,
) -> std::result::Result<(), S::Error> {
    sink.send(Notice::Job(follower.info.clone().into()).message()).await?;
    let mut is_unflushed = false;
    loop {
        let update = tokio::select! {
            biased;
            () = stop.begun() => Err(Problem::new(Code::Stopping, stop::REASON)),
            Some(problem) = refused.recv() => {
                sink.send(Notice::Error(problem).message()).await?;
                continue;
            }
            update = output::next(&mut follower) => update,
            // Last, so that small events which have already come share a write.
            flushed = sink.flush(), if is_unflushed => {
                is_unflushed = flushed.map(|()| false)?;
                continue;
            }
        };
        let (stream, seq, bytes) = match update {
            Ok(Some((seq, Event::Stdout(bytes)))) => (Stream::Stdout, seq, bytes),
            Ok(Some((seq, Event::Stderr(bytes)))) => (Stream::Stderr, seq, bytes),
            Ok(Some((_, Event::Exit(exit)))) => {
                return sink.send(Notice::Exit(exit.into()).message()).await;
            }
            Ok(None) => return Ok(()),
            Err(problem) => return sink.send(Notice::Error(problem).message()).await,
        };
        sink.feed(OutputFrame { stream, seq, bytes: &bytes }.message()).await?;
        is_unflushed = true;
    }
}
