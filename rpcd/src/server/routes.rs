//! The routes that hosts use. Their order decides which error a wrong request gets.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Extension, Request, State};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};

use super::{connect, metrics, reports};
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::{Cause, json, not_allowed, text, upgrade};
use crate::root::ROOT;
use crate::{api, rpc};

pub fn router(daemon: Arc<Daemon>) -> Router {
    api::router().fallback(route).with_state(daemon)
}

async fn route(
    State(daemon): State<Arc<Daemon>>,
    Extension(caller): Extension<Caller>,
    request: Request,
) -> Response {
    let (method, headers) = (request.method(), request.headers());
    let answer = match request.uri().path() {
        "/api" if upgrade::is_requested(headers) => {
            let serve =
                |socket| rpc::serve(daemon, ROOT, caller, socket, std::future::pending::<()>());
            Ok(upgrade::accept(request, serve))
        }
        "/api" => Ok(text(StatusCode::BAD_REQUEST, "/api requires a websocket upgrade")),
        path if api::owns(path) => {
            Ok(api::Problem::new(api::Code::NotFound, "no such route").into_response())
        }
        _ if upgrade::is_websocket(headers) => Ok(text(StatusCode::NOT_FOUND, "not found")),
        "/connect" | "/__computerd/checkpoint" if method != Method::POST => Ok(not_allowed("POST")),
        "/connect" => Ok(connect::connect(daemon, &caller, request.into_body()).await),
        "/__computerd/checkpoint" => reports::checkpoint(&daemon).await,
        _ if method != Method::GET && method != Method::HEAD => Ok(not_allowed("GET, HEAD")),
        "/health" => Ok(text(StatusCode::OK, "ok")),
        "/api/watermarks" => reports::watermarks(&daemon).await,
        "/__computerd/info" => Ok(reports::info(&daemon).await),
        "/__computerd/stats" => reports::stats(&daemon).await,
        "/__computerd/metrics" => Ok(metrics::metrics(&daemon).await),
        "/__computerd/stubs" => {
            Ok(text(StatusCode::NOT_FOUND, "stub tracking disabled (set CAPNWEB_TRACK_STUBS=1)"))
        }
        "/" => Ok(json("{}")),
        _ => Ok(text(StatusCode::NOT_FOUND, "not found")),
    };
    answer.unwrap_or_else(|error| {
        Cause::attach(error, text(StatusCode::INTERNAL_SERVER_ERROR, "internal error"))
    })
}
