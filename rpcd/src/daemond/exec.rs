//! Starts jobs, and publishes what they do.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{bail, ensure};
use ipc::jobs::{
    Error, Event, Info, Interface, JobSpec, MAX_EVENT_BYTES, MAX_NAME_BYTES, Origin, Position,
    Program, Reply, Retention, Signal, Stdin, StdinState, Timeout,
};
use nix::libc::SIGKILL;
use serde_json::{Value, json};

use super::connection::Answer;
use super::events::Subject;
use super::snapshot::{SHELL, Snapshot, status};
use super::{Server, json, new_id};
use crate::caller::Caller;
use crate::jobs::Follower;

const ATTACHED_TIMEOUT: Duration = Duration::from_secs(60);
const GRACE: Duration = Duration::from_millis(1500);
/// An attached job's output waits in memory for its reply, which a JavaScript string must hold.
const MAX_ATTACHED_BYTES: u64 = 64 << 20;

pub struct OpenInput {
    subject: Subject,
    /// Keeps writes that arrive together in their order.
    pub turn: Arc<tokio::sync::Mutex<()>>,
}

pub async fn exec(
    server: &Arc<Server>,
    caller: &Caller,
    request_id: &Value,
    payload: &Value,
) -> anyhow::Result<Answer> {
    let detach = payload["detach"] == true;
    ensure!(detach || payload["stdin"] != true, "stdin requires detach: true");
    let command = json::text(&payload["command"]).unwrap_or_default().trim().to_owned();
    if command.is_empty() {
        return Ok(no_command());
    }
    let as_text = |value| json::text(value).unwrap_or_else(|| "null".into());
    let args: Vec<_> = payload["args"].as_array().into_iter().flatten().map(as_text).collect();
    let started = json!({ "command": command, "args": args });
    let argv = [vec![command], args].concat();

    let follower = server.jobs.start(spec(server, caller, request_id, payload, argv)).await?;
    let subject = Subject { job_id: follower.info.id.clone(), request_id: request_id.clone() };
    server.subscribers.publish(&subject, "command.started", || started.clone());
    let publisher = Publisher::new(server, subject, follower);
    let info = publisher.follower.info.clone();
    if detach && info.pid.is_some() {
        tokio::spawn(publisher.run());
        return Ok(Snapshot::empty(info, 0).into());
    }
    attend(publisher, Snapshot::empty(info, usize::MAX)).await.map(Answer::from)
}

fn no_command() -> Answer {
    let message = "seed daemon: command is required";
    let payload = json!({
        "jobId": new_id(), "pid": null, "status": "exited", "exitCode": 1, "signal": null,
        "stdout": "", "stderr": message, "combined": format!("{message}\n"),
        "truncated": false, "stdoutBytes": 0, "stderrBytes": message.len(),
    });
    Answer::Plain("exec_result", payload)
}

fn spec(
    server: &Server,
    caller: &Caller,
    request_id: &Value,
    payload: &Value,
    argv: Vec<String>,
) -> JobSpec {
    let (config, detach) = (&server.config, payload["detach"] == true);
    let origin = Origin { interface: Interface::JobSocket, caller: caller.to_string() };
    let program = match payload["shell"] == true {
        true => Program::Shell(argv.join(" ")),
        false => Program::Argv(argv),
    };
    let env = payload["env"].as_object().into_iter().flatten();
    let resolve = |cwd| Path::new(&config.directory).join(cwd).to_string_lossy().into_owned();
    JobSpec {
        label: Some(request_id.to_string()).filter(|label| label.len() <= MAX_NAME_BYTES),
        cwd: payload["cwd"].as_str().filter(|cwd| !cwd.is_empty()).map(resolve),
        shell: Some(SHELL.to_owned()),
        whole_env: true,
        env: env.filter_map(|(name, value)| Some((name.clone(), json::text(value)?))).collect(),
        stdin: if payload["stdin"] == true { Stdin::Pipe } else { Stdin::Null },
        timeout: match json::milliseconds(&payload["timeoutMs"]) {
            None => Timeout::Unset { usual: (!detach).then_some(ATTACHED_TIMEOUT) },
            own => Timeout::Own(own),
        },
        grace: GRACE,
        until_outputs_close: true,
        text: true,
        retention: Retention {
            after_end: Some(if detach { config.retention } else { Duration::ZERO }),
            // The log drops whole events, and must still hold the whole tail.
            bytes_per_stream: Some(config.max_output_bytes.saturating_add(MAX_EVENT_BYTES as u64)),
            without_cwd: true,
        },
        ..JobSpec::new(new_id(), origin, program)
    }
}

/// Gathers all of a job's output, up to its end.
async fn attend(mut publisher: Publisher, mut snapshot: Snapshot) -> anyhow::Result<Snapshot> {
    while snapshot.info.exit.is_none() {
        let Some((seq, event)) = publisher.next().await? else {
            bail!("job {} was disposed of", snapshot.info.id)
        };
        snapshot.add(seq, &event);
        if snapshot.output_bytes() > MAX_ATTACHED_BYTES {
            let _ =
                publisher.server.jobs.ask(Signal { id: snapshot.info.id, signal: SIGKILL }).await;
            tokio::spawn(publisher.run());
            bail!(
                "the command was killed because its output passed {MAX_ATTACHED_BYTES} bytes; \
                 use detach: true, or redirect the output to a file"
            );
        }
    }
    Ok(snapshot)
}

/// Picks up the jobs that an earlier rpcd started. Their labels hold their request ids.
pub async fn resume_publishing(server: &Arc<Server>) -> Reply<()> {
    for Info { id, label, exit, .. } in server.jobs.list().await? {
        let request_id = label.filter(|_| exit.is_none()).and_then(|label| label.parse().ok());
        let Some(request_id) = request_id else { continue };
        if let Ok(follower) = server.jobs.follow(id.clone(), Position::Tail).await {
            tokio::spawn(
                Publisher::new(server, Subject { job_id: id, request_id }, follower).run(),
            );
        }
    }
    Ok(())
}

/// Publishes that a job's stdin has closed, unless that has been done.
pub fn input_closed(server: &Server, job_id: &str) {
    if let Some(input) = server.open_inputs.lock().remove(job_id) {
        server.subscribers.publish(&input.subject, "command.stdin.closed", || json!({}));
    }
}

struct Publisher {
    server: Arc<Server>,
    subject: Subject,
    follower: Follower,
    /// The seq of the last event that was published.
    published: u64,
}

impl Publisher {
    fn new(server: &Arc<Server>, subject: Subject, follower: Follower) -> Self {
        if follower.info.stdin == StdinState::Open && follower.info.pid.is_some() {
            let input = OpenInput { subject: subject.clone(), turn: Arc::default() };
            server.open_inputs.lock().insert(subject.job_id.clone(), input);
        }
        Self { server: server.clone(), subject, follower, published: 0 }
    }

    /// The job's next event, after publishing it.
    async fn next(&mut self) -> Reply<Option<(u64, Event)>> {
        let mut next = self.follower.next().await?;
        // After a gap, the log may still hold earlier output of the quieter stream.
        while next.as_ref().is_some_and(|(seq, _)| *seq <= self.published) {
            next = self.follower.next().await?;
        }
        self.published = next.as_ref().map_or(self.published, |(seq, _)| *seq);
        let (subscribers, subject) = (&self.server.subscribers, &self.subject);
        subscribers.keep_pace().await;
        let chunk = |output| json!({ "chunk": String::from_utf8_lossy(output) });
        match next.as_ref().map(|(_, event)| event) {
            Some(Event::Exit(exit)) => {
                input_closed(&self.server, &subject.job_id);
                subscribers.publish(subject, "command.exit", || status(exit));
            }
            // The engine's own account of a failed start is not the job's output.
            Some(_) if self.follower.info.pid.is_none() => {}
            Some(Event::Stdout(output)) => {
                subscribers.publish(subject, "command.stdout", || chunk(output))
            }
            Some(Event::Stderr(output)) => {
                subscribers.publish(subject, "command.stderr", || chunk(output))
            }
            None => input_closed(&self.server, &subject.job_id),
        }
        Ok(next)
    }

    async fn run(mut self) {
        loop {
            let result = match self.next().await {
                Ok(Some(_)) => Ok(()),
                Ok(None) => return,
                // A faster follower has set the pace. The exit must still be published.
                Err(Error::Truncated) => {
                    let again = self
                        .server
                        .jobs
                        .follow(self.subject.job_id.clone(), Position::Oldest)
                        .await;
                    again.map(|follower| self.follower = follower)
                }
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                input_closed(&self.server, &self.subject.job_id);
                return tracing::warn!(
                    "job {} raises no more events: {error}",
                    self.subject.job_id
                );
            }
        }
    }
}
