//! What the witness is told while it repeats changes that the tree already has.
//!
//! Only an operation through the mount raises an inotify event. So execd repeats each pushed
//! change, and its requests are answered as if the change were yet to come. None reaches the tree.

use std::collections::{HashMap, VecDeque};

use ipc::witness::Action;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::announce::Effect;
use super::arena::Cell;
use super::fs::Fs;
use super::nodes::Access;
use crate::tree::{Inode, Name, Stat, present};

/// No file has an id from here up.
const FIRST_PHANTOM: Inode = 0xffff << 48;

#[derive(Default)]
pub struct Script {
    /// For each name, what it held before each of its changes.
    before: HashMap<Name, VecDeque<Option<Stat>>>,
    /// Removed directories, kept known so that their watchers can hear of their contents.
    held: Vec<Inode>,
    phantoms: u64,
}

impl Fs {
    pub fn is_witness(&self, thread: u32) -> bool {
        thread != 0 && self.nodes.arena.get(Cell::Witness) == u64::from(thread)
    }

    pub fn write_script(&mut self, effects: &[Effect]) {
        for effect in effects {
            let before = match (effect.action, effect.old) {
                (Action::Modify | Action::ChangeMode, _) => continue,
                (_, Some(old))
                    if old.is_dir()
                        && self.nodes.knows(old.inode)
                        && self.nodes.count_lookup(old.inode).is_ok() =>
                {
                    self.script.held.push(old.inode);
                    Some(old)
                }
                (_, old) => old.map(|old| {
                    self.script.phantoms += 1;
                    Stat { inode: FIRST_PHANTOM + self.script.phantoms, links: 1, ..old }
                }),
            };
            self.script
                .before
                .entry((effect.parent, effect.name.clone()))
                .or_default()
                .push_back(before);
        }
    }

    pub fn end_script(&mut self) {
        self.script.before = HashMap::new();
        for id in std::mem::take(&mut self.script.held) {
            self.nodes.forget(id, 1);
        }
    }

    /// What `name` held before its next change, if one is left to repeat.
    pub fn scripted_lookup(&mut self, parent: Inode, name: &[u8]) -> Result<Option<Option<Stat>>> {
        let before =
            self.script.before.get(&(parent, name.into())).and_then(VecDeque::front).copied();
        if let Some(Some(old)) = before
            && old.inode < FIRST_PHANTOM
        {
            self.nodes.count_lookup(old.inode)?;
        }
        Ok(before)
    }

    fn advance_script(&mut self, parent: Inode, name: &[u8]) {
        self.script.before.get_mut(&(parent, name.into())).and_then(VecDeque::pop_front);
    }

    pub fn scripted_make(&mut self, parent: Inode, name: &[u8], kind: FileType) -> Result<Stat> {
        self.advance_script(parent, name);
        let dir = self.nodes.handle(parent, Access::Path)?;
        let stat = self
            .inspect(parent, &dir, name)?
            .filter(|stat| stat.kind == kind)
            .ok_or(Errno::NOENT)?;
        self.found(parent, name, &stat)?;
        Ok(stat)
    }

    pub fn scripted_remove(&mut self, parent: Inode, name: &[u8], is_dir: bool) -> Result<()> {
        self.advance_script(parent, name);
        // The kernel may mean what a command has put there since, and would take that for deleted.
        match present(self.nodes.handle(parent, Access::Path)?.stat_child(name))? {
            Some(stat) if stat.is_dir() == is_dir && self.nodes.knows(stat.inode) => {
                Err(Errno::BUSY)
            }
            _ => Ok(()),
        }
    }
}
