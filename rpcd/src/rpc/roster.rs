//! The sessions that mountd knows. It tells a host that reconnects from a second host by whether
//! the earlier session has ended, so it has to hear of that before the new one fetches.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use ipc::workspace::SessionId;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tokio::sync::watch;
use tokio::time::timeout;

/// A socket that sends nothing for this long after a ping is dead.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Roster(Mutex<FxHashMap<SessionId, Arc<Presence>>>);

impl Roster {
    pub(super) fn join(&self, session: SessionId, presence: Arc<Presence>) {
        self.0.lock().insert(session, presence);
    }

    /// mountd has ended the session.
    pub(super) fn leave(&self, session: SessionId) {
        if let Some(presence) = self.0.lock().remove(&session) {
            presence.confirm();
        }
    }

    /// Returns when every other session has answered a ping, or has left.
    pub(super) async fn call_roll(&self, caller: SessionId) {
        let doubt = |(_, other): (_, &Arc<Presence>)| {
            other.doubted.send_replace(true);
            other.doubted.subscribe()
        };
        let others: Vec<_> =
            self.0.lock().iter().filter(|(id, _)| **id != caller).map(doubt).collect();
        for mut doubted in others {
            doubted.wait_for(|doubted| !doubted).await.ok();
        }
    }
}

/// Whether a socket still has a peer. A proxy need not pass on a close.
#[derive(Default)]
pub(super) struct Presence {
    doubted: watch::Sender<bool>,
    pub ping_due: AtomicBool,
    pub heard: AtomicBool,
}

impl Presence {
    pub fn confirm(&self) {
        self.doubted.send_replace(false);
    }

    /// Returns once a ping has gone unanswered. Whoever polls this then looks at `ping_due`.
    pub async fn lost(&self) {
        let mut doubted = self.doubted.subscribe();
        loop {
            doubted.wait_for(|doubted| *doubted).await.ok();
            self.ping_due.store(true, Relaxed);
            self.heard.store(false, Relaxed);
            // The answer may be behind a long upload.
            while timeout(PATIENCE, doubted.changed()).await.is_err() {
                if !self.heard.swap(false, Relaxed) {
                    return;
                }
            }
        }
    }
}
