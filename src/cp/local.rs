//! This machine's end of a copy.

use std::fs::{self, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, anyhow};
use futures_util::future::OptionFuture;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Buf, Bytes};
use rpcd::api::{FileInfo, FileKind};
use rpcd::dial::Answer;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use tarball::{Entry, Kind};
use tokio::sync::mpsc;

use super::pack::mtime_ms;
use super::remote::Remote;
use super::unpack::{place, unpack};
use super::{Landing, Plan, REQUESTS_AT_ONCE, Report, Side, Step};
use crate::client::printable;
use crate::signals::{Signal, Signals};

pub struct Local;

impl Side for Local {
    async fn stat(&self, path: &str) -> anyhow::Result<Option<FileInfo>> {
        match fs::symlink_metadata(path) {
            Ok(metadata) => describe(path, &metadata).map(Some),
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error).with_context(|| path.to_owned()),
        }
    }

    fn follow(&self, path: &str, _: &FileInfo) -> anyhow::Result<Landing> {
        let target = fs::metadata(path).with_context(|| format!("cannot follow {path}"))?;
        // A link such as /dev/stdout means an open file, whatever name that has.
        let by_name = openat2(CWD, path, OFlags::PATH, Mode::empty(), ResolveFlags::NO_MAGICLINKS);
        if !target.is_file() || by_name.is_err() {
            return Ok(Landing::Stream);
        }
        utf8(fs::canonicalize(path)?.into()).map(Landing::Path)
    }
}

fn describe(path: &str, metadata: &Metadata) -> anyhow::Result<FileInfo> {
    let (kind, target) = match metadata.file_type() {
        kind if kind.is_file() => (FileKind::File, None),
        kind if kind.is_dir() => (FileKind::Dir, None),
        kind if kind.is_symlink() => (FileKind::Symlink, Some(utf8(fs::read_link(path)?.into())?)),
        _ => (FileKind::Other, None),
    };
    let mode = format!("{:o}", metadata.mode() & 0o1777);
    let (name, etag, mtime_ms) = (String::new(), String::new(), mtime_ms(metadata));
    Ok(FileInfo { name, kind, mode, size: metadata.len(), mtime_ms, target, etag })
}

fn utf8(name: std::ffi::OsString) -> anyhow::Result<String> {
    name.into_string().map_err(|name| anyhow!("{name:?} is not UTF-8, so it cannot be sent"))
}

pub async fn download(remote: &Remote, plan: Plan, report: &Report) -> anyhow::Result<()> {
    if let (true, [step]) = (plan.is_stream, &plan.steps[..]) {
        let mut stream = fs::File::create(&step.to).with_context(|| step.to.clone())?;
        return pass_on(
            remote.read(&step.from).await?,
            async |bytes| Ok(stream.write_all(&bytes)?),
        )
        .await;
    }
    let size = |step: &Step| (step.info.kind != FileKind::Dir).then_some(step.info.size);
    report.show_progress(plan.steps.iter().map(size).sum())?;
    let mut signals = Signals::catch(&[Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM])?;
    let ask_early = async |step: Step| {
        let answer =
            OptionFuture::from(step.is_small_file().then(|| remote.read(&step.from))).await;
        (step, answer)
    };
    let mut steps = stream::iter(plan.steps).map(ask_early).buffered(REQUESTS_AT_ONCE);
    loop {
        let next = tokio::select! {
            next = steps.next() => next,
            signal = signals.next() => exit(signal),
        };
        let Some((step, answer)) = next else { return Ok(()) };
        let (name, (sender, pieces)) = (printable(&step.to), mpsc::channel(4));
        let fetch = fetch(remote, step.from.clone(), step.info.kind, answer, sender);
        let (report, mut incoming) = (report.clone(), Incoming { pieces, rest: None });
        let store = tokio::task::spawn_blocking(move || store(&step, &mut incoming, &report));
        let fetched = tokio::select! {
            fetched = fetch => Ok(fetched),
            signal = signals.next() => Err(signal),
        };
        // With its bytes cut off, it removes the unfinished file.
        let stored = store.await?;
        let fetched = fetched.unwrap_or_else(|signal| exit(signal));
        match stored {
            Err(error) if !error.chain().any(|cause| cause.to_string() == CUT_OFF) => Err(error),
            _ => fetched.and(stored),
        }
        .context(name)?;
    }
}

fn exit(signal: Signal) -> ! {
    std::process::exit(128 + signal as i32)
}

/// An empty piece marks the end.
async fn fetch(
    remote: &Remote,
    path: String,
    kind: FileKind,
    early: Option<anyhow::Result<Answer>>,
    sender: mpsc::Sender<Bytes>,
) -> anyhow::Result<()> {
    let send = async |bytes| Ok(sender.send(bytes).await?);
    let answer = match (early, kind) {
        (Some(answer), _) => answer?,
        (None, FileKind::Dir) => remote.read_tree(&path).await?,
        (None, FileKind::File) => remote.read(&path).await?,
        _ => return Ok(()),
    };
    pass_on(answer, send).await?;
    send(Bytes::new()).await
}

async fn pass_on(
    mut answer: Answer,
    mut take: impl AsyncFnMut(Bytes) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    while let Some(frame) = answer.frame().await {
        let bytes = frame.context("the download was cut short")?.into_data().unwrap_or_default();
        if !bytes.is_empty() {
            take(bytes).await?;
        }
    }
    Ok(())
}

fn store(step: &Step, incoming: &mut Incoming, report: &Report) -> anyhow::Result<()> {
    let FileInfo { kind, ref mode, size, mtime_ms, ref target, .. } = step.info;
    let kind = match (kind, target) {
        (FileKind::Dir, _) => return unpack(incoming, step, report),
        (_, Some(target)) => Kind::Symlink { target: target.clone().into() },
        _ => Kind::File { size },
    };
    let entry = Entry { path: Vec::new(), kind, mode: u32::from_str_radix(mode, 8)?, mtime_ms };
    place(step.to.as_ref(), &entry, |file| {
        while let bytes = incoming.next()?
            && !bytes.is_empty()
        {
            file.write_all(&bytes)?;
            report.progress.inc(bytes.len() as u64);
        }
        Ok(())
    })
}

/// The cause is then known to whoever was sending.
const CUT_OFF: &str = "the download has stopped";

/// A download's bytes, for a thread that may block.
struct Incoming {
    pieces: mpsc::Receiver<Bytes>,
    rest: Option<Bytes>,
}

impl Incoming {
    fn next(&mut self) -> io::Result<Bytes> {
        self.pieces.blocking_recv().ok_or_else(|| io::Error::other(CUT_OFF))
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut piece = self.rest.take().map_or_else(|| self.next(), Ok)?;
        let count = piece.len().min(buffer.len());
        let is_end = piece.is_empty();
        piece.copy_to_slice(&mut buffer[..count]);
        self.rest = (is_end || !piece.is_empty()).then_some(piece);
        Ok(count)
    }
}
