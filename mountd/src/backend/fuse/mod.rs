//! The FUSE backend: a mount whose files the kernel caches, and that outlives this process.
//!
//! Each group imports only from those above it.

mod arena;
mod core_sharing;
mod liveness;

mod duty;
mod listing;
mod nodes;
mod parking;

mod attributes;
mod content;
mod filesystem;
mod replay;

mod convert;
mod notices;
mod readahead;
mod serving;
mod session;

mod requests;

mod effect;
mod mount;

mod announce;
mod backend;
mod refresh;

pub use self::mount::Mount;
