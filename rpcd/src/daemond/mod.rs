//! daemond's protocol: one JSON object a line on a Unix socket, and the same events over SSE.

mod connection;
mod events;
mod exec;
mod json;
mod methods;
mod snapshot;
mod sse;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use ipc::Channel;
use ipc::config::JobSocketConfig;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::Semaphore;

use self::events::Subscribers;
pub use self::json::parse_json;
use crate::jobs::Jobs;

const ACCEPT_RETRY: Duration = Duration::from_millis(20);
/// Any user can open these, and must not use up the descriptors. One more is closed at once.
const MAX_SSE_CONNECTIONS: usize = 128;

struct Server {
    config: JobSocketConfig,
    jobs: Jobs,
    subscribers: Subscribers,
    /// By job, until `command.stdin.closed` has been published.
    open_inputs: Mutex<HashMap<String, exec::OpenInput>>,
    /// Where to pass `stop` on. A daemon that also serves a workspace is not its callers' to stop.
    supervisor: Option<Channel>,
}

/// Serves in the background.
pub(crate) fn start(
    config: JobSocketConfig,
    jobs: Jobs,
    supervisor: Option<Channel>,
) -> io::Result<()> {
    let socket = std::os::unix::net::UnixListener::from(config.listener.clone().into_owned()?);
    let sse = std::net::TcpListener::from(config.sse_listener.clone().into_owned()?);
    socket.set_nonblocking(true)?;
    sse.set_nonblocking(true)?;
    let (socket, sse) = (UnixListener::from_std(socket)?, TcpListener::from_std(sse)?);
    let (subscribers, open_inputs) = Default::default();
    let server = Arc::new(Server { config, jobs, subscribers, open_inputs, supervisor });
    tokio::spawn(async move {
        if let Err(error) = exec::resume_publishing(&server).await {
            tracing::warn!("jobs that are already running will raise no events: {error}");
        }
        let sse_room = Arc::new(Semaphore::new(MAX_SSE_CONNECTIONS));
        loop {
            let accepted = tokio::select! {
                accepted = socket.accept() => {
                    accepted.map(|(stream, _)| drop(tokio::spawn(connection::serve(server.clone(), stream))))
                }
                accepted = sse.accept() => {
                    accepted.map(|(stream, _)| {
                        if let Ok(room) = sse_room.clone().try_acquire_owned() {
                            tokio::spawn(sse::serve(server.clone(), stream, room));
                        }
                    })
                }
            };
            if let Err(error) = accepted {
                tracing::debug!("cannot accept a job connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    });
    Ok(())
}

impl Server {
    fn is_token(&self, offered: &str) -> bool {
        offered.as_bytes().ct_eq(self.config.token.as_bytes()).into()
    }
}

fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

fn now_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
