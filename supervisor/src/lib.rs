//! The root process: reads settings, mounts, binds, and keeps the workers running.

mod accounts;
mod advice;
mod backend;
mod backoff;
mod capabilities;
mod cgroup;
pub mod check;
#[cfg(test)]
mod compromise;
mod core_sharing;
mod crew;
mod daemon;
mod environment;
mod git;
mod handover;
mod index;
pub mod job_only;
pub mod job_socket;
mod listen;
mod log;
mod machine;
mod mount;
mod mount_table;
mod paths;
mod plan;
mod preflight;
mod process;
pub mod secret;
pub mod settings;
mod signals;
mod spec;
mod state;
mod tree;
mod users;
mod values;
mod worker;

use std::process::ExitCode;

use crate::preflight::{Finding, Findings, Purpose, Resolved, Site};
use crate::settings::Settings;

/// The whole life of the daemon.
pub fn run(settings: &Settings) -> ExitCode {
    secret::hide_environment();
    match Resolved::new(settings) {
        Ok(resolved) => daemon::run(&settings.log, resolved.secret.clone().as_deref(), || {
            let site = pass_preflight(settings, &resolved)?;
            plan::prepare(settings, resolved, site)
        }),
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

/// Logs every problem but the last one that prevents the start, which it returns.
fn pass_preflight(settings: &Settings, resolved: &Resolved) -> anyhow::Result<Site> {
    let mut findings = Findings::default();
    let site = preflight::run(settings, resolved, Purpose::Start, &mut findings);
    let mut failures = Vec::new();
    for Finding { verdict, is_required, .. } in findings.0 {
        match verdict {
            Err(error) if is_required => failures.push(format!("{error:#}")),
            Err(error) => tracing::warn!("{error:#}"),
            Ok(_) => {}
        }
    }
    failures.dedup();
    let last = failures.pop();
    failures.iter().for_each(|failure| tracing::error!("{failure}"));
    site.filter(|_| last.is_none()).ok_or_else(|| anyhow::Error::msg(last.unwrap_or_default()))
}
