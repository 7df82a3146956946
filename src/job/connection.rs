//! The launcher's end of the job socket.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use supervisor::job_socket::ensure_own;

pub struct Connection(BufReader<UnixStream>);

#[derive(Deserialize)]
pub struct Reply {
    #[serde(rename = "type")]
    kind: String,
    payload: Box<RawValue>,
}

impl Reply {
    /// Fails with the daemon's message if the reply is an error.
    pub fn payload(&self) -> anyhow::Result<&RawValue> {
        if self.kind == "error" {
            let payload: Value = serde_json::from_str(self.payload.get())?;
            bail!("{}", payload["message"].as_str().unwrap_or("the request failed"));
        }
        Ok(&self.payload)
    }
}

impl Connection {
    /// `None` if no daemon of this user can be reached. Starting one tells why it cannot be done.
    pub fn open(socket: &Path) -> anyhow::Result<Option<Self>> {
        let Ok(stream) = UnixStream::connect(socket) else { return Ok(None) };
        // Requests hold commands and their secrets. gVisor names the asker as the peer.
        ensure_own(socket, socket.symlink_metadata()?.uid())?;
        ensure_own(socket, rustix::net::sockopt::socket_peercred(&stream)?.uid.as_raw())?;
        Ok(Some(Self(BufReader::with_capacity(64 << 10, stream))))
    }

    /// `None` if the daemon hung up instead.
    pub fn call(
        &mut self,
        message: &Value,
        patience: Option<Duration>,
    ) -> anyhow::Result<Option<Reply>> {
        let mut stream = self.0.get_ref();
        stream.set_read_timeout(patience)?;
        let mut line = String::new();
        let sent = stream.write_all(format!("{message}\n").as_bytes());
        match sent.and_then(|()| self.0.read_line(&mut line)) {
            Ok(_) if line.ends_with('\n') => Ok(Some(
                serde_json::from_str(&line).context("the daemon's answer is not understood")?,
            )),
            Ok(_) => Ok(None),
            Err(error) if is_hang_up(&error) => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                bail!(
                    "seed launcher timeout: no answer within {} ms",
                    patience.unwrap_or_default().as_millis()
                )
            }
            Err(error) => Err(error).context("cannot talk to the daemon"),
        }
    }

    pub fn await_close(&mut self) -> anyhow::Result<()> {
        match io::copy(&mut self.0, &mut io::sink()) {
            Err(error) if !is_hang_up(&error) => Err(error).context("the old daemon does not stop"),
            _ => Ok(()),
        }
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}
