//! HTTP and WebSockets, whatever is served on them.

pub mod dial;
pub mod socket;
pub mod upgrade;

use axum::http::header::{ALLOW, AsHeaderName, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};

/// The silence after which TCP checks on a peer, and the time between checks.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(15);

pub fn text(status: StatusCode, line: impl std::fmt::Display) -> Response {
    (status, format!("{line}\n")).into_response()
}

pub fn not_allowed(allowed: &'static str) -> Response {
    ([(ALLOW, allowed)], text(StatusCode::METHOD_NOT_ALLOWED, "method not allowed")).into_response()
}

pub fn json(body: impl Into<axum::body::Body>) -> Response {
    ([(CONTENT_TYPE, "application/json; charset=utf-8")], body.into()).into_response()
}

/// Empty if it is missing or not text.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
