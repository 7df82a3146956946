//! The sync rules: what a push changes, and what a fetch is offered. Nothing here does I/O.
//!
//! # What the host does
//!
//! 1. It has a tree with revs of its own, and two cursors: how far it has pushed, and how far it
//!    has fetched. It does one push or pull at a time, and any message of either can be lost.
//! 2. A push has the present state of each path that changed after the push cursor. The cursor moves
//!    when the answer arrives, so a push can come again. One that was cut is resumed up to its old
//!    end, which leaves out whatever has changed since. Only its last block has a *whole* cursor,
//!    one without a path.
//! 3. A pull applies entries in batches, and moves the fetch cursor after each. It overwrites
//!    whatever is there, follows symlinks among a path's parents, and makes up missing parents. It
//!    ignores a file whose bytes it has, and a delete of something unpushed that `prior` does not name.
//! 4. What it applies keeps its time and gets a rev, like an edit. If it had nothing else to push, it
//!    moves its push cursor past that with an empty push. Otherwise it pushes it back: an *echo*.
//! 5. Its own writes get a new time. A move keeps the time, and gives one rev to the new path and to
//!    the delete of the old one. A delete has `prior`, unless it comes from moving a directory.
//! 6. When the daemon reports a push cursor below its own, it pushes everything, old deletes included.
//! 7. It pushes a deleted path that now leads through a symlink as the node there: an *alias*.
//!
//! # What the daemon does about it
//!
//! The five [`Rule`]s. `host` has what is known of the host, `fetch` and `push` the two directions,
//! and `receive` what comes before a push is planned. `model` checks them all.

mod fetch;
mod host;
#[cfg(test)]
mod model;
mod push;
mod receive;

pub use self::fetch::{Offer, Offered, Span};
pub use self::host::{Host, Verdict};
pub use self::push::Sender;
pub use self::receive::Pushed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Every connection is the same host until another is proved, and gets back nothing it pushed.
    OneHost,
    /// An echo or a repeat changes nothing.
    Echo,
    /// A delete removes only what the host had.
    Delete,
    /// What was here before a host with history of its own came waits until that host has pushed.
    Stale,
    /// A true conflict goes to the push, and the loser is kept.
    Conflict,
}

#[cfg(test)]
thread_local! {
    /// Lets a test show that each rule is needed.
    pub static SWITCHED_OFF: std::cell::Cell<Option<Rule>> = const { std::cell::Cell::new(None) };
}

impl Rule {
    fn holds(self) -> bool {
        #[cfg(test)]
        return SWITCHED_OFF.get() != Some(self);
        #[cfg(not(test))]
        true
    }
}
