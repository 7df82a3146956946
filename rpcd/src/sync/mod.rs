//! `root.sync`: translates between the wire and mountd, which holds all the logic.

mod download;
pub mod pack;
mod upload;
mod wire;

use ipc::workspace::{
    Cursor, Download, Fetch, GetWatermarks, HasObjects, Hash, PackLimits, ReadEntry,
};

use self::download::Downloader;
use self::pack::{PackReader, PackWriter, Record};
use self::upload::Uploader;
use self::wire::{HashAs, entry_value};
use crate::capnweb::{Error, Fields, FromValue, Value};
use crate::rpc::{Peer, Writer};

pub(crate) async fn watermarks(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let settle = options.take::<Option<bool>>("settle")?.unwrap_or(false);
    Ok(peer.daemon().mountd.ask(GetWatermarks { settle }).await?.into())
}

pub(crate) async fn has_objects(peer: &Peer, hashes: Vec<Hash>) -> Result<Value, Error> {
    let call = HasObjects { session: peer.sync_id(), hashes: hashes.clone() };
    let held = peer.daemon().mountd.ask(call).await?;
    let held = hashes.into_iter().zip(held).filter(|(_, held)| *held);
    Ok(Value::List(held.map(|(hash, _)| HashAs::Bytes.value(hash)).collect()))
}

pub(crate) async fn read_entry(peer: &Peer, path: String) -> Result<Value, Error> {
    let entry = peer.daemon().mountd.ask(ReadEntry { path }).await?;
    Ok(entry.map(|entry| entry_value(entry, HashAs::Bytes)).into())
}

pub(crate) async fn push_objects(peer: &Peer, stream: Value) -> Result<Value, Error> {
    let objects = peer.reader("objects", stream)?;
    let mut uploader = Uploader::new(peer).await;
    let read = async {
        while let Some(object) = uploader.read(&objects).await? {
            uploader.object(FromValue::named("object", object)?).await?;
        }
        Ok(())
    };
    let read = read.await;
    uploader.keep(read).await?;
    Ok(Value::Undefined)
}

pub(crate) async fn push(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let changes = peer.reader("changes", options.take("changes")?)?;
    let cursor = match options.take("senderCursor")? {
        Some(cursor) => cursor,
        None => Cursor::through(options.take("senderRev")?),
    };
    let mut uploader = Uploader::for_push(peer).await?;
    let mut count = 0u64;
    let read = async {
        while let Some(entry) = uploader.read(&changes).await? {
            uploader.entry(wire::read_entry(entry)?).await?;
            count += 1;
        }
        Ok(cursor)
    };
    let read = read.await;
    let pushed = uploader.commit(read).await?;
    Ok(Value::object([
        ("rev", pushed.current_rev.into()),
        ("applied", count.into()),
        ("appliedPushCursor", pushed.applied_cursor.into()),
    ]))
}

pub(crate) async fn apply_change_pack(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let pieces = peer.reader("stream", options.take("stream")?)?;
    let mut pack = PackReader::new(options.take("generation")?);
    let mut uploader = Uploader::for_push(peer).await?;
    let mut count = 0;
    let read = async {
        while let Some(piece) = uploader.read(&pieces).await? {
            let piece = bytes::Bytes::named("a piece of the pack", piece)?;
            let mut input = &piece[..];
            while let Some(record) = pack.read(&mut input)? {
                match record {
                    Record::Object(object) => uploader.object(object).await?,
                    Record::Entry(entry) => uploader.entry(entry).await?,
                }
                tokio::task::coop::consume_budget().await;
            }
        }
        let (cursor, entries) = pack.finish()?;
        count = entries;
        Ok(cursor)
    };
    let read = read.await;
    let pushed = uploader.commit(read).await?;
    Ok(Value::object([
        ("appliedPushCursor", pushed.applied_cursor.into()),
        ("applied", count.into()),
        ("entryCount", count.into()),
    ]))
}

pub(crate) async fn fetch_objects(peer: &Peer, hashes: Vec<Hash>) -> Result<Value, Error> {
    peer.check_streams()?;
    let downloader = Downloader::objects(peer, hashes).await;
    Ok(peer.stream(|writer| send_items(downloader, writer)))
}

pub(crate) async fn fetch_changes(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    let fetch = read_fetch(peer, &mut options, None)?;
    let (window, downloader) = Downloader::changes(peer, fetch).await?;
    Ok(Value::object([
        ("currentCursor", window.target.into()),
        ("appliedPushCursor", window.applied_cursor.into()),
        ("stream", peer.stream(|writer| send_items(downloader, writer))),
    ]))
}

pub(crate) async fn fetch_change_pack(peer: &Peer, mut options: Fields) -> Result<Value, Error> {
    // `as` saturates, so `Infinity` means no limit.
    let max_entries = options.take::<f64>("maxEntries")? as u64;
    let max_bytes = options.take::<f64>("maxBytes")? as u64;
    let generation: String = options.take("generation")?;
    let fetch = read_fetch(peer, &mut options, Some(PackLimits { max_entries, max_bytes }))?;
    let after = fetch.after.clone();
    let (window, downloader) = Downloader::changes(peer, fetch).await?;
    let cursors = [after, window.block_cursor.clone(), window.target];
    Ok(Value::object([
        ("cursor", window.block_cursor.into()),
        ("drained", window.drained.into()),
        ("entryCount", window.entry_count.into()),
        ("appliedPushCursor", window.applied_cursor.into()),
        ("stream", peer.stream(|writer| send_pack(downloader, generation, cursors, writer))),
    ]))
}

fn read_fetch(peer: &Peer, options: &mut Fields, pack: Option<PackLimits>) -> Result<Fetch, Error> {
    peer.check_streams()?;
    Ok(Fetch {
        session: peer.sync_id(),
        after: options.take::<Option<_>>("after")?.unwrap_or_default(),
        through: options.take("through")?,
        ignore: options.take::<Option<_>>("ignore")?.unwrap_or_default(),
        pack,
    })
}

async fn send_items(mut downloader: Downloader, writer: Writer) -> Result<(), Error> {
    loop {
        match downloader.next().await? {
            Download::Objects(objects) => {
                for object in objects {
                    writer.write(object.into()).await;
                }
            }
            Download::Entries(entries) => {
                for entry in entries {
                    writer.write(entry_value(entry, HashAs::Bytes)).await;
                }
            }
            Download::End => break,
        }
    }
    writer.close().await;
    downloader.delivered().await;
    Ok(())
}

async fn send_pack(
    mut downloader: Downloader,
    generation: String,
    cursors: [Cursor; 3],
    writer: Writer,
) -> Result<(), Error> {
    // The host often only wants the counts, and cancels. This finds out before any real work.
    writer.write(pack::opening().into()).await;
    writer.answered().await;
    let mut pack = PackWriter::new(generation);
    loop {
        match downloader.next().await? {
            Download::Objects(objects) => objects.iter().for_each(|object| pack.object(object)),
            Download::Entries(entries) => entries.into_iter().for_each(|entry| pack.entry(entry)),
            Download::End => break,
        }
        for piece in pack.full_pieces() {
            writer.write(piece.into()).await;
        }
        // Compressing a chunk takes milliseconds.
        tokio::task::yield_now().await;
    }
    for piece in pack.finish(cursors) {
        writer.write(piece.into()).await;
    }
    writer.close().await;
    downloader.delivered().await;
    Ok(())
}
