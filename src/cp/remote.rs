//! The workspace's end of a copy.

use std::fs::File;
use std::io;

use anyhow::{Context, bail, ensure};
use hyper::Method;
use hyper::header::CONTENT_TYPE;
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rpcd::api::{Code, FileInfo, FileKind, Problem, Unpacked};
use rpcd::dial::{Answer, Body};
use tokio::sync::mpsc;

use super::pack::{Tree, pack_files};
use super::{Landing, Plan, Report, Side, Step};
use crate::client::{Client, printable, read_json};

const PIECE_BYTES: usize = 512 << 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub struct Remote(pub Client);

impl Side for Remote {
    async fn stat(&self, path: &str) -> anyhow::Result<Option<FileInfo>> {
        let missing = |error: &anyhow::Error| {
            error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == Code::NotFound)
        };
        // As on a disk, only a directory has a `.` in it, and a symlink before that is followed.
        let is_dir = path.ends_with("/.");
        match self.0.get::<FileInfo>(&format!("{}?follow={is_dir}", url("stat", path))).await {
            Ok(info) => Ok((info.kind == FileKind::Dir || !is_dir).then_some(info)),
            Err(error) if missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn follow(&self, path: &str, found: &FileInfo) -> anyhow::Result<Landing> {
        match &found.target {
            Some(target) => {
                bail!("{path} is a symlink to {}; name that instead", printable(target))
            }
            None => bail!("{path} is a special file"),
        }
    }
}

impl Remote {
    pub async fn read(&self, path: &str) -> anyhow::Result<Answer> {
        let answer = self.0.send(Method::GET, &url("files", path), Body::empty()).await?;
        // The listing would otherwise be stored as the file.
        let kind = answer.headers().get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
        ensure!(!kind.starts_with(b"application/json"), "it became a directory during the copy");
        Ok(answer)
    }

    pub async fn read_tree(&self, path: &str) -> anyhow::Result<Answer> {
        self.0.send(Method::GET, &url("archive", path), Body::empty()).await
    }

    pub async fn upload(&self, plan: Plan, report: &Report) -> anyhow::Result<()> {
        let survey =
            |step: &Step| (step.info.kind == FileKind::Dir).then(|| Tree::survey(step, report));
        let trees = plan.steps.iter().map(|step| survey(step).transpose());
        let trees = trees.collect::<anyhow::Result<Vec<_>>>()?;
        let size = |(step, tree): (&Step, &Option<Tree>)| match tree {
            Some(tree) => tree.bytes(),
            None if step.info.kind == FileKind::File => step.info.size,
            None => 0,
        };
        report.show_progress(Some(plan.steps.iter().zip(&trees).map(size).sum()))?;
        let mut steps = plan.steps.into_iter().zip(trees).peekable();
        while let Some((step, tree)) = steps.next() {
            let progress = report.progress.clone();
            if step.is_small_file() && steps.peek().is_some_and(|(next, _)| next.is_small_file()) {
                // Several sources all go into one directory.
                let dir = step.to.trim_end_matches(|letter| letter != '/').to_owned();
                let more = std::iter::from_fn(|| Some(steps.next_if(|it| it.0.is_small_file())?.0));
                let files = Vec::from_iter(std::iter::once(step).chain(more));
                self.write_archive(&dir, move |out| pack_files(&files, out, &progress)).await?;
                continue;
            }
            match tree {
                Some(tree) => {
                    self.write_archive(&step.to, move |out| tree.pack(out, &progress)).await
                }
                None => self.write(&step, &progress).await,
            }
            .with_context(|| printable(&step.from))?;
        }
        Ok(())
    }

    async fn write_archive(
        &self,
        to: &str,
        pack: impl FnOnce(Outgoing) -> anyhow::Result<()> + Send + 'static,
    ) -> anyhow::Result<()> {
        let (sender, mut pieces) = mpsc::channel(4);
        let packing = tokio::task::spawn_blocking(move || pack(Outgoing(sender)));
        let body = futures_util::stream::poll_fn(move |waker| pieces.poll_recv(waker));
        let url = url("archive", to);
        let send = async {
            read_json::<Unpacked>(self.0.send(Method::PUT, &url, Body::from_stream(body)).await?)
                .await
        };
        let mut send = std::pin::pin!(send);
        tokio::select! {
            biased;
            // The daemon refuses a stream that stops early, and only this side knows why it did.
            Ok(Err(error)) = packing => match error.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::BrokenPipe) => send.await.and(Err(error)),
                _ => Err(error),
            },
            sent = &mut send => sent.map(drop),
        }
    }

    async fn write(&self, step: &Step, progress: &ProgressBar) -> anyhow::Result<()> {
        let FileInfo { mode, mtime_ms, target, .. } = &step.info;
        let (detail, body) = match target {
            Some(target) => {
                let target = utf8_percent_encode(target, RESERVED);
                (format!("&kind=symlink&target={target}"), Body::empty())
            }
            None => (String::new(), pieces(File::open(&step.from)?, progress.clone())),
        };
        let url = format!("{}?mode={mode}&mtimeMs={mtime_ms}{detail}", url("files", &step.to));
        read_json::<FileInfo>(self.0.send(Method::PUT, &url, body).await?).await.map(drop)
    }
}

/// Reads block, since this process has nothing else to do meanwhile.
fn pieces(file: File, progress: ProgressBar) -> Body {
    let next = move || -> io::Result<_> {
        let mut piece = Vec::with_capacity(PIECE_BYTES);
        progress.inc(rustix::io::read(&file, rustix::buffer::spare_capacity(&mut piece))? as u64);
        Ok((!piece.is_empty()).then_some(piece))
    };
    Body::from_stream(futures_util::stream::iter(std::iter::from_fn(move || next().transpose())))
}

/// An upload's bytes, from a thread that may block.
struct Outgoing(mpsc::Sender<io::Result<Vec<u8>>>);

impl io::Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.blocking_send(Ok(bytes.into())).or(Err(io::ErrorKind::BrokenPipe))?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The first slash of an absolute path is escaped, since a proxy may merge two.
fn url(section: &str, path: &str) -> String {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    let root = if path.starts_with('/') { "%2F" } else { "" };
    format!("/api/{section}/{root}{}", utf8_percent_encode(&names.join("/"), RESERVED))
}
