//! Who edited what, and what each side has been sent.
//!
//! A side has a claim on a path from when it edits it, until the other side replaces that version.
//! While it has one, it holds the version that it made. So if `judge` passes every change that a
//! sync makes, and both sides come to agree, no edit was lost.

use std::collections::{BTreeMap, BTreeSet};

use super::exemption::Exemption;
use super::tree::{Entry, Node, PATHS, Path, Shape, Tree};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Claim {
    /// The other side has not been sent this version.
    Made,
    Sent,
    /// A directory that is no work of its own, and may be sent for the sake of its contents.
    Implied,
    /// The version is no new work, but the daemon has lost the record of that.
    Stale,
    /// The version is no new work, and may be sent all the same.
    Excused(Exemption),
}

pub type Claims = BTreeMap<Path, Claim>;

/// The last window that the daemon gave.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct LastWindow {
    /// Its paths, and whether the host has applied them.
    pub read: BTreeMap<Path, bool>,
    /// It was a pack, or a push was unfinished.
    pub is_unsure: bool,
    pub is_connected: bool,
    /// A push has followed it on its connection, and an empty one if it was unsure.
    pub is_confirmed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ledger {
    pub host: Claims,
    pub sandbox: Claims,
    /// What must be in `recovery/`.
    pub losers: Vec<(Path, Shape)>,
    /// Until then, `recovery/` must end up empty.
    pub may_keep_copies: bool,
    /// Those that the last action needed.
    pub exemptions: BTreeSet<Exemption>,

    pub window: LastWindow,
    /// The versions that commands have replaced.
    pub history: Vec<(Path, Node)>,
    /// The paths whose deletes have been in a window.
    pub offered_deletes: BTreeSet<Path>,
    /// Directories that the host deleted, and that stayed.
    pub remnants: BTreeSet<Path>,
    /// What the last push left out, as it had changed since that push began.
    pub left_out: Vec<Path>,
    /// Paths that the host passed over by way of a symlink, so that the sides may differ there.
    pub misplaced: BTreeSet<Path>,
    /// The host has been replaced, and this one has not finished a push.
    pub is_host_new: bool,
    /// The host had no fetch cursor when the daemon lost its records.
    pub lacked_cursor: bool,
}

fn edit(own: &mut Claims, other: &mut Claims, path: Path) {
    own.insert(path, Claim::Made);
    if other.get(path) == Some(&Claim::Sent) {
        other.remove(path);
    }
}

impl Ledger {
    pub fn note_host_edit(&mut self, path: Path) {
        edit(&mut self.host, &mut self.sandbox, path);
    }

    pub fn note_commands(&mut self, old: &Tree, new: &Tree) {
        for (path, ..) in old.changes_to(new) {
            edit(&mut self.sandbox, &mut self.host, path);
            self.history.extend(old.0.get(path).map(|node| (path, *node)));
        }
    }

    pub fn note_window(&mut self, entries: &[Entry], is_unsure: bool) {
        let deletes = entries.iter().filter(|entry| entry.shape == Shape::Gone);
        self.offered_deletes.extend(deletes.map(|entry| entry.path));
        let read = entries.iter().map(|entry| (entry.path, false)).collect();
        self.window = LastWindow { read, is_unsure, is_connected: true, is_confirmed: false };
    }

    pub fn note_push(&mut self, entries: &[Entry]) {
        let window = &mut self.window;
        window.is_confirmed |= window.is_connected && (!window.is_unsure || entries.is_empty());
    }

    /// The host's cursor passes `path`, which leads through a symlink that the daemon is not sent.
    pub fn note_alias(&mut self, path: Path) {
        let claim = Claim::Excused(Exemption::AliasWithoutSymlink);
        self.host.insert(path, claim);
        self.sandbox.entry(path).or_insert(claim);
        self.misplaced.insert(path);
    }

    /// The daemon has lost its records. Of the sandbox's claims, only `unsent` are still new work.
    pub fn note_loss(&mut self, host: &Tree, sandbox: &Tree, unsent: &Claims, has_cursor: bool) {
        for path in PATHS {
            let is_new = unsent.get(path) == Some(&Claim::Made);
            self.sandbox.insert(path, if is_new { Claim::Made } else { Claim::Stale });
            let claim = self.host.get(path).filter(|claim| **claim != Claim::Stale);
            let is_lost = host.shape(path) != sandbox.shape(path) && (claim.is_some() || !is_new);
            let is_unsent = is_lost || claim == Some(&Claim::Made);
            self.host.insert(path, if is_unsent { Claim::Made } else { Claim::Stale });
        }
        self.may_keep_copies = true;
        self.lacked_cursor |= !has_cursor;
    }

    pub fn note_new_host(&mut self, sandbox: &Tree) {
        self.host.clear();
        (self.may_keep_copies, self.is_host_new) = (true, true);
        let paths = self.sandbox.keys().chain(sandbox.0.keys());
        self.sandbox = paths.map(|path| (*path, Claim::Made)).collect();
    }
}
