//! Accepts connections, and keeps those of strangers from crowding out the host's.

mod connect;
mod gate;
mod metrics;
mod owner;
mod reports;
mod routes;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use nix::sys::socket::{setsockopt, sockopt};
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::AbortHandle;

use self::gate::{Admission, Gate};
use crate::daemon::Daemon;
use crate::http::KEEPALIVE;

/// Connections that have made no authorised request. One more closes the oldest.
const MAX_STRANGERS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// For a request's head, counted from the connection's start or its last response.
const HEAD_TIMEOUT: Duration = Duration::from_secs(60);
const ACCEPT_RETRY: Duration = Duration::from_millis(20);

struct Server {
    daemon: Arc<Daemon>,
    routes: TowerToHyperService<axum::Router>,
    /// By order of arrival.
    strangers: Mutex<BTreeMap<u64, AbortHandle>>,
}

pub async fn serve(listener: TcpListener, daemon: Arc<Daemon>) {
    let routes = TowerToHyperService::new(routes::router(daemon.clone()));
    let server = Arc::new(Server { daemon, routes, strangers: Mutex::default() });
    for number in 0.. {
        match listener.accept().await {
            Ok((stream, _)) => {
                if server.strangers.lock().len() >= MAX_STRANGERS {
                    server.evict_stranger();
                }
                let task = tokio::spawn(server.clone().converse(number, stream));
                server.strangers.lock().insert(number, task.abort_handle());
                // Lets each connection show its token before later ones can push it out.
                tokio::task::yield_now().await;
            }
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                server.evict_stranger();
                tokio::time::sleep(ACCEPT_RETRY).await;
            }
        }
    }
}

impl Server {
    fn evict_stranger(&self) {
        if let Some((_, oldest)) = self.strangers.lock().pop_first() {
            oldest.abort();
            self.daemon.counters.evicted_connections.add(1);
        }
    }

    async fn converse(self: Arc<Self>, number: u64, stream: TcpStream) {
        if let Err(error) = self.clone().answer_requests(number, stream).await {
            tracing::debug!("a connection failed: {error}");
        }
        self.strangers.lock().remove(&number);
    }

    async fn answer_requests(
        self: Arc<Self>,
        number: u64,
        stream: TcpStream,
    ) -> anyhow::Result<()> {
        stream.set_nodelay(true)?;
        // A peer that vanished would otherwise hold its jobs' output back for ever.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &(KEEPALIVE.as_secs() as u32))?;
        setsockopt(&stream, sockopt::TcpKeepInterval, &(KEEPALIVE.as_secs() as u32))?;
        let gate = Gate::new(stream.peer_addr()?, stream.local_addr()?);
        let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            let mut request = request.map(Body::new);
            self.daemon.counters.requests.add(1);
            let admission = gate.check(&self.daemon.config, &request);
            request.extensions_mut().insert(gate.caller());
            match admission {
                Ok(Admission::Trusted) => drop(self.strangers.lock().remove(&number)),
                Ok(Admission::Public) => {}
                Err(_) => self.daemon.counters.refused_requests.add(1),
            }
            let answer = admission.map(|_| self.routes.call(request));
            async move {
                match answer {
                    Ok(answer) => answer.await,
                    Err(refusal) => Ok::<_, Infallible>(*refusal),
                }
            }
        });
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT);
        builder.max_header_size(MAX_HEAD_BYTES).title_case_headers(true);
        Ok(builder.serve_connection(TokioIo::new(stream), service).with_upgrades().await?)
    }
}
