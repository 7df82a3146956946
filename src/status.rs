//! `computerd status` and `computerd health`.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use hyper::Method;
use indicatif::HumanBytes;
use ipc::worker::Role;
use rpcd::dial::Body;
use serde_json::{Value, json};

use crate::client::{Client, Target, printable};

/// Below the five seconds of the image's health check.
const PATIENCE: Duration = Duration::from_secs(4);

#[derive(Args)]
pub struct Health {
    #[command(flatten)]
    target: Target,
}

impl Health {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let client = self.target.anonymous_client()?;
        rpcd::block_on(promptly(client.send(Method::GET, "/health", Body::empty())))?;
        println!("ok");
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(Args)]
pub struct Status {
    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    target: Target,
}

impl Status {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let status = rpcd::block_on(gather(&self.target.client()?))?;
        let text = if self.json { format!("{status:#}\n") } else { table(&status) };
        std::io::stdout().write_all(text.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}

async fn promptly<T>(request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(PATIENCE, request).await.ok();
    answer.with_context(|| format!("no answer from the daemon within {PATIENCE:?}"))?
}

/// The daemon's info, and figures that are null while their worker does not answer.
async fn gather(client: &Client) -> anyhow::Result<Value> {
    let get = |path| promptly(client.get::<Value>(path));
    let mut status: serde_json::Map<_, _> = promptly(client.get("/__computerd/info")).await?;
    let (jobs, stats) = tokio::join!(get("/api/jobs"), get("/__computerd/stats"));
    let jobs = jobs.ok().and_then(|list| {
        let jobs = list["jobs"].as_array()?;
        let running = jobs.iter().filter(|job| job["state"] == "running").count();
        let left = jobs.iter().filter(|job| job["leftovers"].get(0).is_some()).count();
        Some(json!({"running": running, "ended": jobs.len() - running, "withLeftovers": left}))
    });
    status.insert("jobs".into(), jobs.into());
    let stats = stats.unwrap_or_default();
    status.insert("unsyncedChanges".into(), stats["unsynced_changes"].clone());
    let snapshots = stats.get("snapshots").map(|count| {
        json!({"count": count, "usedBytes": stats["snapshot_bytes"], "maxBytes": stats["snapshot_max_bytes"]})
    });
    status.insert("snapshots".into(), snapshots.into());
    Ok(status.into())
}

fn table(status: &Value) -> String {
    let (backend, jobs) = (&status["backend"], &status["jobs"]);
    let reason = backend.get("reason").map(|reason| format!(" ({})", show(reason)));
    let separation = match (status["privsep"] == true, status["commandsConfined"] == true) {
        (true, true) => "on",
        (true, false) => "on, but commands run as root",
        (false, _) => "off",
    };
    let mut counts = format!("{} running, {} ended", show(&jobs["running"]), show(&jobs["ended"]));
    if let Some(count @ 1..) = jobs["withLeftovers"].as_u64() {
        counts += &format!(", of which {count} left processes running");
    }
    let snapshots =
        match ["count", "usedBytes", "maxBytes"].map(|key| status["snapshots"][key].as_u64()) {
            [Some(count), Some(used), Some(most)] => {
                format!("{count}, using {} of {}", HumanBytes(used), HumanBytes(most))
            }
            _ => "?".to_owned(),
        };
    let facts = [
        ("version", show(&status["version"])),
        ("backend", show(&backend["kind"]) + &reason.unwrap_or_default()),
        ("mount", show(&status["mountPoint"])),
        ("port", show(&status["port"])),
        ("privsep", separation.to_owned()),
        ("jobs", counts),
        ("unsynced", show(&status["unsyncedChanges"])),
        ("snapshots", snapshots),
    ];
    let mut text = facts.map(|(name, value)| format!("{name:<9} {value}\n")).concat();
    text += "\nWORKER       PID     UID  RESTARTS  PROTECTIONS\n";
    for name in Role::ALL.map(Role::name) {
        let [pid, uid, restarts, protections] = ["pid", "uid", "restarts", "protections"]
            .map(|key| show(&status["workers"][name][key]));
        text += &format!("{name:<8} {pid:>7} {uid:>7} {restarts:>9}  {protections}\n");
    }
    text
}

fn show(value: &Value) -> String {
    match value {
        Value::Null => "?".to_owned(),
        Value::String(text) => printable(text),
        Value::Array(items) => items.iter().map(show).collect::<Vec<_>>().join(","),
        other => other.to_string(),
    }
}
