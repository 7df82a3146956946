//! The sandbox: a tree, a table in memory, and the calls that join them to the rules.

use std::collections::BTreeMap;
use std::rc::Rc;

use ipc::workspace::{Cursor, SessionId};
use store::version::Version;
use store::{Keep, Origin, Result, Rev, Row, Step, Table, Update, path};

use super::super::{Host, Offer, Offered, Pushed, Sender, Span, Verdict};
use super::host_tree::cursor;
use super::tree::{Call, Entry, NEW_DIR, Node, Path, Shape, Tree, intern, is_below};

/// The directory that can hold an ignored file.
const IGNORING: Path = "a";
const PAGE_ROWS: usize = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Rows {
    rows: BTreeMap<Path, Rc<Row>>,
    rev: Rev,
    seen: Rev,
}

impl Table for Rows {
    fn get(&self, path: &str) -> Result<Option<Row>> {
        Ok(self.rows.get(path).map(|row| Row::clone(row)))
    }

    fn live_below(&self, dir: &str) -> Result<Vec<String>> {
        let live = self.rows.values().filter(|row| !row.version.is_deleted());
        let paths = live.map(|row| &row.path).filter(|it| path::below(dir).contains(*it));
        Ok(paths.cloned().collect())
    }

    fn after(&self, rev: Rev) -> Result<Vec<Row>> {
        let mut rows: Vec<_> = self.rows.values().filter(|row| row.rev > rev).collect();
        rows.sort_unstable_by_key(|row| row.rev);
        Ok(rows.into_iter().take(PAGE_ROWS).map(|row| Row::clone(row)).collect())
    }

    fn put(&mut self, row: &mut Row, old: Option<&Version>) -> Result<()> {
        let replaced = self.rows.insert(intern(&row.path), Rc::new(row.clone()));
        assert_eq!(replaced.as_ref().map(|row| &row.version), old, "a stale row was stored");
        Ok(())
    }

    fn rev(&self) -> Rev {
        self.rev
    }

    fn next_rev(&mut self) -> Rev {
        self.rev.0 += Rev::STEP;
        self.rev
    }

    fn seen_rev(&self) -> Rev {
        self.seen
    }

    fn note_seen(&mut self, rev: Rev) {
        self.seen = self.seen.max(rev);
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Sandbox {
    pub tree: Tree,
    pub has_ignored_file: bool,
    pub rows: Rows,
    pub rules: Host,
    found: Rev,
    /// The copies in `recovery/`, each with the name of its directory if it is in doubt.
    pub recovery: Vec<(Path, Shape, Option<String>)>,
}

pub struct Window {
    pub entries: Vec<Entry>,
    pub end: Cursor,
    pub applied: Cursor,
}

impl Sandbox {
    pub fn new() -> Self {
        let mut sandbox = Self::default();
        sandbox.tree.call(Call::Set("", NEW_DIR), 0, 0);
        sandbox
    }

    pub fn start(&mut self, clock: u64) -> Result<()> {
        self.rows.rev = Rev(clock);
        self.rules.note_start();
        self.settle()?;
        self.found = self.rows.rev;
        Ok(())
    }

    pub fn call(&mut self, call: Call, time: u8) {
        let removed = self.tree.call(call, time, 0);
        self.has_ignored_file &= removed.iter().all(|(path, _)| *path != IGNORING);
    }

    pub fn add_ignored_file(&mut self) {
        self.has_ignored_file = self.tree.shape(IGNORING).is_dir();
    }

    fn recorded(&self, path: Path) -> Shape {
        self.rows.rows.get(path).map_or(Shape::Gone, |row| Shape::of(&row.version))
    }

    /// A directory that the host deleted, and in which nothing is synced.
    pub fn is_bare_remnant(&self, path: Path) -> bool {
        self.rows.rows.get(path).is_some_and(|row| row.origin == Origin::Remnant)
            && self.has_ignored_file
            && self.tree.subtree(path).len() == 1
    }

    pub fn settle(&mut self) -> Result<()> {
        let gone = self.rows.rows.keys().rev().filter(|path| !self.tree.0.contains_key(*path));
        let paths: Vec<_> = self.tree.0.keys().chain(gone).copied().collect();
        for path in paths {
            let shape = self.tree.shape(path);
            if shape != self.recorded(path) {
                let time = self.tree.0.get(path).map_or(0, |node| node.time);
                let update = Update::new(shape.version(), Origin::Local, time.into());
                self.rows.record(path, self.rows.get(path)?, update)?;
            }
        }
        Ok(())
    }

    /// Drops the rows of deleted paths that nobody needs.
    pub fn forget(&mut self) {
        let Rows { rows, seen, .. } = &mut self.rows;
        rows.retain(|_, row| {
            let is_spent =
                row.rev <= self.rules.answered() || (row.past.is_empty() && row.rev > *seen);
            !row.version.is_deleted()
                || !(row.origin == Origin::Host || (row.origin == Origin::Local && is_spent))
        });
    }

    /// Returns the push cursor to report.
    pub fn catch_up(&mut self, secret: &str) -> Result<Cursor> {
        self.rules.catch_up(&mut self.rows, secret, &[])?;
        Ok(self.rules.applied(secret, &[]))
    }

    /// `pack` is the most entries that a pack may have.
    pub fn fetch(
        &mut self,
        (secret, session): (&str, SessionId),
        after: &Cursor,
        through: Option<u64>,
        pack: Option<usize>,
    ) -> Result<Window> {
        for verdict in self.rules.begin_fetch(&mut self.rows, session, after, self.found)? {
            match verdict {
                Verdict::Needless(name) => self.recovery.retain(|it| it.2.as_ref() != Some(&name)),
                Verdict::Conflict(name) => {
                    self.recovery.iter_mut().for_each(|it| drop(it.2.take_if(|it| *it == name)));
                }
            }
        }
        let applied = self.rules.applied(secret, &[]);
        let is_bounded = through.is_some();
        let through = Cursor::through(through.unwrap_or(u64::MAX).min(self.rows.rev.0));
        let span = Span {
            after,
            through: &through,
            to_wire: &str::to_owned,
            is_pack: pack.is_some(),
            is_bounded,
        };
        let mut entries = vec![];
        let end = self.rules.select(&mut self.rows, &span, |Offer { cursor, row, what }| {
            let (shape, prior) = match *what {
                Offered::Version => (Shape::of(&row.version), None),
                Offered::Delete { prior } => (Shape::Gone, prior),
            };
            let (rev, path, time) = (cursor.rev, intern(&row.path), row.mtime_ms as u8);
            let has_room = Some(entries.len()) != pack;
            entries.extend(has_room.then_some(Entry { rev, path, shape, time, prior }));
            has_room
        })?;
        Ok(Window { entries, end, applied })
    }

    /// Sends the file at `path` as it is now, or leaves it out if it has gone.
    pub fn substitute(&mut self, entries: &mut Vec<Entry>, path: Path) -> Result<()> {
        let is_file =
            |entry: &Entry| entry.path == path && matches!(entry.shape, Shape::File { .. });
        let Some(at) = entries.iter().position(is_file) else { return Ok(()) };
        let (entry, node) = (entries.remove(at), self.tree.0.get(path));
        if let Some(&Node { shape, time, .. }) = node {
            entries.insert(at, Entry { shape, time, ..entry });
        }
        let sent = node.map(|node| (node.shape.version().summary(), node.time.into()));
        let row = self.rows.get(path)?.expect("an offered row");
        Host::note_substitute(&mut self.rows, row, Rev(entry.rev), sent)
    }

    pub fn push(&mut self, session: SessionId, end: &Cursor, entries: &[Entry]) -> Result<()> {
        let pushed = entries.iter().map(|&Entry { rev, path, shape, time, prior }| Pushed {
            cursor: cursor(rev, path),
            path: path.into(),
            version: shape.version(),
            mtime_ms: time.into(),
            prior,
        });
        let (pushed, sender) = (pushed.collect::<Vec<_>>(), Sender::Host(session, end));
        let (steps, doubted) = self.rules.plan_push(&mut self.rows, sender, &pushed, self.found)?;
        let name = self.rows.rev.0.to_string();
        for step in steps {
            self.take_step(step, &name)?;
        }
        if let Some(rev) = doubted {
            self.rules.note_doubt(name, rev);
        }
        self.rules.finish_push(end, !entries.is_empty());
        Ok(())
    }

    fn take_step(&mut self, step: Step, doubts: &str) -> Result<()> {
        let (path, shape) = (intern(&step.path), Shape::of(&step.version));
        let old = self.tree.shape(path);
        if old.is_leaf() && step.keep != Keep::Nothing {
            self.recovery.push((path, old, (step.keep == Keep::InDoubt).then(|| doubts.into())));
        }
        let has_contents = self.tree.0.keys().any(|it| is_below(it, path));
        let row = self.rows.get(path)?;
        if shape != Shape::Gone {
            assert!(self.tree.shape(path::split(path).0).is_dir(), "{path} has no parent");
            assert!(shape.is_dir() || !has_contents, "{path} was not emptied");
            self.has_ignored_file &= shape.is_dir() || path != IGNORING;
            self.call(Call::Set(path, shape), step.mtime_ms as u8);
        } else if has_contents || (path == IGNORING && self.has_ignored_file) {
            let mut row = row.expect("a directory's row");
            (row.origin, row.past) = (Origin::Remnant, vec![]);
            return self.rows.save(&mut row);
        } else {
            self.call(Call::Remove(path), 0);
        }
        self.rows.record(path, row, Update::new(step.version, step.origin, step.mtime_ms)).map(drop)
    }
}
