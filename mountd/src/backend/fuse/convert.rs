//! Between fuser's types and the tree's.

use std::time::{Duration, SystemTime};

use fuser::{FileAttr, FileType, INodeNo, Mode, Owner, TimeOrNow};
use rustix::fs::{FileType as Kind, Timespec};
use rustix::io::Errno;

use super::filesystem::Creation;
use super::nodes::Entry;

const KINDS: [(Kind, FileType); 7] = [
    (Kind::RegularFile, FileType::RegularFile),
    (Kind::Directory, FileType::Directory),
    (Kind::Symlink, FileType::Symlink),
    (Kind::Fifo, FileType::NamedPipe),
    (Kind::Socket, FileType::Socket),
    (Kind::CharacterDevice, FileType::CharDevice),
    (Kind::BlockDevice, FileType::BlockDevice),
];

pub const MISSING: FileAttr = FileAttr {
    ino: INodeNo(0),
    size: 0,
    blocks: 0,
    atime: SystemTime::UNIX_EPOCH,
    mtime: SystemTime::UNIX_EPOCH,
    ctime: SystemTime::UNIX_EPOCH,
    crtime: SystemTime::UNIX_EPOCH,
    kind: FileType::RegularFile,
    perm: 0,
    nlink: 0,
    uid: 0,
    gid: 0,
    rdev: 0,
    blksize: 0,
    flags: 0,
};

pub fn attributes((id, stat): &Entry) -> FileAttr {
    let (major, minor) = (rustix::fs::major(stat.device), rustix::fs::minor(stat.device));
    FileAttr {
        ino: *id,
        size: stat.size,
        blocks: stat.blocks,
        atime: to_system_time(stat.atime),
        mtime: to_system_time(stat.mtime),
        ctime: to_system_time(stat.ctime),
        crtime: to_system_time(stat.born),
        kind: KINDS
            .iter()
            .find(|(kind, _)| *kind == stat.kind)
            .map_or(FileType::RegularFile, |pair| pair.1),
        perm: stat.mode as u16,
        nlink: stat.links,
        uid: stat.uid,
        gid: stat.gid,
        rdev: (minor & 0xff) | (major << 8) | ((minor & !0xff) << 12),
        blksize: 4096,
        flags: 0,
    }
}

pub fn to_kind(kind: FileType) -> Kind {
    KINDS.iter().find(|(_, other)| *other == kind).map_or(Kind::RegularFile, |pair| pair.0)
}

pub fn creation(owner: Owner, mode: Mode, umask: Mode) -> Creation {
    Creation {
        uid: owner.uid,
        gid: owner.gid,
        mode: mode.bits().into(),
        umask: umask.bits().into(),
    }
}

pub fn to_errno(errno: Errno) -> fuser::Errno {
    // After ENOSYS the kernel would never ask again, and report every later `fsync` as done.
    let errno = if errno == Errno::NOSYS { Errno::OPNOTSUPP } else { errno };
    fuser::Errno::from_i32(errno.raw_os_error())
}

fn to_system_time(time: Timespec) -> SystemTime {
    let seconds = Duration::from_secs(time.tv_sec.unsigned_abs());
    let whole = if time.tv_sec < 0 {
        SystemTime::UNIX_EPOCH.checked_sub(seconds)
    } else {
        SystemTime::UNIX_EPOCH.checked_add(seconds)
    };
    whole
        .and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec as u64)))
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

pub fn to_timespec(time: TimeOrNow) -> Timespec {
    let TimeOrNow::SpecificTime(time) = time else {
        return Timespec { tv_sec: 0, tv_nsec: rustix::fs::UTIME_NOW };
    };
    let nanoseconds = match time.duration_since(SystemTime::UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    Timespec {
        tv_sec: nanoseconds.div_euclid(1_000_000_000) as i64,
        tv_nsec: nanoseconds.rem_euclid(1_000_000_000) as i64,
    }
}
