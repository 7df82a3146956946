//! Sync with the host: what it pushes, and what it fetches.

mod apply;
mod fetch;
mod left_out;
mod objects;
mod offer;
mod plan;
mod push;
#[cfg(test)]
#[allow(unused)]
mod rules;
mod sessions;
mod settle;
mod step;

pub use self::left_out::LeftOut;
pub use self::sessions::Sessions;
