//! The headers that make a request depend on what is at its path: see RFC 9110, section 13.

use std::time::UNIX_EPOCH;

use axum::http::HeaderMap;
use ipc::workspace::{Etags, Precondition};
use utoipa::IntoParams;

use super::problem::{Problem, Result};
use crate::http::header;

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[allow(dead_code, reason = "it only lends the document a schema")]
pub struct Conditions {
    /// `*` or ETags. Unless the node has one of them, the answer is 412.
    #[param(rename = "If-Match", nullable = false)]
    if_match: Option<String>,
    /// `*` or ETags. If the node has one of them, the answer is 304 to a read, and 412 to a change.
    #[param(rename = "If-None-Match", nullable = false)]
    if_none_match: Option<String>,
}

/// One that cannot be read is refused, since ignoring it could overwrite a file.
pub fn precondition(headers: &HeaderMap) -> Result<Precondition> {
    let if_match = etags(headers, "If-Match", "")?;
    let unmodified_since_ms = unmodified_since_ms(headers)?.filter(|_| if_match.is_none());
    let if_none_match = etags(headers, "If-None-Match", "W/")?;
    Ok(Precondition { if_match, if_none_match, unmodified_since_ms })
}

/// `weak` is the prefix to overlook. With it left on, a weak tag matches nothing.
fn etags(headers: &HeaderMap, name: &str, weak: &str) -> Result<Option<Etags>> {
    let bad = || Problem::invalid(format_args!("{name} must be * or a list of ETags"));
    let mut tags = Vec::new();
    for value in headers.get_all(name) {
        let listed = value.to_str().map_err(|_| bad())?.split(',').map(str::trim);
        let listed = listed.map(|tag| tag.strip_prefix(weak).unwrap_or(tag).trim_matches('"'));
        tags.extend(listed.filter(|tag| !tag.is_empty()).map(str::to_owned));
    }
    match tags.iter().any(|tag| tag == "*") {
        true => Ok(Some(Etags::Any)),
        false if !tags.is_empty() => Ok(Some(Etags::OneOf(tags))),
        false if headers.contains_key(name) => Err(bad()),
        false => Ok(None),
    }
}

/// The end of the second that the header names.
fn unmodified_since_ms(headers: &HeaderMap) -> Result<Option<i64>> {
    const NAME: &str = "If-Unmodified-Since";
    if !headers.contains_key(NAME) {
        return Ok(None);
    }
    let time = httpdate::parse_http_date(header(headers, NAME)).map_err(|_| {
        Problem::invalid(format_args!(
            "{NAME} must be a date such as Sun, 06 Nov 1994 08:49:37 GMT"
        ))
    })?;
    Ok(Some(time.duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64 + 999))
}

/// Whether a `Range` still applies. A date never matches, as none is sent.
pub fn allows_range(headers: &HeaderMap, etag: &str) -> bool {
    !headers.contains_key("If-Range") || header(headers, "If-Range").trim_matches('"') == etag
}
