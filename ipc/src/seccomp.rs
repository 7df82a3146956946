//! The system calls that mountd and rpcd may make. Any other fails with `ENOSYS`, and is logged.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_long, c_void};
use std::io::Write;
use std::sync::atomic::{AtomicI32, Ordering};

use libc::*;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

use crate::role::Role;

#[rustfmt::skip]
const BOTH: &[c_long] = &[
    // Descriptors
    SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev,
    SYS_preadv2, SYS_pwritev2, SYS_lseek, SYS_close, SYS_dup, SYS_dup3, SYS_fcntl, SYS_pipe2,
    SYS_splice, SYS_sendfile, SYS_copy_file_range, SYS_fadvise64, SYS_memfd_create, SYS_ftruncate,
    // Paths, which Landlock limits
    SYS_openat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_getdents64, SYS_readlinkat,
    SYS_faccessat, SYS_faccessat2, SYS_getcwd,
    // Links
    SYS_socketpair, SYS_sendmsg, SYS_recvmsg, SYS_sendto, SYS_recvfrom, SYS_shutdown,
    SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,
    // Waiting
    SYS_ppoll, SYS_pselect6, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_pwait2,
    SYS_eventfd2, SYS_futex, SYS_nanosleep, SYS_clock_nanosleep, SYS_restart_syscall,
    // Memory
    SYS_brk, SYS_mmap, SYS_mremap, SYS_munmap, SYS_mprotect, SYS_madvise,
    // Threads, and their end
    SYS_clone3, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity, SYS_getcpu,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack, SYS_exit,
    SYS_exit_group,
    // Facts about the process and the machine
    SYS_getpid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrusage,
    SYS_getrandom, SYS_clock_gettime, SYS_clock_getres, SYS_gettimeofday, SYS_uname, SYS_sysinfo,
    #[cfg(target_arch = "x86_64")] SYS_open,
    #[cfg(target_arch = "x86_64")] SYS_stat,
    #[cfg(target_arch = "x86_64")] SYS_lstat,
    #[cfg(target_arch = "x86_64")] SYS_access,
    #[cfg(target_arch = "x86_64")] SYS_readlink,
    #[cfg(target_arch = "x86_64")] SYS_poll,
    #[cfg(target_arch = "x86_64")] SYS_epoll_wait,
    #[cfg(target_arch = "x86_64")] SYS_dup2,
    #[cfg(target_arch = "x86_64")] SYS_time,
];

#[rustfmt::skip]
const MOUNTD: &[c_long] = &[
    SYS_openat2, SYS_mkdirat, SYS_mknodat, SYS_symlinkat, SYS_linkat, SYS_unlinkat, SYS_renameat,
    SYS_renameat2, SYS_fchmod, SYS_fchmodat, SYS_fchown, SYS_fchownat, SYS_utimensat, SYS_truncate,
    SYS_fallocate, SYS_statfs, SYS_fstatfs,
    SYS_fsync, SYS_fdatasync, SYS_syncfs, SYS_sync_file_range, SYS_msync,
    SYS_getxattr, SYS_lgetxattr, SYS_fgetxattr, SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr,
    SYS_listxattr, SYS_llistxattr, SYS_flistxattr,
    SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr,
    SYS_inotify_init1, SYS_inotify_add_watch, SYS_inotify_rm_watch,
    SYS_close_range,
    #[cfg(target_arch = "x86_64")] SYS_mkdir,
    #[cfg(target_arch = "x86_64")] SYS_rmdir,
    #[cfg(target_arch = "x86_64")] SYS_unlink,
    #[cfg(target_arch = "x86_64")] SYS_rename,
    #[cfg(target_arch = "x86_64")] SYS_chmod,
];

/// The resolver binds a netlink socket, and sends its two queries at once.
const RPCD: &[c_long] = &[SYS_accept4, SYS_connect, SYS_bind, SYS_sendmmsg];

/// Applies to every thread.
pub fn apply(role: Role) -> anyhow::Result<()> {
    let own = if role == Role::Mountd { MOUNTD } else { RPCD };
    let mut allowed: BTreeMap<_, _> = BOTH.iter().chain(own).map(|&call| (call, vec![])).collect();
    let thread = SeccompCmpOp::MaskedEq(CLONE_THREAD as u64);
    allowed.extend([
        (SYS_clone, vec![rule(0, thread, CLONE_THREAD as u64)?]),
        (SYS_tgkill, one_of(0, &[std::process::id().into()])?),
        (SYS_prlimit64, one_of(0, &[0])?),
        (SYS_prctl, one_of(0, &[PR_SET_NAME as u64, PR_GET_NAME as u64, PR_GET_AUXV])?),
        (SYS_ioctl, one_of(1, &[FIONBIO, FIONREAD, FIOCLEX])?),
    ]);
    if role == Role::Rpcd {
        let families = [AF_INET, AF_INET6, AF_UNIX, AF_NETLINK].map(|family| family as u64);
        allowed.insert(SYS_socket, one_of(0, &families)?);
    } else {
        // For `own_user::run`. Only the effective ids can change.
        for call in [SYS_setresuid, SYS_setresgid] {
            allowed.insert(call, vec![all_of(&[(0, u32::MAX.into()), (2, u32::MAX.into())])?]);
        }
        let never_dumpable = all_of(&[(0, PR_SET_DUMPABLE as u64), (1, 0)])?;
        allowed.entry(SYS_prctl).or_default().push(never_dumpable);
        allowed.insert(SYS_unshare, one_of(0, &[CLONE_FILES as u64])?);
        allowed.insert(SYS_sched_setaffinity, one_of(0, &[0])?);
    }
    // A filter cannot see the flags of `clone3`. On `ENOSYS`, the C library uses `clone`.
    let clone3 = BTreeMap::from([(SYS_clone3, vec![])]);

    catch_refusals()?;
    install(clone3, SeccompAction::Errno(ENOSYS as u32), SeccompAction::Allow)?;
    install(allowed, SeccompAction::Allow, SeccompAction::Trap)
}

const PR_GET_AUXV: u64 = 0x4155_5856;

fn rule(argument: u8, test: SeccompCmpOp, value: u64) -> anyhow::Result<SeccompRule> {
    let condition = SeccompCondition::new(argument, SeccompCmpArgLen::Dword, test, value)?;
    Ok(SeccompRule::new(vec![condition])?)
}

fn all_of(arguments: &[(u8, u64)]) -> anyhow::Result<SeccompRule> {
    let equals = |&(argument, value): &(u8, u64)| {
        SeccompCondition::new(argument, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, value)
    };
    Ok(SeccompRule::new(arguments.iter().map(equals).collect::<Result<_, _>>()?)?)
}

fn one_of(argument: u8, values: &[u64]) -> anyhow::Result<Vec<SeccompRule>> {
    values.iter().map(|&value| rule(argument, SeccompCmpOp::Eq, value)).collect()
}

fn install(
    calls: BTreeMap<c_long, Vec<SeccompRule>>,
    listed: SeccompAction,
    others: SeccompAction,
) -> anyhow::Result<()> {
    let filter = SeccompFilter::new(calls, others, listed, std::env::consts::ARCH.try_into()?)?;
    Ok(seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?)
}

#[allow(unsafe_code)]
fn catch_refusals() -> nix::Result<()> {
    let action = SigAction::new(SigHandler::SigAction(refuse), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler neither allocates nor locks.
    unsafe { nix::sys::signal::sigaction(Signal::SIGSYS, &action) }.map(drop)
}

/// The start of `siginfo_t`, as the kernel fills it for `SIGSYS`.
#[repr(C)]
struct Refusal {
    signal_errno_and_code: [c_int; 3],
    address: *mut c_void,
    call: c_int,
}

#[allow(unsafe_code)]
extern "C" fn refuse(_signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    static LAST_LOGGED: AtomicI32 = AtomicI32::new(-1);
    // SAFETY: the kernel passes both, for this handler's use alone.
    let (call, context) =
        unsafe { ((*info.cast::<Refusal>()).call, &mut *context.cast::<ucontext_t>()) };
    #[cfg(target_arch = "x86_64")]
    let result = &mut context.uc_mcontext.gregs[REG_RAX as usize];
    #[cfg(target_arch = "aarch64")]
    let result = &mut context.uc_mcontext.regs[0];
    *result = -ENOSYS as _;

    if LAST_LOGGED.swap(call, Ordering::Relaxed) != call {
        let mut line = std::io::Cursor::new([0; 64]);
        let _ = writeln!(line, "seccomp refused system call {call}");
        let length = line.position() as usize;
        let _ = rustix::io::write(std::io::stderr(), &line.get_ref()[..length]);
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const NAME: &str = "seccomp::tests::an_unlisted_call_fails_and_is_logged";
    const IS_CHILD: &str = "COMPUTERD_TEST_CHILD";

    /// A filter is for good, so the test runs itself again as a process of its own.
    #[test]
    fn an_unlisted_call_fails_and_is_logged() {
        if std::env::var_os(IS_CHILD).is_some() {
            apply(Role::Mountd).unwrap();
            let socket = std::thread::spawn(std::os::unix::net::UnixDatagram::unbound).join();
            assert_eq!(socket.unwrap().unwrap_err().raw_os_error(), Some(ENOSYS));
            assert_eq!(nix::unistd::execv(c"/bin/false", &[c"false"]), Err(nix::Error::ENOSYS));
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", NAME]).env(IS_CHILD, "1").output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let logged = [SYS_socket, SYS_execve].map(|n| format!("seccomp refused system call {n}\n"));
        assert_eq!(String::from_utf8_lossy(&output.stderr), logged.concat());
    }
}
