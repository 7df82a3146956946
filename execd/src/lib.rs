//! The worker that runs commands.
//!
//! execd itself only keeps a few spare *keepers* forked. A keeper takes a call from the link and
//! serves it to the end; for a start, that is the whole life of the job. Jobs are found through
//! files, so nothing is lost, or even delayed, when execd dies.
//!
//! Imports point down this list:
//!
//! | Modules | Job |
//! |---|---|
//! | `pool` | execd's own loop |
//! | `keeper`, `clerk`, `witness` | The processes that it forks |
//! | `start`, `job`, `route`, `ports` | A new job, its life, and calls about other jobs |
//! | `launch`, `processes`, `input`, `output`, `followers`, `undo` | The parts of a running job |
//! | `registry`, `record`, `log` | What is kept of jobs |

mod audit;
mod cgroup;
mod clerk;
mod descendants;
mod door;
mod followers;
mod identity;
mod input;
mod job;
mod keeper;
mod launch;
mod log;
mod output;
mod pool;
mod ports;
mod processes;
mod record;
mod registry;
mod reply;
mod roster;
mod route;
mod selector;
mod start;
mod strays;
mod sys;
mod undo;
mod witness;
mod words;

use std::os::fd::AsFd;

use anyhow::Context;
use ipc::Channel;
use ipc::config::ExecdConfig;
use rustix::fs::Mode;

/// Serves until the supervisor says stop. The process is already confined, and has one thread.
pub fn run(config: ExecdConfig, control: Channel) -> anyhow::Result<()> {
    identity::use_own_files();
    // Socket paths are short, so jobs are named relative to their directory.
    std::env::set_current_dir(&config.jobs_dir)
        .with_context(|| format!("cannot enter {}", config.jobs_dir.display()))?;
    // Several spare keepers wake for one call.
    rustix::io::ioctl_fionbio(config.calls.as_fd(), true)?;

    // Commands inherit it.
    rustix::process::umask(Mode::from_raw_mode(0o022));

    pool::Pool::new(config, control)?.run()
}
