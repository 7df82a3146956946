//! The server's half of the WebSocket handshake.

use axum::extract::Request;
use axum::http::header::{
    CONNECTION, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use axum::http::{HeaderMap, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::routes::not_allowed;
use super::{header, text};
use crate::rpc::{self, Socket};

pub fn is_requested(headers: &HeaderMap) -> bool {
    let values = headers.get_all(CONNECTION).into_iter().filter_map(|value| value.to_str().ok());
    let mut options = values.flat_map(|value| value.split(','));
    headers.contains_key(UPGRADE) && options.any(|o| o.trim().eq_ignore_ascii_case("upgrade"))
}

/// Other offers, such as `h2c`, are ignored.
pub fn is_websocket(headers: &HeaderMap) -> bool {
    is_requested(headers) && header(headers, UPGRADE).eq_ignore_ascii_case("websocket")
}

/// Answers the request. If that is a 101, `serve` gets the socket.
pub fn accept<F>(request: Request, serve: impl FnOnce(Socket) -> F + Send + 'static) -> Response
where
    F: Future<Output = ()> + Send,
{
    let headers = request.headers();
    let supported = [(SEC_WEBSOCKET_VERSION, "13, 8")];
    let version = header(headers, SEC_WEBSOCKET_VERSION).parse::<u64>().ok();
    match version.filter(|_| headers.get_all(SEC_WEBSOCKET_VERSION).iter().count() == 1) {
        Some(13 | 8) => {}
        Some(_) => {
            let answer = text(StatusCode::UPGRADE_REQUIRED, "unsupported Sec-WebSocket-Version");
            return (supported, answer).into_response();
        }
        None => {
            let answer = text(StatusCode::BAD_REQUEST, "Sec-WebSocket-Version must be one number");
            return (supported, answer).into_response();
        }
    }
    if request.method() != Method::GET {
        return not_allowed("GET");
    }
    if !is_websocket(headers) {
        return text(StatusCode::BAD_REQUEST, "Upgrade must be websocket");
    }
    let key = header(headers, SEC_WEBSOCKET_KEY);
    if !STANDARD.decode(key).is_ok_and(|nonce| nonce.len() == 16) {
        return text(StatusCode::BAD_REQUEST, "Sec-WebSocket-Key must be 16 bytes in base64");
    }
    let accept = [(SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()))];
    tokio::spawn(async move {
        if let Ok(connection) = hyper::upgrade::on(request).await {
            serve(rpc::open(connection, Role::Server).await).await;
        }
    });
    let upgrade = [(CONNECTION, "Upgrade"), (UPGRADE, "websocket")];
    (StatusCode::SWITCHING_PROTOCOLS, upgrade, accept).into_response()
}
