//! Streams from the peer. A write is answered when it is read, which is all the flow control.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};

use super::session::{Session, wake};
use super::value::{Error, Reference, Value};
use super::{Fatal, Id};

#[derive(Default)]
pub(super) struct Inbound {
    /// Unanswered writes. `None` is the `close`.
    queue: VecDeque<(Id, Option<Value>)>,
    closed: bool,
    failure: Option<Error>,
    /// A call has named it and not yet ended.
    in_use: bool,
    named: bool,
    reading: bool,
    released: bool,
    pub reader: Option<Waker>,
}

const PIPE_BYTES: usize = 2 * size_of::<Inbound>();

impl Session {
    /// The next item, or `None` after the `close`. A stream that ends otherwise gives an error.
    pub fn poll_read(&mut self, pipe: Id, waker: &Waker) -> Poll<Result<Option<Value>, Error>> {
        let Some(stream) = self.inbound.get_mut(&pipe) else {
            return Poll::Ready(Err(Error::new("the stream is gone")));
        };
        if let Some(failure) = &stream.failure {
            return Poll::Ready(Err(failure.clone()));
        }
        let next = stream.queue.pop_front();
        let closed = stream.closed;
        stream.reader = next.is_none().then(|| waker.clone());
        if !mem::replace(&mut stream.reading, true) {
            let waiting: Vec<_> = stream.queue.iter().map(|(write, _)| *write).collect();
            waiting.into_iter().for_each(|write| self.mark_draining(write));
        }
        let Some((write, item)) = next else {
            return if closed { Poll::Ready(Ok(None)) } else { Poll::Pending };
        };
        self.settle(write, Ok(Value::Undefined));
        self.evaluate_ready();
        self.outbox.wake_driver();
        Poll::Ready(Ok(item))
    }

    pub(super) fn open_inbound(&mut self, pipe: Id) {
        self.held_bytes += PIPE_BYTES;
        self.inbound.insert(pipe, Inbound::default());
    }

    pub(super) fn is_open_pipe(&self, id: Id) -> bool {
        self.inbound.get(&id).is_some_and(|stream| !stream.released)
    }

    pub(super) fn name_inbound(&mut self, pipe: Id) -> Result<(), Fatal> {
        let stream = self.inbound.get_mut(&pipe).filter(|stream| !stream.released);
        let stream = stream.ok_or(Fatal::UnknownId(pipe))?;
        stream.in_use = true;
        if mem::replace(&mut stream.named, true) {
            Err(Fatal::PipeNamedTwice(pipe))
        } else {
            Ok(())
        }
    }

    /// `id` is the slot for the answer.
    pub(super) fn call_pipe(&mut self, id: Id, call: Reference, unsupported: bool) {
        let first = call.args.and_then(|args| args.into_iter().next()).unwrap_or_default();
        let stream = self.stream(call.id);
        let method = if let [method] = &call.path[..] { method.as_str() } else { "" };
        let refusal = match method {
            "abort" => {
                let reason = if let Value::Error(e) = &first { &e.message } else { "no reason" };
                let failure = format!("the sender aborted the stream: {reason:.200}");
                self.fail_inbound(call.id, Error::new(failure));
                return self.settle(id, Ok(Value::Undefined));
            }
            "write" | "close" => match &stream.failure {
                Some(failure) => failure.clone(),
                None if stream.closed => Error::type_error("the stream is closed"),
                None if unsupported || !is_data(&first) => {
                    Error::type_error("a stream's items must be plain data")
                }
                None => {
                    stream.closed = method == "close";
                    stream.queue.push_back((id, (!stream.closed).then_some(first)));
                    wake(&mut stream.reader);
                    if stream.reading {
                        self.mark_draining(id);
                    }
                    return;
                }
            },
            _ => Error::not_a_function(&call.path),
        };
        // A stream that lacks an item must never look complete.
        self.fail_inbound(call.id, refusal.clone());
        self.settle(id, Err(refusal));
    }

    pub(super) fn release_inbound(&mut self, pipe: Id) {
        let stream = self.stream(pipe);
        stream.released = true;
        if !stream.in_use {
            self.cancel_inbound(pipe);
        } else if !stream.closed {
            self.fail_inbound(pipe, Error::new("the sender dropped the stream before its end"));
        }
    }

    /// Nobody will read the stream any more.
    pub(super) fn cancel_inbound(&mut self, pipe: Id) {
        self.fail_inbound(pipe, Error::new("the call that read this stream has ended"));
        let stream = self.stream(pipe);
        stream.in_use = false;
        if stream.released {
            self.inbound.remove(&pipe);
            self.held_bytes -= PIPE_BYTES;
        }
    }

    fn fail_inbound(&mut self, pipe: Id, failure: Error) {
        let stream = self.stream(pipe);
        let failure = stream.failure.get_or_insert(failure).clone();
        wake(&mut stream.reader);
        for (write, _) in mem::take(&mut stream.queue) {
            self.settle(write, Err(failure.clone()));
        }
    }

    fn stream(&mut self, pipe: Id) -> &mut Inbound {
        self.inbound.get_mut(&pipe).expect("a pipe stays until it is released and unused")
    }
}

fn is_data(value: &Value) -> bool {
    !matches!(value, Value::Reference(_) | Value::Readable(_)) && value.children().all(is_data)
}
