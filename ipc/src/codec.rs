//! The one place that knows bincode, and how descriptors travel inside messages.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Above the largest outside message (32 MiB), which may become one frame.
pub const MAX_FRAME_BYTES: usize = 40 << 20;

/// A descriptor as a field of a message. The receiver gets its own copy.
#[derive(Clone, Debug)]
pub struct Fd(Arc<OwnedFd>);

impl Fd {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        Self(Arc::new(fd.into()))
    }

    /// Duplicates the descriptor only if this `Fd` has clones.
    pub fn into_owned(self) -> io::Result<OwnedFd> {
        Arc::try_unwrap(self.0).or_else(|shared| shared.try_clone())
    }
}

impl std::os::fd::AsFd for Fd {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

thread_local! {
    /// serde carries no context, so descriptors wait here while their message is coded.
    static IN_TRANSIT: RefCell<VecDeque<Fd>> = const { RefCell::new(VecDeque::new()) };
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        IN_TRANSIT.with_borrow_mut(|fds| fds.push_back(self.clone()));
        serializer.serialize_unit()
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <()>::deserialize(deserializer)?;
        IN_TRANSIT
            .with_borrow_mut(VecDeque::pop_front)
            .ok_or_else(|| D::Error::custom("the message came without its descriptor"))
    }
}

fn config() -> impl bincode::config::Config {
    // The limit counts decoded sizes, and an integer decodes to more than it takes on the wire.
    bincode::config::standard().with_limit::<{ 4 * MAX_FRAME_BYTES }>()
}

/// Appends `value` to `out` and returns the descriptors that it names.
pub fn encode<T: Serialize>(value: &T, out: &mut Vec<u8>) -> io::Result<VecDeque<Fd>> {
    let written = bincode::serde::encode_into_std_write(value, out, config());
    let fds = IN_TRANSIT.take();
    written.map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
    Ok(fds)
}

/// Decodes all of `bytes`, taking the descriptors that the value names from the front of `fds`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8], fds: &mut VecDeque<Fd>) -> io::Result<T> {
    IN_TRANSIT.set(std::mem::take(fds));
    let decoded = bincode::serde::decode_from_slice(bytes, config());
    *fds = IN_TRANSIT.take();
    match decoded {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok(_) => Err(io::Error::new(io::ErrorKind::InvalidData, "bytes after the message")),
        Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
    }
}
