//! `computerd check`: a start's preflight, then a trial of what a start would go on to use.

use std::fs;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ipc::confine::{self, Confinement, Protection};
use ipc::worker::Role;

use crate::advice::Verdict;
use crate::mount::Mount;
use crate::mount_table::MountTable;
use crate::preflight::{self, Finding, Findings, Purpose, Resolved};
use crate::settings::{FuseMount, Settings};
use crate::{backend, core_sharing, machine, paths};

/// Exits 1 if the daemon would not start.
pub fn run(settings: &Settings) -> ExitCode {
    let mut findings = Findings::default();
    if let Some(resolved) = findings.obtain("settings", Resolved::new(settings)) {
        findings.require("settings", Ok("valid".to_owned()));
        preflight::run(settings, &resolved, Purpose::Check, &mut findings);
        findings.obtain("limits", machine::try_tasks());
        try_backend(settings.fuse_mount, &resolved.mount_point, &mut findings);
    }
    // These confine the checking process itself, so they come last.
    findings.advise("landlock", landlock());
    findings.advise("seccomp", seccomp());
    for Finding { subject, verdict, is_required } in &findings.0 {
        match verdict {
            Ok(detail) => println!("ok    {subject:<10} {detail}"),
            Err(error) if *is_required => println!("FAIL  {subject:<10} {error:#}"),
            Err(error) => println!("warn  {subject:<10} {error:#}"),
        }
    }
    ExitCode::from(u8::from(findings.prevent_a_start()))
}

fn try_backend(wanted: FuseMount, mount_point: &Path, findings: &mut Findings) {
    match wanted {
        FuseMount::Fuse => findings.require("fuse", fuse(mount_point)),
        FuseMount::Auto => {
            findings.advise("fuse", fuse(mount_point).context("the shim will serve"))
        }
        FuseMount::Shim | FuseMount::None => return,
    }
    let sharing = core_sharing::qualify().context("FUSE will be slower without core sharing");
    findings.advise("scheduling", sharing.map(|()| "mountd can share a command's core".to_owned()));
}

/// Mounts on a scratch directory, so that the workspace is never covered.
fn fuse(mount_point: &Path) -> Verdict {
    backend::ensure_no_mount_below(&MountTable::read()?, mount_point)?;
    let parents = [std::env::temp_dir(), "/dev/shm".into()];
    let create = |parent: &std::path::PathBuf| {
        nix::unistd::mkdtemp(&parent.join("computerd-check-XXXXXX")).ok()
    };
    let scratch = parents.iter().find_map(create).context("no scratch directory; set TMPDIR")?;
    let mounted = Mount::new(&paths::resolve(&scratch)).map(drop);
    fs::remove_dir(&scratch)?;
    mounted.map(|()| "a trial mount worked".to_owned())
}

fn landlock() -> Verdict {
    ensure!(
        confine::apply(Role::Mountd, Confinement::default())?.contains(&Protection::Landlock),
        "workers will run without it; it needs Linux 5.19 with landlock in the lsm= boot option"
    );
    Ok("available".to_owned())
}

fn seccomp() -> Verdict {
    ipc::seccomp::apply(Role::Mountd)
        .context("workers will run without it; it needs CONFIG_SECCOMP_FILTER")?;
    Ok("available".to_owned())
}
