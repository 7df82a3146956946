//! The nodes that the kernel knows, and how to reach each one's file in the tree.
//!
//! A node's id is its file's inode number, so it is the same after any restart. A name is added
//! before the operation that makes it and removed after the one that takes it away, so whenever
//! the process dies, one of a node's names is right or its file is parked.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ipc::config::FuseConnection;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::arena::{Arena, Record, Slot};
use super::parking::Parking;
use crate::tree::{Handle, Inode, Stat, is_absent};

const MAX_OPEN: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Path,
    Read,
    Write,
}

pub struct Node {
    slot: Slot,
    links: Vec<Slot>,
    /// How many links have this node as their parent. It stays for as long as any does.
    children: u32,
    open: Option<(Arc<Handle>, Access)>,
    is_parked: bool,
    /// False once the file is known to have no set-id bit, which a write would have to clear.
    pub may_be_set_id: bool,
    /// The size and time of the content that the kernel may have cached. Kept only on a volume.
    pub cached_content: Option<(u64, i64)>,
}

impl Node {
    fn new(slot: Slot) -> Self {
        Self {
            slot,
            links: Vec::new(),
            children: 0,
            open: None,
            is_parked: false,
            may_be_set_id: true,
            cached_content: None,
        }
    }
}

pub struct Nodes {
    pub arena: Arena,
    pub parking: Arc<Parking>,
    pub root: Inode,
    nodes: FxHashMap<Inode, Node>,
    /// Oldest first.
    opened: VecDeque<Inode>,
    /// Others can move files, so a name may lead to another one.
    is_shared: bool,
}

impl Nodes {
    pub fn restore(
        connection: &FuseConnection,
        tree: &Handle,
        is_shared: bool,
    ) -> io::Result<Self> {
        let (mut arena, records) = Arena::open(&connection.memory)?;
        let mut nodes = FxHashMap::default();
        nodes.reserve(records.len() / 2);
        for record in &records {
            if let Record::Node(slot, id) = *record {
                nodes.insert(id, Node::new(slot));
            }
        }
        for record in records {
            let Record::Link(slot, id) = record else { continue };
            match nodes.get_disjoint_mut([&id, &arena.link(slot).0]) {
                [Some(node), Some(parent)] => {
                    node.links.push(slot);
                    parent.children += 1;
                }
                _ => arena.remove(slot),
            }
        }
        let (parking, parked) =
            Parking::open(connection.parking.clone(), tree, |id| nodes.contains_key(&id))?;
        let root = tree.stat()?.inode;
        let mut restored = Self {
            arena,
            parking: Arc::new(parking),
            root,
            nodes,
            opened: VecDeque::new(),
            is_shared,
        };
        for (id, handle) in parked {
            let flags = rustix::fs::fcntl_getfl(&handle)?;
            let access = if flags.contains(OFlags::RDWR) { Access::Write } else { Access::Path };
            let node = restored.get(id)?;
            (node.open, node.is_parked) = (Some((handle, access)), true);
        }
        restored.count_lookup(root)?;
        restored.get(root)?.open = Some((Arc::new(tree.open_dir("")?), Access::Path));
        Ok(restored)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn ids(&self) -> Vec<Inode> {
        self.nodes.keys().copied().collect()
    }

    pub fn knows(&self, id: Inode) -> bool {
        self.nodes.contains_key(&id)
    }

    pub fn get(&mut self, id: Inode) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn links(&self, id: Inode) -> impl Iterator<Item = (Inode, &[u8])> {
        self.nodes
            .get(&id)
            .into_iter()
            .flat_map(|node| &node.links)
            .map(|&slot| self.arena.link(slot))
    }

    /// Call before the reply that tells the kernel of the node.
    pub fn count_lookup(&mut self, id: Inode) -> Result<&mut Node> {
        let node = match self.nodes.entry(id) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => {
                new.insert(Node::new(self.arena.add_node(id).ok_or(Errno::NOMEM)?))
            }
        };
        self.arena.set_lookups(node.slot, self.arena.lookups(node.slot) + 1);
        Ok(node)
    }

    pub fn forget(&mut self, id: Inode, lookups: u64) {
        if let Some(node) = self.nodes.get(&id).filter(|_| id != self.root) {
            self.arena
                .set_lookups(node.slot, self.arena.lookups(node.slot).saturating_sub(lookups));
            self.drop_unused(id);
        }
    }

    fn drop_unused(&mut self, id: Inode) {
        let (mut next, mut more) = (Some(id), Vec::new());
        while let Some(id) = next.take().or_else(|| more.pop()) {
            let is_unused = |node: &Node| node.children == 0 && self.arena.lookups(node.slot) == 0;
            if !self.nodes.get(&id).is_some_and(is_unused) {
                continue;
            }
            let Some(node) = self.nodes.remove(&id) else { continue };
            self.arena.remove(node.slot);
            more.extend(node.links.iter().map(|&link| self.drop_link(link)));
            if node.is_parked {
                drop(node);
                self.parking.release(id);
            }
        }
    }

    /// Returns the link's parent.
    fn drop_link(&mut self, link: Slot) -> Inode {
        let parent = self.arena.link(link).0;
        self.arena.remove(link);
        if let Some(parent) = self.nodes.get_mut(&parent) {
            parent.children -= 1;
        }
        parent
    }

    /// Does nothing for a node that the kernel does not know.
    pub fn add_link(&mut self, id: Inode, parent: Inode, name: &[u8]) -> Result<()> {
        if id == parent || !self.knows(id) || self.links(id).any(|link| link == (parent, name)) {
            return Ok(());
        }
        let too_long = if name.len() > 255 { Errno::NAMETOOLONG } else { Errno::NOMEM };
        self.get(parent)?;
        let link = self.arena.add_link(id, parent, name).ok_or(too_long)?;
        self.get(parent)?.children += 1;
        let links = &mut self.get(id)?.links;
        links.reserve_exact(1);
        links.push(link);
        Ok(())
    }

    pub fn remove_links(&mut self, id: Inode, is_gone: impl Fn(Inode, &[u8]) -> bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let gone = node.links.extract_if(.., |&mut link| {
            let (parent, name) = self.arena.link(link);
            is_gone(parent, name)
        });
        for link in gone.collect::<Vec<_>>() {
            let parent = self.drop_link(link);
            self.drop_unused(parent);
        }
    }

    pub fn remove_link(&mut self, id: Inode, parent: Inode, name: &[u8]) {
        self.remove_links(id, |other_parent, other_name| {
            (other_parent, other_name) == (parent, name)
        });
    }

    /// Parks the node's file if it is about to lose the last name that the kernel knows.
    pub fn before_unlink(
        &mut self,
        id: Inode,
        parent: Inode,
        dir: &Handle,
        name: &[u8],
    ) -> Result<()> {
        let Some(node) = self.nodes.get(&id) else { return Ok(()) };
        if node.is_parked || self.links(id).any(|link| link != (parent, name)) {
            return Ok(());
        }
        let open = match node.open.clone() {
            Some(open) => open,
            None => (Arc::new(dir.open(name, OFlags::PATH)?), Access::Path),
        };
        self.park(id, open)
    }

    pub fn park(&mut self, id: Inode, open: (Arc<Handle>, Access)) -> Result<()> {
        self.parking.park(id, &open.0)?;
        let node = self.get(id)?;
        (node.open, node.is_parked) = (Some(open), true);
        Ok(())
    }

    /// The node has a name again, or has kept it.
    pub fn unpark(&mut self, id: Inode) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_parked) {
            (node.open, node.is_parked) = (None, false);
            self.parking.release(id);
        }
    }

    /// The path of the node, or of `name` in it. `None` if it has been unlinked.
    pub fn path(&self, mut id: Inode, name: Option<&[u8]>) -> Option<Vec<u8>> {
        let mut names = Vec::with_capacity(16);
        names.extend(name);
        while id != self.root {
            // Moves beneath the mount can make the recorded names form a loop.
            let (parent, name) = self.links(id).next().filter(|_| names.len() <= self.len())?;
            names.push(name);
            id = parent;
        }
        names.reverse();
        Some(names.join(&b'/'))
    }

    pub fn stat(&mut self, id: Inode) -> Result<Stat> {
        match &self.get(id)?.open {
            Some((handle, _)) => handle.stat(),
            None => self.by_name(id, |dir, name| dir.stat_child(name), |stat| Ok(stat.inode)),
        }
    }

    pub fn handle(&mut self, id: Inode, access: Access) -> Result<Arc<Handle>> {
        let flags = match access {
            Access::Path => OFlags::PATH,
            Access::Read => OFlags::RDONLY | OFlags::NONBLOCK,
            Access::Write => OFlags::RDWR | OFlags::NONBLOCK,
        };
        let handle = match &self.get(id)?.open {
            Some((handle, granted)) if *granted >= access => return Ok(handle.clone()),
            Some((handle, _)) => handle.reopen(flags)?,
            None => {
                let open = |dir: &Handle, name: &[u8]| match dir.open(name, flags) {
                    // The kernel checked the mode when the file was opened, and it has changed since.
                    Err(Errno::ACCESS) => dir.open(name, OFlags::PATH)?.reopen(flags),
                    other => other,
                };
                self.by_name(id, open, |handle| Ok(handle.stat()?.inode))?
            }
        };
        self.keep_open(id, handle, access)
    }

    pub fn keep_open(&mut self, id: Inode, handle: Handle, access: Access) -> Result<Arc<Handle>> {
        let handle = Arc::new(handle);
        if self.get(id)?.open.replace((handle.clone(), access)).is_none() {
            self.opened.push_back(id);
        }
        if self.opened.len() > MAX_OPEN.min(crate::descriptor_share())
            && let Some(oldest) = self.opened.pop_front().filter(|&oldest| oldest != id)
            && let Some(node) = self.nodes.get_mut(&oldest).filter(|node| !node.is_parked)
        {
            node.open = None;
        }
        Ok(handle)
    }

    /// Runs `reach` on the first of the node's names that leads to its file.
    fn by_name<T>(
        &mut self,
        id: Inode,
        reach: impl Fn(&Handle, &[u8]) -> Result<T>,
        identify: impl Fn(&T) -> Result<Inode>,
    ) -> Result<T> {
        let count = self.links(id).count();
        for position in 0..count {
            let Some((parent, _)) = self.links(id).nth(position) else { break };
            let reached = self.open_ancestors(parent).and_then(|dir| {
                let (_, name) = self.links(id).nth(position).ok_or(Errno::STALE)?;
                dir.insisting(|| reach(&dir, name))
            });
            match reached {
                Ok(reached) if (count == 1 && !self.is_shared) || identify(&reached)? == id => {
                    return Ok(reached);
                }
                Err(errno) if !is_absent(errno) && errno != Errno::STALE => return Err(errno),
                _ => {}
            }
        }
        // The kernel then looks the path up again.
        Err(Errno::STALE)
    }

    /// Opens a directory from the top down, since a tree can be deeper than the stack.
    fn open_ancestors(&mut self, dir: Inode) -> Result<Arc<Handle>> {
        let mut closed = Vec::new();
        let mut id = dir;
        while self.get(id)?.open.is_none() {
            closed.push(id);
            id = self
                .links(id)
                .next()
                .filter(|_| closed.len() <= self.nodes.len())
                .ok_or(Errno::STALE)?
                .0;
        }
        for id in closed.into_iter().rev() {
            self.handle(id, Access::Path)?;
        }
        self.handle(dir, Access::Path)
    }
}
