//! Makes sure that the chunks of an entry can still be fetched when the host asks for them.

use anyhow::Result;
use ipc::workspace::{Chunk, SessionId};

use super::fetch::Item;
use super::settle::reusable;
use crate::changes::Mark;
use crate::chunks::{CHUNK, Content, read_content};
use crate::holds::{Reason, Source};
use crate::index::{Known, Row};
use crate::tree::Stat;
use crate::version::{Stamp, Summary, Version, nanoseconds, now};
use crate::workspace::{Core, Workspace};

/// Without a mount, a file that changed this recently is copied, since it may well change again.
const RECENT_NS: i64 = 30_000_000_000;

impl Workspace {
    /// Holds the row's chunks and returns the row to send, or `None` if its file has gone.
    /// A file that has changed since it was indexed is sent as it is now: waiting for a quiet
    /// moment could take for ever.
    pub fn offer(
        &self,
        core: &mut Core,
        session: SessionId,
        item: Item,
        row: Row,
    ) -> Result<Option<Row>> {
        let (files, holds) = (&*self.files, &self.files.holds);
        let Some(indexed) =
            row.version.content().filter(|content| content.size > 0 && holds.has_room())
        else {
            return Self::note_sent(core, item, row, None).map(Some);
        };
        let Some((handle, stat)) = self.open_for_sync(&row.path)? else {
            return self.note_skipped(core, item, row).map(|()| None);
        };
        let can_pin = holds.pins.has_room(stat.size > CHUNK);
        let is_exposed =
            !files.intercepts_writes() && nanoseconds(now()) - nanoseconds(stat.ctime) < RECENT_NS;
        let must_copy = (is_exposed || !can_pin) && holds.has_room_to_copy();
        let file = holds.pins.keep_open(handle, stat.inode);
        let pin = |position, chunk| {
            can_pin.then(|| Source::InPlace(holds.pins.pin(&file, position, chunk)))
        };

        // Under this lock, each write is either marked already or will find the pins.
        let marks = files.changes.marks.lock();
        let earlier = reusable(files, &marks, &row.path, &row, &stat).filter(|_| !must_copy);
        let sources: Vec<_> = match earlier {
            Some(_) => {
                indexed.chunks().enumerate().map(|(position, chunk)| pin(position, chunk)).collect()
            }
            None => Vec::new(),
        };
        drop(marks);

        let earlier = earlier.as_ref().map(|(content, written)| (*content, written));
        let mut copied = Vec::new();
        let content = read_content(&file.handle, &stat, earlier, |position, hash, bytes| {
            let copy = holds.has_room_to_copy().then(|| holds.copy(&hash, bytes).ok()).flatten();
            if let Some(source) =
                copy.or_else(|| pin(position, Chunk { hash, size: bytes.len() as u32 }))
            {
                holds.hold(session, hash, source, Reason::Offered);
            }
            copied.push(position);
            Ok(())
        })?;
        for (position, source) in sources.into_iter().enumerate() {
            if let Some(Source::InPlace(pin)) = source
                && content.chunk(position) == Some(pin.chunk)
                && copied.binary_search(&position).is_err()
            {
                holds.hold(session, pin.chunk.hash, Source::InPlace(pin), Reason::Offered);
            }
        }
        let changed = (content != *indexed).then_some((content, stat));
        Self::note_sent(core, item, row, changed).map(Some)
    }

    /// The host's cursor passes the item all the same, and the file may come back unchanged.
    pub fn note_skipped(&self, core: &mut Core, item: Item, skipped: Row) -> Result<()> {
        self.files.changes.note(|marks| marks.mark_path(skipped.path.into_bytes(), Mark::ENTRY));
        let Some(mut row) = core.index.get_by_id(skipped.id)? else { return Ok(()) };
        let summary = row.version.summary();
        if row.history.known.iter().any(|known| known.summary.differs_only_in_mode(&summary)) {
            // The delete that clears the way has gone out.
            row.history.remember(Known {
                rev: item.rev,
                summary: Summary::Deleted,
                mtime_ms: 0,
                pushed: false,
            });
        }
        core.index.send_again(&mut row)
    }

    /// When what goes out under the item's rev is newer than that rev, the index must know, or it
    /// would take the host's copy for another version. Returns the row to send.
    pub fn note_sent(
        core: &mut Core,
        item: Item,
        mut sent: Row,
        changed: Option<(Content, Stat)>,
    ) -> Result<Row> {
        if changed.is_none() && sent.rev == item.rev {
            return Ok(sent);
        }
        let Some(mut stored) = core.index.get_by_id(sent.id)? else { return Ok(sent) };
        if let Some((content, stat)) = changed {
            (sent.version, sent.mtime_ms) =
                (Version::File { mode: stat.mode, content }, stat.mtime_ms());
            if stored.rev == sent.rev {
                let stamp = Stamp { ctime_ns: 0, ..Stamp::new(&stat, now()) };
                stored = core.index.record(
                    &sent.path,
                    Some(stored),
                    sent.version.clone(),
                    sent.mtime_ms,
                    stamp,
                    0,
                )?;
            } else if stored.origin == 0 {
                core.index.send_again(&mut stored)?;
            }
        }
        stored.history.remember(Known { rev: item.rev, pushed: false, ..sent.as_known() });
        core.index.update(&mut stored)?;
        Ok(sent)
    }
}
