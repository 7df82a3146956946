//! What every daemon does around its plan, with or without a workspace.

use std::process::ExitCode;

use anyhow::Context;
use rustix::process::DumpableBehavior;

use crate::crew::{self, Plan};
use crate::log::{self, Log, LogSettings};
use crate::signals;

/// `prepare` runs once the log works. What it returns beside the plan is kept until the end.
pub fn run<Held>(
    log_settings: &LogSettings,
    secret: Option<&str>,
    prepare: impl FnOnce() -> anyhow::Result<(Plan, Held)>,
) -> ExitCode {
    let start = || {
        rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        anyhow::Ok((signals::capture()?, Log::start(log_settings, secret)?))
    };
    let (signals, log) = match start().context("cannot start") {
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
