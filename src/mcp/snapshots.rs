//! The tools for snapshots.

use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::Method;
use ipc::snapshots::{
    ChangeKind, Difference, JobChanges, LeftAlone, NodeKind, PathChange, Restored, Snapshot,
};
use rpcd::api::{Code, job_path};
use rpcd::dial::Body;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::tool::{ANSWER_BYTES, Answer, Effect, Session, Tool, escaped, fitting, parameter};
use crate::client::read_json;

/// In an answer that is about something else.
const NAMED_PATHS: usize = 30;

pub fn tools() -> Vec<Tool> {
    let tools = [
        Tool::new(
            "snapshot",
            Effect::Adds,
            "Record the workspace's files, to diff against or restore later. It is cheap: take one \
             before a series of edits.",
            take,
        ),
        Tool::new(
            "diff",
            Effect::Reads,
            "Show what changed since a snapshot, or what one job changed. Give 'from' or 'job'.",
            diff,
        ),
        Tool::new(
            "restore",
            Effect::Changes,
            "Put the workspace's files back as they were in a snapshot. All later changes go, and \
             the answer names a snapshot that brings them back.",
            restore,
        ),
        Tool::new(
            "undo",
            Effect::Changes,
            "Take back the changes that one exec made to the workspace's files, and keep later work \
             on other files. Nothing outside the workspace is undone.",
            undo,
        ),
    ];
    tools.map(|tool| tool.advising(advise)).into()
}

fn advise(code: Code) -> &'static str {
    match code {
        Code::NotFound => "Use a name or an id that snapshot or exec gave. Old ones may be gone.",
        Code::JobRunning => "Wait for it with job_output, or end it with job_kill.",
        Code::Conflict => "Nothing was changed. Use diff to see what is in the way.",
        _ => "",
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Take {
    /// One with a name is never dropped to make room.
    name: Option<String>,
}

async fn take(session: Arc<Session>, Take { name }: Take) -> Answer {
    let taken = session.client.post("/api/snapshots", &json!({"name": name})).await?;
    let Snapshot { id, name, .. } = read_json(taken).await?;
    Ok(format!("Took snapshot {}.", name.unwrap_or(id)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Diff {
    /// A snapshot.
    from: Option<String>,
    /// A later snapshot. Default: the workspace as it is.
    to: Option<String>,
    /// The id that exec gave.
    job: Option<String>,
    /// Only what is at or below these.
    #[serde(default)]
    paths: Vec<String>,
    /// List the changed paths, without their content.
    #[serde(default)]
    names_only: bool,
}

async fn diff(session: Arc<Session>, diff: Diff) -> Answer {
    let span = [("from", diff.from), ("to", diff.to), ("job", diff.job)];
    let query =
        span.map(|(name, value)| parameter(name, value)).concat() + &parameter("path", diff.paths);
    let query = query.trim_start_matches('&');
    if diff.names_only {
        let Difference { changes } =
            session.client.get(&format!("/api/diff/paths?{query}")).await?;
        return Ok(format!("Changed paths: {}\n{}", changes.len(), lines(&changes, changes.len())));
    }
    let mut answer =
        session.client.send(Method::GET, &format!("/api/diff?{query}"), Body::empty()).await?;
    let mut patch = Vec::new();
    while patch.len() <= ANSWER_BYTES
        && let Some(frame) = answer.frame().await
    {
        patch.extend_from_slice(&frame?.into_data().unwrap_or_default());
    }
    let text = String::from_utf8_lossy(&patch[..patch.len().min(ANSWER_BYTES)]);
    Ok(match patch.len() {
        0 => "No file differs.".to_owned(),
        1..=ANSWER_BYTES => text.into_owned(),
        _ => format!("{text}\n[the diff is cut here; use names_only, and then paths]"),
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Restore {
    /// Its name or id.
    snapshot: String,
    /// Only what is at or below these. Default: everything.
    paths: Option<Vec<String>>,
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
}

async fn restore(session: Arc<Session>, Restore { snapshot, paths, dry_run }: Restore) -> Answer {
    let path = format!("/api/snapshots/{}/restore", escaped(&snapshot));
    put_back(&session, &path, json!({"paths": paths, "dryRun": dry_run})).await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Undo {
    /// The id that exec gave.
    job: String,
    /// Go ahead although others ran or wrote beside it, whose changes of that time go too.
    #[serde(default)]
    force: bool,
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
}

async fn undo(session: Arc<Session>, Undo { job, force, dry_run }: Undo) -> Answer {
    let path = format!("{}/undo", job_path(&job));
    put_back(&session, &path, json!({"force": force, "dryRun": dry_run})).await
}

async fn put_back(session: &Session, path: &str, request: serde_json::Value) -> Answer {
    let Restored { changes, left_alone, undo_snapshot, .. } =
        read_json(session.client.post(path, &request).await?).await?;
    let (count, named) = (changes.len(), &changes[..changes.len().min(NAMED_PATHS)]);
    let mut text = match undo_snapshot {
        Some(id) => format!("To take this back, restore snapshot {id}. Changed paths: {count}\n"),
        None => format!("Nothing was changed. Paths that would be: {count}\n"),
    };
    text += &lines(named, count);
    if !left_alone.is_empty() {
        text += &format!("Paths left as they are: {}\n", left_alone.len());
    }
    for LeftAlone { path, reason } in left_alone.iter().take(NAMED_PATHS) {
        text += &format!("{path} {}\n", json!(reason));
    }
    Ok(text)
}

/// For the answer about a job's end.
pub fn describe(changes: &JobChanges) -> String {
    let JobChanges { not_undoable, count, paths, .. } = changes;
    let named = lines(&paths[..paths.len().min(NAMED_PATHS)], *count as usize);
    match (not_undoable, count) {
        (Some(why), _) => format!("It cannot be undone: {why}\n"),
        (None, 0) => String::new(),
        (None, _) => {
            format!("Changed paths, which diff shows and undo takes back: {count}\n{named}")
        }
    }
}

/// `changes` are the first of `total`.
fn lines(changes: &[PathChange], total: usize) -> String {
    let (text, shown) = fitting(changes.iter().map(|PathChange { path, change, kind, .. }| {
        let change = match change {
            ChangeKind::Added => "added",
            ChangeKind::Modified => "modified",
            ChangeKind::Deleted => "deleted",
        };
        format!("{change} {path}{}\n", if *kind == NodeKind::Dir { "/" } else { "" })
    }));
    if shown < total { format!("{text}[and {} more]\n", total - shown) } else { text }
}
