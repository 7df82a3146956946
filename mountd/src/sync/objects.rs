//! Finding chunks by their hashes, among those held and in the tree.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::Result;
use ipc::Channel;
use ipc::workspace::{Download, ErrorKind, Hash, Object, Reply, SessionId};

use super::settle::reusable;
use crate::changes::Mark;
use crate::holds::{PinnedFile, Reason, Source};
use crate::index::{Index, Row};
use crate::refusal;
use crate::workspace::Workspace;

/// Looks chunks up in the tree. It remembers the last file, as they tend to come in order.
pub struct Finder<'a> {
    workspace: &'a Workspace,
    last: Option<(Row, Arc<PinnedFile>)>,
}

impl<'a> Finder<'a> {
    pub fn new(workspace: &'a Workspace) -> Self {
        Self { workspace, last: None }
    }

    /// Pins the chunk in a file that has it. Its bytes are left in `buffer`, unless `must_read`
    /// is false and the file is known to be unchanged.
    pub fn find(
        &mut self,
        index: &Index,
        hash: &Hash,
        must_read: bool,
        buffer: &mut Vec<u8>,
    ) -> Result<Option<Source>> {
        let files = &*self.workspace.files;
        for (id, position) in index.locate(hash)? {
            if self.last.as_ref().is_none_or(|(row, _)| row.id != id) {
                let Some(row) = index.get_by_id(id)? else { continue };
                let Some((handle, stat)) = self.workspace.open_for_sync(&row.path)? else {
                    continue;
                };
                self.last = Some((row, files.holds.pins.keep_open(handle, stat.inode)));
            }
            let Some((row, file)) = &self.last else { continue };
            let chunk = row.version.content().and_then(|content| content.chunk(position));
            let Some(chunk) = chunk.filter(|chunk| chunk.hash == *hash) else { continue };
            let marks = files.changes.marks.lock();
            let source = Source::InPlace(files.holds.pins.pin(file, position, chunk));
            let earlier = reusable(files, &marks, &row.path, row, &file.handle.stat()?);
            let is_unchanged = earlier.is_some_and(|(_, written)| !written.touches(position));
            drop(marks);
            if (is_unchanged && !must_read) || source.read(buffer)? {
                return Ok(Some(source));
            }
            if is_unchanged {
                // The index is wrong about this file, by some change that left no sign.
                files.changes.note(|marks| {
                    marks.mark_inode(file.inode, 0..u64::MAX);
                    marks.mark_path(row.path.clone().into_bytes(), Mark::CONTENT);
                });
            }
        }
        Ok(None)
    }
}

impl Workspace {
    /// Every chunk answered for stays available to the session.
    pub fn has_objects(&self, session: SessionId, hashes: &[Hash]) -> Result<Vec<bool>> {
        let (files, holds) = (&*self.files, &self.files.holds);
        if !holds.pins.has_room(false) || !holds.has_room() {
            // The host asks in batches, and has finished with the last one.
            holds.release(session, |_, reason| reason == Reason::Asked);
        }
        self.transact(|core| {
            if files.changes.marks.lock().incomplete {
                self.settle(core)?;
            }
            let (mut finder, mut buffer) = (Finder::new(self), Vec::new());
            let mut has = |hash: &Hash| -> Result<bool> {
                let must_copy = !files.intercepts_writes() || !holds.pins.has_room(false);
                let (mut source, reason) = holds.find(session, hash).unzip();
                let was_offered = reason.flatten().is_some_and(|reason| reason <= Reason::Asked);
                if let Some(held @ Source::InPlace(_)) = &source
                    && (must_copy || !files.sees_every_write())
                    && !held.read(&mut buffer)?
                {
                    source = None;
                }
                if source.is_none() {
                    source = finder.find(&core.index, hash, must_copy, &mut buffer)?;
                }
                let Some(mut source) = source else {
                    if was_offered {
                        self.sessions.note_missed_chunk(session);
                    }
                    return Ok(false);
                };
                if must_copy && matches!(source, Source::InPlace(_)) && holds.has_room_to_copy() {
                    source = holds.copy(hash, &buffer).unwrap_or(source);
                }
                if matches!(source, Source::Copy(_)) || holds.pins.has_room(true) {
                    holds.hold(
                        session,
                        *hash,
                        source,
                        if was_offered { Reason::Asked } else { Reason::Promised },
                    );
                }
                Ok(true)
            };
            hashes.iter().map(&mut has).collect()
        })
    }

    pub fn fetch_objects(&self, session: SessionId, hashes: &[Hash], call: &Channel) -> Result<()> {
        let holds = &self.files.holds;
        let mut finder = Finder::new(self);
        let sent = hashes.iter().try_for_each(|&hash| {
            let mut bytes = Vec::new();
            let is_held =
                holds.find(session, &hash).map_or(Ok(false), |(held, _)| held.read(&mut bytes))?;
            if !is_held
                && self
                    .transact(|core| finder.find(&core.index, &hash, true, &mut bytes))?
                    .is_none()
            {
                let message = format!("unknown object {}", hex::encode(hash.0));
                return Err(refusal(ErrorKind::UnknownHash, message, None));
            }
            Ok(call.send(&Reply::Ok(Download::Object(Object { hash, bytes: bytes.into() })))?)
        });
        if sent.is_err() {
            self.sessions.note_missed_chunk(session);
            return sent;
        }
        drop(finder);
        let fetched: HashSet<_> = hashes.iter().collect();
        holds.release(session, |hash, reason| reason <= Reason::Promised && fetched.contains(hash));
        Ok(call.send(&Reply::Ok(Download::End))?)
    }
}
