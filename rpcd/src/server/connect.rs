//! `POST /connect`: waits for the host to be healthy, then dials it and serves RPC on that socket.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use axum::body::Body;
use axum::http::header::CONNECTION;
use axum::http::{Request, StatusCode, Uri};
use axum::response::Response;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until, timeout, timeout_at};

use crate::bounds::IDLE_TIMEOUT;
use crate::caller::Caller;
use crate::daemon::Daemon;
use crate::http::dial::{self, Client};
use crate::http::{self, Cause, text};
use crate::root::ROOT;
use crate::rpc;

const MAX_BODY_BYTES: usize = 64 << 10;
const DEFAULT_PATIENCE_MS: f64 = 30_000.0;
const MAX_PATIENCE_MS: f64 = 86_400_000.0;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
/// For one probe, so that a later one can succeed where it hangs, and for the dial.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

struct Target {
    health: Uri,
    api: Uri,
    patience: Duration,
}

pub async fn connect(daemon: Arc<Daemon>, caller: &Caller, body: Body) -> Response {
    let Ok(body) = timeout(IDLE_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES)).await else {
        let cause = format!("the body did not come within {} s", IDLE_TIMEOUT.as_secs());
        return Cause::attach(&cause, text(StatusCode::REQUEST_TIMEOUT, &cause));
    };
    let target = match body.map_err(invalid_json).and_then(|body| Target::parse(&body)) {
        Ok(target) => target,
        Err(cause) => return text(StatusCode::BAD_REQUEST, cause),
    };
    let host = origin(&target.api);
    let client = match target.wait_until_healthy().await {
        Ok(client) => client,
        Err(error) => {
            let (url, ms) = (target.health, target.patience.as_millis());
            let cause = format!("{url} not healthy within {ms}ms: {error:#}");
            let answer =
                text(StatusCode::BAD_GATEWAY, format_args!("readiness probe unreachable: {cause}"));
            return Cause::attach(format_args!("{host} is not healthy: {error:#}"), answer);
        }
    };
    let (replace, mut replaced) = tokio::sync::oneshot::channel();
    *daemon.dialled.lock() = Some(replace);
    let api = target.api;
    let url = api.to_string().replacen("http", "ws", 1);
    let answer = http::json(format!("{}\n", json!({"ok": true, "ws": url})));
    tracing::info!(%caller, host, "dialling back");
    tokio::spawn(async move {
        let request = dial::request(api, daemon.config.secret.as_deref());
        let dial = timeout(ATTEMPT_TIMEOUT, dial::websocket(&client, request));
        let dialled = tokio::select! {
            dialled = dial => match dialled {
                Ok(Ok(Err(answer))) => Err(anyhow!("the upgrade was answered with {}", answer.status())),
                Ok(Ok(Ok(socket))) => Ok(socket),
                Ok(Err(error)) => Err(error),
                Err(_) => Err(unanswered("in time")),
            },
            _ = &mut replaced => Err(unanswered("before the next /connect")),
        };
        match dialled {
            Ok(socket) => {
                rpc::serve(daemon, ROOT, Caller::Dialled(host.into()), socket, replaced).await
            }
            Err(error) => tracing::warn!(host, cause = format!("{error:#}"), "cannot dial"),
        }
    });
    answer
}

/// For the log: the rest of a URL may hold a password or a token.
fn origin(api: &Uri) -> String {
    let scheme = api.scheme_str().unwrap_or_default().replacen("http", "ws", 1);
    let authority = api.authority().and_then(|authority| authority.as_str().rsplit('@').next());
    format!("{scheme}://{}", authority.unwrap_or_default())
}

fn unanswered(when: &str) -> anyhow::Error {
    anyhow!("the WebSocket upgrade was not answered {when}")
}

fn invalid_json(cause: impl std::fmt::Display) -> String {
    format!("invalid JSON body: {cause}")
}

impl Target {
    fn parse(body: &[u8]) -> Result<Self, String> {
        let body: Value = match body.trim_ascii() {
            [] => Value::Null,
            body => serde_json::from_slice(body).map_err(invalid_json)?,
        };
        let is_http = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.host().is_some_and(|host| !host.is_empty())
        };
        let base = body["base"].as_str().filter(|base| base.parse().is_ok_and(is_http));
        let base = base.ok_or("'base' must be an http:// or https:// URL")?.trim_end_matches('/');
        let url = |key: &str| {
            let path = body[key].as_str().filter(|p| p.starts_with('/') && !p.starts_with("//"));
            let url = path.and_then(|path| format!("{base}{path}").parse::<Uri>().ok());
            url.ok_or_else(|| format!("'{key}' must be an absolute path such as /{key}"))
        };
        let (health, api) = (url("health")?, url("api")?);
        let ms = match &body["healthTimeoutMs"] {
            Value::Null => None,
            Value::Number(ms) => ms.as_f64().filter(|ms| *ms > 0.0),
            _ => return Err("'healthTimeoutMs' must be a number".to_owned()),
        };
        let ms = ms.unwrap_or(DEFAULT_PATIENCE_MS).min(MAX_PATIENCE_MS);
        Ok(Self { health, api, patience: Duration::from_micros((ms * 1000.0) as u64) })
    }

    async fn wait_until_healthy(&self) -> anyhow::Result<Client> {
        let deadline = Instant::now() + self.patience;
        // It reads certificates, and this thread's heartbeat must not wait for a disk.
        let health = self.health.clone();
        let client = tokio::task::spawn_blocking(move || dial::client(&health));
        let client = timeout_at(deadline.max(Instant::now() + ATTEMPT_TIMEOUT), client);
        let client = client.await.context("cannot load CA certificates")???;
        let mut failure = None;
        loop {
            let start = Instant::now();
            let probe = Request::get(&self.health).header(CONNECTION, "close");
            let probe = client.request(probe.body(Body::empty())?);
            match timeout_at(deadline.min(start + ATTEMPT_TIMEOUT), probe).await {
                Ok(Ok(answer)) if answer.status().is_success() => return Ok(client),
                Ok(Ok(answer)) => failure = Some(anyhow!("status {}", answer.status())),
                Ok(Err(error)) => failure = Some(error.into()),
                Err(_) => {}
            }
            sleep_until(deadline.min(start + PROBE_INTERVAL)).await;
            if Instant::now() >= deadline {
                return Err(failure.unwrap_or_else(|| anyhow!("no answer")));
            }
        }
    }
}
