//! One conversation: its tables, its limits, and the messages waiting for the socket.

use std::collections::VecDeque;
use std::task::{Poll, Waker};

use rustc_hash::FxHashMap;

use super::decode::{Message, decode_message};
use super::encode::encode_message;
use super::evaluate::{Slot, State};
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::value::{Error, Value};
use super::{Fatal, Id};

/// What a peer can make us hold. Past it, the session ends.
pub(super) const MAX_HELD_BYTES: usize = 96 << 20;
/// Past this much work in hand, or unsent, the socket is left unread until there is less.
const PAUSE_BYTES: usize = 8 << 20;
/// Further calls wait their turn.
const MAX_RUNNING_CALLS: usize = 256;
/// Streams wait while this much is unsent, so that a small answer never queues behind much.
const STREAM_BACKLOG_BYTES: usize = 128 << 10;

#[derive(Debug)]
pub struct Call {
    pub id: Id,
    /// From the root object.
    pub path: Vec<String>,
    pub args: Vec<Value>,
}

/// Text goes in through [`receive`](Self::receive) and out through
/// [`next_message`](Self::next_message); calls come out through [`next_call`](Self::next_call).
pub struct Session {
    pub(super) exists: fn(&[String]) -> bool,
    /// By the peer's ids, our exports' negative ids, and hidden ids for calls inside arguments.
    pub(super) slots: FxHashMap<Id, Slot>,
    pub(super) inbound: FxHashMap<Id, Inbound>,
    pub(super) outbound: Outbound,
    pub(super) outbox: Outbox,
    /// Slots whose expressions have all that they waited for.
    pub(super) ready: VecDeque<Id>,
    pub(super) calls: VecDeque<Call>,
    pub(super) last_hidden_id: Id,
    pub(super) last_export_id: Id,
    pub(super) held_bytes: usize,
    /// The part of `held_bytes` that will be freed without more input.
    pub(super) draining_bytes: usize,
    last_peer_id: Id,
    running_calls: usize,
    closed: bool,
}

impl Session {
    /// `exists` tells whether a path leads from the root object to an object or a method.
    pub fn new(exists: fn(&[String]) -> bool) -> Self {
        Self {
            exists,
            slots: [(0, Slot::export(Vec::new()))].into_iter().collect(),
            inbound: FxHashMap::default(),
            outbound: Outbound::default(),
            outbox: Outbox::default(),
            ready: VecDeque::new(),
            calls: VecDeque::new(),
            last_hidden_id: 1 << 53,
            last_export_id: 0,
            held_bytes: 0,
            draining_bytes: 0,
            last_peer_id: 0,
            running_calls: 0,
            closed: false,
        }
    }

    /// `waker` is woken when there may be a message or a call to take, or room for input.
    pub fn on_change(&mut self, waker: Option<&Waker>) {
        self.outbox.driver = waker.cloned();
    }

    pub fn wants_input(&self) -> bool {
        self.draining_bytes < PAUSE_BYTES && self.outbox.bytes < PAUSE_BYTES
    }

    pub fn receive(&mut self, text: &str) -> Result<(), Fatal> {
        let message = decode_message(text)?;
        if matches!(message, Message::Push(_) | Message::Stream(_) | Message::Pipe) {
            self.last_peer_id += 1;
        }
        let id = self.last_peer_id;
        match message {
            Message::Push(expression) => self.accept(id, Slot::pushed(), expression)?,
            Message::Stream(expression) => self.accept(id, Slot::streamed(), expression)?,
            Message::Pipe => self.open_inbound(id),
            Message::Pull(id) => self.pull(id)?,
            Message::Answer { id, resolved } => {
                self.outbound.answer(id, resolved, &mut self.outbox);
            }
            Message::Release { id, count } => self.release(id, count)?,
            Message::Abort(Value::Error(error)) => return Err(Fatal::Aborted(error.message)),
            Message::Abort(_) => return Err(Fatal::Aborted("no reason".to_owned())),
        }
        self.evaluate_ready();
        if self.held_bytes > MAX_HELD_BYTES { Err(Fatal::Overloaded) } else { Ok(()) }
    }

    /// Each call taken must be [finished](Self::finish).
    pub fn next_call(&mut self) -> Option<Call> {
        if self.running_calls >= MAX_RUNNING_CALLS {
            return None;
        }
        let call = self.calls.pop_front()?;
        self.running_calls += 1;
        if self.slots[&call.id].readables.is_empty() {
            self.mark_draining(call.id);
        }
        Some(call)
    }

    pub fn finish(&mut self, call: Id, outcome: Result<Value, Error>) {
        self.running_calls -= 1;
        if !self.closed {
            self.settle(call, outcome);
            self.evaluate_ready();
            self.outbox.wake_driver();
        }
    }

    /// UTF-8, to be sent as one text message, in this order.
    pub fn next_message(&mut self) -> Option<Vec<u8>> {
        let message = self.outbox.messages.pop_front()?;
        self.outbox.bytes -= message.capacity();
        if self.outbox.bytes < STREAM_BACKLOG_BYTES {
            wake(&mut self.outbox.writer);
        }
        Some(message)
    }

    /// Ready when the socket has caught up enough for a stream's next item. One task may wait.
    pub fn poll_backlog(&mut self, waker: &Waker) -> Poll<()> {
        if self.outbox.bytes < STREAM_BACKLOG_BYTES {
            return Poll::Ready(());
        }
        self.outbox.writer = Some(waker.clone());
        Poll::Pending
    }

    /// The last message of a session that ends for `reason`.
    pub fn abort_message(reason: &Fatal) -> Vec<u8> {
        let error = Error::new(format_args!("{:.1000}", reason.to_string()));
        encode_message(format_args!(r#"["abort","#), &error.into(), "]", &mut |_| None)
    }

    /// Ends every stream. Calls that were taken still finish, to no effect.
    pub fn close(&mut self) {
        self.closed = true;
        self.slots.clear();
        self.calls.clear();
        self.inbound.drain().for_each(|(_, mut pipe)| wake(&mut pipe.reader));
        self.outbound.cancel_all();
        self.outbox = Outbox::default();
    }

    fn pull(&mut self, id: Id) -> Result<(), Fatal> {
        let slot = self.named_slot(id)?;
        if !std::mem::replace(&mut slot.pulled, true) && matches!(slot.state, State::Done(_)) {
            self.send_result(id);
        }
        Ok(())
    }

    fn release(&mut self, id: Id, count: u64) -> Result<(), Fatal> {
        if self.is_open_pipe(id) {
            self.release_inbound(id);
            return if count == 1 { Ok(()) } else { Err(Fatal::OverReleased(id)) };
        }
        let slot = self.named_slot(id)?;
        match count {
            0 => {}
            1 => slot.named = false,
            _ => return Err(Fatal::OverReleased(id)),
        }
        self.forget_if_unused(id);
        Ok(())
    }

    pub(super) fn named_slot(&mut self, id: Id) -> Result<&mut Slot, Fatal> {
        self.slots.get_mut(&id).filter(|slot| slot.named).ok_or(Fatal::UnknownId(id))
    }

    pub(super) fn send_result(&mut self, id: Id) {
        let State::Done(outcome) = &self.slots[&id].state else { return };
        let mut exported = Vec::new();
        let mut export = |value: &Value| match value {
            Value::Stub(path) => {
                self.last_export_id -= 1;
                exported.push((self.last_export_id, Slot::export(path.clone())));
                Some(("export", self.last_export_id))
            }
            Value::Source(source) => {
                let start = source.take()?;
                let pipe = self.outbound.open(&mut self.outbox);
                start(pipe);
                Some(("readable", pipe))
            }
            _ => None,
        };
        let (tag, value) = match outcome {
            Ok(value) => ("resolve", value),
            Err(error) => ("reject", &error.clone().into()),
        };
        let message = encode_message(format_args!(r#"["{tag}",{id},"#), value, "]", &mut export);
        self.outbox.push(message);
        for (id, slot) in exported {
            self.slots.insert(id, slot);
            self.reweigh(id, 0);
        }
    }
}

#[derive(Default)]
pub(super) struct Outbox {
    messages: VecDeque<Vec<u8>>,
    pub bytes: usize,
    driver: Option<Waker>,
    writer: Option<Waker>,
}

impl Outbox {
    pub fn push(&mut self, message: Vec<u8>) {
        self.bytes += message.capacity();
        self.messages.push_back(message);
        self.wake_driver();
    }

    pub fn wake_driver(&mut self) {
        wake(&mut self.driver);
    }
}

pub(super) fn wake(waker: &mut Option<Waker>) {
    if let Some(waker) = waker.take() {
        waker.wake();
    }
}
