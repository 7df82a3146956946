//! What the workers need of the machine, which they could report only as a bare error.

use std::fs::File;
use std::sync::RwLock;

use anyhow::{Context, ensure};
use rustix::process::{Resource, getrlimit};

/// Processes and threads of an idle daemon, with a few to spare.
const TASKS: u64 = 24;

pub fn ensure_null_device() -> anyhow::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null");
    null.map(drop)
        .context("cannot open /dev/null; mount /dev, or run `mknod -m 666 /dev/null c 1 3`")
}

/// Goes by the soft limits, which the supervisor leaves alone.
pub fn ensure_limits() -> anyhow::Result<()> {
    for (resource, needed, (verb, things), option) in [
        (Resource::Nofile, 64, ("open", "files"), 'n'),
        (Resource::Nproc, TASKS, ("have", "processes"), 'u'),
        (Resource::Fsize, 1 << 20, ("write", "bytes to a file"), 'f'),
    ] {
        let allowed = getrlimit(resource).current.unwrap_or(needed);
        ensure!(
            allowed >= needed,
            "the daemon may {verb} {allowed} {things}, and needs {needed}; raise `ulimit -{option}`"
        );
    }
    Ok(())
}

/// Whether others have left enough of the limits on processes. Only a trial tells.
pub fn try_tasks() -> anyhow::Result<()> {
    let gate = RwLock::new(());
    let started = std::thread::scope(|scope| {
        let _closed = gate.write();
        let wait = || drop(gate.read());
        let start = |_| std::thread::Builder::new().stack_size(64 << 10).spawn_scoped(scope, wait);
        (1..TASKS).map(start).try_for_each(|thread| thread.map(drop))
    });
    started.with_context(|| {
        format!("cannot start {TASKS} threads; raise `ulimit -u`, or the cgroup's pids.max")
    })
}
