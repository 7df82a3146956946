//! What each worker is started with.

use std::ffi::OsString;
use std::path::PathBuf;

use ipc::config::Config;
use ipc::confine::Confinement;
use ipc::log::Level;
use ipc::worker::Role;

use crate::log::Levels;
use crate::users::Users;

/// For the dial-back: name resolution, its libraries, and certificates.
const RPCD_READS: [&str; 10] = [
    "/etc",
    "/etc/resolv.conf",
    "/run/systemd/resolve",
    "/lib",
    "/lib64",
    "/usr/lib",
    "/usr/lib64",
    "/usr/share/ca-certificates",
    "/usr/local/share/ca-certificates",
    "/var/lib/ca-certificates",
];
/// SQLite reads these, and so does the `getrandom` crate in a static binary.
const RANDOM_DEVICES: [&str; 2] = ["/dev/random", "/dev/urandom"];
pub const CERTIFICATE_VARIABLES: [&str; 2] = ["SSL_CERT_FILE", "SSL_CERT_DIR"];

/// All that it takes to start a worker. None of it ever comes from a worker.
pub struct Spec {
    pub config: Config,
    pub confinement: Confinement,
    pub log_level: Level,
    pub env: Vec<(OsString, OsString)>,
}

impl Spec {
    /// With what a worker of this kind always gets.
    pub fn new(config: Config, users: &Users, levels: &Levels) -> Self {
        let role = config.role();
        let certificates = CERTIFICATE_VARIABLES.into_iter().filter(|_| role == Role::Rpcd);
        let env: Vec<_> = certificates
            .filter_map(|name| {
                Some((name.into(), std::env::var_os(name).filter(|v| !v.is_empty())?))
            })
            .collect();
        let mut confinement = confinement(role, users);
        confinement.readable.extend(env.iter().flat_map(|(_, paths)| std::env::split_paths(paths)));
        Self { config, confinement, log_level: levels.of(role.name()), env }
    }

    pub fn role(&self) -> Role {
        self.config.role()
    }

    pub fn serves_fuse(&self) -> bool {
        matches!(&self.config, Config::Mountd(config) if config.fuse.is_some())
    }
}

pub fn confinement(role: Role, users: &Users) -> Confinement {
    let own: &[&str] = match role {
        Role::Mountd => &["/proc/self"],
        Role::Execd => &[],
        Role::Rpcd => &RPCD_READS,
    };
    let readable = own.iter().chain(&RANDOM_DEVICES).map(PathBuf::from).collect();
    Confinement { identity: users.identity(role), readable, ..Default::default() }
}
