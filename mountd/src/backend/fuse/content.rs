//! The operations on a file's bytes.

use std::borrow::Cow;
use std::io::IoSliceMut;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::MutexGuard;
use rustix::fs::{self, FallocateFlags, OFlags};
use rustix::io::{Errno, ReadWriteFlags, Result};
use store::marks::Mark;
use store::tree::Handle;

use super::arena::NodeId;
use super::filesystem::{Filesystem, SET_ID, content_stamp};
use super::nodes::Access;

/// Work on more bytes than this is not done where other requests would wait for it.
pub const QUICK_BYTES: u64 = 8 << 20;

/// A change to a file's bytes. Each can safely be made twice.
pub enum Edit<'a> {
    /// With `must_be_whole`, the kernel would take a part for all of it.
    Write {
        offset: u64,
        bytes: Cow<'a, [u8]>,
        must_be_whole: bool,
    },
    Truncate(u64),
    Allocate(Range<u64>, FallocateFlags),
    Copy {
        source: Arc<Handle>,
        from: u64,
        to: Range<u64>,
    },
}

impl Edit<'_> {
    pub fn into_owned(self) -> Edit<'static> {
        match self {
            Self::Write { offset, bytes, must_be_whole } => {
                Edit::Write { offset, bytes: bytes.into_owned().into(), must_be_whole }
            }
            Self::Truncate(size) => Edit::Truncate(size),
            Self::Allocate(bytes, mode) => Edit::Allocate(bytes, mode),
            Self::Copy { source, from, to } => Edit::Copy { source, from, to },
        }
    }

    fn changed_bytes(&self) -> Range<u64> {
        let zeroing = FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE;
        match self {
            Self::Write { offset, bytes, .. } => *offset..offset + bytes.len() as u64,
            Self::Truncate(size) => *size..u64::MAX,
            Self::Allocate(_, mode) if !mode.intersects(zeroing) => 0..0,
            Self::Allocate(bytes, _) | Self::Copy { to: bytes, .. } => bytes.clone(),
        }
    }

    /// Returns how much was written.
    fn apply(&self, file: &Handle) -> Result<usize> {
        match self {
            Self::Write { offset, bytes, must_be_whole } => {
                let mut written = 0;
                while written < bytes.len() {
                    match rustix::io::pwrite(file, &bytes[written..], offset + written as u64) {
                        Ok(count @ 1..) => written += count,
                        // The command asks again for the rest, and then hears the cause.
                        _ if written > 0 && !must_be_whole => break,
                        other => return other.and(Err(Errno::IO)),
                    }
                }
                Ok(written)
            }
            Self::Truncate(size) => fs::ftruncate(file, *size).map(|()| 0),
            Self::Allocate(bytes, mode) => {
                fs::fallocate(file, *mode, bytes.start, bytes.end - bytes.start).map(|()| 0)
            }
            Self::Copy { source, from, to } => {
                let (from, length) = (Some(&mut { *from }), (to.end - to.start) as usize);
                fs::copy_file_range(source, from, file, Some(&mut { to.start }), length)
            }
        }
    }
}

/// How much was read, or `None` if reading would wait for the disk.
pub fn read_cached(file: &Handle, buffer: &mut [u8], offset: u64) -> Result<Option<usize>> {
    let slices = &mut [IoSliceMut::new(buffer)];
    match rustix::io::preadv2(file, slices, offset, ReadWriteFlags::NOWAIT) {
        // The kernel takes a short answer for the end of the file. Here it may only be the end
        // of what is cached, and before Linux 5.11 even a count of 0 may be.
        Ok(read) if read < buffer.len() && offset + (read as u64) < file.stat()?.size => Ok(None),
        Err(Errno::AGAIN) => Ok(None),
        // This filesystem cannot tell.
        Err(Errno::OPNOTSUPP) => file.read_at(buffer, offset).map(Some),
        other => other.map(Some),
    }
}

impl Filesystem {
    /// A long copy is done in parts.
    pub fn plan_copy(
        &mut self,
        from: (NodeId, u64),
        to: u64,
        length: u64,
    ) -> Result<Edit<'static>> {
        let source = self.nodes.handle(from.0, Access::Read)?;
        let length = length.min(QUICK_BYTES).min(source.stat()?.size.saturating_sub(from.1));
        Ok(Edit::Copy { source, from: from.1, to: to..to + length })
    }

    pub fn is_slow(&mut self, id: NodeId, edit: &Edit<'_>) -> bool {
        let is_large = match edit {
            Edit::Truncate(size) => self.nodes.stat(id).is_ok_and(|old| {
                old.size.saturating_sub(*size).min(old.blocks.saturating_mul(512)) > QUICK_BYTES
            }),
            Edit::Allocate(bytes, _) => bytes.end - bytes.start > QUICK_BYTES,
            Edit::Write { .. } | Edit::Copy { .. } => false,
        };
        is_large
            || self
                .nodes
                .inode(id)
                .is_ok_and(|inode| self.files.must_save(inode, &edit.changed_bytes()))
    }

    /// Makes the edit, with everything that sync needs around it. A slow one lets go of the lock;
    /// the kernel keeps other changes to the file waiting meanwhile.
    pub fn edit(
        this: &mut MutexGuard<'_, Self>,
        id: NodeId,
        edit: &Edit<'_>,
        clears_set_id: bool,
        is_slow: bool,
    ) -> Result<usize> {
        let file = match this.nodes.handle(id, Access::Write) {
            // Another user's, and not for this one to read.
            Err(Errno::ACCESS) => {
                this.nodes.handle(id, Access::Path)?.reopen(OFlags::WRONLY)?.into()
            }
            other => other?,
        };
        let inode = this.nodes.inode(id)?;
        // The disk does this itself for a writer without privilege.
        if clears_set_id && this.is_privileged && this.nodes.get(id)?.may_be_set_id {
            let mode = file.stat()?.mode;
            // Set-gid without group execute is no privilege.
            let cleared = mode & if mode & 0o010 == 0 { !0o4000 } else { !SET_ID };
            if cleared != mode {
                file.set_mode(cleared)?;
            }
            this.nodes.get(id)?.may_be_set_id = false;
        }
        let was_current = !is_slow && this.is_cache_current(id, &file);
        let (files, parking) = (this.files.clone(), this.nodes.parking.clone());
        let apply = || {
            let mut writing = files.begin_write(inode, edit.changed_bytes());
            writing.save();
            let mut result = edit.apply(&file);
            if matches!(result, Err(Errno::NOSPC | Errno::DQUOT)) {
                parking.sweep();
                result = edit.apply(&file);
            }
            (result, writing.end())
        };
        let (result, is_first) = if is_slow { MutexGuard::unlocked(this, apply) } else { apply() };
        if is_first {
            this.mark_path(id, None, Mark::ENTRY);
        }
        this.note_own_change(id, &file, was_current);
        result
    }

    /// Whether the kernel's cache has seen every change to the file. Known only on a volume.
    pub fn is_cache_current(&mut self, id: NodeId, file: &Handle) -> bool {
        let cached = self.nodes.get(id).ok().and_then(|node| node.cached_content);
        cached.is_some() && cached == file.stat().ok().map(|stat| content_stamp(&stat))
    }

    pub fn note_own_change(&mut self, id: NodeId, file: &Handle, was_current: bool) {
        if let Ok(node) = self.nodes.get(id) {
            let stat = was_current.then(|| file.stat().ok()).flatten();
            node.cached_content = stat.map(|stat| content_stamp(&stat));
        }
    }
}
