//! What a path holds, and how one such version is told from another.

use std::fmt::Write;
use std::ops::Range;

use ipc::workspace::{CHUNK_BYTES, Chunk, FileKind, Hash};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

pub const CHUNK: u64 = CHUNK_BYTES as u64;
/// The entry of a larger file would not fit in one message to the host.
pub const MAX_FILE_BYTES: u64 = 128 << 30;

pub fn hash(bytes: &[u8]) -> Hash {
    Hash(Sha256::digest(bytes).into())
}

/// The bytes of a regular file, by their hashes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Content {
    pub size: u64,
    #[serde(serialize_with = "to_hex", deserialize_with = "from_hex")]
    pub hashes: Vec<Hash>,
}

pub(crate) fn join_hashes(hashes: &[Hash]) -> Vec<u8> {
    hashes.iter().flat_map(|hash| hash.0).collect()
}

pub(crate) fn split_hashes(bytes: &[u8]) -> Vec<Hash> {
    bytes.as_chunks().0.iter().map(|hash| Hash(*hash)).collect()
}

fn to_hex<S: serde::Serializer>(hashes: &[Hash], out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&hex::encode(join_hashes(hashes)))
}

fn from_hex<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<Hash>, D::Error> {
    let bytes = hex::decode(String::deserialize(from)?).map_err(serde::de::Error::custom)?;
    Ok(split_hashes(&bytes))
}

impl Content {
    pub fn span(&self, position: usize) -> Range<u64> {
        let start = position as u64 * CHUNK;
        start..self.size.clamp(start, start + CHUNK)
    }

    pub fn chunk(&self, position: usize) -> Option<Chunk> {
        let Range { start, end } = self.span(position);
        self.hashes.get(position).map(|&hash| Chunk { hash, size: (end - start) as u32 })
    }

    pub fn chunks(&self) -> impl Iterator<Item = Chunk> {
        (0..).map_while(|position| self.chunk(position))
    }

    fn manifest(&self) -> Hash {
        let mut json = String::from(r#"{"version":1,"chunks":["#);
        for (position, chunk) in self.chunks().enumerate() {
            let comma = if position == 0 { "" } else { "," };
            let hash = hex::encode(chunk.hash.0);
            let _ = write!(json, r#"{comma}{{"hash":"{hash}","size":{}}}"#, chunk.size);
        }
        json.push_str("]}");
        hash(json.as_bytes())
    }
}

/// Times are no part of a version. Stored in the index: changing this changes the format.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Version {
    File { mode: u32, content: Content },
    Dir { mode: u32 },
    Symlink { target: String },
    Deleted,
}

impl Version {
    pub fn kind(&self) -> Option<FileKind> {
        match self {
            Self::File { .. } => Some(FileKind::File),
            Self::Dir { .. } => Some(FileKind::Dir),
            Self::Symlink { .. } => Some(FileKind::Symlink),
            Self::Deleted => None,
        }
    }

    pub fn is_dir(&self) -> bool {
        matches!(self, Self::Dir { .. })
    }

    pub fn is_deleted(&self) -> bool {
        *self == Self::Deleted
    }

    pub fn content(&self) -> Option<&Content> {
        if let Self::File { content, .. } = self { Some(content) } else { None }
    }

    pub fn summary(&self) -> Summary {
        match self {
            Self::File { mode, content } => {
                Summary::File { mode: *mode, manifest: content.manifest() }
            }
            Self::Dir { mode } => Summary::Dir { mode: *mode },
            Self::Symlink { target } => {
                let shape = serde_json::json!(["symlink", 0o777, target]);
                Summary::Symlink { digest: hash(shape.to_string().as_bytes()) }
            }
            Self::Deleted => Summary::Deleted,
        }
    }
}

/// A [`Version`] in a fixed size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum Summary {
    File { mode: u32, manifest: Hash },
    Dir { mode: u32 },
    Symlink { digest: Hash },
    Deleted,
}

impl Summary {
    /// The name that the wire's `prior` gives this version.
    pub fn digest(&self) -> Option<Hash> {
        let shape = match self {
            Self::File { mode, manifest } => {
                format!(r#"["file",{mode},"{}"]"#, hex::encode(manifest.0))
            }
            Self::Dir { mode } => format!(r#"["dir",{mode}]"#),
            Self::Symlink { digest } => return Some(*digest),
            Self::Deleted => return None,
        };
        Some(hash(shape.as_bytes()))
    }

    pub fn equals_but_for_mode(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::File { manifest, .. }, Self::File { manifest: other, .. }) => manifest == other,
            (Self::Dir { .. }, Self::Dir { .. }) => true,
            _ => self == other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digests_a_file_as_the_host_does() {
        let content = Content { size: 3, hashes: vec![hash(b"hi\n")] };
        let digest =
            hex::encode(Version::File { mode: 420, content }.summary().digest().unwrap().0);
        assert!(digest.starts_with("cc4758e1") && digest.ends_with("c40df"), "{digest}");
    }
}
