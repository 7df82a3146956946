//! How a request is served: under the lock, beside others, or on a thread that may wait for the disk.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use fuser::Request;
use ipc::Fd;
use parking_lot::{Mutex, MutexGuard};
use rustix::io::Result;
use store::tree::Handle;

use super::arena::{Cell, NodeId};
use super::content::Edit;
use super::core_sharing::CoreSharing;
use super::duty::Duty;
use super::filesystem::Filesystem;
use super::nodes::Access;
use crate::pool::Background;

/// The kernel is told of every change, so what it has cached never has to expire.
const FOR_EVER: Duration = Duration::from_secs(365 * 24 * 3600);
/// Unless inotify has no watches left for a volume.
pub const BRIEFLY: Duration = Duration::from_secs(1);

pub struct Requests {
    pub fs: Arc<Mutex<Filesystem>>,
    pub core: Mutex<CoreSharing>,
    duty: Duty,
    background: Background,
}

pub type Locked<'a> = MutexGuard<'a, Filesystem>;

/// Waits when it is dropped, so drop it after the answer and the lock.
pub struct Turn<'a> {
    duty: &'a Duty,
    shares_core: bool,
    /// Other threads are serving too.
    pub is_crowded: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if self.duty.rest() && !self.shares_core {
            self.duty.linger();
        }
    }
}

impl Requests {
    pub fn new(fs: Arc<Mutex<Filesystem>>, duty: Duty, bursts: Option<Fd>) -> io::Result<Self> {
        let core = Mutex::new(CoreSharing::new(bursts));
        Ok(Self { fs, core, duty, background: Background::start()? })
    }

    pub fn enter(&self, request: &Request) -> (Turn<'_>, Locked<'_>) {
        self.duty.note_change();
        self.begin_turn(request, false)
    }

    /// For a request that changes nothing. It may be answered without the lock, unless the answer
    /// has attributes: the kernel would keep a directory's, though a later change had overtaken them.
    pub fn enter_to_look(&self, request: &Request) -> (Turn<'_>, Locked<'_>) {
        self.begin_turn(request, self.duty.note_reader(request.pid()))
    }

    fn begin_turn(&self, request: &Request, is_crowded: bool) -> (Turn<'_>, Locked<'_>) {
        let shares_core = self.core.lock().note_request(request.pid());
        let mut fs = self.fs.lock();
        fs.requests += 1;
        fs.nodes.arena.set(Cell::LatestRequest, request.request_id().0);
        (Turn { duty: &self.duty, shares_core, is_crowded }, fs)
    }

    /// Has another thread answer. `work` lets go of the lock while it waits.
    pub fn defer(
        &self,
        fs: &mut Filesystem,
        request: &Request,
        work: impl FnOnce(&mut Locked<'_>) + Send + 'static,
    ) {
        let (shared, request) = (self.fs.clone(), request.request_id().0);
        fs.set_deferred(request, true);
        self.background.run(move || {
            let mut fs = shared.lock();
            work(&mut fs);
            fs.set_deferred(request, false);
        });
    }

    /// Like `defer`, for work that needs only the open file. It takes no descriptor until it begins.
    pub fn defer_on_file(
        &self,
        fs: &mut Filesystem,
        request: &Request,
        node: NodeId,
        work: impl FnOnce(Result<Arc<Handle>>) + Send + 'static,
    ) {
        self.defer(fs, request, move |fs| {
            let file = fs.nodes.handle(node, Access::Read);
            MutexGuard::unlocked(fs, || work(file));
        });
    }

    /// Makes the edit, on another thread if it is slow. `then` answers.
    pub fn edit(
        &self,
        fs: &mut Locked<'_>,
        (request, node): (&Request, NodeId),
        edit: Edit<'_>,
        clears_set_id: bool,
        then: impl FnOnce(&mut Filesystem, Result<usize>) + Send + 'static,
    ) {
        let is_slow = fs.is_slow(node, &edit);
        let run = move |fs: &mut Locked<'_>, edit: &Edit<'_>| {
            let result = Filesystem::edit(fs, node, edit, clears_set_id, is_slow);
            then(fs, result);
        };
        if is_slow {
            let edit = edit.into_owned();
            self.defer(fs, request, move |fs| run(fs, &edit));
        } else {
            run(fs, &edit);
        }
    }
}

pub fn lifetime(fs: &Filesystem) -> Duration {
    if fs.watcher.as_ref().is_some_and(|watcher| watcher.is_exhausted()) {
        BRIEFLY
    } else {
        FOR_EVER
    }
}
