//! Applies a staged push to the tree, so that a crash at any point rolls forward.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use ipc::workspace::Cursor;
use rustix::fs::{FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::plan::{Action, Step};
use super::push::MAX_SINGLE_SYNCS;
use super::step::Applier;
use crate::editor::Editor;
use crate::index::Index;
use crate::path;
use crate::staging::Batch;
use crate::tree::{Handle, KEEP_TIME, time_from_ms};
use crate::workspace::{Core, Workspace};

/// Stored in the index during a push: changing it changes the format.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    pub batch: String,
    /// The pushing session, or zero for an outside writer.
    pub origin: u64,
    pub cursor: Cursor,
    pub steps: Vec<Step>,
}

impl Intent {
    pub fn finish(&self, index: &mut Index) {
        if self.origin != 0 {
            index.ledger.fetch_cursor = self.cursor.clone();
        }
    }
}

impl Workspace {
    pub fn apply(&self, core: &mut Core, intent: &Intent, mut batch: Batch<'_>) -> Result<()> {
        let progress = Progress::open(self, intent)?;
        progress.advance(0)?;
        let mut encoded = Vec::new();
        ipc::codec::encode(intent, &mut encoded)?;
        core.index.set_state("intent", Some(&encoded))?;
        if self.is_durable {
            core.index.require_sync();
        }
        core.index.commit_so_far()?;
        batch.keep = true;
        self.run_steps(core, intent, &mut batch, &progress, None)?
    }

    /// Finishes the push that an earlier process began, if there is one.
    pub fn roll_forward(&self, core: &mut Core) -> Result<()> {
        let Some(encoded) = core.index.state("intent")? else { return Ok(()) };
        let Ok(intent) = ipc::codec::decode::<Intent>(&encoded, &mut VecDeque::new()) else {
            // Its cursor was never recorded, so the host sends it again.
            return core.index.set_state("intent", None);
        };
        tracing::info!("finishing an interrupted push of {} entries", intent.steps.len());
        let mut batch = self.staging.batch(intent.batch.clone())?;
        batch.keep = true;
        let progress = Progress::open(self, &intent)?;
        let was_placed = |(number, step): &(usize, &Step)| {
            step.action == Action::Place && batch.dir.stat_child(batch.name(*number)).is_err()
        };
        let last_placed = intent.steps.iter().enumerate().rfind(was_placed);
        let done = progress.read()?.max(last_placed.map_or(0, |(number, _)| number + 1));
        if let Err(error) = self.run_steps(core, &intent, &mut batch, &progress, Some(done))? {
            tracing::error!(
                "cannot finish the interrupted push, which the host will send again: {error:#}"
            );
        }
        Ok(())
    }

    /// The inner error is that of a step. What came before it stays applied and recorded, and the
    /// cursor does not move, so that the host sends the rest again.
    fn run_steps(
        &self,
        core: &mut Core,
        intent: &Intent,
        batch: &mut Batch<'_>,
        progress: &Progress,
        done: Option<usize>,
    ) -> Result<Result<()>> {
        core.index.cover_changes();
        let mut editor = Editor::new(self);
        let mut applier = Applier::new(self, &mut core.index, intent);
        let applied = intent.steps.iter().enumerate().try_for_each(|(number, step)| {
            let is_done = done.is_some_and(|done| number < done)
                && (step.action != Action::Place
                    || batch.dir.stat_child(batch.name(number)).is_err());
            if done.is_some() && !step.entry.version.is_deleted() {
                applier.record_parents(&step.entry.path)?;
            }
            let result = if is_done {
                applier.record(&step.entry, None)
            } else {
                applier.apply(&mut editor, step, batch, number)
            };
            result.with_context(|| {
                format!("cannot apply {:?}", self.mount_point.to_wire(&step.entry.path))
            })?;
            // A file leaves the staging directory, which shows as much.
            if step.action == Action::Place { Ok(()) } else { progress.advance(number + 1) }
        });
        let applied = match applied.and_then(|()| set_directory_times(&mut editor, &intent.steps)) {
            // The transaction may be gone, so the next one rolls forward instead.
            Err(error) if error.is::<rusqlite::Error>() => return Err(error),
            other => other,
        };
        applier.finish();
        editor.announce();
        if self.is_durable {
            self.sync_touched(&editor, batch)?;
        }
        core.index.set_state("intent", None)?;
        if applied.is_ok() {
            intent.finish(&mut core.index);
        }
        core.index.commit_so_far()?;
        batch.keep = false;
        if applied.is_err() {
            core.index.cover_changes();
            self.files.changes.note(|marks| marks.incomplete = true);
        }
        Ok(applied)
    }

    /// The cursor must not reach the disk before the changes that it stands for.
    fn sync_touched(&self, editor: &Editor<'_>, batch: &Batch<'_>) -> Result<()> {
        let sync_one =
            |path: &Vec<u8>| match self.files.tree.open(path, OFlags::RDONLY | OFlags::NONBLOCK) {
                Ok(node) => node.sync().is_ok(),
                Err(errno) => crate::tree::is_absent(errno),
            };
        if editor.touched.len() > MAX_SINGLE_SYNCS || !editor.touched.iter().all(sync_one) {
            rustix::fs::syncfs(&batch.dir)?;
        }
        Ok(())
    }
}

/// Last, since making a directory's contents moves its time.
fn set_directory_times(editor: &mut Editor<'_>, steps: &[Step]) -> Result<()> {
    for Step { entry, .. } in steps.iter().filter(|step| step.action == Action::MakeDir) {
        let (parent, name) = path::split(&entry.path);
        if let Some(dir) = editor.open_dir(parent)? {
            let set_time = |dir: &Handle| dir.set_times(KEEP_TIME, time_from_ms(entry.mtime_ms));
            editor.adjust(&dir, name.as_bytes(), FileType::Directory, set_time)?;
        }
    }
    Ok(())
}

/// How many steps are done. Repeating a delete could remove what a command has made since.
struct Progress {
    file: Handle,
    batch: String,
}

impl Progress {
    fn open(workspace: &Workspace, intent: &Intent) -> Result<Self> {
        let file =
            workspace.staging.state.create("progress", OFlags::RDWR | OFlags::CREATE, 0o600)?;
        Ok(Self { file, batch: intent.batch.clone() })
    }

    fn advance(&self, done: usize) -> Result<()> {
        Ok(self
            .file
            .write_all_at(&[&(done as u64).to_le_bytes(), self.batch.as_bytes()].concat(), 0)?)
    }

    fn read(&self) -> Result<usize> {
        let mut record = vec![0; 8 + self.batch.len()];
        self.file.read_at(&mut record, 0)?;
        let own = record.split_first_chunk().filter(|(_, batch)| *batch == self.batch.as_bytes());
        Ok(own.map_or(0, |(done, _)| u64::from_le_bytes(*done) as usize))
    }
}
