//! The privileged start: from settings to the descriptors and configuration of each worker.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;
use ipc::Fd;
use ipc::config::{Backend, Config, ExecdConfig, MountdConfig, RpcdConfig};
use ipc::control::Status;
use ipc::link::link;
use ipc::worker::Role;
use rustix::fs::Access;
use rustix::process::{Resource, geteuid, getrlimit};
use sha2::{Digest, Sha256};

use crate::backend::Served;
use crate::crew::Plan;
use crate::job_socket::{self, Tenancy};
use crate::preflight::{Resolved, Site};
use crate::settings::{FuseMount, Settings};
use crate::spec::Spec;
use crate::tree::{self, Tree};
use crate::users::{self, Users};
use crate::{accounts, capabilities, cgroup, environment, git, handover, paths, state};

const NO_CHANNEL: &str = "cannot create the channels between the workers";

/// What keeps other daemons out. It must outlive the plan.
pub type Locks = (Tree, Option<File>, Option<Tenancy>);

pub fn prepare(
    settings: &Settings,
    resolved: Resolved,
    site: Site,
) -> anyhow::Result<(Plan, Locks)> {
    let Resolved { secret, ignore, mount_point } = resolved;
    let tree = Tree::open(&site.tree, &site.users)?;
    let state_dir = prepare_mountds_files(settings, &site, &tree)?;
    // Some volumes refuse to be given away.
    tree::ensure_writable(&site.tree, &site.users)?;
    let Site { listener, state, state_lock, users, home, index, environment: mut env, .. } = site;
    let (users, levels) = (&users, &settings.log.log_level);
    if users.workspace.home.is_none() {
        state::create_private(&home, users.of_commands())?;
    }
    if rustix::fs::fstat(&tree.directory).is_ok_and(|top| top.st_uid != users.workspace.user.uid) {
        let home = users.workspace.home.is_none().then_some(&*home);
        users::as_user(users.of_commands(), || git::trust(&site.tree, &mut env, home))
            .context("cannot become the workspace user")?;
    }
    let jobs_dir = state.jobs_directory(users)?;
    let (index_path, discard_index) = (index.path, index.is_discarded);

    let default_cwd = match settings.fuse_mount {
        FuseMount::None => starting_directory(users, &home),
        _ => settings.mount_point.clone().into(),
    };
    let job_socket = job_socket::open(&settings.jobs, paths::resolve(&default_cwd));
    let (tenancy, job_socket) = job_socket.context("JOB_SOCKET")?.unzip();
    let cgroups = cgroup::divide(site.cgroups, users.own(Role::Execd));
    settings.limits.ensure_enforceable(&cgroups)?;
    let execds_cgroups = cgroup::of_execd(&cgroups);

    let served = Served::start(settings.fuse_mount, &site.tree, &site.mounts)?;
    let shown_mount = match served.backend {
        Backend::None => "(disabled)",
        _ => &settings.mount_point,
    };
    let announcement = format!(
        "listening on {} mount={shown_mount} backend={}",
        listener.local_addr()?,
        served.backend_name()
    );
    let link = || link().context(NO_CHANNEL);
    let (to_mountd, mountd_calls) = link()?;
    let (to_execd, execd_calls) = link()?;
    let (to_witness, witness_calls) = link()?;
    let (to_runs, runs) = (served.backend != Backend::None).then(link).transpose()?.unzip();
    let (lifeline_end, lifeline) = std::io::pipe().context(NO_CHANNEL)?;

    let mountd = MountdConfig {
        tree: tree.directory.clone(),
        mount_point: settings.mount_point.clone(),
        backend: served.backend,
        fuse: served.connection,
        bursts: None,
        inotify: None,
        shared_volume: site.mounts.is_on_volume(&site.tree),
        state_dir: state_dir.clone(),
        index_path: index_path.clone(),
        discard_index,
        first_start: true,
        workspace_user: users.workspace.user.clone(),
        snapshot_max_bytes: settings.snapshot_max_bytes,
        ignore: ignore.clone(),
        host_tag: host_tag(secret.as_deref()),
        heartbeat_timeout: settings.heartbeat_timeout_ms,
        calls: mountd_calls,
        witness: to_witness,
        runs,
    };
    let mut mountd = Spec::new(Config::Mountd(mountd), users, levels);
    mountd.confinement.writable.push(tree.directory.clone());
    for directory in [&state_dir].into_iter().chain(&index.elsewhere) {
        let opened = File::open(directory).with_context(|| format!("cannot open {directory:?}"))?;
        mountd.confinement.writable.push(Fd::new(opened));
    }
    mountd.env.push(("SQLITE_TMPDIR".into(), state_dir.into()));

    let execd = ExecdConfig {
        default_cwd,
        shell: settings.exec_shell.clone(),
        env,
        other_env: job_socket
            .as_ref()
            .map(|_| environment::without_secrets(secret.as_deref()))
            .unwrap_or_default(),
        log_max_bytes: settings.exec_log_max_bytes,
        log_total_bytes: settings.exec_log_total_bytes,
        log_commands: settings.log_commands,
        stop_grace: settings.stop_grace_ms,
        default_timeout: settings.exec_timeout_ms.filter(|time| !time.is_zero()),
        retention: settings.exec_retention_ms,
        jobs_dir,
        shelf: ipc::link::packet_pair().context(NO_CHANNEL)?,
        cgroups,
        default_limits: settings.limits.limits(),
        lifeline: Some(Fd::new(lifeline_end)),
        open_files: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
        mount_point,
        calls: execd_calls,
        witness: Some(witness_calls),
        mountd: to_runs,
        undoable: settings.exec_undoable,
    };

    let mut execd = Spec::new(Config::Execd(execd), users, levels);
    execd.confinement.cgroups = execds_cgroups;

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
        workers: vec![mountd, execd, Spec::new(Config::Rpcd(rpcd), users, levels)],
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
    if users.commands_confined() {
        capabilities::limit_main_thread(plan.mount.is_some())
            .context("cannot drop capabilities")?;
    }
    Ok((plan, (tree, state_lock, tenancy)))
}

/// Returns mountd's directory in the state.
fn prepare_mountds_files(settings: &Settings, site: &Site, tree: &Tree) -> anyhow::Result<PathBuf> {
    let Site { state, users, index, .. } = site;
    let directory = state.of_mountd();
    state::create_private(&directory, None)?;
    if let Some(elsewhere) = &index.elsewhere {
        paths::create_reachable(elsewhere)
            .map_err(|error| paths::refusal("COMPUTERD_DB", elsewhere, &error))?;
    }
    let (user, Some(own)) = (&users.workspace.user, users.own(Role::Mountd)) else {
        return Ok(directory);
    };
    let failed = |path: &Path| format!("cannot give mountd its files in {path:?}");
    handover::state(&directory, user, own).with_context(|| failed(&directory))?;
    // On a volume that refuses this, mountd may still be able to use the index.
    if let Err(error) = index.hand_over(own) {
        tracing::warn!("cannot close {:?} to commands: {error}; change COMPUTERD_DB", index.path);
    }
    handover::tree_of_its_owner(
        &tree.directory,
        handover::STAGING_IN_TREE,
        |uid| uid == own.uid,
        user,
    )
    .with_context(|| failed(&site.tree))?;
    // This tree is part of the state, so it follows EXEC_USER.
    if settings.fuse_mount == FuseMount::None {
        handover::tree_of_its_owner(&tree.directory, c".", |uid| uid != user.uid, user)
            .with_context(|| failed(&site.tree))?;
    }
    Ok(directory)
}

/// The daemon's own directory, unless that is closed to commands.
fn starting_directory(users: &Users, home: &Path) -> PathBuf {
    let own = std::env::current_dir().unwrap_or_default();
    let is_open = |path: &&Path| users.workspace_access(path, Access::EXEC_OK).is_ok();
    [&own, home].into_iter().find(is_open).unwrap_or(Path::new("/")).to_owned()
}

fn trusted_uids(users: &Users) -> Vec<u32> {
    [0, geteuid().as_raw(), users.workspace.user.uid]
        .into_iter()
        .chain(accounts::sudo_uid())
        .collect()
}

fn host_tag(secret: Option<&str>) -> String {
    let hash = Sha256::digest(format!("computerd host tag {}", secret.unwrap_or_default()));
    hex::encode(&hash[..8])
}
