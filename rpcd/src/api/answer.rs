//! What several kinds of answer share.

use axum::response::Response;

use super::problem::Result;

/// Server-sent events. An error is the last of them, named `error`.
pub fn event_stream<E>(events: E) -> Response
where
    E: futures_util::Stream<Item = Result<axum::response::sse::Event>> + Send + 'static,
{
    use axum::response::IntoResponse;
    use axum::response::sse::{Event, KeepAlive, Sse};
    let events = futures_util::StreamExt::map(events, |event| {
        event.or_else(|problem| Event::default().event("error").json_data(problem))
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

/// One server-sent event.
#[derive(utoipa::ToSchema)]
#[allow(dead_code, reason = "it only lends the document a schema")]
pub struct SentEvent {
    event: String,
    /// Where to resume.
    id: Option<String>,
    /// JSON.
    data: String,
}

/// Raw bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(#[allow(dead_code, reason = "it only lends the document a schema")] Vec<u8>);
