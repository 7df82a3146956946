//! Searching files, with ripgrep's matcher and searcher.
//!
//! Threads take files in the walk's order and finish each, so what they have searched is always
//! the start of that order, and a capped result is the same every time.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use grep_matcher::Matcher;
use grep_regex::{RegexMatcher, RegexMatcherBuilder};
use grep_searcher::{
    BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch,
};
use ipc::workspace::{Found, Match, Search};
use parking_lot::Mutex;
use rustix::fs::{FileType, OFlags};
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

/// Each search has its call's thread, and all of them share these.
static SPARE_THREADS: LazyLock<AtomicUsize> = LazyLock::new(|| {
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
    AtomicUsize::new((cores as usize).clamp(1, 12) - 1)
});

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
    let helpers = SPARE_THREADS.swap(0, Relaxed);
    std::thread::scope(|scope| {
        // A matcher of its own, since threads would queue for a shared one's cache.
        let work = || work(&progress, matcher.clone(), call, caller);
        for _ in 0..helpers {
            // The others do the share of one that cannot start.
            let _ = std::thread::Builder::new().name("search".into()).spawn_scoped(scope, work);
        }
        work();
    });
    SPARE_THREADS.fetch_add(helpers, Relaxed);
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
    while caller.check().is_ok() {
        let mut shared = progress.lock();
        let is_enough = shared.amount.is_past(call.limit);
        let Some((place, node)) = shared.nodes.next().filter(|_| !is_enough) else { return };
        shared.skipped += u64::from(node.is_err());
        drop(shared);
        let Some(node) = node.ok().flatten().filter(|it| it.kind == FileType::RegularFile) else {
            continue;
        };
        let (matches, before, amount) = Default::default();
        let mut sink = Collector {
            matcher: &matcher,
            path: &node.path,
            limit: call.limit,
            matches,
            before,
            amount,
        };
        // NONBLOCK, because a FIFO may have taken the file's place.
        let searched = match present(node.dir.open(node.name(), OFlags::RDONLY | OFlags::NONBLOCK))
        {
            Ok(Some(file)) => {
                searcher.search_reader(&matcher, Reading(&file, Some(&mut caller)), &mut sink)
            }
            other => other.map(drop).map_err(io::Error::from),
        };
        if searched.is_err() || !sink.matches.is_empty() {
            let mut shared = progress.lock();
            shared.skipped += u64::from(searched.is_err());
            sink.matches.iter().for_each(|found| shared.amount.add(found));
            shared.found.push((place, sink.matches));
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
