//! `computerd snapshot`, `restore` and `undo`.

mod diff;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;
use std::time::{Duration, UNIX_EPOCH};

use clap::{Args, Subcommand};
use hyper::Method;
use ipc::snapshots::{
    ChangeKind, JobChanges, NodeKind, Obstacle, Occasion, PathChange, Restored, Snapshot,
    SnapshotList,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rpcd::api::{NewSnapshot, RestoreRequest, UndoRequest, job_path};
use rpcd::dial::Body;
use serde::Serialize;

pub use self::diff::Diff;
use crate::client::{Target, printable, read_json};

#[derive(Subcommand)]
pub enum Snapshots {
    /// Take a snapshot of the workspace, and print its id
    Take {
        /// With a name, it is never dropped to make room
        name: Option<String>,

        #[command(flatten)]
        common: Common,
    },
    /// List the snapshots, oldest first
    #[command(visible_alias = "ls")]
    List(Common),
    /// Delete snapshots
    #[command(visible_alias = "rm")]
    Delete {
        /// Their ids or names
        #[arg(required = true)]
        snapshots: Vec<String>,

        #[command(flatten)]
        target: Target,
    },
}

#[derive(Args)]
#[command(about = None, long_about = None)]
pub struct Common {
    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Snapshots {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        rpcd::block_on(async {
            match self {
                Self::Take { name, common } => {
                    let (client, request) = (common.target.client()?, NewSnapshot { name });
                    let taken: Snapshot =
                        read_json(client.post("/api/snapshots", &request).await?).await?;
                    common.show(&taken, |taken| printable(&taken.id) + "\n")
                }
                Self::List(common) => {
                    common.show(&common.target.client()?.get("/api/snapshots").await?, table)
                }
                Self::Delete { snapshots, target } => {
                    let client = target.client()?;
                    for snapshot in snapshots {
                        client
                            .send(Method::DELETE, &snapshot_path(&snapshot), Body::empty())
                            .await?;
                    }
                    Ok(ExitCode::SUCCESS)
                }
            }
        })
    }
}

impl Common {
    fn show<T: Serialize>(
        &self,
        answer: &T,
        text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<ExitCode> {
        let text =
            if self.json { serde_json::to_string_pretty(answer)? + "\n" } else { text(answer) };
        print(text.as_bytes()).map(|_| ExitCode::SUCCESS)
    }

    fn put_back(&self, path: &str, request: &impl Serialize) -> anyhow::Result<ExitCode> {
        let restored = rpcd::block_on(async {
            read_json(self.target.client()?.post(path, request).await?).await
        })?;
        self.show(&restored, report)
    }
}

#[derive(Args)]
pub struct Restore {
    /// The snapshot's id or name
    snapshot: String,

    /// Change nothing, and say what would change
    #[arg(short = 'n', long)]
    dry_run: bool,

    /// Only what is at or below these, which are relative to the workspace
    #[arg(value_name = "PATH")]
    paths: Vec<String>,

    #[command(flatten)]
    common: Common,
}

impl Restore {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let paths = Some(self.paths).filter(|paths| !paths.is_empty());
        let request = RestoreRequest { paths, dry_run: Some(self.dry_run) };
        self.common.put_back(&(snapshot_path(&self.snapshot) + "/restore"), &request)
    }
}

#[derive(Args)]
pub struct Undo {
    /// The job's id
    job: String,

    /// Go ahead although others wrote while the job ran
    #[arg(short, long)]
    force: bool,

    /// Change nothing, and say what would change
    #[arg(short = 'n', long)]
    dry_run: bool,

    #[command(flatten)]
    common: Common,
}

impl Undo {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let request = UndoRequest { force: Some(self.force), dry_run: Some(self.dry_run) };
        self.common.put_back(&(job_path(&self.job) + "/undo"), &request)
    }
}

fn snapshot_path(snapshot: &str) -> String {
    format!("/api/snapshots/{}", utf8_percent_encode(snapshot, NON_ALPHANUMERIC))
}

/// False once nobody reads it, as after `| head`.
fn print(bytes: &[u8]) -> anyhow::Result<bool> {
    match std::io::stdout().write_all(bytes) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

fn table(list: &SnapshotList) -> String {
    let names = list.snapshots.iter().flat_map(|snapshot| &snapshot.name);
    let width = names.map(|name| name.chars().count()).fold(4, usize::max);
    let mut text = format!("{:<6} {:<20}  {:<width$}  WHY\n", "ID", "TAKEN", "NAME");
    for Snapshot { id, name, taken_at_ms, occasion, job } in &list.snapshots {
        // The format ends with the year 9999.
        let taken = Duration::from_millis((*taken_at_ms).clamp(0, 1 << 47) as u64);
        let (taken, job) = (
            humantime::format_rfc3339_seconds(UNIX_EPOCH + taken),
            job.as_deref().unwrap_or_default(),
        );
        let why = match occasion {
            Occasion::Request => "asked for".into(),
            Occasion::JobStart => format!("start of job {job}"),
            Occasion::JobEnd => format!("end of job {job}"),
            Occasion::Restore => "before a restore".into(),
        };
        let name = name.as_deref().unwrap_or("-");
        text += &(printable(&format!("{id:<6} {taken}  {name:<width$}  {why}")) + "\n");
    }
    text
}

fn report(restored: &Restored) -> String {
    let mut text: String = restored.changes.iter().map(status_line).collect();
    for left in &restored.left_alone {
        let why = match left.reason {
            Obstacle::Cache => "it has a CACHEDIR.TAG",
            Obstacle::NotCaptured => "snapshots cannot hold it",
            Obstacle::NotEmpty => "it holds something that stays",
            Obstacle::NoParent => "what is above it is not a directory",
            Obstacle::InUse => "it changed meanwhile, or may not be removed",
        };
        text += &format!("left alone: {} ({why})\n", printable(&left.path));
    }
    if !restored.ignored.is_empty() {
        text +=
            &format!("left alone: {} (MOUNT_IGNORE)\n", printable(&restored.ignored.join(", ")));
    }
    let count = count(restored.changes.len() as u64, "path");
    text + &match &restored.undo_snapshot {
        Some(id) => {
            format!("{count} changed; to take that back: computerd restore {}\n", printable(id))
        }
        None => format!("{count} would change\n"),
    }
}

/// For the end of `computerd exec --undoable`.
pub fn summary(job: &str, changes: &JobChanges) -> String {
    const MAX_LINES: usize = 20;
    if let Some(reason) = &changes.not_undoable {
        return format!("computerd: job {job} cannot be undone: {}\n", printable(reason));
    }
    let mut text = format!("computerd: job {job} changed {}\n", count(changes.count, "path"));
    let shown = &changes.paths[..changes.paths.len().min(MAX_LINES)];
    text.extend(shown.iter().map(status_line));
    if changes.count > shown.len() as u64 {
        text += &format!("for all of them: computerd diff --name-status --job {job}\n");
    }
    if !changes.overlaps.is_empty() {
        let others = printable(&changes.overlaps.join(", "));
        text += &format!(
            "some may be the work of {others}; to undo all: computerd undo --force {job}\n"
        );
    } else if changes.count > 0 {
        text += &format!("to undo it: computerd undo {job}\n");
    }
    text
}

fn count(number: u64, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

fn status_line(change: &PathChange) -> String {
    let letter = match change.change {
        ChangeKind::Added => 'A',
        ChangeKind::Modified => 'M',
        ChangeKind::Deleted => 'D',
    };
    let slash = if change.kind == NodeKind::Dir { "/" } else { "" };
    format!("{letter}\t{}{slash}\n", printable(&change.path))
}
