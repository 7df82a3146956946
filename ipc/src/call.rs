//! Gives a call's messages their types, on both sides of its channel.
//!
//! The caller sends the request. The other side sends one reply, and then any number of items.
//! An error may take the place of either, and is the last message. The caller may send inputs at
//! any time.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::channel::{AsyncChannel, Channel};

pub trait Message: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Message for T {}

pub trait Call: Into<Self::Request> {
    /// All the calls that one worker answers.
    type Request: Message;
    type Error: Message;
    type Reply: Message;
    type Item: Message;
    type Input: Message;
}

/// The item or input of a call that has none.
#[derive(Debug, Serialize, Deserialize)]
pub enum Never {}

/// Declares a worker's calls: an enum with a variant for each, and their [`Call`] implementations.
#[macro_export]
macro_rules! calls {
    (
        $(#[$attribute:meta])*
        pub enum $request:ident fails with $error:ty {
            $($call:ident -> $reply:ty $(, items $item:ty)? $(, inputs $input:ty)?;)*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        pub enum $request {
            $($call($call),)*
        }
        $(
            impl From<$call> for $request {
                fn from(call: $call) -> Self {
                    Self::$call(call)
                }
            }

            impl $crate::call::Call for $call {
                type Request = $request;
                type Error = $error;
                type Reply = $reply;
                type Item = $crate::calls!(@or_never $($item)?);
                type Input = $crate::calls!(@or_never $($input)?);
            }
        )*
    };
    (@or_never) => { $crate::call::Never };
    (@or_never $given:ty) => { $given };
}

/// The answering side, before its reply.
pub struct Responder<'a, C>(&'a mut Channel, PhantomData<fn(C)>);

impl<'a, C: Call> Responder<'a, C> {
    /// `call` is what came on `channel`.
    pub fn to(_call: &C, channel: &'a mut Channel) -> Self {
        Self(channel, PhantomData)
    }

    pub fn input(&mut self) -> io::Result<C::Input> {
        self.0.recv()
    }

    pub fn reply(self, reply: &C::Reply) -> io::Result<Items<'a, C>> {
        self.0.send(&Ok::<_, C::Error>(reply))?;
        Ok(Items(self.0, PhantomData))
    }
}

/// The answering side, after its reply.
pub struct Items<'a, C>(&'a mut Channel, PhantomData<fn(C)>);

impl<C: Call> Items<'_, C> {
    pub fn send(&self, item: &C::Item) -> io::Result<()> {
        self.0.send(&Ok::<_, C::Error>(item))
    }

    pub fn input(&mut self) -> io::Result<C::Input> {
        self.0.recv()
    }
}

impl<C> AsFd for Responder<'_, C> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl<C> AsFd for Items<'_, C> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Ends any call with an error, at any point, even before its request has been read.
pub fn refuse<E: Message>(channel: &Channel, error: &E) -> io::Result<()> {
    channel.send(&Err::<Never, _>(error))
}

/// The calling side. The outer result of each method is the channel's, and the inner the worker's.
pub struct Calling<C>(AsyncChannel, PhantomData<fn(C)>);

impl<C: Call> Calling<C> {
    /// A `C` has been sent on `channel`.
    pub fn new(channel: AsyncChannel) -> Self {
        Self(channel, PhantomData)
    }

    pub async fn send(&self, input: &C::Input) -> io::Result<()> {
        self.0.send(input).await
    }

    /// Cancel-safe.
    pub async fn reply(&mut self) -> io::Result<Result<C::Reply, C::Error>> {
        self.0.recv().await
    }

    /// Cancel-safe.
    pub async fn item(&mut self) -> io::Result<Result<C::Item, C::Error>> {
        self.0.recv().await
    }
}

impl<C> AsFd for Calling<C> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
