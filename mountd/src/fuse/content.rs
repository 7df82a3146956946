//! The operations on one file: its bytes and its attributes.

use std::io::IoSliceMut;
use std::ops::Range;

use rustix::fs::{self, FallocateFlags, Timespec, XattrFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};

use super::fs::{Fs, content_stamp};
use super::nodes::Access;
use crate::changes::Mark;
use crate::tree::{Handle, Inode, KEEP_TIME, Stat};

/// Other requests wait during a copy, so a long one is done in parts.
const MAX_COPY_BYTES: u64 = 8 << 20;
/// The others need privileges that mountd lacks, or would be stored and not enforced.
const XATTR_PREFIX: &[u8] = b"user.";
const MAX_XATTR_BYTES: usize = 65_536;

#[derive(Default)]
pub struct NewAttributes {
    pub mode: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    pub atime: Option<Timespec>,
    pub mtime: Option<Timespec>,
    pub clears_set_id: bool,
}

impl Fs {
    pub fn stat(&mut self, id: Inode) -> Result<Stat> {
        let stat = self.nodes.stat(id)?;
        self.nodes.get(id)?.may_be_set_id = stat.mode & 0o6000 != 0;
        Ok(Stat { inode: id, ..stat })
    }

    pub fn set_attributes(&mut self, id: Inode, new: &NewAttributes) -> Result<Stat> {
        if let Some(size) = new.size {
            self.change(id, size..u64::MAX, new.clears_set_id, |file| fs::ftruncate(file, size))?;
        }
        let node = self.nodes.handle(id, Access::Path)?;
        let sets_times = new.atime.is_some() || new.mtime.is_some();
        // With nothing to set, the kernel is asking for what a chown does to set-id bits.
        let is_empty = new.mode.is_none() && new.size.is_none() && !sets_times;
        if new.uid.is_some() || new.gid.is_some() || is_empty {
            node.set_owner(new.uid, new.gid)?;
        }
        new.mode.map_or(Ok(()), |mode| node.set_mode(mode))?;
        if sets_times {
            let set_times =
                || node.set_times(new.atime.unwrap_or(KEEP_TIME), new.mtime.unwrap_or(KEEP_TIME));
            self.tracking_content(id, &node, |_| set_times())?;
        }
        if self.files.changes.note(|marks| marks.mark_inode(id, 0..0)) || !sets_times {
            self.mark_path(id, None, Mark::ENTRY);
        }
        self.stat(id)
    }

    /// The bytes, or `None` if reading them would wait for the disk.
    pub fn read_cached(
        &mut self,
        file: &Handle,
        offset: u64,
        size: usize,
    ) -> Result<Option<&[u8]>> {
        if self.read_buffer.len() < size {
            self.read_buffer.resize(size, 0);
        }
        let buffer = &mut self.read_buffer[..size];
        let mut filled = 0;
        while filled < size {
            let (rest, at) = (&mut buffer[filled..], offset + filled as u64);
            match rustix::io::preadv2(
                file,
                &mut [IoSliceMut::new(rest)],
                at,
                ReadWriteFlags::NOWAIT,
            ) {
                Ok(0) => break,
                Ok(read) => filled += read,
                Err(Errno::AGAIN) => return Ok(None),
                // This filesystem cannot tell.
                Err(Errno::OPNOTSUPP) => {
                    filled += file.read_at(rest, at)?;
                    break;
                }
                Err(errno) => return Err(errno),
            }
        }
        Ok(Some(&self.read_buffer[..filled]))
    }

    /// Returns how much was written, which is less than all only when the disk fills up.
    pub fn write(
        &mut self,
        id: Inode,
        offset: u64,
        bytes: &[u8],
        clears_set_id: bool,
    ) -> Result<usize> {
        self.change(id, offset..offset + bytes.len() as u64, clears_set_id, |file| {
            let written = rustix::io::pwrite(file, bytes, offset)?;
            Ok(written
                + if written < bytes.len() {
                    rustix::io::pwrite(file, &bytes[written..], offset + written as u64)
                        .unwrap_or(0)
                } else {
                    0
                })
        })
    }

    pub fn allocate(&mut self, id: Inode, bytes: Range<u64>, mode: FallocateFlags) -> Result<()> {
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        let changed = if zeroes { bytes.clone() } else { 0..0 };
        self.change(id, changed, false, |file| {
            fs::fallocate(file, mode, bytes.start, bytes.end - bytes.start)
        })
    }

    pub fn copy(&mut self, from: (Inode, u64), to: (Inode, u64), length: u64) -> Result<usize> {
        let source = self.nodes.handle(from.0, Access::Read)?;
        let length = length.min(MAX_COPY_BYTES).min(source.stat()?.size.saturating_sub(from.1));
        self.change(to.0, to.1..to.1 + length, false, |file| {
            let (mut from_offset, mut to_offset) = (from.1, to.1);
            fs::copy_file_range(
                &source,
                Some(&mut from_offset),
                file,
                Some(&mut to_offset),
                length as usize,
            )
        })
    }

    /// Everything that sync needs around a change to `bytes` of a file.
    fn change<T>(
        &mut self,
        id: Inode,
        bytes: Range<u64>,
        clears_set_id: bool,
        change: impl Fn(&Handle) -> Result<T>,
    ) -> Result<T> {
        let file = self.nodes.handle(id, Access::Write)?;
        if clears_set_id && std::mem::take(&mut self.nodes.get(id)?.may_be_set_id) {
            let mode = file.stat()?.mode;
            // Set-gid without group execute is no privilege.
            let cleared = mode & if mode & 0o010 == 0 { !0o4000 } else { !0o6000 };
            if cleared != mode {
                file.set_mode(cleared)?;
            }
        }
        self.tracking_content(id, &file, |this| {
            let mut marks = this.files.changes.marks.lock();
            this.files.holds.before_write(id, &bytes);
            let mut result = change(&file);
            if matches!(result, Err(Errno::NOSPC | Errno::DQUOT)) {
                this.nodes.parking.sweep();
                result = change(&file);
            }
            let is_first = marks.mark_inode(id, bytes);
            drop(marks);
            if is_first {
                this.mark_path(id, None, Mark::ENTRY);
                this.files.changes.activity.notify_all();
            }
            result
        })
    }

    /// On a volume, keeps track of whether the kernel's cache has seen every change to the file.
    fn tracking_content<T>(
        &mut self,
        id: Inode,
        file: &Handle,
        change: impl FnOnce(&Self) -> Result<T>,
    ) -> Result<T> {
        if self.files.watcher.is_none() {
            return change(self);
        }
        let was_current = self.nodes.get(id)?.cached_content == Some(content_stamp(&file.stat()?));
        let result = change(self);
        self.nodes.get(id)?.cached_content =
            Some(content_stamp(&file.stat()?)).filter(|_| was_current);
        result
    }

    pub fn get_xattr(&mut self, id: Inode, name: &[u8]) -> Result<Vec<u8>> {
        if !name.starts_with(XATTR_PREFIX) {
            return Err(if name.starts_with(b"system.") {
                Errno::OPNOTSUPP
            } else {
                Errno::NODATA
            });
        }
        self.read_xattrs(id, |path, buffer| fs::getxattr(path, name, buffer))
    }

    pub fn list_xattrs(&mut self, id: Inode) -> Result<Vec<u8>> {
        let names = self.read_xattrs(id, |path, buffer| fs::listxattr(path, buffer))?;
        let shown =
            names.split_inclusive(|&byte| byte == 0).filter(|name| name.starts_with(XATTR_PREFIX));
        Ok(shown.flatten().copied().collect())
    }

    fn read_xattrs(
        &mut self,
        id: Inode,
        read: impl Fn(&str, &mut [u8]) -> Result<usize>,
    ) -> Result<Vec<u8>> {
        let path = self.nodes.handle(id, Access::Path)?.magic_link();
        self.read_buffer.resize(self.read_buffer.len().max(MAX_XATTR_BYTES), 0);
        let length = read(&path, &mut self.read_buffer[..MAX_XATTR_BYTES])?;
        Ok(self.read_buffer[..length].to_vec())
    }

    /// Without a value, removes the attribute.
    pub fn set_xattr(
        &mut self,
        id: Inode,
        name: &[u8],
        value: Option<(&[u8], XattrFlags)>,
        is_repeat: bool,
    ) -> Result<()> {
        if !name.starts_with(XATTR_PREFIX) {
            return Err(Errno::OPNOTSUPP);
        }
        let path = self.nodes.handle(id, Access::Path)?;
        let result = match value {
            Some((value, flags)) => fs::setxattr(path.magic_link(), name, value, flags),
            None => fs::removexattr(path.magic_link(), name),
        };
        match result {
            Err(Errno::EXIST) if is_repeat => Ok(()),
            Err(Errno::NODATA) if is_repeat && value.is_none() => Ok(()),
            other => other,
        }
    }
}
