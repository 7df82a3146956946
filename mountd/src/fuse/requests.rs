//! Answers fuser's requests: which operation each is, and for how long the kernel may cache it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    CopyFileRangeFlags, FallocateFlags, FileHandle, FileType, FopenFlags, Forget, Generation,
    INodeNo, InitFlags, KernelConfig, LockOwner, Mode, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCopyFileRange, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry,
    ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, SecurityContext, SetAttr,
    Whence, WriteFlags, XattrFlags,
};
use ipc::Fd;
use rustix::fs::{FileType as Kind, SeekFrom};
use rustix::io::{Errno, Result};

use super::Mount;
use super::background::Background;
use super::content::NewAttributes;
use super::convert::{MISSING, creation, to_errno, to_kind, to_timespec};
use super::fs::{Creation, Fs, NewKind};
use super::linger::{Entered, Linger};
use super::nodes::Access;
use crate::tree::Inode;

/// The kernel is told of every change, so what it has cached never has to expire.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);
/// Unless inotify has no watches left for a volume.
const BRIEFLY: Duration = Duration::from_secs(1);
const GENERATION: Generation = Generation(0);
/// The command does not wait for a read this large: it is still busy with the one before.
const READAHEAD_BYTES: u32 = 128 << 10;

pub struct Requests {
    mount: Arc<Mount>,
    linger: Linger,
    background: Background,
}

/// Sends the error, or hands the value to `$answer`.
macro_rules! answer {
    ($reply:ident, $result:expr, $value:pat => $answer:expr) => {
        match $result {
            Ok($value) => $answer,
            Err(errno) => $reply.error(to_errno(errno)),
        }
    };
}

impl Requests {
    pub fn new(mount: Arc<Mount>, device: Fd) -> io::Result<Self> {
        let (linger, background) = (Linger::new(device), Background::start()?);
        Ok(Self { mount, linger, background })
    }

    fn enter(&self, request: &Request) -> Entered<'_> {
        Entered::new(&self.mount.fs, &self.linger, request)
    }

    fn id(&self, node: INodeNo) -> Inode {
        self.mount.to_tree(node)
    }

    fn make(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: &NewKind<'_>,
        creation: Creation,
        reply: ReplyEntry,
    ) {
        let (mut fs, parent, name) = (self.enter(request), self.id(parent), name.as_bytes());
        let made = match *kind {
            NewKind::Node(Kind::BlockDevice | Kind::CharacterDevice) => Err(Errno::PERM),
            NewKind::Node(kind) if fs.is_witness(request.pid()) => {
                fs.scripted_make(parent, name, kind)
            }
            NewKind::Dir if fs.is_witness(request.pid()) => {
                fs.scripted_make(parent, name, Kind::Directory)
            }
            NewKind::Symlink(_) if fs.is_witness(request.pid()) => {
                fs.scripted_make(parent, name, Kind::Symlink)
            }
            _ => {
                let is_repeat = fs.begin_once(request.request_id().0);
                fs.make(parent, name, kind, creation, is_repeat)
            }
        };
        answer!(reply, made, stat => reply.entry(&lifetime(&fs), &self.mount.attributes(&stat), GENERATION));
    }

    fn remove(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        is_dir: bool,
        reply: ReplyEmpty,
    ) {
        let (mut fs, parent, name) = (self.enter(request), self.id(parent), name.as_bytes());
        let removed = if fs.is_witness(request.pid()) {
            fs.scripted_remove(parent, name, is_dir)
        } else {
            let is_repeat = fs.begin_once(request.request_id().0);
            fs.remove(parent, name, is_dir, is_repeat)
        };
        answer!(reply, removed, () => reply.ok());
    }

    fn set_xattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: Option<(&[u8], XattrFlags)>,
        reply: ReplyEmpty,
    ) {
        let mut fs = self.enter(request);
        let is_repeat = fs.begin_once(request.request_id().0);
        let value = value.map(|(value, flags)| {
            (value, rustix::fs::XattrFlags::from_bits_retain(flags.bits() as u32))
        });
        answer!(reply, fs.set_xattr(self.id(node), name.as_bytes(), value, is_repeat), () => reply.ok());
    }

    fn sync(&self, request: &Request, node: INodeNo, only_data: bool, reply: ReplyEmpty) {
        answer!(reply, self.enter(request).nodes.handle(self.id(node), Access::Read), file => self.background.run(move || {
            let synced = if only_data { rustix::fs::fdatasync(&file) } else { rustix::fs::fsync(&file) };
            answer!(reply, synced, () => reply.ok());
        }));
    }

    fn list(
        &self,
        fs: &mut Fs,
        id: Inode,
        position: u64,
        reply: &mut ReplyDirectoryPlus,
    ) -> Result<()> {
        let dir = fs.nodes.handle(id, Access::Path)?;
        let (listing, first) = fs.listings.resume(id, &dir, position)?;
        let parent = fs.nodes.links(id).next().map_or(id, |(parent, _)| parent);
        for (own_position, id, name) in [(1, id, "."), (2, parent, "..")] {
            if own_position > position
                && reply.add_without_attr(
                    self.mount.to_kernel(id),
                    own_position,
                    FileType::Directory,
                    name,
                )
            {
                return Ok(());
            }
        }
        let lifetime = lifetime(fs);
        for (position, name) in &listing[first..] {
            let Some(stat) = fs.inspect(id, &dir, name)? else { continue };
            if reply.add(
                *position,
                OsStr::from_bytes(name),
                &lifetime,
                &self.mount.attributes(&stat),
                GENERATION,
            ) {
                break;
            }
            fs.found(id, name, &stat)?;
        }
        Ok(())
    }
}

impl fuser::Filesystem for Requests {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        // Never ATOMIC_O_TRUNC: without opens, it silently skips the truncation. Never
        // WRITEBACK_CACHE: a write that has returned must be in the tree.
        let wanted = InitFlags::FUSE_DO_READDIRPLUS
            | InitFlags::FUSE_PARALLEL_DIROPS
            | InitFlags::FUSE_CACHE_SYMLINKS
            | InitFlags::FUSE_HANDLE_KILLPRIV_V2;
        let _ = config.add_capabilities(wanted & config.capabilities());
        let _ = config.set_max_write(1 << 20);
        let _ = config.set_max_background(64);
        Ok(())
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (mut fs, parent, name) = (self.enter(request), self.id(parent), name.as_bytes());
        let scripted =
            if fs.is_witness(request.pid()) { fs.scripted_lookup(parent, name) } else { Ok(None) };
        match scripted {
            // Neither answer is cached, so nobody else gets it.
            Ok(Some(Some(old))) => {
                return reply.entry_with_ttls(
                    &BRIEFLY,
                    &Duration::ZERO,
                    &self.mount.attributes(&old),
                    GENERATION,
                );
            }
            Ok(Some(None)) | Err(_) => return reply.error(fuser::Errno::ENOENT),
            Ok(None) => {}
        }
        answer!(reply, fs.lookup(parent, name), found => {
            // Node 0 has the kernel remember that the name is missing.
            reply.entry(&lifetime(&fs), &found.map_or(MISSING, |stat| self.mount.attributes(&stat)), GENERATION);
        });
    }

    fn forget(&self, request: &Request, node: INodeNo, lookups: u64) {
        self.enter(request).nodes.forget(self.id(node), lookups);
    }

    fn batch_forget(&self, request: &Request, nodes: &[Forget]) {
        let mut fs = self.enter(request);
        nodes.iter().for_each(|node| fs.nodes.forget(self.id(node.ino()), node.nlookup()));
    }

    fn getattr(&self, request: &Request, node: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let mut fs = self.enter(request);
        answer!(reply, fs.stat(self.id(node)), stat => reply.attr(&lifetime(&fs), &self.mount.attributes(&stat)));
    }

    fn setattr(
        &self,
        request: &Request,
        node: INodeNo,
        changes: SetAttr,
        _: Option<FileHandle>,
        clears_set_id: bool,
        reply: ReplyAttr,
    ) {
        let (mut fs, id) = (self.enter(request), self.id(node));
        let SetAttr { uid, gid, size, .. } = changes;
        let (mode, atime, mtime) = (
            changes.mode.map(|mode| mode.bits().into()),
            changes.atime.map(to_timespec),
            changes.mtime.map(to_timespec),
        );
        let new = NewAttributes { mode, uid, gid, size, atime, mtime, clears_set_id };
        let changed =
            if fs.is_witness(request.pid()) { fs.stat(id) } else { fs.set_attributes(id, &new) };
        answer!(reply, changed, stat => reply.attr(&lifetime(&fs), &self.mount.attributes(&stat)));
    }

    fn readlink(&self, request: &Request, node: INodeNo, reply: ReplyData) {
        let mut fs = self.enter(request);
        let link = fs.nodes.handle(self.id(node), Access::Path);
        answer!(reply, link.and_then(|link| link.read_link("")), target => reply.data(&target));
    }

    fn mknod(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        kind: FileType,
        mode: Mode,
        _: Mode,
        _: u32,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let kind = to_kind(kind);
        self.make(request, parent, name, &NewKind::Node(kind), creation(owner, mode), reply);
    }

    fn mkdir(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: Mode,
        _: Mode,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        self.make(request, parent, name, &NewKind::Dir, creation(owner, mode), reply);
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyEntry,
    ) {
        let kind = NewKind::Symlink(target.as_os_str().as_bytes());
        self.make(request, parent, name, &kind, creation(owner, Mode::empty()), reply);
    }

    fn tmpfile(
        &self,
        request: &Request,
        parent: INodeNo,
        mode: Mode,
        _: Mode,
        _: OpenFlags,
        _: bool,
        owner: Owner,
        _: &[SecurityContext<'_>],
        reply: ReplyCreate,
    ) {
        let mut fs = self.enter(request);
        answer!(reply, fs.make_unnamed(self.id(parent), creation(owner, mode)), stat => {
            reply.created(&lifetime(&fs), &self.mount.attributes(&stat), GENERATION, FileHandle(0), FopenFlags::FOPEN_KEEP_CACHE);
        });
    }

    fn link(
        &self,
        request: &Request,
        node: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let mut fs = self.enter(request);
        let is_repeat = fs.begin_once(request.request_id().0);
        let linked = fs.link(self.id(node), self.id(parent), name.as_bytes(), is_repeat);
        answer!(reply, linked, stat => reply.entry(&lifetime(&fs), &self.mount.attributes(&stat), GENERATION));
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, false, reply);
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(request, parent, name, true, reply);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let mut fs = self.enter(request);
        let is_repeat = fs.begin_once(request.request_id().0);
        let (from, to) =
            ((self.id(parent), name.as_bytes()), (self.id(new_parent), new_name.as_bytes()));
        let flags = rustix::fs::RenameFlags::from_bits_retain(flags.bits());
        answer!(reply, fs.rename(from, to, flags, is_repeat), () => reply.ok());
    }

    fn read(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let mut fs = self.enter(request);
        if size >= READAHEAD_BYTES {
            fs.bursts.interrupt();
        }
        answer!(reply, fs.nodes.handle(self.id(node), Access::Read), file => {
            answer!(reply, fs.read_cached(&file, offset, size as usize), cached => match cached {
                Some(bytes) => reply.data(bytes),
                None => self.background.run(move || {
                    let mut bytes = vec![0; size as usize];
                    answer!(reply, file.read_at(&mut bytes, offset), read => reply.data(&bytes[..read]));
                }),
            });
        });
    }

    fn write(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        bytes: &[u8],
        flags: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let clears_set_id = flags.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        let mut fs = self.enter(request);
        let written = fs.write(self.id(node), offset, bytes, clears_set_id);
        answer!(reply, written, written => reply.written(written as u32));
    }

    fn fallocate(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u64,
        mode: FallocateFlags,
        reply: ReplyEmpty,
    ) {
        let mode = rustix::fs::FallocateFlags::from_bits_retain(mode.bits() as u32);
        answer!(reply, self.enter(request).allocate(self.id(node), offset..offset + length, mode), () => reply.ok());
    }

    fn copy_file_range(
        &self,
        request: &Request,
        from: INodeNo,
        _: FileHandle,
        from_offset: u64,
        to: INodeNo,
        _: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyCopyFileRange,
    ) {
        let mut fs = self.enter(request);
        let copied = fs.copy((self.id(from), from_offset), (self.id(to), to_offset), length);
        answer!(reply, copied, copied => reply.copied(copied as u64));
    }

    fn lseek(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        offset: u64,
        whence: Whence,
        reply: ReplyLseek,
    ) {
        let to =
            if whence == Whence::Data { SeekFrom::Data(offset) } else { SeekFrom::Hole(offset) };
        let mut fs = self.enter(request);
        let file = fs.nodes.handle(self.id(node), Access::Read);
        answer!(reply, file.and_then(|file| rustix::fs::seek(&file, to)), offset => reply.offset(offset));
    }

    fn fsync(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        self.sync(request, node, only_data, reply);
    }

    fn fsyncdir(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        only_data: bool,
        reply: ReplyEmpty,
    ) {
        self.sync(request, node, only_data, reply);
    }

    fn readdirplus(
        &self,
        request: &Request,
        node: INodeNo,
        _: FileHandle,
        position: u64,
        mut reply: ReplyDirectoryPlus,
    ) {
        answer!(reply, self.list(&mut self.enter(request), self.id(node), position, &mut reply), () => reply.ok());
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        let fs = self.enter(request);
        let (parking, files) = (fs.nodes.parking.clone(), fs.files.clone());
        self.background.run(move || {
            parking.sweep();
            answer!(reply, rustix::fs::fstatvfs(&files.tree), room => {
                let (block, fragment) = (room.f_bsize as u32, room.f_frsize as u32);
                reply.statfs(room.f_blocks, room.f_bfree, room.f_bavail, room.f_files, room.f_ffree, block, 255, fragment);
            });
        });
    }

    fn getxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        answer_xattr(self.enter(request).get_xattr(self.id(node), name.as_bytes()), room, reply);
    }

    fn listxattr(&self, request: &Request, node: INodeNo, room: u32, reply: ReplyXattr) {
        answer_xattr(self.enter(request).list_xattrs(self.id(node)), room, reply);
    }

    fn setxattr(
        &self,
        request: &Request,
        node: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        _: u32,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.set_xattr(request, node, name, Some((value, flags)), reply);
    }

    fn removexattr(&self, request: &Request, node: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.set_xattr(request, node, name, None, reply);
    }

    // After one ENOSYS the kernel opens and closes by itself, and creates with `mknod`. So a warm
    // read never leaves it, and there are no handles to lose in a crash. Never DIRECT_IO: the kernel
    // may write a mapped page back over a direct write to it.

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        reply.error(fuser::Errno::ENOSYS);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        reply.error(fuser::Errno::ENOSYS);
    }
}

fn lifetime(fs: &Fs) -> Duration {
    if fs.files.watcher.as_ref().is_some_and(|watcher| watcher.is_exhausted()) {
        BRIEFLY
    } else {
        FOR_EVER
    }
}

fn answer_xattr(value: Result<Vec<u8>>, room: u32, reply: ReplyXattr) {
    answer!(reply, value, value => match room as usize {
        0 => reply.size(value.len() as u32),
        room if room < value.len() => reply.error(fuser::Errno::ERANGE),
        _ => reply.data(&value),
    });
}
