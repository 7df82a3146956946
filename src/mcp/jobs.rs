//! The tools for commands.

use std::sync::Arc;
use std::time::Duration;

use hyper::Method;
use rpcd::api::{
    Code, Exit, JobResult, NewJob, Problem, Reason, SignalRequest, TerminalSize, job_path,
};
use rpcd::dial::Body;
use rustix::rand::{GetRandomFlags, getrandom};
use schemars::JsonSchema;
use serde::Deserialize;

use super::snapshots::describe;
use super::tool::{ANSWER_BYTES, Answer, Effect, Session, Tool, parameter};
use crate::client::read_json;
use crate::terminal::DEFAULT_SIZE;

const STREAM_BYTES: u32 = ANSWER_BYTES as u32 / 2;
/// Clients commonly give up on a call after 60.
const EXEC_WAIT_SECONDS: f64 = 50.0;
const KILL_WAIT_SECONDS: f64 = 5.0;
const INPUT_PATIENCE: Duration = Duration::from_secs(10);

pub fn tools() -> Vec<Tool> {
    let tools = [
        Tool::new(
            "exec",
            Effect::Runs,
            "Run a shell command in a new shell. Gives its status, the files that it changed, and \
             its output, cut in the middle if it is long. undo takes the changes back. If it outlasts wait_seconds it goes on as a job, so \
             start a server with a short wait and without '&'.",
            exec,
        ),
        Tool::new(
            "job_output",
            Effect::Reads,
            "Get a job's status, and the output that is new since the last look. Once its end has \
             been shown, this gives its output from the start.",
            output,
        ),
        Tool::new(
            "job_input",
            Effect::Runs,
            "Type into a job that was started with interactive=true, and get its new output.",
            input,
        ),
        Tool::new("job_kill", Effect::Changes, "Signal every process of a job.", kill),
    ];
    tools.map(|tool| tool.advising(advise)).into()
}

fn advise(code: Code) -> &'static str {
    match code {
        Code::NotFound => "Use an id that exec gave. A job is forgotten some time after its end.",
        Code::JobEnded => "Use job_output to see how it ended.",
        Code::NoStdin | Code::StdinClosed => "Start it again with interactive=true.",
        Code::Timeout => "The text is queued. Use job_output to see what the job is doing.",
        _ => "",
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Exec {
    command: String,
    /// The directory to run in. Default: the workspace.
    cwd: Option<String>,
    /// All of its standard input. Default: none.
    input: Option<String>,
    /// Run it on a terminal, to type into with job_input.
    #[serde(default)]
    interactive: bool,
    /// How long to wait for its end. Default: 50, or 1 if it is interactive.
    wait_seconds: Option<f64>,
    /// End it after this long.
    timeout_seconds: Option<f64>,
    /// Record its changes, for diff and undo. Default: true.
    undoable: Option<bool>,
}

async fn exec(session: Arc<Session>, exec: Exec) -> Answer {
    let mut random = [0; 4];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let id = format!("mcp-{:08x}", u32::from_ne_bytes(random));
    let wide = TerminalSize { columns: 200.try_into()?, ..DEFAULT_SIZE };
    // Keeps colours, cursor movements and pagers out of the output.
    let plain = [("TERM", "dumb"), ("PAGER", "cat")].map(|(k, v)| (k.into(), Some(v.into())));
    let usual_wait = if exec.interactive { 1.0 } else { EXEC_WAIT_SECONDS };
    let job = NewJob {
        id: Some(id.clone()),
        source: Some(exec.command),
        cwd: exec.cwd,
        input: exec.input,
        terminal: exec.interactive.then_some(wide),
        env: exec.interactive.then(|| plain.into()),
        timeout_ms: exec.timeout_seconds.map(|seconds| seconds * 1e3),
        wait_ms: Some(milliseconds(exec.wait_seconds.unwrap_or(usual_wait))),
        undoable: exec.undoable.or(Some(true)),
        max_output_bytes: Some(STREAM_BYTES),
        ..NewJob::default()
    };
    let mut unclaimed = Unclaimed(Some((session.clone(), id.clone())));
    let result = async { read_json(session.client.post("/api/run", &job).await?).await }.await;
    unclaimed.0 = None;
    let result = result.map_err(|error| match error.is::<Problem>() {
        true => error,
        false => anyhow::anyhow!("{error:#}\nIf the command started, it is job {id}."),
    });
    Ok(show(&session, result?))
}

/// Kills a job whose call was cancelled, since nobody has learnt its id.
struct Unclaimed(Option<(Arc<Session>, String)>);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Some((session, id)) = self.0.take() {
            tokio::spawn(async move {
                session.client.send(Method::DELETE, &job_path(&id), Body::empty()).await.ok();
            });
        }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Output {
    /// The id that exec gave.
    job: String,
    /// How long to wait for its end. Default: 0.
    wait_seconds: Option<f64>,
    /// Give this many last lines, new or not.
    tail: Option<u32>,
}

async fn output(session: Arc<Session>, Output { job, wait_seconds, tail }: Output) -> Answer {
    let shown = session.shown.lock().get(&job).copied().filter(|_| tail.is_none());
    let [stdout, stderr] = shown.unwrap_or_default();
    let path = format!(
        "{}/result?maxOutputBytes={STREAM_BYTES}&stdoutFrom={stdout}&stderrFrom={stderr}&waitMs={}{}",
        job_path(&job),
        milliseconds(wait_seconds.unwrap_or(0.0)),
        parameter("tail", tail),
    );
    Ok(show(&session, session.client.get(&path).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Input {
    job: String,
    /// Sent as it is, so end a line with a newline.
    #[serde(default)]
    text: String,
    /// Then end the input, as Ctrl-D does.
    #[serde(default)]
    close: bool,
    /// How long to wait for output afterwards. Default: 1.
    wait_seconds: Option<f64>,
}

async fn input(session: Arc<Session>, Input { job, text, close, wait_seconds }: Input) -> Answer {
    let path = format!("{}/stdin", job_path(&job));
    let write = session.client.send(Method::POST, &path, text.into());
    let unread = |_| Problem::new(Code::Timeout, "the job is not reading its input");
    tokio::time::timeout(INPUT_PATIENCE, write).await.map_err(unread)??;
    if close {
        match session.client.send(Method::DELETE, &path, Body::empty()).await {
            Err(error) if !crate::relay::is_about_an_ended_job(&error) => return Err(error),
            _ => {}
        }
    }
    output(session, Output { job, wait_seconds: wait_seconds.or(Some(1.0)), tail: None }).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Kill {
    job: String,
    /// Such as INT or KILL. Default: TERM.
    signal: Option<String>,
}

async fn kill(session: Arc<Session>, Kill { job, signal }: Kill) -> Answer {
    let request = SignalRequest { signal: signal.unwrap_or_else(|| "TERM".to_owned()) };
    session.client.post(&format!("{}/signal", job_path(&job)), &request).await?;
    output(session, Output { job, wait_seconds: Some(KILL_WAIT_SECONDS), tail: None }).await
}

fn milliseconds(seconds: f64) -> u64 {
    (seconds * 1e3) as u64
}

/// Notes how far it has shown the output.
fn show(session: &Session, result: JobResult) -> String {
    let JobResult { id, stdout, stderr, exit, .. } = &result;
    let mut text = match exit {
        Some(exit) => {
            session.shown.lock().remove(id);
            format!("Job {id} {}.\n", ending(exit))
        }
        None => {
            session.shown.lock().insert(id.clone(), [result.stdout_bytes, result.stderr_bytes]);
            format!("Job {id} is still running. Use job_output for more, or job_kill to end it.\n")
        }
    };
    for (name, output) in [("stdout", stdout), ("stderr", stderr)] {
        if !output.is_empty() {
            text +=
                &format!("<{name}>\n{}\n</{name}>\n", output.strip_suffix('\n').unwrap_or(output));
        }
    }
    if stdout.len().max(stderr.len()) > STREAM_BYTES as usize {
        text += "To see all of a long output, send it to a file, and use search or read.\n";
    }
    text + &exit.as_ref().and_then(|exit| exit.changes.as_deref()).map(describe).unwrap_or_default()
}

fn ending(exit: &Exit) -> String {
    match exit.reason {
        Reason::Exit => format!("exited with status {}", exit.code.unwrap_or_default()),
        Reason::Signal => format!("was ended by {}", exit.signal.as_deref().unwrap_or("a signal")),
        Reason::Timeout => "ran out of time. Give it a longer timeout_seconds".to_owned(),
        Reason::Memory => "ran out of memory".to_owned(),
        Reason::NotStarted => "could not start".to_owned(),
        Reason::Lost => "was lost, so its status is unknown. Look at what it did".to_owned(),
    }
}
