//! Who hears of what jobs do. A slow subscriber sets their pace; one that stops reading is cut off.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_util::sync::CancellationToken;

use super::connection::Response;
use super::{json, now_ms};

const CHANNEL: &str = "daemon";
/// Of events that one connection has not read. Connections share the bytes of an event.
const MAX_BACKLOG_BYTES: usize = 32 << 20;
/// Output pauses at this backlog, until the connection has read [`CATCH_UP_BYTES`] of it.
const PAUSE_BYTES: usize = 8 << 20;
const CATCH_UP_BYTES: usize = 1 << 20;
const MAX_PAUSE: Duration = Duration::from_secs(3);
const PAUSE_CHECK_INTERVAL: Duration = Duration::from_millis(2);
/// That one connection may hold in memory. More wait to be taken.
const MAX_SNAPSHOTS: usize = 4;

pub enum Outbound {
    Event(Bytes),
    Response(Response),
}

/// With the room that it takes up until it has been written.
pub type Queued = (Outbound, OwnedSemaphorePermit);

/// All that is on its way to one connection, in order.
#[derive(Clone)]
pub struct Outbox {
    queue: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    paused_since: Arc<Mutex<Option<Instant>>>,
    pub snapshots: Arc<Semaphore>,
    /// Cancelled when the connection has closed, or must.
    pub closed: CancellationToken,
}

impl Outbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Queued>) {
        let (queue, receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(MAX_BACKLOG_BYTES));
        let snapshots = Arc::new(Semaphore::new(MAX_SNAPSHOTS));
        let (paused_since, closed) = Default::default();
        (Self { queue, room, paused_since, snapshots, closed }, receiver)
    }

    pub fn respond(&self, response: Response, turn: OwnedSemaphorePermit) {
        let _ = self.queue.send((Outbound::Response(response), turn));
    }

    fn notify(&self, event: &Bytes) {
        match self.room.clone().try_acquire_many_owned(event.len().min(MAX_BACKLOG_BYTES) as u32) {
            Ok(room) => drop(self.queue.send((Outbound::Event(event.clone()), room))),
            Err(_) => self.cut_off(),
        }
    }

    fn needs_pause(&self) -> bool {
        let backlog = MAX_BACKLOG_BYTES - self.room.available_permits();
        let mut since = self.paused_since.lock();
        if backlog >= PAUSE_BYTES {
            since.get_or_insert_with(Instant::now);
        } else if backlog <= PAUSE_BYTES - CATCH_UP_BYTES {
            *since = None;
        }
        if since.is_some_and(|since| since.elapsed() > MAX_PAUSE) {
            self.cut_off();
        }
        since.is_some() && !self.closed.is_cancelled()
    }

    fn cut_off(&self) {
        tracing::warn!("closing a subscriber that does not read its events");
        self.closed.cancel();
    }
}

/// What an event is about.
#[derive(Clone)]
pub struct Subject {
    pub job_id: String,
    pub request_id: Value,
}

struct Subscription {
    outbox: Outbox,
    kind: Option<String>,
}

#[derive(Default)]
pub struct Subscribers(Mutex<Vec<Subscription>>);

impl Subscribers {
    pub fn add(&self, outbox: &Outbox, filter: &Value) {
        let wanted = |key: &str| json::text(&filter[key]).filter(|text| !text.is_empty());
        if !outbox.closed.is_cancelled()
            && wanted("channel").is_none_or(|channel| channel == CHANNEL)
        {
            self.0.lock().push(Subscription { outbox: outbox.clone(), kind: wanted("type") });
        }
    }

    pub fn remove(&self, outbox: &Outbox) {
        self.0.lock().retain(|subscription| !subscription.outbox.queue.same_channel(&outbox.queue));
    }

    pub fn close(&self, outbox: &Outbox) {
        outbox.closed.cancel();
        self.remove(outbox);
    }

    pub fn has(&self, outbox: &Outbox) -> bool {
        self.0
            .lock()
            .iter()
            .any(|subscription| subscription.outbox.queue.same_channel(&outbox.queue))
    }

    /// Waits until every subscriber can take more output, or has been cut off.
    pub async fn keep_pace(&self) {
        while self.0.lock().iter().filter(|each| each.outbox.needs_pause()).count() > 0 {
            tokio::time::sleep(PAUSE_CHECK_INTERVAL).await;
        }
    }

    /// `details` makes an object, and is not called if nobody listens.
    pub fn publish(&self, subject: &Subject, kind: &str, details: impl Fn() -> Value) {
        let mut encoded = None;
        let encode = || {
            let mut event = details();
            event["channel"] = CHANNEL.into();
            event["type"] = kind.into();
            event["requestId"] = subject.request_id.clone();
            event["jobId"] = json!(subject.job_id);
            event["ts"] = now_ms().into();
            Bytes::from(json::encode(&event))
        };
        for Subscription { outbox, kind: wanted } in self.0.lock().iter() {
            if wanted.as_ref().is_none_or(|wanted| wanted == kind) && !outbox.closed.is_cancelled()
            {
                outbox.notify(encoded.get_or_insert_with(encode));
            }
        }
    }
}
