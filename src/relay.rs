//! Joins this process's input, output, signals and window to a job's.

use std::future::{pending, poll_fn};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use hyper::Method;
use rpcd::api::{
    Code, Control, Exit, Job, Notice, OutputFrame, Reason, SignalRequest, Stream, job_path,
};
use rpcd::dial::Socket;
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Stdin};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_tungstenite::tungstenite::Message;

use crate::client::{Client, printable};
use crate::terminal::{self, DetachKeys, RawMode};

const INPUT_BYTES: usize = 256 << 10;
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
const BROKEN_PIPE_STATUS: u8 = 141;

pub struct Signals(Vec<(&'static str, Signal)>);

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let kinds = [
            ("HUP", SignalKind::hangup()),
            ("INT", SignalKind::interrupt()),
            ("QUIT", SignalKind::quit()),
            ("TERM", SignalKind::terminate()),
            ("USR1", SignalKind::user_defined1()),
            ("USR2", SignalKind::user_defined2()),
            ("WINCH", SignalKind::window_change()),
        ];
        let caught = kinds.into_iter().map(|(name, kind)| Ok((name, signal(kind)?)));
        caught.collect::<Result<_, _>>().map(Self)
    }

    async fn next(&mut self) -> &'static str {
        poll_fn(|context| {
            let mut signals = self.0.iter_mut();
            let name =
                signals.find_map(|(name, s)| s.poll_recv(context).is_ready().then_some(*name));
            name.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}

pub struct Relay {
    pub client: Client,
    pub signals: Signals,
    pub started_here: bool,
    pub pass_stdin: bool,
}

enum Ending {
    Exited(Exit),
    Detached,
    NobodyReads,
}

impl Relay {
    pub async fn run(mut self, socket: Socket) -> anyhow::Result<ExitCode> {
        let (sink, mut messages) = socket.split();
        let first = messages.next().await.context("the daemon hung up")??;
        let job = match serde_json::from_slice(&first.into_data())? {
            Notice::Job(job) => job,
            Notice::Error(problem) => bail!(problem),
            Notice::Exit(_) => bail!("the daemon did not name the job"),
        };
        let pass_stdin = self.pass_stdin && job.stdin;
        let interactive = pass_stdin && job.terminal && io::stdin().is_terminal();
        let raw_mode = interactive.then(RawMode::enter).transpose()?;
        let on_screen = job.terminal && io::stdout().is_terminal();
        let replays = interactive && on_screen && !self.started_here && job.last_seq > 0;
        let ending = tokio::select! {
            ending = show_output(&mut messages, replays.then_some(job.last_seq)) => ending,
            ending = send_input(sink, interactive, replays), if pass_stdin => ending,
            ending = self.pass_signals(&job, interactive) => ending,
        };
        if on_screen && !matches!(ending, Ok(Ending::Exited(_))) {
            io::stdout().write_all(terminal::RESET_MODES).ok();
        }
        drop(raw_mode);
        let id = printable(&job.id);
        match ending.with_context(|| format!("job {id}"))? {
            Ending::Exited(exit) => status(&exit),
            Ending::Detached => {
                writeln!(io::stderr(), "detached; to go back: computerd attach {id}").ok();
                Ok(ExitCode::SUCCESS)
            }
            Ending::NobodyReads => {
                if self.started_here {
                    self.signal(&job, "PIPE").await?;
                }
                Ok(BROKEN_PIPE_STATUS.into())
            }
        }
    }

    /// Over HTTP, since the socket may be stuck behind input that the job does not read.
    async fn pass_signals(&mut self, job: &Job, interactive: bool) -> anyhow::Result<Ending> {
        if interactive && !self.started_here {
            self.resize(job).await;
        }
        loop {
            match self.signals.next().await {
                "WINCH" if interactive => self.resize(job).await,
                "WINCH" => {}
                // The window was closed, or this process only watches.
                "HUP" if interactive => return Ok(Ending::Detached),
                _ if !self.pass_stdin => return Ok(Ending::Detached),
                name => self.signal(job, name).await?,
            }
        }
    }

    async fn signal(&self, job: &Job, name: &str) -> anyhow::Result<()> {
        let request = SignalRequest { signal: name.to_owned() };
        self.client.post(&format!("{}/signal", job_path(&job.id)), &request).await.map(drop)
    }

    async fn resize(&self, job: &Job) {
        if let Some(size) = terminal::size() {
            let path = format!("{}/terminal", job_path(&job.id));
            // It fails when the job has just ended, which the output will tell.
            self.client
                .send(Method::PUT, &path, serde_json::json!(size).to_string().into())
                .await
                .ok();
        }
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
    last_replayed: Option<u64>,
) -> anyhow::Result<Ending> {
    // Files, because standard output would search every write for its last line.
    let mut stdout = File::from_std(io::stdout().as_fd().try_clone_to_owned()?.into());
    let mut stderr = File::from_std(io::stderr().as_fd().try_clone_to_owned()?.into());
    let mut problem = None;
    loop {
        match messages.next().await {
            Some(Ok(Message::Binary(message))) => {
                let frame = OutputFrame::parse(&message).context("cannot read the output")?;
                let file = if frame.stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                let written = async {
                    file.write_all(frame.bytes).await?;
                    if Some(frame.seq) == last_replayed {
                        file.write_all(terminal::STATUS_QUESTION).await?;
                    }
                    file.flush().await
                };
                match written.await {
                    Err(e) if e.kind() == io::ErrorKind::BrokenPipe => {
                        return Ok(Ending::NobodyReads);
                    }
                    written => written.context("cannot write the output")?,
                }
            }
            Some(Ok(Message::Text(text))) => match serde_json::from_str(&text)? {
                Notice::Exit(exit) => return Ok(Ending::Exited(exit)),
                // A command need not read all of its input.
                Notice::Error(refusal) if refusal.code == Code::StdinClosed => {}
                Notice::Error(refusal) => problem = Some(refusal),
                Notice::Job(_) => {}
            },
            Some(Ok(Message::Close(_))) => match problem {
                Some(problem) => bail!(problem),
                None => bail!("it was deleted"),
            },
            Some(Ok(_)) => {}
            Some(Err(_)) | None => {
                bail!("lost the daemon; the job may still run: try computerd attach")
            }
        }
    }
}

/// Returns only to detach, or if the input cannot be read.
async fn send_input(
    mut sink: SplitSink<Socket, Message>,
    interactive: bool,
    replays: bool,
) -> anyhow::Result<Ending> {
    let mut stdin = tokio::io::stdin();
    let mut input = Vec::new();
    if replays {
        let skipped = tokio::time::timeout(ANSWER_PATIENCE, skip_answers(&mut stdin)).await;
        input = skipped.unwrap_or(Ok(Vec::new()))?;
    }
    let mut detach_keys = DetachKeys::default();
    loop {
        if input.is_empty() {
            input.reserve(INPUT_BYTES);
            match stdin.read_buf(&mut input).await {
                Ok(1..) => {}
                _ if interactive => return Ok(Ending::Detached),
                Ok(0) => break,
                Err(error) => return Err(error).context("cannot read the input"),
            }
        }
        let typed = std::mem::take(&mut input);
        let (keys, detach) = if interactive { detach_keys.filter(&typed) } else { (typed, false) };
        // If the socket has closed, the output tells why.
        if !keys.is_empty() && sink.send(Message::binary(keys)).await.is_err() {
            return pending().await;
        }
        if detach {
            return Ok(Ending::Detached);
        }
    }
    sink.send(Message::text(serde_json::to_string(&Control::CloseStdin)?)).await.ok();
    pending().await
}

/// Replayed output asks the terminal old questions, whose answers the job would take for typing.
/// Returns what came after the last answer.
async fn skip_answers(stdin: &mut Stdin) -> io::Result<Vec<u8>> {
    let (mut input, last) = (Vec::new(), terminal::STATUS_ANSWER);
    while stdin.read_buf(&mut input).await? > 0 {
        if let Some(at) = input.windows(last.len()).rposition(|window| window == last) {
            return Ok(input.split_off(at + last.len()));
        }
    }
    Ok(Vec::new())
}
