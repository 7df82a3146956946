//! Files for the HTTP API. They are read beneath the mount, and to sync a change is a local one.

mod caller;
mod lines;
mod node;
mod pack;
mod page;
mod paths;
mod refusal;
mod replace;
mod search;
mod unpack;
mod walk;

pub use self::caller::Caller;
pub use self::lines::read_lines;
pub use self::node::{list, move_to, read, remove, write};
pub use self::pack::Packing;
pub use self::page::list_page;
pub use self::paths::{Last, Paths};
pub use self::replace::replace_text;
pub use self::search::search;
pub use self::unpack::unpack;
