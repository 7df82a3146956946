//! The worker that serves the workspace and syncs it.

use ipc::Channel;
use ipc::config::MountdConfig;

/// Serves until the supervisor says stop. The process is already confined.
pub fn run(_config: MountdConfig, _control: Channel) -> anyhow::Result<()> {
    anyhow::bail!("mountd is not written yet")
}
