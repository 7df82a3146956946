//! Does for mountd what only the workspace user can.

use std::path::PathBuf;

use ipc::link::Acceptor;

/// Runs in a process of its own, which dies with execd and is replaced if it ends.
pub fn serve(calls: Acceptor, _mount_point: PathBuf) {
    while calls.accept().is_ok() {}
}
