//! The root process: reads settings, mounts, binds, and keeps the workers running.

mod backoff;
mod cgroup;
pub mod check;
mod core_sharing;
mod crew;
pub mod job_only;
pub mod job_socket;
mod listen;
mod log;
mod mount;
mod mount_table;
mod paths;
mod plan;
mod process;
pub mod secret;
pub mod settings;
mod signals;
mod state;
mod tree;
mod users;
mod worker;
mod workspace;

use std::os::fd::AsFd;
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::DumpableBehavior;

use crate::crew::Plan;
use crate::log::Log;
use crate::settings::{LogSettings, Settings};

/// The whole life of the daemon.
pub fn run(settings: &Settings) -> ExitCode {
    match plan::Checked::new(settings) {
        Ok(checked) => {
            let secret = checked.secret.clone();
            run_plan(&settings.log, secret.as_deref(), || plan::prepare(settings, checked))
        }
        Err(error) => {
            // The log's own path may be what was refused.
            let mount_point = paths::resolve(settings.mount_point.as_ref());
            let mut files = settings.log.log_file.iter().chain(&settings.log.log_dir);
            let use_files = !files.any(|path| paths::resolve(path).starts_with(&mount_point));
            log::report_early(&settings.log, use_files, &error);
            ExitCode::FAILURE
        }
    }
}

/// `prepare` runs once the log works. What it returns beside the plan is kept until the end.
fn run_plan<Held>(
    log_settings: &LogSettings,
    secret: Option<&str>,
    prepare: impl FnOnce() -> anyhow::Result<(Plan, Held)>,
) -> ExitCode {
    let start = || {
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        anyhow::Ok((signals::capture()?, Log::start(log_settings, secret)?))
    };
    let (signals, log) = match start() {
        Ok(started) => started,
        Err(error) => {
            log::report_early(log_settings, false, &error);
            return ExitCode::FAILURE;
        }
    };
    let code = match prepare().and_then(|(plan, _held)| crew::supervise(plan, &signals, &log)) {
        Ok(signal) => ExitCode::from(128 + signal as u8),
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::FAILURE
        }
    };
    log.flush();
    code
}

fn is_readable(fd: &impl AsFd) -> bool {
    rustix::event::poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
}
