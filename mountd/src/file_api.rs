//! Reading and writing single files for the HTTP API, with the workspace user's rights.
//! To sync these are local changes, like a command's.

use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result};
use ipc::call::{Items, Responder};
use ipc::codec::Fd;
use ipc::workspace::{
    ByteRange, ChangedPath, Changes, ErrorKind, FileInfo, FileKind, ListDirectory, Listed, NewNode,
    Opened, Precondition, ReadFile, Remove, Watch, Write,
};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::FileType;
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice};

use crate::changes::Mark;
use crate::editor::{Dir, Editor, PARENT_MODE, Policy};
use crate::staging::{self, hand_over};
use crate::tree::{Handle, KEEP_TIME, Stat, present, time_from_ms};
use crate::workspace::{Files, Workspace};
use crate::{path, refusal, unique_name};

const PIECE_BYTES: usize = 1 << 20;
const BATCH: usize = 1024;

/// Checks a path from the API, and returns it in its plain form.
pub fn check_path(given: &str) -> Result<String> {
    let checked = path::normalise(given).and_then(|path| path::check_length(&path).map(|()| path));
    let checked = checked.and_then(|path| {
        if staging::is_hidden(&path) { Err("its name is reserved".into()) } else { Ok(path) }
    });
    checked.map_err(|cause| refusal(ErrorKind::Invalid, format!("bad path: {cause}"), None))
}

fn describe(dir: &Handle, name: &str, stat: &Stat) -> Result<FileInfo> {
    let kind = match stat.kind {
        FileType::RegularFile => FileKind::File,
        FileType::Directory => FileKind::Dir,
        FileType::Symlink => FileKind::Symlink,
        _ => FileKind::Other,
    };
    let target = (kind == FileKind::Symlink).then(|| dir.read_link(name)).transpose()?;
    let target = target.map(|target| String::from_utf8_lossy(&target).into_owned());
    Ok(FileInfo {
        name: name.into(),
        kind,
        mode: stat.mode,
        size: stat.size,
        mtime_ms: stat.mtime_ms(),
        target,
        etag: format!(
            "{:x}-{:x}-{:x}.{:x}-{:x}.{:x}",
            stat.inode,
            stat.size,
            stat.mtime.tv_sec,
            stat.mtime.tv_nsec,
            stat.ctime.tv_sec,
            stat.ctime.tv_nsec
        ),
    })
}

/// Moves all that comes from a socket into a file, with one copy.
fn pour(socket: &Fd, file: &Handle) -> rustix::io::Result<()> {
    let (outlet, inlet) = pipe_with(PipeFlags::CLOEXEC)?;
    // A user's quota for pipes may be used up, and a small one works too.
    fcntl_setpipe_size(&inlet, PIECE_BYTES).ok();
    let flags = SpliceFlags::empty();
    loop {
        let mut left = retry_on_intr(|| splice(socket, None, &inlet, None, PIECE_BYTES, flags))?;
        if left == 0 {
            return Ok(());
        }
        while left > 0 {
            left -= retry_on_intr(|| splice(&outlet, None, file, None, left, flags))?;
        }
    }
}

impl Workspace {
    pub fn read_file(
        &self,
        path: &str,
        range: ByteRange,
        call: Responder<'_, ReadFile>,
    ) -> Result<()> {
        let (parent, name) = path::split(path);
        let dir = self.open_as_user(parent)?;
        let stat = dir.stat_child(name)?;
        if !stat.is_file() {
            call.reply(&Opened { info: describe(&dir, name, &stat)?, content: None })?;
            return Ok(());
        }
        let (file, stat) = dir.open_file(name)?;
        if !stat.readable_by(&self.files.user) {
            return Err(Errno::ACCESS.into());
        }
        let (mut offset, end) = match range {
            ByteRange::Span { start, length } => {
                (start, start.saturating_add(length).min(stat.size))
            }
            ByteRange::Last(length) => (stat.size.saturating_sub(length), stat.size),
        };
        let sockets = (offset < end).then(UnixStream::pair).transpose()?;
        let (near, far) = sockets.unzip();
        call.reply(&Opened { info: describe(&dir, name, &stat)?, content: far.map(Fd::new) })?;
        let Some(near) = near else { return Ok(()) };
        rustix::net::sockopt::set_socket_send_buffer_size(&near, PIECE_BYTES)?;
        while offset < end {
            let count = (end - offset).min(PIECE_BYTES as u64) as usize;
            let sent =
                retry_on_intr(|| rustix::fs::sendfile(&near, &file, Some(&mut offset), count))?;
            anyhow::ensure!(sent > 0, "it shrank while it was being read");
        }
        Ok(())
    }

    pub fn list_directory(&self, path: &str, call: Responder<'_, ListDirectory>) -> Result<()> {
        let dir = self.open_as_user(path)?;
        if !dir.stat()?.readable_by(&self.files.user) {
            return Err(Errno::ACCESS.into());
        }
        let mut names = dir.list()?;
        names.sort_unstable();
        let call = call.reply(&())?;
        let (mut batch, mut omitted) = (Vec::new(), 0);
        for name in &names {
            let Ok(name) = str::from_utf8(name) else {
                omitted += 1;
                continue;
            };
            // One that goes meanwhile is left out.
            if let Some(stat) = present(dir.stat_child(name))?
                .filter(|_| !(path.is_empty() && staging::is_hidden(name)))
            {
                let is_link = stat.kind == FileType::Symlink;
                if is_link && dir.read_link(name).is_ok_and(|to| str::from_utf8(&to).is_err()) {
                    omitted += 1;
                } else {
                    batch.extend(describe(&dir, name, &stat).ok());
                }
            }
            if batch.len() == BATCH {
                call.send(&Listed::Entries(std::mem::take(&mut batch)))?;
            }
        }
        if !batch.is_empty() {
            call.send(&Listed::Entries(batch))?;
        }
        Ok(call.send(&Listed::End { omitted })?)
    }

    /// What is at `path`, if the workspace user could put something there.
    fn check_writable(&self, path: &str) -> Result<Option<Stat>> {
        let (mut parent, name) = path::split(path);
        let mut is_direct = true;
        let dir = loop {
            match self.open_as_user(parent) {
                Err(Errno::NOENT) if !parent.is_empty() => {
                    (parent, is_direct) = (path::split(parent).0, false)
                }
                other => break other?,
            }
        };
        let existing = if is_direct { present(dir.stat_child(name))? } else { None };
        check_entry_rights(&self.files, &dir.stat()?, existing.as_ref())?;
        Ok(existing)
    }

    fn check_precondition(&self, path: &str, precondition: &Precondition) -> Result<()> {
        let (parent, name) = path::split(path);
        let mut current = None;
        if let Some(dir) = present(self.open_as_user(parent))?
            && let Some(stat) = present(dir.stat_child(name))?
        {
            current = Some(describe(&dir, name, &stat)?);
        }
        Ok(precondition.check(path, current.as_ref())?)
    }

    pub fn write(
        &self,
        path: &str,
        write: &Write,
        call: &mut Responder<'_, Write>,
    ) -> Result<FileInfo> {
        let &Write { ref node, mode, mtime_ms, ref precondition, .. } = write;
        let existing = self.check_writable(path)?;
        let is_dir = matches!(node, NewNode::Dir);
        match existing {
            Some(stat) if stat.is_dir() && !is_dir => return Err(Errno::ISDIR.into()),
            Some(stat) if !stat.is_dir() && is_dir => return Err(Errno::EXIST.into()),
            _ => {}
        }
        self.check_precondition(path, precondition)?;
        let mode = mode.map(|mode| mode & 0o7777);
        // Start-up clears the staging directory, so it has to be over.
        self.wait_until_serving()?;
        let batch = self.staging.batch(unique_name())?;
        match node {
            NewNode::File { content } => {
                let file = batch.create_file(0)?;
                pour(content, &file)?;
                call.input()?;
                let kept_mode =
                    existing.filter(Stat::is_file).map_or(0o644, |stat| stat.mode & 0o777);
                hand_over(&file, &self.files.user, Some(mode.unwrap_or(kept_mode)), mtime_ms)?;
            }
            NewNode::Symlink { target } => {
                hand_over(&batch.create_symlink(0, target)?, &self.files.user, None, mtime_ms)?
            }
            NewNode::Dir => {}
        }
        self.edit(path, |editor, policy| {
            self.check_precondition(path, precondition)?;
            let (parent, name) = path::split(path);
            policy.may_replace = false;
            let dir = editor.ensure_dir(parent, policy)?;
            if !is_dir {
                policy.may_replace = true;
                let stat = editor.place(&dir, name.as_bytes(), &batch, 0, policy)?;
                self.files.changes.note(|marks| marks.mark_inode(stat.inode, 0..u64::MAX));
            } else if !name.is_empty() {
                editor.make_dir(&dir, name.as_bytes(), mode.unwrap_or(PARENT_MODE), policy)?;
                editor.adjust(&dir, name.as_bytes(), FileType::Directory, |dir| {
                    mode.map_or(Ok(()), |mode| dir.set_mode(mode))?;
                    mtime_ms.map_or(Ok(()), |ms| dir.set_times(KEEP_TIME, time_from_ms(ms)))
                })?;
            }
            describe(&dir.handle, name, &dir.handle.stat_child(name)?)
        })
    }

    pub fn remove(&self, path: &str, remove: &Remove) -> Result<()> {
        let &Remove { recursive, ref precondition, .. } = remove;
        if path.is_empty() {
            return Err(refusal(
                ErrorKind::Invalid,
                "the workspace itself cannot be removed".into(),
                None,
            ));
        }
        self.check_writable(path)?.ok_or(Errno::NOENT)?;
        self.edit(path, |editor, policy| {
            self.check_precondition(path, precondition)?;
            let (parent, name) = path::split(path);
            let dir = editor.open_dir(parent)?.ok_or(Errno::NOENT)?;
            policy.may_empty = recursive;
            if recursive {
                editor.remove(&dir, name.as_bytes(), policy)
            } else {
                editor
                    .remove_entry(&dir, name.as_bytes(), policy)?
                    .then_some(())
                    .ok_or(Errno::NOTEMPTY.into())
            }
        })
    }

    fn edit<T>(
        &self,
        path: &str,
        edit: impl FnOnce(&mut Editor<'_>, &mut AsUser<'_>) -> Result<T>,
    ) -> Result<T> {
        self.transact(|_| {
            let result = edit(
                &mut Editor::new(self),
                &mut AsUser { files: &self.files, may_replace: true, may_empty: false },
            );
            self.files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
            result
        })
    }

    /// Streams the paths that change, until the caller hangs up.
    pub fn watch(&self, after: Option<u64>, call: Responder<'_, Watch>) -> Result<()> {
        let mut changes = self.changes_after(after)?;
        let call = call.reply(&changes)?;
        while self.wait_for_change(changes.cursor, &call).context("cannot wait for changes")? {
            changes = self.changes_after(Some(changes.cursor))?;
            if !changes.paths.is_empty() {
                call.send(&changes)?;
            }
        }
        Ok(())
    }

    fn changes_after(&self, after: Option<u64>) -> Result<Changes> {
        self.transact(|core| {
            self.settle(core)?;
            let mut changes = Changes { cursor: core.index.rev(), paths: Vec::new() };
            let first = after.unwrap_or(changes.cursor).saturating_add(1);
            core.index.visit_revs(first, u64::MAX, |row| {
                if !row.path.is_empty() {
                    changes.paths.push(ChangedPath { kind: row.version.kind(), path: row.path });
                }
                if changes.paths.len() < BATCH {
                    return Ok(ControlFlow::Continue(()));
                }
                changes.cursor = row.rev;
                Ok(ControlFlow::Break(()))
            })?;
            Ok(changes)
        })
    }

    /// False if the caller hung up first.
    fn wait_for_change(&self, cursor: u64, call: &Items<'_, Watch>) -> rustix::io::Result<bool> {
        let hung_up = |wait_ms| {
            rustix::event::poll(
                &mut [PollFd::new(call, PollFlags::RDHUP)],
                Some(&time_from_ms(wait_ms)),
            )
            .map(|ready| ready > 0)
        };
        let changes = &self.files.changes;
        while self.watermarks().current_rev == cursor {
            let mut marks = changes.marks.lock();
            if !marks.is_empty() {
                drop(marks);
                // A busy command's writes are taken together.
                return Ok(!hung_up(50)?);
            }
            changes.activity.wait_for(&mut marks, Duration::from_secs(1));
            drop(marks);
            if hung_up(0)? {
                return Ok(false);
            }
            if self.files.watcher.as_ref().is_some_and(|watcher| watcher.is_exhausted()) {
                break;
            }
        }
        Ok(true)
    }
}

fn check_entry_rights(files: &Files, dir: &Stat, entry: Option<&Stat>) -> rustix::io::Result<()> {
    let user = &files.user;
    let is_sticky = dir.mode & 0o1000 != 0 && !dir.permits_as_owner(user);
    if !dir.permits(user, 0o3)
        || (is_sticky && entry.is_some_and(|entry| !entry.permits_as_owner(user)))
    {
        return Err(Errno::ACCESS);
    }
    Ok(())
}

/// Refuses what the workspace user could not do, and what the caller did not ask for.
struct AsUser<'a> {
    files: &'a Files,
    may_replace: bool,
    may_empty: bool,
}

impl Policy for AsUser<'_> {
    fn spares(&mut self, _: &[u8], stat: &Stat) -> Result<bool> {
        match stat.is_dir() {
            true if !self.may_empty => Err(Errno::ISDIR.into()),
            true if !stat.permits(&self.files.user, 0o7) => Err(Errno::ACCESS.into()),
            _ => Ok(false),
        }
    }

    fn displacing(&mut self, dir: &Dir, _: &[u8], stat: &Stat) -> Result<()> {
        if !self.may_replace {
            return Err(Errno::NOTDIR.into());
        }
        Ok(check_entry_rights(self.files, &dir.handle.stat()?, Some(stat))?)
    }

    fn removed(&mut self, _: &[u8], is_gone: bool) -> Result<()> {
        if is_gone { Ok(()) } else { Err(Errno::NOTEMPTY.into()) }
    }

    fn made_parent(&mut self, path: &str, _: &Stat) -> Result<()> {
        self.files.changes.note(|marks| marks.mark_path(path.into(), Mark::SUBTREE));
        Ok(())
    }
}
