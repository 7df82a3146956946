//! Which entries of a push change the tree, and what is kept of the versions that they displace.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use ipc::workspace::{Cursor, SessionId};
use store::version::{Summary, Version};
use store::{Keep, Origin, Past, Result, Rev, Row, Step, Table, path};

use super::{Host, Pushed, Rule};

/// Of a directory that is made only because something in it is.
const PARENT_MODE: u32 = 0o755;

#[derive(Clone, Copy)]
pub enum Sender<'a> {
    Host(SessionId, &'a Cursor),
    /// One that pushes with rev 0. Its entries are local changes.
    Outsider,
}

struct Planner<'a, T> {
    host: &'a Host,
    rows: &'a mut T,
    /// `None` for an outsider.
    cursor: Option<&'a Cursor>,
    found: Rev,
    /// The versions, with their times, that the host has moved to other paths.
    moved: HashSet<(Summary, i64)>,
    /// Those of the files that were taken for echoes.
    echoed: HashSet<(Summary, i64)>,
    /// For each path that the steps so far change, whether they leave a directory, or nothing.
    planned: BTreeMap<String, Option<bool>>,
    /// Paths whose rows are directories that the host has too.
    shared_dirs: HashSet<String>,
    /// Directories that the host would have named, had it deleted them.
    inhabited: BTreeSet<String>,
    /// Becomes [`Host::remnants`].
    remnants: BTreeSet<String>,
    steps: Vec<Step>,
    doubted: Option<Rev>,
}

impl Host {
    /// Returns the steps, and how far the host must have fetched for their copies in doubt to be
    /// needless. Rows through `found` were there at the start. [`Self::finish_push`] comes next.
    pub fn plan_push(
        &mut self,
        rows: &mut impl Table,
        sender: Sender<'_>,
        entries: &[Pushed],
        found: Rev,
    ) -> Result<(Vec<Step>, Option<Rev>)> {
        let mut entries: Vec<_> = entries.iter().collect();
        let mut cursor = None;
        if let Sender::Host(session, given) = sender {
            cursor = Some(given);
            self.receive(rows, session, given, &mut entries)?;
            // A refill begins with the root.
            self.may_be_misled &= !entries.iter().any(|entry| entry.path.is_empty());
            self.may_be_misled |= !self.is_refilling && may_have_alias(&entries);
        }
        // Deletes commute, and a directory's is judged by what those of its contents have left.
        for run in entries.chunk_by_mut(|a, b| a.version.is_deleted() && b.version.is_deleted()) {
            run.sort_by(|a, b| b.path.cmp(&a.path));
        }
        let (deletes, others): (Vec<&Pushed>, _) =
            entries.iter().partition(|entry| entry.version.is_deleted());
        let mut revs: HashSet<_> = deletes.iter().map(|entry| entry.cursor.rev).collect();
        // The last block may have ended in the middle of a move.
        revs.extend(self.highest.path.as_ref().map(|_| self.highest.rev));
        let moved = others.iter().filter(|entry| revs.contains(&entry.cursor.rev));
        let moved = moved.map(|entry| (entry.version.summary(), entry.mtime_ms)).collect();
        let (echoed, planned, shared_dirs, inhabited, steps, doubted) = Default::default();
        let remnants = self.remnants.clone();
        #[rustfmt::skip]
        let mut planner = Planner {
            host: self, rows, cursor, found, moved, echoed, planned, shared_dirs, inhabited,
            remnants, steps, doubted,
        };
        for entry in entries {
            planner.plan(entry, revs.contains(&entry.cursor.rev))?;
        }
        if cursor.is_some_and(|cursor| cursor.path.is_none()) {
            planner.finish_deletes()?;
        }
        planner.repeat_refused_deletes()?;
        planner.keep_what_may_have_moved()?;
        let Planner { steps, doubted, remnants, .. } = planner;
        self.remnants = remnants;
        Ok((steps, doubted))
    }
}

/// Whether two entries differ only in their directories, and the push does not name both of those.
fn may_have_alias(entries: &[&Pushed]) -> bool {
    let live = || entries.iter().filter(|entry| !entry.version.is_deleted());
    let dirs: HashSet<_> = live().filter(|it| it.version.is_dir()).map(|it| &*it.path).collect();
    let mut seen = HashMap::new();
    live().any(|it| {
        let (dir, name) = path::split(&it.path);
        let is_shown = dir.is_empty() || dirs.contains(dir);
        let twin = (it.cursor.rev, it.mtime_ms, &it.version, name);
        seen.insert(twin, is_shown).is_some_and(|other| !(other && is_shown))
    })
}

impl<T: Table> Planner<'_, T> {
    fn plan(&mut self, entry: &Pushed, is_moved: bool) -> Result<()> {
        let is_root_dir = entry.path.is_empty() && entry.version.is_dir();
        let row = self.unplanned_row(&entry.path)?;
        if self.cursor.is_some() && !self.inhabited.contains(path::split(&entry.path).0) {
            self.inhabited.extend(path::ancestors(&entry.path).map(str::to_owned));
        }
        match row {
            Some(row) if row.version == entry.version || is_root_dir => self.agree(entry, row),
            _ if entry.version.is_deleted() => self.delete(entry, row),
            Some(row)
                if self.is_echo(entry, &row, is_moved || self.is_moved_back(entry, &row)?) =>
            {
                let pushed = (entry.version.summary(), entry.mtime_ms);
                let is_doubtful = entry.version.content().is_some() && !self.is_repeat(entry);
                self.echoed.extend(is_doubtful.then_some(pushed));
                self.note_held(row, pushed.0, pushed.1)
            }
            _ => self.put(entry, row),
        }
    }

    /// The row of a path, unless an earlier step has made it out of date.
    fn unplanned_row(&self, path: &str) -> Result<Option<Row>> {
        if self.planned.contains_key(path) { Ok(None) } else { self.rows.get(path) }
    }

    /// Both sides have the version, so it need not be sent.
    fn agree(&mut self, entry: &Pushed, mut row: Row) -> Result<()> {
        if self.cursor.is_none() || (row.origin, row.mtime_ms) == (Origin::Host, entry.mtime_ms) {
            return Ok(());
        }
        (row.origin, row.mtime_ms, row.past) = (Origin::Host, entry.mtime_ms, Vec::new());
        self.rows.save(&mut row)
    }

    fn is_repeat(&self, entry: &Pushed) -> bool {
        entry.cursor <= self.host.highest && Rule::Echo.holds()
    }

    /// Whether the host is sending a version that the path had before, and not a new one.
    fn is_echo(&self, entry: &Pushed, row: &Row, is_moved: bool) -> bool {
        if self.cursor.is_none() || row.past.is_empty() || !Rule::Echo.holds() {
            return false;
        }
        let pushed = entry.version.summary();
        if self.is_repeat(entry) {
            return row.past.iter().any(|past| past.summary.equals_but_for_mode(&pushed));
        }
        // Its chmod can keep the time. One that has fetched a directory holds no earlier mode of it.
        if entry.version.is_dir() && row.version.is_dir() && self.host.has(row) {
            return false;
        }
        // What it has pushed comes again only as a repeat, or because it was moved back.
        let is_same = |past: &Past| {
            past.origin != Origin::Host && (past.summary, past.mtime_ms) == (pushed, entry.mtime_ms)
        };
        !is_moved && self.host.may_know(row).iter().any(is_same)
    }

    /// A host that read a file's delete and applied it has no echo of the file. It has moved it back,
    /// and may have no other copy.
    fn is_moved_back(&self, entry: &Pushed, row: &Row) -> Result<bool> {
        let was_read =
            row.version.is_deleted() && row.rev <= self.host.taken && !self.host.may_be_cut_short;
        if !was_read || entry.version.is_dir() || self.host.may_know(row).len() != 1 {
            return Ok(false);
        }
        let parent = self.rows.get(path::split(&row.path).0)?;
        Ok(parent.is_some_and(|parent| parent.version.is_dir() && parent.rev < row.rev))
    }

    /// The host has shown that it holds this and not the row's version, which stays and is offered.
    fn note_held(&mut self, mut row: Row, summary: Summary, mtime_ms: i64) -> Result<()> {
        if row.origin == Origin::Local && row.rev <= self.rows.seen_rev() {
            self.rows.renew(&mut row)?;
        }
        let (rev, until) = (self.rows.next_rev(), row.rev);
        row.past = vec![Past { rev, until, origin: Origin::Host, summary, mtime_ms }];
        self.rows.save(&mut row)
    }

    fn delete(&mut self, entry: &Pushed, row: Option<Row>) -> Result<()> {
        let is_emptied = !self.holds_dir(&entry.path, row.as_ref()) || self.empty(&entry.path)?;
        match row {
            _ if entry.path.is_empty() => {}
            None if self.planned.get(&entry.path).is_none_or(Option::is_none) => {}
            Some(row) if self.cursor.is_some() => match self.keep_if_deleted(entry, &row) {
                Some(keep) => {
                    self.note_emptied(&row.path, is_emptied);
                    self.add_step(row.path, Version::Deleted, 0, keep, row.rev);
                }
                None => self.note_held(row, Summary::Deleted, 0)?,
            },
            row => self.displace(entry.path.clone(), Version::Deleted, 0, row.as_ref()),
        }
        Ok(())
    }

    /// Removes what the host surely had below `dir`, and says whether that was all. Of the rest, it
    /// will fetch what it never had, and send deletes for what it had.
    fn empty(&mut self, dir: &str) -> Result<bool> {
        let mut is_emptied = true;
        for (path, row) in self.below(dir)? {
            if row.as_ref().is_some_and(|row| !self.may_remove(row)) {
                is_emptied = false;
                continue;
            }
            self.note_emptied(&path, is_emptied || !self.holds_dir(&path, row.as_ref()));
            self.displace(path, Version::Deleted, 0, row.as_ref());
        }
        Ok(is_emptied)
    }

    fn note_emptied(&mut self, dir: &str, is_emptied: bool) {
        if is_emptied {
            self.remnants.remove(dir);
        } else {
            self.remnants.insert(dir.to_owned());
        }
    }

    /// Tries again to delete the directories that earlier blocks could not.
    fn finish_deletes(&mut self) -> Result<()> {
        for dir in self.host.remnants.iter().rev() {
            let row = self.unplanned_row(dir)?.filter(|row| row.origin == Origin::Remnant);
            if let Some(row) = row
                && !self.shared_dirs.contains(dir)
                && self.empty(dir)?
            {
                self.remnants.remove(dir);
                self.add_step(row.path, Version::Deleted, 0, Keep::Nothing, row.rev);
            }
        }
        Ok(())
    }

    fn may_remove(&self, row: &Row) -> bool {
        self.cursor.is_none()
            || self.host.has(row)
            || row.origin == Origin::Remnant
            || !Rule::Delete.holds()
    }

    /// `None` unless the version that the host deleted is the row's.
    fn keep_if_deleted(&self, entry: &Pushed, row: &Row) -> Option<Keep> {
        let host = self.host;
        if self.may_remove(row) {
            return Some(Keep::Nothing);
        }
        let (summary, known) = (row.version.summary(), host.may_know(row));
        let is_named = (entry.prior.is_some() && entry.prior == summary.digest())
            || (entry.prior.is_none() && self.moved.contains(&(summary, row.mtime_ms)));
        // An echo names what the host had when it applied a delete that it has yet to answer for.
        let is_unanswered = |past: &Past| {
            past.summary == Summary::Deleted
                && past.origin != Origin::Host
                && !host.answered.covers(past)
        };
        let before_delete = &known[..known.iter().rposition(is_unanswered).unwrap_or(0)];
        let may_be_echo =
            entry.prior.is_some() && before_delete.iter().any(|past| past.summary == summary);
        let may_have_had = host.was_offered(row)
            || row.rev <= self.found
            || known.iter().any(|past| past.summary == summary);
        if self.is_repeat(entry) || (may_be_echo && Rule::Echo.holds()) {
            None
        } else if is_named && may_have_had {
            Some(Keep::Nothing)
        } else {
            // It may have edited or moved the version first. If it had no other to move, it had this.
            let is_only =
                entry.prior.is_none() && known.iter().all(|past| past.summary == Summary::Deleted);
            let is_older = entry.prior.is_some()
                && known.iter().any(|past| past.summary.digest() == entry.prior);
            let is_likely = is_only || (row.rev <= host.taken && !is_older);
            (host.was_offered(row) && is_likely).then_some(Keep::InDoubt)
        }
    }

    fn put(&mut self, entry: &Pushed, row: Option<Row>) -> Result<()> {
        for dir in path::ancestors(&entry.path) {
            self.ensure_dir(dir, entry.mtime_ms)?;
        }
        if !entry.version.is_dir() && self.holds_dir(&entry.path, row.as_ref()) {
            for (path, row) in self.below(&entry.path)? {
                self.displace(path, Version::Deleted, 0, row.as_ref());
            }
        }
        self.displace(entry.path.clone(), entry.version.clone(), entry.mtime_ms, row.as_ref());
        Ok(())
    }

    /// The host has a directory here, whatever the sandbox has.
    fn ensure_dir(&mut self, path: &str, mtime_ms: i64) -> Result<()> {
        if self.shared_dirs.contains(path) || self.planned.get(path) == Some(&Some(true)) {
            return Ok(());
        }
        let row = self.rows.get(path)?;
        let is_planned = self.planned.contains_key(path);
        if let Some(row) = row.as_ref().filter(|row| row.version.is_dir() && !is_planned)
            && row.origin != Origin::Remnant
        {
            self.shared_dirs.insert(row.path.clone());
            return Ok(());
        }
        let known = row.iter().flat_map(|row| {
            row.past.iter().map(|past| past.summary).chain([row.version.summary()])
        });
        let modes: Vec<_> = known
            .filter_map(
                |summary| if let Summary::Dir { mode } = summary { Some(mode) } else { None },
            )
            .collect();
        let mode = modes.last().copied().unwrap_or(PARENT_MODE);
        self.displace(
            path.into(),
            Version::Dir { mode },
            mtime_ms,
            row.as_ref().filter(|_| !is_planned),
        );
        if let Some(step) = self.steps.last_mut().filter(|_| modes.iter().any(|it| *it != mode)) {
            // The host may have another mode, so it is told this one.
            step.origin = Origin::Local;
        }
        Ok(())
    }

    /// A host keeps a directory that holds something unpushed, and never says so.
    fn repeat_refused_deletes(&mut self) -> Result<()> {
        for dir in std::mem::take(&mut self.inhabited).iter().rev() {
            if let Some(mut row) = self.unplanned_row(dir)?
                && row.version.is_deleted()
                && self.host.was_offered(&row)
                && row.rev > self.host.answered.through
            {
                row.origin = Origin::Unknown;
                self.rows.renew(&mut row)?;
            }
        }
        Ok(())
    }

    /// A file that the host moved back can look like an echo. Its other name is then its last.
    fn keep_what_may_have_moved(&mut self) -> Result<()> {
        for step in self.steps.iter_mut().filter(|_| !self.echoed.is_empty()) {
            let row = self.rows.get(&step.path)?;
            if row.is_some_and(|row| self.echoed.contains(&(row.version.summary(), row.mtime_ms))) {
                step.keep = Keep::Copy;
            }
        }
        Ok(())
    }

    fn holds_dir(&self, path: &str, row: Option<&Row>) -> bool {
        row.is_some_and(|row| row.version.is_dir()) || self.planned.get(path) == Some(&Some(true))
    }

    /// What is below `dir` after the steps so far, contents first. What a step made has no row.
    fn below(&self, dir: &str) -> Result<Vec<(String, Option<Row>)>> {
        let made = self.planned.range(path::below(dir)).filter(|(_, state)| state.is_some());
        let mut below: Vec<_> = made.map(|(path, _)| (path.clone(), None)).collect();
        for path in self.rows.live_below(dir)? {
            let row = self.unplanned_row(&path)?;
            if row.is_some()
                || (self.remnants.contains(&path) && self.planned.get(&path) == Some(&None))
            {
                below.push((path, row));
            }
        }
        below.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        Ok(below)
    }

    /// Adds a step that wins over `row`, whose version is kept unless the host has had it.
    fn displace(&mut self, path: String, version: Version, mtime_ms: i64, row: Option<&Row>) {
        let loser = row.filter(|row| {
            let has_bytes = !row.version.is_dir() && !row.version.is_deleted();
            let stays = version.content().is_some() && version.content() == row.version.content();
            has_bytes && !stays && !self.host.has(row) && Rule::Conflict.holds()
        });
        let keep = match loser {
            None => Keep::Nothing,
            Some(row) if self.host.was_offered(row) => Keep::InDoubt,
            Some(_) => Keep::Copy,
        };
        self.add_step(path, version, mtime_ms, keep, row.map_or(Rev::START, |row| row.rev));
    }

    fn add_step(&mut self, path: String, version: Version, mtime_ms: i64, keep: Keep, rev: Rev) {
        if keep == Keep::InDoubt {
            self.doubted = self.doubted.max(Some(rev));
        }
        self.shared_dirs.remove(&path);
        self.planned.insert(path.clone(), (!version.is_deleted()).then(|| version.is_dir()));
        let origin = if self.cursor.is_some() { Origin::Host } else { Origin::Local };
        self.steps.push(Step { path, version, origin, mtime_ms, keep });
    }
}
