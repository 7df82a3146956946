//! The sandbox's end of sync: its settings, what it knows of the host, and the small calls.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use ipc::batch::Batch;
use ipc::config::MountdConfig;
use ipc::workspace::{Cursor, Entry, ErrorKind, Hash, Object, SessionId, Stats, Watermarks};
use parking_lot::Mutex;
use serde::Deserialize;
use store::chunks::Finder;
use store::objects::Reason;
use store::{Error, Result, Rev, Store, Table, Txn, scan};

use super::rules::Host;
use super::wire::{Located, MountPoint, to_change};

pub struct Endpoint {
    pub store: Arc<Store>,
    pub(super) mount_point: MountPoint,
    host_tag: String,
    ignore: Vec<String>,
    /// The session of the latest push or fetch, and when that call came.
    latest: Mutex<Option<(SessionId, Instant)>>,
    /// The end of the last window that a host read in full. Only the stats go by it.
    pub(super) delivered_rev: AtomicU64,
    /// The end of the last window that was logged, and who got it.
    pub(super) last_served: Mutex<Option<(SessionId, Cursor)>>,
    pub(super) pushed_bytes: AtomicU64,
    pub(super) fetched_bytes: AtomicU64,
}

impl Endpoint {
    pub fn new(store: Arc<Store>, config: &MountdConfig) -> Self {
        let (delivered_rev, last_served, pushed_bytes, fetched_bytes) = Default::default();
        Self {
            store,
            mount_point: MountPoint::new(&config.mount_point),
            host_tag: config.host_tag.clone(),
            ignore: config.ignore.clone(),
            latest: Mutex::default(),
            delivered_rev,
            last_served,
            pushed_bytes,
            fetched_bytes,
        }
    }

    /// What is known of the host, brought into line with the settings.
    pub(super) fn load_host(&self, txn: &mut Txn) -> Result<Host> {
        let known = parse_host(&txn.index.ledger.host)?;
        let mut host = known.clone();
        if std::mem::take(&mut txn.index.ledger.has_started) {
            host.note_start();
        }
        host.catch_up(&mut txn.index, &self.host_tag, &self.ignore)?;
        if host != known {
            save_host(txn, &host)?;
        }
        Ok(host)
    }

    /// The host does one thing at a time, so a call that one from another connection has overtaken
    /// is from a connection that it has given up, and tells of a state that it has left.
    pub(super) fn take_turn(&self, session: SessionId, came: Instant) -> Result<()> {
        let mut latest = self.latest.lock();
        if latest.is_some_and(|(other, other_came)| other != session && other_came > came) {
            let message = "another connection has pushed or fetched since this call began".into();
            return Err(Error::refusal(ErrorKind::Conflict, message, None));
        }
        *latest = Some((session, latest.map_or(came, |(_, other)| other.max(came))));
        Ok(())
    }

    pub(super) fn applied(&self, host: &Host) -> Cursor {
        host.applied(&self.host_tag, &self.ignore)
    }

    /// Records every write that has finished.
    pub fn settle(&self) -> Result<()> {
        self.store.transact(|txn| scan::settle(txn).and_then(|()| self.load_host(txn)).map(drop))
    }

    pub fn watermarks(&self) -> Watermarks {
        let (rev, host) = self.store.committed();
        let fetch_cursor = self.applied(&parse_host(&host).unwrap_or_default());
        Watermarks { current_rev: rev.0, fetch_cursor }
    }

    pub fn has_objects(&self, session: SessionId, hashes: &[Hash]) -> Result<Vec<bool>> {
        self.store.transact(|txn| Finder::new(session).promise(txn, hashes))
    }

    pub fn fetch_objects(
        &self,
        session: SessionId,
        hashes: &[Hash],
        mut send: impl FnMut(Vec<Object>) -> Result<()>,
    ) -> Result<()> {
        let (mut finder, mut batch) = (Finder::new(session), Batch::default());
        for &hash in hashes {
            let mut bytes = Vec::new();
            if !finder.read_held(&self.store.files, &hash, &mut bytes)?
                && !self.store.transact(|txn| finder.read(txn, &hash, &mut bytes))?
            {
                batch.take().map_or(Ok(()), send)?;
                let message = format!("unknown object {}", hex::encode(hash.0));
                return Err(Error::refusal(ErrorKind::UnknownHash, message, None));
            }
            let size = bytes.len();
            self.fetched_bytes.fetch_add(size as u64, Ordering::Relaxed);
            batch.add(Object { hash, bytes: bytes.into() }, size).map_or(Ok(()), &mut send)?;
        }
        batch.take().map_or(Ok(()), send)?;
        drop(finder);
        self.store.files.objects.release_listed(session, hashes, Reason::Promised);
        Ok(())
    }

    pub fn read_entry(&self, wire_path: &str) -> Result<Option<Entry>> {
        let invalid = |cause| {
            let message = format!("bad path {wire_path:?}: {cause}");
            Error::refusal(ErrorKind::Invalid, message, Some(wire_path))
        };
        let path = match self.mount_point.locate(wire_path).map_err(invalid)? {
            Located::Inside(path) => path,
            Located::MountPoint => String::new(),
            Located::Ancestor | Located::Outside => return Ok(None),
        };
        let row =
            self.store.transact(|txn| scan::settle(txn).and_then(|()| txn.index.get(&path)))?;
        Ok(row.map(|row| {
            let prior = row.past.iter().rev().find_map(|past| past.summary.digest());
            let change = to_change(&row.version, row.mtime_ms, prior);
            Entry { rev: row.rev.0, path: self.mount_point.to_wire(&path), change }
        }))
    }

    pub fn stats(&self) -> Stats {
        let count = |counter: &AtomicU64| counter.load(Ordering::Relaxed);
        let proved = parse_host(&self.store.committed().1).unwrap_or_default().delivered();
        let mut figures = self.store.figures(proved.max(Rev(count(&self.delivered_rev))));
        figures.extend([
            ("sync_pushed_bytes_total", count(&self.pushed_bytes)),
            ("sync_fetched_bytes_total", count(&self.fetched_bytes)),
            ("sync_conflicts_total", figures.get("recovered_total").copied().unwrap_or(0)),
        ]);
        let figures = figures.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        Stats { fresh_index: self.store.is_fresh, figures }
    }
}

fn parse_host(stored: &serde_json::Value) -> Result<Host> {
    Ok(Option::deserialize(stored)?.unwrap_or_default())
}

pub(super) fn save_host(txn: &mut Txn, host: &Host) -> Result<()> {
    let ledger = &mut txn.index.ledger;
    (ledger.host, ledger.answered_rev) = (serde_json::to_value(host)?, host.answered());
    Ok(())
}
