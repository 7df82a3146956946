//! The HTTP API for jobs, files and changes, and the types that its clients share with it.

mod attach;
mod changes;
mod files;
mod job_types;
mod jobs;
mod output;
mod problem;

use std::sync::Arc;

pub use attach::{Control, Notice, OutputFrame};
use axum::Router;
use axum::extract::{FromRequestParts, State};
use axum::http::request::Parts;
use axum::response::Response;
use axum::routing::{get, post, put};
pub use files::{FileInfo, FileKind, Listing};
pub use job_types::*;
pub use jobs::job_path;
pub use problem::{Code, Problem};
use serde::de::DeserializeOwned;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

use crate::daemon::Daemon;

const MAX_JSON_BYTES: usize = 4 << 20;

type Shared = State<Arc<Daemon>>;
type Result<T> = std::result::Result<T, Problem>;

pub(crate) fn router() -> Router<Arc<Daemon>> {
    let file = || get(files::read).put(files::write).delete(files::remove);
    Router::new()
        .route("/api/openapi.json", get(openapi))
        .route("/api/exec", get(attach::exec))
        .route("/api/jobs", get(jobs::list).post(jobs::start))
        .route("/api/jobs/{id}", get(jobs::inspect).delete(jobs::dispose))
        .route("/api/jobs/{id}/attach", get(attach::attach))
        .route("/api/jobs/{id}/events", get(output::events))
        .route("/api/jobs/{id}/output", get(output::output))
        .route("/api/jobs/{id}/signal", post(jobs::signal))
        .route("/api/jobs/{id}/stdin", post(jobs::write_stdin).delete(jobs::close_stdin))
        .route("/api/jobs/{id}/terminal", put(jobs::resize))
        .route("/api/files", file())
        .route("/api/files/", file())
        .route("/api/files/{*path}", file())
        .route("/api/changes", get(changes::changes))
        .method_not_allowed_fallback(async || {
            Problem::new(Code::MethodNotAllowed, "method not allowed")
        })
}

/// Whether errors on this path are JSON.
pub(crate) fn owns(path: &str) -> bool {
    let section = path.strip_prefix("/api/").and_then(|rest| rest.split('/').next());
    matches!(section, Some("openapi.json" | "exec" | "jobs" | "files" | "changes"))
}

#[derive(OpenApi)]
#[openapi(
    info(title = "computerd", description = "Jobs, files and changes in a workspace."),
    paths(
        jobs::start,
        jobs::list,
        jobs::inspect,
        jobs::dispose,
        jobs::signal,
        jobs::write_stdin,
        jobs::close_stdin,
        jobs::resize,
        output::events,
        output::output,
        attach::exec,
        attach::attach,
        files::read,
        files::write,
        files::remove,
        changes::changes,
    ),
    components(schemas(Problem, Control, Notice, Follow, Stream, FileKind)),
    security(("secret" = [])),
)]
struct Document;

async fn openapi() -> Response {
    let mut document = Document::openapi();
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("secret", bearer);
    let problem = ResponseBuilder::new()
        .description("An error")
        .content("application/json", Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    for item in document.paths.paths.values_mut() {
        let operations = [&mut item.get, &mut item.post, &mut item.put, &mut item.delete];
        for operation in operations.into_iter().flatten() {
            operation.responses.responses.insert("default".to_owned(), problem.clone().into());
        }
    }
    crate::http::json(serde_json::to_vec(&document).expect("its keys are strings"))
}

/// Closing with a body unread would reset the connection, and the client would miss the answer.
fn drain(mut body: axum::body::BodyDataStream) {
    tokio::spawn(async move {
        while let Some(Ok(_)) = futures_util::StreamExt::next(&mut body).await {}
    });
}

/// An extractor whose refusal is a [`Problem`].
struct Checked<T>(T);

impl<S: Send + Sync, T: FromRequestParts<S, Rejection: std::fmt::Display>> FromRequestParts<S>
    for Checked<T>
{
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        T::from_request_parts(parts, state).await.map(Self).map_err(Problem::invalid)
    }
}

/// Whatever the content type, so that `curl -d` works.
async fn read_json<T: DeserializeOwned>(body: axum::body::Body) -> Result<T> {
    let bytes = axum::body::to_bytes(body, MAX_JSON_BYTES).await.map_err(|error| {
        Problem::invalid(format_args!(
            "cannot read a body of at most {MAX_JSON_BYTES} bytes: {error}"
        ))
    })?;
    parse_json(&bytes)
}

fn parse_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    // serde would also take a struct's fields as an array.
    if !bytes.trim_ascii_start().starts_with(b"{") {
        return Err(Problem::invalid("expected a JSON object"));
    }
    serde_json::from_slice(bytes)
        .map_err(|error| Problem::invalid(format_args!("bad JSON: {error}")))
}

/// Where a stream resumes: a reconnecting `EventSource` knows better than its URL.
fn resume_after(headers: &axum::http::HeaderMap, after: Option<u64>) -> Result<Option<u64>> {
    match crate::http::header(headers, "last-event-id") {
        "" => Ok(after),
        id => id.parse().map(Some).map_err(|_| Problem::invalid("Last-Event-ID must be a number")),
    }
}

/// Server-sent events. An error is the last of them, named `error`.
fn event_stream<E>(events: E) -> Response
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
const INERT_BYTES: [(&str, &str); 4] = [
    ("content-type", "application/octet-stream"),
    ("content-disposition", "attachment"),
    ("content-security-policy", "sandbox; default-src 'none'"),
    ("x-content-type-options", "nosniff"),
];

/// One server-sent event.
#[derive(utoipa::ToSchema)]
#[allow(dead_code, reason = "it only lends the document a schema")]
struct SentEvent {
    event: String,
    /// Where to resume.
    id: Option<String>,
    /// JSON.
    data: String,
}

/// Raw bytes.
#[derive(utoipa::ToSchema)]
#[schema(value_type = String, format = Binary)]
struct Binary(#[allow(dead_code, reason = "it only lends the document a schema")] Vec<u8>);
