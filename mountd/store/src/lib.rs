//! The workspace's files, their versions and their chunks. Nothing here knows of FUSE or sockets.
//!
//! A [`Backend`] leaves [`marks`] on the [`Files`]. [`scan`] turns those into the rows of a
//! [`Table`], [`chunks`] finds and holds their bytes, and [`apply`] changes the tree. The last
//! three work inside [`Store::transact`].

#![forbid(unsafe_code)]

pub mod apply;
mod backend;
pub mod chunks;
mod error;
mod files;
mod follow;
mod hashing;
mod identity;
mod index;
mod left_out;
mod lifts;
pub mod marks;
pub mod objects;
mod parallel;
pub mod path;
mod patrol;
mod private;
mod recovery;
mod reserve;
pub mod scan;
pub mod snapshots;
pub mod staging;
pub mod stamp;
mod step;
mod store;
mod table;
pub mod tree;
mod txn;
pub mod version;
mod writers;

pub use self::backend::{Backend, Dir, Pause};
pub use self::error::{Context, Error, Result};
pub use self::files::{Files, Writing};
pub use self::follow::Follower;
pub use self::index::Index;
pub use self::parallel::{cores, on_all_cores};
pub use self::patrol::Patrol;
pub use self::step::{Keep, Step};
pub use self::store::{Options, Store};
pub use self::table::{Origin, Past, Rev, Row, RowId, Table, Update};
pub use self::txn::Txn;
