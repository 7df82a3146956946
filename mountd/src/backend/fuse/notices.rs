//! Invalidations, sent to the kernel from a thread that cannot keep the connection's requests alive.
//!
//! An invalidation waits, unkillably, for a lock that a command holds while it waits for an answer.
//! If the whole daemon is killed then, only the closing of the serving descriptor fails that
//! request. So this thread has a descriptor table of its own, with a clone in that one's place.

use std::ffi::OsStr;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{self, Sender};

use fuser::Notifier;
use ipc::Fd;
use rustix::thread::UnshareFlags;

use super::arena::NodeId;
use super::liveness::NOTICES_THREAD;
use super::nodes::NodeName;
use super::session::replace_descriptor;

pub enum Notice {
    /// Look the name up again, and leave a directory that is in use attached.
    Expired(NodeName),
    /// The name no longer leads where it did.
    Detached(NodeName),
    /// The name was the file's last. This also tells those who watch the file itself.
    Deleted(NodeName, NodeId),
    NewAttributes(NodeId),
    /// New bytes or entries, and new attributes.
    NewContent(NodeId),
}

pub struct Notices(Sender<(Vec<Notice>, Option<Sender<()>>)>);

impl Notices {
    /// `notifier` writes to the descriptor `serving`.
    pub fn start(notifier: Notifier, serving: RawFd, clone: Fd) -> io::Result<Self> {
        let (sender, batches) = mpsc::channel::<(Vec<Notice>, _)>();
        crate::vital::spawn_vital(NOTICES_THREAD, move || {
            // Dropped here, they would close numbers in the wrong table.
            let (notifier, clone) = (ManuallyDrop::new(notifier), ManuallyDrop::new(clone));
            if let Err(error) = keep_only(clone.as_fd(), serving) {
                tracing::warn!("a kill during a push may leave the mount stuck: {error}");
            }
            for (notices, _done) in batches {
                for notice in notices {
                    // This fails when the kernel has nothing cached, which is as good.
                    let _ = send(&notifier, &notice);
                }
            }
            Ok(())
        })?;
        Ok(Self(sender))
    }

    /// Follow a bounded number of these with [`Self::deliver`], which is what bounds the queue.
    pub fn post(&self, notices: Vec<Notice>) {
        let _ = self.0.send((notices, None));
    }

    /// Returns when the kernel has taken in these, and all that were posted.
    pub fn deliver(&self, notices: Vec<Notice>) {
        if notices.is_empty() {
            return;
        }
        let (done, finished) = mpsc::channel();
        let _ = self.0.send((notices, Some(done)));
        let _ = finished.recv();
    }
}

fn send(notifier: &Notifier, notice: &Notice) -> io::Result<()> {
    match notice {
        Notice::Expired((dir, name)) => {
            match notifier.expire_entry(*dir, OsStr::from_bytes(name)) {
                // Before Linux 6.2.
                Err(error) if error.raw_os_error() == Some(libc::ENOTSUP) => {
                    notifier.inval_entry(*dir, OsStr::from_bytes(name))
                }
                other => other,
            }
        }
        Notice::Detached((dir, name)) => notifier.inval_entry(*dir, OsStr::from_bytes(name)),
        Notice::Deleted((dir, name), file) => notifier.delete(*dir, *file, OsStr::from_bytes(name)),
        Notice::NewAttributes(id) => notifier.inval_inode(*id, -1, 0),
        Notice::NewContent(id) => notifier.inval_inode(*id, 0, 0),
    }
}

/// Gives this thread a table of its own: the standard streams, and `fd` under the number `number`.
#[expect(unsafe_code)]
fn keep_only(fd: BorrowedFd<'_>, number: RawFd) -> io::Result<()> {
    // SAFETY: from here on this thread uses no descriptor but those that it keeps, and closes none.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FILES) }?;
    replace_descriptor(number, fd)?;
    for (first, last) in [(3, number - 1), (number + 1, RawFd::MAX)] {
        // SAFETY: as above; the other threads' descriptors are in another table.
        if unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    Ok(())
}
