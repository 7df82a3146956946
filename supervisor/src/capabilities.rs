//! What root keeps once the daemon has started. Each thread has capabilities of its own.

use caps::Capability::{self, *};
use ipc::confine::limit_capabilities;

/// To reach the mount point, the job socket and the log files, whoever owns their directories.
const TO_REACH_PATHS: Capability = CAP_DAC_OVERRIDE;
/// With these a new worker confines itself, and a hung one is killed.
const FOR_WORKERS: [Capability; 4] = [CAP_SETUID, CAP_SETGID, CAP_SETPCAP, CAP_KILL];
/// To unmount, and for core sharing.
const FOR_A_MOUNT: [Capability; 2] = [CAP_SYS_ADMIN, CAP_SYS_NICE];

/// Not for a daemon whose commands are root: they inherit what it has.
pub fn limit_main_thread(has_mount: bool) -> anyhow::Result<()> {
    let for_mount = FOR_A_MOUNT.into_iter().filter(|_| has_mount);
    let kept: Vec<_> = FOR_WORKERS.into_iter().chain([TO_REACH_PATHS]).chain(for_mount).collect();
    limit_capabilities(&kept)
}

pub fn limit_log_thread() -> anyhow::Result<()> {
    limit_capabilities(&[TO_REACH_PATHS])
}
