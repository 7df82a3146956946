//! One worker process, from its start until it can be replaced.

use std::fs;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use ipc::worker::{Setup, TITLE_PREFIX};
use ipc::{Channel, Fd};
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, Signal};
use serde::Serialize;

use crate::spec::Spec;

const SEND_TIMEOUT: Duration = Duration::from_secs(5);
/// Long enough for a system call that is merely waiting for the disk to end.
const STUCK_AFTER: Duration = Duration::from_millis(100);
/// mountd's thread that waits for commands in the state that otherwise means a wait for the disk.
const WAITS_FOR_COMMANDS: &str = "notices";

pub struct Process {
    pub pid: Pid,
    /// Non-blocking. `None` once the worker has hung up or been killed.
    pub control: Option<Channel>,
    pub tripwire: Option<PipeReader>,
    stuck_since: Option<Instant>,
}

impl Process {
    /// Must be called from the main thread: a worker dies with the thread that started it.
    pub fn spawn(spec: &Spec, output: &PipeWriter) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let (tripwire, held_end) = spec.serves_fuse().then(io::pipe).transpose()?.unzip();
        let control = Channel::new(ours);
        control.socket().set_write_timeout(Some(SEND_TIMEOUT))?;
        control.send(&Setup {
            supervisor_pid: std::process::id(),
            log_level: spec.log_level,
            confinement: spec.confinement.clone(),
            tripwire: held_end.map(Fd::new),
        })?;
        control.socket().set_nonblocking(true)?;
        let child = Command::new("/proc/self/exe")
            .arg0(format!("{TITLE_PREFIX}{}", spec.role().name()))
            .env_clear()
            .envs(spec.env.iter().cloned())
            .current_dir("/")
            .stdin(OwnedFd::from(theirs))
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn()?;
        let pid = Pid::from_child(&child);
        Ok(Self { pid, control: Some(control), tripwire, stuck_since: None })
    }

    /// Fails rather than waits if the worker has stopped reading.
    pub fn send<T: Serialize>(&self, message: &T) -> io::Result<()> {
        self.control.as_ref().map_or(Ok(()), |control| control.send(message))
    }

    /// For a message that may not fit in the socket's buffer.
    pub fn send_large<T: Serialize>(&self, message: &T) -> io::Result<()> {
        let Some(control) = &self.control else { return Ok(()) };
        control.socket().set_nonblocking(false)?;
        control.send(message)?;
        control.socket().set_nonblocking(true)
    }

    pub fn kill(&mut self) {
        let _ = rustix::process::kill_process(self.pid, Signal::KILL);
        (self.control, self.tripwire) = (None, None);
    }

    /// Whether a killed process has only threads that are stuck in the kernel. Such a thread may be
    /// waiting for a request that only its successor can answer.
    pub fn is_stuck(&mut self, now: Instant) -> bool {
        if self.threads().any(|thread| thread.state == 'R') {
            self.stuck_since = None;
        }
        now - *self.stuck_since.get_or_insert(now) >= STUCK_AFTER
    }

    /// Whether a thread is in an uninterruptible sleep, and the process has not been stopped.
    pub fn waits_for_disk(&self) -> bool {
        let threads: Vec<_> = self.threads().collect();
        threads.iter().any(|thread| thread.state == 'D' && thread.comm != WAITS_FOR_COMMANDS)
            && threads.iter().all(|thread| thread.state != 'T')
    }

    /// Whether the control channel is less than a quarter full.
    pub fn keeps_up_with_orders(&self) -> bool {
        self.control.as_ref().is_some_and(|control| is_ready(control, PollFlags::OUT))
    }

    pub fn has_tripped(&self) -> bool {
        self.tripwire.as_ref().is_some_and(|tripwire| is_ready(tripwire, PollFlags::IN))
    }

    fn threads(&self) -> impl Iterator<Item = Stat> {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid)).into_iter().flatten();
        threads.filter_map(|thread| Stat::from_file(thread.ok()?.path().join("stat")).ok())
    }
}

fn is_ready(fd: &impl AsFd, wanted: PollFlags) -> bool {
    rustix::event::poll(&mut [PollFd::new(fd, wanted)], Some(&Timespec::default())) == Ok(1)
}
