//! `computerd exec` and `computerd attach`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use futures_util::SinkExt;
use ipc::units::{self, size};
use rpcd::api::{Job, Limits, NewJob, job_path};
use tokio_tungstenite::tungstenite::Message;

use crate::client::{Client, Target, read_json};
use crate::relay::{PASSED_SIGNALS, Relay, stdin_is_null};
use crate::signals::Signals;
use crate::terminal;

/// As with `docker exec`, so that it is not taken for the command's own status.
pub const OWN_FAILURE: u8 = 125;

#[derive(Args)]
pub struct Exec {
    /// Give the command a terminal. Ctrl-P Ctrl-Q detaches from it
    #[arg(short, long)]
    tty: bool,

    /// Print the job's id and leave it running
    #[arg(short, long)]
    detach: bool,

    /// With --detach, keep stdin open for a later attach
    #[arg(short, long)]
    interactive: bool,

    /// Pass on no input, and leave it to others
    #[arg(short, long, conflicts_with = "interactive")]
    no_stdin: bool,

    /// The job's id [default: a random one]
    #[arg(long)]
    id: Option<String>,

    /// List what it changed in the workspace, and let `computerd undo` revert that
    #[arg(long)]
    undoable: bool,

    /// The directory to run in: absolute, or relative to the workspace
    #[arg(short = 'w', long, visible_alias = "workdir", value_name = "DIR")]
    cwd: Option<String>,

    /// Set a variable. A name alone passes on this process's value
    #[arg(short, long, value_name = "NAME[=VALUE]")]
    env: Vec<String>,

    /// End the command after this long, as in 90, 1.5s, 500ms or 1m30s. 0 is never
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    timeout: Option<u64>,

    /// Limit its memory, as in 512m or 2g
    #[arg(long, value_name = "BYTES", value_parser = size)]
    memory: Option<u64>,

    /// Limit its processes and threads
    #[arg(long, value_name = "COUNT")]
    processes: Option<u64>,

    /// Its share of the CPU, from 1 to 10000; other jobs have 100
    #[arg(long, value_name = "WEIGHT")]
    cpu_weight: Option<u64>,

    /// A program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<String>,

    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub struct Attach {
    /// Only watch: pass on no input
    #[arg(short, long)]
    no_stdin: bool,

    /// The job's id
    id: String,

    #[command(flatten)]
    target: Target,
}

impl Exec {
    pub fn run(self) -> ExitCode {
        finish(async {
            let (client, job) = (self.target.client()?, self.job());
            if self.detach {
                let job: Job = read_json(client.post("/api/jobs", &job).await?).await?;
                if job.pid.is_none() {
                    // Its log has the reason, and its status says that it did not start.
                    return attach(client, &job.id, false).await;
                }
                println!("{}", job.id);
                return Ok(ExitCode::SUCCESS);
            }
            let mut socket = client.websocket("/api/exec").await?;
            let signals = Signals::catch(&PASSED_SIGNALS)?;
            socket.send(Message::text(serde_json::to_string(&job)?)).await?;
            Relay {
                client,
                started_here: true,
                pass_stdin: !self.no_stdin,
                lists_changes: self.undoable,
            }
            .run(socket, signals)
            .await
        })
    }

    fn job(&self) -> NewJob {
        let term = (self.tty && std::io::stdin().is_terminal()).then_some("TERM");
        let env = term.into_iter().chain(self.env.iter().map(String::as_str));
        let env = env.filter_map(|setting| match setting.split_once('=') {
            Some((name, value)) => Some((name.to_owned(), value.to_owned())),
            None => Some((setting.to_owned(), std::env::var(setting).ok()?)),
        });
        NewJob {
            id: self.id.clone(),
            argv: Some(self.command.clone()),
            undoable: self.undoable.then_some(true),
            cwd: self.cwd.clone(),
            env: Some(env.map(|(name, value)| (name, Some(value))).collect()),
            timeout_ms: self.timeout.map(|ms| ms as f64),
            stdin: Some(if self.detach {
                self.interactive
            } else {
                !self.no_stdin && !stdin_is_null()
            }),
            terminal: self.tty.then(|| terminal::size().unwrap_or(terminal::DEFAULT_SIZE)),
            limits: Some(Limits {
                memory_bytes: self.memory,
                processes: self.processes,
                cpu_weight: self.cpu_weight,
            }),
            ..NewJob::default()
        }
    }
}

impl Attach {
    pub fn run(self) -> ExitCode {
        finish(async { attach(self.target.client()?, &self.id, !self.no_stdin).await })
    }
}

async fn attach(client: Client, id: &str, pass_stdin: bool) -> anyhow::Result<ExitCode> {
    let socket = client.websocket(&format!("{}/attach", job_path(id))).await;
    let socket = socket.with_context(|| id.to_owned())?;
    let signals = Signals::catch(&PASSED_SIGNALS)?;
    Relay { client, started_here: false, pass_stdin, lists_changes: false }
        .run(socket, signals)
        .await
}

fn finish(work: impl Future<Output = anyhow::Result<ExitCode>>) -> ExitCode {
    rpcd::block_on(work).unwrap_or_else(|error| {
        eprintln!("computerd: {error:#}");
        OWN_FAILURE.into()
    })
}

pub fn milliseconds(text: &str) -> Result<u64, &'static str> {
    units::duration(text, units::SECOND).map(|time| time.as_millis() as u64)
}
