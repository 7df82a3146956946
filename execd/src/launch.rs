//! Turns a job's description into a running process.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ipc::config::ExecdConfig;
use ipc::jobs::{JobSpec, Program, Stdin, WindowSize};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::Pid;
use rustix::fs::{MemfdFlags, Mode};
use rustix::pty::{self, OpenptFlags};
use rustix::termios::{self, InputModes, OptionalActions};

use crate::cgroup::Cgroup;
use crate::strays::Mark;
use crate::sys::{self, Step};
use crate::{identity, input};

/// The most there is: short of memory, the kernel kills any command before a part of the daemon.
const COMMAND_OOM_SCORE_ADJ: &[u8] = b"1000";
/// Linux allows no longer argument, with its terminator.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
/// What the shell gets in place of source that is too long, and what is put before that source. The
/// shell opens the file anew, and no line moves.
const RUN_SCRIPT: [&str; 2] = [". /proc/self/fd/3", "exec 3<&-; "];

/// The keeper's ends of a job's standard descriptors, all non-blocking.
#[derive(Default)]
pub struct Ends {
    pub input: Option<OwnedFd>,
    pub outputs: [Option<OwnedFd>; 2],
}

pub struct Failure {
    pub errno: Errno,
    pub reason: String,
    pub is_about_cwd: bool,
}

impl Failure {
    fn invalid(reason: String) -> Self {
        Self { errno: Errno::EINVAL, reason, is_about_cwd: false }
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        let errno = Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO));
        Self {
            errno,
            reason: format!("cannot set the process up: {}", errno.desc()),
            is_about_cwd: false,
        }
    }
}

pub struct Launcher<'a> {
    config: &'a ExecdConfig,
    null: File,
    /// This process's `oom_score_adj`, and its usual contents.
    oom_score: Option<(File, Vec<u8>)>,
}

impl<'a> Launcher<'a> {
    pub fn new(config: &'a ExecdConfig) -> io::Result<Self> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let oom_score = identity::as_workspace_user(open_oom_score)
            .inspect_err(|error| tracing::debug!("commands keep the daemon's OOM score: {error}"));
        Ok(Self { config, null, oom_score: oom_score.ok() })
    }

    pub fn directory<'s>(&'s self, spec: &'s JobSpec) -> &'s Path {
        spec.cwd.as_ref().map_or(&self.config.default_cwd, Path::new)
    }

    pub fn executable<'s>(&'s self, spec: &'s JobSpec) -> &'s OsStr {
        match &spec.program {
            Program::Shell(_) => spec.shell.as_ref().map_or(self.config.shell.as_ref(), OsStr::new),
            Program::Argv(words) => words.first().map_or("", String::as_str).as_ref(),
        }
    }

    pub fn launch(
        &self,
        spec: &JobSpec,
        mark: Mark,
        cgroup: Option<&Cgroup>,
    ) -> Result<(Pid, Ends), Failure> {
        let cwd = self.directory(spec);
        if !cwd.is_absolute() {
            let reason = format!("Invalid path (must be absolute): {}", cwd.display());
            return Err(Failure { is_about_cwd: true, ..Failure::invalid(reason) });
        }
        let cwd_string = c_string(cwd.as_os_str().as_bytes(), "the directory")?;
        let (mut argv, env) = (self.argv(spec)?, self.env(spec)?);
        let cgroups = cgroup.map(Cgroup::entrances).transpose()?.unwrap_or_default();

        identity::as_workspace_user(|| {
            let (theirs, ends) = match spec.stdin {
                Stdin::Terminal(size) => open_terminal(size)?,
                Stdin::Null => open_pipes(false)?,
                Stdin::Bytes(_) | Stdin::Pipe => open_pipes(true)?,
            };
            let script = match (&spec.program, argv.last_mut()) {
                (Program::Shell(source), Some(last)) if source.len() >= MAX_ARGUMENT_BYTES => {
                    *last = c_string(RUN_SCRIPT[0], "the command")?;
                    Some(write_script(source)?)
                }
                _ => None,
            };
            let command = sys::Command {
                argv: &argv,
                env: &env,
                cwd: &cwd_string,
                stdio: theirs
                    .each_ref()
                    .map(|fd| fd.as_ref().map_or(self.null.as_fd(), AsFd::as_fd)),
                script: script.as_ref().map(AsFd::as_fd),
                mark: mark.limit(),
                terminal: matches!(spec.stdin, Stdin::Terminal(_)),
                open_files: self.config.open_files,
                cgroups: &cgroups,
            };
            let spawned = self.with_command_oom_score(|| sys::spawn(&command));
            spawned.map(|pid| (pid, ends)).map_err(|(step, mut errno)| {
                if (step, errno) == (Step::Execute, Errno::EACCES) && is_nowhere(&command, cwd) {
                    errno = Errno::ENOENT;
                }
                // gVisor's name for it.
                let is_long = |word: &CString| word.count_bytes() >= MAX_ARGUMENT_BYTES;
                if errno == Errno::ENAMETOOLONG && argv.iter().chain(&env).any(is_long) {
                    errno = Errno::E2BIG;
                }
                explain(step, errno, cwd, &argv[0])
            })
        })
    }

    /// The child inherits the score, so none of its own children can be born without it.
    fn with_command_oom_score<T>(&self, spawn: impl FnOnce() -> T) -> T {
        let Some((file, usual)) = &self.oom_score else { return spawn() };
        let _ = rustix::io::write(file, COMMAND_OOM_SCORE_ADJ);
        let result = spawn();
        let _ = rustix::io::write(file, usual);
        result
    }

    fn argv(&self, spec: &JobSpec) -> Result<Vec<CString>, Failure> {
        let words = match &spec.program {
            Program::Shell(source) => {
                vec![self.executable(spec).as_bytes(), b"-c", source.as_bytes()]
            }
            Program::Argv(words) if words.is_empty() => {
                return Err(Failure::invalid("no program was named".into()));
            }
            Program::Argv(words) => words.iter().map(String::as_bytes).collect(),
        };
        words.into_iter().map(|word| c_string(word, "the command")).collect()
    }

    fn env(&self, spec: &JobSpec) -> Result<Vec<CString>, Failure> {
        let mut env = BTreeMap::<&OsStr, &OsStr>::new();
        let others = self.config.other_env.iter().filter(|_| spec.whole_env);
        env.extend(others.chain(&self.config.env).map(|(name, value)| (&**name, &**value)));
        if matches!(spec.stdin, Stdin::Terminal(_)) {
            // The daemon's own terminal, if it has one, is not the one that will show this job.
            env.insert("TERM".as_ref(), "xterm-256color".as_ref());
        }
        for (name, value) in &spec.env {
            if name.is_empty() || name.contains('=') {
                return Err(Failure::invalid(format!(
                    "{name:?} cannot name an environment variable"
                )));
            }
            env.insert(name.as_ref(), value.as_ref());
        }
        env.into_iter()
            .map(|(name, value)| {
                c_string([name.as_bytes(), value.as_bytes()].join(&b'='), "the environment")
            })
            .collect()
    }
}

fn c_string(bytes: impl Into<Vec<u8>>, what: &str) -> Result<CString, Failure> {
    CString::new(bytes).map_err(|_| Failure::invalid(format!("{what} contains a NUL byte")))
}

fn write_script(source: &str) -> io::Result<OwnedFd> {
    let mut file = File::from(rustix::fs::memfd_create("source", MemfdFlags::CLOEXEC)?);
    write!(file, "{}{source}", RUN_SCRIPT[1])?;
    Ok(rustix::io::fcntl_dupfd_cloexec(file, 4)?)
}

/// Whether no entry of `PATH` shows the program. `execvp` blames any entry that it could not enter.
fn is_nowhere(command: &sys::Command<'_>, cwd: &Path) -> bool {
    let name = command.argv[0].as_bytes();
    let path = command.env.iter().find_map(|variable| variable.as_bytes().strip_prefix(b"PATH="));
    let has_it = |entry| cwd.join::<PathBuf>(entry).join(OsStr::from_bytes(name)).is_file();
    !name.contains(&b'/')
        && path.is_some_and(|path| !std::env::split_paths(OsStr::from_bytes(path)).any(has_it))
}

fn explain(step: Step, errno: Errno, cwd: &Path, program: &CString) -> Failure {
    let (cwd, program, cause) = (cwd.display(), program.to_string_lossy(), errno.desc());
    let reason = match (step, errno) {
        (Step::Prepare, _) => return io::Error::from(errno).into(),
        (Step::EnterDirectory, Errno::ENOENT) => format!("no such path: {cwd}"),
        (Step::EnterDirectory, Errno::ENOTDIR) => format!("no such path: {cwd} (not a directory)"),
        (Step::EnterDirectory, _) => format!("cannot enter {cwd}: {cause}"),
        (Step::Execute, Errno::E2BIG) => {
            "the command or its environment is too long: Linux allows 128 KiB for one argument or variable".into()
        }
        (Step::Execute, _) => format!("{program}: {cause}"),
    };
    Failure { errno, reason, is_about_cwd: step == Step::EnterDirectory }
}

/// Root owns the file unless the process is dumpable, which it is for just this moment.
fn open_oom_score() -> io::Result<(File, Vec<u8>)> {
    prctl::set_dumpable(true)?;
    let file = File::options().read(true).write(true).open("/proc/self/oom_score_adj");
    prctl::set_dumpable(false)?;
    let (mut file, mut usual) = (file?, Vec::new());
    file.read_to_end(&mut usual)?;
    Ok((file, usual))
}

/// The job's ends, where `None` is `/dev/null`, and the keeper's.
type Stdio = ([Option<OwnedFd>; 3], Ends);

fn open_pipes(with_input: bool) -> io::Result<Stdio> {
    let non_blocking = |fd: OwnedFd| rustix::io::ioctl_fionbio(&fd, true).map(|()| Some(fd));
    let (mut theirs, mut ends) = Stdio::default();
    if with_input {
        let (reader, writer) = io::pipe()?;
        (theirs[0], ends.input) = (Some(reader.into()), non_blocking(writer.into())?);
    }
    for (their_end, own_end) in theirs[1..].iter_mut().zip(&mut ends.outputs) {
        let (reader, writer) = io::pipe()?;
        (*their_end, *own_end) = (Some(writer.into()), non_blocking(reader.into())?);
    }
    Ok((theirs, ends))
}

fn open_terminal(size: WindowSize) -> io::Result<Stdio> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = pty::openpt(flags)?;
    pty::unlockpt(&master)?;
    // By name, since gVisor lacks `TIOCGPTPEER`.
    let name = pty::ptsname(&master, Vec::new())?;
    let terminal = rustix::fs::open(name, flags.into(), Mode::empty())?;
    input::set_size(master.as_fd(), size)?;
    let mut settings = termios::tcgetattr(&terminal)?;
    settings.input_modes |= InputModes::IUTF8;
    termios::tcsetattr(&terminal, OptionalActions::Now, &settings)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    let ends = Ends { input: Some(master.try_clone()?), outputs: [Some(master), None] };
    Ok(([Some(terminal.try_clone()?), Some(terminal.try_clone()?), Some(terminal)], ends))
}
