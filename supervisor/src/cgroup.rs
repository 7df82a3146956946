//! Sets delegated cgroups up, so that execd can give jobs cgroups of their own.
//!
//! In v2 a cgroup that holds processes cannot pass controllers on, so the daemon moves to `daemon`,
//! and jobs go below `jobs`. With v1 the same is done in the hierarchy of each controller.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::Args;
use ipc::config::{CONTROLLERS, CgroupPath, Cgroups, User};
use ipc::jobs::Limits;
use procfs_core::{FromRead, ProcessCGroups};
use rustix::fs::Access;

use crate::mount_table::MountTable;

const DAEMON: &str = "daemon";
/// For execd and the jobs that have no limits, so that the others' weights count against them.
const SHARED: &str = "shared";

#[derive(Args, Debug)]
pub struct LimitSettings {
    /// The memory limit of each command that sets none, such as 512M or 2G; needs a cgroup
    #[arg(long, env, value_name = "BYTES", value_parser = memory)]
    pub exec_memory_max: Option<u64>,

    /// The limit on processes and threads of each command that sets none; needs a cgroup
    #[arg(long, env, value_name = "COUNT", value_parser = processes)]
    pub exec_pids_max: Option<u64>,

    /// The CPU weight, from 1 to 10000, of each command that sets none; needs a cgroup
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

    /// Each default limit needs its controller.
    pub fn ensure_enforceable(&self, cgroups: &Cgroups) -> anyhow::Result<()> {
        let defaults = [
            ("EXEC_MEMORY_MAX", self.exec_memory_max),
            ("EXEC_PIDS_MAX", self.exec_pids_max),
            ("EXEC_CPU_WEIGHT", self.exec_cpu_weight),
        ];
        for (default, cgroup) in defaults.into_iter().zip(cgroups) {
            if let ((name, Some(value)), Err(why)) = (default, cgroup) {
                bail!(
                    "{name}={value}: cannot be enforced: {why}; delegate a cgroup, or unset {name}"
                );
            }
        }
        Ok(())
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

/// The daemon's cgroup in each mounted hierarchy, with the controllers of those that are v1.
pub struct Memberships(Vec<(CgroupPath, Vec<String>)>);

impl Memberships {
    pub fn read(mounts: &MountTable) -> Self {
        let listed = ProcessCGroups::from_file("/proc/self/cgroup").into_iter().flatten();
        let located = listed.filter_map(|listed| {
            let own = mounts.cgroup(listed.controllers.first(), Path::new(&listed.pathname))?;
            // systemd's DelegateSubgroup, or an earlier start, has made the leaf already.
            let path = own.parent().filter(|_| own.ends_with(DAEMON)).unwrap_or(&own).to_owned();
            Some((CgroupPath { path, is_v1: listed.hierarchy != 0 }, listed.controllers))
        });
        Self(located.collect())
    }

    /// The cgroups that are the daemon's to divide. Changes nothing.
    pub fn delegated(&self) -> Cgroups {
        CONTROLLERS.map(|controller| self.find(controller).map_err(|error| format!("{error:#}")))
    }

    /// Kubernetes sets this on every container, from 1.28.
    pub fn ensure_oom_spares_daemon(&self) -> anyhow::Result<()> {
        let mut above = self.unified().into_iter().flat_map(|own| own.path.ancestors());
        let is_set = |path: &&Path| read(path, "memory.oom.group").is_ok_and(|it| it.trim() == "1");
        let Some(cgroup) = above.find(is_set) else { return Ok(()) };
        bail!(
            "a command that runs out of memory will take the daemon with it, because {cgroup:?} has \
             memory.oom.group=1; set it to 0 (on Kubernetes, the kubelet's singleProcessOOMKill), \
             or keep commands below the limit with EXEC_MEMORY_MAX"
        )
    }

    fn unified(&self) -> Option<&CgroupPath> {
        self.0.iter().map(|(cgroup, _)| cgroup).find(|cgroup| !cgroup.is_v1)
    }

    fn find(&self, controller: &str) -> anyhow::Result<CgroupPath> {
        let v1 = self.0.iter().find(|(_, names)| names.iter().any(|name| name == controller));
        let found = v1.map(|(cgroup, _)| cgroup).or(self.unified());
        let found = found.with_context(|| format!("no cgroup with {controller} is mounted"))?;
        let base = &found.path;
        let has = |file| base.join(file).exists();
        if found.is_v1 {
            // gVisor imitates the files of limits that it does not enforce, but not this one.
            ensure!(has("notify_on_release"), "the cgroup {base:?} is only an imitation");
        } else {
            let offered = read(base, "cgroup.controllers")?;
            let is_offered = offered.split_whitespace().any(|name| name == controller);
            ensure!(is_offered, "the cgroup {base:?} lacks the {controller} controller");
        }
        let is_machines = if found.is_v1 { has("release_agent") } else { !has("cgroup.type") };
        ensure!(!is_machines, "the daemon has no {controller} cgroup of its own");
        rustix::fs::access(base, Access::WRITE_OK)
            .with_context(|| format!("cannot write to the cgroup {base:?}"))?;
        // systemd marks the cgroup in one hierarchy only.
        ensure!(
            !Path::new("/run/systemd/system").exists()
                || self.0.iter().any(|(cgroup, _)| is_marked_delegated(&cgroup.path)),
            "systemd has not delegated the cgroup {base:?}; set Delegate=yes"
        );
        // A container's init may come along. Anything else is not the daemon's to move.
        let own_pid = std::process::id().to_string();
        ensure!(
            read(base, "cgroup.procs")?.lines().all(|pid| pid == own_pid || pid == "1"),
            "the daemon shares the cgroup {base:?} with other processes"
        );
        Ok(found.clone())
    }
}

/// Turns [`Memberships::delegated`] into the cgroups for jobs.
pub fn divide(mut cgroups: Cgroups, execd: Option<&User>) -> Cgroups {
    for (cgroup, controller) in cgroups.iter_mut().zip(CONTROLLERS) {
        let Ok(base) = cgroup else { continue };
        match divide_one(base, controller, execd) {
            Ok(jobs) => base.path = jobs,
            Err(error) => *cgroup = Err(format!("{error:#}")),
        }
    }
    cgroups
}

/// Where execd goes, given the result of [`divide`].
pub fn of_execd(cgroups: &Cgroups) -> Vec<PathBuf> {
    let mut shared: Vec<_> = cgroups.iter().flatten().map(|jobs| jobs.path.join(SHARED)).collect();
    shared.dedup();
    shared
}

fn divide_one(
    base: &CgroupPath,
    controller: &str,
    execd: Option<&User>,
) -> anyhow::Result<PathBuf> {
    let (daemon, jobs) = (base.path.join(DAEMON), base.path.join("jobs"));
    if base.is_v1 && controller == "memory" {
        // Before Linux 5.11, children may otherwise be outside their parent's limit.
        write(&base.path, "memory.use_hierarchy", "1")?;
    }
    for cgroup in [&daemon, &jobs.join(SHARED)] {
        fs::create_dir_all(cgroup).with_context(|| format!("cannot create {cgroup:?}"))?;
    }
    for pid in read(&base.path, "cgroup.procs")?.lines() {
        write(&daemon, "cgroup.procs", pid)?;
    }
    for cgroup in [&base.path, &jobs].into_iter().filter(|_| !base.is_v1) {
        write(cgroup, "cgroup.subtree_control", &format!("+{controller}"))?;
    }
    // To move a process in v2, execd must be allowed to write to the cgroup above both ends. In v1
    // it asks to be told when memory runs out.
    let files = ["", "cgroup.procs", "cgroup.event_control"].map(|file| jobs.join(file));
    for path in files.iter().filter(|path| path.exists()) {
        std::os::unix::fs::chown(path, execd.map(|user| user.uid), None)
            .with_context(|| format!("cannot give {path:?} to execd"))?;
    }
    Ok(jobs)
}

fn is_marked_delegated(cgroup: &Path) -> bool {
    let is_marked = |name| rustix::fs::getxattr(cgroup, name, &mut [0; 8]).is_ok();
    is_marked("user.delegate") || is_marked("trusted.delegate")
}

fn read(cgroup: &Path, file: &str) -> anyhow::Result<String> {
    let path = cgroup.join(file);
    fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))
}

fn write(cgroup: &Path, file: &str, text: &str) -> anyhow::Result<()> {
    let path = cgroup.join(file);
    fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))
}
