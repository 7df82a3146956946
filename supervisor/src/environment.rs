//! Which of the daemon's variables commands get.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use rustix::fs::Access;
use rustix::io::Errno;

use crate::paths;
use crate::values::Parsed;

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

// In each list, a final `*` makes a prefix.
#[rustfmt::skip]
const PLAIN: &[&str] = &[
    "PATH", "TMPDIR", "TZ", "LANG", "LANGUAGE", "TERM", "LC_*", "NO_PROXY", "no_proxy",
    "RUSTUP_TOOLCHAIN", "GOTOOLCHAIN", "UV_NATIVE_TLS", "NODE_USE_SYSTEM_CA", "NODE_USE_ENV_PROXY",
];
#[rustfmt::skip]
const PLACES_TO_READ: &[&str] = &[
    // Certificates
    "SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE",
    "PIP_CERT", "GIT_SSL_CAINFO", "GIT_SSL_CAPATH", "CARGO_HTTP_CAINFO", "AWS_CA_BUNDLE", "DENO_CERT",
    "NPM_CONFIG_CAFILE", "npm_config_cafile", "NIX_SSL_CERT_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    // Toolchains
    "RUSTUP_HOME", "JAVA_HOME", "MAVEN_HOME", "GRADLE_HOME", "ANDROID_HOME", "GOROOT", "DOTNET_ROOT",
    "NODE_PATH", "NVM_DIR", "VOLTA_HOME", "PYENV_ROOT", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH",
    "UV_PYTHON_INSTALL_DIR", "RBENV_ROOT", "GEM_HOME", "GEM_PATH", "SDKMAN_DIR", "ASDF_DATA_DIR",
    "PLAYWRIGHT_BROWSERS_PATH", "CUDA_HOME", "PKG_CONFIG_PATH", "LD_LIBRARY_PATH",
];
/// Tools download to these, and without them use the user's home.
const PLACES_TO_WRITE: &[&str] =
    &["CARGO_HOME", "GOPATH", "GRADLE_USER_HOME", "PNPM_HOME", "BUN_INSTALL"];
const PROXIES: &[&str] =
    &["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];
/// The secret, and what the service manager meant for the daemon alone.
const NEVER: &[&str] =
    &["RPC_CLIENT_SECRET*", "CREDENTIALS_DIRECTORY", "NOTIFY_SOCKET", "LISTEN_*", "WATCHDOG_*"];

pub type Variables = Vec<(OsString, OsString)>;

/// `EXEC_ENV_PASS`.
#[derive(Clone, Debug, Default)]
pub struct Passed(Vec<String>);

impl Passed {
    pub fn parse(text: &str) -> Parsed<Self> {
        let items = text.split(|c: char| c == ',' || c == ';' || c.is_whitespace());
        let check = |item: &str| {
            let stem = item.strip_suffix('*').unwrap_or(item);
            if !stem.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err("must be names or prefixes, such as CI,NPM_CONFIG_*; \
                            to give a value, set COMPUTER_VAR_NAME");
            }
            if is_among(NEVER, stem) {
                return Err("may not name the secret, or what systemd gives the daemon");
            }
            Ok(item.to_owned())
        };
        items.filter(|item| !item.is_empty()).map(check).collect::<Parsed<_>>().map(Self)
    }
}

pub struct Environment {
    pub variables: Variables,
    /// Each usual variable that is set and not passed on, with the reason.
    pub withheld: Vec<String>,
}

/// The daemon's variables, less those that no command ever gets.
pub fn without_secrets(secret: Option<&str>) -> Variables {
    let is_secret = |(name, value): &(OsString, OsString)| {
        is_among(NEVER, &name.to_string_lossy())
            || secret.is_some_and(|secret| value.to_string_lossy().trim() == secret)
    };
    let is_given = |name: &OsStr| name.as_encoded_bytes().starts_with(b"COMPUTER_VAR_");
    std::env::vars_os().filter(|variable| is_given(&variable.0) || !is_secret(variable)).collect()
}

/// What every command gets. Must be called as the workspace user.
///
/// Later ones win: the usual variables, prefixes in `passed`, the account's, names in `passed`,
/// and `COMPUTER_VAR_*`.
pub fn of_commands(
    daemons: &Variables,
    passed: &Passed,
    (user_name, home): (&str, &Path),
    mount_point: &Path,
) -> Environment {
    let mut chosen = BTreeMap::<OsString, OsString>::from([
        ("PATH".into(), DEFAULT_PATH.into()),
        ("HOME".into(), home.into()),
        ("USER".into(), user_name.into()),
        ("LOGNAME".into(), user_name.into()),
    ]);
    let (mut given, mut withheld) = (BTreeMap::<OsString, _>::new(), Vec::new());
    for (name, value) in daemons {
        let Some(name) = name.to_str() else { continue };
        if let Some(name) = name.strip_prefix("COMPUTER_VAR_") {
            given.extend((!name.is_empty()).then(|| (name.into(), value.clone())));
            continue;
        }
        let is_passed = match name {
            "HOME" | "USER" | "LOGNAME" => passed.0.iter().any(|item| item == name),
            _ => is_among(&passed.0, name),
        };
        match if is_passed { Some(Ok(())) } else { judge_usual(name, value, mount_point) } {
            Some(Ok(())) => drop(chosen.insert(name.into(), value.clone())),
            Some(Err(reason)) => withheld.push((name, reason)),
            None => {}
        }
    }
    withheld.retain(|(name, _)| !given.contains_key(OsStr::new(name)));
    withheld.sort_unstable();
    chosen.extend(given);
    Environment {
        variables: chosen.into_iter().collect(),
        withheld: withheld.iter().map(|(name, reason)| format!("{name} ({reason})")).collect(),
    }
}

/// `None` unless the variable is a usual one. A place that is closed would break a tool that works without it.
fn judge_usual(name: &str, value: &OsStr, mount_point: &Path) -> Option<Result<(), &'static str>> {
    let all_closed =
        |access| std::env::split_paths(value).all(|p| is_closed(&p, access, mount_point));
    let (is_withheld, reason) = match name {
        _ if value.is_empty() => return None,
        _ if is_among(PLAIN, name) => (false, ""),
        _ if is_among(PROXIES, name) => {
            (value.as_encoded_bytes().contains(&b'@'), "it holds credentials")
        }
        _ if is_among(PLACES_TO_READ, name) => {
            (all_closed(Access::READ_OK), "they cannot read its path")
        }
        _ if is_among(PLACES_TO_WRITE, name) => {
            (all_closed(Access::WRITE_OK), "they cannot write to its path")
        }
        _ => return None,
    };
    Some(if is_withheld { Err(reason) } else { Ok(()) })
}

/// Whether the calling thread is refused `path`. The workspace will be its own, and is not touched.
pub fn is_closed(path: &Path, access: Access, mount_point: &Path) -> bool {
    if !path.is_absolute() || path.starts_with(mount_point) {
        return false;
    }
    let result = match rustix::fs::access(path, access) {
        Err(Errno::NOENT) if access == Access::WRITE_OK => {
            rustix::fs::access(paths::nearest_existing(path), access)
        }
        result => result,
    };
    matches!(result, Err(Errno::ACCESS | Errno::ROFS))
}

fn is_among(list: &[impl AsRef<str>], name: &str) -> bool {
    let matches = |item: &str| item.strip_suffix('*').map_or(item == name, |p| name.starts_with(p));
    list.iter().any(|item| matches(item.as_ref()))
}
