//! Calls from mountd to execd, for what only the workspace user can do or see.

use serde::{Deserialize, Serialize};

/// In the mount's root, a directory that only the witness sees and that has a file of every name.
/// No real name is this long.
pub const STAGE: &[u8] = &[b'.'; 256];

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Repeats changes through the mount, which alone raises inotify events.
    /// Answer: the id of the thread that will make them, a `u32`. The caller then sends a
    /// `Vec<Repeat>`, which is answered with `()`.
    Repeat,
    /// Answer: `Vec<String>`, the files that commands have mapped shared and writable.
    MappedFiles,
}

/// Paths here are relative to the workspace.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Repeat {
    pub path: String,
    pub action: Action,
    /// The change was a move from there. `action` stands in for one that cannot be repeated.
    pub moved_from: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    CreateFile,
    CreateDir,
    CreateSymlink,
    Modify,
    ChangeMode,
    Unlink,
    RemoveDir,
}
