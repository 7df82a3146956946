//! `computerd diff`.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Context;
use clap::Args;
use http_body_util::BodyExt;
use hyper::Method;
use ipc::snapshots::{Difference, LineCounts, NodeKind};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use rpcd::dial::{Answer, Body};

use super::{Common, count, print, status_line};
use crate::client::printable;

const BAR_WIDTH: u64 = 40;

#[derive(Args)]
pub struct Diff {
    /// A snapshot's id or name
    #[arg(required_unless_present = "job")]
    from: Option<String>,

    /// Another snapshot [default: the workspace as it is]
    to: Option<String>,

    /// Show what an undoable job changed
    #[arg(long, value_name = "ID", conflicts_with = "from")]
    job: Option<String>,

    /// Count the lines that were added and removed in each file
    #[arg(long)]
    stat: bool,

    /// List the added, modified and deleted paths
    #[arg(long, conflicts_with_all = ["stat", "json"])]
    name_status: bool,

    /// Only what is at or below these, which are relative to the workspace
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<String>,

    #[command(flatten)]
    common: Common,
}

impl Diff {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let ends = [("from", &self.from), ("to", &self.to), ("job", &self.job)];
        let ends = ends.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?)));
        let parameters = ends.chain(self.paths.iter().map(|path| ("path", path)));
        let encode = |(name, value): (_, &String)| {
            format!("{name}={}", utf8_percent_encode(value, NON_ALPHANUMERIC))
        };
        let query = parameters.map(encode).collect::<Vec<_>>().join("&");
        rpcd::block_on(async {
            let client = self.common.target.client()?;
            if self.stat || self.name_status || self.common.json {
                let difference =
                    client.get(&format!("/api/diff/paths?{query}&lines={}", self.stat)).await?;
                let names = |it: &Difference| it.changes.iter().map(status_line).collect();
                return self.common.show(&difference, if self.stat { stat } else { names });
            }
            let path = format!("/api/diff?{query}");
            print_patch(client.send(Method::GET, &path, Body::empty()).await?)
                .await
                .map(|()| ExitCode::SUCCESS)
        })
    }
}

async fn print_patch(answer: Answer) -> anyhow::Result<()> {
    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let mut painter =
        std::io::stdout().is_terminal().then(|| Painter { has_colour, ..Painter::default() });
    let mut body = answer.into_body();
    while let Some(frame) = body.frame().await {
        let piece = frame.context("the diff was cut short")?.into_data().unwrap_or_default();
        let painted = painter.as_mut().map(|painter| painter.paint(&piece));
        if !print(painted.as_ref().map_or(&piece, |text| text.as_bytes()))? {
            break;
        }
    }
    Ok(())
}

/// Colours a diff, and keeps what files hold from steering the terminal.
#[derive(Default)]
struct Painter {
    has_colour: bool,
    is_in_hunk: bool,
    line: Vec<u8>,
}

impl Painter {
    /// Above the longest line of a real diff.
    const MAX_LINE_BYTES: usize = 16 << 20;

    fn paint(&mut self, piece: &[u8]) -> String {
        let mut painted = String::new();
        for part in piece.split_inclusive(|byte| *byte == b'\n') {
            self.line.extend(part);
            if self.line.pop_if(|last| *last == b'\n').is_none()
                && self.line.len() < Self::MAX_LINE_BYTES
            {
                continue;
            }
            let colour = match (self.line.first(), self.is_in_hunk) {
                (Some(b'@'), _) => "36",
                (Some(b'+'), true) => "32",
                (Some(b'-'), true) => "31",
                (Some(b' ' | b'\\'), true) => "0",
                _ => "1",
            };
            self.is_in_hunk = colour != "1";
            let line = String::from_utf8_lossy(&self.line).replace('\r', "^M");
            let line = line.replace(|it: char| it.is_control() && it != '\t', "\u{fffd}");
            painted += &if self.has_colour {
                format!("\x1b[{colour}m{line}\x1b[m\n")
            } else {
                line + "\n"
            };
            self.line.clear();
        }
        painted
    }
}

fn stat(difference: &Difference) -> String {
    let files =
        || difference.changes.iter().filter(|it| it.kind != NodeKind::Dir || it.lines.is_some());
    let total = |lines: LineCounts| lines.added.saturating_add(lines.removed);
    let most = files().filter_map(|file| file.lines).map(total).fold(BAR_WIDTH, u64::max);
    let width = files().map(|file| file.path.chars().count()).max().unwrap_or(0).min(80);
    let (mut text, mut sums) = (String::new(), LineCounts::default());
    for file in files() {
        let bar = |sign: &str, lines: u64| {
            sign.repeat(lines.saturating_mul(BAR_WIDTH).div_ceil(most) as usize)
        };
        let amount = file.lines.map_or("  Bin".into(), |lines| {
            sums.added = sums.added.saturating_add(lines.added);
            sums.removed = sums.removed.saturating_add(lines.removed);
            format!("{:>5} {}{}", total(lines), bar("+", lines.added), bar("-", lines.removed))
        });
        text += &format!(" {:<width$} | {}\n", printable(&file.path), amount.trim_end());
    }
    let files = count(files().count() as u64, "file");
    let (added, removed) = (count(sums.added, "insertion"), count(sums.removed, "deletion"));
    text + &format!(" {files} changed, {added}(+), {removed}(-)\n")
}
