//! The ports that jobs listen on, and tunnels to them.

use std::num::NonZeroU16;
use std::time::Duration;

use axum::Json;
use axum::extract::{Path, Query, Request, State};
use axum::response::Response;
use ipc::ports::{ConnectPort, ListPorts, Listener, Unreachable};
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use utoipa::{IntoParams, ToSchema};

use super::attach::require_websocket;
use super::result::within;
use super::{Checked, Code, Problem, Result, Shared};
use crate::daemon::Daemon;
use crate::http::{tunnel, upgrade};

/// The kernel tells nobody of a new listener.
const POLL: Duration = Duration::from_millis(50);

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct PortList {
    /// Lowest first.
    pub ports: Vec<Port>,
}

#[derive(Debug, Serialize, Deserialize, ToSchema)]
pub struct Port {
    pub port: u16,
    /// What it is bound to, such as `127.0.0.1` or `::`.
    pub address: String,
    /// Of a process that listens, if one can be seen.
    pub pid: Option<u32>,
    pub name: Option<String>,
    /// The id of that process's job, if it has one.
    pub job: Option<String>,
}

impl From<Listener> for Port {
    fn from(Listener { address, pid, name, job }: Listener) -> Self {
        Self { port: address.port(), address: address.ip().to_string(), pid, name, job }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct PortPath {
    #[param(value_type = u16, minimum = 1, maximum = 65535)]
    port: NonZeroU16,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WaitQuery {
    /// Wait this long for a listener. Default: 0.
    #[param(format = "uint64")]
    wait_ms: Option<u64>,
}

/// List the TCP ports that the workspace user listens on
#[utoipa::path(get, path = "/api/ports", operation_id = "list_ports", responses(
    (status = 200, description = "The ports", body = PortList),
))]
pub async fn list(State(daemon): Shared) -> Result<Json<PortList>> {
    let listeners = daemon.jobs.ask(ListPorts { only: None, except: own_ports(&daemon) }).await?;
    Ok(Json(PortList { ports: listeners.into_iter().map(Port::from).collect() }))
}

/// Inspect a port, or wait for it
///
/// The answer is `not_found` if the workspace user does not listen on it in time.
#[utoipa::path(get, path = "/api/ports/{port}", operation_id = "get_port", params(PortPath, WaitQuery), responses(
    (status = 200, description = "Its first listener", body = Port),
))]
pub async fn wait(
    State(daemon): Shared,
    Checked(Path(PortPath { port })): Checked<Path<PortPath>>,
    Checked(Query(query)): Checked<Query<WaitQuery>>,
) -> Result<Json<Port>> {
    let call = ListPorts { only: Some(port.get()), except: own_ports(&daemon) };
    let look =
        || async { Ok::<_, Problem>(daemon.jobs.ask(call.clone()).await?.into_iter().next()) };
    let appears = async {
        loop {
            tokio::time::sleep(POLL).await;
            if let Some(listener) = look().await? {
                return Ok(listener);
            }
        }
    };
    let listener = match look().await? {
        None => within(query.wait_ms.or(Some(0)), appears).await?,
        found => found,
    };
    let nobody = || Problem::new(Code::NotFound, format_args!("no job listens on port {port}"));
    Ok(Json(listener.ok_or_else(nobody)?.into()))
}

/// Connect to a port
///
/// A WebSocket. Binary messages carry the bytes of one TCP connection, and an empty one ends its
/// direction. It reaches only ports that the workspace user listens on, over loopback.
#[utoipa::path(get, path = "/api/ports/{port}/connect", operation_id = "connect_port", params(PortPath), responses(
    (status = 101, description = "A WebSocket"),
))]
pub async fn connect(
    State(daemon): Shared,
    Checked(Path(PortPath { port })): Checked<Path<PortPath>>,
    request: Request,
) -> Result<Response> {
    require_websocket(&request)?;
    let port = port.get();
    if own_ports(&daemon).contains(&port) {
        return Err(Problem::new(Code::Forbidden, format_args!("port {port} is the daemon's own")));
    }
    let connected = daemon.jobs.ask(ConnectPort { port }).await?.map_err(|why| {
        let (code, cause) = match &why {
            Unreachable::NoListener => (Code::NotFound, "no job listens there on loopback"),
            Unreachable::Shared => (Code::Forbidden, "another user listens there too"),
            Unreachable::Failed(cause) => (Code::Busy, &**cause),
        };
        Problem::new(code, format_args!("cannot connect to port {port}: {cause}"))
    })?;
    let stream = connected.into_owned().map(std::net::TcpStream::from).and_then(|stream| {
        stream.set_nonblocking(true)?;
        TcpStream::from_std(stream)
    });
    let stream = stream.map_err(|error| Problem::new(Code::Internal, error))?;
    Ok(upgrade::accept(request, |socket| async {
        tunnel::join(socket, stream).await.ok();
    }))
}

fn own_ports(daemon: &Daemon) -> Vec<u16> {
    daemon.config.job_socket.iter().map(|socket| socket.sse_port).chain([daemon.port]).collect()
}
