//! The bearer secret, which is never a flag because anyone can read a command line.

use std::env::{self, VarError};
use std::ffi::CStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use rustix::fs::{Access, Mode};

use crate::paths;
use crate::users::Users;

const MAX_BYTES: usize = 4096;

/// From `RPC_CLIENT_SECRET` or from `file`, for the daemon and its clients alike.
pub fn load(file: Option<&Path>) -> anyhow::Result<Option<String>> {
    let variable = match env::var("RPC_CLIENT_SECRET") {
        Ok(text) => clean(&text).context("RPC_CLIENT_SECRET")?,
        Err(VarError::NotPresent) => None,
        Err(VarError::NotUnicode(_)) => bail!("RPC_CLIENT_SECRET is not UTF-8 text"),
    };
    let Some(file) = file else { return Ok(variable) };
    ensure!(variable.is_none(), "set RPC_CLIENT_SECRET or RPC_CLIENT_SECRET_FILE, not both");
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|file| file.take(2 * MAX_BYTES as u64).read_to_end(&mut bytes))
        .map_err(|error| paths::refusal("RPC_CLIENT_SECRET_FILE", file, &error))?;
    let text = String::from_utf8(bytes).context("it is not UTF-8 text; save it as UTF-8");
    let secret = text.and_then(|text| clean(&text)?.context("the file is empty"));
    secret.map(Some).with_context(|| format!("RPC_CLIENT_SECRET_FILE={file:?}"))
}

/// Refuses a secret file that commands could read, or replace before the next start.
pub(crate) fn ensure_private(file: &Path, users: &Users) -> anyhow::Result<()> {
    let Some(user) = users.of_commands() else { return Ok(()) };
    let may = |path: &Path, access| users.workspace_access(path, access).is_ok();
    let controlled = |path: &Path| {
        path.metadata().is_ok_and(|found| {
            let is_sticky = found.is_dir() && found.mode() & Mode::SVTX.bits() != 0;
            found.uid() == user.uid || (!is_sticky && may(path, Access::WRITE_OK))
        })
    };
    ensure!(
        !may(file, Access::READ_OK) && !controlled(file),
        "RPC_CLIENT_SECRET_FILE={file:?}: commands could read it or change it; \
         give it to root with mode 0600"
    );
    let real = paths::resolve(file);
    if let Some(directory) = file.ancestors().chain(real.ancestors()).find(|path| controlled(path))
    {
        bail!(
            "RPC_CLIENT_SECRET_FILE={file:?}: commands could replace it; \
             move it out of {directory:?}"
        );
    }
    Ok(())
}

/// gVisor lets any user read `/proc/PID/environ`.
pub(crate) fn ensure_variable_is_private(users: &Users) -> anyhow::Result<()> {
    let is_open = || Path::new("/proc/self/environ").metadata().is_ok_and(|it| it.mode() & 4 != 0);
    ensure!(
        !(users.commands_confined() && is_open()),
        "commands can read the environment of every process here, so of any beside the daemon that \
         has RPC_CLIENT_SECRET, such as a health check; use RPC_CLIENT_SECRET_FILE"
    );
    Ok(())
}

/// Moves this process's variables out of what `/proc/PID/environ` shows.
/// Must be called while the process has one thread.
#[allow(unsafe_code)]
pub(crate) fn hide_environment() {
    // SAFETY: `environ` is a null-terminated array of writable strings, which nothing else is using.
    unsafe {
        let mut entry = nix::libc::environ;
        while let Some(shown) = entry.as_mut().filter(|shown| !shown.is_null()) {
            let copy = CStr::from_ptr(*shown).to_owned();
            shown.write_bytes(0, copy.count_bytes());
            *shown = copy.into_raw();
            entry = entry.add(1);
        }
    }
}

fn clean(text: &str) -> anyhow::Result<Option<String>> {
    let secret = text.trim_start_matches('\u{feff}').trim();
    ensure!(secret.len() <= MAX_BYTES, "the secret is longer than {MAX_BYTES} bytes");
    ensure!(!secret.contains(char::is_control), "the secret must be one line of text");
    Ok((!secret.is_empty()).then(|| secret.to_owned()))
}
