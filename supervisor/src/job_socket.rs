//! The job socket, its event port and its state file, where daemond's launcher looks for them.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use clap::Args;
use ipc::Fd;
use ipc::config::JobSocketConfig;
use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::paths;
use crate::values::{any_path, port, positive_size, positive_time};

const DEFAULT_NAME: &str = "daemond-seed";

/// daemond's settings. `computerd job` has the same, as flags only.
#[derive(Args, Clone, Debug)]
pub struct JobSettings {
    /// Also serve daemond's protocol, on this Unix socket
    #[arg(long, env, value_name = "FILE", value_parser = any_path)]
    pub job_socket: Option<PathBuf>,

    /// With the working directory, this decides which job daemon a launcher finds
    #[arg(long, env, value_name = "NAME", default_value = DEFAULT_NAME)]
    pub job_name: String,

    /// The loopback port for job events; another is used if it is taken
    #[arg(long, env, value_name = "PORT", default_value = "38989", value_parser = port)]
    pub job_sse_port: u16,

    /// Fail if the port for job events is taken
    #[arg(long, env, value_parser = ipc::units::boolean)]
    pub job_sse_strict_port: bool,

    /// How much of a detached job's stdout, stderr and combined output is kept
    #[arg(long, env, value_name = "SIZE", default_value = "4M", value_parser = positive_size)]
    pub job_max_output_bytes: u64,

    /// How long a detached job is kept after its end
    #[arg(long, env, value_name = "TIME", default_value = "10m", value_parser = positive_time)]
    pub job_retention_ms: Duration,

    /// The protocol version that the job socket reports; launchers replace a daemon of another
    #[arg(long, env, value_name = "VERSION", default_value = "3")]
    pub job_protocol_version: String,
}

/// Where one job daemon's files are.
#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    /// The directory that the place is named after, and in which jobs run.
    pub directory: PathBuf,
    name: String,
    /// `.computesdk`, in the temporary directory.
    root: PathBuf,
}

impl Place {
    pub fn new(settings: &JobSettings, directory: PathBuf) -> io::Result<Self> {
        let short_hash = |bytes: &[u8]| hex::encode(&Sha256::digest(bytes)[..8]);
        let name =
            Some(settings.job_name.trim()).filter(|name| !name.is_empty()).unwrap_or(DEFAULT_NAME);
        let directory_hash = short_hash(directory.to_string_lossy().as_bytes());
        let hash = short_hash(format!("{name}:{directory_hash}").as_bytes());
        let mut variables = ["TMPDIR", "TMP", "TEMP"].into_iter().filter_map(std::env::var_os);
        let temporary = variables.find(|value| !value.is_empty()).unwrap_or("/tmp".into());
        let (mut root, user) = (std::path::absolute(temporary)?.join(".computesdk"), geteuid());
        // Root's own daemon has closed it to everyone else.
        let is_roots = |found: fs::Metadata| found.uid() == 0 && found.mode() & 0o777 == 0o700;
        if !user.is_root() && root.symlink_metadata().is_ok_and(is_roots) {
            root.set_file_name(format!(".computesdk-{}", user.as_raw()));
        }
        let usual_socket = || root.join(format!("seed-sockets/{hash}.sock"));
        Ok(Self {
            socket: settings.job_socket.clone().unwrap_or_else(usual_socket),
            state_dir: root.join("seed-daemon").join(&hash),
            directory,
            name: name.to_owned(),
            root,
        })
    }

    /// Whoever holds this may bind or remove the socket.
    pub fn lock(&self) -> anyhow::Result<File> {
        let directory = self.socket.parent().context("the job socket needs a file name")?;
        if directory.starts_with(&self.root) {
            self.make_private(directory)?;
        } else {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(directory)
                .with_context(|| format!("cannot create {directory:?}"))?;
            ensure_own_or_roots(directory)?;
        }
        let lock = open_own(&lock_path(&self.socket), OFlags::CREATE | OFlags::RDWR)?;
        lock.lock()?;
        Ok(lock)
    }

    /// Fails if a daemon with a workspace has used the socket. Jobs that were meant for it must not
    /// run as the launcher's user while it is down, nor keep it from starting again.
    pub fn ensure_unreserved(&self, lock: &File) -> anyhow::Result<()> {
        ensure!(
            lock.metadata()?.len() == 0,
            "the daemon that serves {:?} is not running; to start a job daemon there instead, remove {:?}",
            self.socket,
            lock_path(&self.socket)
        );
        Ok(())
    }

    /// Makes `directory`, and those above it up to the root, the user's alone.
    pub fn make_private(&self, directory: &Path) -> anyhow::Result<()> {
        if let Some(parent) = directory.parent().filter(|_| directory != self.root) {
            self.make_private(parent)?;
        }
        let created = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        created.with_context(|| format!("cannot create {directory:?}"))?;
        Ok(open_own(directory, OFlags::DIRECTORY)?
            .set_permissions(Permissions::from_mode(0o700))?)
    }

    /// The token of the last daemon here, or a new one.
    pub fn token(&self) -> anyhow::Result<String> {
        self.make_private(&self.state_dir)?;
        let path = self.state_dir.join("state.json");
        if path.symlink_metadata().is_ok() {
            let state = io::read_to_string(open_own(&path, OFlags::RDONLY)?).unwrap_or_default();
            let state: Value = serde_json::from_str(&state).unwrap_or_default();
            let is_token =
                |text: &&str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric());
            if let Some(token) = state["token"].as_str().filter(is_token) {
                return Ok(token.to_owned());
            }
        }
        new_token()
    }

    /// Needs the lock. The configuration names this process as the daemon.
    pub fn bind(&self, settings: &JobSettings, token: String) -> anyhow::Result<JobSocketConfig> {
        self.remove_dead_socket()?;
        let sse = listen_for_events(settings)?;
        Ok(JobSocketConfig {
            sse_port: sse.local_addr()?.port(),
            sse_listener: Fd::new(sse),
            listener: listen(&self.socket)
                .with_context(|| format!("cannot listen on {:?}", self.socket))?,
            token,
            protocol_version: settings.job_protocol_version.clone(),
            pid: std::process::id(),
            started_at: SystemTime::now(),
            directory: self.directory.clone(),
            max_output_bytes: settings.job_max_output_bytes,
            retention: settings.job_retention_ms,
        })
    }

    pub fn write_state(&self, config: &JobSocketConfig) -> anyhow::Result<()> {
        let state = json!({
            "version": config.protocol_version,
            "name": self.name,
            "pid": config.pid,
            "token": config.token,
            "socket": self.socket.to_string_lossy(),
            "ssePort": config.sse_port,
            "startedAt": config.started_at.duration_since(SystemTime::UNIX_EPOCH)?.as_millis() as u64,
        });
        let draft = self.state_dir.join(format!("state.{}", config.pid));
        let mut file = open_own(&draft, OFlags::CREATE | OFlags::WRONLY | OFlags::TRUNC)?;
        file.write_all(format!("{state:#}\n").as_bytes())
            .with_context(|| format!("cannot write {draft:?}"))?;
        Ok(fs::rename(draft, self.state_dir.join("state.json"))?)
    }

    /// Needs the lock.
    fn remove_dead_socket(&self) -> anyhow::Result<()> {
        if has_dead_socket(&self.socket)? {
            fs::remove_file(&self.socket)
                .with_context(|| format!("cannot remove {:?}", self.socket))?;
        }
        Ok(())
    }
}

/// Fails if anything else is at `socket`.
fn has_dead_socket(socket: &Path) -> anyhow::Result<bool> {
    let Ok(found) = socket.symlink_metadata() else { return Ok(false) };
    ensure_own(socket, found.uid())?;
    ensure!(found.file_type().is_socket(), "{socket:?} exists and is not a socket; remove it");
    ensure!(
        UnixStream::connect(socket).is_err(),
        "another daemon is listening on {socket:?}; stop it"
    );
    Ok(true)
}

fn listen_for_events(settings: &JobSettings) -> anyhow::Result<TcpListener> {
    let bind = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port));
    let (port, strict) = (settings.job_sse_port, settings.job_sse_strict_port);
    let listener = match bind(port) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && !strict => bind(0),
        bound => bound,
    };
    listener.with_context(|| {
        format!("cannot listen for job events (ssePort={port}, sseStrictPort={strict})")
    })
}

/// Fails where [`open`] would, and changes nothing.
pub fn verify(settings: &JobSettings, socket: &Path) -> anyhow::Result<()> {
    let directory = socket.parent().unwrap_or(socket);
    paths::ensure_directory("JOB_SOCKET", directory)?;
    let verify = || {
        address(socket)?;
        ensure_own_or_roots(directory)?;
        ensure_own_if_there(&lock_path(socket))?;
        has_dead_socket(socket)
    };
    verify().with_context(|| format!("JOB_SOCKET={socket:?}"))?;
    listen_for_events(settings).map(drop).context("change JOB_SSE_PORT")
}

fn lock_path(socket: &Path) -> PathBuf {
    socket.with_added_extension("lock")
}

/// Removes the socket when dropped, unless a daemon listens on it by then.
pub struct Tenancy(pub Place);

impl Drop for Tenancy {
    fn drop(&mut self) {
        if self.0.socket.exists() {
            let _ = self.0.lock().and_then(|_lock| self.0.remove_dead_socket());
        }
    }
}

/// For a daemon that also serves a workspace. `None` unless the settings name a socket.
pub fn open(
    settings: &JobSettings,
    directory: PathBuf,
) -> anyhow::Result<Option<(Tenancy, JobSocketConfig)>> {
    if settings.job_socket.is_none() {
        return Ok(None);
    }
    let place = Place::new(settings, directory)?;
    let mut lock = place.lock()?;
    // Anyone can spoil the temporary directory, which must not keep the workspace from starting.
    let token = place
        .token()
        .inspect_err(|error| tracing::warn!("the job token will not be saved: {error:#}"))
        .ok();
    let config = place.bind(settings, token.clone().map_or_else(new_token, Ok)?)?;
    lock.write_all(b"Reserved by JOB_SOCKET.\n")?;
    if token.is_some() {
        place.write_state(&config)?;
    }
    Ok(Some((Tenancy(place), config)))
}

fn new_token() -> anyhow::Result<String> {
    let mut bytes = [0; 24];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(bytes))
}

fn address(path: &Path) -> anyhow::Result<SocketAddrUnix> {
    SocketAddrUnix::new(path).context("a socket's path may have at most 107 bytes")
}

fn listen(path: &Path) -> anyhow::Result<Fd> {
    let address = address(path)?;
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // Before the file exists, since whoever connects can learn the token.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &address)?;
    rustix::net::listen(&socket, -1)?;
    Ok(Fd::new(socket))
}

/// Follows no link, and creates nothing that others can read.
pub fn open_own(path: &Path, flags: OFlags) -> anyhow::Result<File> {
    ensure_own_if_there(path)?;
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK;
    let file = rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR);
    let file = File::from(file.with_context(|| format!("cannot open {path:?}"))?);
    ensure_own(path, file.metadata()?.uid())?;
    Ok(file)
}

fn ensure_own_if_there(path: &Path) -> anyhow::Result<()> {
    let Ok(found) = path.symlink_metadata() else { return Ok(()) };
    ensure_own(path, found.uid())?;
    ensure!(!found.is_symlink(), "refusing {path:?}: it is a symbolic link");
    Ok(())
}

fn ensure_own_or_roots(directory: &Path) -> anyhow::Result<()> {
    let owner = directory.metadata().ok().map(|found| found.uid()).filter(|&uid| uid != 0);
    owner.map_or(Ok(()), |owner| ensure_own(directory, owner))
}

pub fn ensure_own(path: &Path, owner: u32) -> anyhow::Result<()> {
    ensure!(
        owner == geteuid().as_raw(),
        "refusing {path:?}: it belongs to another user (uid {owner}); choose another TMPDIR or socket"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    #[test]
    fn names_its_files_as_daemond_does() {
        let matches = JobSettings::augment_args(Command::new("job")).get_matches_from(["job"]);
        let settings = JobSettings::from_arg_matches(&matches).unwrap();
        let place = Place::new(&settings, "/workspace".into()).unwrap();
        assert!(place.socket.ends_with(".computesdk/seed-sockets/36b4656998dd554d.sock"));
        assert!(place.state_dir.ends_with(".computesdk/seed-daemon/36b4656998dd554d"));
    }
}
