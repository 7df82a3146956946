//! The worker that runs commands.

use ipc::Channel;
use ipc::config::ExecdConfig;

/// Serves until the supervisor says stop. The process is already confined.
pub fn run(_config: ExecdConfig, _control: Channel) -> anyhow::Result<()> {
    anyhow::bail!("execd is not written yet")
}
