//! What is kept of a node. Owners and extended attributes are not.

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Plain names with slashes between them. Empty for the directory that the archive is of.
    pub path: Vec<u8>,
    pub kind: Kind,
    pub mode: u32,
    pub mtime_ms: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kind {
    File {
        size: u64,
    },
    Dir,
    Symlink {
        target: Vec<u8>,
    },
    /// `target` is the path of an earlier entry.
    HardLink {
        target: Vec<u8>,
    },
    /// A FIFO or a device. It is written as a FIFO.
    Special,
}

/// Starts the comment by which a writer says why its stream stops.
pub const FAILURE: &str = "computerd failed: ";
