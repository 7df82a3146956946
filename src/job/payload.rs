//! From the launcher's arguments to a request.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use serde_json::{Value, json};

/// The key of a payload that names a job is also its request's type.
const JOB_KEYS: [&str; 5] = ["wait", "status", "kill", "stdin", "closeStdin"];
const DEFAULT_TIMEOUT_MS: f64 = 60_000.0;
/// On top of a job's own timeout: its grace before SIGKILL, and time for the answer.
const MARGIN_MS: f64 = 2000.0;

pub struct Request {
    pub id: String,
    pub kind: &'static str,
    pub payload: Value,
    /// How long to wait for the answer.
    pub patience: Option<Duration>,
}

impl Request {
    pub fn parse(mut words: Vec<String>) -> anyhow::Result<Self> {
        if let [word] = words.as_mut_slice() {
            if let Some(encoded) = word.strip_prefix("b64:") {
                let encoded: String = encoded.split_ascii_whitespace().collect();
                let bytes = STANDARD_PAD_INDIFFERENT
                    .decode(encoded)
                    .context("the payload is not base64")?;
                *word = String::from_utf8(bytes).context("the payload is not UTF-8")?;
            }
            if let Some(request) =
                rpcd::daemond::parse_json(word.as_bytes()).and_then(Self::from_payload)
            {
                return Ok(request);
            }
        }
        let (command, args) =
            words.split_first().context("a command or JSON payload is required")?;
        Ok(Self::new("exec", json!({ "command": command, "args": args })))
    }

    fn from_payload(mut payload: Value) -> Option<Self> {
        if payload["command"].is_string() {
            return Some(Self::new("exec", payload));
        }
        let kind = JOB_KEYS.into_iter().find(|key| payload[key].is_string())?;
        payload["jobId"] = payload[kind].clone();
        Some(Self::new(kind, payload))
    }

    fn new(kind: &'static str, payload: Value) -> Self {
        let id = match &payload["requestId"] {
            Value::String(id) if !id.is_empty() => id.clone(),
            Value::Number(id) => id.to_string(),
            _ => {
                let now = UNIX_EPOCH.elapsed().unwrap_or_default();
                format!(
                    "req-{}-{:x}{:05x}",
                    now.as_millis(),
                    std::process::id(),
                    now.subsec_nanos() % 1_000_000
                )
            }
        };
        let timeout_ms = payload["timeoutMs"].as_f64();
        let patience_ms = match kind {
            "wait" => timeout_ms.map(|ms| ms.max(0.0)),
            _ => Some(timeout_ms.unwrap_or(DEFAULT_TIMEOUT_MS).max(1000.0)),
        };
        let patience = patience_ms.map(|ms| Duration::from_millis((ms + MARGIN_MS) as u64));
        Self { id, kind, payload, patience }
    }
}
