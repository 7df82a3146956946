//! Reading requests.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::extract::{FromRequestParts, Request, State};
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::http::request::Parts;
use futures_util::StreamExt;
use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::problem::{Code, Problem, Result};
use crate::bounds::IDLE_TIMEOUT;
use crate::daemon::Daemon;
use crate::http::header;

const MAX_JSON_BYTES: usize = 4 << 20;
/// Any connection may have this much of a body waiting. It is all that most bodies have.
pub const SMALL_BODY_BYTES: usize = 64 << 10;
/// For the larger JSON bodies that are being read, together.
static JSON_ROOM: Semaphore = Semaphore::const_new(64 << 20);

pub type Shared = State<Arc<Daemon>>;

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

/// For a switch in a query.
pub fn switch<'de, D: Deserializer<'de>>(query: D) -> std::result::Result<bool, D::Error> {
    ipc::units::boolean(&String::deserialize(query)?).map_err(D::Error::custom)
}

/// For routes without parameters, where one would otherwise be ignored.
pub async fn refuse_query(request: Request) -> Result<Request> {
    match request.uri().query().and_then(|query| query.split(['=', '&']).next()) {
        None | Some("") => Ok(request),
        Some(name) => {
            let cause = format!("unknown parameter '{name:.40}': this request takes none");
            refuse(request, Problem::invalid(cause))
        }
    }
}

/// A form's envelope or compressed bytes would otherwise be taken for the content.
pub async fn refuse_wrapped_body(request: Request) -> Result<Request> {
    let given = |name| header(request.headers(), name).trim().to_ascii_lowercase();
    let cause = if !matches!(&*given(CONTENT_ENCODING), "" | "identity") {
        "Content-Encoding is not supported: send the bytes as they are"
    } else if given(CONTENT_TYPE).starts_with("multipart/form-data") {
        "a form is not unpacked: send the bytes as the body, as with curl -T FILE"
    } else {
        return Ok(request);
    };
    refuse(request, Problem::new(Code::UnsupportedMediaType, cause))
}

fn refuse(request: Request, problem: Problem) -> Result<Request> {
    drain(request.into_body().into_data_stream());
    Err(problem)
}

/// A body that has to keep coming. What is left of it is drained when this is dropped.
pub struct Pieces(Option<BodyDataStream>);

impl Pieces {
    pub fn new(body: Body) -> Self {
        Self(Some(body.into_data_stream()))
    }

    /// An error, or giving up on this call, drops the body, which closes the connection.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(mut body) = self.0.take() else { return Ok(None) };
        let piece = timeout(IDLE_TIMEOUT, body.next()).await.map_err(|_| {
            let seconds = IDLE_TIMEOUT.as_secs();
            Problem::new(Code::Timeout, format_args!("the body stopped coming for {seconds} s"))
        })?;
        let incomplete = |error| Problem::invalid(format_args!("the body is incomplete: {error}"));
        let piece = piece.transpose().map_err(incomplete)?;
        self.0 = piece.is_some().then_some(body);
        Ok(piece)
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        if let Some(body) = self.0.take() {
            drain(body);
        }
    }
}

/// Closing with a body unread would reset the connection, and the client would miss the answer.
pub fn drain(mut body: BodyDataStream) {
    tokio::spawn(
        async move { while let Ok(Some(Ok(_))) = timeout(IDLE_TIMEOUT, body.next()).await {} },
    );
}

/// Whatever the content type, so that `curl -d` works.
pub async fn read_json<T: DeserializeOwned>(body: Body) -> Result<T> {
    parse_json(&read_body(body).await?.0)
}

/// A body of JSON, and its share of the room for those.
pub async fn read_body(body: Body) -> Result<(Vec<u8>, Option<SemaphorePermit<'static>>)> {
    let (mut body, mut bytes, mut room) = (Pieces::new(body), Vec::new(), None);
    while let Some(piece) = body.next().await? {
        let length = bytes.len() + piece.len();
        if length > MAX_JSON_BYTES {
            return Err(Problem::invalid(format_args!(
                "a JSON body may have at most {MAX_JSON_BYTES} bytes"
            )));
        }
        if length > SMALL_BODY_BYTES {
            let more = JSON_ROOM.try_acquire_many(piece.len() as u32).map_err(|_| {
                Problem::new(Code::Busy, "too many large JSON bodies are on their way; try again")
            })?;
            match &mut room {
                None => room = Some(more),
                Some(room) => room.merge(more),
            }
        }
        bytes.extend_from_slice(&piece);
    }
    Ok((bytes, room))
}

pub fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    // serde would also take a struct's fields as an array.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::invalid("expected a JSON object"));
    }
    let bad = |cause: String| Problem::invalid(format_args!("bad JSON: {cause:.1000}"));
    let mut json = serde_json::Deserializer::from_slice(bytes);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        bad(match error.path().iter().len() > 0 && error.inner().is_data() {
            true => format!("'{:.200}': {}", error.path().to_string(), error.inner()),
            false => error.inner().to_string(),
        })
    })?;
    json.end().map(|()| value).map_err(|error| bad(error.to_string()))
}

/// Where a stream resumes: a reconnecting `EventSource` knows better than its URL.
pub fn resume_after(headers: &axum::http::HeaderMap, after: Option<u64>) -> Result<Option<u64>> {
    match header(headers, "last-event-id") {
        "" => Ok(after),
        id => id.parse().map(Some).map_err(|_| Problem::invalid("Last-Event-ID must be a number")),
    }
}
