//! What several kinds of answer share.

use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};

use super::problem::{Code, Problem, Result};
use crate::stop::{self, Stop};

/// Server-sent events. An error, or the daemon's stop, is the last of them, named `error`.
pub fn event_stream(events: impl Stream<Item = Result<Event>> + Send + 'static) -> Response {
    let start = Some((Box::pin(events), Stop::watch()));
    let events = stream::unfold(start, |state| async move {
        let (mut events, mut stop) = state?;
        let event = tokio::select! {
            biased;
            () = stop.begun() => Err(Problem::new(Code::Stopping, stop::REASON)),
            event = events.next() => event?,
        };
        Some(match event {
            Ok(event) => (Ok(event), Some((events, stop))),
            Err(problem) => (Event::default().event("error").json_data(problem), None),
        })
    });
    Sse::new(events).keep_alive(KeepAlive::default()).into_response()
}

/// Keeps a browser from running or showing what a command or a file holds.
pub const INERT_BYTES: [(&str, &str); 4] = [
    ("content-type", "application/octet-stream"),
    ("content-disposition", "attachment"),
    ("content-security-policy", "sandbox; default-src 'none'"),
    ("x-content-type-options", "nosniff"),
];

/// Raw bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[allow(dead_code, reason = "it only lends the document a schema")] Vec<u8>);
