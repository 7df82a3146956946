//! `/__computerd/metrics`, in Prometheus' text format.

use std::fmt::Display;

use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};

use super::job_metrics;
use super::reports::{backend_name, prompt_stats, promptly};
use crate::daemon::Daemon;

pub async fn metrics(daemon: &Daemon) -> Response {
    let (stats, jobs) =
        tokio::join!(prompt_stats(daemon), promptly(job_metrics::lines(&daemon.jobs)));
    let mut page = Page::default();
    let (version, backend) = (env!("CARGO_PKG_VERSION"), backend_name(daemon.config.backend));
    page.family("info", [(format!(r#"version="{version}",backend="{backend}""#), 1)]);
    let status = daemon.status.lock();
    let restarts = status.workers.iter().map(|w| (worker(&w.name), u64::from(w.restarts)));
    page.family("worker_restarts_total", restarts);
    let responding = [("mountd", stats.is_some()), ("execd", jobs.is_some())];
    page.family(
        "responding",
        responding.map(|(name, answered)| (worker(name), u8::from(answered))),
    );

    page.0 += &jobs.unwrap_or_default();
    for (name, figure) in stats.into_iter().flat_map(|stats| stats.figures) {
        page.family(&name, [(worker("mountd"), figure)]);
    }

    let counters = &daemon.counters;
    for (name, figure) in [
        ("http_requests_total", counters.requests.get()),
        ("http_refused_requests_total", counters.refused_requests.get()),
        ("http_failed_requests_total", counters.failed_requests.get()),
        ("http_evicted_connections_total", counters.evicted_connections.get()),
        ("rpc_sessions", counters.sessions_opened.get() - counters.sessions_closed.get()),
        ("rpc_calls_total", counters.calls.get()),
        ("rpc_failed_calls_total", counters.failed_calls.get()),
        ("rpc_received_bytes_total", counters.received_bytes.get()),
        ("rpc_sent_bytes_total", counters.sent_bytes.get()),
    ] {
        page.family(name, [(worker("rpcd"), figure)]);
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], page.0).into_response()
}

fn worker(name: &str) -> String {
    format!(r#"worker="{name}""#)
}

#[derive(Default)]
struct Page(String);

impl Page {
    fn family(&mut self, name: &str, samples: impl IntoIterator<Item = (String, impl Display)>) {
        let name = name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_");
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.0 += &format!("# TYPE computerd_{name} {kind}\n");
        for (labels, figure) in samples {
            self.0 += &format!("computerd_{name}{{{labels}}} {figure}\n");
        }
    }
}
