//! A tar stream into a directory. All of it is staged first, so a bad one changes nothing.

use std::collections::HashMap;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;

use ipc::workspace::{Unpack, Unpacked};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use store::apply::{Attributes, StagedTree, check_way, merge};
use store::tree::{Handle, KEEP_TIME, time_from_ms};
use store::{Context, Error, Result, Store, path, staging};
use tarball::{Entry, Kind};

use super::node::PIECE_BYTES;
use super::refusal::invalid;

const MAX_ENTRIES: usize = 2_000_000;
const MAX_BYTES: u64 = 256 << 30;
/// Removing a staged tree takes a descriptor for each level.
const MAX_DEPTH: usize = 128;
/// The paths of directories are held in memory.
const MAX_DIR_PATH_BYTES: usize = 32 << 20;

/// `is_whole` waits for the word that all of the stream has come.
pub fn unpack(
    store: &Store,
    path: &str,
    call: &Unpack,
    is_whole: impl FnOnce() -> Result<()>,
) -> Result<Unpacked> {
    // Before the content, so that a refusal comes at once.
    match store.files.tree.open_dir(path) {
        Err(Errno::NOENT) => drop(check_way(&store.files.tree, path)?),
        other => drop(other?),
    }
    let (staged, top) = store.files.staging.create_dir()?;
    let mut stager = Stager {
        destination: path,
        dir: (String::new(), top.open_dir("")?),
        tree: StagedTree { staged, top, dirs: HashMap::from([Default::default()]), files: vec![] },
        dir_path_bytes: 0,
        buffer: vec![0; PIECE_BYTES],
        done: Unpacked::default(),
    };
    let content = UnixStream::from(call.content.clone().into_owned()?);
    tarball::read(content, |entry, bytes| stager.add(entry, bytes).map_err(Fault))
        .map_err(|it| it.0)?;
    is_whole()?;
    stager.tree.seal()?;
    store.transact(|txn| merge(txn, path, &stager.tree))?;
    let Unpacked { entries, bytes, .. } = stager.done;
    tracing::info!(path, entries, bytes, caller = %call.caller, "archive unpacked");
    Ok(stager.done)
}

/// Makes a failure to read the stream the client's fault.
struct Fault(Error);

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self(bad(error))
    }
}

fn bad(cause: impl ToString) -> Error {
    invalid(format!("bad archive: {:.1000}", cause.to_string()))
}

struct Stager<'a> {
    destination: &'a str,
    tree: StagedTree,
    /// The one that the last entry was in.
    dir: (String, Handle),
    dir_path_bytes: usize,
    buffer: Vec<u8>,
    done: Unpacked,
}

impl Stager<'_> {
    fn add(&mut self, entry: Entry, content: &mut dyn Read) -> Result<()> {
        let shown = || format!("{:?}", String::from_utf8_lossy(&entry.path));
        let refuse = |cause: &str| bad(format_args!("{:.300}: {cause}", shown()));
        let path = str::from_utf8(&entry.path).map_err(|_| refuse("its name is not UTF-8"))?;
        self.admit(path, &entry.kind).map_err(|cause| refuse(&cause))?;
        self.stage(path, &entry, content).map_err(|error| match error.errno() {
            Some(Errno::EXIST | Errno::ISDIR) => {
                refuse("it is, or leads through, a name that another entry gives another type")
            }
            Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::PERM)
                if matches!(entry.kind, Kind::HardLink { .. } | Kind::Symlink { .. }) =>
            {
                refuse("the link's target is missing or not allowed")
            }
            _ => Err::<(), _>(error).context(|| format!("at {}", shown())).unwrap_err(),
        })
    }

    fn admit(&mut self, path: &str, kind: &Kind) -> std::result::Result<(), String> {
        let full = path::join(self.destination, path);
        path::check_length(&full)?;
        if let Kind::File { size } = kind {
            self.done.bytes = self.done.bytes.saturating_add(*size);
        }
        let count = (self.done.entries as usize).max(self.tree.dirs.len());
        Err(match () {
            () if staging::is_hidden(&full) => "its name is reserved".into(),
            () if path.is_empty() && *kind != Kind::Dir => "it has no name".into(),
            () if path.split('/').count() > MAX_DEPTH => {
                format!("it is over {MAX_DEPTH} levels deep")
            }
            () if count >= MAX_ENTRIES => format!("there are over {MAX_ENTRIES} entries"),
            () if self.done.bytes > MAX_BYTES => {
                format!("the files are over {} GiB", MAX_BYTES >> 30)
            }
            () if self.dir_path_bytes > MAX_DIR_PATH_BYTES => {
                format!("the directories' paths are over {} MiB", MAX_DIR_PATH_BYTES >> 20)
            }
            () => return Ok(()),
        })
    }

    fn stage(&mut self, path: &str, entry: &Entry, content: &mut dyn Read) -> Result<()> {
        let ((parent, name), mode) = (path::split(path), entry.mode & 0o1777);
        self.enter(if entry.kind == Kind::Dir { path } else { parent })?;
        let dir = &self.dir.1;
        let node = match &entry.kind {
            Kind::Special => {
                self.done.skipped += 1;
                return Ok(());
            }
            Kind::Dir => {
                self.tree
                    .dirs
                    .insert(path.into(), Some(Attributes { mode, mtime_ms: entry.mtime_ms }));
                None
            }
            Kind::HardLink { target } => {
                let file = self.tree.top.open(target, OFlags::PATH)?;
                replacing(dir, name, || dir.link_child(name.as_bytes(), &file))?;
                None
            }
            Kind::Symlink { target } => {
                replacing(dir, name, || fs::symlinkat(&target[..], dir, name))?;
                Some(dir.open(name, OFlags::PATH)?)
            }
            &Kind::File { size } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL;
                let file = replacing(dir, name, || dir.create(name, flags, mode))?;
                for offset in (0..size).step_by(PIECE_BYTES) {
                    let piece =
                        &mut self.buffer[..(size - offset).min(PIECE_BYTES as u64) as usize];
                    content.read_exact(piece).map_err(bad)?;
                    file.write_all_at(piece, offset)?;
                }
                let stat = file.stat()?;
                (stat.mode != mode).then(|| file.set_mode(mode)).transpose()?;
                self.tree.files.push(stat.inode);
                Some(file)
            }
        };
        self.done.entries += 1;
        Ok(node.map_or(Ok(()), |node| node.set_times(KEEP_TIME, time_from_ms(entry.mtime_ms)))?)
    }

    /// Makes the directory, and those above it. `EEXIST` if a file or a symlink has its name.
    fn enter(&mut self, path: &str) -> rustix::io::Result<()> {
        if self.dir.0 == path {
            return Ok(());
        }
        for prefix in path::prefixes(path) {
            if !self.tree.dirs.contains_key(prefix) {
                let (parent, name) = path::split(prefix);
                fs::mkdirat(self.tree.top.open_dir(parent)?, name, Mode::RWXU)?;
                self.tree.dirs.insert(prefix.into(), None);
                self.dir_path_bytes += prefix.len();
            }
        }
        self.dir = (path.into(), self.tree.top.open_dir(path)?);
        Ok(())
    }
}

/// A later entry replaces an earlier one, unless that is a directory.
fn replacing<T>(
    dir: &Handle,
    name: &str,
    make: impl Fn() -> rustix::io::Result<T>,
) -> rustix::io::Result<T> {
    match make() {
        Err(Errno::EXIST) => dir.remove_child(name.as_bytes(), false).and_then(|()| make()),
        other => other,
    }
}
