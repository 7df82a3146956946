//! A push: receiving its objects and entries, and handing what the rules make of them to the store.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ipc::workspace::{
    self as wire, CHUNK_BYTES, Change, Cursor, Entry, ErrorKind, Hash, Object, SessionId, Upload,
};
use store::apply::{Plan, apply};
use store::objects::{Reason, Uploader};
use store::staging::unique_name;
use store::version::hash;
use store::{Context, Error, Result, Txn, scan};

use super::endpoint::{Endpoint, save_host};
use super::rules::{Pushed, Sender};

const MAX_ENTRIES: usize = 1_000_000;
/// Bounds the memory of one push: its paths, targets and chunk lists.
const MAX_ENTRY_BYTES: usize = 128 << 20;
/// Of all sessions together.
const MAX_HELD_OBJECTS: usize = 1_200_000;

struct Receiving<'a> {
    endpoint: &'a Endpoint,
    session: SessionId,
    came: Instant,
    entries: Vec<Pushed>,
    received_entries: usize,
    entry_bytes: usize,
    uploaded: HashSet<Hash>,
    named: HashSet<Hash>,
}

pub fn receive(
    endpoint: &Endpoint,
    session: SessionId,
    came: Instant,
    next: impl FnMut() -> Result<Upload>,
) -> Result<wire::Pushed> {
    let (entries, received_entries, entry_bytes, uploaded, named) = Default::default();
    let mut receiving = Receiving {
        endpoint,
        session,
        came,
        entries,
        received_entries,
        entry_bytes,
        uploaded,
        named,
    };
    let received = receiving.run(next);
    let Receiving { uploaded, named, .. } = receiving;
    let is_over = match &received {
        Ok(committed) => committed.is_some(),
        // They may be what has filled it.
        Err(error) => error.is_disk_full(),
    };
    let _loan = endpoint.store.borrow_reserve();
    if is_over || received.is_err() {
        endpoint.store.files.objects.release(session, |hash, reason| match reason {
            Reason::Offered => false,
            Reason::Asked => is_over,
            _ => uploaded.contains(hash) || (is_over && named.contains(hash)),
        });
    }
    let wire::Watermarks { current_rev, fetch_cursor } = endpoint.watermarks();
    Ok(wire::Pushed { current_rev, applied_cursor: received?.unwrap_or(fetch_cursor) })
}

impl Receiving<'_> {
    /// Returns the cursor to echo, or `None` if only objects came.
    fn run(&mut self, mut next: impl FnMut() -> Result<Upload>) -> Result<Option<Cursor>> {
        let mut uploader = self.endpoint.store.files.objects.uploader(self.session);
        let cursor = loop {
            match next()? {
                Upload::Objects(objects) => {
                    let _loan = self.endpoint.store.borrow_reserve();
                    objects.iter().try_for_each(|object| self.store(&mut uploader, object))?
                }
                Upload::Entries(entries) => {
                    entries.into_iter().try_for_each(|it| self.check(it))?
                }
                Upload::End => return Ok(None),
                Upload::Pause => {
                    uploader.pause();
                    return Ok(None);
                }
                Upload::Commit(cursor) => break cursor,
            }
        };
        drop(uploader);
        let changed = self.endpoint.store.transact(|txn| self.commit(txn, &cursor))?;
        match (self.session.0, self.received_entries) {
            (session, 0) => tracing::debug!(session, "fetch acknowledged"),
            (session, entries) => tracing::info!(session, entries, changed, "push applied"),
        }
        Ok(Some(if cursor.rev == 0 { Cursor::default() } else { cursor }))
    }

    fn store(&mut self, uploader: &mut Uploader<'_>, object: &Object) -> Result<()> {
        let (name, size) = (|| hex::encode(object.hash.0), object.bytes.len());
        let message = if size > CHUNK_BYTES {
            format!("object {} has {size} bytes, and the limit is {CHUNK_BYTES}", name())
        } else if hash(&object.bytes) != object.hash {
            format!("the bytes of object {} do not match its hash", name())
        } else if self.endpoint.store.files.objects.count() >= MAX_HELD_OBJECTS {
            format!("{MAX_HELD_OBJECTS} objects are waiting for a push, which is the limit")
        } else {
            self.uploaded.insert(object.hash);
            self.endpoint.pushed_bytes.fetch_add(size as u64, Ordering::Relaxed);
            return uploader.store(object.hash, &object.bytes).context(|| "cannot store an object");
        };
        Err(Error::refusal(ErrorKind::Invalid, message, None))
    }

    fn check(&mut self, entry: Entry) -> Result<()> {
        self.received_entries += 1;
        self.entry_bytes += entry.path.len();
        match &entry.change {
            Change::File { chunks, .. } => {
                self.named.extend(chunks.iter().map(|chunk| chunk.hash));
                self.entry_bytes += size_of_val(&chunks[..]);
            }
            Change::Symlink { target, .. } => self.entry_bytes += target.len(),
            _ => {}
        }
        if self.received_entries > MAX_ENTRIES || self.entry_bytes > MAX_ENTRY_BYTES {
            let message = format!(
                "a push may have {MAX_ENTRIES} entries, with {MAX_ENTRY_BYTES} bytes of paths and chunk lists"
            );
            return Err(Error::refusal(ErrorKind::Invalid, message, None));
        }
        let entry = self.endpoint.mount_point.check(entry)?;
        self.entries.extend(entry.filter(|it| !self.endpoint.store.files.is_ignored(&it.path)));
        Ok(())
    }

    /// Returns how many paths it changes.
    fn commit(&mut self, txn: &mut Txn, cursor: &Cursor) -> Result<usize> {
        if cursor.rev != 0 {
            self.endpoint.take_turn(self.session, self.came)?;
        }
        let mut entries = std::mem::take(&mut self.entries);
        if !entries.is_empty() {
            scan::settle(txn)?;
            entries.retain(|entry| !txn.is_on_another_mount(&entry.path));
        }
        let (mut host, found) = (self.endpoint.load_host(txn)?, txn.found());
        let sender =
            if cursor.rev == 0 { Sender::Outsider } else { Sender::Host(self.session, cursor) };
        let (steps, doubted) = host.plan_push(&mut txn.index, sender, &entries, found)?;
        drop(entries);
        // This much holds even if a step is refused.
        save_host(txn, &host)?;
        let (doubts, changed) = (unique_name(), steps.len());
        if let Some(rev) = doubted {
            host.note_doubt(doubts.clone(), rev);
        }
        if cursor.rev != 0 {
            host.finish_push(cursor, self.received_entries > 0);
        }
        let plan =
            Plan { steps, session: self.session, doubts, host: serde_json::to_value(&host)? };
        apply(txn, plan, &|path| self.endpoint.mount_point.to_wire(path))?;
        txn.index.ledger.answered_rev = host.answered();
        Ok(changed)
    }
}
