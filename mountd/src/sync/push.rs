//! A push: receiving it, and staging all of it before the tree changes.

use std::collections::HashSet;

use anyhow::{Context, Result};
use ipc::Channel;
use ipc::workspace::{
    self as wire, CHUNK_BYTES, Cursor, ErrorKind, Hash, Object, SessionId, Upload,
};
use rustix::io::Errno;

use super::apply::Intent;
use super::objects::Finder;
use super::plan::{Action, Planner, Pushed, Step};
use crate::chunks::{Content, ZEROS, hash};
use crate::holds::Reason;
use crate::index::Index;
use crate::staging::{Batch, hand_over};
use crate::tree::Handle;
use crate::version::Version;
use crate::workspace::{Core, Workspace};
use crate::{path, refusal, unique_name};

const MAX_ENTRIES: usize = 1_000_000;
/// Bounds the memory of one push: its paths, targets and chunk lists.
const MAX_ENTRY_BYTES: usize = 128 << 20;
/// Up to this many files are flushed one by one; for more, flushing the filesystem is quicker.
pub const MAX_SINGLE_SYNCS: usize = 16;

impl Workspace {
    pub fn upload(&self, session: SessionId, call: &mut Channel) -> Result<wire::Pushed> {
        let mut uploaded = HashSet::new();
        let received = self.receive(session, call, &mut uploaded);
        if received.is_err() {
            // They may be what has filled the disk.
            self.files.holds.release(session, |hash, _| uploaded.contains(hash));
        }
        let applied_cursor = received?;
        Ok(wire::Pushed { current_rev: self.watermarks().current_rev, applied_cursor })
    }

    fn receive(
        &self,
        session: SessionId,
        call: &mut Channel,
        uploaded: &mut HashSet<Hash>,
    ) -> Result<Cursor> {
        let (mut entries, mut count, mut bytes) = (Vec::new(), 0, 0);
        let mut named = HashSet::new();
        loop {
            match call.recv()? {
                Upload::Object(object) => {
                    self.store(session, &object)?;
                    uploaded.insert(object.hash);
                }
                Upload::Entries(batch) => {
                    for entry in batch {
                        (count, bytes) = (count + 1, bytes + entry.path.len());
                        match &entry.change {
                            wire::Change::File { chunks, .. } => {
                                named.extend(chunks.iter().map(|chunk| chunk.hash));
                                bytes += size_of_val(&chunks[..]);
                            }
                            wire::Change::Symlink { target, .. } => bytes += target.len(),
                            _ => {}
                        }
                        if count > MAX_ENTRIES || bytes > MAX_ENTRY_BYTES {
                            let message = format!(
                                "a push may have {MAX_ENTRIES} entries, with {MAX_ENTRY_BYTES} bytes of paths and chunk lists"
                            );
                            return Err(refusal(ErrorKind::Invalid, message, None));
                        }
                        let entry = Pushed::check(entry, &self.mount_point)?;
                        entries.extend(entry.filter(|entry| !self.files.is_ignored(&entry.path)));
                    }
                }
                Upload::End => return Ok(self.watermarks().fetch_cursor),
                Upload::Commit(cursor) => {
                    let pushed = self.transact(|core| self.push(core, session, entries, &cursor));
                    let is_disk_full = pushed.as_ref().is_err_and(crate::is_disk_full);
                    if pushed.is_ok() || is_disk_full {
                        self.files.holds.release(session, |hash, reason| {
                            reason == Reason::Asked
                                || (reason > Reason::Asked
                                    && (named.contains(hash) || uploaded.contains(hash)))
                        });
                    }
                    self.files.changes.activity.notify_all();
                    return pushed
                        .map(|()| if cursor.rev == 0 { Cursor::default() } else { cursor });
                }
            }
        }
    }

    fn store(&self, session: SessionId, object: &Object) -> Result<()> {
        let name = || hex::encode(object.hash.0);
        if object.bytes.len() > CHUNK_BYTES {
            let message = format!(
                "object {} has {} bytes, and the limit is {CHUNK_BYTES}",
                name(),
                object.bytes.len()
            );
            return Err(refusal(ErrorKind::Invalid, message, None));
        }
        if hash(&object.bytes) != object.hash {
            let message = format!("the bytes of object {} do not match its hash", name());
            return Err(refusal(ErrorKind::Invalid, message, None));
        }
        let holds = &self.files.holds;
        let copy = holds.copy(&object.hash, &object.bytes).context("cannot store an object")?;
        holds.hold(session, object.hash, copy, Reason::Uploaded);
        Ok(())
    }

    fn push(
        &self,
        core: &mut Core,
        session: SessionId,
        mut entries: Vec<Pushed>,
        cursor: &Cursor,
    ) -> Result<()> {
        let origin = if cursor.rev == 0 { 0 } else { session.0 };
        if origin != 0 {
            self.sessions.note_push(session, &mut core.index.ledger);
        }
        if !entries.is_empty() {
            self.settle(core)?;
            entries.retain(|entry| !core.left_out.is_on_another_mount(&entry.path));
        }
        let mut planner = Planner::new(&mut core.index, origin);
        if origin != 0 {
            planner.check_host(&entries, cursor, &self.mount_point)?;
        }
        // Deletes commute, and a directory's is judged by what its contents' have left.
        for run in entries.chunk_by_mut(|a, b| a.version.is_deleted() && b.version.is_deleted()) {
            run.sort_by(|a, b| b.path.cmp(&a.path));
        }
        let mut steps = Vec::new();
        for entry in entries {
            steps.extend(planner.plan(entry, |path| self.is_users_only_name(path))?);
        }
        let intent = Intent { batch: unique_name(), origin, cursor: cursor.clone(), steps };
        if intent.steps.is_empty() {
            intent.finish(&mut core.index);
            return Ok(());
        }
        let batch = self.staging.batch(intent.batch.clone()).context("cannot stage the push")?;
        self.stage(&core.index, session, &intent.steps, &batch)?;
        self.check_room(&intent.steps)?;
        self.apply(core, &intent, batch)
    }

    /// Changing the mode of any other file would change more than the host asked for.
    fn is_users_only_name(&self, path: &str) -> bool {
        let stat =
            self.files.tree.open(path, rustix::fs::OFlags::PATH).and_then(|file| file.stat());
        stat.is_ok_and(|stat| stat.links == 1 && stat.belongs_to(&self.files.user))
    }

    fn stage(
        &self,
        index: &Index,
        session: SessionId,
        steps: &[Step],
        batch: &Batch<'_>,
    ) -> Result<()> {
        let (mut finder, mut buffer) = (Finder::new(self), Vec::new());
        let mut read = |hash: &Hash, buffer: &mut Vec<u8>| -> Result<bool> {
            let held = self.files.holds.find(session, hash);
            Ok(held.map_or(Ok(false), |(held, _)| held.read(buffer))?
                || finder.find(index, hash, true, buffer)?.is_some())
        };
        let (mut count, mut files) = (0, Vec::new());
        for (number, Step { entry, .. }) in
            steps.iter().enumerate().filter(|(_, step)| step.action == Action::Place)
        {
            let wire_path = || self.mount_point.to_wire(&entry.path);
            let mut stage_one = || -> Result<()> {
                let (node, mode) = match &entry.version {
                    Version::Symlink { target } => (batch.create_symlink(number, target)?, None),
                    Version::File { mode, content } => {
                        let file = batch.create_file(number)?;
                        write_content(&file, content, &mut buffer, &mut read, wire_path)?;
                        (file, Some(*mode))
                    }
                    _ => return Ok(()),
                };
                hand_over(&node, &self.files.user, mode, Some(entry.mtime_ms))?;
                count += 1;
                files.extend((mode.is_some() && count <= MAX_SINGLE_SYNCS).then_some(node));
                Ok(())
            };
            stage_one().with_context(|| format!("cannot stage {:?}", wire_path()))?;
        }
        if self.is_durable && count > MAX_SINGLE_SYNCS {
            rustix::fs::syncfs(&batch.dir)?;
        } else if self.is_durable && count > 0 {
            files.iter().chain([&batch.dir]).try_for_each(Handle::sync)?;
        }
        Ok(())
    }

    /// New directories and names take room too, and a push must not run out of it half-way.
    fn check_room(&self, steps: &[Step]) -> Result<()> {
        let additions =
            steps.iter().filter(|step| matches!(step.action, Action::Place | Action::MakeDir));
        let mut directories = HashSet::new();
        let mut name_bytes = 0;
        for Step { entry, action } in additions {
            let (parent, name) = path::split(&entry.path);
            let deepest = if *action == Action::MakeDir { &entry.path } else { parent };
            if !directories.contains(deepest) {
                directories.extend(path::prefixes(deepest));
            }
            name_bytes += 2 * (name.len() as u64 + 16);
        }
        let new =
            directories.iter().filter(|dir| self.files.tree.open_dir(dir).is_err()).count() as u64;
        let room = rustix::fs::fstatvfs(&self.files.tree)?;
        // A filesystem that reports no total has no fixed limit.
        let lacks_blocks =
            room.f_blocks > 0 && room.f_bavail < new + name_bytes.div_ceil(room.f_frsize.max(1));
        if lacks_blocks || (room.f_files > 0 && room.f_favail < new) {
            return Err(Errno::NOSPC).context("the workspace has no room for the push");
        }
        Ok(())
    }
}

fn write_content(
    file: &Handle,
    content: &Content,
    buffer: &mut Vec<u8>,
    read: &mut impl FnMut(&Hash, &mut Vec<u8>) -> Result<bool>,
    wire_path: impl Fn() -> String,
) -> Result<()> {
    let mut ends_in_a_hole = false;
    for (position, chunk) in content.chunks().enumerate() {
        ends_in_a_hole = chunk.size as usize == CHUNK_BYTES && chunk.hash == *ZEROS;
        if ends_in_a_hole {
            continue;
        }
        let problem = match read(&chunk.hash, buffer)? {
            true if buffer.len() == chunk.size as usize => {
                file.write_all_at(buffer, content.span(position).start)?;
                continue;
            }
            true => format!("has {} bytes, not {}", buffer.len(), chunk.size),
            false => "is missing".to_owned(),
        };
        let message = format!(
            "cannot apply {:?}: object {} {problem}",
            wire_path(),
            hex::encode(chunk.hash.0)
        );
        return Err(refusal(ErrorKind::MissingChunk, message, Some(&wire_path())));
    }
    if ends_in_a_hole {
        rustix::fs::ftruncate(file, content.size)?;
    }
    Ok(())
}
