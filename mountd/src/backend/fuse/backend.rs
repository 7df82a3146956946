//! The mount as the store sees it.

use std::io;
use std::time::Duration;

use store::tree::{Handle, Inode};
use store::{Backend, Pause};

use super::announce::Paused;
use super::liveness;
use super::mount::Mount;

const LOCK_PATIENCE: Duration = Duration::from_millis(100);

impl Backend for Mount {
    fn sees_every_write(&self) -> bool {
        self.watcher.is_none()
    }

    fn needs_polling(&self) -> bool {
        self.watcher.as_ref().is_some_and(|watcher| watcher.is_exhausted())
    }

    fn catch_up(&self) -> io::Result<()> {
        self.watcher.as_ref().map_or(Ok(()), |watcher| watcher.catch_up())
    }

    fn watch_dir(&self, dir: &Handle, inode: Inode, path: &str) {
        self.watcher.iter().for_each(|watcher| watcher.watch_dir(dir, inode, Some(path)));
    }

    fn recover(&self) {
        self.announce_missed();
    }

    fn pause(&self) -> Option<Box<dyn Pause + '_>> {
        Some(Box::new(Paused::new(self)))
    }

    fn announce(&self) {
        self.announce_effects();
    }

    fn wait_for_sign_of_life(&self) {
        let mut earlier = None;
        loop {
            if let Some(served) = self.fs.try_lock_for(LOCK_PATIENCE).map(|fs| fs.requests) {
                if !liveness::has_request(&self.device) || *earlier.get_or_insert(served) != served
                {
                    return;
                }
                std::thread::sleep(LOCK_PATIENCE / 10);
            }
            if liveness::waits_for_disk() {
                return;
            }
        }
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        self.fs.try_lock_for(2 * LOCK_PATIENCE).map_or(Vec::new(), |fs| {
            vec![
                ("fuse_requests_total", fs.requests),
                ("fuse_nodes", fs.nodes.len() as u64),
                ("fuse_parked_nodes", fs.nodes.parking.len() as u64),
            ]
        })
    }
}
