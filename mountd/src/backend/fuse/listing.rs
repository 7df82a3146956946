//! Directory listings that can be resumed at any time, by any mountd.
//!
//! An entry's position is a hash of its name. So however the directory changes, and whatever the
//! filesystem beneath does with its own offsets, no name that stays is skipped or repeated.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use rustix::io::Result;
use store::tree::Handle;

use super::arena::NodeId;

/// Positions 1 and 2 are `.` and `..`.
const FIRST_POSITION: u64 = 3;
const MAX_IN_PROGRESS: usize = 16;
/// Of the listings in progress, besides the latest two. One that is dropped is read again.
const MAX_BYTES: usize = 32 << 20;

pub type Listing = Arc<[(u64, Box<[u8]>)]>;

#[derive(Default)]
pub struct Listings(VecDeque<(NodeId, Listing, usize)>);

impl Listings {
    /// The directory's names, and the index of the first one after `position`.
    pub fn resume(&mut self, id: NodeId, dir: &Handle, position: u64) -> Result<(Listing, usize)> {
        let earlier =
            self.0.iter().position(|(other, ..)| *other == id).and_then(|at| self.0.remove(at));
        let (listing, bytes) = match earlier {
            Some((_, listing, bytes)) if position > 0 => (listing, bytes),
            _ => {
                let mut names: Vec<_> =
                    dir.list()?.into_iter().map(|name| (position_of(&name), name)).collect();
                names.sort_unstable();
                let bytes = names.iter().map(|entry| size_of_val(entry) + entry.1.len()).sum();
                (names.into(), bytes)
            }
        };
        let first = listing.partition_point(|(other, _)| *other <= position);
        if first < listing.len() || position == 0 {
            self.0.push_front((id, listing.clone(), bytes));
            self.0.truncate(MAX_IN_PROGRESS);
            while self.0.iter().skip(2).map(|(.., bytes)| bytes).sum::<usize>() > MAX_BYTES {
                self.0.pop_back();
            }
        }
        Ok((listing, first))
    }
}

fn position_of(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    FIRST_POSITION + (hasher.finish() >> 2)
}
