//! The privileged start: from settings to the descriptors and configuration of each worker.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ipc::Fd;
use ipc::config::{Backend, Config, ExecdConfig, MountdConfig, RpcdConfig};
use ipc::confine::Confinement;
use ipc::control::Status;
use ipc::link::link;
use ipc::worker::Role;
use rustix::process::{Resource, geteuid, getrlimit};
use sha2::{Digest, Sha256};

use crate::crew::Plan;
use crate::job_socket::{self, Tenancy};
use crate::log::Levels;
use crate::settings::{FuseMount, Index, Settings};
use crate::users::Users;
use crate::worker::Spec;
use crate::workspace::Workspace;
use crate::{cgroup, listen, paths, secret, settings, users};

/// For the dial-back: name resolution, its libraries, and certificates.
const RPCD_READS: [&str; 10] = [
    "/etc",
    "/etc/resolv.conf",
    "/run/systemd/resolve",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
    "/var/lib/ca-certificates",
];
/// SQLite reads these, and so does the `getrandom` crate in a static binary.
const RANDOM_DEVICES: [&str; 2] = ["/dev/random", "/dev/urandom"];
const CERTIFICATE_VARIABLES: [&str; 2] = ["SSL_CERT_FILE", "SSL_CERT_DIR"];

/// What can be checked without changing anything.
pub struct Checked {
    pub secret: Option<String>,
    pub ignore: Vec<String>,
    /// With its symlinks resolved.
    pub mount_point: PathBuf,
}

impl Checked {
    pub fn new(settings: &Settings) -> anyhow::Result<Self> {
        settings::refuse_retired_variables()?;
        let list = settings.mount_ignore.as_deref().unwrap_or_default();
        let ignore = ipc::ignore::normalise(list, &settings.mount_point).context("MOUNT_IGNORE")?;
        let resolve = |name: &str, path: &Path| {
            paths::ensure_no_planted_link(path).with_context(|| format!("{name}={path:?}"))?;
            anyhow::Ok(paths::resolve(path))
        };
        let mount_point = resolve("MOUNT_POINT", Path::new(&settings.mount_point))?;
        let index = settings.computerd_db.as_ref().and_then(Index::file);
        for (name, path) in [
            ("STATE_DIR", settings.state_dir.as_deref()),
            ("COMPUTERD_DB", index),
            ("RPC_CLIENT_SECRET_FILE", settings.rpc_client_secret_file.as_deref()),
            ("JOB_SOCKET", settings.jobs.job_socket.as_deref()),
            ("LOG_FILE", settings.log.log_file.as_deref()),
            ("LOG_DIR", settings.log.log_dir.as_deref()),
        ] {
            let Some(path) = path else { continue };
            let inside = path.starts_with(&settings.mount_point)
                || resolve(name, path)?.starts_with(&mount_point);
            ensure!(!inside, "{name}={path:?}: must be outside the mount point {mount_point:?}");
        }
        let secret = secret::load(settings.rpc_client_secret_file.as_deref())?;
        Ok(Self { secret, ignore, mount_point })
    }
}

/// The [`Workspace`] holds the daemon's locks, and must outlive the plan.
pub fn prepare(
    settings: &Settings,
    checked: Checked,
) -> anyhow::Result<(Plan, (Workspace, Option<Tenancy>))> {
    let Checked { secret, ignore, mount_point } = checked;
    let workspace = Workspace::open(settings, &mount_point)?;
    let users = &workspace.users;
    if let Some(file) = &settings.rpc_client_secret_file {
        secret::ensure_private(file, users)?;
    }
    let listener = listen::open(settings, secret.is_some())?;
    let home = workspace.home()?;
    let jobs_dir = workspace.state.jobs_directory(users)?;
    let state_dir = workspace.state.private_directory("mountd", users.own(Role::Mountd))?;
    let discard_index = settings.computerd_db == Some(Index::Memory);
    let index_path = match &settings.computerd_db {
        Some(Index::File(path)) => paths::resolve(path),
        Some(Index::Memory) => state_dir.join("temporary-index.db"),
        None => state_dir.join("index.db"),
    };
    let index_dir = index_path.parent().unwrap_or(&state_dir);
    let index_dir = paths::create_reachable(index_dir).and_then(|()| File::open(index_dir));
    let index_dir = index_dir.with_context(|| format!("COMPUTERD_DB={index_path:?}"))?;

    let default_cwd = match settings.fuse_mount {
        FuseMount::None => workspace.starting_directory(&home),
        _ => settings.mount_point.clone().into(),
    };
    let job_socket = job_socket::open(&settings.jobs, paths::resolve(&default_cwd));
    let (tenancy, job_socket) = job_socket.context("JOB_SOCKET")?.unzip();
    let cgroup = cgroup::prepare(&settings.limits, users.own(Role::Execd))?;

    let served = workspace.serve(settings.fuse_mount)?;
    let (users, levels) = (&workspace.users, &settings.log.log_level);
    let shown_mount = match served.backend {
        Backend::None => "(disabled)",
        _ => &settings.mount_point,
    };
    let announcement = format!(
        "listening on {} mount={shown_mount} backend={}",
        listener.local_addr()?,
        served.backend_name()
    );
    let (to_mountd, mountd_calls) = link()?;
    let (to_execd, execd_calls) = link()?;
    let (to_witness, witness_calls) = link()?;
    let (lifeline_end, lifeline) = std::io::pipe()?;

    let mountd = MountdConfig {
        tree: workspace.tree.directory.clone(),
        mount_point: settings.mount_point.clone(),
        backend: served.backend,
        fuse: served.connection,
        bursts: None,
        shared_volume: workspace.on_volume(),
        state_dir: state_dir.clone(),
        index_path: index_path.clone(),
        discard_index,
        first_start: true,
        workspace_user: users.workspace.user.clone(),
        ignore: ignore.clone(),
        host_tag: host_tag(secret.as_deref()),
        heartbeat_timeout: settings.heartbeat_timeout_ms,
        calls: mountd_calls,
        witness: to_witness,
    };
    let mut mountd = spec(Config::Mountd(mountd), users, levels);
    mountd.confinement.writable = vec![
        workspace.tree.directory.clone(),
        Fd::new(File::open(&state_dir)?),
        Fd::new(index_dir),
    ];
    mountd.env.push(("SQLITE_TMPDIR".into(), state_dir.into()));

    let execd = ExecdConfig {
        default_cwd,
        shell: settings.exec_shell.clone(),
        env: users.command_environment(&home),
        other_env: job_socket
            .as_ref()
            .map(|_| job_socket::environment(secret.as_deref()))
            .unwrap_or_default(),
        log_max_bytes: settings.exec_log_max_bytes,
        log_total_bytes: settings.exec_log_total_bytes,
        log_commands: settings.log_commands,
        stop_grace: settings.stop_grace_ms,
        default_timeout: settings.exec_timeout_ms.filter(|time| !time.is_zero()),
        retention: settings.exec_retention_ms,
        jobs_dir,
        cgroup,
        default_limits: settings.limits.limits(),
        lifeline: Some(Fd::new(lifeline_end)),
        open_files: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        mount_point,
        calls: execd_calls,
        witness: Some(witness_calls),
    };

    let open_to_all = secret.is_some() || settings.allow_unauthenticated;
    let rpcd = RpcdConfig {
        listener: Fd::new(listener),
        secret,
        trusted_uids: (!open_to_all).then(|| trusted_uids(users)),
        mount_point: settings.mount_point.clone(),
        backend: served.backend,
        fallback_reason: served.fallback_reason,
        ignore,
        index_path: (!discard_index).then_some(index_path),
        mountd: to_mountd,
        execd: to_execd,
        job_socket,
    };

    let plan = Plan {
        workers: vec![
            mountd,
            spec(Config::Execd(execd), users, levels),
            spec(Config::Rpcd(rpcd), users, levels),
        ],
        mount: served.mount,
        lifeline: Some(lifeline),
        status: Status {
            privsep: users.privsep(),
            commands_confined: users.commands_confined(),
            workers: Vec::new(),
        },
        heartbeat_timeout: settings.heartbeat_timeout_ms,
        stop_grace: settings.stop_grace_ms,
        announcement,
    };
    Ok((plan, (workspace, tenancy)))
}

/// Adds what a worker of this kind always gets.
pub fn spec(config: Config, users: &Users, levels: &Levels) -> Spec {
    let role = config.role();
    let mut confinement = Confinement { identity: users.identity(role), ..Default::default() };
    let mut env: Vec<(OsString, OsString)> = Vec::new();
    match role {
        Role::Mountd => confinement.readable = vec!["/proc/self".into()],
        Role::Execd => {}
        Role::Rpcd => {
            confinement.readable = RPCD_READS.map(PathBuf::from).into();
            for name in CERTIFICATE_VARIABLES {
                let Some(paths) = std::env::var_os(name).filter(|v| !v.is_empty()) else {
                    continue;
                };
                confinement.readable.extend(std::env::split_paths(&paths));
                env.push((name.into(), paths));
            }
        }
    }
    confinement.readable.extend(RANDOM_DEVICES.map(PathBuf::from));
    Spec { config, confinement, log_level: levels.of(role.name()), env }
}

fn trusted_uids(users: &Users) -> Vec<u32> {
    [0, geteuid().as_raw(), users.workspace.user.uid].into_iter().chain(users::sudo_uid()).collect()
}

fn host_tag(secret: Option<&str>) -> String {
    let hash = Sha256::digest(format!("computerd host tag {}", secret.unwrap_or_default()));
    hex::encode(&hash[..8])
}
