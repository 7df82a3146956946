//! HTTP and WebSockets, whatever is served on them.

pub mod dial;
pub mod socket;
pub mod tunnel;
pub mod upgrade;

use axum::Extension;
use axum::http::header::{ALLOW, AsHeaderName, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use tokio_util::sync::CancellationToken;

/// The silence after which TCP checks on a peer, and the time between checks.
pub const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(15);

/// On a request: cancelling it closes the connection.
#[derive(Clone, Default)]
pub struct Hangup(pub CancellationToken);

/// On an answer: why the request was refused or failed, for the log. It holds no secret.
#[derive(Clone)]
pub struct Cause(String);

impl Cause {
    pub fn attach(cause: impl std::fmt::Display, answer: impl IntoResponse) -> Response {
        (Extension(Self(format!("{:.500}", cause.to_string()))), answer).into_response()
    }

    pub fn of(answer: &Response) -> Option<&str> {
        answer.extensions().get::<Self>().map(|cause| &*cause.0)
    }
}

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
