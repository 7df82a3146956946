//! Which of execd's two users owns, and may open, the files that it touches.
//!
//! Its own user (the real uid and gid) guards job logs from commands. The workspace user (the
//! effective uid and the saved gid) must own a command's pipes and terminal, or `/dev/stdout` would
//! not open. gVisor has no `setfsuid`, so there the group alone opens the logs.

use std::fs::File;
use std::io;
use std::sync::LazyLock;

use ipc::own_user::{self, FILE_MODE};
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getegid, geteuid, getgid, getuid, setegid, setfsuid};
use rustix::fs::{Mode, fchmod};

/// Its own ids and the workspace user's, as they are before the first switch.
static IDS: LazyLock<[(Uid, Gid); 2]> =
    LazyLock::new(|| [(getuid(), getgid()), (geteuid(), getegid())]);

pub fn use_own_files() {
    switch_to(IDS[0]);
}

pub fn use_workspace_files() {
    switch_to(IDS[1]);
}

pub fn as_workspace_user<T>(work: impl FnOnce() -> T) -> T {
    use_workspace_files();
    let result = work();
    use_own_files();
    result
}

/// For what only a file's owner may do. Call it while execd uses its own files.
pub fn as_owner<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    if is_owner() { work() } else { own_user::run(|| Ok(work()))? }
}

/// Has `create` make a file that no command can open, even if it gets past the directory.
pub fn own_file(create: impl FnOnce() -> io::Result<File> + Send) -> io::Result<File> {
    if is_owner() {
        return create();
    }
    as_owner(|| {
        let file = create()?;
        Ok(fchmod(&file, Mode::from_raw_mode(FILE_MODE)).map(|()| file)?)
    })
}

fn is_owner() -> bool {
    // `setfsuid` returns the uid that was in force.
    static IS_OWNER: LazyLock<bool> =
        LazyLock::new(|| IDS[0] == IDS[1] || setfsuid(IDS[0].0) == IDS[0].0);
    *IS_OWNER
}

fn switch_to((uid, gid): (Uid, Gid)) {
    if IDS[0] == IDS[1] {
        return;
    }
    setfsuid(uid);
    // A command must never start with execd's group.
    setegid(gid).expect("it is the real or the saved gid");
    // The switch has reset this to the value of `fs.suid_dumpable`.
    let _ = prctl::set_dumpable(false);
}
