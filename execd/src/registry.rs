//! Finds jobs by id, in the working directory that all keepers share.
//!
//! A job is a log file, which starts with a [`Header`], and a socket that leads to its keeper.
//! The keeper locks the log until the job has ended. A lock on the directory orders the rest.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ipc::codec;
use ipc::jobs::{Exit, Info, Outcome, Usage};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::log::{Extent, HEADER_BYTES, Log};

const LOG: &str = "log";
const SOCKET: &str = "sock";
const MAX_RETENTION: Duration = Duration::from_secs(10 * 365 * 86_400);
/// Time for the followers of a killed keeper to ask again.
const MIN_LOST_RETENTION: Duration = Duration::from_secs(10);

/// Written when the job starts and when it ends.
#[derive(Serialize, Deserialize)]
struct Header {
    info: Info,
    extent: Extent,
    retention: Duration,
}

pub struct Entry {
    pub info: Info,
    pub log: Log,
}

pub struct Registry {
    directory: File,
}

impl Registry {
    /// A lock belongs to an open file, so each process opens its own.
    pub fn open() -> io::Result<Self> {
        Ok(Self { directory: File::open(".")? })
    }

    fn locked<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.directory.lock()?;
        let result = work();
        self.directory.unlock()?;
        result
    }

    /// Takes `id` for a new job, in place of one that has ended. `None` if it is still running.
    pub fn claim(&self, id: &str) -> io::Result<Option<(File, UnixListener)>> {
        let path = log_path(id);
        let create =
            || OpenOptions::new().read(true).write(true).create_new(true).mode(0o600).open(&path);
        self.locked(|| {
            let file = match create() {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                    if is_running(&File::open(&path)?)? {
                        return Ok(None);
                    }
                    remove(&path)?;
                    create()?
                }
                created => created?,
            };
            file.lock()?;
            let listener = UnixListener::bind(path.with_extension(SOCKET))?;
            listener.set_nonblocking(true)?;
            Ok(Some((file, listener)))
        })
    }

    /// Records `info`. If it holds an exit, the id is free from then on.
    pub fn save(&self, info: &Info, log: &Log, retention: Duration) -> io::Result<()> {
        let retention = retention.min(MAX_RETENTION);
        let header = Header { info: info.clone(), extent: log.extent(), retention };
        self.locked(|| {
            let written = write_header(log.file(), &header);
            if info.exit.is_some() {
                log.file().unlock()?;
                // The file's time is when it expires, so that a sweep need not open it.
                log.file().set_modified(SystemTime::now() + retention)?;
            }
            written
        })
    }

    /// Whether the job is running, and its entry as last saved.
    pub fn find(&self, id: &str) -> io::Result<(bool, Option<Entry>)> {
        self.locked(|| load(&log_path(id)))
    }

    pub fn dial(&self, id: &str) -> io::Result<UnixStream> {
        UnixStream::connect(log_path(id).with_extension(SOCKET))
    }

    /// Does nothing if `id` has passed to another job than the one with this `log`.
    pub fn forget(&self, id: &str, log: &Log) -> io::Result<()> {
        self.locked(|| match log.file().metadata()?.nlink() {
            0 => Ok(()),
            _ => remove(&log_path(id)),
        })
    }

    pub fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<Entry>>> {
        let entry = |path: PathBuf| self.locked(|| load(&path)).map(|(_, entry)| entry).transpose();
        Ok(log_paths()?.filter_map(entry))
    }

    /// Removes the jobs that have expired, and returns whether none is left.
    pub fn sweep(&self) -> io::Result<bool> {
        let mut emptied = true;
        for path in log_paths()? {
            let expires = fs::metadata(&path).and_then(|metadata| metadata.modified());
            emptied &= !expires.is_ok_and(|expires| expires > SystemTime::now())
                && matches!(self.locked(|| load(&path))?, (false, None));
        }
        Ok(emptied)
    }
}

/// An id is any text, so it is no file name.
fn log_path(id: &str) -> PathBuf {
    format!("{}.{LOG}", hex::encode(&Sha256::digest(id)[..20])).into()
}

fn log_paths() -> io::Result<impl Iterator<Item = PathBuf>> {
    let paths = fs::read_dir(".")?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|extension| extension == LOG)))
}

fn is_running(log: &File) -> io::Result<bool> {
    match log.try_lock_shared() {
        Ok(()) => Ok(false),
        Err(TryLockError::WouldBlock) => Ok(true),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

fn remove(log: &Path) -> io::Result<()> {
    let _ = fs::remove_file(log.with_extension(SOCKET));
    fs::remove_file(log)
}

/// Removes the job instead if it has expired, or ended without a header.
fn load(path: &Path) -> io::Result<(bool, Option<Entry>)> {
    let file = match File::options().read(true).write(true).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok((false, None)),
        opened => opened?,
    };
    let running = is_running(&file)?;
    let mut header = read_header(&file);
    if !running {
        if let Some(header) = header.as_mut().filter(|header| header.info.exit.is_none()) {
            header.info.last_seq += 1;
            header.info.exit =
                Some(Exit { outcome: Outcome::Lost, cause: None, usage: Usage::default() });
            write_header(&file, header)?;
            file.set_modified(SystemTime::now() + header.retention.max(MIN_LOST_RETENTION))?;
        }
        if header.is_none() || file.metadata()?.modified()? <= SystemTime::now() {
            return remove(path).map(|()| (false, None));
        }
    }
    let entry = |header: Header| Entry { info: header.info, log: Log::new(file, header.extent) };
    Ok((running, header.map(entry)))
}

fn write_header(file: &File, header: &Header) -> io::Result<()> {
    let mut bytes = vec![0; 2];
    codec::encode(header, &mut bytes)?;
    assert!(bytes.len() as u64 <= HEADER_BYTES, "every text in a header has a limit");
    let length = (bytes.len() - 2) as u16;
    bytes[..2].copy_from_slice(&length.to_le_bytes());
    file.write_all_at(&bytes, 0)
}

fn read_header(file: &File) -> Option<Header> {
    let mut length = [0; 2];
    file.read_exact_at(&mut length, 0).ok()?;
    let mut bytes = vec![0; u16::from_le_bytes(length).into()];
    file.read_exact_at(&mut bytes, 2).ok()?;
    codec::decode(&bytes, &mut Default::default()).ok()
}
