//! `computerd check`: the steps of a start, tried without starting.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use ipc::confine::{self, Confinement, Protection};
use ipc::worker::Role;
use rustix::fs::{Access, CWD, Mode, OFlags, ResolveFlags};

use crate::mount::{self, Mount};
use crate::mount_table::MountTable;
use crate::plan::Checked;
use crate::settings::{FuseMount, Index, Settings};
use crate::users::Users;
use crate::{cgroup, core_sharing, listen, paths, secret, state, tree, workspace};

/// What works, or what is wrong and how to fix it.
type Finding = anyhow::Result<String>;

#[derive(Default)]
struct Report {
    failed: bool,
}

impl Report {
    /// For what the daemon cannot start without.
    fn require(&mut self, subject: &str, finding: Finding) {
        self.failed |= finding.is_err();
        print(subject, finding, "FAIL");
    }

    fn advise(&self, subject: &str, finding: Finding) {
        print(subject, finding, "warn");
    }
}

fn print(subject: &str, finding: Finding, severity: &str) {
    match finding {
        Ok(detail) => println!("ok    {subject:<10} {detail}"),
        Err(error) => println!("{severity}  {subject:<10} {error:#}"),
    }
}

/// Exits 1 if the daemon would not start.
pub fn run(settings: &Settings) -> ExitCode {
    let mut report = Report::default();
    if let Err(error) = try_start(settings, &mut report) {
        report.require("settings", Err(error));
    }
    report.require("openat2", openat2());
    // These confine the checking process itself, so they come last.
    report.advise("landlock", landlock());
    report.advise("seccomp", seccomp());
    ExitCode::from(u8::from(report.failed))
}

fn try_start(settings: &Settings, report: &mut Report) -> anyhow::Result<()> {
    let Checked { secret, mount_point, .. } = Checked::new(settings)?;
    report.require("settings", Ok("valid".to_owned()));
    let listener = listen::open(settings, secret.is_some());
    let auth = if secret.is_some() { "with a secret" } else { "without a secret" };
    report.require("port", listener.and_then(|l| Ok(format!("{}, {auth}", l.local_addr()?))));

    let mounts = MountTable::read()?;
    let covered = mounts.has(&mount_point, mount::FILESYSTEM);
    let tree = Some(mount_point.as_path()).filter(|_| settings.fuse_mount != FuseMount::None);
    let users = Users::choose(settings.exec_user.as_deref(), tree.filter(|_| !covered))?;
    report.advise("users", separation(&users));
    report.require("state", state_directories(settings, &mount_point, &users));
    if let Some(path) = &settings.jobs.job_socket {
        report.require("job socket", job_socket(path));
    }
    if let Some(file) = &settings.rpc_client_secret_file {
        report
            .require("secret", secret::ensure_private(file, &users).map(|()| "private".to_owned()));
    }
    report.advise("shell", shell(&settings.exec_shell, &users));
    let limits =
        cgroup::find().map(|(_, found)| format!("cgroup controllers: {}", found.join(", ")));
    if settings.limits.limits() == Default::default() {
        report.advise("limits", limits.context("jobs that ask for a limit will be refused"));
    } else {
        report.require("limits", limits);
    }
    let Some(tree) = tree else { return Ok(()) };
    report.require("workspace", if covered { old_mount(tree) } else { directory(tree, &users) });
    match settings.fuse_mount {
        FuseMount::Fuse => report.require("fuse", fuse(tree, &mounts)),
        FuseMount::Auto => {
            report.advise("fuse", fuse(tree, &mounts).context("the shim will serve"))
        }
        FuseMount::Shim | FuseMount::None => return Ok(()),
    }
    let sharing = core_sharing::qualify().context("FUSE will be slower without core sharing");
    report.advise("scheduling", sharing.map(|()| "mountd can share a command's core".to_owned()));
    Ok(())
}

fn ensure_creatable(setting: &str, path: &Path) -> anyhow::Result<()> {
    let existing = paths::nearest_existing(path);
    rustix::fs::access(existing, Access::WRITE_OK).with_context(|| {
        format!("put a writable directory at {path:?}, or change {setting}: {existing:?}")
    })
}

fn state_directories(settings: &Settings, mount_point: &Path, users: &Users) -> Finding {
    let root = settings.state_dir.clone().map_or_else(|| state::default_root(mount_point), Ok)?;
    for (setting, path) in [
        ("STATE_DIR", Some(root.as_path())),
        ("COMPUTERD_DB", settings.computerd_db.as_ref().and_then(Index::file)),
        ("LOG_FILE", settings.log.log_file.as_deref()),
        ("LOG_DIR", settings.log.log_dir.as_deref()),
    ] {
        path.map_or(Ok(()), |path| ensure_creatable(setting, path))?;
    }
    state::ensure_reachable(&root.join("any"), users)?;
    Ok(root.display().to_string())
}

fn job_socket(path: &Path) -> Finding {
    ensure_creatable("JOB_SOCKET", path.parent().unwrap_or(path))?;
    let is_other_file = path.symlink_metadata().is_ok_and(|found| !found.file_type().is_socket());
    ensure!(!is_other_file, "{path:?} is not a socket; remove it, or change JOB_SOCKET");
    ensure!(UnixStream::connect(path).is_err(), "another daemon listens on {path:?}; stop it");
    Ok(path.display().to_string())
}

fn separation(users: &Users) -> Finding {
    let account = &users.workspace;
    if let Err(reason) = &users.workers {
        bail!("no privilege separation, because {reason}; start it as root with capabilities");
    }
    ensure!(users.commands_confined(), "commands run as root, unconfined; change EXEC_USER");
    Ok(format!(
        "commands run as {} (uid {}), apart from the workers",
        account.name, account.user.uid
    ))
}

fn shell(path: &Path, users: &Users) -> Finding {
    let usable = users.workspace_access(path, Access::EXEC_OK);
    usable.with_context(|| format!("install {path:?}, or change EXEC_SHELL"))?;
    Ok(path.display().to_string())
}

fn old_mount(path: &Path) -> Finding {
    ensure!(!mount::is_alive(path), paths::in_use(path));
    Ok(format!("{} has a stale mount, which the daemon will remove", path.display()))
}

fn directory(path: &Path, users: &Users) -> Finding {
    tree::ensure_reachable(path, users)?;
    if !path.exists() {
        ensure_creatable("MOUNT_POINT", path)?;
        return Ok(format!("{} will be created", path.display()));
    }
    ensure!(path.is_dir(), "{path:?} is not a directory; change MOUNT_POINT");
    tree::lock(path)?;
    if users.privsep() && tree::is_empty(path) {
        ensure_creatable("MOUNT_POINT", path)?;
    } else {
        tree::ensure_writable(path, users)?;
    }
    Ok(path.display().to_string())
}

/// Mounts on a scratch directory, so that the workspace is never covered.
fn fuse(mount_point: &Path, mounts: &MountTable) -> Finding {
    workspace::ensure_no_mount_below(mounts, mount_point)?;
    let parents = [std::env::temp_dir(), "/dev/shm".into()];
    let create = |parent: &std::path::PathBuf| {
        nix::unistd::mkdtemp(&parent.join("computerd-check-XXXXXX")).ok()
    };
    let scratch = parents.iter().find_map(create).context("no scratch directory; set TMPDIR")?;
    let mounted = Mount::new(&paths::resolve(&scratch)).map(drop);
    fs::remove_dir(&scratch)?;
    mounted.map(|()| "a trial mount worked".to_owned())
}

fn openat2() -> Finding {
    rustix::fs::openat2(CWD, "/", OFlags::PATH, Mode::empty(), ResolveFlags::NO_SYMLINKS).context(
        "needs Linux 5.6, and no seccomp rule against it, such as systemd's RestrictSUIDSGID",
    )?;
    Ok("available".to_owned())
}

fn landlock() -> Finding {
    ensure!(
        confine::apply(Role::Mountd, Confinement::default())?.contains(&Protection::Landlock),
        "workers will run without it; it needs Linux 5.19 with landlock in the lsm= boot option"
    );
    Ok("available".to_owned())
}

fn seccomp() -> Finding {
    ipc::seccomp::apply(Role::Mountd)
        .context("workers will run without it; it needs CONFIG_SECCOMP_FILTER")?;
    Ok("available".to_owned())
}
