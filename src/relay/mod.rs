//! Joins this process's input, output, signals and window to a job's.

mod input;
mod stdin;

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use futures_util::stream::SplitStream;
use futures_util::{FutureExt, StreamExt};
use hyper::Method;
use rpcd::api::{Code, Exit, Job, Notice, OutputFrame, Problem, Reason, SignalRequest, job_path};
use rpcd::dial::Socket;
use tokio::time::timeout;
use tokio_tungstenite::tungstenite::Message;

use self::input::{Input, Receipts};
pub use self::stdin::stdin_is_null;
use crate::client::{Client, printable};
use crate::printer::Printer;
use crate::signals::Signal::{self, *};
use crate::signals::Signals;
use crate::terminal::{self, RawMode};

pub const PASSED_SIGNALS: [Signal; 7] =
    [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
/// Output that has already arrived is written together, up to this.
const BATCH_BYTES: usize = 512 << 10;
const BROKEN_PIPE_STATUS: u8 = 141;
/// Longer than a worker that crashed takes to come back.
const SIGNAL_PATIENCE: Duration = Duration::from_secs(10);
/// A worker that is dying may still accept a connection. Those after it wait for its successor.
const ATTEMPTS: u32 = 4;

pub struct Relay {
    pub client: Client,
    pub started_here: bool,
    pub pass_stdin: bool,
    pub lists_changes: bool,
}

enum Ending {
    Exited(Exit),
    Detached,
    NobodyReads,
    Disconnected,
}

impl Relay {
    pub async fn run(self, mut socket: Socket, signals: Signals) -> anyhow::Result<ExitCode> {
        let job = read_job(&mut socket).await?;
        if job.missing_bytes > 0 {
            eprintln!(
                "computerd: the first {} bytes of output have left the log",
                job.missing_bytes
            );
        }
        let pass_stdin = self.pass_stdin && job.stdin;
        let interactive = pass_stdin && job.terminal && io::stdin().is_terminal();
        let raw_mode = interactive.then(RawMode::enter).transpose()?;
        let on_screen = job.terminal && io::stdout().is_terminal();
        let replays = interactive && on_screen && !self.started_here && job.last_seq > 0;
        let input = pass_stdin.then(|| Input::new(&job, self.started_here, interactive, replays));
        let input = input.transpose()?;
        let ending = tokio::select! {
            ending = self.exchange(&job, socket, input, replays, interactive) => ending,
            ending = self.pass_signals(&job, signals, interactive) => ending,
        };
        if on_screen && !matches!(ending, Ok(Ending::Exited(_))) {
            io::stdout().write_all(terminal::RESET_MODES).ok();
        }
        drop(raw_mode);
        let id = printable(&job.id);
        match ending.with_context(|| format!("job {id}"))? {
            Ending::Exited(exit) => {
                let changes = exit.changes.as_ref();
                if let Some(changes) =
                    changes.filter(|it| self.lists_changes || it.not_undoable.is_some())
                {
                    write!(io::stderr(), "{}", crate::snapshots::summary(&id, changes)).ok();
                }
                status(&exit)
            }
            Ending::Detached => {
                writeln!(io::stderr(), "detached; to go back: computerd attach {id}").ok();
                Ok(ExitCode::SUCCESS)
            }
            Ending::Disconnected => unreachable!("an exchange reconnects or fails"),
            Ending::NobodyReads => {
                if self.started_here {
                    // Its own pipe never breaks, so one that ignores the first would go on for ever.
                    self.signal(&job, SIGPIPE).await?;
                    self.signal(&job, SIGTERM).await?;
                }
                Ok(BROKEN_PIPE_STATUS.into())
            }
        }
    }

    /// Moves input and output, over a new connection whenever one is lost.
    async fn exchange(
        &self,
        job: &Job,
        mut socket: Socket,
        mut input: Option<Input>,
        replays: bool,
        interactive: bool,
    ) -> anyhow::Result<Ending> {
        let receipts = Receipts::default();
        let mut seen = self.started_here.then_some(0);
        loop {
            let (sink, mut messages) = socket.split();
            let send = async {
                match &mut input {
                    Some(input) => input.send(sink, &receipts).await,
                    None => std::future::pending().await,
                }
            };
            let ending = tokio::select! {
                ending = show_output(&mut messages, &mut seen, &receipts, replays.then_some(job.last_seq)) => ending?,
                ending = send => ending?,
            };
            if !matches!(ending, Ending::Disconnected) {
                return Ok(ending);
            }
            // Someone who types sees what is missing. A program would compute a wrong result.
            let is_input_lost = !interactive && !receipts.are_complete();
            if is_input_lost && self.started_here {
                self.signal(job, SIGTERM).await.context("lost the daemon")?;
            }
            ensure!(!is_input_lost, "lost the daemon while input was on its way");
            let again = persist(async || self.reattach(job, seen).await).await;
            socket = again.context("lost the daemon, and cannot resume")?;
        }
    }

    async fn reattach(&self, job: &Job, seen: Option<u64>) -> anyhow::Result<Socket> {
        let after = seen.map(|seq| format!("&after={seq}")).unwrap_or_default();
        let path = format!(
            "{}/attach?closeStdin={}{after}",
            job_path(&job.id),
            self.started_here && job.stdin
        );
        let mut socket = self.client.websocket(&path).await?;
        let found = read_job(&mut socket).await?;
        ensure!(found.started_at_ms == job.started_at_ms, "another job has taken its id");
        Ok(socket)
    }

    /// Over HTTP, since the socket may be stuck behind input that the job does not read.
    async fn pass_signals(
        &self,
        job: &Job,
        mut signals: Signals,
        interactive: bool,
    ) -> anyhow::Result<Ending> {
        if interactive && !self.started_here {
            self.resize(job).await;
        }
        loop {
            match signals.next().await {
                SIGWINCH if interactive => self.resize(job).await,
                SIGWINCH => {}
                // The window was closed, or this process only watches.
                SIGHUP if interactive => return Ok(Ending::Detached),
                _ if !self.pass_stdin && !self.started_here => return Ok(Ending::Detached),
                signal => self.signal(job, signal).await?,
            }
        }
    }

    async fn signal(&self, job: &Job, signal: Signal) -> anyhow::Result<()> {
        let path = format!("{}/signal", job_path(&job.id));
        let request = SignalRequest { signal: signal.to_string() };
        let sent =
            timeout(SIGNAL_PATIENCE, persist(async || self.client.post(&path, &request).await));
        let unanswered = || format!("the daemon does not answer, so {signal} was not passed on");
        match sent.await.with_context(unanswered)? {
            // The job has just ended, which the output will tell.
            Err(error) if is_about_an_ended_job(&error) => Ok(()),
            sent => sent.map(drop),
        }
    }

    async fn resize(&self, job: &Job) {
        if let Some(size) = terminal::size() {
            let path = format!("{}/terminal", job_path(&job.id));
            // It fails when the job has just ended, which the output will tell.
            let sent =
                self.client.send(Method::PUT, &path, serde_json::json!(size).to_string().into());
            timeout(SIGNAL_PATIENCE, sent).await.ok();
        }
    }
}

pub fn is_about_an_ended_job(error: &anyhow::Error) -> bool {
    error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == Code::JobEnded)
}

/// Tries again unless the daemon has refused.
async fn persist<T>(attempt: impl AsyncFn() -> anyhow::Result<T>) -> anyhow::Result<T> {
    for _ in 1..ATTEMPTS {
        match attempt().await {
            Err(error) if !error.is::<Problem>() => {}
            outcome => return outcome,
        }
    }
    attempt().await
}

async fn read_job(socket: &mut Socket) -> anyhow::Result<Job> {
    let first = socket.next().await.and_then(Result::ok);
    let first = first.context("the daemon hung up before it named the job; see computerd ps")?;
    match serde_json::from_slice(&first.into_data())? {
        Notice::Job(job) => Ok(job),
        Notice::Error(problem) => bail!(problem),
        Notice::Exit(_) => bail!("the daemon did not name the job"),
    }
}

fn status(exit: &Exit) -> anyhow::Result<ExitCode> {
    match exit.reason {
        Reason::Timeout => eprintln!("computerd: the command ran out of time"),
        Reason::Memory => eprintln!("computerd: the command ran out of memory"),
        _ => {}
    }
    Ok((exit.code.context("the command ended unseen, so its status is unknown")? as u8).into())
}

/// After the event `last_replayed`, asks the terminal for its status.
async fn show_output(
    messages: &mut SplitStream<Socket>,
    seen: &mut Option<u64>,
    receipts: &Receipts,
    last_replayed: Option<u64>,
) -> anyhow::Result<Ending> {
    let (mut printer, mut problem) = (Printer::new()?, None);
    loop {
        let mut arrived = Some(messages.next().await);
        while let Some(Some(Ok(Message::Binary(message)))) = &arrived {
            let frame = OutputFrame::parse(message).context("cannot read the output")?;
            printer.queue(frame.stream, message.slice_ref(frame.bytes));
            if Some(frame.seq) == last_replayed {
                printer.queue(frame.stream, terminal::STATUS_QUESTION.into());
            }
            *seen = Some(frame.seq);
            let has_room = printer.queued_bytes() < BATCH_BYTES;
            arrived = if has_room { messages.next().now_or_never() } else { None };
        }
        if printer.queued_bytes() > 0 {
            match printer.print().await {
                Err(e) if e.kind() == io::ErrorKind::BrokenPipe => return Ok(Ending::NobodyReads),
                written => written.context("cannot write the output")?,
            }
        }
        let Some(message) = arrived else { continue };
        match message {
            Some(Ok(Message::Text(text))) => match serde_json::from_str(&text)? {
                Notice::Exit(exit) => return Ok(Ending::Exited(exit)),
                // A command need not read all of its input.
                Notice::Error(refusal) if refusal.code == Code::StdinClosed => {}
                Notice::Error(refusal) => problem = Some(refusal),
                Notice::Job(_) => {}
            },
            Some(Ok(Message::Close(_))) => match problem {
                Some(problem) => bail!(problem),
                None => bail!("the daemon hung up before the exit"),
            },
            Some(Ok(Message::Pong(pong))) => receipts.note(&pong),
            Some(Ok(_)) => {}
            Some(Err(_)) | None => return Ok(Ending::Disconnected),
        }
    }
}
