//! Errors in words for the caller.

use ipc::workspace::ErrorKind;
use rustix::io::Errno;
use store::{Context, Error, Result};

pub fn invalid(message: impl Into<String>) -> Error {
    Error::refusal(ErrorKind::Invalid, message.into(), None)
}

pub fn conflict(message: String) -> Error {
    Error::refusal(ErrorKind::Conflict, message, None)
}

pub fn worded<T>(verb: &str, path: &str, result: Result<T>) -> Result<T> {
    let Err(Error::System(errno, place)) = &result else { return result };
    let (kind, cause) = match *errno {
        Errno::NOENT => (ErrorKind::NotFound, "no such file or directory"),
        Errno::ACCESS | Errno::PERM => {
            (ErrorKind::Denied, "the workspace user does not have permission")
        }
        Errno::XDEV | Errno::BUSY => (ErrorKind::Denied, "it is on another mount"),
        Errno::NOTDIR | Errno::LOOP => {
            (ErrorKind::Conflict, "a part of the path is not a directory")
        }
        Errno::ISDIR => (ErrorKind::Conflict, "it is a directory"),
        Errno::EXIST => (ErrorKind::Conflict, "it exists and is not a directory"),
        Errno::NOTEMPTY => (ErrorKind::Conflict, "the directory is not empty"),
        Errno::INVAL | Errno::NAMETOOLONG => {
            (ErrorKind::Invalid, "a name or symlink target is not allowed")
        }
        _ => return result.context(|| format!("cannot {verb} {path:?}")),
    };
    Err(Error::refusal(kind, format!("cannot {verb} {path:?}: {place}{cause}"), Some(path)))
}
