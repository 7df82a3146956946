//! Access to the real directory that holds the workspace. No path given here can leave it.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::{Arc, LazyLock};

use ipc::beneath::{self, Mounts};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Uid};
use rustix::io::{Errno, Result};

use crate::lifts::{Lifts, Record};

/// Identifies a file within the tree. On an ordinary filesystem it is the inode number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Inode(pub u64);

/// A directory and a name in it.
pub type Name = (Inode, Box<[u8]>);

pub const KEEP_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };

#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub inode: Inode,
    pub kind: FileType,
    /// Without the file type.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub blocks: u64,
    pub device: u64,
    pub atime: Timespec,
    pub mtime: Timespec,
    pub ctime: Timespec,
    pub born: Timespec,
    pub is_mount: bool,
}

impl Stat {
    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    pub fn is_own(&self) -> bool {
        static OWN: LazyLock<u32> = LazyLock::new(|| rustix::process::geteuid().as_raw());
        self.uid == *OWN
    }

    pub fn mtime_ms(&self) -> i64 {
        self.mtime.tv_sec.saturating_mul(1000).saturating_add(self.mtime.tv_nsec / 1_000_000)
    }
}

/// How many descriptors each of mountd's uses for them may take.
pub fn descriptor_share() -> usize {
    static SHARE: LazyLock<usize> = LazyLock::new(|| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        (limit.unwrap_or(u64::MAX) / 5).min(65_536) as usize
    });
    *SHARE
}

pub fn now() -> Timespec {
    rustix::time::clock_gettime(rustix::time::ClockId::Realtime)
}

pub fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec)
}

pub fn time_from_ms(ms: i64) -> Timespec {
    Timespec { tv_sec: ms.div_euclid(1000), tv_nsec: ms.rem_euclid(1000) * 1_000_000 }
}

/// Whether the error means that nothing is at a path, given that symlinks are not followed.
pub fn is_absent(errno: Errno) -> bool {
    matches!(errno, Errno::NOENT | Errno::NOTDIR | Errno::LOOP)
}

/// Turns "nothing there" into `None`.
pub fn present<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(errno) if is_absent(errno) => Ok(None),
        other => other.map(Some),
    }
}

/// An open file or directory.
#[derive(Debug)]
pub struct Handle {
    fd: OwnedFd,
    /// The device of the root that this was opened beneath.
    home: u64,
    lifts: Arc<Lifts>,
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Handle {
    pub fn root(fd: OwnedFd) -> Result<Self> {
        Ok(Self { home: fs::fstat(&fd)?.st_dev, fd, lifts: Arc::default() })
    }

    /// Wraps a descriptor of the same tree.
    pub fn adopt(&self, fd: OwnedFd) -> Self {
        Self { fd, home: self.home, lifts: self.lifts.clone() }
    }

    /// Opens `path` beneath this directory, without following a symlink or crossing a mount.
    pub fn open(&self, path: impl AsRef<[u8]>, flags: OFlags) -> Result<Self> {
        self.create(path, flags, 0)
    }

    pub fn create(&self, path: impl AsRef<[u8]>, flags: OFlags, mode: u32) -> Result<Self> {
        let path = if path.as_ref().is_empty() { b"." } else { path.as_ref() };
        let fd = beneath::open(self, path, flags, Mode::from_raw_mode(mode), Mounts::Refuse)?;
        Ok(self.adopt(fd))
    }

    /// Like [`Self::open`], also where the user has closed its own files or directories to itself.
    pub fn reach(&self, path: impl AsRef<[u8]>, flags: OFlags) -> Result<Self> {
        match self.open(&path, flags) {
            Err(Errno::ACCESS) => {}
            other => return other,
        }
        let mut node = self.adopt(rustix::io::fcntl_dupfd_cloexec(self, 0)?);
        for name in path.as_ref().split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            node = node.with_mode_lifted(|| node.open(name, OFlags::PATH))?;
        }
        match node.stat()? {
            stat if flags.contains(OFlags::DIRECTORY) && !stat.is_dir() => Err(Errno::NOTDIR),
            _ if flags.contains(OFlags::PATH) => Ok(node),
            _ => node.reopen(flags),
        }
    }

    pub fn open_dir(&self, path: impl AsRef<[u8]>) -> Result<Self> {
        self.reach(path, OFlags::PATH | OFlags::DIRECTORY)
    }

    /// Goes back up to the directory that this one was opened from, unless it has been moved.
    pub fn open_parent(&self, parent: Inode) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let dir =
            self.adopt(self.with_mode_lifted(|| fs::openat(self, "..", flags, Mode::empty()))?);
        if dir.stat()?.inode == parent { Ok(dir) } else { Err(Errno::NOTEMPTY) }
    }

    /// Opens a regular file for reading. Anything else at `path` counts as absent.
    pub fn open_file(&self, path: impl AsRef<[u8]>) -> Result<(Self, Stat)> {
        // NONBLOCK, because a FIFO may have taken the file's place.
        let file = match self.reach(&path, OFlags::RDONLY | OFlags::NONBLOCK) {
            Err(Errno::NXIO) => return Err(Errno::NOENT),
            other => other?,
        };
        let stat = file.stat()?;
        if stat.is_file() { Ok((file, stat)) } else { Err(Errno::NOENT) }
    }

    /// `None` if nothing has the name.
    pub fn find_child(&self, name: impl AsRef<[u8]>) -> Result<Option<Stat>> {
        present(self.with_mode_lifted(|| self.stat_child(&name)))
    }

    /// Asks the kernel whether this process has `access` to `name`, or with an empty one to itself.
    pub fn check_access(&self, name: &[u8], access: fs::Access) -> Result<()> {
        let name = if name.is_empty() { b"." } else { name };
        fs::accessat(self, name, access, AtFlags::EACCESS | AtFlags::SYMLINK_NOFOLLOW)
    }

    /// Opens the same file again, even if it has no name left.
    pub fn reopen(&self, flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let fd = self.with_mode_lifted(|| fs::open(self.magic_link(), flags, Mode::empty()))?;
        Ok(self.adopt(fd))
    }

    /// Runs `action`, and if this node's own mode is in its way, again with that mode lifted.
    /// That works for the user's own nodes, on which a command may hold a descriptor all the same.
    pub fn with_mode_lifted<T>(&self, mut action: impl FnMut() -> Result<T>) -> Result<T> {
        match action() {
            Err(Errno::ACCESS) => {}
            other => return other,
        }
        let lift = self.lifts.begin();
        let stat = self.stat()?;
        let added = !stat.mode & if stat.is_dir() { 0o700 } else { 0o600 };
        if added == 0 || !stat.is_own() {
            return Err(Errno::ACCESS);
        }
        lift.record(&Record { added, inode: stat.inode.0, path: self.absolute_path() });
        self.set_mode(stat.mode | added).or(Err(Errno::ACCESS))?;
        let result = action();
        // A write may have cleared set-id bits meanwhile.
        self.set_mode(self.stat().unwrap_or(stat).mode & !added).and(result)
    }

    /// For the root: takes back the lifts of a process that died, and records those to come.
    pub(crate) fn undo_and_record_lifts(&self, journal: Self) {
        let root = self.absolute_path();
        self.lifts.keep_journal(journal.fd, |Record { added, inode, path }| {
            let Some(path) = path.strip_prefix(&root[..]) else { return };
            if let Ok(node) = self.reach(path.strip_prefix(b"/").unwrap_or(path), OFlags::PATH)
                && let Some(stat) = node.stat().ok().filter(|stat| stat.inode.0 == inode)
            {
                let _ = node.set_mode(stat.mode & !added);
            }
        });
    }

    /// Empty if it is too long.
    fn absolute_path(&self) -> Vec<u8> {
        fs::readlinkat(fs::CWD, self.magic_link(), Vec::new()).unwrap_or_default().into_bytes()
    }

    /// A path to this very node, for the calls that do not take an `O_PATH` descriptor.
    pub fn magic_link(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn stat(&self) -> Result<Stat> {
        self.stat_child("")
    }

    /// `name` is one segment.
    pub fn stat_child(&self, name: impl AsRef<[u8]>) -> Result<Stat> {
        let flags = beneath::ITSELF | AtFlags::NO_AUTOMOUNT;
        let mask = fs::StatxFlags::BASIC_STATS | fs::StatxFlags::BTIME;
        let _unlifted = self.lifts.exclude();
        let raw = fs::statx(self, name.as_ref(), flags, mask)?;
        let time = |time: fs::StatxTimestamp| Timespec {
            tv_sec: time.tv_sec,
            tv_nsec: time.tv_nsec.into(),
        };
        // Overlay layers and subvolumes number their inodes apart.
        let layer = fs::makedev(raw.stx_dev_major, raw.stx_dev_minor) ^ self.home;
        Ok(Stat {
            inode: Inode(
                raw.stx_ino ^ (layer.wrapping_mul(0x9e37_79b9_7f4a_7c15) & (0x3f_ffff << 40)),
            ),
            kind: FileType::from_raw_mode(raw.stx_mode.into()),
            mode: u32::from(raw.stx_mode) & 0o7777,
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            links: raw.stx_nlink,
            size: raw.stx_size,
            blocks: raw.stx_blocks,
            device: fs::makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
            atime: time(raw.stx_atime),
            mtime: time(raw.stx_mtime),
            ctime: time(raw.stx_ctime),
            born: time(raw.stx_btime),
            is_mount: beneath::is_mount(self, name.as_ref(), &raw, self.home)?,
        })
    }

    /// The names in this directory, without `.` and `..`, in no order.
    pub fn list(&self) -> Result<Vec<Box<[u8]>>> {
        let listing = self.reach("", OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
        let mut entries = fs::RawDir::new(&listing, &mut buffer);
        let mut names = Vec::new();
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            if !matches!(name, b"." | b"..") {
                names.push(name.into());
            }
        }
        Ok(names)
    }

    /// With an empty `name`, reads the symlink that this handle is.
    pub fn read_link(&self, name: impl AsRef<[u8]>) -> Result<Vec<u8>> {
        Ok(fs::readlinkat(self, name.as_ref(), Vec::new())?.into_bytes())
    }

    pub fn set_mode(&self, mode: u32) -> Result<()> {
        let (mode, _unlifted) = (Mode::from_raw_mode(mode), self.lifts.exclude());
        match fs::fchmod(self, mode) {
            Err(Errno::BADF) => fs::chmod(self.magic_link(), mode),
            other => other,
        }
    }

    pub fn set_owner(&self, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        fs::chownat(self, "", uid.map(Uid::from_raw), gid.map(Gid::from_raw), beneath::ITSELF)
    }

    pub fn set_times(&self, atime: Timespec, mtime: Timespec) -> Result<()> {
        let times = fs::Timestamps { last_access: atime, last_modification: mtime };
        match fs::utimensat(self, "", &times, beneath::ITSELF) {
            // gVisor lacks the flag.
            Err(Errno::INVAL) => {
                fs::utimensat(fs::CWD, self.magic_link(), &times, AtFlags::empty())
            }
            other => other,
        }
    }

    /// Fills `buffer` unless the file ends first, and returns how much was read.
    pub fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match rustix::io::pread(self, &mut buffer[filled..], offset + filled as u64)? {
                0 => break,
                read => filled += read,
            }
        }
        Ok(filled)
    }

    pub fn write_all_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let mut written = 0;
        while written < bytes.len() {
            written += rustix::io::pwrite(self, &bytes[written..], offset + written as u64)?;
        }
        Ok(())
    }

    pub fn remove_child(&self, name: &[u8], is_dir: bool) -> Result<()> {
        let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        self.with_mode_lifted(|| fs::unlinkat(self, name, flags))
    }

    /// Gives `file` the name `name` in this directory.
    pub fn link_child(&self, name: &[u8], file: &Handle) -> Result<()> {
        self.with_mode_lifted(|| {
            fs::linkat(fs::CWD, file.magic_link(), self, name, AtFlags::SYMLINK_FOLLOW)
        })
    }

    /// Makes the directory's entries, or the file, survive a power loss.
    pub fn sync(&self) -> Result<()> {
        match fs::fsync(self) {
            Err(Errno::BADF) => fs::fsync(self.reopen(OFlags::RDONLY)?),
            other => other,
        }
    }
}

/// For log lines: quoted, with control characters and stray bytes escaped.
pub fn printable(path: &[u8]) -> &OsStr {
    OsStr::from_bytes(path)
}
