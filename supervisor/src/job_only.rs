//! The daemon that `computerd job` starts: execd and rpcd as the calling user, with no workspace.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Context;
use ipc::Channel;
use ipc::config::{Config, ExecdConfig, JobSocketConfig};
use ipc::control::Status;
use ipc::link::link;
use rustix::fs::OFlags;
use rustix::process::{Resource, getrlimit};

use crate::crew::Plan;
use crate::job_socket::{JobSettings, Place, Tenancy, open_own};
use crate::log::{Levels, LogSettings};
use crate::spec::Spec;
use crate::users::Users;

/// The daemon's `argv[0]`.
pub const TITLE: &str = "computerd: jobs";
const HEARTBEAT_TIMEOUT: Duration = Duration::from_secs(30);

pub fn log_path(place: &Place) -> PathBuf {
    place.state_dir.join("daemon.log")
}

/// Needs the place's lock. The socket takes connections as soon as this returns.
pub fn spawn(place: &Place, settings: &JobSettings) -> anyhow::Result<()> {
    let mut config = place.bind(settings, place.token()?)?;
    let log = open_own(
        &log_path(place),
        OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC | OFlags::APPEND,
    )?;
    let (ours, theirs) = UnixStream::pair()?;
    // A new program, so that no process shows the launcher's payload for as long as the daemon lives.
    let daemon = Command::new("/proc/self/exe")
        .arg0(TITLE)
        .current_dir("/")
        .stdin(OwnedFd::from(theirs))
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn();
    config.pid = daemon.context("cannot start the daemon")?.id();
    place.write_state(&config)?;
    Ok(Channel::new(ours).send(&(place, config))?)
}

/// The whole life of the daemon.
pub fn run() -> ExitCode {
    let detached = rustix::process::setsid().map_err(Into::into);
    // A caller may be waiting for one of its pipes to close.
    let detached = detached.and_then(|_| ipc::worker::close_inherited_descriptors());
    // Nothing rotates this log, so it gets no lines for each job.
    let log_level = Levels::parse("info,execd=warn").expect("these are levels");
    let logging = LogSettings { log_level, ..Default::default() };
    let code = crate::daemon::run(&logging, None, || {
        detached?;
        rustix::thread::set_name(c"computerd")?;
        let (place, config) =
            Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?).recv()?;
        let plan = plan(&place, config, &logging)?;
        // systemd-tmpfiles leaves a locked directory alone, however old its contents.
        let state_dir = open_own(&place.state_dir, OFlags::DIRECTORY)?;
        let _ = state_dir.try_lock_shared();
        Ok((plan, (state_dir, Tenancy(place))))
    });
    if code == ExitCode::FAILURE { code } else { ExitCode::SUCCESS }
}

fn plan(place: &Place, socket: JobSocketConfig, logging: &LogSettings) -> anyhow::Result<Plan> {
    let users = Users::only_caller("the daemon serves only jobs")?;
    // Not emptied: jobs outlive this daemon, and the next one finds them here.
    let jobs_dir = place.state_dir.join("jobs");
    place.make_private(&jobs_dir)?;
    let (to_execd, calls) = link()?;
    let execd = ExecdConfig {
        default_cwd: place.directory.clone(),
        shell: "/bin/sh".into(),
        env: Vec::new(),
        other_env: std::env::vars_os().collect(),
        log_max_bytes: socket.max_output_bytes,
        log_total_bytes: None,
        log_commands: false,
        stop_grace: Duration::ZERO,
        default_timeout: None,
        retention: socket.retention,
        jobs_dir,
        shelf: ipc::link::packet_pair()?,
        lifeline: None,
        open_files: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        default_limits: Default::default(),
        cgroups: std::array::from_fn(|_| Err("this daemon sets no limits".to_owned())),
        mount_point: place.directory.clone(),
        calls,
        witness: None,
        mountd: None,
        undoable: false,
    };
    let workers = [Config::Execd(execd), Config::JobRpcd { socket, execd: to_execd }];
    Ok(Plan {
        workers: workers.map(|config| Spec::new(config, &users, &logging.log_level)).into(),
        mount: None,
        lifeline: None,
        status: Status::default(),
        heartbeat_timeout: HEARTBEAT_TIMEOUT,
        stop_grace: Duration::ZERO,
        announcement: format!("listening on {}", place.socket.display()),
    })
}
