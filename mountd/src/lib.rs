//! The worker that serves the workspace and syncs it: thin layers over the `store` crate.

mod backend;
mod calls;
mod files;
mod pool;
mod snapshots;
mod sync;
mod vital;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipc::Channel;
use ipc::config::MountdConfig;
use ipc::control::{Order, Report};
use ipc::ignore::Matcher;
use store::snapshots::Snapshots;
use store::tree::descriptor_share;
use store::{Files, Options, Patrol, Store};

use crate::sync::Endpoint;
use crate::vital::spawn_vital;

const UPKEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Serves until the supervisor says stop. The process is already confined.
pub fn run(config: MountdConfig, mut control: Channel) -> Result<()> {
    let store = match start(&config) {
        Ok(store) => store,
        // What stops a first start, such as an index of a newer format, would stop the next.
        Err(error) if config.first_start => {
            return Ok(control.send(&Report::Fatal(format!("{error:#}")))?);
        }
        Err(error) => return Err(error),
    };
    control.send(&Report::Ready)?;
    // Nothing here but the stop may wait for the disk.
    loop {
        match control.recv()? {
            Order::Ping => {
                store.backend.wait_for_sign_of_life();
                control.send(&Report::Pong)?;
            }
            Order::Stop => return Ok(store.close()?),
            _ => {}
        }
    }
}

fn start(config: &MountdConfig) -> Result<Arc<Store>> {
    ipc::allocator::keep_chunk_buffers();
    // Growing the descriptor table stalls a process with threads for milliseconds at a time.
    drop(rustix::io::fcntl_dupfd_cloexec(&config.tree, descriptor_share().min(4096) as i32 - 1)?);
    let (tree, ignore) = (config.tree.clone().into_owned()?, Matcher::new(&config.ignore)?);
    let files = Arc::new(Files::open(tree, &config.state_dir, ignore)?);
    // Before the index, so that commands wait as little as can be for a restart.
    let backend = backend::start(config, &files)?;
    let options = Options {
        state_dir: config.state_dir.clone(),
        index_path: config.index_path.clone(),
        discard_index: config.discard_index,
        first_start: config.first_start,
        ignore: config.ignore.clone(),
    };
    let store = Arc::new(Store::open(files, backend, options)?);
    let endpoint = Arc::new(Endpoint::new(store.clone(), config));

    let snapshots =
        Snapshots::new(&store, &config.state_dir, config.snapshot_max_bytes, config.first_start);
    let snapshots = Arc::new(snapshots?);

    let paths = files::Paths::new(store.files.clone(), &config.mount_point);
    calls::serve(endpoint.clone(), paths, snapshots.clone(), config.calls.clone())?;
    if let Some(calls) = config.runs.clone() {
        let (served, kept) = (store.clone(), snapshots.clone());
        spawn_vital("runs", move || calls::serve_runs(&served, &kept, &calls))?;
    }
    spawn_vital("upkeep", move || {
        if let Err(error) = endpoint.settle() {
            tracing::warn!("cannot compare the workspace with the index yet: {error}");
        }
        let mut patrol = Patrol::default();
        loop {
            std::thread::sleep(UPKEEP_INTERVAL);
            endpoint.store.files.objects.release_abandoned();
            // The next call that needs the index reports what is wrong with it.
            let _ = patrol.go_on(&endpoint.store, UPKEEP_INTERVAL / 100);
            let _ = snapshots.flush(&endpoint.store);
        }
    })?;
    Ok(store)
}
