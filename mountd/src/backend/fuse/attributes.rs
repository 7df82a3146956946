//! The operations on a node's attributes, the extended ones and ACLs included.

use rustix::fs::{self, Timespec, XattrFlags};
use rustix::io::{Errno, Result};
use store::marks::Mark;
use store::tree::{Handle, KEEP_TIME};

use super::arena::NodeId;
use super::filesystem::{DEFAULT_ACL, Filesystem, SET_GID, SET_ID};
use super::nodes::{Access, Entry};

const ACCESS_ACL: &[u8] = b"system.posix_acl_access";
const MAX_XATTR_BYTES: usize = 65_536;

pub struct NewAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub atime: Option<Timespec>,
    pub mtime: Option<Timespec>,
    /// The file has just been given a new size.
    pub is_resized: bool,
}

fn is_acl(name: &[u8]) -> bool {
    name == ACCESS_ACL || name == DEFAULT_ACL
}

/// The others need privileges that mountd lacks, or would be stored and not enforced.
fn is_supported(name: &[u8]) -> bool {
    name.starts_with(b"user.") || is_acl(name)
}

impl Filesystem {
    pub fn stat(&mut self, id: NodeId) -> Result<Entry> {
        let stat = match self.nodes.stat(id) {
            Err(errno) => return self.replay.phantom(id).ok_or(errno),
            Ok(stat) => stat,
        };
        self.nodes.get(id)?.may_be_set_id = stat.mode & SET_ID != 0;
        Ok((id, stat))
    }

    pub fn set_attributes(&mut self, id: NodeId, new: &NewAttributes) -> Result<Entry> {
        let node = self.nodes.handle(id, Access::Path)?;
        let sets_times = new.atime.is_some() || new.mtime.is_some();
        // Part of it may take effect although the rest fails.
        let result = self.apply_attributes(id, &node, new, sets_times);
        self.mark_attributes(id, !sets_times)?;
        result.and_then(|()| self.stat(id))
    }

    fn apply_attributes(
        &mut self,
        id: NodeId,
        node: &Handle,
        new: &NewAttributes,
        sets_times: bool,
    ) -> Result<()> {
        if new.uid.is_some() || new.gid.is_some() {
            node.set_owner(new.uid, new.gid)?;
        } else if new.mode.is_none() && !new.is_resized && !sets_times {
            // The kernel is asking for what a chown does to set-id bits. It does so before a write
            // too, and if the file is another user's, that write clears them.
            node.set_owner(None, None)
                .or_else(|errno| (errno == Errno::PERM).then_some(()).ok_or(errno))?;
        }
        new.mode.map_or(Ok(()), |mode| node.set_mode(mode))?;
        if sets_times {
            let was_current = self.is_cache_current(id, node);
            node.set_times(new.atime.unwrap_or(KEEP_TIME), new.mtime.unwrap_or(KEEP_TIME))?;
            self.note_own_change(id, node, was_current);
        }
        Ok(())
    }

    fn mark_attributes(&mut self, id: NodeId, may_change_access: bool) -> Result<()> {
        let inode = self.nodes.inode(id)?;
        if self.files.changes.note(|marks| marks.mark_inode(inode, 0..0)) || may_change_access {
            self.mark_path(id, None, Mark::ENTRY);
        }
        Ok(())
    }

    pub fn get_xattr(&mut self, id: NodeId, name: &[u8]) -> Result<Vec<u8>> {
        if !is_supported(name) {
            return Err(if name.starts_with(b"system.") {
                Errno::OPNOTSUPP
            } else {
                Errno::NODATA
            });
        }
        match self.read_xattrs(id, |path, buffer| fs::getxattr(path, name, buffer)) {
            // The kernel would refuse access with this error.
            Err(Errno::OPNOTSUPP) if is_acl(name) => Err(Errno::NODATA),
            other => other,
        }
    }

    pub fn list_xattrs(&mut self, id: NodeId) -> Result<Vec<u8>> {
        let names = self.read_xattrs(id, |path, buffer| fs::listxattr(path, buffer))?;
        let names = names.split_inclusive(|&byte| byte == 0);
        Ok(names.filter(|name| is_supported(&name[..name.len() - 1])).flatten().copied().collect())
    }

    fn read_xattrs(
        &mut self,
        id: NodeId,
        read: impl Fn(&str, &mut [u8]) -> Result<usize>,
    ) -> Result<Vec<u8>> {
        let node = self.nodes.handle(id, Access::Path)?;
        self.xattr_buffer.resize(MAX_XATTR_BYTES, 0);
        let buffer = &mut self.xattr_buffer[..];
        let length = node.with_mode_lifted(|| read(&node.magic_link(), buffer))?;
        Ok(buffer[..length].to_vec())
    }

    /// Without a value, removes the attribute.
    pub fn set_xattr(
        &mut self,
        id: NodeId,
        name: &[u8],
        value: Option<(&[u8], XattrFlags)>,
        clears_set_gid: bool,
        is_repeat: bool,
    ) -> Result<()> {
        if !is_supported(name) {
            return Err(Errno::OPNOTSUPP);
        }
        let node = self.nodes.handle(id, Access::Path)?;
        if clears_set_gid
            && let mode = node.stat()?.mode
            && mode & SET_GID != 0
        {
            node.set_mode(mode & !SET_GID)?;
        }
        let result = node.with_mode_lifted(|| match value {
            Some((value, flags)) => fs::setxattr(node.magic_link(), name, value, flags),
            None => fs::removexattr(node.magic_link(), name),
        });
        if is_acl(name) {
            self.nodes.get(id)?.has_default_acl = None;
            // An ACL sets the mode too.
            self.mark_attributes(id, true)?;
        }
        match result {
            Err(Errno::EXIST) if is_repeat => Ok(()),
            Err(Errno::NODATA) if is_repeat && value.is_none() => Ok(()),
            other => other,
        }
    }
}
