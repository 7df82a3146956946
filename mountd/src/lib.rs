//! The worker that serves the workspace and syncs it.

mod calls;
mod changes;
mod chunks;
mod editor;
mod file_api;
mod fuse;
mod holds;
mod index;
mod path;
mod recovery;
mod staging;
mod sync;
mod tree;
mod version;
mod watcher;
mod workspace;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::Result;
use ipc::Channel;
use ipc::config::MountdConfig;
use ipc::control::{Order, Report};
use ipc::workspace::ErrorKind;
use rustix::io::Errno;

use crate::fuse::Mount;
use crate::workspace::{Files, Workspace};

/// Serves until the supervisor says stop. The process is already confined.
pub fn run(config: MountdConfig, mut control: Channel) -> Result<()> {
    let workspace = match start(&config) {
        Ok(workspace) => workspace,
        // What stops a first start, such as an index of a newer format, would stop the next.
        Err(error) if config.first_start => {
            return Ok(control.send(&Report::Fatal(format!("{error:#}")))?);
        }
        Err(error) => return Err(error),
    };
    // Not in the loop below, which must never wait for the disk.
    let (files, interval) = (workspace.files.clone(), std::time::Duration::from_secs(10));
    spawn_vital("expiry", move || {
        loop {
            std::thread::sleep(interval);
            files.holds.release_abandoned();
        }
    })?;
    control.send(&Report::Ready)?;
    loop {
        match control.recv()? {
            Order::Ping => {
                workspace.mount.iter().for_each(|mount| mount.wait_for_sign_of_life());
                control.send(&Report::Pong)?;
            }
            Order::Stop => return workspace.close(&config),
            _ => {}
        }
    }
}

fn start(config: &MountdConfig) -> Result<Arc<Workspace>> {
    ipc::allocator::keep_chunk_buffers();
    // Growing the descriptor table stalls a process with threads for milliseconds at a time.
    drop(rustix::io::fcntl_dupfd_cloexec(&config.tree, descriptor_share().min(4096) as i32 - 1)?);
    let files = Arc::new(Files::open(config)?);
    let mount =
        config.fuse.clone().map(|fuse| Mount::serve(fuse, files.clone(), config)).transpose()?;
    let workspace = Arc::new(Workspace::open(config, files, mount)?);

    let (served, calls) = (workspace.clone(), config.calls.clone());
    spawn_vital("calls", move || calls::serve(&served, &calls))?;
    if workspace.files.watcher.is_some() {
        let (files, mount) = (workspace.files.clone(), workspace.mount.clone());
        spawn_vital("watcher", move || {
            let refresh = |touched| {
                mount.iter().zip([touched]).for_each(|(mount, touched)| mount.refresh(touched))
            };
            files.watcher.as_ref().map_or(Ok(()), |watcher| watcher.run(refresh))
        })?;
    }
    let scanned = workspace.clone();
    std::thread::Builder::new().name("first-scan".into()).spawn(move || {
        if let Err(error) = scanned.transact(|core| scanned.settle(core)) {
            tracing::warn!("cannot compare the workspace with the index yet: {error:#}");
        }
    })?;
    Ok(workspace)
}

/// Starts a thread without which the process is better replaced.
fn spawn_vital(
    name: &'static str,
    work: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let thread = std::thread::Builder::new().name(name.into());
    let run = move || {
        if let Err(error) = work() {
            tracing::error!("the {name} thread failed: {error}");
            std::process::exit(1);
        }
    };
    thread.spawn(run).map(drop)
}

/// How many descriptors each of mountd's uses for them may take.
fn descriptor_share() -> usize {
    static SHARE: std::sync::LazyLock<usize> = std::sync::LazyLock::new(|| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        (limit.unwrap_or(u64::MAX) / 5).min(65_536) as usize
    });
    *SHARE
}

/// A file name that no other has had. Later names sort after earlier ones.
fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let now = version::now();
    format!(
        "{}.{:09}-{:04x}",
        now.tv_sec,
        now.tv_nsec,
        COUNT.fetch_add(1, Ordering::Relaxed) % 0x1_0000
    )
}

/// An error that reaches the caller as it is.
fn refusal(kind: ErrorKind, message: String, path: Option<&str>) -> anyhow::Error {
    ipc::workspace::Error { kind, message, path: path.map(str::to_owned) }.into()
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let errno = error
        .downcast_ref()
        .copied()
        .or_else(|| error.downcast_ref().and_then(Errno::from_io_error));
    let sqlite = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
    matches!(errno, Some(Errno::NOSPC | Errno::DQUOT))
        || sqlite == Some(rusqlite::ErrorCode::DiskFull)
}
