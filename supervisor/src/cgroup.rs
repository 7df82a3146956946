//! Sets a delegated cgroup (v2) up, so that execd can give jobs cgroups of their own.
//!
//! A cgroup that holds processes cannot pass controllers on, so the daemon moves to `daemon`, and
//! jobs go below `jobs`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::Args;
use ipc::config::User;
use ipc::jobs::Limits;
use procfs_core::{FromRead, ProcessCGroups};
use rustix::fs::Access;

use crate::mount_table::MountTable;

const MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
const DAEMON: &str = "daemon";

#[derive(Args, Debug)]
pub struct LimitSettings {
    /// The memory limit of each command that sets none, such as 512M or 2G; needs cgroup v2
    #[arg(long, env, value_name = "BYTES", value_parser = memory)]
    pub exec_memory_max: Option<u64>,

    /// The limit on processes and threads of each command that sets none; needs cgroup v2
    #[arg(long, env, value_name = "COUNT", value_parser = processes)]
    pub exec_pids_max: Option<u64>,

    /// The CPU weight, from 1 to 10000, of each command that sets none; needs cgroup v2
    #[arg(long, env, value_name = "WEIGHT", value_parser = cpu_weight)]
    pub exec_cpu_weight: Option<u64>,
}

impl LimitSettings {
    pub fn limits(&self) -> Limits {
        Limits {
            memory_bytes: self.exec_memory_max,
            processes: self.exec_pids_max,
            cpu_weight: self.exec_cpu_weight,
        }
    }
}

fn memory(text: &str) -> Result<u64, &'static str> {
    let bytes = ipc::units::size(text).ok().filter(|bytes| Limits::MEMORY_BYTES.contains(bytes));
    bytes.ok_or("must be a size of at least 1M, such as 512M or 2G")
}

fn processes(text: &str) -> Result<u64, &'static str> {
    let count = text.trim().parse().ok().filter(|count| Limits::PROCESSES.contains(count));
    count.ok_or("must be an integer from 1 to 4194304")
}

fn cpu_weight(text: &str) -> Result<u64, &'static str> {
    let weight = text.trim().parse().ok().filter(|weight| Limits::CPU_WEIGHT.contains(weight));
    weight.ok_or("must be an integer from 1 to 10000")
}

/// Returns the cgroup for jobs, or why there is none. Fails if a default limit would not be enforced.
pub fn prepare(
    settings: &LimitSettings,
    execd: Option<&User>,
) -> anyhow::Result<Result<PathBuf, String>> {
    let found = find();
    let defaults = [
        ("EXEC_MEMORY_MAX", settings.exec_memory_max),
        ("EXEC_PIDS_MAX", settings.exec_pids_max),
        ("EXEC_CPU_WEIGHT", settings.exec_cpu_weight),
    ];
    let jobs = found
        .and_then(|(base, controllers)| Ok((divide(&base, &controllers, execd)?, controllers)));
    for ((name, value), controller) in defaults.into_iter().zip(CONTROLLERS) {
        let Some(value) = value else { continue };
        let why = match &jobs {
            Ok((_, controllers)) if controllers.contains(&controller) => continue,
            Ok(_) => format!("the daemon's cgroup lacks the {controller} controller"),
            Err(error) => format!("{error:#}"),
        };
        anyhow::bail!("{name}={value}: cannot be enforced: {why}");
    }
    Ok(jobs.map(|(path, _)| path).map_err(|error| format!("{error:#}")))
}

/// The cgroup that is the daemon's to divide, and its controllers. Changes nothing.
pub fn find() -> anyhow::Result<(PathBuf, Vec<&'static str>)> {
    let table = MountTable::read()?;
    let mount = MOUNTS.map(Path::new).into_iter().find(|path| table.has(path, "cgroup2"));
    let mount = mount.context("cgroup v2 is not mounted")?;
    let memberships = ProcessCGroups::from_file("/proc/self/cgroup")?;
    let own = memberships.into_iter().find(|membership| membership.hierarchy == 0);
    let own = own.context("the daemon is in no cgroup v2")?.pathname;
    let own = mount.join(own.trim_start_matches('/'));
    // systemd's DelegateSubgroup, or an earlier start, has made the leaf already.
    let base = own.parent().filter(|_| own.ends_with(DAEMON)).unwrap_or(&own).to_owned();

    let offered = fs::read_to_string(base.join("cgroup.controllers"))
        .with_context(|| format!("cannot read {base:?}"))?;
    let is_offered = |name: &&str| offered.split_whitespace().any(|offered| offered == *name);
    let controllers: Vec<_> = CONTROLLERS.into_iter().filter(is_offered).collect();
    ensure!(
        !controllers.is_empty(),
        "the cgroup v2 at {base:?} has no memory, pids or cpu controller"
    );
    let writable = rustix::fs::access(base.join("cgroup.subtree_control"), Access::WRITE_OK);
    writable.with_context(|| format!("cannot write to the cgroup {base:?}"))?;
    // Only the machine's root cgroup lacks this file.
    ensure!(base.join("cgroup.type").exists(), "the daemon has no cgroup of its own");
    ensure!(
        !Path::new("/run/systemd/system").exists() || is_delegated(&base),
        "systemd has not delegated the cgroup {base:?}; set Delegate=yes"
    );
    // A container's init may come along. Anything else is not the daemon's to move.
    let own_pid = std::process::id().to_string();
    let is_ours = |pid| pid == own_pid || pid == "1";
    ensure!(
        members(&base)?.lines().all(is_ours),
        "the daemon shares the cgroup {base:?} with other processes"
    );
    Ok((base, controllers))
}

fn is_delegated(cgroup: &Path) -> bool {
    let is_marked = |name| rustix::fs::getxattr(cgroup, name, &mut [0; 8]).is_ok();
    is_marked("user.delegate") || is_marked("trusted.delegate")
}

fn members(cgroup: &Path) -> std::io::Result<String> {
    fs::read_to_string(cgroup.join("cgroup.procs"))
}

fn divide(base: &Path, controllers: &[&str], execd: Option<&User>) -> anyhow::Result<PathBuf> {
    let write = |path: PathBuf, text: &str| {
        fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))
    };
    let (daemon, jobs) = (base.join(DAEMON), base.join("jobs"));
    for cgroup in [&daemon, &jobs] {
        if let Err(error) = fs::create_dir(cgroup)
            && error.kind() != ErrorKind::AlreadyExists
        {
            return Err(error).context(format!("cannot create {cgroup:?}"));
        }
    }
    for pid in members(base)?.lines() {
        write(daemon.join("cgroup.procs"), pid)?;
    }
    let enable: Vec<_> = controllers.iter().map(|name| format!("+{name}")).collect();
    for cgroup in [base, &jobs] {
        write(cgroup.join("cgroup.subtree_control"), &enable.join(" "))?;
    }
    // To move a process, one must be allowed to write to the cgroup above both ends.
    for path in [jobs.clone(), jobs.join("cgroup.procs"), base.join("cgroup.procs")] {
        std::os::unix::fs::chown(path, execd.map(|user| user.uid), None)?;
    }
    Ok(jobs)
}
