//! Who hears of what jobs do. No subscriber holds a job back: one that falls far behind is cut off.

use std::sync::Arc;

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
    /// Cancelled when the connection has closed, or must.
    pub closed: CancellationToken,
}

impl Outbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Queued>) {
        let (queue, receiver) = mpsc::unbounded_channel();
        let room = Arc::new(Semaphore::new(MAX_BACKLOG_BYTES));
        (Self { queue, room, closed: CancellationToken::new() }, receiver)
    }

    pub fn respond(&self, response: Response, turn: OwnedSemaphorePermit) {
        let _ = self.queue.send((Outbound::Response(response), turn));
    }

    fn notify(&self, event: &Bytes) {
        match self.room.clone().try_acquire_many_owned(event.len().min(MAX_BACKLOG_BYTES) as u32) {
            Ok(room) => drop(self.queue.send((Outbound::Event(event.clone()), room))),
            Err(_) => {
                tracing::warn!("closing a subscriber that is {MAX_BACKLOG_BYTES} bytes behind");
                self.closed.cancel();
            }
        }
    }
}

/// What an event is about.
#[derive(Clone)]
pub struct Origin {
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

    /// `details` makes an object, and is not called if nobody listens.
    pub fn publish(&self, origin: &Origin, kind: &str, details: impl Fn() -> Value) {
        let mut encoded = None;
        let encode = || {
            let mut event = details();
            event["channel"] = CHANNEL.into();
            event["type"] = kind.into();
            event["requestId"] = origin.request_id.clone();
            event["jobId"] = json!(origin.job_id);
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
