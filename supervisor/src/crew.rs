//! The main loop: keeps the workers running, and stops them in order.

use std::collections::HashSet;
use std::io::PipeWriter;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Context;
use ipc::control::{Order, Status};
use ipc::worker::Role;
use nix::sys::signal::Signal;
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, WaitId, WaitIdOptions, WaitOptions, waitid};
use sd_notify::NotifyState;

use crate::log::Log;
use crate::mount::Mount;
use crate::spec::Spec;
use crate::worker::{Phase, Worker};

// Each is a limit: a step is over as soon as its processes have gone.
const RPCD_STOP_TIME: Duration = Duration::from_millis(500);
/// After the grace, for keepers to kill their jobs and record that.
const KEEPERS_STOP_TIME: Duration = Duration::from_millis(1500);
const MOUNTD_STOP_TIME: Duration = Duration::from_secs(4);
const KILL_TIME: Duration = Duration::from_millis(200);
/// More than all of the above, and the unmount.
const STOP_TIME_BESIDE_GRACE: Duration = Duration::from_secs(15);

/// What the daemon consists of.
pub struct Plan {
    pub workers: Vec<Spec>,
    pub mount: Option<Mount>,
    /// Jobs end when this closes. Without one they outlive the daemon.
    pub lifeline: Option<PipeWriter>,
    /// What rpcd reports, but for its list of workers.
    pub status: Status,
    pub heartbeat_timeout: Duration,
    /// How long jobs have after SIGTERM.
    pub stop_grace: Duration,
    /// Logged once every worker is ready.
    pub announcement: String,
}

struct Crew<'a> {
    workers: Vec<Worker>,
    /// Children from before the daemon was exec'd, such as an entry script's, which are not its own.
    inherited: Vec<Pid>,
    signals: &'a SignalFd,
    log: &'a Log,
    status: Status,
    announcement: String,
    /// What systemd was last told; empty until the daemon is ready.
    summary: String,
    beat_interval: Duration,
    beats_per_timeout: u32,
    next_beat: Instant,
    stop_signal: Option<Signal>,
}

/// Runs until a signal, which it returns, or until the daemon cannot go on.
pub fn supervise(plan: Plan, signals: &SignalFd, log: &Log) -> anyhow::Result<Signal> {
    let Plan { mount, lifeline, workers, status, heartbeat_timeout, stop_grace, announcement } =
        plan;
    let beat_interval = (heartbeat_timeout / 5)
        .min(sd_notify::watchdog_enabled().map_or(Duration::MAX, |limit| limit / 3));
    let workers = workers.into_iter().map(|spec| Worker::new(spec, log));
    let mut crew = Crew {
        workers: workers.collect::<Result<_, _>>().context("cannot set the workers up")?,
        inherited: children(),
        signals,
        log,
        status,
        announcement,
        summary: String::new(),
        beat_interval,
        beats_per_timeout: heartbeat_timeout.div_duration_f64(beat_interval).round() as u32,
        next_beat: Instant::now() + beat_interval,
        stop_signal: None,
    };
    let outcome = crew.serve();
    notify(&[extend_timeout(stop_grace + STOP_TIME_BESIDE_GRACE), NotifyState::Stopping]);
    crew.stop(lifeline, stop_grace, mount.as_ref());
    // Closing the device frees whatever waits on the mount, should the unmount be refused.
    drop(crew);
    drop(mount);
    outcome
}

impl Crew<'_> {
    fn serve(&mut self) -> anyhow::Result<Signal> {
        loop {
            self.turn(self.next_beat)?;
            if let Some(signal) = self.stop_signal {
                tracing::info!("stopping on {signal}");
                return Ok(signal);
            }
            self.beat();
            self.publish();
        }
    }

    /// Waits for an event, until `deadline` at most, and handles all that are due.
    fn turn(&mut self, deadline: Instant) -> anyhow::Result<()> {
        let now = Instant::now();
        let deadlines = self.workers.iter().filter_map(|worker| worker.next_deadline(now));
        let timeout = Timespec::try_from(deadlines.fold(deadline, Instant::min) - now)?;
        let fds = self.workers.iter().flat_map(Worker::descriptors).chain([self.signals.as_fd()]);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&timeout)))?;

        let now = Instant::now();
        while let Some(received) = self.signals.read_signal()? {
            match Signal::try_from(received.ssi_signo.cast_signed())? {
                Signal::SIGCHLD => {}
                Signal::SIGHUP => self.log.reopen(),
                signal => self.stop_signal = self.stop_signal.or(Some(signal)),
            }
        }
        // Children that are not workers are orphans, which only need reaping.
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if let Some(worker) = self.workers.iter_mut().find(|w| w.pid() == Some(pid)) {
                worker.died(Some(status), now)?;
            }
        }
        self.workers.iter_mut().try_for_each(|worker| worker.advance(now))?;
        self.configure_confined();
        Ok(())
    }

    /// rpcd starts beside the others, but answers `/health` only once they have been ready.
    fn configure_confined(&mut self) {
        let is_rpcd = |worker: &Worker| worker.spec.role() == Role::Rpcd;
        let others_started = self.workers.iter().all(|w| is_rpcd(w) || w.status.is_some());
        let known = |w: &Worker| match w.phase {
            Phase::Confined | Phase::Starting if is_rpcd(w) => Some(w.current_status()),
            _ => w.status.clone(),
        };
        let workers: Vec<_> = self.workers.iter().filter_map(known).collect();
        let changed = workers != self.status.workers;
        self.status.workers = workers;
        for worker in &mut self.workers {
            let is_new = worker.phase == Phase::Confined && (others_started || !is_rpcd(worker));
            if is_new {
                worker.configure();
            }
            let listens = is_rpcd(worker) && matches!(worker.phase, Phase::Starting | Phase::Ready);
            if listens && (is_new || changed) {
                worker.order(&Order::Status(self.status.clone()));
            }
        }
    }

    fn beat(&mut self) {
        let now = Instant::now();
        if now < self.next_beat {
            return;
        }
        self.next_beat = now + self.beat_interval;
        let responsive: Vec<_> = self.workers.iter().map(Worker::is_responsive).collect();
        self.workers.iter_mut().for_each(|worker| worker.beat(self.beats_per_timeout));
        // Having systemd start afresh would not speed the disk up.
        if self.workers.iter().any(Worker::waits_for_disk) {
            notify(&[NotifyState::Watchdog, extend_timeout(3 * self.beat_interval)]);
        } else if !responsive.contains(&false) {
            notify(&[NotifyState::Watchdog]);
        }
    }

    fn publish(&mut self) {
        let absent = self.workers.iter().find(|worker| worker.phase != Phase::Ready);
        let restarts: u32 = self.status.workers.iter().map(|worker| worker.restarts).sum();
        let summary = match absent {
            Some(_) if self.summary.is_empty() => return,
            Some(worker) => format!("restarting {}", worker.name()),
            None => format!("{} restarts={restarts}", self.announcement),
        };
        if self.summary.is_empty() {
            tracing::info!("computerd {}", self.announcement);
            notify(&[NotifyState::Ready, NotifyState::Status(&summary)]);
        } else if summary != self.summary {
            notify(&[NotifyState::Status(&summary)]);
        }
        self.summary = summary;
    }

    fn stop(&mut self, lifeline: Option<PipeWriter>, grace: Duration, mount: Option<&Mount>) {
        self.stop_worker(Role::Rpcd, Instant::now() + RPCD_STOP_TIME);
        let ends_jobs = lifeline.map(drop).is_some();
        let deadline = Instant::now() + grace + KEEPERS_STOP_TIME;
        self.stop_worker(Role::Execd, Instant::now() + KEEPERS_STOP_TIME);
        if ends_jobs {
            // Keepers block it, and see to their own jobs. It is for what has lost its keeper.
            self.signal_orphans_until(deadline, Signal::SIGTERM);
            self.signal_orphans_until(Instant::now() + KILL_TIME, Signal::SIGKILL);
        }
        let mountd = self.workers.iter().find(|worker| worker.spec.role() == Role::Mountd);
        if let Some(mount) = mount.filter(|_| mountd.is_some_and(|w| w.phase == Phase::Ready)) {
            mount.release();
        }
        self.stop_worker(Role::Mountd, Instant::now() + MOUNTD_STOP_TIME);
    }

    fn stop_worker(&mut self, role: Role, deadline: Instant) {
        let Some(index) = self.workers.iter().position(|w| w.spec.role() == role) else { return };
        let stopped = |crew: &Self| crew.workers[index].phase == Phase::Stopped;
        self.workers[index].retire();
        if !self.turn_until(deadline, stopped) {
            tracing::warn!("{} did not stop in time and is killed", role.name());
            self.workers[index].kill("did not stop".to_owned());
            self.turn_until(Instant::now() + KILL_TIME, stopped);
        }
    }

    /// Signals each once, and returns when none is left. An orphan's children follow it here.
    fn signal_orphans_until(&mut self, deadline: Instant, signal: Signal) {
        let mut signalled = HashSet::new();
        self.turn_until(deadline, |crew| {
            let orphans = crew.orphans();
            for pid in orphans.iter().filter(|&&pid| signalled.insert(pid)) {
                let _ =
                    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid.as_raw_pid()), signal);
            }
            orphans.is_empty()
        });
    }

    fn turn_until(&mut self, deadline: Instant, mut done: impl FnMut(&Self) -> bool) -> bool {
        while !done(self) && Instant::now() < deadline {
            if let Err(error) = self.turn(deadline) {
                tracing::error!("{error:#}");
            }
        }
        done(self)
    }

    /// Once execd has gone, its jobs' keepers are children of this process.
    fn orphans(&self) -> Vec<Pid> {
        let is_worker = |pid: &Pid| self.workers.iter().any(|worker| worker.pid() == Some(*pid));
        let mut orphans = children();
        orphans.retain(|pid| !is_worker(pid) && !self.inherited.contains(pid));
        orphans
    }
}

fn children() -> Vec<Pid> {
    let list = std::fs::read_to_string("/proc/thread-self/children").unwrap_or_default();
    let listed = list.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?));
    // gVisor lists their threads too, which cannot be waited for.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    listed.filter(|&pid| waitid(WaitId::Pid(pid), peek).is_ok()).collect()
}

/// Asks systemd to wait at least this much longer for a start or a stop.
fn extend_timeout(time: Duration) -> NotifyState<'static> {
    NotifyState::ExtendTimeoutUsec(time.as_micros().try_into().unwrap_or(u32::MAX))
}

fn notify(state: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(state) {
        tracing::debug!("cannot notify the service manager: {error}");
    }
}
