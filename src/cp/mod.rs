//! `computerd cp`: copies as `cp -a` does, between this machine and the workspace.

mod local;
mod pack;
mod remote;
mod unpack;

use std::fmt::Debug;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};
use clap::Args;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use rpcd::api::{FileInfo, FileKind};

use self::local::Local;
use self::remote::Remote;
use crate::client::Target;

/// For sources that are named one by one, each of which would wait for its own round trips.
const REQUESTS_AT_ONCE: usize = 4;
/// For a larger file, a request of its own adds little.
const SMALL_FILE_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Cp {
    /// A path that starts with a colon is in the workspace, as in :src/main.c. DIR/. copies a
    /// directory's contents
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,

    /// An existing directory to copy into, or the copy's own path
    destination: String,

    /// Accepted for habit's sake: directories are always copied whole
    #[arg(short, short_aliases = ['R', 'a'], hide = true)]
    recursive: bool,

    #[command(flatten)]
    target: Target,
}

/// One end of a copy. Symlinks are never followed below the path that the user gave.
trait Side {
    async fn stat(&self, path: &str) -> anyhow::Result<Option<FileInfo>>;
    /// Where a file goes when the user names a symlink or a special file as its destination.
    fn follow(&self, path: &str, found: &FileInfo) -> anyhow::Result<Landing>;
}

enum Landing {
    /// A copy takes the place of what is there.
    Path(String),
    /// The bytes are written to what is there, such as a pipe.
    Stream,
}

struct Step {
    from: String,
    to: String,
    info: FileInfo,
    /// `to` is a directory already, and keeps its own mode.
    is_contents_only: bool,
}

impl Step {
    fn is_small_file(&self) -> bool {
        self.info.kind == FileKind::File && self.info.size <= SMALL_FILE_BYTES
    }
}

struct Plan {
    /// One for each source.
    steps: Vec<Step>,
    /// The one step is a [`Landing::Stream`].
    is_stream: bool,
}

/// What a copy tells its user.
#[derive(Clone)]
struct Report {
    /// Advances by bytes, and is drawn only on a terminal.
    progress: ProgressBar,
    /// Something was left out that `cp -a` would have copied.
    is_partial: Arc<AtomicBool>,
}

impl Report {
    /// `total` is `None` when it is not known beforehand.
    fn show_progress(&self, total: Option<u64>) -> anyhow::Result<()> {
        total.inspect(|&total| self.progress.set_length(total));
        self.progress.set_style(ProgressStyle::with_template(match total {
            Some(_) => "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}",
            None => "{bytes} {bytes_per_sec}",
        })?);
        self.progress.set_draw_target(ProgressDrawTarget::stderr());
        Ok(())
    }

    fn skipped_special(&self, path: impl Debug) {
        self.progress.suspend(|| eprintln!("computerd: skipped the special file {path:?}"));
    }

    fn skipped_not_utf8(&self, count: u64, dir: &str) {
        if count > 0 {
            let cause = "a name or a target is not UTF-8";
            self.progress.suspend(|| eprintln!("computerd: skipped {count} in {dir:?}: {cause}"));
            self.is_partial.store(true, Ordering::Relaxed);
        }
    }
}

impl Cp {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let remote = Remote(self.target.client()?);
        let upload = self.destination.strip_prefix(':');
        ensure!(
            self.sources.iter().all(|source| source.starts_with(':') != upload.is_some()),
            "either the sources or the destination must start with a colon, which marks the workspace"
        );
        let progress = ProgressBar::hidden().with_finish(ProgressFinish::Abandon);
        let report = Report { progress, is_partial: Arc::default() };
        rpcd::block_on(async {
            let from: Vec<_> =
                self.sources.iter().map(|it| it.strip_prefix(':').unwrap_or(it)).collect();
            if let Some(to) = upload {
                let plan = plan(&Local, &from, &remote, to).await?;
                remote.upload(plan, &report).await
            } else {
                let plan = plan(&remote, &from, &Local, &self.destination).await?;
                local::download(&remote, plan, &report).await
            }
        })?;
        Ok(u8::from(report.is_partial.load(Ordering::Relaxed)).into())
    }
}

async fn plan(
    source: &impl Side,
    sources: &[&str],
    destination: &impl Side,
    to: &str,
) -> anyhow::Result<Plan> {
    let into = destination.stat(&join(to, ".")).await?.is_some();
    ensure!(into || sources.len() == 1, "{to}: no such directory");
    let mut plan = Plan { steps: Vec::new(), is_stream: false };
    let mut taken = std::collections::HashSet::new();
    let steps = stream::iter(sources).map(|from| first_step(source, from, to, into));
    let mut steps = steps.buffered(REQUESTS_AT_ONCE);
    while let Some(mut top) = steps.try_next().await? {
        ensure!(
            top.is_contents_only || taken.insert(top.to.clone()),
            "two sources would both become {}",
            top.to
        );
        if !into && let Some(found) = destination.stat(&top.to).await? {
            let is_replaced = found.kind == FileKind::Symlink && top.info.kind == FileKind::Symlink;
            if matches!(found.kind, FileKind::Symlink | FileKind::Other) && !is_replaced {
                let landing = destination.follow(&top.to, &found)?;
                ensure!(top.info.kind == FileKind::File, "{to} is not a directory");
                match landing {
                    Landing::Path(path) => top.to = path,
                    Landing::Stream => plan.is_stream = true,
                }
            }
        }
        plan.steps.push(top);
    }
    Ok(plan)
}

async fn first_step(source: &impl Side, from: &str, to: &str, into: bool) -> anyhow::Result<Step> {
    let info =
        source.stat(from).await?.with_context(|| format!("{from}: no such file or directory"))?;
    let name = from.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    ensure!(into || info.kind == FileKind::Dir || !to.ends_with('/'), "{to}: no such directory");
    ensure!(info.kind != FileKind::Other, "{from} is not a file, a directory or a symlink");
    let contents_only = into && matches!(name, "" | "." | "..");
    // With a final slash, a symlink in the way would pass for its target.
    let own_path = if contents_only { to } else { to.trim_end_matches('/') };
    let to = if into && !contents_only { join(to, name) } else { own_path.to_owned() };
    Ok(Step { from: from.to_owned(), to, info, is_contents_only: contents_only })
}

fn join(directory: &str, name: &str) -> String {
    match directory {
        "" => name.to_owned(),
        _ => format!("{}/{name}", directory.trim_end_matches('/')),
    }
}
