//! The HTTP server: connections, who may use them, and the routes.

mod connect;
mod gate;
mod metrics;
mod owner;
mod reports;
mod routes;
mod server;
mod upgrade;

use axum::http::header::{AsHeaderName, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
pub use server::serve;

fn text(status: StatusCode, line: impl std::fmt::Display) -> Response {
    (status, format!("{line}\n")).into_response()
}

fn json(body: impl Into<axum::body::Body>) -> Response {
    ([(CONTENT_TYPE, "application/json; charset=utf-8")], body.into()).into_response()
}

/// Empty if it is missing or not text.
fn header(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}
