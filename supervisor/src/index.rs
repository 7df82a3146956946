//! Where the sync index is. SQLite makes and removes files beside it, so mountd needs the directory.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use ipc::config::{INDEX_FORMAT, User};
use ipc::worker::Role;
use rustix::fs::OFlags;

use crate::settings::{IndexSetting, Settings};
use crate::state::State;
use crate::users::{self, Users};
use crate::{handover, paths};

const SQLITE_SUFFIXES: [&str; 4] = ["", "-wal", "-shm", "-journal"];

pub struct IndexFile {
    /// With its symlinks resolved.
    pub path: PathBuf,
    /// Its directory, unless that is mountd's in the state.
    pub elsewhere: Option<PathBuf>,
    /// It lasts only as long as the daemon.
    pub is_discarded: bool,
}

impl IndexFile {
    pub fn locate(settings: &Settings, state: &State) -> Self {
        let usual = state.of_mountd();
        let path = match &settings.computerd_db {
            Some(IndexSetting::File(path)) => paths::resolve(path),
            Some(IndexSetting::Memory) => usual.join("temporary-index.db"),
            None => usual.join("index.db"),
        };
        let elsewhere = path.parent().filter(|directory| *directory != usual).map(Path::to_owned);
        Self { path, elsewhere, is_discarded: settings.computerd_db == Some(IndexSetting::Memory) }
    }

    /// Changes nothing. `needed` are paths that others use, whether or not they exist yet.
    pub fn verify(&self, users: &Users, needed: &[PathBuf]) -> anyhow::Result<()> {
        if !self.is_discarded {
            self.ensure_known_format()?;
        }
        let setting = if self.elsewhere.is_some() { "COMPUTERD_DB" } else { "STATE_DIR" };
        match self.path.metadata() {
            Ok(found) if found.is_dir() => return paths::ensure_file(setting, &self.path),
            Ok(found) if found.len() > 0 => {}
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {}
            _ => paths::ensure_room(setting, &self.path)?,
        }
        let Self { path, elsewhere: Some(directory), .. } = self else { return Ok(()) };
        let name = path.file_name().unwrap_or_default();
        let is_foreign = |entry: &fs::DirEntry| {
            let found = entry.file_name();
            found != "lost+found" && !found.as_encoded_bytes().starts_with(name.as_encoded_bytes())
        };
        paths::ensure_file("COMPUTERD_DB", path)?;
        let other = fs::read_dir(directory).into_iter().flatten().flatten().find(is_foreign);
        let needed =
            needed.iter().map(|path| paths::resolve(path)).find(|p| p.starts_with(directory));
        if let Some(other) = other.map(|entry| entry.path()).or(needed) {
            bail!(
                "COMPUTERD_DB={path:?}: mountd takes the whole directory, and would take {other:?} too; \
                 give the index a directory of its own, as in {:?}",
                directory.join("computerd-index").join(name)
            );
        }
        paths::ensure_directory("COMPUTERD_DB", directory)?;
        let mountd = users.identity(Role::Mountd).map(|identity| identity.acts_as);
        if let Some(closed) = users::closed_ancestor(mountd.as_ref(), directory) {
            bail!(
                "mountd cannot reach the index; run `chmod o+x {closed:?}`, or change COMPUTERD_DB"
            );
        }
        Ok(())
    }

    /// SQLite keeps `user_version` at this place in its header. A damaged index is rebuilt.
    fn ensure_known_format(&self) -> anyhow::Result<()> {
        let (mut header, path) = ([0; 64], &self.path);
        let read = handover::open(path, OFlags::NONBLOCK)
            .and_then(|file| rustix::io::pread(file, &mut header, 0));
        let [.., a, b, c, d] = header;
        let found = i32::from_be_bytes([a, b, c, d]).into();
        ensure!(
            read.is_err() || !header.starts_with(b"SQLite format 3\0") || INDEX_FORMAT >= found,
            "the index {path:?} has format {found}, and this computerd reads up to format {INDEX_FORMAT}; \
             run a newer computerd, or delete the index"
        );
        Ok(())
    }

    /// Gives its files to mountd's `own` user, and closes a directory elsewhere to all but its group.
    pub fn hand_over(&self, own: &User) -> rustix::io::Result<()> {
        self.elsewhere.iter().try_for_each(|directory| handover::close(directory, own.gid))?;
        SQLITE_SUFFIXES.into_iter().try_for_each(|suffix| {
            let mut path = self.path.clone();
            path.as_mut_os_string().push(suffix);
            handover::lone_file(&path, own)
        })
    }
}
