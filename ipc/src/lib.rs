//! What computerd's processes share: messages, links and confinement.

pub mod allocator;
pub mod batch;
pub mod beneath;
pub mod burst;
pub mod call;
pub mod channel;
pub mod codec;
pub mod config;
pub mod confine;
pub mod control;
pub mod frame;
pub mod ignore;
pub mod jobs;
pub mod link;
pub mod log;
pub mod own_user;
pub mod ports;
mod role;
pub mod seccomp;
pub mod snapshots;
pub mod sockets;
pub mod units;
pub mod witness;
pub mod worker;
pub mod workspace;

pub use channel::{AsyncChannel, Channel};
pub use codec::Fd;
