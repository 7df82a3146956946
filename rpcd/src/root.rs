//! The root object of every RPC session: `sync` and `shell`.

use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::rpc::{Method, Root};
use crate::{shell, sync};

pub const ROOT: Root = Root { exists, method };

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
