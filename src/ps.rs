//! `computerd ps` and `computerd kill`.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use clap::Args;
use futures_util::{StreamExt, stream};
use indicatif::HumanBytes;
use rpcd::api::{Job, JobList, JobState, Leftover, Reason, SignalRequest, job_path};

use crate::client::{Target, printable};

const HEADING: [&str; 7] = ["ID", "PID", "STATUS", "TIME", "CPU", "MEMORY", "COMMAND"];
/// An answer may wait for processes to go.
const SIGNALS_AT_ONCE: usize = 4;

#[derive(Args)]
pub struct Ps {
    /// Also show jobs that ended lately and left nothing running
    #[arg(short, long)]
    all: bool,

    /// Print only ids
    #[arg(short, long, conflicts_with = "json")]
    quiet: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

#[derive(Args)]
pub struct Kill {
    /// The signal, such as INT or 9. As the first argument, -INT or -9 does the same
    #[arg(short, long, default_value = "TERM")]
    signal: String,

    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,

    #[command(flatten)]
    target: Target,
}

impl Ps {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let mut list: JobList = rpcd::block_on(self.target.client()?.get("/api/jobs"))?;
        list.jobs
            .retain(|job| self.all || job.state == JobState::Running || !job.leftovers.is_empty());
        let text = match self {
            Self { json: true, .. } => serde_json::to_string_pretty(&list)? + "\n",
            Self { quiet: true, .. } => list.jobs.iter().map(|j| printable(&j.id) + "\n").collect(),
            _ => table(HEADING, list.jobs.iter().flat_map(rows_of)),
        };
        print(&text)
    }
}

/// A reader that has left is no failure.
pub fn print(text: &str) -> anyhow::Result<ExitCode> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(ExitCode::SUCCESS),
    }
}

pub fn table<const N: usize>(
    heading: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = std::iter::once(heading.map(str::to_owned)).chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [_; N] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(line).collect()
}

/// A job's row, and below it one for each process that it left behind.
fn rows_of(job: &Job) -> impl Iterator<Item = [String; 7]> {
    let leftovers = job.leftovers.iter().map(|Leftover { pid, name }| {
        ["", &pid.to_string(), "running", "-", "-", "-", &printable(name)].map(str::to_owned)
    });
    std::iter::once(row(job)).chain(leftovers)
}

fn row(job: &Job) -> [String; 7] {
    let seconds = |ms: u64| format!("{:.1}s", ms as f64 / 1000.0);
    let [status, time, cpu, memory] = match &job.exit {
        None => {
            let age = (UNIX_EPOCH + Duration::from_millis(job.started_at_ms)).elapsed();
            let age = seconds(age.unwrap_or_default().as_millis() as u64);
            ["running".to_owned(), age, "-".to_owned(), "-".to_owned()]
        }
        Some(exit) => {
            let status = match exit.reason {
                Reason::Exit => format!("exit {}", exit.code.unwrap_or_default()),
                Reason::Signal => exit.signal.clone().unwrap_or_default(),
                Reason::Timeout => "timed out".to_owned(),
                Reason::Memory => "out of memory".to_owned(),
                Reason::NotStarted => "not started".to_owned(),
                Reason::Lost => "lost".to_owned(),
            };
            let status = match job.leftovers.len() {
                0 => status,
                count => format!("{status}, left {count}"),
            };
            let memory = HumanBytes(exit.peak_memory_bytes).to_string();
            [status, seconds(exit.wall_ms), seconds(exit.cpu_ms), memory]
        }
    };
    let command = job.argv.as_ref().map(|argv| argv.join(" ")).or_else(|| job.source.clone());
    let command = format!("{:.60}", printable(&command.unwrap_or_default()));
    let pid = job.pid.map_or_else(|| "-".to_owned(), |pid| pid.to_string());
    [printable(&job.id), pid, status, time, cpu, memory, command]
}

/// Makes an option of `-9` or `-KILL`.
pub fn spell_out_signal(word: &mut std::ffi::OsString) {
    let name = word.to_str().and_then(|word| word.strip_prefix('-'));
    if let Some(name) = name.filter(|name| rpcd::signal_number(name).is_some()) {
        *word = format!("--signal={name}").into();
    }
}

impl Kill {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (client, request) = (self.target.client()?, SignalRequest { signal: self.signal });
        rpcd::block_on(async {
            let mut status = ExitCode::SUCCESS;
            let send =
                async |id| (id, client.post(&format!("{}/signal", job_path(id)), &request).await);
            let mut answers =
                stream::iter(&self.ids).map(|id| send(id.as_str())).buffered(SIGNALS_AT_ONCE);
            while let Some((id, answer)) = answers.next().await {
                if let Err(error) = answer {
                    eprintln!("computerd: {id}: {error:#}");
                    status = ExitCode::FAILURE;
                }
            }
            Ok(status)
        })
    }
}
