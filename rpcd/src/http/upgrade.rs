//! The server's half of the WebSocket handshake.

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONNECTION, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_VERSION, UPGRADE};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio_tungstenite::tungstenite::Error;
use tokio_tungstenite::tungstenite::error::ProtocolError;
use tokio_tungstenite::tungstenite::handshake::server::create_response_with_body;
use tokio_tungstenite::tungstenite::protocol::Role;

use super::socket::{self, Socket};
use super::{header, not_allowed, text};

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
pub fn accept<F>(mut request: Request, serve: impl FnOnce(Socket) -> F + Send + 'static) -> Response
where
    F: Future<Output = ()> + Send,
{
    let headers = request.headers();
    let supported = [(SEC_WEBSOCKET_VERSION, "13, 8")];
    let version = header(headers, SEC_WEBSOCKET_VERSION).parse::<u64>().ok();
    match version.filter(|_| headers.get_all(SEC_WEBSOCKET_VERSION).iter().count() == 1) {
        // Their frames are the same, and the library knows only 13.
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
    request.headers_mut().insert(SEC_WEBSOCKET_VERSION, HeaderValue::from(13));
    let answer = match create_response_with_body(&request, Body::empty) {
        Ok(answer) => answer,
        Err(Error::Protocol(ProtocolError::WrongHttpMethod)) => return not_allowed("GET"),
        Err(error) => return text(StatusCode::BAD_REQUEST, error),
    };
    let key = STANDARD.decode(header(request.headers(), SEC_WEBSOCKET_KEY));
    if !key.is_ok_and(|nonce| nonce.len() == 16) {
        return text(StatusCode::BAD_REQUEST, "Sec-WebSocket-Key must be 16 bytes in base64");
    }
    tokio::spawn(async move {
        // The request's extensions last as long as the socket.
        if let Ok(connection) = hyper::upgrade::on(&mut request).await {
            serve(socket::open(connection, Role::Server).await).await;
        }
    });
    answer
}
