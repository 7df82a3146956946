//! Lets mountd answer a busy command on that command's own core.
//!
//! Waking a thread on another core costs more than most requests do, and the kernel wakes a command
//! on the answering core only if all that runs there has the idle policy. So during a burst mountd's
//! serving thread gets that policy, and the command's core. Such a thread can be starved, and cannot
//! undo the policy. Hence the lease: a thread that stops reporting is put back.

use std::io;
use std::path::Path;
use std::time::Duration;

use caps::{CapSet, Capability};
use ipc::Fd;
use ipc::burst::{Burst, REPORT_INTERVAL};
use nix::errno::Errno;
use nix::libc;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, geteuid};
use rustix::thread::{CpuSet, gettid, sched_getaffinity, sched_setaffinity};

const LEASE: Duration = REPORT_INTERVAL.saturating_mul(2);
const HIGHEST_PRIORITY: i32 = -20;

/// Returns the socket for this mountd's reports. Its thread ends when that is closed.
pub fn offer(mountd: Pid) -> io::Result<Fd> {
    let (reports, mountds) = ipc::link::packet_pair()?;
    std::thread::Builder::new().name("core-sharing".into()).spawn(move || {
        if let Err(error) = qualify().and_then(|()| serve(mountd, &reports)) {
            tracing::debug!("mountd does not share cores with commands: {error:#}");
        }
    })?;
    Ok(mountds)
}

/// Raises this thread's priority a step. That takes the same right as undoing the idle policy.
pub fn qualify() -> anyhow::Result<()> {
    let nice = rustix::process::getpriority_process(None)?;
    // `RLIMIT_NICE` is enough only for threads of one's own user.
    let may_touch_mountd =
        !geteuid().is_root() || caps::has_cap(None, CapSet::Effective, Capability::CAP_SYS_NICE)?;
    let is_allowed = may_touch_mountd
        && nice > HIGHEST_PRIORITY
        && rustix::process::setpriority_process(None, nice - 1).is_ok();
    anyhow::ensure!(is_allowed, "it needs CAP_SYS_NICE");
    ensure_ordinary(gettid())
}

fn serve(mountd: Pid, reports: &Fd) -> anyhow::Result<()> {
    let (lease, mut guest) = (Timespec::try_from(LEASE)?, None::<Guest>);
    loop {
        let fds = &mut [PollFd::new(reports, PollFlags::IN)];
        let timeout = guest.as_ref().map(|_| &lease);
        if rustix::io::retry_on_intr(|| rustix::event::poll(fds, timeout))? == 0 {
            guest = None;
            continue;
        }
        let Some(Burst { server, command }) = Burst::receive(reports)? else { return Ok(()) };
        // The main thread shows what the operator has given mountd since it started.
        let allowed = sched_getaffinity(Some(mountd))?;
        ensure_ordinary(mountd)?;
        let core = core_of(command).filter(|&core| core < CpuSet::MAX_CPU && allowed.is_set(core));
        if guest.as_ref().map(|guest| (guest.core, guest.thread)) != core.zip(Some(server)) {
            drop(guest.take());
            guest = core.map(|core| Guest::new(mountd, server, core, allowed)).transpose()?;
        }
    }
}

/// Where a thread last ran.
fn core_of(thread: Pid) -> Option<usize> {
    Stat::from_file(format!("/proc/{thread}/task/{thread}/stat")).ok()?.processor?.try_into().ok()
}

/// A thread of mountd's on a command's core. Dropping it puts the thread back.
struct Guest {
    mountd: Pid,
    thread: Pid,
    core: usize,
    allowed: CpuSet,
}

impl Guest {
    fn new(mountd: Pid, thread: Pid, core: usize, allowed: CpuSet) -> anyhow::Result<Self> {
        let guest = Self { mountd, thread, core, allowed };
        anyhow::ensure!(guest.is_mountds(), "thread {thread} is not mountd's");
        let mut only = CpuSet::new();
        only.set(core);
        keep_io_priority(thread)?;
        set_policy(thread, libc::SCHED_IDLE)?;
        sched_setaffinity(Some(thread), &only)?;
        Ok(guest)
    }

    fn is_mountds(&self) -> bool {
        Path::new(&format!("/proc/{}/task/{}", self.mountd, self.thread)).exists()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if self.is_mountds() {
            let _ = set_policy(self.thread, libc::SCHED_OTHER);
            let _ = sched_setaffinity(Some(self.thread), &self.allowed);
        }
    }
}

#[expect(unsafe_code)]
fn ensure_ordinary(thread: Pid) -> anyhow::Result<()> {
    // SAFETY: it takes and returns a number.
    let policy = Errno::result(unsafe { libc::sched_getscheduler(thread.as_raw_pid()) })?;
    anyhow::ensure!(policy == libc::SCHED_OTHER, "it has a scheduling policy of its own");
    Ok(())
}

#[expect(unsafe_code)]
fn set_policy(thread: Pid, policy: libc::c_int) -> nix::Result<()> {
    let parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the kernel only reads the parameters, during the call.
    let result = unsafe { libc::sched_setscheduler(thread.as_raw_pid(), policy, &parameters) };
    Errno::result(result).map(drop)
}

/// Without a class of its own, a thread with the idle policy also comes last at the disk.
#[expect(unsafe_code)]
fn keep_io_priority(thread: Pid) -> nix::Result<()> {
    const OF_THREAD: libc::c_int = 1;
    const CLASS_SHIFT: u32 = 13;
    const ORDINARY: libc::c_int = 2 << CLASS_SHIFT | 4;
    let thread = thread.as_raw_pid();
    // SAFETY: it takes and returns numbers.
    let current = Errno::result(unsafe { libc::syscall(libc::SYS_ioprio_get, OF_THREAD, thread) })?;
    if current >> CLASS_SHIFT == 0 {
        // SAFETY: as above.
        Errno::result(unsafe { libc::syscall(libc::SYS_ioprio_set, OF_THREAD, thread, ORDINARY) })?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_of_another_process_is_left_alone() {
        let allowed = sched_getaffinity(None).unwrap();
        let not_this_process = rustix::process::getppid().unwrap();
        let refusal = Guest::new(not_this_process, gettid(), 0, CpuSet::new()).err().unwrap();
        assert!(refusal.to_string().ends_with("is not mountd's"), "{refusal}");
        ensure_ordinary(gettid()).unwrap();
        assert_eq!(sched_getaffinity(None), Ok(allowed));
    }

    #[test]
    fn a_threads_name_cannot_hide_its_core() {
        let on_its_own = || {
            let core = rustix::thread::sched_getcpu();
            let mut only = CpuSet::new();
            only.set(core);
            sched_setaffinity(None, &only).unwrap();
            rustix::thread::set_name(c"a) 1 2\xff) R").unwrap();
            assert_eq!(core_of(gettid()), Some(core));
        };
        std::thread::spawn(on_its_own).join().unwrap();
    }
}
