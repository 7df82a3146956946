//! Makes the files and directories of the state, so that they are not the workspace user's.

use std::path::Path;

use ipc::own_user::{self, DIRECTORY_MODE, FILE_MODE};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::process::{getegid, getgid};

use crate::staging::unique_name;
use crate::tree::Handle;

/// Opens `name` to read and write, and makes it if need be.
pub fn file(dir: &Handle, name: impl AsRef<[u8]>) -> Result<Handle> {
    let name = name.as_ref();
    match dir.open(name, OFlags::RDWR) {
        Err(Errno::NOENT) => {}
        opened => return opened,
    }
    let flags = OFlags::RDWR | OFlags::CREATE;
    if !is_closed(dir)? {
        return dir.create(name, flags, 0o600);
    }
    own_user::run(|| {
        let file = dir.create(name, flags, FILE_MODE)?;
        // A default ACL may have taken the group's bits.
        fs::fchmod(&file, Mode::from_raw_mode(FILE_MODE)).map(|()| file)
    })
}

/// Makes a file that has a name only for a moment.
pub fn unnamed_file(dir: &Handle) -> Result<Handle> {
    let name = unique_name();
    let file = file(dir, &name)?;
    dir.remove_child(name.as_bytes(), false).map(|()| file)
}

/// Opens the directory `name`, and makes it if need be.
pub fn directory(dir: &Handle, name: &[u8]) -> Result<Handle> {
    match dir.open_dir(name) {
        Err(Errno::NOENT) => {}
        opened => return opened,
    }
    let mode = Mode::from_raw_mode(DIRECTORY_MODE);
    let make_own = || {
        fs::mkdirat(dir, name, mode)?;
        fs::chmodat(dir, name, mode, AtFlags::empty())
    };
    match if is_closed(dir)? { own_user::run(make_own) } else { fs::mkdirat(dir, name, Mode::RWXU) }
    {
        Ok(()) | Err(Errno::EXIST) => dir.open_dir(name),
        Err(errno) => Err(errno),
    }
}

/// Makes the files of a database, before SQLite would. Call it before the database is opened, and
/// again once it is in WAL mode, since SQLite removes the log of an empty one.
pub fn database(path: &Path) -> Result<()> {
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
    let dir = fs::open(dir, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    let (dir, name) = (Handle::root(dir)?, name.as_encoded_bytes());
    [&b""[..], b"-wal"].iter().try_for_each(|end| match file(&dir, [name, end].concat()) {
        // A file that is mounted there exists.
        Ok(_) | Err(Errno::XDEV) => Ok(()),
        Err(errno) => Err(errno),
    })
}

/// Whether mountd enters `dir` by a group of its own. Without privilege separation it has none.
fn is_closed(dir: &Handle) -> Result<bool> {
    Ok(getgid() != getegid() && fs::fstat(dir)?.st_gid == getgid().as_raw())
}
