//! A stream of the paths that change.

use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::response::Response;
use axum::response::sse::Event;
use futures_util::{StreamExt, TryStreamExt, stream};
use ipc::call::Calling;
use ipc::workspace::{Changes, Reply, Watch};
use serde::Deserialize;
use serde_json::json;
use utoipa::IntoParams;

use super::{Checked, FileKind, Result, SentEvent, Shared, event_stream, resume_after};
use crate::workspace::{Attempts, Workspace};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ChangesQuery {
    /// Resume after this cursor; 0 gives every path. Default: only what changes from now on.
    #[param(format = "uint64")]
    after: Option<u64>,
}

/// Follow changes to files
///
/// Server-sent events named `changes`, with `{"cursor":n,"paths":[{"path":…,"kind":…}]}`. `kind` is
/// null for a deleted path. The first event comes at once and may have no paths. An event's id is
/// its cursor, and `Last-Event-ID` takes the place of `after`.
#[utoipa::path(get, path = "/api/changes", params(ChangesQuery), responses(
    (status = 200, description = "For as long as the client listens", body = SentEvent, content_type = "text/event-stream"),
))]
pub async fn changes(
    State(daemon): Shared,
    Checked(Query(query)): Checked<Query<ChangesQuery>>,
    headers: HeaderMap,
) -> Result<Response> {
    let after = resume_after(&headers, query.after)?;
    let (first, channel) = daemon.workspace.open(Watch { after }).await?;
    let watch = Watcher { workspace: daemon.workspace.clone(), channel, cursor: first.cursor };
    let later =
        stream::try_unfold(
            watch,
            |mut watch| async move { Ok(Some((watch.next().await?, watch))) },
        );
    Ok(event_stream(stream::iter([Ok(first)]).chain(later).map_ok(event)))
}

struct Watcher {
    workspace: Workspace,
    channel: Calling<Watch>,
    cursor: u64,
}

impl Watcher {
    async fn next(&mut self) -> Reply<Changes> {
        let changes = match self.channel.item().await {
            Ok(changes) => changes?,
            Err(error) => {
                Attempts::default().again_after(error)?;
                let again = Watch { after: Some(self.cursor) };
                let (changes, channel) = self.workspace.open(again).await?;
                self.channel = channel;
                changes
            }
        };
        self.cursor = changes.cursor;
        Ok(changes)
    }
}

fn event(changes: Changes) -> Event {
    let paths = changes.paths.into_iter();
    let paths = paths.map(|path| json!({"path": path.path, "kind": path.kind.map(FileKind::from)}));
    let data = json!({"cursor": changes.cursor, "paths": paths.collect::<Vec<_>>()});
    Event::default().id(changes.cursor.to_string()).event("changes").data(data.to_string())
}
