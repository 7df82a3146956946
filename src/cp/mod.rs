//! `computerd cp`: copies as `cp -a` does, between this machine and the workspace.

mod local;
mod remote;

use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use rpcd::api::{FileInfo, FileKind};

use self::local::Local;
use self::remote::Remote;
use crate::client::{Target, printable};

#[derive(Args)]
pub struct Cp {
    /// A path that starts with a colon is in the workspace, as in :src/main.c. DIR/. copies a
    /// directory's contents
    source: String,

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
    async fn list(&self, path: &str) -> anyhow::Result<Vec<FileInfo>>;
}

struct Step {
    from: String,
    to: String,
    info: FileInfo,
}

/// Parents come before their children.
struct Plan {
    steps: Vec<Step>,
    /// Advances by bytes, and is drawn only on a terminal.
    progress: ProgressBar,
}

impl Cp {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let remote = Remote(self.target.client()?);
        rpcd::block_on(async {
            match (self.source.strip_prefix(':'), self.destination.strip_prefix(':')) {
                (None, Some(to)) => {
                    let to = remote.resolve(to).await?;
                    remote.upload(plan(&Local, &self.source, &remote, &to).await?).await
                }
                (Some(from), None) => {
                    let from = remote.resolve(from).await?;
                    local::download(&remote, plan(&remote, &from, &Local, &self.destination).await?)
                        .await
                }
                _ => {
                    bail!("one of the two paths must start with a colon, which marks the workspace")
                }
            }
        })?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn plan(
    source: &impl Side,
    from: &str,
    destination: &impl Side,
    to: &str,
) -> anyhow::Result<Plan> {
    let info =
        source.stat(from).await?.with_context(|| format!("{from}: no such file or directory"))?;
    let name = from.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let into = destination.stat(&join(to, ".")).await.ok().flatten().is_some();
    ensure!(into || info.kind == FileKind::Dir || !to.ends_with('/'), "{to}: no such directory");
    ensure!(info.kind != FileKind::Other, "{from} is not a file, a directory or a symlink");
    let contents_only = into && matches!(name, "" | "." | "..");
    // With a final slash, a symlink in the way would pass for its target.
    let own_path = if contents_only { to } else { to.trim_end_matches('/') };
    let to = if into && !contents_only { join(to, name) } else { own_path.to_owned() };
    let mut steps = vec![Step { from: from.to_owned(), to, info }];
    let mut next = 0;
    while let Some(step) = steps.get(next) {
        next += 1;
        if step.info.kind != FileKind::Dir {
            continue;
        }
        let (from, to) = (step.from.clone(), step.to.clone());
        for info in source.list(&from).await.with_context(|| printable(&from))? {
            // The daemon runs in the sandbox, so its names are not trusted with our disk.
            let plain = !matches!(&*info.name, "" | "." | "..") && !info.name.contains('/');
            ensure!(plain, "{} lists the name {:?}", printable(&from), info.name);
            let step = Step { from: join(&from, &info.name), to: join(&to, &info.name), info };
            match step.info.kind {
                FileKind::Other => eprintln!("computerd: skipped the special file {:?}", step.from),
                _ => steps.push(step),
            }
        }
    }
    // The directory that receives contents keeps its own mode.
    steps.drain(..usize::from(contents_only));
    let files = steps.iter().filter(|step| step.info.kind == FileKind::File);
    let style = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let progress = ProgressBar::new(files.map(|step| step.info.size).sum())
        .with_style(ProgressStyle::with_template(style)?)
        .with_finish(indicatif::ProgressFinish::Abandon);
    Ok(Plan { steps, progress })
}

fn join(directory: &str, name: &str) -> String {
    match directory {
        "" => name.to_owned(),
        _ => format!("{}/{name}", directory.trim_end_matches('/')),
    }
}
