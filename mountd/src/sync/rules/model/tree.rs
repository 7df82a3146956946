//! The few paths and versions of the model, and the edits that either side can make.

use std::collections::BTreeMap;
use std::fmt;

use ipc::workspace::Hash;
use store::path;
use store::version::{Content, Version};

pub type Path = &'static str;

/// In the order of the wire.
pub const PATHS: [Path; 15] = [
    "", "a", "a/d", "a/d/n", "a/n", "b", "b/d", "b/d/n", "b/n", "f", "t", "t/d", "t/d/n", "t/n",
    "u",
];
/// Where every symlink leads.
pub const TARGET: Path = "t";
pub const NEW_DIR: Shape = Shape::Dir { mode: 0o755 };

pub fn intern(path: &str) -> Path {
    PATHS.iter().find(|known| **known == path).expect("a path of the model")
}

pub fn is_below(path: &str, dir: &str) -> bool {
    path.strip_prefix(dir).is_some_and(|rest| rest.starts_with('/'))
}

/// A [`Version`] that is cheap to copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shape {
    File { bytes: u8, mode: u16 },
    Dir { mode: u16 },
    Symlink,
    Gone,
}

impl Shape {
    pub fn of(version: &Version) -> Self {
        match version {
            Version::File { mode, content } => {
                Self::File { bytes: content.size as u8, mode: *mode as u16 }
            }
            Version::Dir { mode } => Self::Dir { mode: *mode as u16 },
            Version::Symlink { .. } => Self::Symlink,
            Version::Deleted => Self::Gone,
        }
    }

    pub fn version(self) -> Version {
        match self {
            Self::File { bytes, mode } => {
                let content = Content { size: bytes.into(), hashes: vec![Hash([bytes; 32])] };
                Version::File { mode: mode.into(), content }
            }
            Self::Dir { mode } => Version::Dir { mode: mode.into() },
            Self::Symlink => Version::Symlink { target: TARGET.into() },
            Self::Gone => Version::Deleted,
        }
    }

    pub fn digest(self) -> Option<Hash> {
        self.version().summary().digest()
    }

    pub fn is_dir(self) -> bool {
        matches!(self, Self::Dir { .. })
    }

    pub fn is_leaf(self) -> bool {
        matches!(self, Self::File { .. } | Self::Symlink)
    }

    pub fn has_bytes_of(self, other: Self) -> bool {
        match (self, other) {
            (Self::File { bytes, .. }, Self::File { bytes: other, .. }) => bytes == other,
            _ => self == other,
        }
    }
}

/// One entry of a push or a fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    pub rev: u64,
    pub path: Path,
    pub shape: Shape,
    pub time: u8,
    pub prior: Option<Hash>,
}

impl fmt::Display for Entry {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rev, path, shape, time, .. } = self;
        match shape {
            Shape::File { bytes, mode } => {
                write!(out, "{rev} /{path} = #{bytes} {mode:o} at {time}")
            }
            Shape::Dir { mode } => write!(out, "{rev} /{path}/ {mode:o} at {time}"),
            Shape::Symlink => write!(out, "{rev} /{path} -> {TARGET} at {time}"),
            Shape::Gone => write!(out, "{rev} /{path} deleted"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub shape: Shape,
    pub time: u8,
    /// Only the host's nodes have one.
    pub rev: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Tree(pub BTreeMap<Path, Node>);

impl Tree {
    pub fn shape(&self, path: &str) -> Shape {
        self.0.get(path).map_or(Shape::Gone, |node| node.shape)
    }

    /// Each path that differs, with what it was and what it is.
    pub fn changes_to<'a>(&'a self, new: &'a Self) -> impl Iterator<Item = (Path, Shape, Shape)> {
        let gone = self.0.keys().filter(|path| !new.0.contains_key(*path));
        let shapes =
            new.0.keys().chain(gone).map(|&path| (path, self.shape(path), new.shape(path)));
        shapes.filter(|(_, was, is)| was != is)
    }

    /// The node at `path` and all below it.
    pub fn subtree(&self, path: &str) -> Vec<(Path, Node)> {
        let nodes = self.0.iter().filter(|(it, _)| **it == path || is_below(it, path));
        nodes.map(|(path, node)| (*path, *node)).collect()
    }

    pub fn remove(&mut self, path: &str) -> Vec<(Path, Node)> {
        let removed = self.subtree(path);
        self.0.retain(|it, _| *it != path && !is_below(it, path));
        removed
    }

    /// The calls that make `edit`, or none if it cannot be made. New bytes are numbered `time`.
    pub fn calls(&self, edit: Edit, time: u8) -> Vec<Call> {
        let (path, shape) = match edit {
            Edit::Write(path) => (path, Shape::File { bytes: time, mode: 0o644 }),
            Edit::WriteSame(path) => (path, Shape::File { bytes: 0, mode: 0o644 }),
            Edit::Mkdir(path) if !self.shape(path).is_dir() => (path, NEW_DIR),
            Edit::Link(path) => (path, Shape::Symlink),
            Edit::Chmod(path) => match self.shape(path) {
                Shape::File { bytes, mode } => (path, Shape::File { bytes, mode: mode ^ 0o044 }),
                Shape::Dir { mode } => (path, Shape::Dir { mode: mode ^ 0o055 }),
                _ => return vec![],
            },
            Edit::Delete(path) if self.0.contains_key(path) => return vec![Call::Remove(path)],
            Edit::Move(from, to) if self.0.contains_key(from) => {
                let is_replaceable = self.shape(from).is_leaf() && self.shape(to).is_leaf();
                let clear =
                    (self.0.contains_key(to) && !is_replaceable).then_some(Call::Remove(to));
                return clear.into_iter().chain([Call::Rename(from, to)]).collect();
            }
            _ => return vec![],
        };
        let parents = path::ancestors(path).filter(|dir| !self.shape(dir).is_dir());
        let mut calls = vec![];
        for (path, shape) in parents.map(|dir| (dir, NEW_DIR)).chain([(path, shape)]) {
            let is_in_place = matches!(
                (self.shape(path), shape),
                (Shape::Gone, _)
                    | (Shape::File { .. }, Shape::File { .. })
                    | (Shape::Dir { .. }, Shape::Dir { .. })
            );
            calls.extend((!is_in_place).then_some(Call::Remove(path)));
            calls.push(Call::Set(path, shape));
        }
        calls
    }

    /// Makes one call, and returns the nodes that left their paths.
    pub fn call(&mut self, call: Call, time: u8, rev: u64) -> Vec<(Path, Node)> {
        match call {
            Call::Set(path, shape) => {
                self.0.insert(path, Node { shape, time, rev });
                vec![]
            }
            Call::Remove(path) => self.remove(path),
            Call::Rename(from, to) => {
                let moved = self.remove(from);
                for (path, node) in &moved {
                    self.0.insert(intern(&path.replacen(from, to, 1)), Node { rev, ..*node });
                }
                moved
            }
        }
    }
}

/// Each removes what is in its way, and makes the parents that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Edit {
    /// Bytes that no file has had.
    Write(Path),
    /// The same bytes every time.
    WriteSame(Path),
    Mkdir(Path),
    Link(Path),
    /// To the other of two modes.
    Chmod(Path),
    Delete(Path),
    Move(Path, Path),
}

#[derive(Clone, Copy)]
pub enum Call {
    Set(Path, Shape),
    Remove(Path),
    Rename(Path, Path),
}
