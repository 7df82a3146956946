//! Each line is a message to one session. An empty line lets its calls and streams move.

#![no_main]

use std::sync::mpsc::{Sender, channel};
use std::task::{Poll, Waker};

use rpcd::capnweb::{Call, Error, Id, Session, Source, Value};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let mut session = Session::new(|path| path.len() < 3);
    let (opened, pipes) = channel();
    let mut calls = Vec::new();
    for line in text.lines() {
        if line.is_empty() {
            calls.extend(std::iter::from_fn(|| session.next_call()));
            calls.retain(|call| !advance(&mut session, call, &opened));
            for pipe in pipes.try_iter() {
                session.write(pipe, &Value::Null);
                session.end(pipe, None);
            }
        } else if let Err(fatal) = session.receive(line) {
            assert_json(&Session::abort_message(&fatal));
            break;
        }
        std::iter::from_fn(|| session.next_message()).for_each(|message| assert_json(&message));
    }
    session.close();
    for call in calls {
        assert!(advance(&mut session, &call, &opened), "a call outlives its session");
    }
});

/// Returns whether the call has finished.
fn advance(session: &mut Session, call: &Call, opened: &Sender<Id>) -> bool {
    let opened = opened.clone();
    let outcome = match call.args.first() {
        Some(&Value::Readable(pipe)) => match session.poll_read(pipe, Waker::noop()) {
            Poll::Pending => return false,
            Poll::Ready(Ok(Some(_))) => return false,
            Poll::Ready(end) => end.map(|_| Value::Null),
        },
        Some(Value::Null) => Err(Error::coded("EINVAL", "null")),
        Some(value) => Ok(value.clone()),
        None => Ok(Value::Source(Source::new(move |pipe| opened.send(pipe).unwrap()))),
    };
    session.finish(call.id, outcome);
    true
}

fn assert_json(message: &[u8]) {
    serde_json::from_str::<&serde_json::value::RawValue>(str::from_utf8(message).unwrap()).unwrap();
}
