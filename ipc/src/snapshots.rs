//! Calls to mountd about snapshots, and their results, which are also the HTTP API's JSON.
//!
//! A snapshot is named by its id or its name. A result of any length comes as [`Piece`]s.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::workspace::{ByteRange, Error};

/// Some of a text, or `None` at its end.
pub type Piece = Option<Bytes>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TakeSnapshot {
    pub name: Option<String>,
    pub caller: String,
}

/// The text is a [`SnapshotList`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListSnapshots;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeleteSnapshot {
    pub snapshot: String,
    pub caller: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadSnapshotFile {
    pub snapshot: String,
    pub path: String,
    pub range: ByteRange,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Compare {
    pub span: Span,
    /// Only what is at or below these, unless there are none.
    pub paths: Vec<String>,
    pub form: Form,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Span {
    /// Without `to`, up to the workspace as it is.
    Between {
        from: String,
        to: Option<String>,
    },
    Job(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Form {
    Patch,
    /// A [`Difference`].
    Paths,
    PathsAndLines,
}

/// The text is a [`Restored`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Restore {
    pub goal: Goal,
    pub dry_run: bool,
    pub caller: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Goal {
    Snapshot { snapshot: String, paths: Vec<String> },
    Undo { job: String, force: bool },
}

crate::calls! {
    /// From keepers, on a link of their own, which gives them no other hold on the workspace.
    pub enum RunRequest fails with Error {
        BeginRun -> ();
        CancelRun -> ();
        EndRun -> JobChanges;
    }
}

/// One run of a job. Calls about it may be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub job: String,
    /// Tells it from other runs with the same id.
    pub token: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BeginRun(pub Run);

/// The job was refused after all.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CancelRun(pub Run);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndRun {
    pub run: Run,
    /// The jobs that ran beside it, as they are to be named. A repeat may add some.
    pub others: Vec<String>,
    /// The daemon is stopping, so execd has gone.
    pub is_stopping: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Snapshot {
    /// A number, which is never used again.
    pub id: String,
    pub name: Option<String>,
    /// Since the Unix epoch.
    pub taken_at_ms: i64,
    pub occasion: Occasion,
    /// The job at whose start or end it was taken.
    pub job: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Occasion {
    Request,
    JobStart,
    JobEnd,
    /// Just before a restore or an undo.
    Restore,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotList {
    /// Oldest first.
    pub snapshots: Vec<Snapshot>,
    pub used_bytes: u64,
    pub max_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct PathChange {
    pub path: String,
    pub change: ChangeKind,
    /// What it is now, or what it was if it is deleted.
    pub kind: NodeKind,
    /// Only if they were asked for, and it is text.
    pub lines: Option<LineCounts>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    Added,
    Modified,
    Deleted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum NodeKind {
    File,
    Dir,
    Symlink,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LineCounts {
    pub added: u64,
    pub removed: u64,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Difference {
    /// By path.
    pub changes: Vec<PathChange>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Restored {
    /// What was done to the workspace, or in a dry run what would be.
    pub changes: Vec<PathChange>,
    pub left_alone: Vec<LeftAlone>,
    /// What matches these patterns of `MOUNT_IGNORE` was left alone too.
    pub ignored: Vec<String>,
    /// Restoring this snapshot takes it all back. Null in a dry run.
    pub undo_snapshot: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct LeftAlone {
    pub path: String,
    pub reason: Obstacle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    /// A directory with a `CACHEDIR.TAG`.
    Cache,
    /// Sync cannot carry it, so no snapshot has it.
    NotCaptured,
    /// A directory that holds something which stays.
    NotEmpty,
    /// What is above it is not a directory.
    NoParent,
    /// It changed during the restore, or may not be removed.
    InUse,
}

/// What an undoable job did to the workspace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct JobChanges {
    /// Why it cannot be undone. The other fields are then empty.
    pub not_undoable: Option<String>,
    /// The snapshot at its start.
    pub before: Option<String>,
    /// The snapshot at its end.
    pub after: Option<String>,
    /// How many paths changed.
    pub count: u64,
    /// The first of them, up to 100. `/api/diff/paths` has all.
    pub paths: Vec<PathChange>,
    /// Who else may have written meanwhile. With any, an undo needs `force`.
    pub overlaps: Vec<String>,
}
