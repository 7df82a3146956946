//! Each "does not get" of docs/security.md, tried with a worker's ids and filters.
//!
//! Confinement is for good, so each test runs itself again as a process of its own. Whatever that
//! process tries, it tries on files, processes and a port that the test made.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, Read};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use ipc::Fd;
use ipc::confine::{self, Protection};
use ipc::worker::Role;
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use rustix::process::{Gid, Pid, Uid};
use serde::{Deserialize, Serialize};

use crate::users::Users;
use crate::{handover, spec, state};

const WORKSPACE_ID: u32 = 4242;
const STRANGER_ID: u32 = 4343;
const PART: &str = "COMPUTERD_TEST_PART";

#[derive(Clone, Serialize, Deserialize)]
struct Part {
    role: Role,
    /// False leaves out Landlock and seccomp, as on a kernel without them.
    is_filtered: bool,
    directory: PathBuf,
    /// `None` for a stand-in, which only waits.
    targets: Option<Targets>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Targets {
    /// A process of root's, and a stand-in for each other worker.
    processes: Vec<u32>,
    port: u16,
}

#[test]
fn rpcd() {
    compromise(Role::Rpcd, |part, _| {
        fs::read("/etc/passwd").unwrap();
        refused("read the tree", fs::read(part.path("tree/file")));
        refused("read the index", fs::read(part.path("state/mountd/file")));
        refused("read a job's log", fs::read(part.path("state/jobs/file")));
        if part.is_filtered {
            refused("create a file", fs::write(part.path("open/new"), ""));
            cannot_run_a_program();
        }
    });
}

#[test]
fn execd() {
    compromise(Role::Execd, |part, _| {
        fs::write(part.path("tree/file"), "").unwrap();
        refused("read the index", fs::read(part.path("state/mountd/file")));
        refused("open mountd's state", set_mode(&part.path("state/mountd"), 0o777));
    });
}

#[test]
fn mountd() {
    compromise(Role::Mountd, |part, targets| {
        fs::write(part.path("tree/file"), "").unwrap();
        fs::write(part.path("state/mountd/file"), "").unwrap();
        refused("give a file to root", chown(part.path("tree/file"), Some(0), None));
        refused("open its state to others", set_mode(&part.path("state/mountd"), 0o777));
        refused("read a job's log", fs::read(part.path("state/jobs/file")));
        if part.is_filtered {
            refused("read the user's home", fs::read(part.path("home/file")));
            refused("create a file elsewhere", fs::write(part.path("open/new"), ""));
            refused("connect", TcpStream::connect(("127.0.0.1", targets.port)));
            cannot_run_a_program();
        }
    });
}

/// What no worker gets.
fn cannot_reach_others(part: &Part, targets: &Targets) {
    use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
    refused("become root", set_thread_res_uid(None, Uid::ROOT, None));
    refused("join root's group", set_thread_res_gid(None, Gid::ROOT, None));
    for name in ["secret", "strangers", "tree/roots", "tree/strangers"] {
        let path = &part.path(name);
        refused(&format!("read {name}"), fs::read(path));
        refused(&format!("write {name}"), fs::write(path, ""));
        refused(&format!("chmod {name}"), set_mode(path, 0o4777));
        refused(&format!("chown {name}"), chown(path, Some(WORKSPACE_ID), None));
        let attribute = rustix::fs::setxattr(path, "user.mark", b"", XattrFlags::empty());
        refused(&format!("set an attribute of {name}"), attribute);
    }
    for &pid in &targets.processes {
        let process = Pid::from_raw(pid as i32).unwrap();
        refused("signal", rustix::process::test_kill_process(process));
        // The kernel guards this file as it guards ptrace.
        refused("read memory", File::open(format!("/proc/{pid}/mem")));
        refused("read an environment", File::open(format!("/proc/{pid}/environ")));
    }
}

fn cannot_run_a_program() {
    refused("execute", nix::unistd::execv(c"/bin/false", &[c"false"]));
}

#[track_caller]
fn refused<T>(what: &str, result: Result<T, impl Into<io::Error>>) {
    let errno = result.err().map(|error| Errno::from_io_error(&error.into()));
    let is_refusal = matches!(errno, Some(Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS)));
    assert!(is_refusal, "{what}: {errno:?}");
}

fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn users() -> Users {
    Users::choose(Some(&WORKSPACE_ID.to_string()), None).unwrap()
}

fn skip(lack: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {lack}");
    eprintln!("skipped: needs {lack}");
}

fn compromise(role: Role, attempts: fn(&Part, &Targets)) {
    if let Ok(part) = std::env::var(PART) {
        return serde_json::from_str::<Part>(&part).unwrap().play(attempts);
    }
    if !Users::choose(None, None).unwrap().privsep() {
        return skip("root");
    }
    let directory = tempfile::tempdir().unwrap();
    let part = Part { role, is_filtered: true, directory: directory.path().into(), targets: None };
    part.make_files();
    // Each ends when its standard input is dropped.
    let mut others = vec![Command::new("cat").stdin(Stdio::piped()).spawn().unwrap()];
    let other_roles = Role::ALL.into_iter().filter(|&other| other != role);
    others.extend(other_roles.map(|role| Part { role, ..part.clone() }.stand_in()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let targets = Some(Targets { processes: others.iter().map(Child::id).collect(), port });
    for is_filtered in [true, false] {
        let part = Part { is_filtered, targets: targets.clone(), ..part.clone() };
        let output = part.command().output().unwrap();
        let said = String::from_utf8_lossy(&output.stdout);
        let complaint = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && said.contains("1 passed"), "{said}{complaint}");
        complaint.lines().filter(|line| line.starts_with("skipped")).for_each(|l| eprintln!("{l}"));
    }
    others.iter_mut().for_each(|other| drop(other.wait()));
}

impl Part {
    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    fn make_files(&self) {
        let users = users();
        let (user, execd) = (&users.workspace.user, users.own(Role::Execd).unwrap());
        set_mode(&self.directory, 0o755).unwrap();
        for (name, mode) in [("open", 0o1777), ("state", 0o711)] {
            fs::create_dir(self.path(name)).unwrap();
            set_mode(&self.path(name), mode).unwrap();
        }
        for (name, owner) in
            [("tree", user), ("home", user), ("state/jobs", execd), ("state/mountd", user)]
        {
            state::create_private(&self.path(name), Some(owner)).unwrap();
            self.make_file(&format!("{name}/file"), owner.uid);
        }
        let mountd = users.own(Role::Mountd).unwrap();
        handover::state(&self.path("state/mountd"), user, mountd).unwrap();
        ["secret", "tree/roots"].iter().for_each(|name| self.make_file(name, 0));
        ["strangers", "tree/strangers"].iter().for_each(|name| self.make_file(name, STRANGER_ID));
    }

    fn make_file(&self, name: &str, owner: u32) {
        fs::write(self.path(name), name).unwrap();
        set_mode(&self.path(name), 0o600).unwrap();
        chown(self.path(name), Some(owner), Some(owner)).unwrap();
    }

    fn command(&self) -> Command {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "--nocapture", &format!("compromise::{}", self.role.name())]);
        command.env(PART, serde_json::to_string(self).unwrap()).process_group(0);
        command
    }

    /// Returns once it is confined.
    fn stand_in(&self) -> Child {
        let mut command = self.command();
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap() == "confined"));
        child
    }

    fn play(mut self, attempts: fn(&Part, &Targets)) {
        let mut confinement = spec::confinement(self.role, &users());
        if self.role == Role::Mountd {
            let open = |name| Fd::new(File::open(self.path(name)).unwrap());
            confinement.writable = ["tree", "state/mountd"].map(open).into();
        }
        // execd is the worker that gets no filter.
        let filtered_as = if self.is_filtered { self.role } else { Role::Execd };
        let protections = confine::apply(filtered_as, confinement).unwrap();
        if filtered_as != Role::Execd {
            ipc::seccomp::apply(filtered_as).unwrap();
            if !protections.contains(&Protection::Landlock) {
                skip("Landlock");
                self.is_filtered = false;
            }
        }
        let Some(targets) = &self.targets else {
            eprintln!("confined");
            return drop(io::stdin().read(&mut [0]));
        };
        cannot_reach_others(&self, targets);
        attempts(&self, targets);
    }
}
