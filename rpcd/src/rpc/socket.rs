//! Moves messages between a WebSocket and its session.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_util::{SinkExt, StreamExt};
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::Frame;
use tokio_tungstenite::tungstenite::protocol::frame::coding::{CloseCode, Data, OpCode};
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error, Message};

use super::Peer;
use crate::caller::Caller;
use crate::capnweb::{Fatal, MAX_MESSAGE_BYTES, Session};
use crate::daemon::Daemon;

pub type Socket = WebSocketStream<TokioIo<Upgraded>>;

/// How much is read before calls and streams get to run.
const TURN_BYTES: usize = 64 << 10;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
const ABORTED: CloseCode = CloseCode::Iana(3000);

pub async fn open(connection: Upgraded, role: Role) -> Socket {
    // The read buffer is zeroed before every read, so a large one slows small calls.
    let config = WebSocketConfig::default()
        .read_buffer_size(64 << 10)
        .max_message_size(Some(MAX_MESSAGE_BYTES))
        .max_frame_size(Some(MAX_MESSAGE_BYTES));
    WebSocketStream::from_raw_socket(TokioIo::new(connection), role, Some(config)).await
}

enum Ending {
    Closed,
    Replaced,
    Silent,
    Broken(Error),
    Fatal(Fatal),
}

/// Serves until the peer leaves or `replaced` completes.
pub async fn serve(daemon: Arc<Daemon>, caller: Caller, mut socket: Socket, replaced: impl Future) {
    let peer = Peer::new(daemon.clone(), caller);
    daemon.counters.sessions_opened.add(1);
    let ending = tokio::select! {
        biased;
        _ = replaced => Ending::Replaced,
        () = peer.presence().lost() => Ending::Silent,
        ending = poll_fn(|context| exchange(&peer, &mut socket, context)) => ending,
    };
    peer.session().close();
    drop(peer);
    daemon.counters.sessions_closed.add(1);
    let (code, reason, last) = match ending {
        Ending::Closed | Ending::Fatal(Fatal::Aborted(_)) => {
            (CloseCode::Normal, String::new(), None)
        }
        Ending::Replaced => (CloseCode::Normal, "replaced by new /connect".to_owned(), None),
        Ending::Silent => (CloseCode::Away, "no answer to a ping".to_owned(), None),
        Ending::Fatal(fatal) => (ABORTED, fatal.to_string(), Some(Session::abort_message(&fatal))),
        Ending::Broken(Error::Capacity(_)) => {
            (CloseCode::Size, format!("a message is over {MAX_MESSAGE_BYTES} bytes"), None)
        }
        Ending::Broken(error @ Error::Utf8(_)) => (CloseCode::Invalid, error.to_string(), None),
        Ending::Broken(error) => (CloseCode::Protocol, error.to_string(), None),
    };
    match code {
        // Hosts often leave without a closing handshake.
        CloseCode::Normal | CloseCode::Protocol => tracing::debug!("a session ended: {reason:?}"),
        _ => tracing::warn!("ended a session: {:?}", cut(&reason, 300)),
    }
    close(socket, last.map(text), code, &reason).await;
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
    let frame = CloseFrame { code, reason: cut(reason, 123).into() };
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

fn exchange(peer: &Peer, socket: &mut Socket, context: &mut Context<'_>) -> Poll<Ending> {
    let mut session = peer.session();
    session.on_change(None);
    let counters = &peer.daemon().counters;
    let mut read = 0;
    let mut input_left = true;
    loop {
        std::iter::from_fn(|| session.next_call()).for_each(|call| peer.spawn(call));
        if !input_left || read >= TURN_BYTES || !session.wants_input() {
            break;
        }
        match socket.poll_next_unpin(context) {
            Poll::Pending => input_left = false,
            Poll::Ready(Some(Ok(Message::Text(message)))) => {
                read += message.len();
                peer.presence().heard.store(true, Relaxed);
                counters.received_bytes.add(message.len());
                if let Err(fatal) = session.receive(&message) {
                    return Poll::Ready(Ending::Fatal(fatal));
                }
            }
            Poll::Ready(Some(Ok(Message::Binary(_)))) => {
                return Poll::Ready(Ending::Fatal(Fatal::NotText));
            }
            Poll::Ready(Some(Ok(Message::Close(_))) | None) => return Poll::Ready(Ending::Closed),
            Poll::Ready(Some(Ok(Message::Pong(_)))) => {
                read = TURN_BYTES;
                peer.presence().confirm();
            }
            // Answers to pings pile up unless this side waits for them to go.
            Poll::Ready(Some(Ok(_))) => {
                read = TURN_BYTES;
                input_left = socket.poll_flush_unpin(context).is_ready();
            }
            Poll::Ready(Some(Err(error))) => return Poll::Ready(Ending::Broken(error)),
        }
    }
    if session.is_behind() {
        // The answer to a ping may be among what is left unread.
        peer.presence().heard.store(true, Relaxed);
    }
    let mut send = || loop {
        ready!(socket.poll_ready_unpin(context))?;
        if peer.presence().ping_due.swap(false, Relaxed) {
            socket.start_send_unpin(Message::Ping(<_>::default()))?;
            continue;
        }
        let Some(message) = session.next_message() else {
            return socket.poll_flush_unpin(context);
        };
        counters.sent_bytes.add(message.len());
        socket.start_send_unpin(text(message))?;
    };
    if let Poll::Ready(Err(error)) = send() {
        return Poll::Ready(Ending::Broken(error));
    }
    if input_left && session.wants_input() {
        context.waker().wake_by_ref();
    }
    session.on_change(Some(context.waker()));
    Poll::Pending
}

/// As a bare frame, which spares a scan for valid UTF-8.
fn text(message: Vec<u8>) -> Message {
    Message::Frame(Frame::message(message, OpCode::Data(Data::Text), true))
}

fn cut(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}
