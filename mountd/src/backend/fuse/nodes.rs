//! The nodes that the kernel knows, and how to reach each one's file in the tree.
//!
//! A node stands for one file for good. Its id, which commands see as the inode number, is the
//! file's inode number unless another node has that: the root is always node 1, and the disk gives
//! the number of a file that was deleted beneath the mount to another while the old node lives on.
//!
//! A name is added before the operation that makes it and removed after the one that takes it
//! away, so whenever the process dies, one of a node's names is right or its file is parked.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use ipc::config::FuseConnection;
use rustc_hash::FxHashMap;
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use store::tree::{Handle, Inode, Stat, is_absent};
use store::tree::{nanoseconds, now};

use super::arena::{Arena, Cell, NodeId, Record, Slot};
use super::parking::Parking;

const MAX_OPEN: usize = 1024;
/// Enough to reach the first name that sync leaves out for its length.
const MAX_PATH_BYTES: usize = 4095 + 256;
/// Above any usual inode number, and exact as a JavaScript number.
const FIRST_RENUMBERED: u64 = 1 << 52;
/// Birth times are only as fine as the kernel's tick.
const TICK_NANOSECONDS: i64 = 20_000_000;

pub type Entry = (NodeId, Stat);
/// A directory and a name in it.
pub type NodeName = (NodeId, Box<[u8]>);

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
    /// `None` until someone asks.
    pub has_default_acl: Option<bool>,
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
            has_default_acl: None,
            cached_content: None,
        }
    }
}

pub struct Nodes {
    pub arena: Arena,
    pub parking: Arc<Parking>,
    pub is_overlay: bool,
    nodes: FxHashMap<NodeId, Node>,
    /// The latest node of each inode number, where its id is another.
    renumbered: FxHashMap<Inode, NodeId>,
    /// Oldest first.
    opened: VecDeque<NodeId>,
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
        let (mut nodes, mut renumbered) = (FxHashMap::default(), FxHashMap::default());
        nodes.reserve(records.len() / 2);
        for record in &records {
            if let Record::Node(slot, id) = *record {
                nodes.insert(id, Node::new(slot));
                if arena.inode(slot).0 != id.0 {
                    let latest = renumbered.entry(arena.inode(slot)).or_insert(id);
                    *latest = id.max(*latest);
                }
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
        let mut restored = Self {
            arena,
            parking: Arc::new(parking),
            is_overlay: rustix::fs::fstatfs(tree)?.f_type == libc::OVERLAYFS_SUPER_MAGIC,
            nodes,
            renumbered,
            opened: VecDeque::new(),
            is_shared,
        };
        for (id, handle) in parked {
            let flags = rustix::fs::fcntl_getfl(&handle)?;
            let access = if flags.contains(OFlags::RDWR) { Access::Write } else { Access::Path };
            let node = restored.get(id)?;
            (node.open, node.is_parked) = (Some((handle, access)), true);
        }
        if !restored.nodes.contains_key(&NodeId::ROOT) {
            restored.arena.set(Cell::MountedAt, nanoseconds(now()) as u64);
            restored.insert(NodeId::ROOT, tree.stat()?.inode, 0)?;
        }
        restored.count_lookup(NodeId::ROOT);
        restored.get(NodeId::ROOT)?.open = Some((Arc::new(tree.open_dir("")?), Access::Path));
        Ok(restored)
    }

    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    pub fn ids(&self) -> Vec<NodeId> {
        self.nodes.keys().copied().collect()
    }

    pub fn inode(&self, id: NodeId) -> Result<Inode> {
        Ok(self.arena.inode(self.nodes.get(&id).ok_or(Errno::STALE)?.slot))
    }

    /// The latest node with this inode number. Its file may be gone.
    pub fn id_of(&self, inode: Inode) -> Option<NodeId> {
        let id = self.renumbered.get(&inode).map_or(NodeId(inode.0), |&id| id);
        (self.inode(id) == Ok(inode)).then_some(id)
    }

    /// The node of this very file.
    pub fn find(&mut self, stat: &Stat) -> Option<NodeId> {
        let id = self.id_of(stat.inode)?;
        let (node, birth) = (self.nodes.get(&id)?, self.birth_of(stat));
        let (slot, known) = (node.slot, self.arena.birth(node.slot));
        // The number of an open file is not given to another. Failing both, go by the names.
        let is_same = node.open.is_some()
            || if known != 0 {
                known == birth
            } else {
                !self.is_shared || !matches!(self.stat(id), Err(Errno::STALE))
            };
        is_same.then(|| self.arena.set_birth(slot, birth)).map(|()| id)
    }

    /// What tells a file from others that have had its inode number. 0 if nothing does.
    fn birth_of(&self, stat: &Stat) -> u64 {
        let born = nanoseconds(stat.born) as u64;
        // A file of a lower layer is born again when it is copied up.
        let may_change =
            self.is_overlay && (!self.is_shared || born < self.arena.get(Cell::MountedAt));
        if may_change { 0 } else { born }
    }

    /// Opens a file so new that another could yet get both its number and its birth time.
    pub fn hold_if_young(&mut self, id: NodeId, stat: &Stat) {
        if nanoseconds(now()).wrapping_sub(nanoseconds(stat.born)) < TICK_NANOSECONDS {
            let _ = self.handle(id, Access::Path);
        }
    }

    pub fn get(&mut self, id: NodeId) -> Result<&mut Node> {
        self.nodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn links(&self, id: NodeId) -> impl Iterator<Item = (NodeId, &[u8])> {
        self.nodes
            .get(&id)
            .into_iter()
            .flat_map(|node| &node.links)
            .map(|&slot| self.arena.link(slot))
    }

    /// Counts a look-up of the file, and returns its node and whether that is new.
    pub fn add(&mut self, stat: &Stat) -> Result<(NodeId, bool)> {
        let known = self.find(stat);
        let mut id = known.unwrap_or(NodeId(stat.inode.0));
        if known.is_none() {
            let earlier = self.id_of(stat.inode);
            while id.0 == 0
                || self.nodes.contains_key(&id)
                || (earlier.is_some() && id.0 == stat.inode.0)
            {
                let count = self.arena.get(Cell::Renumbered) + 1;
                self.arena.set(Cell::Renumbered, count);
                id = NodeId(FIRST_RENUMBERED + count);
            }
            earlier.inspect(|&earlier| self.remove_links(earlier, |_| true));
            self.insert(id, stat.inode, self.birth_of(stat))?;
        }
        self.count_lookup(id);
        Ok((id, known.is_none()))
    }

    fn insert(&mut self, id: NodeId, inode: Inode, birth: u64) -> Result<()> {
        let slot = self.arena.add_node(id, inode, birth).ok_or(Errno::NOMEM)?;
        self.nodes.insert(id, Node::new(slot));
        self.renumbered.extend((inode.0 != id.0).then_some((inode, id)));
        Ok(())
    }

    /// Call before the reply that tells the kernel of the node.
    pub fn count_lookup(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get(&id) {
            self.arena.set_lookups(node.slot, self.arena.lookups(node.slot) + 1);
        }
    }

    pub fn forget(&mut self, id: NodeId, lookups: u64) {
        if let Some(node) = self.nodes.get(&id).filter(|_| id != NodeId::ROOT) {
            self.arena
                .set_lookups(node.slot, self.arena.lookups(node.slot).saturating_sub(lookups));
            self.drop_unused(id);
        }
    }

    fn drop_unused(&mut self, id: NodeId) {
        let (mut next, mut more) = (Some(id), Vec::new());
        while let Some(id) = next.take().or_else(|| more.pop()) {
            let is_unused = |node: &Node| node.children == 0 && self.arena.lookups(node.slot) == 0;
            if !self.nodes.get(&id).is_some_and(is_unused) {
                continue;
            }
            let Some(node) = self.nodes.remove(&id) else { continue };
            let inode = self.arena.inode(node.slot);
            if self.renumbered.get(&inode) == Some(&id) {
                self.renumbered.remove(&inode);
            }
            self.arena.remove(node.slot);
            more.extend(node.links.iter().map(|&link| self.drop_link(link)));
            if node.is_parked {
                drop(node);
                self.parking.release(id);
            }
        }
    }

    /// Returns the link's parent.
    fn drop_link(&mut self, link: Slot) -> NodeId {
        let parent = self.arena.link(link).0;
        self.arena.remove(link);
        if let Some(parent) = self.nodes.get_mut(&parent) {
            parent.children -= 1;
        }
        parent
    }

    pub fn add_link(&mut self, id: NodeId, parent: NodeId, name: &[u8]) -> Result<()> {
        if id == parent || self.links(id).any(|link| link == (parent, name)) {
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

    pub fn remove_links(&mut self, id: NodeId, is_gone: impl Fn((NodeId, &[u8])) -> bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let gone = node.links.extract_if(.., |&mut link| is_gone(self.arena.link(link)));
        for link in gone.collect::<Vec<_>>() {
            let parent = self.drop_link(link);
            self.drop_unused(parent);
        }
    }

    pub fn remove_link(&mut self, inode: Inode, name: (NodeId, &[u8])) {
        self.id_of(inode).inspect(|&id| self.remove_links(id, |link| link == name));
    }

    /// Parks the file if it is about to lose the last name that the kernel knows, and then returns
    /// its node.
    pub fn before_unlink(
        &mut self,
        stat: &Stat,
        name: (NodeId, &[u8]),
        dir: &Handle,
    ) -> Result<Option<NodeId>> {
        let Some(id) = self.find(stat) else { return Ok(None) };
        if self.get(id)?.is_parked || self.links(id).any(|link| link != name) {
            return Ok(None);
        }
        let open = match self.get(id)?.open.clone() {
            Some(open) => open,
            None => {
                (Arc::new(dir.with_mode_lifted(|| dir.open(name.1, OFlags::PATH))?), Access::Path)
            }
        };
        self.park(id, open).map(|()| Some(id))
    }

    /// Runs `unlink`, which takes `name` away from the file `old` unless it fails.
    pub fn unlinking(
        &mut self,
        old: Option<&Stat>,
        name: (NodeId, &[u8]),
        dir: &Handle,
        unlink: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let parked = old.map_or(Ok(None), |old| self.before_unlink(old, name, dir))?;
        unlink().inspect_err(|_| parked.into_iter().for_each(|id| self.unpark(id)))
    }

    pub fn park(&mut self, id: NodeId, open: (Arc<Handle>, Access)) -> Result<()> {
        self.parking.park(id, &open.0)?;
        let node = self.get(id)?;
        (node.open, node.is_parked) = (Some(open), true);
        Ok(())
    }

    /// The node has a name again, or has kept it.
    pub fn unpark(&mut self, id: NodeId) {
        if let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_parked) {
            (node.open, node.is_parked) = (None, false);
            self.parking.release(id);
        }
    }

    /// The path of the node, or of `name` in it. `None` if it has been unlinked, or is too long.
    pub fn path(&self, mut id: NodeId, name: Option<&[u8]>) -> Option<Vec<u8>> {
        let mut names = Vec::with_capacity(16);
        names.extend(name);
        let mut length = name.map_or(0, |name| name.len() + 1);
        while id != NodeId::ROOT {
            let (parent, name) = self.links(id).next()?;
            length += name.len() + 1;
            if length > MAX_PATH_BYTES + 1 {
                return None;
            }
            names.push(name);
            id = parent;
        }
        names.reverse();
        Some(names.join(&b'/'))
    }

    pub fn stat(&mut self, id: NodeId) -> Result<Stat> {
        match &self.get(id)?.open {
            Some((handle, _)) => handle.stat(),
            None => self.by_name(id, |dir, name| dir.stat_child(name), |stat| Ok(*stat)),
        }
    }

    pub fn handle(&mut self, id: NodeId, access: Access) -> Result<Arc<Handle>> {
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
                self.by_name(id, open, Handle::stat)?
            }
        };
        self.keep_open(id, handle, access)
    }

    pub fn keep_open(&mut self, id: NodeId, handle: Handle, access: Access) -> Result<Arc<Handle>> {
        let handle = Arc::new(handle);
        if self.get(id)?.open.replace((handle.clone(), access)).is_none() {
            self.opened.push_back(id);
        }
        if self.opened.len() > MAX_OPEN.min(store::tree::descriptor_share())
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
        id: NodeId,
        reach: impl Fn(&Handle, &[u8]) -> Result<T>,
        identify: impl Fn(&T) -> Result<Stat>,
    ) -> Result<T> {
        let slot = self.get(id)?.slot;
        let (inode, birth) = (self.arena.inode(slot), self.arena.birth(slot));
        let is_it =
            |stat: Stat| stat.inode == inode && [0, nanoseconds(stat.born) as u64].contains(&birth);
        let count = self.links(id).count();
        for position in 0..count {
            let Some((parent, _)) = self.links(id).nth(position) else { break };
            let reached = self.open_ancestors(parent).and_then(|dir| {
                let (_, name) = self.links(id).nth(position).ok_or(Errno::STALE)?;
                dir.with_mode_lifted(|| reach(&dir, name))
            });
            match reached {
                Ok(reached) if (count == 1 && !self.is_shared) || is_it(identify(&reached)?) => {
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
    fn open_ancestors(&mut self, dir: NodeId) -> Result<Arc<Handle>> {
        let mut closed = Vec::new();
        let mut id = dir;
        while self.get(id)?.open.is_none() {
            closed.push(id);
            // Moves beneath the mount can make the recorded names form a loop.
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
