//! `computerd job`: daemond's launcher. It finds or starts a daemon, and makes one request.

mod connection;
mod payload;

use std::io::{BufWriter, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use clap::{Arg, Parser};
use serde_json::{Value, json};
use supervisor::job_only;
use supervisor::job_socket::{JobSettings, Place};

use self::connection::Connection;
use self::payload::Request;

const HEALTH_TIMEOUT: Duration = Duration::from_secs(8);
const RETRY_DELAY: Duration = Duration::from_millis(5);

/// Make one request of a job daemon, starting it if need be, as daemond's launcher does
#[derive(Parser)]
#[command(bin_name = "computerd job", mut_args = as_flag)]
pub struct Launcher {
    #[command(flatten)]
    settings: JobSettings,

    /// Fail if no daemon is running, instead of starting one
    #[arg(long)]
    no_start: bool,

    /// A JSON request, "b64:" and the base64 of one, or a program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    payload: Vec<String>,
}

/// Gives a setting daemond's name for it, and no variable: a launcher must not pick up, and then
/// take, the socket of a daemon that serves a workspace.
fn as_flag(setting: Arg) -> Arg {
    let Some(name) = setting.get_long().and_then(|long| long.strip_prefix("job-")) else {
        return setting;
    };
    let name = name.to_owned();
    match name.as_str() {
        "socket" => {
            setting.long(name).help("The daemon's socket [default: one under $TMPDIR/.computesdk]")
        }
        "max-output-bytes" => setting.long("max-job-output-bytes"),
        "retention-ms" => setting,
        _ => setting.long(name),
    }
    .env(None)
}

struct Daemon {
    connection: Connection,
    health: Value,
    reused: bool,
}

impl Launcher {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let request = Request::parse(self.payload)?;
        let directory = std::env::current_dir().context("cannot find the working directory")?;
        let mut daemon =
            reach(&Place::new(&self.settings, directory)?, self.settings, !self.no_start)?;
        let token = daemon.token()?.to_owned();
        let message = json!({ "id": request.id, "type": request.kind, "token": token, "payload": request.payload });
        let reply = daemon
            .connection
            .call(&message, request.patience)?
            .context("the daemon hung up without an answer")?;
        let result = reply.payload()?;

        let about = json!({ "reused": daemon.reused, "pid": daemon.health["pid"], "sseUrl": daemon.health["sseUrl"] });
        let mut out = BufWriter::new(std::io::stdout().lock());
        let (token, id) = (&message["token"], &message["id"]);
        writeln!(
            out,
            r#"{{"token":{token},"requestId":{id},"daemon":{about},"command":{result}}}"#
        )?;
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

fn reach(place: &Place, mut settings: JobSettings, may_start: bool) -> anyhow::Result<Daemon> {
    let (deadline, mut started) = (Instant::now() + HEALTH_TIMEOUT, false);
    let mut lock = None;
    loop {
        let Some(mut connection) = Connection::open(&place.socket)? else {
            ensure!(may_start, "cannot reach a daemon on {:?}", place.socket);
            if started {
                let log = std::fs::read_to_string(job_only::log_path(place)).unwrap_or_default();
                return Err(anyhow!("the daemon did not start: {}", log.trim_end()));
            }
            match lock.take() {
                // Another launcher may have started one by the time that the lock is free.
                None => lock = Some(place.lock()?),
                Some(lock) => {
                    place.ensure_unreserved(&lock)?;
                    job_only::spawn(place, &settings)?;
                    started = true;
                }
            }
            continue;
        };
        lock = None;
        let patience = deadline
            .checked_duration_since(Instant::now())
            .context("the daemon does not answer")?;
        let Some(reply) =
            connection.call(&json!({ "id": "health", "type": "health" }), Some(patience))?
        else {
            // It is on its way out.
            std::thread::sleep(RETRY_DELAY);
            continue;
        };
        let health: Value = serde_json::from_str(reply.payload()?.get())?;
        let mut daemon = Daemon { connection, health, reused: !started };
        if started
            || !may_start
            || daemon.health["version"] == settings.job_protocol_version
            || !daemon.stop()?
        {
            return Ok(daemon);
        }
        settings.job_sse_port = daemon.sse_port().unwrap_or(settings.job_sse_port);
    }
}

impl Daemon {
    fn sse_url(&self) -> &str {
        self.health["sseUrl"].as_str().unwrap_or_default()
    }

    /// Whoever may open the socket is told it, so the state file need not be intact.
    fn token(&self) -> anyhow::Result<&str> {
        Ok(self.sse_url().split_once("token=").context("the daemon did not tell its token")?.1)
    }

    fn sse_port(&self) -> Option<u16> {
        self.sse_url().split([':', '/']).find_map(|part| part.parse().ok())
    }

    /// Returns false if it declines, as one that serves a workspace does.
    fn stop(&mut self) -> anyhow::Result<bool> {
        let message = json!({ "id": "stop", "type": "stop", "token": self.token()? });
        let reply = self.connection.call(&message, Some(HEALTH_TIMEOUT))?;
        if reply.is_some_and(|reply| reply.payload().is_err()) {
            return Ok(false);
        }
        // Until it has gone, it might remove its successor's socket.
        self.connection.await_close()?;
        Ok(true)
    }
}
