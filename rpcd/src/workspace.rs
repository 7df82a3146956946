//! Calls to mountd. One that its death cuts short is made again, if that is safe.

use std::io;
use std::sync::Arc;

use ipc::call::{Call, Calling};
use ipc::link::{AsyncDialer, Dialer};
use ipc::workspace::{Error, ErrorKind, Reply, Request};

/// Few, because the call itself may be what kills mountd.
const MAX_ATTEMPTS: u32 = 4;

pub trait MountdCall: Call<Request = Request, Error = Error> {}
impl<C: Call<Request = Request, Error = Error>> MountdCall for C {}

#[derive(Clone)]
pub struct Workspace(Arc<AsyncDialer>);

impl Workspace {
    pub fn new(dialer: Dialer) -> io::Result<Self> {
        Ok(Self(Arc::new(dialer.into_async()?)))
    }

    /// Makes a call, once.
    pub async fn call<C: MountdCall>(&self, call: C) -> io::Result<Calling<C>> {
        self.0.call(&call.into()).await.map(Calling::new)
    }

    /// Makes a call that may be repeated, and reads its reply.
    pub async fn open<C: MountdCall>(&self, call: C) -> Reply<(C::Reply, Calling<C>)> {
        let (request, mut attempts) = (call.into(), Attempts::default());
        loop {
            let answer = async {
                let mut calling = Calling::<C>::new(self.0.call(&request).await?);
                Ok((calling.reply().await?, calling))
            };
            match answer.await {
                Ok((reply, calling)) => return Ok((reply?, calling)),
                Err(error) => attempts.again_after(error)?,
            }
        }
    }

    pub async fn ask<C: MountdCall>(&self, call: C) -> Reply<C::Reply> {
        Ok(self.open(call).await?.0)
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
