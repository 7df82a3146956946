//! A fetch: choosing the window, and streaming its entries.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use anyhow::Result;
use ipc::Channel;
use ipc::workspace::{
    Change, Cursor, Delivered, Download, Entry, Fetch, FileKind, Hash, Object, Reply, Window,
};

use crate::chunks::read_content;
use crate::holds::Reason;
use crate::index::{Index, Row};
use crate::path;
use crate::version::Version;
use crate::workspace::{Core, Workspace};

const ENTRIES_PER_BATCH: usize = 128;
/// A batch ends early once its entries name this many chunks.
const CHUNKS_PER_BATCH: usize = 4096;

/// One entry of a window. Small, since a window may hold every path.
#[derive(Clone, Copy)]
pub struct Item {
    row_id: i64,
    pub rev: u64,
    kind: Option<FileKind>,
    /// A delete that precedes its file: the host would otherwise ignore a change of mode alone.
    clears_the_way: bool,
}

struct Selection {
    items: Vec<Item>,
    window: Window,
    own_sessions: Vec<u64>,
}

impl Workspace {
    pub fn fetch(&self, fetch: &Fetch, call: &mut Channel) -> Result<()> {
        let selection = self.transact(|core| {
            self.settle(core)?;
            self.select(&mut core.index, fetch)
        })?;
        self.files.holds.release(fetch.session, |_, reason| reason <= Reason::Asked);
        call.send(&Reply::Ok(&selection.window))?;
        if fetch.pack.is_some() {
            self.stream_pack(fetch, &selection, call)?;
        } else {
            self.stream_entries(fetch, &selection, call)?;
        }
        call.send(&Reply::Ok(Download::End))?;
        if let Ok(Delivered) = call.recv() {
            self.sessions.note_delivered(fetch.session, selection.window.block_cursor.rev);
        }
        Ok(())
    }

    fn select(&self, index: &mut Index, fetch: &Fetch) -> Result<Selection> {
        let current = Cursor::through(index.rev());
        let target = fetch.through.clone().map_or(current.clone(), |through| through.min(current));
        self.sessions.note_fetch(fetch.session, fetch.after.rev, target.rev, &mut index.ledger);
        let own_sessions = index.ledger.host_sessions.clone();
        let mut items = Vec::new();
        let mut last = None;
        let mut is_drained = true;
        let (mut packed, mut packed_bytes) = (HashSet::new(), 0);
        let mut links = LinksAbove::default();
        index.visit_revs(fetch.after.rev, target.rev + 1, |row| {
            let is_ignored =
                row.path.split('/').any(|name| fetch.ignore.iter().any(|other| other == name));
            if is_ignored
                || own_sessions.contains(&row.origin)
                || links.would_misdirect(index, &row)?
            {
                return Ok(ControlFlow::Continue(()));
            }
            let item = Item {
                row_id: row.id,
                rev: row.rev,
                kind: row.version.kind(),
                clears_the_way: false,
            };
            let held = row.history.held_at(fetch.after.rev);
            let clearing = held
                .filter(|held| {
                    row.origin == 0 && held.summary.differs_only_in_mode(&row.version.summary())
                })
                .map(|_| Item { rev: row.rev - 1, clears_the_way: true, ..item });
            for item in clearing.into_iter().chain([item]) {
                let cursor =
                    Cursor { rev: item.rev, path: Some(self.mount_point.to_wire(&row.path)) };
                if cursor <= fetch.after || cursor > target {
                    continue;
                }
                if let Some(limits) = fetch.pack {
                    let content = row.version.content().filter(|_| !item.clears_the_way);
                    let new_chunks = content
                        .iter()
                        .flat_map(|c| c.chunks())
                        .filter(|chunk| packed.insert(chunk.hash));
                    packed_bytes += new_chunks.map(|chunk| u64::from(chunk.size)).sum::<u64>();
                    let is_full =
                        items.len() as u64 >= limits.max_entries || packed_bytes > limits.max_bytes;
                    if is_full && !items.is_empty() {
                        is_drained = false;
                        return Ok(ControlFlow::Break(()));
                    }
                }
                items.push(item);
                last = Some(cursor);
            }
            Ok(ControlFlow::Continue(()))
        })?;
        let block_cursor = last.filter(|_| !is_drained).unwrap_or_else(|| target.clone());
        index.ledger.offered_rev = index.ledger.offered_rev.max(block_cursor.rev);
        index.ledger.offered_to_host_rev = index.ledger.offered_to_host_rev.max(block_cursor.rev);
        let applied_cursor = index.ledger.fetch_cursor.clone();
        let entry_count = items.len() as u64;
        let window =
            Window { target, block_cursor, drained: is_drained, entry_count, applied_cursor };
        Ok(Selection { items, window, own_sessions })
    }

    /// The item's row as it is now, unless the path has since become something else.
    fn current_row(core: &Core, selection: &Selection, item: Item) -> Result<Option<Row>> {
        let row = core.index.get_by_id(item.row_id)?;
        Ok(row.filter(|row| {
            row.version.kind() == item.kind && !selection.own_sessions.contains(&row.origin)
        }))
    }

    fn entry_for(&self, fetch: &Fetch, item: Item, row: &Row) -> Entry {
        let mut change = row.version.to_change(row.mtime_ms);
        if item.clears_the_way || row.version.is_deleted() {
            // The host may hold an older version than the one that was deleted.
            let held = row.history.held_at(fetch.after.rev).and_then(|held| held.summary.digest());
            if held.is_some() || item.clears_the_way {
                change = Change::Delete { prior: held };
            }
        }
        Entry { rev: item.rev, path: self.mount_point.to_wire(&row.path), change }
    }

    fn stream_entries(&self, fetch: &Fetch, selection: &Selection, call: &Channel) -> Result<()> {
        let mut items = selection.items.iter().copied().peekable();
        while items.peek().is_some() {
            let entries = self.transact(|core| {
                let (mut entries, mut chunks) = (Vec::new(), 0);
                while entries.len() < ENTRIES_PER_BATCH
                    && chunks < CHUNKS_PER_BATCH
                    && let Some(item) = items.next()
                {
                    let Some(row) = Self::current_row(core, selection, item)? else { continue };
                    if item.clears_the_way {
                        entries.push(self.entry_for(fetch, item, &row));
                    } else if let Some(row) = self.offer(core, fetch.session, item, row)? {
                        chunks += row.version.content().map_or(0, |content| content.hashes.len());
                        entries.push(self.entry_for(fetch, item, &row));
                    }
                }
                Ok(entries)
            })?;
            call.send(&Reply::Ok(Download::Entries(entries)))?;
        }
        Ok(())
    }

    fn stream_pack(&self, fetch: &Fetch, selection: &Selection, call: &Channel) -> Result<()> {
        let mut sent = HashSet::new();
        for items in selection.items.chunks(ENTRIES_PER_BATCH) {
            let (rows, root) = self.transact(|core| {
                let rows = items.iter().map(|&item| Self::current_row(core, selection, item));
                Ok((rows.collect::<Result<Vec<_>>>()?, core.index.get("")?))
            })?;
            let mut entries = Vec::new();
            for (&item, row) in items.iter().zip(rows) {
                let row = match row {
                    Some(row) if !item.clears_the_way => {
                        self.send_chunks(item, row, &mut sent, call)?
                    }
                    other => other,
                };
                // The count has been told, so the root stands in for a path that has gone.
                let stand_in = || {
                    root.as_ref().map(|root| {
                        self.entry_for(fetch, Item { clears_the_way: false, ..item }, root)
                    })
                };
                entries.extend(row.map(|row| self.entry_for(fetch, item, &row)).or_else(stand_in));
            }
            call.send(&Reply::Ok(Download::Entries(entries)))?;
        }
        Ok(())
    }

    /// Sends what the file holds now, and returns a row that describes exactly that.
    fn send_chunks(
        &self,
        item: Item,
        row: Row,
        sent: &mut HashSet<Hash>,
        call: &Channel,
    ) -> Result<Option<Row>> {
        let mut read = None;
        if row.version.content().is_some_and(|content| content.size > 0) {
            let Some((file, stat)) = self.open_for_sync(&row.path)? else {
                return self.transact(|core| self.note_skipped(core, item, row)).map(|()| None);
            };
            let content = read_content(&file, &stat, None, |_, hash, bytes| {
                if sent.insert(hash) {
                    let object = Object { hash, bytes: bytes.to_vec().into() };
                    call.send(&Reply::Ok(Download::Object(object)))?;
                }
                Ok(())
            })?;
            read =
                Some((content, stat)).filter(|(content, _)| row.version.content() != Some(content));
        }
        if read.is_none() && row.rev == item.rev {
            return Ok(Some(row));
        }
        self.transact(|core| Self::note_sent(core, item, row, read)).map(Some)
    }

    pub fn read_entry(&self, path: &str) -> Result<Option<Entry>> {
        let row = self.transact(|core| self.settle(core).and_then(|()| core.index.get(path)))?;
        Ok(row.filter(|row| row.rev > 0).map(|row| Entry {
            rev: row.rev,
            path: self.mount_point.to_wire(path),
            change: row.version.to_change(row.mtime_ms),
        }))
    }
}

/// The host follows symlinks when it deletes, so a delete below one would hit another file.
#[derive(Default)]
struct LinksAbove(HashMap<String, Link>);

#[derive(Clone, Copy)]
enum Link {
    None,
    /// The host has it from this rev on.
    Since(u64),
    /// The host may still have one, although the path holds something else by now.
    Former,
}

impl LinksAbove {
    fn would_misdirect(&mut self, index: &Index, row: &Row) -> Result<bool> {
        if !row.version.is_deleted() {
            return Ok(false);
        }
        for above in path::prefixes(path::split(&row.path).0) {
            if !self.0.contains_key(above) {
                let link = match index.get(above)? {
                    Some(Row {
                        version: Version::Symlink { .. }, origin: 0, rev, history, ..
                    }) if !history.has_symlink() => Link::Since(rev),
                    Some(Row { version: Version::Symlink { .. }, origin: 1.., .. }) => {
                        Link::Since(0)
                    }
                    Some(other) if other.history.has_symlink() => Link::Former,
                    _ => Link::None,
                };
                self.0.insert(above.to_owned(), link);
            }
            match self.0[above] {
                Link::Since(rev) if rev < row.rev => return Ok(true),
                // A path that the host was told of had its directory sent first.
                Link::Former
                    if row.history.known.iter().all(|known| known.summary.digest().is_none()) =>
                {
                    return Ok(true);
                }
                _ => {}
            }
        }
        Ok(false)
    }
}
