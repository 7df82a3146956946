//! The cgroups of a job that has limits: one in v2, or one for each controller in v1.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, SystemTime};

use ipc::config::{CgroupPath, ExecdConfig};
use ipc::jobs::{Error, Limits, Reply};
use rustix::event::{EventfdFlags, eventfd};

// In the order of `ipc::config::CONTROLLERS`.
const MEMORY: usize = 0;
const PIDS: usize = 1;
const CPU: usize = 2;

#[derive(Default)]
pub struct Cgroup {
    of_controller: [Option<CgroupPath>; 3],
    alarm: Option<Alarm>,
    has_alarmed: bool,
}

/// v1 kills only one process when memory runs out, so the keeper has to kill the rest. It tells a
/// cgroup of a shortage in any above it too, from the top down.
struct Alarm {
    own: OwnedFd,
    parents: OwnedFd,
    /// How many more the parent has had.
    lead: i64,
}

/// A process joins by writing `0` to this.
pub struct Entrance {
    pub procs: OwnedFd,
    /// v1 wants its real uid to be the workspace user's by then. Early v2 wants execd's rights.
    pub is_v1: bool,
}

impl Cgroup {
    /// `None` if neither the job nor the daemon sets a limit.
    pub fn create(config: &ExecdConfig, limits: Limits) -> Reply<Option<Self>> {
        let defaults = config.default_limits;
        let settings = [
            ("memory", limits.memory_bytes.or(defaults.memory_bytes), Limits::MEMORY_BYTES),
            ("process", limits.processes.or(defaults.processes), Limits::PROCESSES),
            ("CPU weight", limits.cpu_weight.or(defaults.cpu_weight), Limits::CPU_WEIGHT),
        ];
        for (name, value, range) in &settings {
            if let Some(value) = value.filter(|value| !range.contains(value)) {
                let (least, most) = (range.start(), range.end());
                return Err(Error::Invalid(format!(
                    "the {name} limit must be from {least} to {most}, not {value}"
                )));
            }
        }
        if settings.iter().all(|(_, value, _)| value.is_none()) {
            return Ok(None);
        }

        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let (leaf, mut cgroup) =
            (format!("{}-{}", std::process::id(), now.as_micros()), Self::default());
        for (controller, (name, value, _)) in settings.into_iter().enumerate() {
            let added = match &config.cgroups[controller] {
                Ok(parent) => cgroup.add(controller, parent, &leaf, value),
                Err(_) if value.is_none() => continue,
                Err(why) => Err(io::Error::other(why.as_str())),
            };
            added.map_err(|why| {
                Error::Unenforceable(format!("the {name} limit cannot be enforced: {why}"))
            })?;
        }
        Ok(Some(cgroup))
    }

    fn add(
        &mut self,
        controller: usize,
        parent: &CgroupPath,
        leaf: &str,
        limit: Option<u64>,
    ) -> io::Result<()> {
        let path = parent.path.join(leaf);
        // Controllers may share a hierarchy.
        fs::create_dir_all(&path)?;
        self.of_controller[controller] = Some(CgroupPath { path: path.clone(), ..*parent });
        let Some(limit) = limit else { return Ok(()) };
        let set = |file: &str, value: u64| fs::write(path.join(file), value.to_string());
        match (controller, parent.is_v1) {
            (PIDS, _) => set("pids.max", limit),
            (CPU, false) => set("cpu.weight", limit),
            (CPU, true) => set("cpu.shares", limit * 1024 / 100),
            (_, false) => {
                set("memory.max", limit)?;
                // Absent without swap. With it, a job past its limit would crawl instead of ending.
                let _ = set("memory.swap.max", 0);
                set("memory.oom.group", 1)
            }
            (_, true) => {
                set("memory.limit_in_bytes", limit)?;
                set("memory.swappiness", 0)?;
                let (parents, own) = (subscribe(&parent.path)?, subscribe(&path)?);
                self.alarm = Some(Alarm { own, parents, lead: 0 });
                Ok(())
            }
        }
    }

    pub fn entrances(&self) -> io::Result<Vec<Entrance>> {
        let mut cgroups: Vec<_> = self.of_controller.iter().flatten().collect();
        cgroups.dedup();
        let open = |cgroup: &CgroupPath| {
            let procs = File::options().write(true).open(cgroup.path.join("cgroup.procs"))?;
            Ok(Entrance { procs: procs.into(), is_v1: cgroup.is_v1 })
        };
        cgroups.into_iter().map(open).collect()
    }

    /// Readable when it is time to ask [`Self::must_be_killed`].
    pub fn alarm(&self) -> Option<BorrowedFd<'_>> {
        self.alarm.as_ref().map(|alarm| alarm.own.as_fd())
    }

    pub fn must_be_killed(&mut self) -> bool {
        let Some(alarm) = &mut self.alarm else { return false };
        let take = |events: &OwnedFd| {
            let mut count = [0; 8];
            rustix::io::read(events, &mut count).map_or(0, |_| i64::from_ne_bytes(count))
        };
        alarm.lead -= take(&alarm.own);
        alarm.lead += take(&alarm.parents);
        self.has_alarmed |= alarm.lead < 0;
        self.has_alarmed
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        let v1 = || self.counter(CPU, "cpuacct.usage", "").map(Duration::from_nanos);
        let v2 = |controller| self.counter(controller, "cpu.stat", "usage_usec ");
        [CPU, MEMORY, PIDS].into_iter().find_map(v2).map(Duration::from_micros).or_else(v1)
    }

    pub fn peak_memory_bytes(&self) -> Option<u64> {
        let read = |file| self.counter(MEMORY, file, "");
        ["memory.peak", "memory.max_usage_in_bytes"].into_iter().find_map(read)
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let has_kills = |file| self.counter(MEMORY, file, "oom_kill ").is_some_and(|n| n > 0);
        self.has_alarmed || ["memory.events", "memory.oom_control"].into_iter().any(has_kills)
    }

    fn counter(&self, controller: usize, file: &str, key: &str) -> Option<u64> {
        let path = self.of_controller[controller].as_ref()?.path.join(file);
        fs::read_to_string(path).ok()?.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
    }
}

/// Counts the times that a v1 cgroup, or one above it, runs out of memory.
fn subscribe(cgroup: &Path) -> io::Result<OwnedFd> {
    let events = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let subject = File::open(cgroup.join("memory.oom_control"))?;
    let request = format!("{} {}", events.as_raw_fd(), subject.as_raw_fd());
    fs::write(cgroup.join("cgroup.event_control"), request).map(|()| events)
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for cgroup in self.of_controller.iter().flatten() {
            let _ = fs::remove_dir(&cgroup.path);
        }
    }
}
