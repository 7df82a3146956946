//! Answers rpcd's calls, each on a thread of its own.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use ipc::Channel;
use ipc::link::Acceptor;
use ipc::workspace::{Error, ErrorKind, Fetch, Reply, Request};
use rustix::io::Errno;
use serde::Serialize;

use crate::file_api::check_path;
use crate::path::Place;
use crate::workspace::Workspace;
use crate::{is_disk_full, refusal};

const MAX_CALLS: usize = 2048;

pub fn serve(workspace: &Arc<Workspace>, calls: &Acceptor) -> io::Result<()> {
    let running = Arc::new(());
    let mut rpcd = None;
    loop {
        let mut call = match calls.accept() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => continue,
            other => other?,
        };
        let caller = rustix::net::sockopt::socket_peercred(&call).ok().map(|caller| caller.pid);
        if std::mem::replace(&mut rpcd, caller).is_some_and(|earlier| Some(earlier) != caller) {
            // An rpcd that dies takes its sessions with it, and cannot say so.
            workspace.sessions.end_all();
            workspace.files.holds.release_all();
        }
        if Arc::strong_count(&running) > MAX_CALLS {
            let message = format!("more than {MAX_CALLS} workspace calls are in progress");
            let _ = call.send(&Reply::<()>::Err(Error {
                kind: ErrorKind::Failed,
                message,
                path: None,
            }));
            continue;
        }
        let (workspace, running) = (workspace.clone(), running.clone());
        let spawned = std::thread::Builder::new().name("call".into()).spawn(move || {
            if let Err(error) = answer(&workspace, &mut call) {
                let error = to_wire(&error);
                // This fails when the error is that the caller has gone.
                if call.send(&Reply::<()>::Err(error.clone())).is_ok()
                    && matches!(error.kind, ErrorKind::Failed | ErrorKind::NoSpace)
                {
                    tracing::warn!("{error}");
                }
            }
            drop(running);
        });
        if let Err(error) = spawned {
            tracing::error!("cannot start a thread for a call: {error}");
        }
    }
}

fn answer(workspace: &Workspace, call: &mut Channel) -> Result<()> {
    let request = call.recv()?;
    if let Request::Upload { session } | Request::Fetch(Fetch { session, .. }) = request {
        workspace.sessions.open(session);
    }
    match request {
        Request::Watermarks { settle } => {
            if settle {
                workspace.transact(|core| workspace.settle(core))?;
            }
            reply(call, workspace.watermarks())
        }
        Request::HasObjects { session, hashes } => {
            reply(call, workspace.has_objects(session, &hashes)?)
        }
        Request::Upload { session } => {
            workspace.upload(session, call).and_then(|pushed| reply(call, pushed))
        }
        Request::Fetch(fetch) => workspace.fetch(&fetch, call),
        Request::FetchObjects { session, hashes } => {
            workspace.fetch_objects(session, &hashes, call)
        }
        Request::ReadEntry { path } => {
            let invalid = |cause| {
                refusal(ErrorKind::Invalid, format!("bad path {path:?}: {cause}"), Some(&path))
            };
            let inside = match workspace.mount_point.locate(&path).map_err(invalid)? {
                Place::Inside(inside) => Some(inside),
                Place::Enclosing if workspace.mount_point.is(&path) => Some(String::new()),
                Place::Enclosing | Place::Outside => None,
            };
            reply(call, inside.map(|path| workspace.read_entry(&path)).transpose()?.flatten())
        }
        Request::EndSession { session } => {
            workspace.sessions.end(session);
            workspace.files.holds.release_session(session);
            reply(call, ())
        }
        Request::ReleaseObjects { session, hashes } => {
            let hashes: std::collections::HashSet<_> = hashes.into_iter().collect();
            workspace.files.holds.release(session, |hash, _| hashes.contains(hash));
            reply(call, ())
        }
        Request::Stats => reply(call, workspace.stats()?),
        Request::Checkpoint => reply(call, workspace.checkpoint()?),
        Request::ReadFile { path, range } => {
            on_file("read", &path, |path| workspace.read_file(path, range, call))
        }
        Request::ListDirectory { path } => {
            on_file("list", &path, |path| workspace.list_directory(path, call))
        }
        Request::Write { path, node, mode, mtime_ms } => on_file("write", &path, |path| {
            workspace.write(path, &node, mode, mtime_ms, call).and_then(|info| reply(call, info))
        }),
        Request::Remove { path, recursive } => {
            on_file("remove", &path, |path| reply(call, workspace.remove(path, recursive)?))
        }
        Request::Watch { after } => workspace.watch(after, call),
    }
}

fn reply<T: Serialize>(call: &Channel, value: T) -> Result<()> {
    Ok(call.send(&Reply::Ok(value))?)
}

fn on_file(verb: &str, given: &str, work: impl FnOnce(&str) -> Result<()>) -> Result<()> {
    let path = check_path(given)?;
    let Err(error) = work(&path) else { return Ok(()) };
    let (kind, cause) = match error.downcast_ref() {
        Some(&Errno::NOENT) => (ErrorKind::NotFound, "no such file or directory"),
        Some(&Errno::ACCESS | &Errno::PERM) => {
            (ErrorKind::Denied, "the workspace user has no right to")
        }
        Some(&Errno::XDEV | &Errno::BUSY) => (ErrorKind::Denied, "it is on another mount"),
        Some(&Errno::NOTDIR | &Errno::LOOP) => (
            ErrorKind::Conflict,
            "a part of the path is not a directory (symlinks are not followed)",
        ),
        Some(&Errno::ISDIR) => (ErrorKind::Conflict, "it is a directory"),
        Some(&Errno::EXIST) => (ErrorKind::Conflict, "it exists and is not a directory"),
        Some(&Errno::NOTEMPTY) => (ErrorKind::Conflict, "the directory is not empty"),
        Some(&Errno::INVAL | &Errno::NAMETOOLONG) => {
            (ErrorKind::Invalid, "a name or symlink target is not allowed")
        }
        _ => return Err(error).with_context(|| format!("cannot {verb} {path:?}")),
    };
    Err(refusal(kind, format!("cannot {verb} {path:?}: {cause}"), Some(&path)))
}

fn to_wire(error: &anyhow::Error) -> Error {
    error.downcast_ref().cloned().unwrap_or_else(|| match is_disk_full(error) {
        true => Error {
            kind: ErrorKind::NoSpace,
            message: format!("ENOSPC, no space left: {error:#}"),
            path: None,
        },
        false => Error { kind: ErrorKind::Failed, message: format!("{error:#}"), path: None },
    })
}
