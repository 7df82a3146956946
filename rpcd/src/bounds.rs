//! How much clients may have in progress, as shares of the descriptor limit.
//!
//! mountd has the same limit, and takes one call for each 20 descriptors. The four kinds of call
//! add up to less, so that no kind can use up another's. The upper ends bound memory.

use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};

/// How long a request's body, or a transfer, may make no progress.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// The same, while another transfer waits to start.
pub const CROWDED_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Bounds {
    /// Connections that have made no authorised request.
    pub strangers: usize,
    /// Connections that use jobs, files or changes. Each may have a call open.
    pub api_connections: usize,
    /// Connections that use the other routes, RPC sessions among them.
    pub host_connections: usize,
    pub file_calls: usize,
    /// Calls that carry a push or a fetch.
    pub sync_calls: usize,
    pub watch_calls: usize,
    /// Calls that never wait for a client.
    pub short_calls: usize,
}

impl Bounds {
    pub fn of_this_process() -> std::io::Result<Self> {
        Ok(Self::new(getrlimit(Resource::RLIMIT_NOFILE)?.0))
    }

    fn new(descriptors: u64) -> Self {
        let share = |divisor: u64, least, most| (descriptors / divisor).clamp(least, most) as usize;
        Self {
            strangers: share(4, 1, 256),
            api_connections: share(4, 1, 4096),
            host_connections: share(16, 1, 1024),
            file_calls: share(64, 1, 64),
            sync_calls: share(64, 4, 96),
            watch_calls: share(128, 1, 1024),
            short_calls: share(128, 1, 64),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn everything_at_once_fits_in_both_workers() {
        for descriptors in [256, 512, 1000, 1024, 4096, 65_536, 1 << 20] {
            let b = Bounds::new(descriptors as u64);
            let calls = b.file_calls + b.sync_calls + b.watch_calls + b.short_calls;
            assert!(calls <= descriptors / 20, "{descriptors}");
            let connections = b.strangers + 2 * b.api_connections + b.host_connections;
            assert!(connections + calls + b.file_calls < descriptors, "{descriptors}");
        }
    }
}
