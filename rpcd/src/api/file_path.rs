//! Routes that end in a path of the workspace.

use axum::Router;
use axum::http::Uri;
use axum::routing::MethodRouter;
use utoipa::IntoParams;

use super::problem::{Problem, Result};

#[derive(IntoParams)]
#[into_params(parameter_in = Path)]
#[allow(dead_code, reason = "its field only lends the document a schema")]
pub struct FilePath {
    /// Relative to the workspace, which is `.`, or absolute and inside it. Slashes need no escaping.
    #[param(example = "README.md")]
    path: String,
}

impl FilePath {
    /// What follows `/api/SECTION/`.
    pub fn of(uri: &Uri) -> Result<String> {
        let escaped = uri.path().splitn(4, '/').nth(3).unwrap_or_default();
        let path = percent_encoding::percent_decode_str(escaped).decode_utf8();
        path.map(Into::into).map_err(|_| Problem::invalid("the path is not UTF-8"))
    }
}

pub fn on_paths<S: Clone + Send + Sync + 'static>(
    section: &str,
    methods: MethodRouter<S>,
) -> Router<S> {
    let add =
        |router: Router<S>, end| router.route(&format!("/api/{section}{end}"), methods.clone());
    ["", "/", "/{*path}"].into_iter().fold(Router::new(), add)
}
