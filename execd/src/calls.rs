//! Routes a call: to a new job, to the keeper of a running one, or to the log of an ended one.

use std::io;
use std::time::Duration;

use ipc::config::ExecdConfig;
use ipc::jobs::{Error, Info, Reply, Request, StdinState};
use ipc::{Channel, Fd};
use serde::{Deserialize, Serialize};

use crate::followers::{Followers, Wanted};
use crate::job;
use crate::keeper::Keeper;
use crate::registry::{Entry, Registry};

/// How one keeper gives a call to another. The receiver answers `()` before it acts, so a call
/// that got no answer can be routed again.
#[derive(Serialize, Deserialize)]
pub struct Handover {
    pub caller: Fd,
    pub request: Request,
}

/// An error means that this keeper can no longer look after its job.
pub fn serve(keeper: &Keeper<'_>, mut call: Channel) -> io::Result<()> {
    match call.recv() {
        Ok(Request::Start(spec)) => return job::run(keeper, *spec, call),
        Ok(Request::List) => drop(list(&keeper.registry, &call)),
        Ok(request) => route(&keeper.registry, request, call),
        Err(error) => tracing::debug!("a call came without its request: {error}"),
    }
    Ok(())
}

/// When jobs have used up the process limit, killing them must still work.
pub fn serve_without_keeper(config: &ExecdConfig, fork_error: &io::Error) {
    let Ok(mut call) = config.calls.accept() else { return };
    let _ = call.socket().set_read_timeout(Some(Duration::from_secs(1)));
    match (call.recv(), Registry::open()) {
        (Ok(request @ (Request::Signal { .. } | Request::Dispose { .. })), Ok(registry)) => {
            route(&registry, request, call)
        }
        (Ok(Request::List) | Err(_), _) => {}
        _ => refuse(&call, Error::Failed(format!("cannot create a process: {fork_error}"))),
    }
}

/// A caller that has left needs no answer.
pub fn answer<T: Serialize>(call: &Channel, reply: Reply<T>) {
    let _ = call.send(&reply);
}

/// An error is encoded alike whatever a success would have held.
pub fn refuse(call: &Channel, error: Error) {
    answer::<()>(call, Err(error));
}

fn list(registry: &Registry, call: &Channel) -> io::Result<()> {
    for entry in registry.entries()? {
        call.send(&Some(entry?.info))?;
    }
    call.send(&None::<Info>)
}

fn route(registry: &Registry, request: Request, call: Channel) {
    let id = match &request {
        Request::Follow { id, .. }
        | Request::Read { id, .. }
        | Request::Inspect { id }
        | Request::Signal { id, .. }
        | Request::Write { id, .. }
        | Request::CloseStdin { id }
        | Request::Resize { id, .. }
        | Request::Dispose { id } => id.clone(),
        Request::Start(_) | Request::List => return,
    };
    let failure = match locate(registry, &id, &request, &call) {
        Ok(Location::HandedOver) => return,
        Ok(Location::Ended(entry)) => return serve_ended(registry, *entry, request, call),
        Ok(Location::Nowhere) if matches!(request, Request::Dispose { .. }) => {
            return answer(&call, Ok(()));
        }
        Ok(Location::Nowhere) => Error::Unknown,
        Err(error) => Error::Failed(format!("cannot reach the job: {error}")),
    };
    refuse(&call, failure);
}

enum Location {
    HandedOver,
    Ended(Box<Entry>),
    Nowhere,
}

fn locate(
    registry: &Registry,
    id: &str,
    request: &Request,
    call: &Channel,
) -> io::Result<Location> {
    let hand_over = || {
        let mut keeper = Channel::new(registry.dial(id)?);
        keeper.send(&Handover {
            caller: Fd::new(call.socket().try_clone()?),
            request: request.clone(),
        })?;
        keeper.recv::<()>()
    };
    // A keeper may end between being found and being reached.
    let mut attempts = 0;
    loop {
        let (running, entry) = registry.find(id)?;
        if running {
            match hand_over() {
                Ok(()) => return Ok(Location::HandedOver),
                Err(error) if attempts == 10 => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis((1 << attempts) - 1)),
            }
            attempts += 1;
            continue;
        }
        let Some(entry) = entry else { return Ok(Location::Nowhere) };
        let reaches_leftovers = matches!(request, Request::Signal { after_end: true, .. });
        return Ok(match reaches_leftovers && hand_over().is_ok() {
            true => Location::HandedOver,
            false => Location::Ended(Box::new(entry)),
        });
    }
}

fn serve_ended(registry: &Registry, entry: Entry, request: Request, call: Channel) {
    let wanted = match request {
        Request::Follow { from, .. } => Wanted::From(from),
        Request::Read { .. } => Wanted::Snapshot,
        Request::Inspect { .. } => return answer(&call, Ok(entry.info)),
        Request::Signal { .. } => return answer(&call, Ok(())),
        Request::Dispose { id } => return answer(&call, dispose(registry, &id, &entry.log)),
        Request::CloseStdin { .. } if entry.info.stdin == StdinState::Closed => {
            return answer(&call, Ok(()));
        }
        _ => return refuse(&call, Error::Ended),
    };
    // The socket blocks, so one pass sends everything.
    let mut followers = Followers::default();
    followers.add(call, wanted, &entry.log, &entry.info);
    followers.advance(&entry.log, &entry.info);
}

pub fn dispose(registry: &Registry, id: &str, log: &crate::log::Log) -> Reply<()> {
    registry
        .forget(id, log)
        .map_err(|error| Error::Failed(format!("cannot remove the log: {error}")))
}
