//! The JSON routes that describe the daemon.

use std::time::{Duration, Instant};

use axum::response::Response;
use ipc::config::Backend;
use ipc::ignore::Matcher;
use ipc::workspace::{GetStats, GetWatermarks, MakeCheckpoint, Reply, Stats};
use serde_json::{Map, Value, json};

use crate::capnweb::encode_plain;
use crate::daemon::Daemon;

/// A host gives info two seconds, whether or not mountd is there to answer.
const PATIENCE: Duration = Duration::from_secs(1);

pub async fn watermarks(daemon: &Daemon) -> Reply<Response> {
    let marks = daemon.mountd.ask(GetWatermarks { settle: false }).await?;
    let mut body = Vec::new();
    encode_plain(&marks.into(), &mut body);
    Ok(crate::http::json(body))
}

pub async fn checkpoint(daemon: &Daemon) -> Reply<Response> {
    let start = Instant::now();
    let done = daemon.mountd.ask(MakeCheckpoint).await?;
    Ok(respond(json!({
        "walFrames": done.wal_frames,
        "sizeBytes": done.size_bytes,
        "durationMs": start.elapsed().as_millis() as u64,
    })))
}

pub async fn stats(daemon: &Daemon) -> Reply<Response> {
    let stats = daemon.mountd.ask(GetStats).await?;
    Ok(respond(json!(stats.figures)))
}

pub async fn prompt_stats(daemon: &Daemon) -> Option<Stats> {
    promptly(daemon.mountd.ask(GetStats)).await
}

/// `None` if the worker fails, or does not answer at once.
pub async fn promptly<T, E>(call: impl Future<Output = Result<T, E>>) -> Option<T> {
    tokio::time::timeout(PATIENCE, call).await.ok()?.ok()
}

pub async fn info(daemon: &Daemon) -> Response {
    let config = &daemon.config;
    let store = match &config.index_path {
        None => json!({"kind": "memory"}),
        Some(path) => {
            let ask = || async { prompt_stats(daemon).await.map(|s| s.fresh_index).ok_or(()) };
            let fresh = daemon.fresh_index.get_or_try_init(ask).await.ok();
            json!({"kind": "file", "path": path.to_string_lossy(), "fresh": fresh})
        }
    };
    let mut backend = json!({"kind": backend_name(config.backend)});
    if let Some(reason) = &config.fallback_reason {
        backend["reason"] = json!(reason);
    }
    let status = daemon.status.lock();
    let workers = status.workers.iter().map(|worker| {
        let facts = json!({
            "pid": worker.pid,
            "uid": worker.uid,
            "restarts": worker.restarts,
            "protections": worker.protections,
        });
        (worker.name.clone(), facts)
    });
    respond(json!({
        "backend": backend,
        "mountPoint": config.mount_point,
        "port": daemon.port,
        "ignore": ignore_block(daemon),
        "store": store,
        "version": env!("CARGO_PKG_VERSION"),
        "fuseActive": config.backend == Backend::Fuse,
        "privsep": status.privsep,
        "commandsConfined": status.commands_confined,
        "workers": workers.collect::<Map<_, _>>(),
    }))
}

pub fn backend_name(backend: Backend) -> &'static str {
    match backend {
        Backend::Fuse => "fuse",
        Backend::Shim => "shim",
        Backend::None => "none",
    }
}

fn ignore_block(daemon: &Daemon) -> Value {
    let patterns = &daemon.config.ignore;
    let matcher = Matcher::new(patterns).unwrap_or_default();
    let ineffective: Vec<_> = patterns.iter().filter(|p| matcher.is_ineffective(p)).collect();
    json!({
        "supported": true,
        "enabled": patterns.iter().any(|pattern| !pattern.starts_with('!')),
        // Ignored paths stay where they are.
        "root": daemon.config.mount_point,
        "patterns": patterns,
        "ineffectiveExclusions": ineffective,
        "fastPaths": {
            "passthrough": false,
            "passthroughReason": "ignored paths are served like all others",
            "writebackCache": false,
        },
    })
}

fn respond(body: Value) -> Response {
    crate::http::json(body.to_string())
}
