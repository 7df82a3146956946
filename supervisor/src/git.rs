//! Git refuses a repository whose top directory is another user's. That is the case on a new volume
//! when the daemon is not root, and so cannot take the directory over.

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use crate::environment::Variables;

/// Has git trust `workspace` in commands alone: for root, what they leave there must stay foreign.
/// Call it as the workspace user. `home` is theirs only if the daemon has made it.
pub fn trust(workspace: &Path, variables: &mut Variables, home: Option<&Path>) {
    const NAME: &str = "GIT_CONFIG_PARAMETERS";
    let path = workspace.as_os_str().as_encoded_bytes();
    if variables.iter().all(|(name, _)| name != NAME) {
        let value = [b"'safe.directory=", &*escape(path, &[(b'\'', r"'\''")]), b"'"].concat();
        variables.push((NAME.into(), OsString::from_vec(value)));
    }
    // libgit2, and git before 2.38, take this setting only from a file.
    if let Some(Ok(mut file)) = home.map(|home| File::create_new(home.join(".gitconfig"))) {
        let value = escape(path, &[(b'\\', r"\\"), (b'"', r#"\""#), (b'\n', r"\n")]);
        let _ = file.write_all(&[b"[safe]\n\tdirectory = \"", &*value, b"\"\n"].concat());
    }
}

fn escape(text: &[u8], escapes: &[(u8, &'static str)]) -> Vec<u8> {
    let escaped = |byte| {
        let found = escapes.iter().find(|(special, _)| special == byte);
        found.map_or(std::slice::from_ref(byte), |(_, escape)| escape.as_bytes())
    };
    text.iter().flat_map(escaped).copied().collect()
}
