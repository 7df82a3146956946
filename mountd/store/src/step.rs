//! One change that the store is asked to make to the tree.

use serde::{Deserialize, Serialize};

use crate::table::Origin;
use crate::version::Version;

/// Gives `path` a version. Its parent is a directory by then, and a directory that it replaces has
/// been emptied of what has rows. Stored in the index: changing this changes the format.
///
/// A node that no longer fits its row has been changed by a command. A delete leaves it, and
/// anything else puts it in `recovery/`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Step {
    pub path: String,
    pub version: Version,
    pub origin: Origin,
    pub mtime_ms: i64,
    /// What becomes of the file or symlink that the path's row describes.
    pub keep: Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Keep {
    Nothing,
    /// A copy, set apart so that the caller can drop it if it proves needless.
    InDoubt,
    Copy,
}
