//! Calls to mountd. One that its death cuts short is made again, if that is safe.

use std::io;
use std::sync::Arc;

use ipc::AsyncChannel;
use ipc::link::{AsyncDialer, Dialer};
use ipc::workspace::{Error, ErrorKind, Reply, Request};
use serde::de::DeserializeOwned;

/// Few, because the call itself may be what kills mountd.
const MAX_ATTEMPTS: u32 = 4;

#[derive(Clone)]
pub struct Workspace(Arc<AsyncDialer>);

impl Workspace {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        Ok(Self(Arc::new(dialer.into_async()?)))
    }

    /// Makes a call, once.
    pub async fn call(&self, request: &Request) -> io::Result<AsyncChannel> {
        self.0.call(request).await
    }

    /// Makes a call that may be repeated, and reads its first answer.
    pub async fn open<T: DeserializeOwned>(&self, request: &Request) -> Reply<(T, AsyncChannel)> {
        let mut attempts = Attempts::default();
        loop {
            let answer = async {
                let mut channel = self.call(request).await?;
                Ok((channel.recv::<Reply<T>>().await?, channel))
            };
            match answer.await {
                Ok((reply, channel)) => return Ok((reply?, channel)),
                Err(error) => attempts.again_after(error)?,
            }
        }
    }

    pub async fn ask<T: DeserializeOwned>(&self, request: &Request) -> Reply<T> {
        Ok(self.open(request).await?.0)
    }
}

#[derive(Default)]
pub struct Attempts(u32);

impl Attempts {
    pub fn again_after(&mut self, error: io::Error) -> Reply<()> {
        self.0 += 1;
        if is_cut(&error) && self.0 < MAX_ATTEMPTS { Ok(()) } else { Err(lost(error)) }
    }
}

/// Whether the other process closed the call's channel, or died.
pub fn is_cut(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}

pub fn lost(error: io::Error) -> Error {
    let message = match is_cut(&error) {
        true => "mountd stopped during the call; try again".to_owned(),
        false => format!("cannot call mountd: {error}"),
    };
    Error { kind: ErrorKind::Failed, message, path: None }
}
