//! From a path as a client gives it to the plain path of a node in the tree.
//!
//! Symlinks are resolved here, as text. The result is opened without following any, so one that
//! changes meanwhile cannot lead outside.

use std::sync::Arc;

use rustix::io::Errno;
use store::{Files, Result, path, staging};

use super::refusal::{conflict, invalid, worded};

/// As in Linux.
const MAX_SYMLINKS: usize = 40;

/// What becomes of a symlink at the end of a path.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Last {
    Follow,
    Keep,
}

impl Last {
    pub fn follow_if(is_wanted: bool) -> Self {
        if is_wanted { Self::Follow } else { Self::Keep }
    }
}

pub struct Paths {
    files: Arc<Files>,
    mount_point: String,
}

impl Paths {
    pub fn new(files: Arc<Files>, mount_point: &str) -> Self {
        Self { files, mount_point: mount_point.to_owned() }
    }

    /// Runs `work` on the plain form of a path, and words its errors for the caller.
    pub fn on<T>(
        &self,
        verb: &str,
        given: &str,
        last: Last,
        work: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let path = worded(verb, given, self.resolve(given, last))?;
        worded(verb, &path, work(&path))
    }

    /// Like [`Self::on`], for a path in a snapshot: what the tree holds now has no say.
    pub fn on_text<T>(
        &self,
        verb: &str,
        given: &str,
        work: impl FnOnce(&str) -> Result<T>,
    ) -> Result<T> {
        let inside =
            if given.starts_with('/') { below(&self.mount_point, given) } else { Some(given) };
        let outside = || format!("{given:.200?} is outside the workspace, {}", self.mount_point);
        let plain = inside.ok_or_else(outside).and_then(path::normalise);
        let path = plain.map_err(|cause| invalid(format!("bad path: {cause}")))?;
        worded(verb, &path, work(&path))
    }

    fn resolve(&self, given: &str, last: Last) -> Result<String> {
        let bad = |cause: &str| invalid(format!("bad path: {cause}"));
        if given.contains('\0') {
            return Err(bad("it contains a NUL character"));
        }
        path::check_length(given).map_err(|cause| bad(&cause))?;
        // Absolute, without the first slash.
        let top = self.mount_point.trim_start_matches('/');
        let mut here = if given.starts_with('/') { String::new() } else { top.to_owned() };
        let mut pending: Vec<_> = names_backwards(given).collect();
        let mut links = Vec::new();
        while let Some(name) = pending.pop() {
            match &*name {
                "." => continue,
                ".." => {
                    if let Some(path) = below(top, &here)
                        && self.files.tree.open_dir(path).is_err()
                    {
                        return Err(bad(&format!("'..' follows {path:?}, which is no directory")));
                    }
                    here.truncate(path::split(&here).0.len());
                    continue;
                }
                _ => here = path::join(&here, &name),
            }
            let path = match below(top, &here) {
                Some(path) => path,
                None if below(&here, top).is_some() => continue,
                None => break,
            };
            if staging::is_hidden(path) {
                return Err(bad("its name is reserved"));
            }
            path::check_length(path).map_err(|cause| bad(&cause))?;
            if (last == Last::Follow || !pending.is_empty())
                && let Some(target) = self.link_at(path)?
            {
                if links.len() == MAX_SYMLINKS {
                    return Err(conflict(format!("{given:?} leads through a loop of symlinks")));
                }
                links.push(format!("{path:?} is a symlink to {target:?}"));
                here.truncate(if target.starts_with('/') { 0 } else { path::split(&here).0.len() });
                pending.extend(names_backwards(&target));
            }
        }
        let outside = format!("outside the workspace, {}", self.mount_point);
        below(top, &here).map(str::to_owned).ok_or_else(|| match links.last() {
            Some(link) => conflict(format!("{link}, which leads {outside}")),
            None => bad(&format!("{given:?} is {outside}")),
        })
    }

    fn link_at(&self, path: &str) -> Result<Option<String>> {
        let (parent, name) = path::split(path);
        let dir = self.files.tree.open_dir(parent);
        match dir.and_then(|dir| dir.with_mode_lifted(|| dir.read_link(name))) {
            Ok(target) => Ok(Some(String::from_utf8(target).or(Err(Errno::INVAL))?)),
            Err(Errno::INVAL | Errno::NOENT) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn names_backwards(path: &str) -> impl Iterator<Item = String> {
    path.rsplit('/').filter(|name| !name.is_empty()).map(str::to_owned)
}

/// The way from `dir` down to `path`, which may be none.
fn below<'a>(dir: &str, path: &'a str) -> Option<&'a str> {
    let rest = path.strip_prefix(dir)?;
    if rest.is_empty() || dir.is_empty() { Some(rest) } else { rest.strip_prefix('/') }
}
