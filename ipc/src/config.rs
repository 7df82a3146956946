//! What the supervisor hands each worker when it starts it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::codec::Fd;
use crate::jobs::Limits;
use crate::link::{Acceptor, Dialer};
use crate::role::Role;

/// The newest `user_version` of the index that mountd reads.
pub const INDEX_FORMAT: i64 = 2;
/// The size of [`FuseConnection::memory`]. Its pages are allocated as they are touched.
pub const NODE_TABLE_BYTES: u64 = 4 << 30;

#[derive(Serialize, Deserialize)]
pub enum Config {
    Mountd(MountdConfig),
    Execd(ExecdConfig),
    Rpcd(RpcdConfig),
    /// The rpcd of a daemon that serves nothing but the job socket.
    JobRpcd {
        socket: JobSocketConfig,
        execd: Dialer,
    },
}

impl Config {
    pub fn role(&self) -> Role {
        match self {
            Self::Mountd(_) => Role::Mountd,
            Self::Execd(_) => Role::Execd,
            Self::Rpcd(_) | Self::JobRpcd { .. } => Role::Rpcd,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backend {
    Fuse,
    Shim,
    None,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MountdConfig {
    /// The directory that holds the files, opened for reading before anything was mounted on it.
    pub tree: Fd,
    /// Normalised; the prefix of paths on the wire.
    pub mount_point: String,
    pub backend: Backend,
    /// Present with [`Backend::Fuse`].
    pub fuse: Option<FuseConnection>,
    /// Where to report each [`Burst`](crate::burst::Burst).
    pub bursts: Option<Fd>,
    /// A new, non-blocking inotify instance that counts against mountd's own uid. One that mountd
    /// made would share the workspace user's limits with commands. `None` if it has no own uid.
    pub inotify: Option<Fd>,
    /// The tree is a volume, so others may write to it beneath the mount.
    pub shared_volume: bool,
    /// A directory that mountd enters by a group which commands lack.
    pub state_dir: PathBuf,
    pub index_path: PathBuf,
    /// The index lasts only as long as the daemon.
    pub discard_index: bool,
    /// False when this mountd replaces one that died.
    pub first_start: bool,
    pub workspace_user: User,
    /// `None` leaves it to mountd.
    pub snapshot_max_bytes: Option<u64>,
    /// Normalised patterns.
    pub ignore: Vec<String>,
    /// Changes when the secret does, and does not reveal it.
    pub host_tag: String,
    /// How long the supervisor waits for the answer to a ping.
    pub heartbeat_timeout: Duration,
    pub calls: Acceptor,
    pub witness: Dialer,
    /// For the calls about undoable jobs. `None` unless commands run in the workspace.
    pub runs: Option<Acceptor>,
}

/// What lets a mount outlive mountd. The supervisor makes these once and never looks inside.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FuseConnection {
    /// Blocking.
    pub device: Fd,
    /// The same connection, with a list of unanswered requests of its own.
    pub clone_of_device: Fd,
    /// The kernel's first request, read from `device` and not answered.
    pub init_request: Vec<u8>,
    /// A memfd, empty at first, for the node table.
    pub memory: Fd,
    /// A [`packet_pair`](crate::link::packet_pair) whose queue keeps unlinked files open.
    pub parking: (Fd, Fd),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExecdConfig {
    pub default_cwd: PathBuf,
    pub shell: PathBuf,
    /// What every job gets, complete with `HOME`, `USER` and the `COMPUTER_VAR_*` values.
    pub env: Vec<(OsString, OsString)>,
    /// The rest of the daemon's environment, less its secrets, for jobs that ask for all of it.
    pub other_env: Vec<(OsString, OsString)>,
    pub log_max_bytes: u64,
    /// For the logs of all jobs together. `None` leaves it to execd.
    pub log_total_bytes: Option<u64>,
    /// Whether arguments and shell source, which may hold secrets, go into the daemon's log.
    pub log_commands: bool,
    /// From SIGTERM to SIGKILL, for jobs that run when the daemon stops.
    pub stop_grace: Duration,
    /// For a job that sets no timeout.
    pub default_timeout: Option<Duration>,
    /// How long an ended job is kept, unless it has a retention of its own.
    pub retention: Duration,
    /// For job logs and keepers' sockets: open only to execd's real uid and gid. The supervisor
    /// empties it when the daemon starts, and not when execd does.
    pub jobs_dir: PathBuf,
    /// A [`packet_pair`](crate::link::packet_pair) whose queue keeps jobs while the disk is full.
    pub shelf: (Fd, Fd),
    /// The read end of a pipe whose write end only the supervisor holds, and closes as the first
    /// step of stopping. Keepers then end their jobs, see `stop_grace`. `None` lets jobs live on.
    pub lifeline: Option<Fd>,
    /// The soft `RLIMIT_NOFILE` that the daemon was started with.
    pub open_files: u64,
    pub default_limits: Limits,
    pub cgroups: Cgroups,
    pub mount_point: PathBuf,
    pub calls: Acceptor,
    /// `None` without a mountd.
    pub witness: Option<Acceptor>,
    /// For undoable jobs. `None` unless commands run in a workspace.
    pub mountd: Option<Dialer>,
    /// Whether a job is undoable if it does not say.
    pub undoable: bool,
}

pub const CONTROLLERS: [&str; 3] = ["memory", "pids", "cpu"];
/// For each of [`CONTROLLERS`], the cgroup in which execd may create one for a job, or why there is none.
pub type Cgroups = [Result<CgroupPath, String>; 3];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupPath {
    pub path: PathBuf,
    pub is_v1: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RpcdConfig {
    /// A listening TCP socket.
    pub listener: Fd,
    pub secret: Option<String>,
    /// Without a secret: the only users whose sockets get past `/health`. `None` admits anyone.
    pub trusted_uids: Option<Vec<u32>>,
    pub mount_point: String,
    pub backend: Backend,
    /// Why `auto` chose the shim.
    pub fallback_reason: Option<String>,
    /// Normalised patterns.
    pub ignore: Vec<String>,
    /// `None` for an index that is discarded at exit.
    pub index_path: Option<PathBuf>,
    pub mountd: Dialer,
    pub execd: Dialer,
    pub job_socket: Option<JobSocketConfig>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct JobSocketConfig {
    /// A listening TCP socket. It closes first, so the port is free once `listener` refuses.
    pub sse_listener: Fd,
    pub sse_port: u16,
    /// A listening Unix socket.
    pub listener: Fd,
    pub token: String,
    pub protocol_version: String,
    /// The supervisor's.
    pub pid: u32,
    pub started_at: SystemTime,
    /// What a relative `cwd` starts from.
    pub directory: PathBuf,
    pub max_output_bytes: u64,
    pub retention: Duration,
}
