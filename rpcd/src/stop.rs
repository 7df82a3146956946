//! The process's stop, which streams and sessions get a moment to pass on.

use std::sync::LazyLock;
use std::time::Duration;

use tokio::sync::watch;

pub const REASON: &str = "the daemon is stopping";
/// Half of what the supervisor allows.
const GRACE: Duration = Duration::from_millis(250);

static HAS_BEGUN: LazyLock<watch::Sender<bool>> = LazyLock::new(watch::Sender::default);

/// The stop waits until each of these is dropped, or its moment is over.
pub struct Stop(watch::Receiver<bool>);

impl Stop {
    pub fn watch() -> Self {
        Self(HAS_BEGUN.subscribe())
    }

    pub async fn begun(&mut self) {
        self.0.wait_for(|has_begun| *has_begun).await.ok();
    }
}

pub async fn announce() {
    HAS_BEGUN.send_replace(true);
    tokio::time::timeout(GRACE, HAS_BEGUN.closed()).await.ok();
}
