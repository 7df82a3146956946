//! Sync with the host: `rules` decides, and `fetch` and `push` carry that out on the store.

mod endpoint;
pub mod fetch;
pub mod push;
mod rules;
mod wire;

pub use self::endpoint::Endpoint;
