//! Serves the calls about jobs that exist: from their records, or by handing them to their keepers.

use std::io;
use std::time::Duration;

use ipc::Channel;
use ipc::call::Responder;
use ipc::jobs::{
    BorrowStdin, CloseStdin, Count, Dispose, Error, Follow, Info, Inspect, List, Read, Reply,
    Request, Resize, Signal, StdinState, Write,
};
use ipc::ports::{ConnectPort, ListPorts};

use crate::followers::{Followers, Wanted};
use crate::ports;
use crate::record::Record;
use crate::registry::{Found, Registry};
use crate::reply::{answer, refuse};

/// With pauses that double from a millisecond.
const MAX_ATTEMPTS: u32 = 11;

/// `request` is not a start.
pub fn serve(registry: &Registry<'_>, request: Request, mut call: Channel) {
    let id = match &request {
        Request::Start(_) => return,
        Request::List(_) => {
            return list(registry, &mut call).unwrap_or_else(|error| refuse(&call, failed(error)));
        }
        Request::Count(_) => return answer::<Count>(&call, registry.figures().map_err(failed)),
        Request::ListPorts(wanted) => {
            let unread = |error| Error::Failed(format!("cannot list the ports: {error}"));
            return answer::<ListPorts>(&call, ports::list(registry, wanted).map_err(unread));
        }
        Request::ConnectPort(ConnectPort { port }) => {
            return answer::<ConnectPort>(&call, Ok(ports::connect(*port)));
        }
        Request::Inspect(Inspect { id }) => {
            let info = inspect(registry, id).map_err(failed);
            return answer::<Inspect>(&call, info.and_then(|info| info.ok_or(Error::Unknown)));
        }
        Request::Follow(Follow { id, .. })
        | Request::Read(Read { id, .. })
        | Request::Signal(Signal { id, .. })
        | Request::Write(Write { id, .. })
        | Request::BorrowStdin(BorrowStdin { id })
        | Request::CloseStdin(CloseStdin { id })
        | Request::Resize(Resize { id, .. })
        | Request::Dispose(Dispose { id, .. }) => id,
    };
    let concerns_leftovers = matches!(
        request,
        Request::Signal(_) | Request::Dispose(Dispose { spare_leftovers: false, .. })
    );
    let unserved = with_job(registry, id, |(record, keeper)| {
        match keeper.filter(|_| record.header.exit.is_none() || concerns_leftovers) {
            Some(keeper) => keeper.hand_over(&request, &call).map(|()| None),
            None => Ok(Some(record)),
        }
    });
    match unserved {
        Ok(Some(None)) => {}
        Ok(Some(Some(record))) => serve_ended(registry, record, request, call),
        Ok(None) if matches!(request, Request::Dispose(_)) => answer::<Dispose>(&call, Ok(())),
        Ok(None) => refuse(&call, Error::Unknown),
        Err(error) => refuse(&call, failed(error)),
    }
}

pub fn forget(registry: &Registry<'_>, record: &mut Record) -> Reply<()> {
    registry
        .forget(record)
        .map_err(|error| Error::Failed(format!("cannot forget the job: {error}")))
}

/// Tries `work` until it succeeds, since a keeper may end between being found and being reached.
fn with_job<T>(
    registry: &Registry<'_>,
    id: &str,
    work: impl Fn(Found) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let mut attempts = 0;
    loop {
        attempts += 1;
        match registry.find(id)?.map(&work).transpose() {
            Err(error) if attempts < MAX_ATTEMPTS && error.kind() != io::ErrorKind::WouldBlock => {
                std::thread::sleep(Duration::from_millis((1 << (attempts - 1)) - 1));
            }
            outcome => return outcome,
        }
    }
}

fn inspect(registry: &Registry<'_>, id: &str) -> io::Result<Option<Info>> {
    with_job(registry, id, |found| describe(&found))
}

fn describe((record, keeper): &Found) -> io::Result<Info> {
    let keeper = keeper.as_ref().filter(|_| record.header.exit.is_some());
    let leftovers = keeper.map_or(Ok(Vec::new()), |keeper| keeper.leftovers())?;
    Ok(Info { leftovers, ..record.info() })
}

fn list(registry: &Registry<'_>, call: &mut Channel) -> io::Result<()> {
    let items = Responder::to(&List, call).reply(&())?;
    for found in registry.all()? {
        let found = found?;
        let info = describe(&found).map(Some).or_else(|_| inspect(registry, &found.0.header.id))?;
        if info.is_some() {
            items.send(&info)?;
        }
    }
    items.send(&None)
}

fn serve_ended(registry: &Registry<'_>, mut record: Record, request: Request, call: Channel) {
    let wanted = match request {
        Request::Follow(Follow { from, .. }) => Wanted::From(from),
        Request::Read(Read { selection, .. }) => Wanted::Snapshot(selection),
        Request::Dispose(_) => return answer::<Dispose>(&call, forget(registry, &mut record)),
        Request::CloseStdin(_) if record.header.stdin == StdinState::Closed => {
            return answer::<CloseStdin>(&call, Ok(()));
        }
        _ => return refuse(&call, Error::Ended),
    };
    // The socket blocks, so one pass sends everything.
    let mut followers = Followers::default();
    followers.add(call, wanted, &record);
    followers.advance(&record);
}

fn failed(error: io::Error) -> Error {
    Error::Failed(format!("cannot reach the job: {error}"))
}
