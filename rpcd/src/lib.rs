//! The worker that speaks the outside protocols.

use ipc::Channel;
use ipc::config::RpcdConfig;

/// Serves until the supervisor says stop. The process is already confined.
pub fn run(_config: RpcdConfig, _control: Channel) -> anyhow::Result<()> {
    anyhow::bail!("rpcd is not written yet")
}
