//! Where records are: on the disk, or in memory while the disk is full.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use ipc::link::Dialer;
use ipc::{Channel, Fd};
use rustix::fs::MemfdFlags;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::door::{Address, Door};
use crate::identity;

const LOG: &str = "log";

/// What a record is filed under. An id is any text, so it is no file name.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(String);

impl Key {
    pub fn of(id: &str) -> Self {
        Self(hex::encode(&Sha256::digest(id)[..20]))
    }

    fn file(&self) -> PathBuf {
        format!("{}.{LOG}", self.0).into()
    }

    fn socket(&self) -> PathBuf {
        format!("{}.sock", self.0).into()
    }
}

/// Holds a file and the way to a keeper for each key. Every method needs the registry's lock.
pub trait Medium {
    fn keys(&self) -> io::Result<Vec<Key>>;
    /// A lock belongs to an open file, so this always opens it anew.
    fn open(&self, key: &Key) -> io::Result<Option<File>>;
    fn address(&self, key: &Key) -> io::Result<Address>;
    fn create(&self, key: &Key) -> io::Result<(File, Door)>;
    fn rename(&self, key: &Key, to: &Key) -> io::Result<()>;
    fn remove(&self, key: &Key) -> io::Result<()>;
}

/// The working directory, which all keepers share.
pub struct Disk;

impl Disk {
    /// Needs no lock.
    pub fn modified(&self, key: &Key) -> io::Result<std::time::SystemTime> {
        fs::metadata(key.file())?.modified()
    }
}

impl Medium for Disk {
    fn keys(&self) -> io::Result<Vec<Key>> {
        let names = fs::read_dir(".")?.flatten().flat_map(|entry| entry.file_name().into_string());
        let key = |name: String| Some(Key(name.strip_suffix(LOG)?.strip_suffix('.')?.to_owned()));
        Ok(names.filter_map(key).collect())
    }

    fn open(&self, key: &Key) -> io::Result<Option<File>> {
        match File::options().read(true).write(true).open(key.file()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            opened => opened.map(Some),
        }
    }

    fn address(&self, key: &Key) -> io::Result<Address> {
        Ok(Address::Named(key.socket()))
    }

    fn create(&self, key: &Key) -> io::Result<(File, Door)> {
        let mut options = File::options();
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = identity::own_file(|| options.open(key.file()))?;
        let listener = UnixListener::bind(key.socket())?;
        listener.set_nonblocking(true)?;
        Ok((file, Door::Named(listener)))
    }

    fn rename(&self, key: &Key, to: &Key) -> io::Result<()> {
        fs::rename(key.socket(), to.socket())?;
        fs::rename(key.file(), to.file())
            .inspect_err(|_| drop(fs::rename(to.socket(), key.socket())))
    }

    fn remove(&self, key: &Key) -> io::Result<()> {
        let _ = fs::remove_file(key.socket());
        fs::remove_file(key.file())
    }
}

/// Memory files that wait in the queue of a socket, of which every keeper has both ends.
pub struct Shelf {
    back: Channel,
    front: RefCell<Channel>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Shelved {
    key: Key,
    file: Fd,
    keeper: Dialer,
}

impl Shelf {
    /// Well within what the queue holds.
    pub const MAX_RECORDS: usize = 64;

    pub fn new((back, front): (Fd, Fd)) -> io::Result<Self> {
        let (back, front) = (Channel::new(back.into_owned()?), Channel::new(front.into_owned()?));
        back.socket().set_nonblocking(true)?;
        front.socket().set_nonblocking(true)?;
        Ok(Self { back, front: front.into() })
    }

    fn edit<T>(&self, change: impl FnOnce(&mut Vec<Shelved>) -> T) -> io::Result<T> {
        let mut front = self.front.borrow_mut();
        let mut all: Vec<_> = std::iter::from_fn(|| front.recv().ok()).collect();
        let result = change(&mut all);
        all.iter().try_for_each(|shelved| self.back.send(shelved)).map(|()| result)
    }

    fn find(&self, key: &Key) -> io::Result<Option<Shelved>> {
        self.edit(|all| all.iter().find(|shelved| shelved.key == *key).cloned())
    }
}

impl Medium for Shelf {
    fn keys(&self) -> io::Result<Vec<Key>> {
        self.edit(|all| all.iter().map(|shelved| shelved.key.clone()).collect())
    }

    fn open(&self, key: &Key) -> io::Result<Option<File>> {
        self.find(key)?.map(|shelved| reopen(shelved.file.as_fd())).transpose()
    }

    fn address(&self, key: &Key) -> io::Result<Address> {
        Ok(Address::Linked(self.find(key)?.ok_or(ErrorKind::NotFound)?.keeper))
    }

    fn create(&self, key: &Key) -> io::Result<(File, Door)> {
        let create = || Ok(rustix::fs::memfd_create("job", MemfdFlags::CLOEXEC)?.into());
        let file = Fd::new(identity::own_file(create)?);
        let (keeper, acceptor) = ipc::link::link()?;
        let own = reopen(file.as_fd())?;
        self.edit(|all| all.push(Shelved { key: key.clone(), file, keeper }))?;
        Ok((own, Door::Linked(acceptor)))
    }

    fn rename(&self, key: &Key, to: &Key) -> io::Result<()> {
        self.edit(|all| all.iter_mut().filter(|s| s.key == *key).for_each(|s| s.key = to.clone()))
    }

    fn remove(&self, key: &Key) -> io::Result<()> {
        self.edit(|all| all.retain(|shelved| shelved.key != *key))
    }
}

fn reopen(file: BorrowedFd<'_>) -> io::Result<File> {
    File::options().read(true).write(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
