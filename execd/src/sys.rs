//! The system calls that Rust cannot make safely. All rely on the process having one thread.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitStatus;
use std::ptr;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{self, ForkResult, Pid};
use rustix::event::{PollFd, Timespec};

use crate::cgroup::Entrance;
use crate::identity;

/// Runs `child` in a new process, which exits with its result and does not hold `withheld`.
pub fn fork(withheld: &[BorrowedFd<'_>], child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held across the fork.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok(child);
    }
    let code = catch_unwind(AssertUnwindSafe(|| {
        for fd in withheld {
            // SAFETY: the owners are in frames to which this process never returns.
            unsafe { libc::close(fd.as_raw_fd()) };
        }
        child()
    }));
    // SAFETY: ends the process, without running the parent's exit handlers.
    unsafe { libc::_exit(code.unwrap_or(101)) }
}

/// Renames a forked process in `ps`, as far as its parent's title leaves room.
pub fn set_title(title: &CStr) -> io::Result<()> {
    unsafe extern "C" {
        static program_invocation_name: *mut c_char;
    }
    // SAFETY: this is `argv[0]`, which is writable, and keeps its length and terminator.
    unsafe {
        libc::strncpy(
            program_invocation_name,
            title.as_ptr(),
            libc::strlen(program_invocation_name),
        )
    };
    Ok(nix::sys::prctl::set_name(title)?)
}

/// Leaves no signal ignored or handled, so that a command needs only its mask cleared.
pub fn block_and_reset_signals() -> io::Result<()> {
    SigSet::all().thread_block()?;
    let default_action = [0u64; 4];
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: all zeros is SIG_DFL in the kernel's `sigaction`, which is at most this big.
        // The raw call also reaches the two signals that glibc reserves and `posix_spawn` ignores.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, 0usize, 8usize) };
    }
    Ok(())
}

/// Readable when a child has ended.
pub fn child_exits() -> io::Result<SignalFd> {
    let signals = SigSet::from(Signal::SIGCHLD);
    signals.thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?)
}

/// Takes any signal number, real-time ones too. A negative `target` is a process group.
pub fn kill(target: i32, signal: i32) -> nix::Result<()> {
    // SAFETY: no memory is involved.
    Errno::result(unsafe { libc::kill(target, signal) }).map(drop)
}

pub fn poll_until(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> io::Result<()> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    let timeout = left.and_then(|left| Timespec::try_from(left).ok());
    rustix::io::retry_on_intr(|| rustix::event::poll(fds, timeout.as_ref()))?;
    Ok(())
}

/// Appends up to `limit` bytes to `buffer`, which has room for them, without zeroing it first.
pub fn read_into(
    fd: BorrowedFd<'_>,
    buffer: &mut BytesMut,
    limit: usize,
) -> rustix::io::Result<usize> {
    let count = rustix::io::read(fd, &mut buffer.spare_capacity_mut()[..limit])?.0.len();
    // SAFETY: the read has initialised that many bytes.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

pub enum Reaped {
    Child { pid: Pid, status: ExitStatus, cpu: Duration, peak_memory_bytes: u64 },
    NoneEnded,
    NoChildren,
}

pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: `rusage` is plain integers.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: both pointers are to live locals.
    let pid = unsafe { libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage) };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    match pid {
        0 => Reaped::NoneEnded,
        ..0 => Reaped::NoChildren,
        _ => Reaped::Child {
            pid: Pid::from_raw(pid),
            status: std::os::unix::process::ExitStatusExt::from_raw(status),
            cpu: time(usage.ru_utime) + time(usage.ru_stime),
            peak_memory_bytes: usage.ru_maxrss as u64 * 1024,
        },
    }
}

pub struct Command<'a> {
    pub argv: &'a [CString],
    pub env: &'a [CString],
    pub cwd: &'a CStr,
    /// None of these is below 3.
    pub stdio: [BorrowedFd<'a>; 3],
    /// Becomes descriptor 3, and is above it.
    pub script: Option<BorrowedFd<'a>>,
    pub terminal: bool,
    /// The soft `RLIMIT_NOFILE`.
    pub open_files: u64,
    /// See [`crate::strays`].
    pub mark: u64,
    pub cgroups: &'a [Entrance],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Prepare,
    EnterDirectory,
    Execute,
}

struct Handoff<'a> {
    command: &'a Command<'a>,
    argv: Vec<*const c_char>,
    failure: Option<(Step, Errno)>,
}

/// Starts `command` without copying this process, and returns once it runs its own program.
/// A child that failed is left for [`reap`].
pub fn spawn(command: &Command<'_>) -> Result<Pid, (Step, Errno)> {
    let pointers = |strings: &[CString]| -> Vec<*const c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let mut env = pointers(command.env);
    let mut handoff = Handoff { command, argv: pointers(command.argv), failure: None };
    // `execvp` copies the argument pointers to the stack to run a script that has no `#!`.
    let mut stack = Vec::<u128>::with_capacity(4096 + command.argv.len());
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end;
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;

    // SAFETY: this process sleeps until the child has called exec or exited, so the child has the
    // stack, `handoff` and `environ` (where `execvp` looks for PATH) to itself. No signal has a handler.
    let pid = unsafe {
        let own_env = libc::environ;
        libc::environ = env.as_mut_ptr().cast();
        let pid = libc::clone(in_child, top.cast(), flags, (&raw mut handoff).cast());
        libc::environ = own_env;
        pid
    };
    let pid = Errno::result(pid).map_err(|errno| (Step::Prepare, errno))?;
    handoff.failure.map_or(Ok(Pid::from_raw(pid)), Err)
}

extern "C" fn in_child(handoff: *mut c_void) -> c_int {
    // SAFETY: `spawn` passes its `Handoff`, and does not run meanwhile.
    let handoff = unsafe { &mut *handoff.cast::<Handoff<'_>>() };
    let command = handoff.command;
    let ready = attach(command)
        .map_err(|errno| (Step::Prepare, errno))
        .and_then(|()| unistd::chdir(command.cwd).map_err(|errno| (Step::EnterDirectory, errno)))
        .and_then(|()| become_workspace_user(command).map_err(|errno| (Step::Prepare, errno)));
    handoff.failure = Some(ready.err().unwrap_or_else(|| {
        // SAFETY: `argv` is a null-terminated array of strings that outlive the call.
        unsafe { libc::execvp(handoff.argv[0], handoff.argv.as_ptr()) };
        (Step::Execute, Errno::last())
    }));
    127
}

fn attach(command: &Command<'_>) -> nix::Result<()> {
    if !command.cgroups.is_empty() {
        // Older kernels check the rights of the writer, and not those of whoever opened the file.
        identity::use_own_files();
        join_cgroups(command, false)?;
        identity::use_workspace_files();
    }
    unistd::setsid()?;
    unistd::dup2_stdin(command.stdio[0])?;
    unistd::dup2_stdout(command.stdio[1])?;
    unistd::dup2_stderr(command.stdio[2])?;
    // Both fail only below hard limits that someone has set, and a job can run without them.
    let _ = setrlimit(Resource::RLIMIT_LOCKS, command.mark, libc::RLIM_INFINITY)
        .or_else(|_| setrlimit(Resource::RLIMIT_RSS, command.mark, libc::RLIM_INFINITY));
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, command.open_files.min(most), most)?;
    if command.terminal {
        rustix::process::ioctl_tiocsctty(command.stdio[0])
            .map_err(|errno| Errno::from_raw(errno.raw_os_error()))?;
    }
    if let Some(script) = command.script {
        // SAFETY: this process has descriptors of its own, and uses none of them after this.
        Errno::result(unsafe { libc::dup2(script.as_raw_fd(), 3) })?;
    }
    Ok(())
}

fn join_cgroups(command: &Command<'_>, is_v1: bool) -> nix::Result<()> {
    let mut entrances = command.cgroups.iter().filter(|entrance| entrance.is_v1 == is_v1);
    entrances.try_for_each(|entrance| unistd::write(&entrance.procs, b"0").map(drop))
}

fn become_workspace_user(command: &Command<'_>) -> nix::Result<()> {
    let (uid, gid) = (unistd::geteuid(), unistd::getegid());
    unistd::setresgid(gid, gid, gid)?;
    unistd::setresuid(uid, uid, uid)?;
    join_cgroups(command, true)?;
    // Without its keeper, nothing would read the command's output or time it out.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    SigSet::empty().thread_set_mask()
}
