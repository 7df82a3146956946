//! `computerd cp`: copies as `cp -a` does, between this machine and the workspace.

mod local;
mod remote;

use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use rpcd::api::{FileInfo, FileKind, Listing};

use self::local::Local;
use self::remote::Remote;
use crate::client::{Target, printable};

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
    async fn list(&self, path: &str) -> anyhow::Result<Listing>;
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
}

/// Parents come before their children.
struct Plan {
    steps: Vec<Step>,
    /// The one step is a [`Landing::Stream`].
    is_stream: bool,
    /// Something was left out that `cp -a` would have copied.
    is_partial: bool,
    /// Advances by bytes, and is drawn only on a terminal.
    progress: ProgressBar,
}

impl Cp {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        ipc::allocator::keep_chunk_buffers();
        let remote = Remote(self.target.client()?);
        let upload = self.destination.strip_prefix(':');
        ensure!(
            self.sources.iter().all(|source| source.starts_with(':') != upload.is_some()),
            "either the sources or the destination must start with a colon, which marks the workspace"
        );
        let is_partial = rpcd::block_on(async {
            let mut from = Vec::new();
            for source in &self.sources {
                from.push(match source.strip_prefix(':') {
                    Some(path) => remote.resolve(path).await?,
                    None => source.clone(),
                });
            }
            if let Some(to) = upload {
                let plan = plan(&Local, &from, &remote, &remote.resolve(to).await?).await?;
                remote.upload(&plan).await.map(|()| plan.is_partial)
            } else {
                let plan = plan(&remote, &from, &Local, &self.destination).await?;
                local::download(&remote, &plan).await.map(|()| plan.is_partial)
            }
        })?;
        Ok(u8::from(is_partial).into())
    }
}

async fn plan(
    source: &impl Side,
    sources: &[String],
    destination: &impl Side,
    to: &str,
) -> anyhow::Result<Plan> {
    let into = destination.stat(&join(to, ".")).await?.is_some();
    ensure!(into || sources.len() == 1, "{to}: no such directory");
    let mut plan = Plan {
        steps: Vec::new(),
        is_stream: false,
        is_partial: false,
        progress: ProgressBar::hidden(),
    };
    let mut taken = std::collections::HashSet::new();
    for from in sources {
        let (mut top, contents_only) = first_step(source, from, to, into).await?;
        ensure!(
            contents_only || taken.insert(top.to.clone()),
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
        let mut steps = walk(source, top, &mut plan.is_partial).await?;
        // The directory that receives contents keeps its own mode.
        plan.steps.extend(steps.drain(usize::from(contents_only)..));
    }
    if !plan.is_stream {
        let files = plan.steps.iter().filter(|step| step.info.kind == FileKind::File);
        let style = "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";
        plan.progress = ProgressBar::new(files.map(|step| step.info.size).sum())
            .with_style(ProgressStyle::with_template(style)?)
            .with_finish(indicatif::ProgressFinish::Abandon);
    }
    Ok(plan)
}

/// Also returns whether only the contents of `from` are copied.
async fn first_step(
    source: &impl Side,
    from: &str,
    to: &str,
    into: bool,
) -> anyhow::Result<(Step, bool)> {
    let info =
        source.stat(from).await?.with_context(|| format!("{from}: no such file or directory"))?;
    let name = from.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    ensure!(into || info.kind == FileKind::Dir || !to.ends_with('/'), "{to}: no such directory");
    ensure!(info.kind != FileKind::Other, "{from} is not a file, a directory or a symlink");
    let contents_only = into && matches!(name, "" | "." | "..");
    // With a final slash, a symlink in the way would pass for its target.
    let own_path = if contents_only { to } else { to.trim_end_matches('/') };
    let to = if into && !contents_only { join(to, name) } else { own_path.to_owned() };
    Ok((Step { from: from.to_owned(), to, info }, contents_only))
}

async fn walk(source: &impl Side, top: Step, is_partial: &mut bool) -> anyhow::Result<Vec<Step>> {
    let mut steps = vec![top];
    let mut next = 0;
    while let Some(step) = steps.get(next) {
        next += 1;
        if step.info.kind != FileKind::Dir {
            continue;
        }
        let (from, to) = (step.from.clone(), step.to.clone());
        let Listing { entries, omitted } =
            source.list(&from).await.with_context(|| printable(&from))?;
        if omitted > 0 {
            eprintln!("computerd: skipped {omitted} in {from:?}: a name or a target is not UTF-8");
            *is_partial = true;
        }
        for info in entries {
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
    Ok(steps)
}

fn join(directory: &str, name: &str) -> String {
    match directory {
        "" => name.to_owned(),
        _ => format!("{}/{name}", directory.trim_end_matches('/')),
    }
}
