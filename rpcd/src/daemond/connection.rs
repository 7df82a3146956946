//! One connection to the job socket: lines in, and replies and events out.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, BufWriter, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};

use super::events::{Outbound, Outbox, Queued};
use super::snapshot::Snapshot;
use super::{Server, json, methods, new_id, now_ms};
use crate::caller::Caller;

const MAX_LINE_BYTES: u64 = 32 << 20;
/// Requests that have not been answered. At the limit, the next waits to be read.
const MAX_REQUESTS: u32 = 1024;
const HANG_UP_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub enum Answer {
    Plain(&'static str, Value),
    Snapshot(Box<Snapshot>),
}

impl From<Snapshot> for Answer {
    fn from(snapshot: Snapshot) -> Self {
        Self::Snapshot(Box::new(snapshot))
    }
}

impl Answer {
    pub fn error(message: impl Into<String>) -> Self {
        Self::Plain("error", json!({ "message": message.into() }))
    }
}

pub struct Response {
    pub reply_to: Value,
    pub answer: Answer,
}

pub async fn serve(server: Arc<Server>, mut stream: UnixStream) {
    let (outbox, queue) = Outbox::new();
    let (reader, writer) = stream.split();
    let reading = read(&server, reader, &outbox);
    let writing = async {
        let _ = write(writer, queue).await;
        // Requests that were sent before the client left still count.
        std::future::pending::<()>().await
    };
    tokio::select! {
        _ = reading => {}
        () = writing => {}
        () = outbox.closed.cancelled() => {}
    }
    server.subscribers.close(&outbox);
}

async fn read(server: &Arc<Server>, reader: ReadHalf<'_>, outbox: &Outbox) -> anyhow::Result<()> {
    let turns = Arc::new(Semaphore::new(MAX_REQUESTS as usize));
    let peer = reader.as_ref().peer_cred()?;
    // gVisor names the asker as the peer.
    let is_known = peer.pid() != Some(std::process::id() as i32);
    let caller = if is_known { Caller::User(peer.uid()) } else { Caller::Local };
    let mut reader = BufReader::new(reader);
    let mut is_skipping = false;
    loop {
        let mut line = Vec::new();
        if (&mut reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut line).await? == 0 {
            break;
        }
        let is_overlong = line.len() as u64 > MAX_LINE_BYTES && !line.ends_with(b"\n");
        if std::mem::replace(&mut is_skipping, is_overlong) {
            continue;
        }
        let turn = turns.clone().acquire_owned().await?;
        if is_overlong {
            let answer = Answer::error(format!(
                "seed daemon: a request may have at most {MAX_LINE_BYTES} bytes"
            ));
            outbox.respond(Response { reply_to: Value::Null, answer }, turn);
        } else if let Some(request @ Value::Object(_)) = json::parse_json(&line) {
            // Tasks start in this order, and closing the connection does not undo them.
            let (server, caller, outbox) = (server.clone(), caller.clone(), outbox.clone());
            tokio::spawn(async move {
                outbox.respond(methods::call(&server, &caller, request, &outbox).await, turn)
            });
        }
    }

    // A client such as `nc` closes its own direction first, and still wants its answers.
    let answered = async {
        let _all = turns.acquire_many(MAX_REQUESTS).await;
        if server.subscribers.has(outbox) {
            std::future::pending::<()>().await;
        }
    };
    let hung_up = async {
        while !reader.get_ref().ready(Interest::WRITABLE).await?.is_write_closed() {
            tokio::time::sleep(HANG_UP_CHECK_INTERVAL).await;
        }
        Ok(())
    };
    tokio::select! {
        () = answered => Ok(()),
        result = hung_up => result,
    }
}

async fn write(
    writer: WriteHalf<'_>,
    mut queue: mpsc::UnboundedReceiver<Queued>,
) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(16 << 10, writer);
    while let Some((outbound, _room)) = queue.recv().await {
        let mut head = json!({ "id": new_id(), "ts": now_ms(), "type": "event" });
        if let Outbound::Response(response) = &outbound {
            head["replyTo"] = response.reply_to.clone();
            head["type"] = match &response.answer {
                Answer::Plain(kind, _) => *kind,
                Answer::Snapshot(_) => "exec_result",
            }
            .into();
        }
        out.write_all(&json::encode_open(&head)).await?;
        out.write_all(br#","payload":"#).await?;
        match outbound {
            Outbound::Event(event) => out.write_all(&event).await?,
            Outbound::Response(response) => match response.answer {
                Answer::Plain(_, payload) => out.write_all(&json::encode(&payload)).await?,
                Answer::Snapshot(snapshot) => snapshot.write(&mut out).await?,
            },
        }
        out.write_all(b"}\n").await?;
        if queue.is_empty() {
            out.flush().await?;
        }
    }
    Ok(())
}
