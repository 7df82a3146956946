//! The HTTP API for jobs, files and changes, and the types that its clients share with it.

mod answer;
mod archive;
mod attach;
mod browse;
mod changes;
mod conditions;
mod document;
mod download;
mod edit;
mod excerpt;
mod feeder;
mod file_path;
mod file_types;
mod files;
mod job_types;
mod jobs;
mod output;
mod polish;
mod ports;
mod problem;
mod request;
mod result;
mod snapshots;
mod upload;

use std::sync::Arc;

pub use attach::{Control, Notice, OutputFrame};
use axum::Router;
use axum::middleware::map_request;
use axum::routing::{get, post, put};
pub use file_types::*;
pub use job_types::*;
pub use jobs::job_path;
pub use ports::{Port, PortList};
pub use problem::{Code, Problem};
pub use result::JobResult;
pub use snapshots::{NewSnapshot, RestoreRequest, UndoRequest};

use self::answer::{Binary, INERT_BYTES, event_stream};
use self::file_path::on_paths;
use self::problem::Result;
pub(crate) use self::request::drain;
use self::request::{Checked, Shared, parse_json, read_json, resume_after};
use crate::daemon::Daemon;

pub(crate) fn router() -> Router<Arc<Daemon>> {
    // These have no parameters. The others refuse those that they do not know.
    let plain = Router::new()
        .route("/api/exec", get(attach::exec))
        .route("/api/run", post(jobs::run))
        .route("/api/jobs", get(jobs::list))
        .route("/api/jobs/{id}", get(jobs::inspect).delete(jobs::dispose))
        .route("/api/jobs/{id}/signal", post(jobs::signal))
        .route("/api/jobs/{id}/stdin", post(jobs::write_stdin).delete(jobs::close_stdin))
        .route("/api/jobs/{id}/terminal", put(jobs::resize))
        .route("/api/ports", get(ports::list))
        .route("/api/ports/{port}/connect", get(ports::connect))
        .merge(on_paths("edit", post(edit::edit)))
        .route("/api/move", post(edit::move_path))
        .merge(on_paths("archive", get(archive::read_archive).put(archive::write_archive)))
        .route("/api/jobs/{id}/undo", post(snapshots::undo))
        .route("/api/snapshots", get(snapshots::list).post(snapshots::take))
        .route("/api/snapshots/{id}", axum::routing::delete(snapshots::delete))
        .route("/api/snapshots/{id}/restore", post(snapshots::restore))
        .route_layer(map_request(request::refuse_query));
    plain
        .route("/api/openapi.json", get(document::openapi))
        .route("/api/ports/{port}", get(ports::wait))
        .route("/api/jobs", post(jobs::start))
        .route("/api/jobs/{id}/attach", get(attach::attach))
        .route("/api/jobs/{id}/events", get(output::events))
        .route("/api/jobs/{id}/output", get(output::output))
        .route("/api/jobs/{id}/result", get(result::result))
        .merge(on_paths("files", get(files::read).put(files::write).delete(files::remove)))
        .merge(on_paths("stat", get(files::stat)))
        .merge(on_paths("list", get(browse::list_files)))
        .merge(on_paths("lines", get(browse::read_lines)))
        .route("/api/search", get(browse::search))
        .route("/api/diff", get(snapshots::diff))
        .route("/api/diff/paths", get(snapshots::diff_paths))
        .route("/api/changes", get(changes::changes))
        .route_layer(map_request(request::refuse_wrapped_body))
        .method_not_allowed_fallback(async || {
            Problem::new(Code::MethodNotAllowed, "method not allowed")
        })
}

/// Whether errors on this path are JSON.
pub(crate) fn owns(path: &str) -> bool {
    let section = path.strip_prefix("/api/").and_then(|rest| rest.split('/').next());
    matches!(section, Some("openapi.json" | "exec" | "run" | "ports" | "jobs" | "changes"))
        || matches!(section, Some("snapshots" | "diff"))
        || matches!(
            section,
            Some("files" | "stat" | "list" | "lines" | "search" | "edit" | "move" | "archive")
        )
}
