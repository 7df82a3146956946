//! Which of execd's two users owns, and may open, the files that it touches.
//!
//! Its own user (the real uid) guards job logs from commands. The workspace user (the effective
//! uid) must own a command's pipes and terminal, or `/dev/stdout` would not open.

use nix::sys::prctl;
use nix::unistd::{Uid, geteuid, getuid, setfsuid};

pub fn use_own_files() {
    switch_to(getuid());
}

pub fn use_workspace_files() {
    switch_to(geteuid());
}

pub fn as_workspace_user<T>(work: impl FnOnce() -> T) -> T {
    use_workspace_files();
    let result = work();
    use_own_files();
    result
}

fn switch_to(uid: Uid) {
    setfsuid(uid);
    // The switch has reset this to the value of `fs.suid_dumpable`.
    let _ = prctl::set_dumpable(false);
}
