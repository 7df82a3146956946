//! A TCP connection inside a WebSocket. Binary messages carry its bytes, and an empty one ends a
//! direction.

use std::io;
use std::pin::pin;

use futures_util::{SinkExt, StreamExt};
use nix::libc::linger;
use nix::sys::socket::{setsockopt, sockopt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;

use super::socket::{Socket, close_patiently};

const PIECE_BYTES: usize = 128 << 10;

/// Unless both directions reach their end, `stream` is reset, so that a part never passes for the whole.
pub async fn join(socket: Socket, mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    reset_on_close(&stream, true)?;
    let (mut sink, mut messages) = socket.split();
    let (mut reader, mut writer) = stream.split();
    let carried: io::Result<()> = async {
        let mut send = pin!(async {
            let mut piece = Vec::with_capacity(PIECE_BYTES);
            loop {
                piece.clear();
                let length = reader.read_buf(&mut piece).await?;
                sink.send(Message::binary(piece.clone())).await.map_err(io::Error::other)?;
                if length == 0 {
                    return Ok(());
                }
            }
        });
        let mut receive = async || loop {
            match messages.next().await {
                Some(Ok(Message::Binary(data))) if data.is_empty() => {
                    return writer.shutdown().await;
                }
                Some(Ok(Message::Binary(data))) => writer.write_all(&data).await?,
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                _ => return Err(io::ErrorKind::ConnectionReset.into()),
            }
        };
        {
            let mut received = pin!(receive());
            tokio::select! {
                biased;
                sent = &mut send => return async { sent?; received.await }.await,
                received = &mut received => received?,
            }
        }
        // Only a close can still come.
        tokio::select! {
            biased;
            sent = send => sent,
            closed = receive() => closed.and(Err(io::ErrorKind::InvalidData.into())),
        }
    }
    .await;
    reset_on_close(&stream, carried.is_err())?;
    drop(stream);
    let socket = sink.reunite(messages).expect("they are halves of one socket");
    let code = if carried.is_ok() { CloseCode::Normal } else { CloseCode::Error };
    close_patiently(socket, None, code, "").await;
    carried
}

pub fn reset_on_close(stream: &TcpStream, reset: bool) -> io::Result<()> {
    Ok(setsockopt(stream, sockopt::Linger, &linger { l_onoff: reset.into(), l_linger: 0 })?)
}
