//! Changing the tree: a plan is staged whole, its intent is recorded, and then its steps are taken,
//! so that a crash at any point rolls forward.

mod direct;
mod editor;
mod merge;
mod stage;
mod steps;

use std::collections::HashMap;
use std::sync::Arc;

use ipc::workspace::SessionId;
use rustix::fs::{FileType, OFlags};
use rustix::io::Errno;

pub use self::direct::{Edit, edit, rename};
use self::editor::Editor;
pub use self::editor::check_way;
pub use self::merge::{Attributes, StagedTree, merge};
use self::stage::{Show, Source};
use self::steps::Applier;
use crate::chunks::Finder;
use crate::error::{Context, Error, Result};
use crate::hashing::read_content;
use crate::index::{Intent, StagedStep};
use crate::path;
use crate::staging::{Staged, unique_name};
use crate::step::Step;
use crate::tree::{Handle, KEEP_TIME, time_from_ms};
use crate::txn::Txn;
use crate::version::Version;
use crate::writers::Writer;

pub struct Plan {
    pub steps: Vec<Step>,
    /// Whose uploads and promised chunks the files are made of.
    pub session: SessionId,
    /// The directory in `recovery/` for the copies in doubt.
    pub doubts: String,
    /// What the ledger's `host` becomes once every step is done.
    pub host: serde_json::Value,
}

/// If the filesystem refuses a step, those before it stay applied and recorded.
pub fn apply(txn: &mut Txn, plan: Plan, show: Show) -> Result<()> {
    if !plan.steps.is_empty() {
        txn.files.writers.note(Writer::Push);
    }
    let mut finder = Finder::new(plan.session);
    apply_from(txn, plan, &mut |txn, hash, buffer| finder.read(txn, hash, buffer), show)
}

pub(crate) fn apply_from(txn: &mut Txn, plan: Plan, source: Source, show: Show) -> Result<()> {
    let Plan { steps, session, doubts, host } = plan;
    if steps.is_empty() {
        txn.index.ledger.host = host;
        return Ok(());
    }
    let staged = stage::stage(txn, session, &steps, source, show)?;
    let names = staged.iter().map(|staged| staged.as_ref().map(|staged| staged.name.clone()));
    let steps: Vec<_> = steps.into_iter().zip(names).collect();
    let intent = Intent { id: unique_name(), doubts, host };
    let progress = Progress::open(txn, &intent)?;
    progress.advance(0)?;
    txn.index.record_intent(&intent, &steps)?;
    txn.index.needs_sync |= txn.is_durable;
    txn.interrupted = staged.into_iter().flatten().map(|it| (it.name.clone(), it)).collect();
    txn.index.commit_so_far()?;
    run(txn, &intent, &steps, &progress, 0, show)?
}

/// Finishes the plan that an earlier transaction or process began, if there is one.
pub(crate) fn roll_forward(txn: &mut Txn) -> Result<()> {
    let Some((intent, steps)) = txn.index.intent()? else { return Ok(()) };
    tracing::info!("finishing an interrupted push of {} entries", steps.len());
    let progress = Progress::open(txn, &intent)?;
    // That a file has left staging is not enough: a command may have removed it from there.
    let was_placed = |(step, name): &StagedStep| {
        name.as_ref().is_some_and(|it| waiting(txn, it).is_none())
            && holds(&txn.files.tree, step).unwrap_or(false)
    };
    let done = progress.read()?.max(steps.iter().rposition(was_placed).map_or(0, |last| last + 1));
    if let Err(error) = run(txn, &intent, &steps, &progress, done, &str::to_owned)? {
        tracing::error!(
            "cannot finish the interrupted push, which the host will send again: {error}"
        );
    }
    Ok(())
}

fn holds(tree: &Handle, step: &Step) -> Result<bool> {
    Ok(match &step.version {
        Version::File { content, .. } => {
            let (file, stat) = tree.open_file(&step.path)?;
            stat.size == content.size
                && read_content(&file, &stat, None, |_, _, _| Ok(()))? == *content
        }
        Version::Symlink { target } => {
            tree.reach(&step.path, OFlags::PATH)?.read_link("")? == target.as_bytes()
        }
        _ => false,
    })
}

fn waiting(txn: &Txn, name: &str) -> Option<Arc<Staged>> {
    txn.interrupted.get(name).filter(|staged| !staged.is_given_up()).cloned()
}

/// The inner error is that of a step, after which the intent is dropped. After the outer one it stays.
fn run(
    txn: &mut Txn,
    intent: &Intent,
    steps: &[StagedStep],
    progress: &Progress,
    done: usize,
    show: Show,
) -> Result<Result<()>> {
    txn.index.covers_changes = true;
    let mut editor = Editor::new(&txn.files, &txn.backend);
    let mut applier = Applier { txn, intent };
    let applied = steps.iter().enumerate().try_for_each(|(number, (step, name))| {
        if step.path.is_empty() {
            return Ok(());
        }
        let staged = name.as_ref().and_then(|name| waiting(applier.txn, name));
        let result = match number < done && staged.is_none() {
            true => applier.record_done(step),
            false if name.is_some() && staged.is_none() => {
                Err(Errno::NOENT).context(|| "its staged file is gone")
            }
            false => applier.apply(&mut editor, step, staged.as_deref()),
        };
        result.context(|| format!("cannot apply {:?}", show(&step.path)))?;
        if number < done { Ok(()) } else { progress.advance(number + 1) }
    });
    let applied = match applied.and_then(|()| set_directory_times(&mut editor, steps)) {
        // The transaction may be gone, so the next one rolls forward instead.
        Err(error @ (Error::Index(_) | Error::Damaged(_))) => return Err(error),
        other => other,
    };
    editor.announce();
    txn.recovery.report(&intent.id, &intent.doubts);
    if txn.is_durable {
        // The cursor must not reach the disk before the changes that it stands for.
        // What an earlier process changed may be anywhere.
        if done > 0 { rustix::fs::syncfs(&txn.files.tree) } else { editor.flush() }?;
    }
    txn.index.clear_intent()?;
    if applied.is_ok() {
        txn.index.ledger.host = intent.host.clone();
    }
    txn.index.commit_so_far()?;
    txn.interrupted = HashMap::new();
    if applied.is_err() {
        txn.recovery.report(&intent.doubts, &intent.doubts);
        txn.files.changes.note(|marks| marks.incomplete = true);
    }
    Ok(applied)
}

/// Last, since making a directory's contents moves its time.
fn set_directory_times(editor: &mut Editor, steps: &[StagedStep]) -> Result<()> {
    for (step, _) in steps.iter().filter(|(step, _)| step.version.is_dir()) {
        let (parent, name) = path::split(&step.path);
        if let Some(dir) = editor.open_dir(parent)? {
            let set_time = |dir: &Handle| dir.set_times(KEEP_TIME, time_from_ms(step.mtime_ms));
            editor.adjust(&dir, name.as_bytes(), FileType::Directory, set_time)?;
        }
    }
    Ok(())
}

/// How many steps are done. Repeating one could undo what a command has done since.
struct Progress {
    file: Handle,
    id: String,
}

impl Progress {
    fn open(txn: &Txn, intent: &Intent) -> Result<Self> {
        let file = crate::private::file(&txn.files.state, "progress")?;
        Ok(Self { file, id: intent.id.clone() })
    }

    fn advance(&self, done: usize) -> Result<()> {
        Ok(self
            .file
            .write_all_at(&[&(done as u64).to_le_bytes(), self.id.as_bytes()].concat(), 0)?)
    }

    fn read(&self) -> Result<usize> {
        let mut record = vec![0; 8 + self.id.len()];
        self.file.read_at(&mut record, 0)?;
        let own = record.split_first_chunk().filter(|(_, id)| *id == self.id.as_bytes());
        Ok(own.map_or(0, |(done, _)| u64::from_le_bytes(*done) as usize))
    }
}
