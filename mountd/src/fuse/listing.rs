//! Directory listings that can be resumed at any time, by any mountd.
//!
//! An entry's position is a hash of its name. So however the directory changes, and whatever the
//! filesystem beneath does with its own offsets, no name that stays is skipped or repeated.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use rustix::io::Result;

use crate::tree::{Handle, Inode};

/// Positions 1 and 2 are `.` and `..`.
const FIRST_POSITION: u64 = 3;
const MAX_IN_PROGRESS: usize = 16;

pub type Listing = Arc<[(u64, Box<[u8]>)]>;

#[derive(Default)]
pub struct Listings(VecDeque<(Inode, Listing)>);

impl Listings {
    /// The directory's names, and the index of the first one after `position`.
    pub fn resume(&mut self, id: Inode, dir: &Handle, position: u64) -> Result<(Listing, usize)> {
        let earlier =
            self.0.iter().position(|(other, _)| *other == id).and_then(|at| self.0.remove(at));
        let listing = match earlier {
            Some((_, listing)) if position > 0 => listing,
            _ => {
                let mut names: Vec<_> =
                    dir.list()?.into_iter().map(|name| (position_of(&name), name)).collect();
                names.sort_unstable();
                names.into()
            }
        };
        let first = listing.partition_point(|(other, _)| *other <= position);
        if first < listing.len() || position == 0 {
            self.0.push_front((id, listing.clone()));
            self.0.truncate(MAX_IN_PROGRESS);
        }
        Ok((listing, first))
    }
}

fn position_of(name: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(name);
    FIRST_POSITION + (hasher.finish() >> 2)
}
