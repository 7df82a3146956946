//! Finding things: pages of a listing, ranges of lines, and searches. Each stops if its client leaves.

use axum::Json;
use axum::extract::State;
use axum::http::Uri;
use ipc::workspace::{Filter, ListPage, Match, ReadLines, Search};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use utoipa::IntoParams;

use super::file_path::FilePath;
use super::file_types::{Lines, ListEntry, Page, SearchMatch, SearchResult, quoted};
use super::problem::{Problem, Result};
use super::request::{Shared, switch};

#[derive(Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(default, deny_unknown_fields)]
pub struct ListQuery {
    /// Also list what is below each directory. Symlinks are not followed.
    #[serde(deserialize_with = "switch")]
    recursive: bool,
    /// Only what matches one of these, such as `*.rs` or `src/**/test_*`. One with `!` in front excludes.
    glob: Vec<String>,
    /// Leave out `.git`, and what `.gitignore` names.
    #[serde(deserialize_with = "switch")]
    gitignore: bool,
    /// The `next` of the page before.
    after: Option<String>,
    /// Default: 1000.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<u32>,
}

/// List a directory, a page at a time
#[utoipa::path(get, path = "/api/list/{path}", params(FilePath, ListQuery),
    responses((status = 200, description = "One page", body = Page)),
)]
pub async fn list_files(State(daemon): Shared, uri: Uri) -> Result<Json<Page>> {
    let ListQuery { recursive, glob, gitignore, after, limit } = query(&uri)?;
    let (path, filter) = (FilePath::of(&uri)?, Filter { globs: glob, gitignore });
    let call = ListPage { path, recursive, filter, after, limit: limit.unwrap_or(1000) };
    let page = daemon.mountd.ask_of_files(call).await?;
    let entries =
        page.entries.into_iter().map(|(path, info)| ListEntry { path, info: info.into() });
    Ok(Json(Page { entries: entries.collect(), next: page.next, omitted: page.omitted }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct LinesQuery {
    /// Default: 1, which is the first line.
    #[param(minimum = 1, format = "uint64")]
    start: Option<u64>,
    /// Default: as many as fit in 1 MiB.
    #[param(minimum = 1, format = "uint64")]
    count: Option<u64>,
}

/// Read a range of a text file's lines
#[utoipa::path(get, path = "/api/lines/{path}", params(FilePath, LinesQuery),
    responses((status = 200, description = "Those of the lines that the file has", body = Lines)),
)]
pub async fn read_lines(State(daemon): Shared, uri: Uri) -> Result<Json<Lines>> {
    let LinesQuery { start, count } = query(&uri)?;
    let (path, start, count) = (FilePath::of(&uri)?, start.unwrap_or(1), count.unwrap_or(u64::MAX));
    let ipc::workspace::Lines { text, count, total, is_cut, etag } =
        daemon.mountd.ask_of_files(ReadLines { path, start, count }).await?;
    Ok(Json(Lines { text, start, count, total, cut: is_cut, etag: quoted(&etag) }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct SearchQuery {
    /// A regular expression, as ripgrep takes it. It matches within one line.
    pattern: String,
    /// A directory or a file. Default: the workspace.
    path: Option<String>,
    /// Only files that match one of these, such as `*.rs`. One with `!` in front excludes.
    #[serde(default)]
    glob: Vec<String>,
    /// `pattern` is plain text.
    #[serde(default, deserialize_with = "switch")]
    literal: bool,
    #[serde(default, deserialize_with = "switch")]
    ignore_case: bool,
    /// Leave out `.git`, and what `.gitignore` names.
    #[serde(default = "yes", deserialize_with = "switch")]
    #[param(default = true)]
    gitignore: bool,
    /// Lines to give before and after each match.
    #[param(maximum = 100)]
    context: Option<u32>,
    /// The most matches to give. Default: 100.
    #[param(minimum = 1, maximum = 10000)]
    limit: Option<u32>,
}

fn yes() -> bool {
    true
}

/// Search the lines of text files
#[utoipa::path(get, path = "/api/search", params(SearchQuery),
    responses((status = 200, description = "The first matches", body = SearchResult)),
)]
pub async fn search(State(daemon): Shared, uri: Uri) -> Result<Json<SearchResult>> {
    let SearchQuery { pattern, path, glob, literal, ignore_case, gitignore, context, limit } =
        query(&uri)?;
    let (path, filter) = (path.unwrap_or_default(), Filter { globs: glob, gitignore });
    let (context, limit) = (context.unwrap_or(0), limit.unwrap_or(100));
    let call = Search { path, filter, pattern, literal, ignore_case, context, limit };
    let found = daemon.mountd.ask_of_files(call).await?;
    let convert =
        |Match { path, line, text, before, after }| SearchMatch { path, line, text, before, after };
    let matches = found.matches.into_iter().map(convert).collect();
    Ok(Json(SearchResult { matches, truncated: found.is_truncated, skipped: found.skipped }))
}

/// Unlike axum's `Query`, it takes a parameter several times.
fn query<T: DeserializeOwned>(uri: &Uri) -> Result<T> {
    let pairs =
        serde_html_form::Deserializer::from_bytes(uri.query().unwrap_or_default().as_bytes());
    serde_path_to_error::deserialize(pairs)
        .map_err(|error| Problem::invalid(format_args!("bad query: {:.1000}", error.to_string())))
}
