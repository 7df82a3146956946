//! What all connections share.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ipc::config::RpcdConfig;
use ipc::control::Status;
use parking_lot::Mutex;
use tokio::sync::{OnceCell, oneshot};

use crate::bounds::Bounds;
use crate::jobs::Jobs;
use crate::workspace::Mountd;

pub struct Daemon {
    pub config: RpcdConfig,
    pub port: u16,
    pub bounds: Bounds,
    pub mountd: Arc<Mountd>,
    pub jobs: Jobs,
    pub status: Mutex<Status>,
    pub fresh_index: OnceCell<bool>,
    /// Dropping it closes the connection that the last `/connect` made.
    pub dialled: Mutex<Option<oneshot::Sender<()>>>,
    pub counters: Counters,
}

impl Daemon {
    pub fn new(config: RpcdConfig, port: u16) -> io::Result<Self> {
        let bounds = Bounds::of_this_process()?;
        Ok(Self {
            bounds,
            mountd: Arc::new(Mountd::new(config.mountd.clone(), bounds)?),
            jobs: Jobs::new(config.execd.clone())?,
            config,
            port,
            status: Mutex::default(),
            fresh_index: OnceCell::new(),
            dialled: Mutex::default(),
            counters: Counters::default(),
        })
    }
}

#[derive(Default)]
pub struct Counters {
    pub requests: Counter,
    pub refused_requests: Counter,
    pub failed_requests: Counter,
    pub evicted_connections: Counter,
    pub sessions_opened: Counter,
    pub sessions_closed: Counter,
    pub calls: Counter,
    pub failed_calls: Counter,
    pub received_bytes: Counter,
    pub sent_bytes: Counter,
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
