//! `computerd logs`.

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use http_body_util::BodyExt;
use hyper::Method;
use rpcd::api::job_path;
use rpcd::dial::Body;

use crate::client::{Target, printable};

/// Without `--follow`, this much is read before any is shown, so that a pager holds no job back.
const READ_AHEAD_BYTES: usize = 256 << 20;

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
        let (mut stdout, mut unshown) = (std::io::stdout(), Vec::new());
        loop {
            let frame = answer.frame().await.transpose();
            let data = frame.as_ref().ok().and_then(|frame| frame.as_ref()?.data_ref());
            unshown.extend_from_slice(data.map_or(&[], |data| data));
            if self.follow || data.is_none() || unshown.len() > READ_AHEAD_BYTES {
                stdout.write_all(&unshown).and_then(|()| stdout.flush())?;
                unshown.clear();
            }
            if frame.context("the output was cut short")?.is_none() {
                return Ok(());
            }
        }
    }
}

fn is_broken_pipe(error: &std::io::Error) -> bool {
    error.kind() == ErrorKind::BrokenPipe
}
