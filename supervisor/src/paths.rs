//! Paths that may not exist yet.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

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
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let (mut unchecked, mut followed) = (vec![path.to_owned()], 0);
    while let Some(path) = unchecked.pop() {
        for link in path.ancestors() {
            let Ok(target) = fs::read_link(link) else { continue };
            let owner = fs::symlink_metadata(link)?.uid();
            if owner != 0 && Some(owner) != crate::users::sudo_uid() {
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
    path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path)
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
