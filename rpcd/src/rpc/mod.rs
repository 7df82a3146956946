//! Runs a Cap'n Web session on a WebSocket, with `sync` and `shell` on its root object.

mod peer;
mod roster;
mod socket;

use futures_util::future::BoxFuture;
pub use peer::{Peer, Writer};
pub use roster::Roster;
pub use socket::{Socket, close, close_patiently, open, serve};

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::{shell, sync};

type Method = fn(&Peer, Value) -> BoxFuture<'_, Result<Value, Error>>;

fn method(path: &[String]) -> Option<Method> {
    /// With a name for an argument that is not an object of options.
    macro_rules! call {
        ($function:path) => {
            |peer, value| Box::pin(async move { $function(peer, options(value)?).await })
        };
        ($function:path, $name:literal) => {
            |peer, value| Box::pin(async move { $function(peer, <_>::named($name, value)?).await })
        };
    }
    let [object, name] = path else { return None };
    Some(match (object.as_str(), name.as_str()) {
        ("sync", "watermarks") => call!(sync::watermarks),
        ("sync", "hasObjects") => call!(sync::has_objects, "hashes"),
        ("sync", "pushObjects") => call!(sync::push_objects, "objects"),
        ("sync", "push") => call!(sync::push),
        ("sync", "fetchChanges") => call!(sync::fetch_changes),
        ("sync", "fetchObjects") => call!(sync::fetch_objects, "hashes"),
        ("sync", "readEntry") => call!(sync::read_entry, "path"),
        ("sync", "fetchChangePack") => call!(sync::fetch_change_pack),
        ("sync", "applyChangePack") => call!(sync::apply_change_pack),
        ("shell", "exec") => call!(shell::exec),
        ("shell", "getExec") => call!(shell::get_exec),
        ("shell", "killExec") => call!(shell::kill_exec),
        ("shell", "disposeExec") => call!(shell::dispose_exec),
        _ => return None,
    })
}

fn options(value: Value) -> Result<Fields, Error> {
    Option::named("options", value).map(Option::unwrap_or_default)
}

fn exists(path: &[String]) -> bool {
    match path {
        [] => true,
        [object] => matches!(object.as_str(), "sync" | "shell"),
        _ => method(path).is_some(),
    }
}

async fn dispatch(peer: &Peer, path: &[String], argument: Value) -> Result<Value, Error> {
    method(path).ok_or_else(|| Error::not_a_function(path))?(peer, argument).await
}

/// The exec that a call is about, if it names one.
fn exec_id(path: &[String], argument: &Value) -> Option<String> {
    let Value::Object(members) = argument else { return None };
    match members.iter().rfind(|(key, _)| key == "id") {
        Some((_, Value::String(id))) if path.first()? == "shell" => Some(id.clone()),
        _ => None,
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
