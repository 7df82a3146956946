//! Who, other than commands, has changed the tree since snapshots last looked.

use std::sync::atomic::{AtomicU8, Ordering};

use rustix::fs::OFlags;

use crate::tree::Handle;

#[derive(Clone, Copy)]
pub enum Writer {
    Push,
    FileApi,
    Restore,
}

/// For each, the file in the state that carries its note across a crash, and its name for a person.
const WRITERS: [(&str, &str); 3] = [
    ("snapshots/pushed", "a push from the host"),
    ("snapshots/edited", "a write through the file API"),
    ("snapshots/restored", "a restore or an undo"),
];

/// Use it inside a transaction.
pub struct Writers {
    state: Handle,
    noted: AtomicU8,
}

impl Writers {
    pub fn new(state: Handle) -> Self {
        Self { state, noted: 0.into() }
    }

    pub fn note(&self, writer: Writer) {
        let bit = 1 << writer as u8;
        if self.noted.fetch_or(bit, Ordering::Relaxed) & bit == 0 {
            // Without snapshots there is no such directory, and no need.
            let flags = OFlags::WRONLY | OFlags::CREATE;
            let _ = self.state.create(WRITERS[writer as usize].0, flags, 0o600);
        }
    }

    /// Takes over what an earlier process noted.
    pub fn inherit(&self) {
        let left = (0..).zip(WRITERS).filter(|(_, (file, _))| self.state.open_file(file).is_ok());
        self.noted.fetch_or(left.map(|(bit, _)| 1u8 << bit).sum(), Ordering::Relaxed);
    }

    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.noted().map(|(_, name)| name)
    }

    pub fn clear(&self) {
        for (file, _) in self.noted() {
            let _ = self.state.remove_child(file.as_bytes(), false);
        }
        self.noted.store(0, Ordering::Relaxed);
    }

    fn noted(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        let noted = self.noted.load(Ordering::Relaxed);
        (0..).zip(WRITERS).filter(move |(bit, _)| noted >> bit & 1 == 1).map(|(_, writer)| writer)
    }
}
