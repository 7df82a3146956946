//! Paths that may not exist yet.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use rustix::fs::Access;
use rustix::process::geteuid;

use crate::accounts;

/// Resolves the symlinks in as much of `path` as exists. Asks nothing of a mount at its end.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = |known: &Path| {
        let (start, rest) = (fs::canonicalize(known).ok()?, path.strip_prefix(known).ok()?);
        Some(start.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.to_owned())
}

/// Root follows only its own symlinks, and those of the user behind `sudo`. Any other may have been
/// left by a command, to have the next start give away or write to a place of its choosing.
pub fn ensure_no_planted_link(path: &Path) -> io::Result<()> {
    const MAX_LINKS: usize = 256;
    if !geteuid().is_root() {
        return Ok(());
    }
    let (mut unchecked, mut followed) = (vec![path.to_owned()], 0);
    while let Some(path) = unchecked.pop() {
        for link in path.ancestors() {
            let Ok(target) = fs::read_link(link) else { continue };
            let owner = fs::symlink_metadata(link)?.uid();
            if owner != 0 && Some(owner) != accounts::sudo_uid() {
                let problem =
                    format!("{link:?} is a symlink of uid {owner}; name its target instead");
                return Err(io::Error::other(problem));
            }
            followed += 1;
            if followed > MAX_LINKS {
                return Err(rustix::io::Errno::LOOP.into());
            }
            unchecked.push(link.with_file_name("").join(target));
        }
    }
    Ok(())
}

pub fn nearest_existing(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.symlink_metadata().is_ok()).unwrap_or(path)
}

/// Fails, with the fix, unless the daemon may create the directory `path`, or write in it.
pub fn ensure_directory(setting: &str, path: &Path) -> anyhow::Result<()> {
    let existing = nearest_existing(path);
    ensure!(existing.is_dir(), "{setting}: {existing:?} is not a directory; change {setting}");
    ensure_access(setting, existing, Access::WRITE_OK | Access::EXEC_OK)
}

/// Fails, with the fix, unless the daemon may create the file `path`, or write to it.
pub fn ensure_file(setting: &str, path: &Path) -> anyhow::Result<()> {
    ensure_no_planted_link(path).with_context(|| format!("{setting}={path:?}"))?;
    let is_directory = path.is_dir() || path.as_os_str().as_encoded_bytes().ends_with(b"/");
    ensure!(!is_directory, "{setting}: {path:?} is a directory; name a file in it");
    match path.parent() {
        Some(directory) if !path.exists() => ensure_directory(setting, directory),
        _ => ensure_access(setting, path, Access::WRITE_OK),
    }
}

/// For a first start, which makes files at `path`. Later ones work on a full disk.
pub fn ensure_room(setting: &str, path: &Path) -> anyhow::Result<()> {
    const BYTES: u64 = 256 << 10;
    const FILES: u64 = 16;
    let Ok(room) = rustix::fs::statvfs(nearest_existing(path)) else { return Ok(()) };
    // A total of zero means that the filesystem does not count.
    ensure!(
        (room.f_blocks == 0 || room.f_bavail.saturating_mul(room.f_frsize) >= BYTES)
            && (room.f_files == 0 || room.f_favail >= FILES),
        "{setting}: the disk of {path:?} is full; free {} KiB and {FILES} inodes, or change {setting}",
        BYTES >> 10
    );
    Ok(())
}

/// For the daemon's own user, and a path that exists.
pub fn ensure_access(setting: &str, path: &Path, access: Access) -> anyhow::Result<()> {
    rustix::fs::access(path, access).map_err(|errno| refusal(setting, path, &errno.into()))
}

/// Words an error of the daemon's own user at `path`.
pub fn refusal(setting: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    let (own, found) = (geteuid().as_raw(), nearest_existing(path));
    let fix = match (error.kind(), found.metadata()) {
        (io::ErrorKind::ReadOnlyFilesystem, _) => "put a volume there, or ".to_owned(),
        (io::ErrorKind::PermissionDenied, Ok(metadata)) if metadata.uid() != own => {
            format!(
                "{found:?} belongs to uid {}, so start as root or that user, or ",
                metadata.uid()
            )
        }
        (io::ErrorKind::PermissionDenied, _) => format!("run `chmod u+rwX {found:?}`, or "),
        _ => String::new(),
    };
    anyhow::anyhow!("{setting}: uid {own} cannot use {path:?}: {error}; {fix}change {setting}")
}

/// Creates `path` and its parents so that other users can pass through, whatever the umask.
pub fn create_reachable(path: &Path) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(path)?;
    missing.iter().try_for_each(|new| fs::set_permissions(new, Permissions::from_mode(0o755)))
}

pub fn in_use(mount_point: &Path) -> String {
    format!("another computerd is already serving {mount_point:?}; stop it, or change MOUNT_POINT")
}
