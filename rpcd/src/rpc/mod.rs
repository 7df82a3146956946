//! Runs a Cap'n Web session on a WebSocket.

mod defuse;
mod peer;
mod socket;

pub use peer::{Method, Peer, Reader, Root, Writer};
pub use socket::serve;
