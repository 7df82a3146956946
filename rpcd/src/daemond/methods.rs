//! What each type of request does.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use ipc::call::Calling;
use ipc::control::Report;
use ipc::jobs::{CloseStdin, Error, Info, Inspect, JobCall, Read, Reply, Selection, Signal, Write};
use serde_json::{Value, json};
use tokio::sync::OwnedSemaphorePermit;

use super::connection::{Answer, Response};
use super::events::Outbox;
use super::snapshot::Snapshot;
use super::{Server, exec, json, new_id};
use crate::caller::Caller;
use crate::jobs::signal_number;

pub async fn call(
    server: &Arc<Server>,
    caller: &Caller,
    request: Value,
    outbox: &Outbox,
) -> Response {
    let id = Some(request["id"].clone()).filter(|id| !id.is_null() && id != "");
    let reply_to = id.unwrap_or_else(|| new_id().into());
    let kind = json::text(&request["type"]).unwrap_or_else(|| "undefined".into());
    let is_allowed = match json::text(&request["token"]).filter(|token| !token.is_empty()) {
        Some(token) => server.is_token(&token),
        None => kind == "health",
    };
    if !is_allowed {
        return Response { reply_to, answer: Answer::error("unauthorized") };
    }
    let answer = dispatch(server, caller, &kind, &reply_to, &request["payload"], outbox).await;
    let answer = answer.unwrap_or_else(|error| Answer::error(format!("seed daemon: {error:#}")));
    Response { reply_to, answer }
}

async fn dispatch(
    server: &Arc<Server>,
    caller: &Caller,
    kind: &str,
    id: &Value,
    payload: &Value,
    outbox: &Outbox,
) -> anyhow::Result<Answer> {
    let done = |kind| Ok(Answer::Plain(kind, json!({ "ok": true })));
    match kind {
        "health" => Ok(health(server)),
        "exec" => exec::exec(server, caller, id, payload).await,
        "subscribe" => {
            server.subscribers.add(outbox, payload);
            done("subscribed")
        }
        "unsubscribe" => {
            server.subscribers.remove(outbox);
            done("unsubscribed")
        }
        "stop" => {
            let refusal = "this daemon also serves a workspace, and stops only on a signal";
            server.supervisor.as_ref().context(refusal)?.send(&Report::StopRequested)?;
            done("stopped")
        }
        "wait" | "status" | "kill" | "stdin" | "closeStdin" => {
            let id = json::text(&payload["jobId"]).or_else(|| json::text(&payload[kind]));
            let job = Job { server, outbox, id: id.unwrap_or_default() };
            let snapshot = match kind {
                "wait" => job.wait(payload).await,
                "status" => job.snapshot().await,
                "kill" => job.kill(&payload["signal"]).await,
                "stdin" => job.write(payload).await,
                _ => job.close_stdin().await,
            };
            snapshot.map(Answer::from).map_err(|error| job.explain(kind, error))
        }
        _ => bail!("unknown message type {kind:.200}"),
    }
}

fn health(server: &Server) -> Answer {
    let config = &server.config;
    let payload = json!({
        "state": "running",
        "version": config.protocol_version,
        "pid": config.pid,
        "uptime": config.started_at.elapsed().unwrap_or_default().as_millis() as u64,
        "sseUrl": format!("http://127.0.0.1:{}/events?token={}", config.sse_port, config.token),
    });
    Answer::Plain("health", payload)
}

struct Job<'a> {
    server: &'a Server,
    outbox: &'a Outbox,
    id: String,
}

impl Job<'_> {
    async fn snapshot(&self) -> Reply<Snapshot> {
        // The slot comes first, since a running job stands still while its log is read.
        let slot = self.slot().await;
        Snapshot::read(self.open_log(false).await?, self.tail_bytes(), slot).await
    }

    async fn wait(&self, payload: &Value) -> Reply<Snapshot> {
        let patience = json::milliseconds(&payload["timeoutMs"]).unwrap_or(Duration::MAX);
        let ended = tokio::time::timeout(patience, self.open_log(true));
        match self.outbox.closed.run_until_cancelled(ended).await {
            Some(Ok(Ok(log))) => Snapshot::read(log, self.tail_bytes(), self.slot().await).await,
            // The time is up, or the job's keeper was killed.
            Some(_) => self.snapshot().await,
            None => Err(Error::Failed("the connection has closed".into())),
        }
    }

    async fn open_log(&self, at_end: bool) -> Reply<(Info, Calling<Read>)> {
        self.server.jobs.open(Read { id: self.id.clone(), at_end, selection: Selection::ALL }).await
    }

    async fn slot(&self) -> Option<OwnedSemaphorePermit> {
        self.outbox.snapshots.clone().acquire_owned().await.ok()
    }

    fn tail_bytes(&self) -> usize {
        self.server.config.max_output_bytes as usize
    }

    async fn kill(&self, signal: &Value) -> Reply<Snapshot> {
        let name =
            json::text(signal).filter(|name| !name.is_empty()).unwrap_or_else(|| "TERM".into());
        let unknown = || Error::Invalid(format!("'{name:.40}' is not a signal"));
        let signal = signal_number(&name).ok_or_else(unknown)?;
        // The signal may end an attached job, which is then forgotten.
        let before = self.server.jobs.ask(Inspect { id: self.id.clone() }).await;
        match self.server.jobs.ask(Signal { id: self.id.clone(), signal }).await {
            // The snapshot shows a job that has ended.
            Ok(()) | Err(Error::Ended | Error::Unknown) => {}
            Err(error) => return Err(error),
        }
        self.snapshot().await.or_else(|error| Ok(Snapshot::empty(before.or(Err(error))?, 0)))
    }

    async fn write(&self, payload: &Value) -> Reply<Snapshot> {
        let mut data = json::text(&payload["data"]).unwrap_or_default().into_bytes();
        if payload["encoding"] == "base64" {
            data.retain(|byte| !byte.is_ascii_whitespace());
            let invalid = |error| Error::Failed(format!("the data is not base64: {error}"));
            data = STANDARD_PAD_INDIFFERENT.decode(data).map_err(invalid)?;
        }
        self.in_turn(Write { id: self.id.clone(), data: data.into() }).await?;
        self.snapshot().await
    }

    async fn close_stdin(&self) -> Reply<Snapshot> {
        self.in_turn(CloseStdin { id: self.id.clone() }).await?;
        exec::input_closed(self.server, &self.id);
        self.snapshot().await
    }

    async fn in_turn(&self, call: impl JobCall<Reply = ()>) -> Reply<()> {
        let turn = self.server.open_inputs.lock().get(&self.id).map(|input| input.turn.clone());
        let _turn = turn.unwrap_or_default().lock_owned().await;
        self.server.jobs.ask(call).await
    }

    fn explain(&self, kind: &str, error: Error) -> anyhow::Error {
        let id = format_args!("{:.200}", self.id);
        match error {
            Error::Unknown => anyhow!("unknown job {id}"),
            Error::Ended => anyhow!("job {id} has exited"),
            Error::NoStdin => anyhow!("job {id} was not started with stdin"),
            Error::StdinClosed => anyhow!("stdin of job {id} is closed"),
            error if kind == "stdin" => anyhow!("stdin write failed: {error}"),
            error => error.into(),
        }
    }
}
