//! The workspace's files, their versions and their chunks. Nothing here knows of FUSE or sockets.

#![forbid(unsafe_code)]

mod error;
pub mod path;
pub mod stamp;
mod step;
mod table;
pub mod tree;
pub mod version;

pub use self::error::{Context, Error, Result};
pub use self::step::{Keep, Step};
pub use self::table::{Origin, Past, Rev, Row, RowId, Table, Update};
