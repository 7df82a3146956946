//! `computerd logs`.

use std::io::ErrorKind;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use futures_util::future::OptionFuture;
use http_body_util::BodyExt;
use hyper::Method;
use rpcd::api::{Stream, job_path};
use rpcd::dial::Body;

use crate::client::{Target, printable};
use crate::printer::Printer;

/// So that a pager holds no job back.
const READ_AHEAD_BYTES: usize = 256 << 20;
/// With `--follow`, the reader is meant to set the job's pace.
const FOLLOW_AHEAD_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Logs {
    /// Go on until the job ends
    #[arg(short, long)]
    follow: bool,

    /// Start with only the last lines
    #[arg(short = 'n', long, value_name = "LINES")]
    tail: Option<u32>,

    /// The job's id
    id: String,

    #[command(flatten)]
    target: Target,
}

impl Logs {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match rpcd::block_on(self.show()) {
            Err(e) if e.downcast_ref().is_some_and(is_broken_pipe) => Ok(ExitCode::SUCCESS),
            shown => shown.map(|()| ExitCode::SUCCESS).with_context(|| printable(&self.id)),
        }
    }

    async fn show(&self) -> anyhow::Result<()> {
        let tail = self.tail.map(|lines| format!("&tail={lines}")).unwrap_or_default();
        let path = format!("{}/output?partial=1&follow={}{tail}", job_path(&self.id), self.follow);
        let mut answer = self.target.client()?.send(Method::GET, &path, Body::empty()).await?;
        let missing = answer.headers().get("computerd-missing-bytes");
        if let Some(missing @ 1..) = missing.and_then(|n| n.to_str().ok()?.parse::<u64>().ok()) {
            eprintln!("computerd: the first {missing} bytes of output have left the log");
        }
        let most_bytes = if self.follow { FOLLOW_AHEAD_BYTES } else { READ_AHEAD_BYTES };
        let (mut printer, mut printing, mut end) = (Printer::new()?, None, None);
        loop {
            if printing.is_none() && printer.queued_bytes() > 0 {
                printing = Some(Box::pin(printer.print()));
            }
            let reads = end.is_none() && printer.queued_bytes() < most_bytes;
            tokio::select! {
                biased;
                Some(printed) = OptionFuture::from(printing.as_mut()) => {
                    printing = None;
                    printed?;
                }
                frame = answer.frame(), if reads => match frame {
                    Some(Ok(frame)) => printer.queue(Stream::Stdout, frame.into_data().unwrap_or_default()),
                    last => end = Some(last.transpose()),
                },
                else => return end.transpose().map(drop).context("the output was cut short"),
            }
        }
    }
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::BrokenPipe
}
