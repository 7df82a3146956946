//! Which sessions are open, and which of them are one host. The wire gives a host no identity.

use std::collections::HashMap;

use ipc::workspace::SessionId;
use parking_lot::Mutex;

use crate::index::Ledger;

const MAX_REMEMBERED: usize = 64;

#[derive(Default)]
struct Session {
    /// The end of the last window that the host read in full.
    delivered_rev: u64,
    /// The host could not get a chunk of the last window, so it has not applied it.
    missed_a_chunk: bool,
}

#[derive(Default)]
pub struct Sessions {
    open: Mutex<HashMap<SessionId, Session>>,
    /// The latest, which a call that was abandoned on its way here must not open again.
    ended: Mutex<Vec<u64>>,
}

impl Sessions {
    pub fn open(&self, session: SessionId) {
        let ended = self.ended.lock();
        if !ended.contains(&session.0) {
            self.open.lock().entry(session).or_default();
        }
    }

    pub fn end(&self, session: SessionId) {
        remember(&mut self.ended.lock(), session.0);
        self.open.lock().remove(&session);
    }

    pub fn end_all(&self) {
        self.open.lock().clear();
    }

    pub fn note_delivered(&self, session: SessionId, rev: u64) {
        if let Some(session) = self.open.lock().get_mut(&session) {
            session.delivered_rev = rev;
        }
    }

    pub fn note_missed_chunk(&self, session: SessionId) {
        if let Some(session) = self.open.lock().get_mut(&session) {
            session.missed_a_chunk = true;
        }
    }

    pub fn delivered_rev(&self) -> u64 {
        self.open.lock().values().map(|session| session.delivered_rev).max().unwrap_or(0)
    }

    /// A host that pushes has finished with the window that it read before.
    pub fn note_push(&self, session: SessionId, ledger: &mut Ledger) {
        let last = self.open.lock().get_mut(&session).map(std::mem::take).unwrap_or_default();
        if !last.missed_a_chunk {
            ledger.delivered_rev = ledger.delivered_rev.max(last.delivered_rev);
        }
        if !ledger.host_sessions.contains(&session.0) {
            remember(&mut ledger.other_pushers, session.0);
        }
    }

    /// Afterwards `ledger.host_sessions` are those whose pushes this fetch must not bring back.
    pub fn note_fetch(&self, session: SessionId, after: u64, through: u64, ledger: &mut Ledger) {
        let mut open = self.open.lock();
        open.entry(session).and_modify(|state| *state = Session::default());
        let is_closed = |other: &u64| !open.contains_key(&SessionId(*other));
        let closed_pushers: Vec<_> =
            ledger.other_pushers.extract_if(.., |id| is_closed(id)).collect();
        if !ledger.host_sessions.contains(&session.0) {
            // A new host starts from nothing. One that reconnects goes on from the last window.
            let (start, end) = ledger.last_window;
            let reconnects = after > 0 && (end == 0 || (start..=end).contains(&after));
            ledger.host_sessions.extend(closed_pushers);
            ledger.host_sessions.retain(|id| reconnects && is_closed(id));
            remember(&mut ledger.host_sessions, session.0);
            ledger.other_pushers.retain(|&id| id != session.0);
        }
        ledger.last_window = (after, through);
        ledger.delivered_rev = after.min(ledger.offered_rev);
    }
}

fn remember(sessions: &mut Vec<u64>, session: u64) {
    if !sessions.contains(&session) {
        sessions.push(session);
    }
    sessions.drain(..sessions.len().saturating_sub(MAX_REMEMBERED));
}
