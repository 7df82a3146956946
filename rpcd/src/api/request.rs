//! Reading requests.

use std::sync::Arc;

use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use super::problem::{Problem, Result};
use crate::daemon::Daemon;

const MAX_JSON_BYTES: usize = 4 << 20;

pub type Shared = State<Arc<Daemon>>;

/// Closing with a body unread would reset the connection, and the client would miss the answer.
pub fn drain(mut body: axum::body::BodyDataStream) {
    tokio::spawn(async move {
        while let Some(Ok(_)) = futures_util::StreamExt::next(&mut body).await {}
    });
}

/// An extractor whose refusal is a [`Problem`].
pub struct Checked<T>(pub T);

impl<S: Send + Sync, T: FromRequestParts<S, Rejection: std::fmt::Display>> FromRequestParts<S>
    for Checked<T>
{
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        T::from_request_parts(parts, state).await.map(Self).map_err(Problem::invalid)
    }
}

/// Whatever the content type, so that `curl -d` works.
pub async fn read_json<T: DeserializeOwned>(body: axum::body::Body) -> Result<T> {
    let bytes = axum::body::to_bytes(body, MAX_JSON_BYTES).await.map_err(|error| {
        Problem::invalid(format_args!(
            "cannot read a body of at most {MAX_JSON_BYTES} bytes: {error}"
        ))
    })?;
    parse_json(&bytes)
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // serde would also take a struct's fields as an array.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::invalid("expected a JSON object"));
    }
    serde_json::from_slice(bytes)
        .map_err(|error| Problem::invalid(format_args!("bad JSON: {error}")))
}

/// Where a stream resumes: a reconnecting `EventSource` knows better than its URL.
pub fn resume_after(headers: &axum::http::HeaderMap, after: Option<u64>) -> Result<Option<u64>> {
    match crate::http::header(headers, "last-event-id") {
        "" => Ok(after),
        id => id.parse().map(Some).map_err(|_| Problem::invalid("Last-Event-ID must be a number")),
    }
}
