//! Outgoing HTTP and WebSocket connections, for `/connect` and for the command line.

use std::time::Duration;

use anyhow::{Context, ensure};
pub use axum::body::Body;
use axum::http::header::{AUTHORIZATION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY};
use axum::http::request::Builder;
use axum::http::uri::Scheme;
use axum::http::{Request, StatusCode, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use rustls::{ClientConfig, RootCertStore};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

pub use super::socket::Socket;
use super::{KEEPALIVE, header, socket};

pub type Client = hyper_util::client::legacy::Client<HttpsConnector<HttpConnector>, Body>;
pub type Answer = hyper::Response<hyper::body::Incoming>;

/// Shorter than the limit on a whole dial, so that the log tells this stage from the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(8);

/// For URLs with the scheme of `like`. Only TLS pays for reading the system's certificates.
pub fn client(like: &Uri) -> anyhow::Result<Client> {
    #[allow(deprecated, reason = "the alternative adds post-quantum key exchange and a C library")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = HttpsConnectorBuilder::new();
    let tls = if like.scheme() == Some(&Scheme::HTTPS) {
        tls.with_provider_and_native_roots(provider).context("cannot load CA certificates")?
    } else {
        let config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(RootCertStore::empty());
        tls.with_tls_config(config.with_no_client_auth())
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let connector = tls.https_or_http().enable_http1().wrap_connector(tcp);
    let mut builder = hyper_util::client::legacy::Client::builder(TokioExecutor::new());
    Ok(builder.http1_title_case_headers(true).build(connector))
}

pub fn request(uri: Uri, secret: Option<&str>) -> Builder {
    match secret {
        Some(secret) => Request::get(uri).header(AUTHORIZATION, format!("Bearer {secret}")),
        None => Request::get(uri),
    }
}

/// The socket, or the answer that refused the upgrade.
pub async fn websocket(
    client: &Client,
    request: Builder,
) -> anyhow::Result<Result<Socket, Answer>> {
    let mut request = request.body(Body::empty())?;
    let handshake = request.uri().into_client_request()?.into_parts().0.headers;
    let expected = derive_accept_key(handshake[SEC_WEBSOCKET_KEY].as_bytes());
    request.headers_mut().extend(handshake);
    // Sent by hyper, as tungstenite would not wait for the body of a refusal.
    let answer = client.request(request).await?;
    if answer.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Err(answer));
    }
    let accept = header(answer.headers(), SEC_WEBSOCKET_ACCEPT);
    ensure!(accept == expected, "the upgrade's answer has the wrong key");
    Ok(Ok(socket::open(hyper::upgrade::on(answer).await?, Role::Client).await))
}
