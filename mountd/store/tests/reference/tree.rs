//! The reference: a tree as a plain map, and random changes to it.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use ipc::workspace::CHUNK_BYTES;
use proptest::prelude::*;
use store::path;
use store::version::{Content, Version, hash};

pub const PATHS: &[&str] = &["a", "b", "a/a", "a/b", "b/a", "a/a/a"];

/// A run of one byte and its length. Two runs make a file, so that some chunks are shared.
pub type Run = (u8, usize);

#[derive(Clone, PartialEq, Eq)]
pub enum Node {
    File(u32, Vec<u8>),
    Dir(u32),
    Symlink(String),
}

impl std::fmt::Debug for Node {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(mode, bytes) => {
                let runs: Vec<_> = bytes.chunk_by(u8::eq).map(|run| (run[0], run.len())).collect();
                write!(out, "file {mode:o} {runs:?}")
            }
            Self::Dir(mode) => write!(out, "dir {mode:o}"),
            Self::Symlink(target) => write!(out, "symlink {target}"),
        }
    }
}

impl Node {
    pub fn version(&self) -> Version {
        match self {
            Self::File(mode, bytes) => {
                let hashes = bytes.chunks(CHUNK_BYTES).map(hash).collect();
                Version::File { mode: *mode, content: Content { size: bytes.len() as u64, hashes } }
            }
            Self::Dir(mode) => Version::Dir { mode: *mode },
            Self::Symlink(target) => Version::Symlink { target: target.clone() },
        }
    }
}

pub type Tree = BTreeMap<String, Node>;

pub fn read(root: &Path) -> Tree {
    let (mut tree, mut pending) = (Tree::new(), vec![String::new()]);
    while let Some(dir) = pending.pop() {
        for entry in fs::read_dir(root.join(&dir)).unwrap().map(Result::unwrap) {
            let (metadata, name) = (entry.metadata().unwrap(), entry.file_name());
            let (mode, path) =
                (metadata.permissions().mode() & 0o7777, path::join(&dir, name.to_str().unwrap()));
            let node = if metadata.is_dir() {
                pending.push(path.clone());
                Node::Dir(mode)
            } else if metadata.is_symlink() {
                Node::Symlink(fs::read_link(entry.path()).unwrap().to_str().unwrap().into())
            } else {
                Node::File(mode, fs::read(entry.path()).unwrap())
            };
            tree.insert(path, node);
        }
    }
    tree
}

/// Gives `path` the node, or with `None` deletes it, whatever is in the way.
pub fn set(tree: &mut Tree, path: &str, node: Option<Node>) {
    if !matches!(node, Some(Node::Dir(_))) {
        tree.retain(|other, _| other != path && !path::below(path).contains(other));
    }
    let Some(node) = node else { return };
    for dir in path::ancestors(path) {
        if !matches!(tree.get(dir), Some(Node::Dir(_))) {
            tree.insert(dir.into(), Node::Dir(0o755));
        }
    }
    tree.insert(path.into(), node);
}

pub fn any_path() -> impl Strategy<Value = &'static str> {
    prop::sample::select(PATHS)
}

pub fn any_length() -> impl Strategy<Value = usize> {
    prop_oneof![8 => 0..4usize, 1 => CHUNK_BYTES - 1..CHUNK_BYTES + 2]
}

pub fn any_run() -> impl Strategy<Value = Run> {
    (0..3u8, any_length())
}

/// The owner keeps every right, so that the test needs no root to read the tree.
pub fn any_mode() -> impl Strategy<Value = u32> {
    prop::sample::select(&[0o700, 0o755, 0o775][..])
}

pub fn any_node() -> impl Strategy<Value = Option<Node>> {
    let bytes = |runs: [Run; 2]| runs.map(|(byte, length)| vec![byte; length]).concat();
    prop_oneof![
        4 => (any_mode(), [any_run(), any_run()]).prop_map(move |(mode, runs)| Some(Node::File(mode, bytes(runs)))),
        2 => any_mode().prop_map(|mode| Some(Node::Dir(mode))),
        1 => any_path().prop_map(|target| Some(Node::Symlink(target.into()))),
        2 => Just(None),
    ]
}
