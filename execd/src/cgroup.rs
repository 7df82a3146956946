//! A cgroup (v2) for a job that has limits.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ipc::config::ExecdConfig;
use ipc::jobs::{Error, Limits, Reply};

/// Moves execd, and with it the jobs that have no limits, to where the others' weights count against them.
pub fn join_shared(parent: &Path) -> io::Result<()> {
    let shared = parent.join("shared");
    fs::create_dir_all(&shared)?;
    fs::write(shared.join("cgroup.procs"), "0")
}

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// `None` if neither the job nor the daemon sets a limit.
    pub fn create(config: &ExecdConfig, limits: Limits) -> Reply<Option<Self>> {
        let defaults = config.default_limits;
        let settings = [
            (
                "memory",
                "memory.max",
                limits.memory_bytes.or(defaults.memory_bytes),
                Limits::MEMORY_BYTES,
            ),
            ("process", "pids.max", limits.processes.or(defaults.processes), Limits::PROCESSES),
            (
                "CPU weight",
                "cpu.weight",
                limits.cpu_weight.or(defaults.cpu_weight),
                Limits::CPU_WEIGHT,
            ),
        ];
        let mut wanted = Vec::new();
        for (name, file, value, range) in settings {
            let Some(value) = value else { continue };
            if !range.contains(&value) {
                let (least, most) = range.into_inner();
                return Err(Error::Invalid(format!(
                    "the {name} limit must be from {least} to {most}, not {value}"
                )));
            }
            wanted.push((name, file, value));
        }
        let Some((first, ..)) = wanted.first() else { return Ok(None) };

        let unenforceable = |name: &str, why: &dyn std::fmt::Display| {
            Error::Unenforceable(format!("the {name} limit cannot be enforced: {why}"))
        };
        let parent = config.cgroup.as_ref().map_err(|why| unenforceable(first, why))?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let path = parent.join(format!("{}-{}", std::process::id(), now.as_micros()));
        fs::create_dir(&path).map_err(|error| unenforceable(first, &error))?;
        let cgroup = Self(path);
        for (name, file, value) in wanted {
            if !cgroup.0.join(file).exists() {
                return Err(unenforceable(name, &format!("the daemon's cgroup has no {file}")));
            }
            cgroup.set(file, value).map_err(|error| unenforceable(name, &error))?;
            if file == "memory.max" {
                // Absent without swap. With it, a job past its limit would crawl instead of ending.
                let _ = cgroup.set("memory.swap.max", 0);
                cgroup.set("memory.oom.group", 1).map_err(|error| unenforceable(name, &error))?;
            }
        }
        Ok(Some(cgroup))
    }

    /// A process joins by writing `0` to this.
    pub fn open_procs(&self) -> io::Result<OwnedFd> {
        Ok(fs::File::options().write(true).open(self.0.join("cgroup.procs"))?.into())
    }

    pub fn cpu_time(&self) -> Option<Duration> {
        self.counter("cpu.stat", "usage_usec ").map(Duration::from_micros)
    }

    pub fn peak_memory_bytes(&self) -> Option<u64> {
        self.counter("memory.peak", "")
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.counter("memory.events", "oom_kill ").is_some_and(|kills| kills > 0)
    }

    fn set(&self, file: &str, value: u64) -> io::Result<()> {
        fs::write(self.0.join(file), value.to_string())
    }

    fn counter(&self, file: &str, key: &str) -> Option<u64> {
        let text = fs::read_to_string(self.0.join(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
