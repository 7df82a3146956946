//! The nodes below a directory: by name, and each directory before what it holds. No symlink is
//! followed, and one descriptor is held whatever the depth.

use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ignore::overrides::{Override, OverrideBuilder};
use ipc::workspace::Filter;
use rustix::fs::{FileType, OFlags, RawDir};
use store::tree::{Handle, present};
use store::{Context, Result, path, staging};

use super::refusal::invalid;

const MAX_GLOBS: usize = 100;
const MAX_GITIGNORE_BYTES: u64 = 1 << 20;

pub struct Node {
    pub dir: Arc<Handle>,
    pub path: Vec<u8>,
    pub kind: FileType,
}

impl Node {
    pub fn name(&self) -> &[u8] {
        self.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default()
    }
}

struct Level {
    path: Vec<u8>,
    /// Last first.
    names: Vec<(Box<[u8]>, FileType)>,
    rules: Option<Gitignore>,
    /// The rules of the directories above do not reach into a repository.
    is_repository: bool,
}

pub struct Walk<'a> {
    tree: &'a Handle,
    top: String,
    globs: Override,
    gitignore: bool,
    is_recursive: bool,
    /// Those above `top` have only their rules.
    levels: Vec<Level>,
    /// The last level's, if it is open.
    dir: Option<Arc<Handle>>,
    /// The directory to enter next.
    below: Option<Vec<u8>>,
}

impl<'a> Walk<'a> {
    pub fn new(tree: &'a Handle, top: &str, filter: &Filter, is_recursive: bool) -> Result<Self> {
        let (globs, gitignore) = (globs(&filter.globs)?, filter.gitignore);
        let (levels, dir, below) = Default::default();
        let mut walk =
            Self { tree, top: top.into(), globs, gitignore, is_recursive, levels, dir, below };
        for above in [""].into_iter().chain(path::ancestors(top)) {
            if gitignore && !top.is_empty() {
                walk.push(above.into(), tree.open_dir(above)?, Vec::new());
            }
        }
        walk.enter(top.into())?;
        Ok(walk)
    }

    /// Goes on after `path`, which need not exist any more.
    pub fn skip_through(&mut self, path: &str) {
        let below = path::prefixes(path).filter(|prefix| prefix.len() > self.top.len());
        for prefix in below.collect::<Vec<_>>() {
            let (parent, name) = path::split(prefix);
            let Some(level) = self.levels.last_mut().filter(|it| it.path == parent.as_bytes())
            else {
                break;
            };
            level.names.retain(|(other, _)| **other >= *name.as_bytes());
            if let Some((_, kind)) = level.names.pop_if(|(other, _)| **other == *name.as_bytes())
                && kind == FileType::Directory
                && self.is_recursive
            {
                match prefix == path {
                    true => self.below = Some(prefix.into()),
                    // It was open when `path` was found in it.
                    false => _ = self.enter(prefix.into()),
                }
            }
        }
    }

    fn enter(&mut self, path: Vec<u8>) -> rustix::io::Result<()> {
        let dir = self.tree.reach(&path, OFlags::RDONLY | OFlags::DIRECTORY)?;
        let mut buffer = [MaybeUninit::uninit(); 32 * 1024];
        let (mut entries, mut names) = (RawDir::new(&dir, &mut buffer), Vec::new());
        while let Some(entry) = entries.next() {
            let entry = entry?;
            let name = entry.file_name().to_bytes();
            let is_hidden = path.is_empty() && name == staging::HIDDEN_NAME.as_bytes();
            let kind = match entry.file_type() {
                _ if is_hidden || matches!(name, b"." | b"..") => None,
                FileType::Unknown => dir.find_child(name)?.map(|stat| stat.kind),
                kind => Some(kind),
            };
            names.extend(kind.map(|kind| (Box::<[u8]>::from(name), kind)));
        }
        names.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        self.push(path, dir, names);
        Ok(())
    }

    fn push(&mut self, path: Vec<u8>, dir: Handle, names: Vec<(Box<[u8]>, FileType)>) {
        let has = |name: &str| match names.is_empty() {
            true => dir.stat_child(name).is_ok(),
            false => names.binary_search_by(|(other, _)| name.as_bytes().cmp(other)).is_ok(),
        };
        let is_repository = self.gitignore && has(".git");
        let rules = (is_repository || (self.gitignore && has(".gitignore"))).then(|| rules(&dir));
        self.levels.push(Level { path, names, rules: rules.flatten(), is_repository });
        self.dir = Some(Arc::new(dir));
    }

    fn is_ignored(&self, path: &[u8], is_dir: bool) -> bool {
        for level in self.levels.iter().rev() {
            if let Some(rules) = &level.rules {
                let verdict = rules.matched(relative(&level.path, path), is_dir);
                if !verdict.is_none() {
                    return verdict.is_ignore();
                }
            }
            if level.is_repository {
                break;
            }
        }
        false
    }
}

impl Iterator for Walk<'_> {
    /// The inner `None` is a node that does not count, so that no step takes long. After an error,
    /// which is about one directory, the walk can go on.
    type Item = Result<Option<Node>>;

    fn next(&mut self) -> Option<Self::Item> {
        let failed = |errno, path: &[u8]| {
            Some(Err(errno).context(|| format!("at {:?}", String::from_utf8_lossy(path))))
        };
        if let Some(path) = self.below.take()
            && let Err(errno) = present(self.enter(path.clone()))
        {
            return failed(errno, &path);
        }
        let level = self.levels.last_mut()?;
        let Some((name, kind)) = level.names.pop() else {
            self.levels.pop();
            self.dir = None;
            return Some(Ok(None));
        };
        let dir = match &self.dir {
            Some(dir) => dir.clone(),
            None => match present(self.tree.open_dir(&level.path)) {
                Ok(Some(dir)) => self.dir.insert(Arc::new(dir)).clone(),
                other => {
                    level.names.clear();
                    return other.map_or_else(|it| failed(it, &level.path), |_| Some(Ok(None)));
                }
            },
        };
        let (path, is_dir) = (path::join_bytes(&level.path, &name), kind == FileType::Directory);
        let verdict = self.globs.matched(relative(self.top.as_bytes(), &path), is_dir);
        let is_wanted = verdict.is_whitelist() || self.globs.num_whitelists() == 0;
        if verdict.is_ignore()
            || (self.gitignore && (*name == *b".git" || self.is_ignored(&path, is_dir)))
        {
            return Some(Ok(None));
        }
        self.below = (is_dir && self.is_recursive).then(|| path.clone());
        Some(Ok(is_wanted.then_some(Node { dir, path, kind })))
    }
}

fn relative<'a>(dir: &[u8], path: &'a [u8]) -> &'a Path {
    OsStr::from_bytes(&path[if dir.is_empty() { 0 } else { dir.len() + 1 }..]).as_ref()
}

fn globs(patterns: &[String]) -> Result<Override> {
    if patterns.len() > MAX_GLOBS {
        return Err(invalid(format!("'glob' may be given {MAX_GLOBS} times")));
    }
    let mut globs = OverrideBuilder::new(".");
    let added = patterns.iter().try_for_each(|pattern| {
        // The slash anchors it, as the dot was meant to.
        let anchored = pattern.strip_prefix('.').filter(|rest| rest.starts_with('/'));
        globs.add(anchored.unwrap_or(pattern)).map(drop)
    });
    added.and_then(|()| globs.build()).map_err(|error| invalid(format!("bad 'glob': {error}")))
}

/// As git does, it passes over a file or a line that it cannot read.
fn rules(dir: &Handle) -> Option<Gitignore> {
    let mut rules = GitignoreBuilder::new(".");
    for name in [".git/info/exclude", ".gitignore"] {
        let Ok((file, stat)) = dir.open_file(name) else { continue };
        let mut bytes = vec![0; stat.size.min(MAX_GITIGNORE_BYTES) as usize];
        let length = file.read_at(&mut bytes, 0).unwrap_or(0);
        for line in String::from_utf8_lossy(&bytes[..length]).trim_start_matches('\u{feff}').lines()
        {
            let _ = rules.add_line(None, line);
        }
    }
    rules.build().ok()
}
