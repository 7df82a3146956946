//! The workspace's end of a copy.

use std::fs::File;
use std::io;

use anyhow::{Context, bail, ensure};
use hyper::Method;
use hyper::header::CONTENT_TYPE;
use indicatif::ProgressBar;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use rpcd::api::{Code, FileInfo, FileKind, Listing, Problem};
use rpcd::dial::{Answer, Body};

use super::{Landing, Plan, Side, Step};
use crate::client::{Client, printable, read_json};

const PIECE_BYTES: usize = 512 << 10;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub struct Remote(pub Client);

impl Side for Remote {
    async fn stat(&self, path: &str) -> anyhow::Result<Option<FileInfo>> {
        let missing = |error: &anyhow::Error| {
            error.downcast_ref::<Problem>().is_some_and(|problem| problem.code == Code::NotFound)
        };
        match self.0.get::<FileInfo>(&format!("{}?stat=true", url(path))).await {
            // As on a disk, only a directory has a `.` in it.
            Ok(info) => Ok((info.kind == FileKind::Dir || !path.ends_with("/.")).then_some(info)),
            Err(error) if missing(&error) => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn list(&self, path: &str) -> anyhow::Result<Listing> {
        self.0.get(&url(path)).await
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
    /// An absolute path has to lie under the mount point.
    pub async fn resolve(&self, path: &str) -> anyhow::Result<String> {
        if !path.starts_with('/') {
            return Ok(path.to_owned());
        }
        let info: serde_json::Value = self.0.get("/__computerd/info").await?;
        let mount = info["mountPoint"].as_str().context("the daemon has no mount point")?;
        match path.strip_prefix(mount) {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => {
                Ok(rest.trim_start_matches('/').to_owned())
            }
            _ => bail!("{path} is outside the workspace, {}", printable(mount)),
        }
    }

    pub async fn read(&self, path: &str) -> anyhow::Result<Answer> {
        let answer = self.0.send(Method::GET, &url(path), Body::empty()).await?;
        // The listing would otherwise be stored as the file.
        let kind = answer.headers().get(CONTENT_TYPE).map_or(&[][..], |kind| kind.as_bytes());
        ensure!(!kind.starts_with(b"application/json"), "it became a directory during the copy");
        Ok(answer)
    }

    /// Children first: that makes their parents, whose own modes and times then stay as set.
    pub async fn upload(&self, plan: &Plan) -> anyhow::Result<()> {
        for step in plan.steps.iter().rev() {
            self.write(step, &plan.progress).await.with_context(|| printable(&step.from))?;
        }
        Ok(())
    }

    async fn write(&self, step: &Step, progress: &ProgressBar) -> anyhow::Result<()> {
        let FileInfo { kind, mode, mtime_ms, target, .. } = &step.info;
        let (detail, body) = match (kind, target) {
            (FileKind::Dir, _) => ("&kind=dir".to_owned(), Body::empty()),
            (_, Some(target)) => {
                let target = utf8_percent_encode(target, RESERVED);
                (format!("&kind=symlink&target={target}"), Body::empty())
            }
            _ => (String::new(), pieces(File::open(&step.from)?, progress.clone())),
        };
        let url = format!("{}?mode={mode}&mtimeMs={mtime_ms}{detail}", url(&step.to));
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

fn url(path: &str) -> String {
    let names: Vec<_> = path.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    format!("/api/files/{}", utf8_percent_encode(&names.join("/"), RESERVED))
}
