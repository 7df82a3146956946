//! Dropping what the kernel has cached of changes that nobody announced: those of other writers to
//! a volume, and those of a mountd that died.

use std::collections::HashSet;

use super::Mount;
use super::fs::{Fs, content_stamp};
use super::nodes::Access;
use super::notices::Notice;
use crate::tree::{Inode, Name, Stat, is_absent};
use crate::watcher::Touched;

const NOTICES_PER_BATCH: usize = 4096;

impl Mount {
    pub fn refresh(&self, touched: Touched) {
        let mut notices = Vec::new();
        if let Some(names) = touched {
            let mut dirs = HashSet::new();
            for name in names {
                dirs.extend(self.fs.lock().check_name(name, &mut notices));
            }
            notices.extend(dirs.into_iter().map(Notice::NewContent));
        } else {
            let ids = self.fs.lock().nodes.ids();
            for id in ids {
                self.fs.lock().check_node(id, &mut notices);
                if notices.len() >= NOTICES_PER_BATCH {
                    self.notify(std::mem::take(&mut notices));
                }
            }
        }
        self.notify(notices);
    }
}

impl Fs {
    /// Most events are about the mount's own changes. Returns the directory if its entries changed.
    fn check_name(&mut self, (dir, name): Name, notices: &mut Vec<Notice>) -> Option<Inode> {
        let handle = self.nodes.handle(dir, Access::Path).ok()?;
        if let Some(stat) =
            handle.stat_child(&name).ok().filter(|stat| self.nodes.knows(stat.inode))
        {
            notices.push(self.notice_for(&stat));
            if name.is_empty() || self.nodes.links(stat.inode).any(|link| link == (dir, &name[..]))
            {
                return None;
            }
        }
        notices.push(Notice::Expired((dir, name)));
        Some(dir)
    }

    fn check_node(&mut self, id: Inode, notices: &mut Vec<Notice>) {
        let names: Vec<Name> =
            self.nodes.links(id).map(|(parent, name)| (parent, name.into())).collect();
        for (parent, name) in names {
            let leads_to =
                self.nodes.handle(parent, Access::Path).and_then(|dir| dir.stat_child(&name));
            if leads_to.map_or_else(is_absent, |stat| stat.inode != id) {
                self.nodes.remove_link(id, parent, &name);
                notices.push(Notice::Expired((parent, name)));
            }
        }
        let Ok(stat) = self.nodes.stat(id) else { return notices.push(Notice::NewAttributes(id)) };
        if !stat.is_dir() {
            return notices.push(self.notice_for(&stat));
        }
        let Ok(dir) = self.nodes.handle(id, Access::Path) else { return };
        if let Some(watcher) = &self.files.watcher {
            watcher.watch_dir(&dir, id, None);
        }
        // The kernel may have any of these cached as missing.
        notices.extend(dir.list().into_iter().flatten().map(|name| Notice::Expired((id, name))));
        notices.push(Notice::NewContent(id));
    }

    /// Cached pages go only if someone beneath the mount has changed the file.
    fn notice_for(&mut self, stat: &Stat) -> Notice {
        let stamp = content_stamp(stat);
        let has_new_content = self.files.watcher.is_some()
            && stat.is_file()
            && self
                .nodes
                .get(stat.inode)
                .is_ok_and(|node| node.cached_content.replace(stamp) != Some(stamp));
        if has_new_content {
            Notice::NewContent(stat.inode)
        } else {
            Notice::NewAttributes(stat.inode)
        }
    }
}
