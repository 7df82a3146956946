//! Runs a Cap'n Web session on a WebSocket, with `sync` and `shell` on its root object.

mod peer;
mod socket;

pub use peer::{Peer, Writer};
pub use socket::{Socket, close, open, serve};

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::{shell, sync};

const SYNC_METHODS: [&str; 9] = [
    "watermarks",
    "hasObjects",
    "pushObjects",
    "push",
    "fetchChanges",
    "fetchObjects",
    "readEntry",
    "fetchChangePack",
    "applyChangePack",
];
const SHELL_METHODS: [&str; 4] = ["exec", "getExec", "killExec", "disposeExec"];

fn exists(path: &[String]) -> bool {
    let methods: &[&str] = match path.first().map(String::as_str) {
        None => return true,
        Some("sync") => &SYNC_METHODS,
        Some("shell") => &SHELL_METHODS,
        Some(_) => return false,
    };
    path.len() == 1 || path.len() == 2 && methods.contains(&path[1].as_str())
}

async fn dispatch(peer: &Peer, path: &[String], argument: Value) -> Result<Value, Error> {
    let [object, method] = path else { return Err(Error::not_a_function(path)) };
    let options = |value| Option::<Fields>::named("options", value).map(Option::unwrap_or_default);
    match (object.as_str(), method.as_str()) {
        ("sync", "watermarks") => sync::watermarks(peer, options(argument)?).await,
        ("sync", "hasObjects") => sync::has_objects(peer, Vec::named("hashes", argument)?).await,
        ("sync", "pushObjects") => sync::push_objects(peer, argument).await,
        ("sync", "push") => sync::push(peer, options(argument)?).await,
        ("sync", "fetchChanges") => sync::fetch_changes(peer, options(argument)?).await,
        ("sync", "fetchObjects") => Ok(sync::fetch_objects(peer, Vec::named("hashes", argument)?)),
        ("sync", "readEntry") => sync::read_entry(peer, String::named("path", argument)?).await,
        ("sync", "fetchChangePack") => sync::fetch_change_pack(peer, options(argument)?).await,
        ("sync", "applyChangePack") => sync::apply_change_pack(peer, options(argument)?).await,
        ("shell", "exec") => shell::exec(peer, options(argument)?).await,
        ("shell", "getExec") => shell::get_exec(peer, options(argument)?).await,
        ("shell", "killExec") => shell::kill_exec(peer, options(argument)?).await,
        ("shell", "disposeExec") => shell::dispose_exec(peer, options(argument)?).await,
        _ => Err(Error::not_a_function(path)),
    }
}

/// The host takes an error whose message holds one of these for a dead connection.
const TRANSPORT_PHRASES: [&str; 11] = [
    "connection refused",
    "econnrefused",
    "econnreset",
    "network is unreachable",
    "socket hang up",
    "websocket closed",
    "websocket is not open",
    "container exited",
    "rpc was canceled",
    "rpc session was shut down",
    "rpc stub after it has been disposed",
];

/// A path or an id may hold such a phrase. An invisible word joiner breaks it up.
fn defuse(mut error: Error) -> Error {
    let lower = error.message.to_ascii_lowercase();
    let found = TRANSPORT_PHRASES.iter().flat_map(|phrase| lower.match_indices(phrase));
    let starts: rustc_hash::FxHashSet<_> = found.map(|(start, _)| start).collect();
    let letters = error.message.char_indices().flat_map(|(at, letter)| {
        std::iter::once(letter).chain(starts.contains(&at).then_some('\u{2060}'))
    });
    error.message = letters.collect();
    error
}
