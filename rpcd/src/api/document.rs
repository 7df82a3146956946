//! The OpenAPI document.

use axum::response::Response;
use utoipa::OpenApi;

use super::attach::{self, Control, Notice};
use super::file_types::FileKind;
use super::job_types::Stream;
use super::problem::Problem;
use super::{archive, browse, changes, edit, files, jobs, output, ports, result, snapshots};

#[derive(OpenApi)]
#[openapi(
    info(title = "computerd", description = "Jobs, files and changes in a workspace."),
    paths(
        jobs::start,
        jobs::run,
        jobs::list,
        jobs::inspect,
        jobs::dispose,
        jobs::signal,
        jobs::write_stdin,
        jobs::close_stdin,
        jobs::resize,
        output::events,
        output::output,
        result::result,
        attach::exec,
        attach::attach,
        ports::list,
        ports::wait,
        ports::connect,
        files::read,
        files::write,
        files::remove,
        files::stat,
        browse::list_files,
        browse::read_lines,
        browse::search,
        edit::edit,
        edit::move_path,
        archive::read_archive,
        archive::write_archive,
        changes::changes,
        snapshots::take,
        snapshots::list,
        snapshots::delete,
        snapshots::restore,
        snapshots::undo,
        snapshots::diff,
        snapshots::diff_paths,
    ),
    components(schemas(Problem, Control, Notice, Stream, FileKind)),
    security(("secret" = [])),
)]
struct Document;

pub async fn openapi() -> Response {
    let mut document = serde_json::json!(Document::openapi());
    super::polish::polish(&mut document);
    crate::http::json(document.to_string())
}
