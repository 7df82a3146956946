//! Searching files, with ripgrep's matcher and searcher.
//!
//! Threads take files in the walk's order and finish each, so what they have searched is always
//! the start of that order, and a capped result is the same every time.

use std::io::{self, Read};
use std::sync::Arc;

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{
    BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch,
};
use ipc::workspace::{Found, Match, Search};
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags, SeekFrom};
use rustix::io::Errno;
use store::tree::present;
use store::{Result, Store, path};

use super::caller::{Caller, Reading};
use super::refusal::invalid;
use super::walk::{Node, Walk};

const MAX_MATCHES: u32 = 10_000;
const MAX_CONTEXT: u32 = 100;
/// Of one line in the result, and of all of them.
const MAX_LINE_BYTES: usize = 1000;
const MAX_RESULT_BYTES: usize = 8 << 20;
/// Of a compiled pattern, of its cache, and of a line with its context while it is searched.
const MAX_WORKING_BYTES: usize = 16 << 20;

/// A thread takes this many nodes at a time, so that it seldom waits for another's turn at the walk.
const NODES_PER_TURN: usize = 32;
/// The searcher looks for signs of a binary file in this much of a slice.
const SMALL_FILE_BYTES: usize = 64 << 10;

type Nodes<'a> = Box<dyn Iterator<Item = Result<Option<Node>>> + Send + 'a>;

struct Progress<'a> {
    nodes: std::iter::Enumerate<Nodes<'a>>,
    /// By the file's place in the walk.
    found: Vec<(usize, Vec<Match>)>,
    amount: Amount,
    skipped: u64,
}

#[derive(Clone, Copy, Default)]
struct Amount {
    matches: usize,
    bytes: usize,
}

impl Amount {
    fn add(&mut self, found: &Match) {
        let lines = found.before.iter().chain([&found.path, &found.text]).chain(&found.after);
        self.matches += 1;
        self.bytes += lines.map(|line| line.len() + size_of::<String>()).sum::<usize>();
    }

    fn is_past(&self, limit: u32) -> bool {
        self.matches > limit as usize || self.bytes > MAX_RESULT_BYTES
    }
}

pub fn search(store: &Store, top: &str, call: &Search, mut caller: Caller) -> Result<Found> {
    if !(1..=MAX_MATCHES).contains(&call.limit) || call.context > MAX_CONTEXT {
        let limits =
            format!("'limit' must be from 1 to {MAX_MATCHES}, and 'context' at most {MAX_CONTEXT}");
        return Err(invalid(limits));
    }
    let (matcher, tree) = (matcher(call)?, &store.files.tree);
    let (parent, name) = path::split(top);
    let dir = Arc::new(tree.open_dir(parent)?);
    let nodes: Nodes = match dir.find_child(name)?.ok_or(Errno::NOENT)?.kind {
        FileType::Directory => Box::new(Walk::new(tree, top, &call.filter, true)?),
        kind => Box::new([Ok(Some(Node { dir, path: top.into(), kind }))].into_iter()),
    };
    let (found, amount, skipped) = Default::default();
    let progress = Mutex::new(Progress { nodes: nodes.enumerate(), found, amount, skipped });
    // A matcher of its own, since threads would queue for a shared one's cache.
    store::on_all_cores(|| work(&progress, matcher.clone(), call, caller));
    caller.check()?;

    let Progress { mut found, skipped, amount: all, .. } = progress.into_inner();
    found.sort_unstable_by_key(|(place, _)| *place);
    let mut amount = Amount::default();
    let matches = found.into_iter().flat_map(|(_, matches)| matches).take_while(|found| {
        amount.add(found);
        !amount.is_past(call.limit)
    });
    Ok(Found { matches: matches.collect(), is_truncated: all.is_past(call.limit), skipped })
}

fn matcher(call: &Search) -> Result<RegexMatcher> {
    let mut builder = RegexMatcherBuilder::new();
    builder.fixed_strings(call.literal).case_insensitive(call.ignore_case).multi_line(true);
    // In this order, `$` matches before either ending, and lines still end at a line feed.
    builder.crlf(true).line_terminator(Some(b'\n'));
    builder.size_limit(MAX_WORKING_BYTES).dfa_size_limit(MAX_WORKING_BYTES);
    builder.build(&call.pattern).map_err(|error| {
        invalid(format!(
            "bad 'pattern' (for plain text, set 'literal'): {:.1000}",
            error.to_string()
        ))
    })
}

fn work(progress: &Mutex<Progress>, matcher: RegexMatcher, call: &Search, mut caller: Caller) {
    let mut searcher = SearcherBuilder::new()
        .binary_detection(BinaryDetection::quit(0))
        .heap_limit(Some(MAX_WORKING_BYTES))
        .before_context(call.context as usize)
        .after_context(call.context as usize)
        .build();
    let (mut head, mut nodes) = (vec![0; SMALL_FILE_BYTES], Vec::new());
    while caller.check().is_ok() {
        let mut shared = progress.lock();
        // Of what comes before the next of these nodes.
        let mut earlier = shared.amount;
        nodes.extend(shared.nodes.by_ref().take(NODES_PER_TURN));
        drop(shared);
        if nodes.is_empty() {
            return;
        }
        for (place, node) in nodes.drain(..) {
            if earlier.is_past(call.limit) {
                return;
            }
            let (matches, before, amount) = Default::default();
            let (matcher, limit) = (&matcher, call.limit);
            let mut sink = Collector { matcher, path: &[], limit, matches, before, amount };
            let is_searched = match &node {
                Ok(Some(node)) if node.kind == FileType::RegularFile => {
                    sink.path = &node.path;
                    search_file(&mut searcher, node, &mut head, &mut caller, &mut sink).is_ok()
                }
                other => other.is_ok(),
            };
            if !is_searched || !sink.matches.is_empty() {
                let mut shared = progress.lock();
                shared.skipped += u64::from(!is_searched);
                for found in &sink.matches {
                    shared.amount.add(found);
                    earlier.add(found);
                }
                shared.found.push((place, sink.matches));
            }
        }
    }
}

fn search_file(
    searcher: &mut Searcher,
    node: &Node,
    head: &mut [u8],
    caller: &mut Caller,
    sink: &mut Collector,
) -> io::Result<()> {
    // NONBLOCK, because a FIFO may have taken the file's place.
    let opened = present(node.dir.open(node.name(), OFlags::RDONLY | OFlags::NONBLOCK))?;
    let Some(file) = opened else { return Ok(()) };
    match file.read_at(head, 0)? {
        length if length < head.len() => searcher.search_slice(sink.matcher, &head[..length], sink),
        length => {
            rustix::fs::seek(&file, SeekFrom::Start(length as u64))?;
            searcher.search_reader(sink.matcher, head.chain(Reading(&file, Some(caller))), sink)
        }
    }
}

/// One file's matches.
struct Collector<'a> {
    matcher: &'a RegexMatcher,
    path: &'a [u8],
    limit: u32,
    matches: Vec<Match>,
    before: Vec<String>,
    /// Of all but the last match, which may yet get more context.
    amount: Amount,
}

impl Sink for Collector<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, line: &SinkMatch<'_>) -> io::Result<bool> {
        self.matches.last().inspect(|last| self.amount.add(last));
        let is_long = line.bytes().len() > MAX_LINE_BYTES;
        let found = is_long.then(|| self.matcher.find(line.bytes()).ok()).flatten().flatten();
        self.matches.push(Match {
            path: String::from_utf8_lossy(self.path).into_owned(),
            line: line.line_number().unwrap_or_default(),
            text: excerpt(line.bytes(), found.map_or(0, |found| found.start())),
            before: std::mem::take(&mut self.before),
            after: Vec::new(),
        });
        Ok(!self.amount.is_past(self.limit))
    }

    fn context(&mut self, _: &Searcher, line: &SinkContext<'_>) -> io::Result<bool> {
        match (line.kind(), self.matches.last_mut()) {
            (SinkContextKind::After, Some(last)) => last.after.push(excerpt(line.bytes(), 0)),
            _ => self.before.push(excerpt(line.bytes(), 0)),
        }
        Ok(true)
    }

    fn binary_data(&mut self, _: &Searcher, _: u64) -> io::Result<bool> {
        self.matches.clear();
        Ok(false)
    }
}

/// The line without its ending. Of a long one, the part around `focus`, with … for the rest.
fn excerpt(line: &[u8], focus: usize) -> String {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    let start =
        focus.saturating_sub(MAX_LINE_BYTES / 4).min(line.len().saturating_sub(MAX_LINE_BYTES));
    let end = line.len().min(start + MAX_LINE_BYTES);
    let mark = |is_cut| if is_cut { "…" } else { "" };
    [mark(start > 0), &String::from_utf8_lossy(&line[start..end]), mark(end < line.len())].concat()
}
