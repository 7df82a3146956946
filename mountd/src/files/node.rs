//! Reading, writing, moving and removing single nodes.

use std::ops::Range;
use std::os::fd::AsFd;

use ipc::workspace::{
    ByteRange, FileInfo, FileKind, Listed, Move, NewNode, Precondition, Remove, Write,
};
use rustix::fs::FileType;
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};
use store::apply::{Edit, check_way, edit, rename};
use store::tree::{Handle, KEEP_TIME, Stat, present, time_from_ms};
use store::{Context, Result, Store, path, staging};

use super::refusal::{conflict, invalid};

pub const PIECE_BYTES: usize = 1 << 20;
const ENTRIES_PER_BATCH: usize = 1024;

/// Without the target of a symlink.
pub fn describe_node(name: &str, stat: &Stat) -> FileInfo {
    let Stat { inode, size, mode, mtime, ctime, .. } = *stat;
    let kind = match stat.kind {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Dir,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let [mtime, ctime] = [mtime, ctime].map(|time| format!("{:x}.{:x}", time.tv_sec, time.tv_nsec));
    let etag = format!("{:x}-{size:x}-{mtime}-{ctime}", inode.0);
    FileInfo { name: name.into(), kind, mode, size, mtime_ms: stat.mtime_ms(), target: None, etag }
}

/// Says too whether a symlink's target is UTF-8.
pub fn describe(dir: &Handle, name: &str) -> rustix::io::Result<(FileInfo, bool)> {
    let mut info = describe_node(name, &dir.find_child(name)?.ok_or(Errno::NOENT)?);
    let target = (info.kind == FileKind::Symlink).then(|| dir.read_link(name)).transpose()?;
    info.target = target.as_ref().map(|target| String::from_utf8_lossy(target).into_owned());
    Ok((info, target.is_none_or(|target| str::from_utf8(&target).is_ok())))
}

/// Some bytes of an open file.
pub struct Excerpt(Handle, Range<u64>);

impl Excerpt {
    pub fn send_to(self, socket: impl AsFd) -> Result<()> {
        let Self(file, Range { start: mut offset, end }) = self;
        rustix::net::sockopt::set_socket_send_buffer_size(&socket, PIECE_BYTES)?;
        while offset < end {
            let count = (end - offset).min(PIECE_BYTES as u64) as usize;
            if retry_on_intr(|| rustix::fs::sendfile(&socket, &file, Some(&mut offset), count))?
                == 0
            {
                return Err(Errno::IO).context(|| "it shrank while it was being read");
            }
        }
        Ok(())
    }
}

pub fn read(store: &Store, path: &str, range: ByteRange) -> Result<(FileInfo, Option<Excerpt>)> {
    let (parent, name) = path::split(path);
    let dir = store.files.tree.open_dir(parent)?;
    let (info, _) = describe(&dir, name)?;
    if info.kind != FileKind::File {
        return Ok((info, None));
    }
    let (file, stat) = dir.open_file(name)?;
    let bytes = match range {
        ByteRange::Span { start, length } => start..start.saturating_add(length).min(stat.size),
        ByteRange::Last(length) => stat.size.saturating_sub(length)..stat.size,
    };
    Ok((describe_node(name, &stat), (!bytes.is_empty()).then_some(Excerpt(file, bytes))))
}

/// Gives the entries by name, and then the end.
pub fn list(store: &Store, path: &str) -> Result<impl Iterator<Item = Result<Listed>> + use<>> {
    let dir = store.files.tree.open_dir(path)?;
    let mut names = dir.list()?;
    names.retain(|name| !(path.is_empty() && **name == *staging::HIDDEN_NAME.as_bytes()));
    names.sort_unstable();
    let (mut names, mut omitted) = (names.into_iter(), Some(0));
    Ok(std::iter::from_fn(move || {
        if names.len() == 0 {
            return omitted.take().map(|omitted| Ok(Listed::End { omitted }));
        }
        let mut batch = Vec::new();
        for name in names.by_ref().take(ENTRIES_PER_BATCH) {
            match str::from_utf8(&name).map(|name| describe(&dir, name)) {
                Ok(Ok((info, true))) => batch.push(info),
                // It has gone, or is no symlink any more.
                Ok(Err(Errno::NOENT | Errno::INVAL)) => {}
                Ok(Err(errno)) => return Some(Err(errno.into())),
                Ok(Ok((_, false))) | Err(_) => omitted = omitted.map(|count| count + 1),
            }
        }
        Some(Ok(Listed::Entries(batch)))
    }))
}

/// `is_whole` waits for the word that all of a file's content has come.
pub fn write(
    store: &Store,
    path: &str,
    write: &Write,
    is_whole: impl FnOnce() -> Result<()>,
) -> Result<FileInfo> {
    let &Write { ref node, mode, mtime_ms, ref precondition, ref caller, .. } = write;
    let (files, (parent, name)) = (&store.files, path::split(path));
    let mode = mode.map(|mode| mode & 0o7777);
    let check = |stat: Option<&Stat>| match (stat.map(Stat::is_dir), matches!(node, NewNode::Dir)) {
        (Some(true), false) => Err(Errno::ISDIR.into()),
        (Some(false), true) => Err(Errno::EXIST.into()),
        _ => check_precondition(precondition, path, stat),
    };
    // Once before the content, so that a refusal comes at once.
    let existing = match files.tree.open_dir(parent) {
        Err(Errno::NOENT) => None,
        dir => dir?.find_child(name)?,
    };
    check_way(&files.tree, path)?;
    check(existing.as_ref())?;
    let staged = match node {
        NewNode::File { content } => {
            let (staged, file) = files.staging.create_file("")?;
            pour(content, &file)?;
            is_whole()?;
            let kept_mode = existing.filter(Stat::is_file).map_or(0o644, |stat| stat.mode & 0o777);
            file.set_mode(mode.unwrap_or(kept_mode))?;
            Some((staged, file))
        }
        NewNode::Symlink { target } => Some(files.staging.create_symlink(target)?),
        NewNode::Dir => None,
    };
    // The descriptor is closed here, or watchers would take its closing for another write.
    let set_time = |(staged, node): (_, Handle)| {
        mtime_ms.map_or(Ok(()), |ms| node.set_times(KEEP_TIME, time_from_ms(ms))).map(|()| staged)
    };
    let staged = staged.map(set_time).transpose()?;
    let change = staged.as_ref().map_or(Edit::MakeDir { mode, mtime_ms }, Edit::Place);
    let info = store.transact(|txn| {
        edit(txn, path, &change, check)?;
        describe_written(store, path)
    })?;
    tracing::info!(path, bytes = info.size, %caller, "file written");
    Ok(info)
}

pub fn describe_written(store: &Store, path: &str) -> Result<FileInfo> {
    let (parent, name) = path::split(path);
    let found = present(store.files.tree.open_dir(parent).and_then(|dir| describe(&dir, name)))?;
    let gone = || conflict(format!("{path:?} was removed as soon as it was written"));
    Ok(found.ok_or_else(gone)?.0)
}

pub fn move_to(store: &Store, from: &str, to: &str, call: &Move) -> Result<FileInfo> {
    if from.is_empty() || to.is_empty() {
        return Err(invalid("the workspace itself cannot be moved or replaced"));
    }
    if path::ancestors(to).any(|ancestor| ancestor == from) {
        return Err(invalid(format!("{from:?} cannot be moved into itself")));
    }
    let check = |node: &Stat, old: Option<&Stat>| {
        check_precondition(&call.precondition, from, Some(node))?;
        let cause = match old {
            None => return Ok(()),
            Some(old) if old.inode == node.inode => "is the same file",
            Some(old) if old.is_dir() => "is a directory: give the whole new path",
            Some(_) if node.is_dir() => "exists, and a directory replaces nothing",
            Some(_) if !call.overwrite => "exists: set 'overwrite' to replace it",
            Some(_) => return Ok(()),
        };
        Err(conflict(format!("cannot move {from:?}: {to:?} {cause}")))
    };
    let info = store.transact(|txn| {
        rename(txn, from, to, check)?;
        describe_written(store, to)
    })?;
    tracing::info!(path = from, to, caller = %call.caller, "file moved");
    Ok(info)
}

pub fn remove(store: &Store, path: &str, remove: &Remove) -> Result<()> {
    let &Remove { recursive, ref precondition, ref caller, .. } = remove;
    if path.is_empty() {
        return Err(invalid("the workspace itself cannot be removed"));
    }
    store.files.tree.open_dir(path::split(path).0)?;
    let check = |stat: Option<&Stat>| {
        check_precondition(precondition, path, Some(stat.ok_or(Errno::NOENT)?))
    };
    store.transact(|txn| edit(txn, path, &Edit::Remove { recursive }, check))?;
    tracing::info!(path, recursive, %caller, "file deleted");
    Ok(())
}

pub fn check_precondition(
    precondition: &Precondition,
    path: &str,
    stat: Option<&Stat>,
) -> Result<()> {
    Ok(precondition.check(path, stat.map(|stat| describe_node("", stat)).as_ref())?)
}

/// Moves all that comes from a socket into a file, with one copy.
fn pour(socket: impl AsFd, file: &Handle) -> rustix::io::Result<()> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC)?;
    // A user's quota for pipes may be used up, and a small one works too.
    fcntl_setpipe_size(&inlet, PIECE_BYTES).ok();
    let flags = SpliceFlags::empty();
    loop {
        let mut left = retry_on_intr(|| splice(&socket, None, &inlet, None, PIECE_BYTES, flags))?;
        if left == 0 {
            return Ok(());
        }
        while left > 0 {
            left -= retry_on_intr(|| splice(&outlet, None, file, None, left, flags))?;
        }
    }
}
