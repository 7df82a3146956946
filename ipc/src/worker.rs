//! The start of every worker, up to the point where it is confined and holds its configuration.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::process::ExitCode;
use std::sync::mpsc;

use anyhow::{Context, ensure};
use nix::sys::signal::SigSet;
use rustix::process::{self, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};

use crate::config::Config;
use crate::confine::{self, Confinement, Protection};
pub use crate::role::{Role, TITLE_PREFIX};
use crate::{Channel, Fd, log, seccomp};

/// The first message to a worker. It answers with its `Vec<Protection>`, then gets its [`Config`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Setup {
    pub supervisor_pid: u32,
    pub log_level: log::Level,
    pub confinement: Confinement,
    /// Closes as soon as the worker is killed, even if one of its threads is stuck in the kernel.
    pub tripwire: Option<Fd>,
}

/// The whole life of a worker process.
pub fn main(role: Role, run: fn(Config, Channel) -> anyhow::Result<()>) -> ExitCode {
    match start(role).and_then(|(config, control)| run(config, control)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}", format!("{error:#}").replace('\n', "\\n"));
            ExitCode::FAILURE
        }
    }
}

fn start(role: Role) -> anyhow::Result<(Config, Channel)> {
    process::set_dumpable_behavior(process::DumpableBehavior::NotDumpable)?;
    rustix::thread::set_name(&CString::new(role.name())?)?;
    // A terminal's signals are for the supervisor alone.
    process::setsid()?;
    // A write past `ulimit -f` then fails, and does not kill the worker.
    SigSet::from(nix::sys::signal::SIGXFSZ).thread_set_mask()?;
    close_inherited_descriptors().context("cannot list /proc/self/fd")?;
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{}", panic.to_string().replace('\n', " "));
        std::process::abort();
    }));

    let mut control = Channel::new(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(File::open("/dev/null").context("cannot open /dev/null")?)?;
    let setup: Setup = control.recv()?;
    log::init(setup.log_level, io::stderr);
    let files = process::getrlimit(Resource::Nofile);
    process::setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files })?;
    if role == Role::Mountd {
        process::umask(rustix::fs::Mode::empty());
    }
    #[cfg(target_env = "gnu")]
    if role == Role::Rpcd && cfg!(target_feature = "crt-static") {
        resolve_names_without_modules();
    }

    let mut protections = confine::apply(role, setup.confinement)?;
    // Changing ids clears the parent-death signal, so it comes after.
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(std::os::unix::process::parent_id() == setup.supervisor_pid, "the supervisor is gone");
    if let Some(tripwire) = setup.tripwire {
        hold_in_own_thread(tripwire.into_owned()?)?;
    }
    if role != Role::Execd {
        match seccomp::apply(role) {
            Ok(()) => protections.push(Protection::Seccomp),
            Err(error) => tracing::warn!("running without seccomp: {error}"),
        }
    }
    control.send(&protections)?;
    Ok((control.recv()?, control))
}

/// Closes whatever the program that started the daemon left open.
#[allow(unsafe_code)]
pub fn close_inherited_descriptors() -> io::Result<()> {
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
    for name in names.collect::<io::Result<Vec<_>>>()? {
        if let Some(fd @ 3..) = name.to_str().and_then(|name| name.parse::<RawFd>().ok()) {
            // SAFETY: the process has only just started, and nothing in it owns a descriptor yet.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

/// A static binary would load the modules that `nsswitch.conf` names, built for another C library.
#[cfg(target_env = "gnu")]
#[allow(unsafe_code)]
fn resolve_names_without_modules() {
    use std::ffi::{c_char, c_int};
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both are C strings, and there is no other thread to be in a look-up.
    unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
}

/// Threads share descriptors, which therefore stay open until the last thread has left the kernel.
/// This gives `fd` to an idle thread with a table of its own.
fn hold_in_own_thread(fd: OwnedFd) -> anyhow::Result<()> {
    let (done, unshared) = mpsc::channel();
    std::thread::Builder::new().name("tripwire".into()).stack_size(64 << 10).spawn(move || {
        let _ = done.send(nix::sched::unshare(nix::sched::CloneFlags::CLONE_FILES));
        loop {
            std::thread::park();
        }
    })?;
    if let Err(error) = unshared.recv()? {
        tracing::warn!("a crash may go unnoticed until the next heartbeat: unshare: {error}");
        std::mem::forget(fd);
    }
    Ok(())
}
