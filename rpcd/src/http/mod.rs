//! The HTTP server: connections, who may use them, and the routes.

mod connect;
pub mod dial;
mod gate;
mod metrics;
mod owner;
mod reports;
mod routes;
mod server;
pub mod upgrade;

use axum::http::header::{AsHeaderName, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
pub use server::serve;

/// The silence after which TCP checks on a peer, and the time between checks.
const KEEPALIVE: std::time::Duration = std::time::Duration::from_secs(15);

fn text(status: StatusCode, line: impl std::fmt::Display) -> Response {
    (status, format!("{line}\n")).into_response()
}

pub fn json(body: impl Into<axum::body::Body>) -> Response {
    ([(CONTENT_TYPE, "application/json; charset=utf-8")], body.into()).into_response()
}

/// Empty if it is missing or not text.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
