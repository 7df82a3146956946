//! Copies the chunks that the draft lacks out of the tree, while commands and sync go on.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use ipc::workspace::{Chunk, Hash};

use super::db::Db;
use super::packs::{self, Appender, Place};
use super::versions::{self, COUNTED, Draft, Entry, STORED};
use crate::chunks;
use crate::error::{Context, Result};
use crate::files::Files;
use crate::hashing::read_content;
use crate::marks::Mark;
use crate::parallel::on_all_cores;
use crate::version::{CHUNK, Version, hash};

const UNSTORED: &str = "INDEXED BY unstored_versions WHERE stage < 2 AND until = 1 << 62";
/// For less, starting threads costs more than it saves.
const MIN_SHARED_TASKS: usize = 32;
const CHUNKS_PER_TASK: usize = 8;

/// Some chunks of one file, with their positions.
struct Task<'a>(&'a str, Vec<(usize, Chunk)>);

/// Returns the paths whose files are no longer what the draft says.
pub fn copy_missing(db: &Db, files: &Files, appender: &Appender) -> Result<Vec<String>> {
    let mut changed = Vec::new();
    versions::pages(db, UNSTORED, |page| {
        let (mut tasks, mut missing) = (Vec::new(), HashSet::new());
        for entry in &page {
            let mut wanted = Vec::new();
            for (position, chunk) in chunks_of(entry) {
                if !packs::is_stored(db, &chunk.hash)? && missing.insert(chunk.hash) {
                    wanted.push((position, chunk));
                }
            }
            tasks.extend(wanted.chunks(CHUNKS_PER_TASK).map(|it| Task(&entry.path, it.into())));
        }
        let copied = copy_all(files, appender, &tasks)?;
        appender.record(db)?;
        for (hash, place) in copied {
            packs::record_place(db, &hash, place)?;
            missing.remove(&hash);
        }
        for entry in &page {
            match chunks_of(entry).any(|(_, chunk)| missing.contains(&chunk.hash)) {
                true => changed.push(entry.path.clone()),
                false => versions::set_stage(db, entry, STORED)?,
            }
        }
        Ok(())
    })?;
    for path in &changed {
        files.changes.note(|marks| marks.mark_path(path.clone().into(), Mark::CONTENT));
    }
    Ok(changed)
}

fn chunks_of(entry: &Entry) -> impl Iterator<Item = (usize, Chunk)> {
    entry.version.content().into_iter().flat_map(packs::chunks_of)
}

fn copy_all(files: &Files, appender: &Appender, tasks: &[Task]) -> Result<Vec<(Hash, Place)>> {
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<_>> {
        let (mut copied, mut buffer) = (Vec::new(), Vec::new());
        while let Some(Task(path, wanted)) = tasks.get(next.fetch_add(1, Ordering::Relaxed)) {
            let Some((file, _)) = chunks::open(files, path)? else { continue };
            for (position, chunk) in wanted {
                buffer.resize(chunk.size as usize, 0);
                let read = file.read_at(&mut buffer, *position as u64 * CHUNK);
                let read = read.context(|| format!("cannot read {path:?}"))?;
                if hash(&buffer[..read]) == chunk.hash {
                    copied.push((chunk.hash, appender.append(&buffer)?));
                }
            }
        }
        Ok(copied)
    };
    if tasks.len() < MIN_SHARED_TASKS {
        return work();
    }
    on_all_cores(work).into_iter().collect::<Result<Vec<_>>>().map(|copied| copied.concat())
}

/// Captures a file as it is now: waiting for a quiet moment could take for ever.
pub fn copy_as_it_is(db: &Db, files: &Files, appender: &Appender, path: &str) -> Result<()> {
    let draft = Draft::load(db)?;
    let Some((file, stat)) = chunks::open(files, path)? else {
        return draft.set(db, path, &Version::Deleted, 0);
    };
    let mut copied = std::collections::HashMap::new();
    let content = read_content(&file, &stat, None, |_, hash, bytes| {
        if !packs::is_stored(db, &hash)? && !copied.contains_key(&hash) {
            copied.insert(hash, appender.append(bytes)?);
        }
        Ok(())
    })?;
    // So that what it shares with the version that it replaces stays stored.
    packs::add_user(db, &content)?;
    let version = Version::File { mode: stat.mode, content: content.clone() };
    draft.set(db, path, &version, crate::tree::nanoseconds(stat.mtime))?;
    let entry = versions::get(db, draft.id, path)?;
    entry.map_or(Ok(()), |entry| versions::set_stage(db, &entry, STORED))?;
    packs::drop_user(db, &content)?;
    appender.record(db)?;
    copied.into_iter().try_for_each(|(hash, place)| packs::record_place(db, &hash, place))
}

/// Makes the draft a user of all its chunks, stored or not.
pub fn count_chunks(db: &Db) -> Result<()> {
    if db.run("UPDATE draft SET has_lost_chunks = 0 WHERE has_lost_chunks", [])? > 0 {
        db.run(
            "UPDATE versions SET stage = 1 WHERE stage = 2 AND size > 0 AND until = 1 << 62",
            [],
        )?;
    }
    versions::pages(db, UNSTORED, |page| {
        let mut new = page.iter().filter(|entry| entry.stage < COUNTED);
        new.try_for_each(|entry| versions::set_stage(db, entry, COUNTED))
    })
}
