//! Answers rpcd's calls, each on a thread of its own. No other module touches their channels.

use std::io::{self, BufWriter, Write as _};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipc::call::{Call, Items, Responder, refuse};
use ipc::link::Acceptor;
use ipc::snapshots::{Piece, RunRequest};
use ipc::workspace::{self as wire, Download, ErrorKind, Opened, Request, Watch};
use ipc::{Channel, Fd};
use rustix::event::{PollFd, PollFlags};
use store::objects::Reason;
use store::snapshots::Snapshots;
use store::tree::{descriptor_share, time_from_ms};
use store::{Error, Result, Rev, Store};

use crate::files::{self, Caller, Last, Paths};
use crate::pool;
use crate::snapshots::{self, Diff, write_json};
use crate::sync::fetch::Fetching;
use crate::sync::{Endpoint, push};
use crate::vital::give_up;

const MAX_CALLS: usize = 2048;
const DESCRIPTORS_PER_CALL: usize = 4;
/// A busy command's writes are reported together.
const GATHER_MS: i64 = 50;
const PIECE_BYTES: usize = 128 << 10;
const KEEPER_PATIENCE: Duration = Duration::from_secs(10);

/// Returns once it has begun.
pub fn serve(
    endpoint: Arc<Endpoint>,
    paths: Paths,
    kept: Arc<Snapshots>,
    calls: Acceptor,
) -> io::Result<()> {
    let (running, limit) = (Arc::new(()), MAX_CALLS.min(descriptor_share() / DESCRIPTORS_PER_CALL));
    let (files, mut rpcd) = (endpoint.store.files.clone(), None);
    let accept = move || {
        let (call, came) =
            (accept(&calls).unwrap_or_else(|it| give_up("call", &it)), Instant::now());
        let caller = rustix::net::sockopt::socket_peercred(&call).ok().map(|caller| caller.pid);
        if std::mem::replace(&mut rpcd, caller).is_some_and(|earlier| Some(earlier) != caller) {
            // An rpcd that dies takes its sessions with it, and cannot say so.
            files.objects.release_all();
        }
        (call, came, (Arc::strong_count(&running) <= limit).then(|| running.clone()))
    };
    let calls = std::iter::repeat_with(accept);
    pool::start("call", usize::MAX, calls, move |(mut call, came, place), is_relieved| {
        let busy = |message| Err(wire::Error { kind: ErrorKind::Busy, message, path: None });
        let answered = match place {
            None => busy(format!("{limit} workspace calls are in progress, which is the limit")),
            Some(_) if !is_relieved => busy("no thread can be started for the call".into()),
            Some(_) => answer(&endpoint, &paths, &kept, &mut call, came).map_err(to_wire),
        };
        // Refusing fails when the error is that the caller has gone.
        if let Err(error) = answered
            && refuse(&call, &error).is_ok()
            && matches!(error.kind, ErrorKind::Failed | ErrorKind::NoSpace)
        {
            tracing::warn!("{error}");
        }
    })
}

fn accept(calls: &Acceptor) -> io::Result<Channel> {
    loop {
        match calls.accept() {
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {}
            other => return other,
        }
    }
}

fn answer(
    endpoint: &Endpoint,
    paths: &Paths,
    kept: &Snapshots,
    channel: &mut Channel,
    came: Instant,
) -> Result<()> {
    let store = &*endpoint.store;
    match &channel.recv()? {
        Request::GetWatermarks(call) => {
            call.settle.then(|| endpoint.settle()).transpose()?;
            reply(call, endpoint.watermarks(), channel)
        }
        Request::HasObjects(call) => {
            reply(call, endpoint.has_objects(call.session, &call.hashes)?, channel)
        }
        Request::Push(call) => {
            let mut responder = Responder::to(call, channel);
            let pushed = push::receive(endpoint, call.session, came, || Ok(responder.input()?))?;
            Ok(responder.reply(&pushed).map(drop)?)
        }
        Request::Fetch(call) => {
            let fetching = Fetching::begin(endpoint, call, came)?;
            let mut items = Responder::to(call, channel).reply(&fetching.window)?;
            fetching.stream(|item| Ok(items.send(&item)?))?;
            items.input().iter().for_each(|_| fetching.note_delivered());
            Ok(())
        }
        Request::FetchObjects(call) => {
            let items = Responder::to(call, channel).reply(&())?;
            let send = |objects| Ok(items.send(&Download::Objects(objects))?);
            endpoint.fetch_objects(call.session, &call.hashes, send)?;
            Ok(items.send(&Download::End)?)
        }
        Request::ReadEntry(call) => reply(call, endpoint.read_entry(&call.path)?, channel),
        Request::ReleaseObjects(call) => {
            store.files.objects.release_listed(call.session, &call.hashes, Reason::Uploaded);
            reply(call, (), channel)
        }
        Request::EndSession(call) => {
            store.files.objects.release_session(call.session);
            reply(call, (), channel)
        }
        Request::GetStats(call) => {
            let mut stats = endpoint.stats();
            stats.figures.extend(kept.figures(store).map(|(name, figure)| (name.into(), figure)));
            reply(call, stats, channel)
        }
        Request::TakeSnapshot(call) => {
            let taken = kept.take(store, call.name.as_deref())?;
            tracing::info!(
                snapshot = taken.id,
                name = taken.name,
                caller = call.caller,
                "snapshot taken"
            );
            reply(call, taken, channel)
        }
        Request::ListSnapshots(call) => {
            let list = kept.list(store)?;
            reply_with_text(call, channel, |out| write_json(out, &list))
        }
        Request::DeleteSnapshot(call) => {
            kept.delete(store, &call.snapshot)?;
            tracing::info!(snapshot = call.snapshot, caller = call.caller, "snapshot deleted");
            reply(call, (), channel)
        }
        Request::ReadSnapshotFile(call) => paths.on_text("read", &call.path, |path| {
            let (info, excerpt) = snapshots::read(store, kept, call, path)?;
            excerpt.iter().try_for_each(|excerpt| excerpt.check_start(kept, path))?;
            let (near, far) = excerpt.as_ref().map(|_| UnixStream::pair()).transpose()?.unzip();
            reply(call, Opened { info, content: far.map(Fd::new) }, channel)?;
            excerpt.zip(near).map_or(Ok(()), |(excerpt, near)| excerpt.send_to(kept, path, near))
        }),
        Request::Compare(call) => {
            let diff = Diff::new(store, kept, paths, call)?;
            reply_with_text(call, channel, |out| diff.write(out))
        }
        Request::Restore(call) => {
            let restored = snapshots::restore(store, kept, paths, call)?;
            reply_with_text(call, channel, |out| write_json(out, &restored))
        }
        Request::MakeCheckpoint(call) => reply(call, store.checkpoint()?, channel),
        Request::ReadFile(call) => {
            paths.on("read", &call.path, Last::follow_if(call.follow), |path| {
                let (info, excerpt) = files::read(store, path, call.range)?;
                let (near, far) = excerpt.as_ref().map(|_| UnixStream::pair()).transpose()?.unzip();
                reply(call, Opened { info, content: far.map(Fd::new) }, channel)?;
                excerpt.zip(near).map_or(Ok(()), |(excerpt, near)| excerpt.send_to(near))
            })
        }
        Request::ListDirectory(call) => paths.on("list", &call.path, Last::Follow, |path| {
            let mut listed = files::list(store, path)?;
            let items = Responder::to(call, channel).reply(&())?;
            listed.try_for_each(|item| Ok(items.send(&item?)?))
        }),
        Request::Write(call) => {
            paths.on("write", &call.path, Last::follow_if(call.follow), |path| {
                let mut responder = Responder::to(call, channel);
                let info = files::write(store, path, call, || Ok(responder.input().map(drop)?))?;
                Ok(responder.reply(&info).map(drop)?)
            })
        }
        Request::Remove(call) => paths.on("remove", &call.path, Last::Keep, |path| {
            files::remove(store, path, call).and_then(|()| reply(call, (), channel))
        }),
        Request::ListPage(call) => paths.on("list", &call.path, Last::Follow, |path| {
            reply(call, files::list_page(store, path, call, Caller::new(channel))?, channel)
        }),
        Request::ReadLines(call) => paths.on("read", &call.path, Last::Follow, |path| {
            reply(call, files::read_lines(store, path, call, Caller::new(channel))?, channel)
        }),
        Request::ReplaceText(call) => paths.on("edit", &call.path, Last::Follow, |path| {
            reply(call, files::replace_text(store, path, call)?, channel)
        }),
        Request::Move(call) => {
            let to = paths.on("move to", &call.to, Last::Keep, |to| Ok(to.to_owned()))?;
            paths.on("move", &call.from, Last::Keep, |from| {
                reply(call, files::move_to(store, from, &to, call)?, channel)
            })
        }
        Request::Search(call) => paths.on("search", &call.path, Last::Follow, |path| {
            reply(call, files::search(store, path, call, Caller::new(channel))?, channel)
        }),
        Request::Pack(call) => paths.on("archive", &call.path, Last::Follow, |path| {
            let (packing, (near, far)) = (files::Packing::new(store, path)?, UnixStream::pair()?);
            let items = Responder::to(call, channel).reply(&Fd::new(far))?;
            packing.send_to(near)?;
            Ok(items.send(&wire::Whole)?)
        }),
        Request::Unpack(call) => paths.on("unpack into", &call.path, Last::Follow, |path| {
            let mut responder = Responder::to(call, channel);
            let unpacked = files::unpack(store, path, call, || Ok(responder.input().map(drop)?))?;
            Ok(responder.reply(&unpacked).map(drop)?)
        }),
        Request::Watch(call) => watch(store, call, channel),
    }
}

fn reply<C: Call>(call: &C, reply: C::Reply, channel: &mut Channel) -> Result<()> {
    Ok(Responder::to(call, channel).reply(&reply).map(drop)?)
}

/// Answers keepers, one at a time: snapshots are taken in turn anyway.
pub fn serve_runs(store: &Store, snapshots: &Snapshots, calls: &Acceptor) -> io::Result<()> {
    let answer = |channel: &mut Channel| {
        channel.socket().set_read_timeout(Some(KEEPER_PATIENCE))?;
        match &channel.recv()? {
            RunRequest::BeginRun(call) => {
                reply(call, snapshots.begin_run(store, &call.0)?, channel)
            }
            RunRequest::CancelRun(call) => {
                reply(call, snapshots.cancel_run(store, &call.0)?, channel)
            }
            RunRequest::EndRun(call) => {
                if call.is_stopping {
                    store.backend.note_stop();
                }
                reply(call, snapshots.end_run(store, &call.run, &call.others)?, channel)
            }
        }
    };
    loop {
        let mut call = accept(calls)?;
        if let Err(error) = answer(&mut call) {
            let _ = refuse(&call, &to_wire(error));
        }
    }
}

/// Replies, and sends what `write` writes.
fn reply_with_text<C: Call<Reply = (), Item = Piece>>(
    call: &C,
    channel: &mut Channel,
    write: impl FnOnce(&mut BufWriter<Text<'_, C>>) -> Result<()>,
) -> Result<()> {
    let text = Text(Responder::to(call, channel).reply(&())?);
    let mut buffered = BufWriter::with_capacity(PIECE_BYTES, text);
    let written = write(&mut buffered).and_then(|()| Ok(buffered.flush()?));
    // After an error, what is still in the buffer is not sent.
    let (Text(items), _) = buffered.into_parts();
    written.and_then(|()| Ok(items.send(&None)?))
}

struct Text<'a, C>(Items<'a, C>);

impl<C: Call<Item = Piece>> io::Write for Text<'_, C> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(PIECE_BYTES)];
        self.0.send(&Some(piece.to_vec().into())).map(|()| piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Streams the paths that change, until the caller hangs up.
fn watch(store: &Store, call: &Watch, channel: &mut Channel) -> Result<()> {
    let follower = store.follow(call.after.map(Rev))?;
    let next = || store.transact(|txn| follower.next(txn));
    let first = next()?;
    let (items, mut is_caught_up) =
        (Responder::to(call, channel).reply(&first)?, first.is_caught_up);
    let is_behind = || store.committed_rev() > follower.cursor();
    loop {
        let has_marks = store.files.changes.wait(Duration::from_secs(1), is_behind);
        if has_hung_up(&items, if has_marks && !is_behind() { GATHER_MS } else { 0 })? {
            return Ok(());
        }
        if has_marks || is_behind() || store.backend.needs_polling() {
            let changes = next()?;
            if !changes.paths.is_empty() || (changes.is_caught_up && !is_caught_up) {
                is_caught_up = changes.is_caught_up;
                items.send(&changes)?;
            }
        }
    }
}

fn has_hung_up(items: &Items<'_, Watch>, wait_ms: i64) -> rustix::io::Result<bool> {
    let mut caller = [PollFd::new(items, PollFlags::RDHUP)];
    Ok(rustix::event::poll(&mut caller, Some(&time_from_ms(wait_ms)))? > 0)
}

fn to_wire(error: Error) -> wire::Error {
    let (kind, message) = match error {
        Error::Refused(refusal) => return refusal,
        _ if error.is_disk_full() => {
            (ErrorKind::NoSpace, format!("ENOSPC, no space left: {error}"))
        }
        _ => (ErrorKind::Failed, error.to_string()),
    };
    wire::Error { kind, message, path: None }
}
