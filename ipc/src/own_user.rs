//! Files that belong to a worker's own user, although it acts as the workspace user.
//!
//! A closed directory is not enough to keep a file from commands: gVisor lets them follow a worker's
//! `/proc/PID/fd`, and then checks only the file's own owner and mode.

use rustix::io::{Errno, Result};
use rustix::process::{DumpableBehavior, getgid, getuid, set_dumpable_behavior};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

/// The mode of such a file, which the worker opens by its group.
pub const FILE_MODE: u32 = 0o660;
pub const DIRECTORY_MODE: u32 = 0o770;

/// Runs `work` with the real ids as the effective ones. That takes a thread of its own, since the
/// way back would be a saved uid, by which commands could signal the worker.
pub fn run<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            set_thread_res_gid(None, getgid(), None)?;
            set_thread_res_uid(None, getuid(), None)?;
            // The change has reset this to the value of `fs.suid_dumpable`.
            set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
            work()
        });
        thread.map_err(|_| Errno::AGAIN)?.join().expect("a worker aborts on a panic")
    })
}
