//! The OpenAPI document.

use axum::response::Response;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};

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
