//! Brings the index up to date with the tree, looking only where something may have changed.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result};
use ipc::config::Backend;
use ipc::witness;
use rustc_hash::FxHashMap;
use rustix::fs::{FileType, OFlags, Timespec};
use rustix::io::Errno;

use super::left_out::{LeftOut, Why};
use crate::changes::{Mark, Marks, Written};
use crate::chunks::{Content, read_content};
use crate::index::Row;
use crate::path::{self, MAX_PATH_BYTES};
use crate::staging::HIDDEN_NAME;
use crate::tree::{Handle, Inode, Stat, is_absent, present};
use crate::version::{Stamp, Version, now};
use crate::workspace::{Core, Files, Workspace};

/// A long comparison commits as it goes, so that a crash does not waste all of it.
const PATHS_PER_COMMIT: u64 = 20_000;

impl Workspace {
    /// Records every write that finished before this call.
    pub fn settle(&self, core: &mut Core) -> Result<()> {
        let files = &*self.files;
        if files.backend == Backend::Shim {
            self.mark_mapped_files(core);
        }
        if let Some(watcher) = &files.watcher {
            watcher.catch_up()?;
        }
        let started = now();
        let marks = std::mem::take(&mut *files.changes.marks.lock());
        if marks.is_empty() && files.sees_every_write() {
            return Ok(());
        }
        core.index.cover_changes();
        let (gone, walked, linked) = Default::default();
        Settle { files, core, marks, started, gone, walked, linked }.run()?;
        core.index.commit_so_far()
    }

    /// A store through a mapping raises no event, and need not move the file's times.
    fn mark_mapped_files(&self, core: &mut Core) {
        let asked = self.witness.call(&witness::Request::MappedFiles).and_then(|mut call| {
            call.socket().set_read_timeout(Some(Duration::from_secs(10)))?;
            call.recv::<Vec<String>>()
        });
        let mut marks = self.files.changes.marks.lock();
        // Those unmapped since the last look too: their event may still be on its way.
        for path in core.mapped_files.iter().chain(asked.iter().flatten()) {
            marks.mark_path(path.clone().into_bytes(), Mark::CONTENT);
        }
        match asked {
            Ok(mapped) => core.mapped_files = mapped,
            Err(error) => tracing::debug!("execd did not say which files are mapped: {error}"),
        }
    }

    /// The little of [`Self::settle`] that is worth doing when the daemon stops.
    pub fn settle_deletions_at_top(&self, core: &mut Core) -> Result<()> {
        let mut rows = Children::new("");
        while let Some(row) = rows.next_if(core, |_| true)? {
            if !row.version.is_deleted()
                && present(self.files.tree.stat_child(&row.path))?.is_none()
            {
                core.index.record_deleted(&row.path.clone(), Some(row), 0)?;
            }
        }
        Ok(())
    }
}

/// What `row` says of the content of the file with `stat`, and which chunks may have changed since.
pub fn reusable<'a>(
    files: &Files,
    marks: &Marks,
    path: &str,
    row: &'a Row,
    stat: &Stat,
) -> Option<(&'a Content, Written)> {
    let content = row.version.content().filter(|_| row.stamp.inode == stat.inode)?;
    let written = marks.inodes.get(&stat.inode);
    let is_valid = if files.sees_every_write() && !marks.incomplete {
        written.is_some() || row.stamp.fits(stat)
    } else {
        row.stamp.proves_unchanged(stat)
            && content.size == stat.size
            && !marks.wrote(path, stat.inode)
    };
    is_valid.then(|| (content, written.cloned().unwrap_or_default()))
}

struct Settle<'a> {
    files: &'a Files,
    core: &'a mut Core,
    marks: Marks,
    started: Timespec,
    /// Recorded last, so that a renamed file can take its hashes from its old row.
    gone: Vec<i64>,
    walked: HashSet<String>,
    /// Files with several names that have been read.
    linked: FxHashMap<Inode, Content>,
}

impl Settle<'_> {
    fn run(mut self) -> Result<()> {
        if self.marks.incomplete {
            self.walk(String::new())?;
        } else {
            let mut paths: Vec<_> = self.marks.paths.keys().cloned().collect();
            for &inode in self.marks.inodes.keys() {
                paths.extend(self.core.index.names_of(inode)?.into_iter().map(String::into_bytes));
            }
            if !self.files.sees_every_write() {
                // A write through a name outside the tree raises no event here.
                let linked = self.core.index.files_with_other_links()?;
                paths.extend(linked.into_iter().map(String::into_bytes));
            }
            self.visit_paths(paths)?;
        }
        self.walked.clear();
        self.marks.paths.clear();
        let mut other_names = Vec::new();
        for &inode in self.linked.keys() {
            other_names
                .extend(self.core.index.names_of(inode)?.into_iter().map(String::into_bytes));
        }
        self.visit_paths(other_names)?;
        for id in std::mem::take(&mut self.gone) {
            if let Some(row) = self.core.index.get_by_id(id)? {
                self.core.index.record_deleted(&row.path.clone(), Some(row), 0)?;
            }
        }
        Ok(())
    }

    fn visit_paths(&mut self, mut paths: Vec<Vec<u8>>) -> Result<()> {
        // A directory sorts before what it holds.
        paths.sort_unstable();
        paths.dedup();
        let mut last_dir: Option<(String, Option<Handle>)> = None;
        for path in paths {
            let mark = self.marks.paths.get(&path).copied().unwrap_or_default();
            let cut = path.iter().rposition(|&byte| byte == b'/');
            let (dir, name) =
                cut.map_or((&[][..], &path[..]), |cut| (&path[..cut], &path[cut + 1..]));
            let Ok(dir) = std::str::from_utf8(dir) else { continue };
            if self.walked.contains("")
                || path::prefixes(dir).any(|above| self.walked.contains(above))
            {
                continue;
            }
            if path.is_empty() {
                if mark.subtree {
                    self.walk(String::new())?;
                }
                continue;
            }
            if last_dir.as_ref().is_none_or(|(last, _)| last != dir) {
                last_dir = Some((dir.to_owned(), self.open_synced_dir(dir)?));
            }
            // A directory that has gone, or is new, has a mark of its own.
            let Some((_, Some(handle))) = &last_dir else { continue };
            let row = match std::str::from_utf8(&path) {
                Ok(path) => self.core.index.get(path)?,
                Err(_) => None,
            };
            if let Some(subtree) = self.visit(handle, dir, name, row, mark.subtree)? {
                self.walk(subtree)?;
            }
        }
        Ok(())
    }

    fn open_synced_dir(&mut self, path: &str) -> Result<Option<Handle>> {
        if !self.core.index.get(path)?.is_some_and(|row| row.version.is_dir()) {
            return Ok(None);
        }
        let opened = self.files.tree.open_dir(path);
        self.reached(path, opened)
    }

    /// `None` for a directory that has been moved or closed since it was marked.
    fn reached<T>(&mut self, path: &str, opened: rustix::io::Result<T>) -> Result<Option<T>> {
        match opened {
            Err(errno) if is_absent(errno) => {}
            Err(errno) if LeftOut::is_unreadable(errno) => {
                self.core.left_out.add(path.into(), Why::Unreadable)
            }
            other => return other.map(Some).with_context(|| format!("cannot open {path:?}")),
        }
        // Its files' marks are lost with this look.
        self.core.index.forget_inodes_below(path)?;
        Ok(None)
    }

    /// Compares everything below `top` with its rows.
    fn walk(&mut self, top: String) -> Result<()> {
        self.core.left_out.forget_below(&top);
        self.walked.insert(top.clone());
        let mut pending = vec![top];
        while let Some(path) = pending.pop() {
            let listed =
                self.files.tree.open(&path, OFlags::RDONLY | OFlags::DIRECTORY).and_then(|dir| {
                    if let Some(watcher) = &self.files.watcher {
                        watcher.watch_dir(&dir, dir.stat()?.inode, Some(&path));
                    }
                    Ok((dir.list()?, dir))
                });
            let Some((mut names, dir)) = self.reached(&path, listed)? else { continue };
            names.sort_unstable();
            let mut rows = Children::new(&path);
            for name in names {
                while let Some(row) = rows.next_if(self.core, |other| *other < *name)? {
                    self.note_gone(Some(row));
                }
                let row = rows.next_if(self.core, |other| *other == *name)?;
                pending.extend(self.visit(&dir, &path, &name, row, true)?);
            }
            while let Some(row) = rows.next_if(self.core, |_| true)? {
                self.note_gone(Some(row));
            }
        }
        Ok(())
    }

    fn note_gone(&mut self, row: Option<Row>) {
        self.gone.extend(row.filter(|row| !row.version.is_deleted()).map(|row| row.id));
    }

    /// Brings one row up to date. Returns the path if it is a directory that has to be walked.
    fn visit(
        &mut self,
        dir: &Handle,
        dir_path: &str,
        name: &[u8],
        row: Option<Row>,
        subtree: bool,
    ) -> Result<Option<String>> {
        let path = path::join_bytes(dir_path.as_bytes(), name);
        let text = String::from_utf8_lossy(&path);
        if text == HIDDEN_NAME || self.files.ignore.ignores_entry(&text) {
            return Ok(None);
        }
        self.core.scanned_paths += 1;
        if self.core.scanned_paths.is_multiple_of(PATHS_PER_COMMIT) {
            self.core.index.commit_so_far()?;
            self.core.index.cover_changes();
        }
        let was_left_out = self.core.left_out.forget(&path);
        let why = match self.read(dir, &path, row.as_ref()) {
            Ok(Ok((path, version, stat))) => {
                let is_known = row.as_ref().is_some_and(|row| {
                    // A new mode may open the way to what could not be read.
                    row.stamp.inode == stat.inode
                        && row.version.is_dir()
                        && (row.version == version || !self.core.left_out.has_below(path))
                });
                let mut stamp = Stamp::new(&stat, self.started);
                if stat.is_dir() {
                    stamp = Stamp::of_dir(&stat);
                } else if row.as_ref().is_some_and(|row| row.version.is_dir()) {
                    self.core.left_out.forget_below(path);
                }
                self.core.index.record(path, row, version, stat.mtime_ms(), stamp, 0)?;
                return Ok((stat.is_dir() && (subtree || was_left_out || !is_known))
                    .then(|| path.to_owned()));
            }
            Ok(Err(why)) => why,
            Err(error) => match error.downcast_ref::<Errno>() {
                // INVAL: a symlink became something else while it was being read.
                Some(&errno) if is_absent(errno) || errno == Errno::INVAL => {
                    self.core.left_out.forget_below(&text);
                    self.note_gone(row);
                    return Ok(None);
                }
                Some(&errno) if LeftOut::is_unreadable(errno) => Why::Unreadable,
                _ => return Err(error.context(format!("cannot read {text:?}"))),
            },
        };
        self.core.left_out.forget_below(&text);
        match row {
            // The version that the host has is no more.
            row if matches!(why, Why::Special | Why::NotUtf8) => self.note_gone(row),
            // It may be unchanged, so the host's copy is left alone.
            Some(row) if !row.version.is_deleted() => self.core.index.drop_subtree(&row)?,
            _ => {}
        }
        self.core.left_out.add(path, why);
        Ok(None)
    }

    fn read<'p>(
        &mut self,
        dir: &Handle,
        path: &'p [u8],
        row: Option<&Row>,
    ) -> Result<Result<(&'p str, Version, Stat), Why>> {
        let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
        let mut stat = dir.stat_child(name)?;
        let Ok(path) = std::str::from_utf8(path) else { return Ok(Err(Why::NotUtf8)) };
        if self.marks.incomplete {
            self.finish_creation(dir, name, &mut stat)?;
        }
        if let Some(why) = Why::of(&stat, &self.files.user) {
            return Ok(Err(why));
        }
        let version = match stat.kind {
            _ if path.len() > MAX_PATH_BYTES => return Ok(Err(Why::TooLong)),
            FileType::Directory => Version::Dir { mode: stat.mode },
            FileType::Symlink => match String::from_utf8(dir.read_link(name)?) {
                Ok(target) => Version::Symlink { target },
                Err(_) => return Ok(Err(Why::NotUtf8)),
            },
            _ => {
                if let Some(watcher) = &self.files.watcher {
                    watcher.watch_links(dir, path::split(path).1, stat.inode);
                }
                let content = self.content(dir, path, row, &mut stat)?;
                Version::File { mode: stat.mode, content }
            }
        };
        // Reading may have found another file under the name.
        Ok(Why::of(&stat, &self.files.user).map_or(Ok((path, version, stat)), Err))
    }

    /// A crash between making a node and giving it away leaves it with mountd's own user.
    fn finish_creation(
        &self,
        dir: &Handle,
        name: &[u8],
        stat: &mut Stat,
    ) -> rustix::io::Result<()> {
        let (own_uid, user) = (self.files.own_uid, &self.files.user);
        if stat.uid == own_uid && own_uid != user.uid && own_uid != 0 {
            let node = dir.open(name, OFlags::PATH)?;
            if node.stat()?.uid == own_uid {
                node.set_owner(Some(user.uid), Some(user.gid))?;
                *stat = node.stat()?;
            }
        }
        Ok(())
    }

    fn content(
        &mut self,
        dir: &Handle,
        path: &str,
        row: Option<&Row>,
        stat: &mut Stat,
    ) -> Result<Content> {
        if let Some(content) = self.linked.get(&stat.inode) {
            return Ok(content.clone());
        }
        let other_name;
        let row = match row.filter(|row| row.stamp.inode == stat.inode) {
            None if stat.size > 0 => {
                other_name = self.core.index.get_by_inode(stat.inode)?;
                other_name.as_ref()
            }
            own => own,
        };
        let earlier = row.and_then(|row| reusable(self.files, &self.marks, path, row, stat));
        let content = match earlier {
            Some((content, written)) if written.is_empty() && content.size == stat.size => {
                return Ok(content.clone());
            }
            _ if stat.size == 0 => Content::default(),
            _ => {
                let (file, opened) = dir.open_file(path::split(path).1)?;
                let earlier = earlier.as_ref().filter(|_| opened.inode == stat.inode);
                *stat = opened;
                read_content(
                    &file,
                    stat,
                    earlier.map(|(content, written)| (*content, written)),
                    |_, _, _| Ok(()),
                )?
            }
        };
        if stat.links > 1 {
            self.linked.insert(stat.inode, content.clone());
        }
        Ok(content)
    }
}

/// The rows of one directory, by name, read a page at a time.
struct Children<'a> {
    dir: &'a str,
    page: VecDeque<Row>,
    /// `None` once there are no more pages.
    last_name: Option<String>,
}

impl<'a> Children<'a> {
    fn new(dir: &'a str) -> Self {
        Self { dir, page: VecDeque::new(), last_name: Some(String::new()) }
    }

    fn next_if(&mut self, core: &Core, wanted: impl Fn(&[u8]) -> bool) -> Result<Option<Row>> {
        if self.page.is_empty()
            && let Some(after) = self.last_name.take()
        {
            self.page = core.index.children(self.dir, &after)?.into();
            self.last_name = self.page.back().map(|row| path::split(&row.path).1.to_owned());
        }
        Ok(self.page.pop_front_if(|row| wanted(path::split(&row.path).1.as_bytes())))
    }
}
