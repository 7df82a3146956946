//! What is known of the host, and how its cursors add to that.

use std::collections::BTreeSet;

use ipc::workspace::{Cursor, SessionId};
use serde::{Deserialize, Serialize};
use store::version::{Summary, Version};
use store::{Origin, Past, Result, Rev, Row, Table};

use super::Rule;

/// Past this many, the oldest copies in doubt simply stay.
const MAX_DOUBTS: usize = 256;

/// Stored in the index: changing it changes the format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Host {
    /// Stands for the secret.
    pub(super) tag: String,
    pub(super) ignore: Vec<String>,

    /// The push cursor that the host is told.
    pub(super) applied: Cursor,
    /// The highest that it has sent. An entry up to here is a repeat.
    pub(super) highest: Cursor,
    /// The highest that came with entries. The same host never sends a whole cursor below it.
    pub(super) floor: Cursor,
    /// It has been asked to push everything, and has not finished.
    pub(super) is_refilling: bool,
    /// A push may have had a path as seen through a symlink. Only a refill shows what is really there.
    pub(super) may_be_misled: bool,
    /// It has finished a push since the daemon started, or since it was last doubted.
    pub(super) has_pushed: bool,
    /// Rows of unknown origin wait for that.
    pub(super) is_awaited: bool,

    /// The end of the furthest window that this host was given.
    pub(super) offered: Rev,
    /// The table's rev when the latest window was chosen.
    pub(super) selected: Rev,
    /// The end of that window, if a push has followed it on its connection. It was probably read.
    pub(super) taken: Rev,
    /// Even then, the host may have stopped before its end.
    pub(super) may_be_cut_short: bool,
    pub(super) fetched: Proof,
    /// Echoes of this much come no later than the next whole push.
    pub(super) due: Proof,
    /// No echo of this much can come any more.
    pub(super) answered: Proof,
    pub(super) has_pushed_since_fetch: bool,
    pub(super) reader: Reader,

    pub(super) connection: Connection,
    /// Directories that the host deleted, and that still held something with a row.
    pub(super) remnants: BTreeSet<String>,
    /// Copies of versions that the host may have fetched before it replaced them.
    pub(super) doubts: Vec<(String, Rev)>,
}

/// The host has applied every local version through one rev that was still current at another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Proof {
    pub through: Rev,
    pub as_of: Rev,
}

impl Proof {
    pub fn covers(self, past: &Past) -> bool {
        past.origin == Origin::Local && past.rev <= self.through && past.until > self.as_of
    }
}

/// Who has been seen to hold a fetch cursor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Reader {
    #[default]
    Nobody,
    ThisHost,
    /// One from before the host was last doubted.
    EarlierHost,
}

/// The latest connection to sync. Whatever came on one connection came from one host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Connection {
    pub session: Option<SessionId>,
    /// The table's rev when it began.
    pub since: Rev,
    /// The end of the latest window that it was given.
    pub offered: Rev,
    /// The host may have left that one unread, with no cut.
    #[serde(default)]
    pub is_unsure: bool,
}

/// What a fetch has shown about a directory of copies in doubt.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Needless(String),
    Conflict(String),
}

impl Host {
    /// The push cursor to report, by a daemon with these settings.
    pub fn applied(&self, tag: &str, ignore: &[String]) -> Cursor {
        let is_current = self.tag == tag && self.ignore == ignore;
        if is_current { self.applied.clone() } else { Cursor::default() }
    }

    /// The host has fetched this far, as far as anyone can tell before its next fetch.
    pub fn delivered(&self) -> Rev {
        self.fetched.through
    }

    /// No host needs a delete up to this rev, or can echo it.
    pub fn answered(&self) -> Rev {
        self.answered.through
    }

    pub fn note_start(&mut self) {
        self.has_pushed = false;
        if self.is_awaited {
            self.ask_for_refill();
        }
    }

    /// Call before anything else that touches `rows`.
    pub fn catch_up(&mut self, rows: &mut impl Table, tag: &str, ignore: &[String]) -> Result<()> {
        if self.tag != tag || self.ignore != ignore {
            if self.tag != tag && *self != Self::default() {
                self.connection = Connection::default();
                self.doubt(rows)?;
            }
            (self.tag, self.ignore) = (tag.to_owned(), ignore.to_vec());
            self.ask_for_refill();
        }
        if self.is_awaited && self.has_pushed {
            self.is_awaited = false;
            for_each_row(rows, Rev::START, |rows, row| match row.origin {
                Origin::Unknown => rows.renew(row),
                _ => Ok(()),
            })?;
        }
        Ok(())
    }

    fn ask_for_refill(&mut self) {
        (self.applied, self.is_refilling) = (Cursor::default(), true);
    }

    /// This may be another host, so nothing counts as exchanged until it shows what it holds.
    pub(super) fn doubt(&mut self, rows: &mut impl Table) -> Result<()> {
        for_each_row(rows, Rev::START, |rows, row| {
            let is_live = !row.version.is_deleted();
            let origins = row.past.iter_mut().map(|past| &mut past.origin);
            let shown = origins.chain(is_live.then_some(&mut row.origin));
            let doubted = shown.filter(|origin| **origin == Origin::Host);
            match doubted.map(|origin| *origin = Origin::Unknown).count() {
                0 => Ok(()),
                _ => rows.save(row),
            }
        })?;
        (self.is_awaited, self.has_pushed) = (true, false);
        self.forget_fetches();
        self.offered = self.connection.offered;
        if self.reader == Reader::ThisHost {
            self.reader = Reader::EarlierHost;
        }
        Ok(())
    }

    fn forget_fetches(&mut self) {
        (self.offered, self.fetched, self.due, self.answered) = Default::default();
        (self.taken, self.has_pushed_since_fetch) = Default::default();
    }

    pub(super) fn connect(&mut self, session: SessionId, rows: &impl Table) {
        if self.connection.session != Some(session) {
            self.connection =
                Connection { session: Some(session), since: rows.rev(), ..Connection::default() };
        }
    }

    /// Takes in the cursor that a fetch starts from. Rows through `found` were there at the start.
    pub fn begin_fetch(
        &mut self,
        rows: &mut impl Table,
        session: SessionId,
        after: &Cursor,
        found: Rev,
    ) -> Result<Vec<Verdict>> {
        let is_reconnected = self.connection.session != Some(session);
        self.connect(session, rows);
        self.taken = Rev::START;
        let is_foreign = Rev(after.rev) > rows.seen_rev();
        let through = Rev(after.rev).min(rows.rev());
        if after.rev == 0 && self.reader != Reader::Nobody {
            self.meet_empty_reader(rows)?;
        } else if is_reconnected && !Rule::OneHost.holds() {
            self.reader = Reader::ThisHost;
            self.meet_empty_reader(rows)?;
        } else if is_foreign && Rule::Stale.holds() {
            self.withhold(rows, through, found)?;
        }
        if self.applied.path.is_none() {
            self.review_remnants(rows)?;
            if self.may_be_misled {
                self.ask_for_refill();
            }
        }
        // One that is ahead of the table is about to start from nothing, and is the same host.
        let holds_cursor = after.rev > 0 && Rev(after.rev) <= rows.rev();
        self.reader = if holds_cursor { Reader::ThisHost } else { Reader::Nobody };
        if through != self.fetched.through {
            let as_of = if is_foreign { rows.rev() } else { self.selected };
            self.fetched = Proof { through, as_of };
        }
        // The push that followed the last pull may have been a resumed one, but the next is not.
        if std::mem::take(&mut self.has_pushed_since_fetch) {
            self.due = self.fetched;
        }
        let judge = |(copies, rev)| match !is_foreign && rev <= Rev(after.rev) {
            true => Verdict::Needless(copies),
            false => Verdict::Conflict(copies),
        };
        Ok(self.doubts.drain(..).map(judge).collect())
    }

    /// One that commands have emptied is theirs now. Nothing in it would lead to its being offered.
    fn review_remnants(&mut self, rows: &mut impl Table) -> Result<()> {
        for dir in std::mem::take(&mut self.remnants).into_iter().rev() {
            if let Some(mut row) = rows.get(&dir)?.filter(|row| row.origin == Origin::Remnant) {
                if rows.live_below(&dir)?.is_empty() {
                    rows.renew(&mut row)?;
                } else {
                    self.remnants.insert(dir);
                }
            }
        }
        Ok(())
    }

    /// Another host: it holds nothing from here, and is offered all that it has not pushed.
    fn meet_empty_reader(&mut self, rows: &mut impl Table) -> Result<()> {
        let own_after = match self.reader {
            Reader::ThisHost => self.connection.since,
            _ => Rev::START,
        };
        let is_own = |origin, rev| origin == Origin::Host && rev > own_after;
        for_each_row(rows, Rev::START, |rows, row| {
            let before = (row.origin, row.past.len());
            row.past.retain(|past| is_own(past.origin, past.rev));
            if row.origin != Origin::Remnant && !is_own(row.origin, row.rev) {
                row.origin = Origin::Local;
            }
            if before == (row.origin, row.past.len()) { Ok(()) } else { rows.save(row) }
        })?;
        if self.reader == Reader::ThisHost || self.is_awaited {
            (self.highest, self.floor) = Default::default();
        }
        self.is_awaited = false;
        self.forget_fetches();
        Ok(())
    }

    /// The host's cursor has passed rows that it never got from this table, and may hold newer ones.
    fn withhold(&mut self, rows: &mut impl Table, after: Rev, found: Rev) -> Result<()> {
        let has_pushed = self.has_pushed;
        for_each_row(rows, self.fetched.through, |rows, row| match row.origin {
            Origin::Local if has_pushed && row.rev <= after => {
                row.origin = Origin::Unknown;
                rows.renew(row)
            }
            Origin::Local if !has_pushed && row.rev <= after.max(found) => {
                row.origin = Origin::Unknown;
                rows.save(row)
            }
            _ => Ok(()),
        })?;
        if !has_pushed {
            self.is_awaited = true;
            self.ask_for_refill();
        }
        Ok(())
    }

    /// Takes in the cursor of a push that has been applied.
    pub fn finish_push(&mut self, cursor: &Cursor, had_entries: bool) {
        if cursor.path.is_none() {
            if *cursor > self.highest {
                (self.answered, self.due) = (self.due, self.fetched);
                self.has_pushed_since_fetch = true;
                let is_read = self.connection.offered > Rev::START && !self.connection.is_unsure;
                if !had_entries && is_read {
                    self.reader = Reader::ThisHost;
                }
            }
            (self.has_pushed, self.is_refilling) = (true, false);
        }
        if had_entries {
            self.floor = self.floor.clone().max(cursor.clone());
        }
        self.highest = self.highest.clone().max(cursor.clone());
        self.applied = cursor.clone();
    }

    /// The directory `copies` is needless if the host has fetched through `rev`.
    pub fn note_doubt(&mut self, copies: String, rev: Rev) {
        self.doubts.drain(..self.doubts.len().saturating_sub(MAX_DOUBTS - 1));
        self.doubts.push((copies, rev));
    }

    /// Whether the host has surely had the row's version.
    pub(super) fn has(&self, row: &Row) -> bool {
        row.origin == Origin::Host
            || (row.origin == Origin::Local && row.rev <= self.fetched.through)
    }

    pub(super) fn was_offered(&self, row: &Row) -> bool {
        row.origin == Origin::Local && row.rev <= self.offered
    }

    pub(super) fn may_hold_symlink(&self, row: &Row, may_have_row: bool) -> bool {
        let is_symlink = |past: &Past| matches!(past.summary, Summary::Symlink { .. });
        (may_have_row && matches!(row.version, Version::Symlink { .. }))
            || self.may_know(row).iter().any(is_symlink)
    }

    /// The earlier versions that the host may hold or echo, oldest first.
    pub(super) fn may_know<'a>(&self, row: &'a Row) -> &'a [Past] {
        if row.origin == Origin::Local && row.rev <= self.answered.through {
            return &[];
        }
        &row.past[row.past.iter().rposition(|past| self.answered.covers(past)).unwrap_or(0)..]
    }
}

/// Visits the rows after `rev` in order, and not those that get a new rev meanwhile.
fn for_each_row<T: Table>(
    rows: &mut T,
    mut rev: Rev,
    mut visit: impl FnMut(&mut T, &mut Row) -> Result<()>,
) -> Result<()> {
    let end = rows.rev();
    loop {
        let page = rows.after(rev)?;
        let Some(last) = page.last().filter(|_| rev < end) else { return Ok(()) };
        rev = last.rev;
        page.into_iter()
            .filter(|row| row.rev <= end)
            .try_for_each(|mut row| visit(rows, &mut row))?;
    }
}
