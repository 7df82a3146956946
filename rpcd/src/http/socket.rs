//! The start and the end of a WebSocket.

use std::time::Duration;

use futures_util::SinkExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};

use crate::capnweb::MAX_MESSAGE_BYTES;

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// What fits in a close frame.
const MAX_REASON_BYTES: usize = 123;

pub async fn open(connection: Upgraded, role: Role) -> Socket {
    // The read buffer is zeroed before every read, so a large one slows small calls.
    let config = WebSocketConfig::default()
        .read_buffer_size(64 << 10)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    WebSocketStream::from_raw_socket(TokioIo::new(connection), role, Some(config)).await
}

/// Sends `last` and a close frame, then gives the peer a while to read them.
pub async fn close(socket: Socket, last: Option<Message>, code: CloseCode, reason: &str) {
    tokio::time::timeout(CLOSE_TIMEOUT, close_patiently(socket, last, code, reason)).await.ok();
}

/// Like [`close`], but waits for as long as the peer takes. Keepalive finds one that is dead.
pub async fn close_patiently(
    mut socket: Socket,
    last: Option<Message>,
    code: CloseCode,
    reason: &str,
) {
    let frame =
        CloseFrame { code, reason: reason[..reason.floor_char_boundary(MAX_REASON_BYTES)].into() };
    for message in last.into_iter().chain([Message::Close(Some(frame))]) {
        // Refused if the peer closed first. The flush then sends the answer to that.
        socket.feed(message).await.ok();
    }
    socket.flush().await.ok();
    // Closing with input unread would reset the connection, and lose what the peer has not read.
    let connection = socket.get_mut();
    if connection.shutdown().await.is_ok() {
        tokio::io::copy(connection, &mut tokio::io::sink()).await.ok();
    }
}
