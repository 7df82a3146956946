//! Answers rpcd's calls, each on a thread of its own.

use std::io;
use std::sync::Arc;

use anyhow::{Context, Result};
use ipc::Channel;
use ipc::call::{Call, Responder, refuse};
use ipc::link::Acceptor;
use ipc::workspace::{Error, ErrorKind, Fetch, Push, Request};
use rustix::io::Errno;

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
            let _ = refuse(&call, &Error { kind: ErrorKind::Busy, message, path: None });
            continue;
        }
        let (workspace, running) = (workspace.clone(), running.clone());
        let spawned = std::thread::Builder::new().name("call".into()).spawn(move || {
            if let Err(error) = answer(&workspace, &mut call) {
                let error = to_wire(&error);
                // This fails when the error is that the caller has gone.
                if refuse(&call, &error).is_ok()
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

fn answer(workspace: &Workspace, channel: &mut Channel) -> Result<()> {
    let request = channel.recv()?;
    if let Request::Push(Push { session }) | Request::Fetch(Fetch { session, .. }) = request {
        workspace.sessions.open(session);
    }
    match &request {
        Request::GetWatermarks(call) => {
            if call.settle {
                workspace.transact(|core| workspace.settle(core))?;
            }
            reply(call, workspace.watermarks(), channel)
        }
        Request::HasObjects(call) => {
            reply(call, workspace.has_objects(call.session, &call.hashes)?, channel)
        }
        Request::Push(call) => reply(call, workspace.upload(call.session, channel)?, channel),
        Request::Fetch(call) => workspace.fetch(call, channel),
        Request::FetchObjects(call) => {
            reply(call, (), channel)?;
            workspace.fetch_objects(call.session, &call.hashes, channel)
        }
        Request::ReadEntry(call) => {
            let path = &call.path;
            let invalid = |cause| {
                refusal(ErrorKind::Invalid, format!("bad path {path:?}: {cause}"), Some(path))
            };
            let inside = match workspace.mount_point.locate(path).map_err(invalid)? {
                Place::Inside(inside) => Some(inside),
                Place::Enclosing if workspace.mount_point.is(path) => Some(String::new()),
                Place::Enclosing | Place::Outside => None,
            };
            let entry = inside.map(|path| workspace.read_entry(&path)).transpose()?.flatten();
            reply(call, entry, channel)
        }
        Request::EndSession(call) => {
            workspace.sessions.end(call.session);
            workspace.files.holds.release_session(call.session);
            reply(call, (), channel)
        }
        Request::ReleaseObjects(call) => {
            let hashes: std::collections::HashSet<_> = call.hashes.iter().collect();
            workspace.files.holds.release(call.session, |hash, _| hashes.contains(hash));
            reply(call, (), channel)
        }
        Request::GetStats(call) => reply(call, workspace.stats()?, channel),
        Request::MakeCheckpoint(call) => reply(call, workspace.checkpoint()?, channel),
        Request::ReadFile(call) => on_file("read", &call.path, |path| {
            workspace.read_file(path, call.range, Responder::to(call, channel))
        }),
        Request::ListDirectory(call) => on_file("list", &call.path, |path| {
            workspace.list_directory(path, Responder::to(call, channel))
        }),
        Request::Write(call) => on_file("write", &call.path, |path| {
            let info = workspace.write(path, call, &mut Responder::to(call, channel))?;
            reply(call, info, channel)
        }),
        Request::Remove(call) => on_file("remove", &call.path, |path| {
            reply(call, workspace.remove(path, call)?, channel)
        }),
        Request::Watch(call) => workspace.watch(call.after, Responder::to(call, channel)),
    }
}

fn reply<C: Call>(call: &C, reply: C::Reply, channel: &mut Channel) -> Result<()> {
    Responder::to(call, channel).reply(&reply)?;
    Ok(())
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
