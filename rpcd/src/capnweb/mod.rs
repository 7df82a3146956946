//! The server side of Cap'n Web. Nothing here does I/O or knows what is served.

mod decode;
mod encode;
mod evaluate;
mod fields;
mod inbound;
mod outbound;
mod session;
#[cfg(test)]
mod tests;
mod value;

pub use decode::{decode_plain, replace_lone_surrogates};
pub use encode::encode_plain;
pub use fields::{Fields, FromValue};
pub use session::{Call, Session};
pub use value::{Error, Source, Value};

/// The number of a call, a pipe or an export.
pub type Id = i64;

pub const MAX_MESSAGE_BYTES: usize = 32 << 20;

/// Why a session cannot go on.
#[derive(Debug, thiserror::Error)]
pub enum Fatal {
    #[error("bad RPC message: {0}")]
    Malformed(#[from] serde_json::Error),
    #[error("no such export ID: {0}")]
    UnknownId(Id),
    #[error("export ID {0} was released more often than it was held")]
    OverReleased(Id),
    #[error("pipe {0} was named twice")]
    PipeNamedTwice(Id),
    #[error("over {} MiB of unread writes and unreleased results", session::MAX_HELD_BYTES >> 20)]
    Overloaded,
    #[error("RPC messages must be text")]
    NotText,
    #[error("the peer aborted: {0}")]
    Aborted(String),
}
