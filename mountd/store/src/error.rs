//! What can go wrong, sorted by what a caller does about it.

use std::fmt::Display;
use std::path::PathBuf;

use ipc::workspace::ErrorKind;
use rusqlite::ErrorCode;
use rustix::io::Errno;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The message leads up to the cause.
    #[error("{1}{0}")]
    System(Errno, String),
    /// The index cannot be reached just now. Its open transaction may be gone.
    #[error("the index failed: {0}")]
    Index(rusqlite::Error),
    /// The index cannot be trusted, and is rebuilt.
    #[error("the index is damaged ({0})")]
    Damaged(String),
    #[error(
        "the index {path:?} has format {found}, and this computerd reads up to format {known}: \
         run a newer computerd, or delete the index to have it rebuilt"
    )]
    NewerFormat { path: PathBuf, found: i64, known: i64 },
    /// It reaches the caller as it is.
    #[error("{0}")]
    Refused(#[from] ipc::workspace::Error),
}

impl Error {
    pub fn refusal(kind: ErrorKind, message: String, path: Option<&str>) -> Self {
        ipc::workspace::Error { kind, message, path: path.map(str::to_owned) }.into()
    }

    pub fn errno(&self) -> Option<Errno> {
        if let Self::System(errno, _) = self { Some(*errno) } else { None }
    }

    pub fn is_disk_full(&self) -> bool {
        match self {
            Self::Index(error) => error.sqlite_error_code() == Some(ErrorCode::DiskFull),
            _ => matches!(self.errno(), Some(Errno::NOSPC | Errno::DQUOT)),
        }
    }
}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::System(errno, String::new())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Errno::from_io_error(&error)
            .map_or_else(|| Self::System(Errno::IO, format!("{error}: ")), Self::from)
    }
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        use ErrorCode::{ConstraintViolation, DatabaseCorrupt, NotADatabase};
        use rusqlite::Error::{FromSqlConversionFailure, InvalidColumnType, Utf8Error};
        let is_damage =
            matches!(error, FromSqlConversionFailure(..) | InvalidColumnType(..) | Utf8Error(..))
                || matches!(
                    error.sqlite_error_code(),
                    Some(DatabaseCorrupt | NotADatabase | ConstraintViolation)
                )
                || error.to_string().starts_with("no such table");
        if is_damage { Self::Damaged(error.to_string()) } else { Self::Index(error) }
    }
}

/// The only JSON here is what the index holds.
impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::Damaged(error.to_string())
    }
}

pub trait Context<T> {
    /// Says what a failed system call was for.
    fn context<D: Display>(self, what: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for std::result::Result<T, E> {
    fn context<D: Display>(self, what: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| match error.into() {
            Error::System(errno, rest) => Error::System(errno, format!("{}: {rest}", what())),
            other => other,
        })
    }
}
