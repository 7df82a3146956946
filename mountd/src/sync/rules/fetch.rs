//! Which entries a fetch is offered, and in which order.

use std::collections::HashMap;

use ipc::workspace::{Cursor, Hash};
use store::version::{Summary, Version};
use store::{Origin, Past, Result, Rev, Row, Table, path};

use super::Host;

/// The entries with `after < (rev, path) <= through`.
pub struct Span<'a> {
    pub after: &'a Cursor,
    pub through: &'a Cursor,
    /// Gives a path the form that it has in a cursor.
    pub to_wire: &'a dyn Fn(&str) -> String,
    /// The caller may stop after a look at the count.
    pub is_pack: bool,
    /// The caller named the window's end, so it may stop after any entry.
    pub is_bounded: bool,
}

/// One entry. Its rev is below its row's when it has to go before another.
pub struct Offer<'a> {
    pub cursor: Cursor,
    pub row: &'a Row,
    pub what: Offered,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offered {
    /// The row's version, which is not a delete.
    Version,
    Delete {
        prior: Option<Hash>,
    },
}

/// What the host has at a path, once it has applied the entries so far.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Above {
    Dir,
    /// Perhaps nothing, but no symlink.
    Unsure,
    /// Perhaps a symlink, which the host would follow.
    Perilous,
    /// What replaced a symlink, or is one. Nothing is below it.
    Closed,
}

struct Selection<'a, T, F> {
    host: &'a Host,
    rows: &'a mut T,
    span: &'a Span<'a>,
    take: F,
    above: HashMap<String, Above>,
}

impl Host {
    /// Shows `take` each entry in order, until it says that it has no room for one.
    /// Returns where the host's cursor stands after those that it took.
    pub fn select(
        &mut self,
        rows: &mut impl Table,
        span: &Span<'_>,
        mut take: impl FnMut(&Offer<'_>) -> bool,
    ) -> Result<Cursor> {
        let mut last = span.after.clone();
        let take = |offer: Offer<'_>| take(&offer).then(|| last = offer.cursor).is_some();
        let selected = rows.rev();
        let is_drained = Selection { host: self, rows, span, take, above: HashMap::new() }.run()?;
        let end = if is_drained { span.through.clone() } else { last };
        rows.note_seen(Rev(end.rev).max(self.fetched.through));
        (self.offered, self.selected) = (self.offered.max(Rev(end.rev)), selected);
        // A pull after a command gives up while a push is unfinished.
        self.connection.is_unsure = span.is_pack || self.applied.path.is_some();
        self.connection.offered = Rev(end.rev);
        self.may_be_cut_short = span.is_bounded || self.connection.is_unsure;
        Ok(end)
    }

    /// What went out under `rev` was `sent`, a later state of the file, or nothing at all.
    /// Either way the host's cursor passes the entry, so the path has to be offered again.
    pub fn note_substitute(
        rows: &mut impl Table,
        mut row: Row,
        rev: Rev,
        sent: Option<(Summary, i64)>,
    ) -> Result<()> {
        if row.origin == Origin::Host {
            return Ok(());
        }
        if row.rev <= rows.seen_rev() {
            rows.renew(&mut row)?;
        }
        for past in row.past.iter_mut().filter(|past| past.rev == rev) {
            past.origin = Origin::Unknown;
        }
        if let Some((summary, mtime_ms)) = sent {
            remember(&mut row, rev, summary, mtime_ms);
        }
        rows.save(&mut row)
    }
}

impl<T: Table, F: FnMut(Offer<'_>) -> bool> Selection<'_, T, F> {
    /// False if `take` ran out of room.
    fn run(mut self) -> Result<bool> {
        let mut rev = Rev(self.span.after.rev).just_before();
        loop {
            let page = self.rows.after(rev)?;
            let Some(last) = page.last() else { return Ok(true) };
            rev = last.rev;
            for row in page {
                if row.rev.just_before().0 > self.span.through.rev {
                    return Ok(true);
                }
                if row.origin == Origin::Local && !self.offer_row(row)? {
                    return Ok(false);
                }
            }
        }
    }

    fn offer_row(&mut self, mut row: Row) -> Result<bool> {
        if self.above.contains_key(&row.path) {
            // It may have been stored again since its page was read.
            row = self.rows.get(&row.path)?.unwrap_or(row);
        }
        let cursor = self.cursor(row.rev, &row.path);
        if cursor <= *self.span.after || cursor > *self.span.through {
            return Ok(true);
        }
        let known = self.host.may_know(&row).len();
        let mut has_changed = row.past.drain(..row.past.len() - known).count() > 0;
        let what = self.what(&row);
        let clearing = self.clearing_prior(&row);
        let first_rev = row.rev.just_before();
        let is_live = |past: &Past| past.summary != Summary::Deleted;
        let is_needed = !row.version.is_deleted() || row.past.iter().any(is_live);
        for dir in path::ancestors(&row.path).filter(|_| is_needed) {
            match self.above(dir)? {
                Above::Dir => continue,
                Above::Unsure if row.version.is_deleted() => continue,
                Above::Closed => {}
                Above::Unsure | Above::Perilous if !self.offer_early(dir, first_rev)? => {
                    return Ok(false);
                }
                Above::Unsure | Above::Perilous => {}
            }
            if self.above(dir)? == Above::Closed {
                return Ok(true);
            }
        }
        if let Some(prior) = clearing {
            if !self.offer(first_rev, &row, Offered::Delete { prior: Some(prior) }) {
                return Ok(false);
            }
            has_changed |= remember(&mut row, first_rev, Summary::Deleted, 0);
        }
        if has_changed {
            self.rows.save(&mut row)?;
        }
        if is_needed && !self.offer(row.rev, &row, what) {
            return Ok(false);
        }
        if is_needed && (row.version.content().is_none() || self.above.contains_key(&row.path)) {
            let state = self.once_told(&row);
            self.above.insert(row.path, state);
        }
        Ok(true)
    }

    /// Offers a directory, or what took its place, ahead of a path below it.
    fn offer_early(&mut self, path: &str, rev: Rev) -> Result<bool> {
        let Some(mut row) = self.rows.get(path)? else { return Ok(true) };
        if !self.offer(rev, &row, self.what(&row)) {
            return Ok(false);
        }
        if row.origin != Origin::Local {
            self.rows.renew(&mut row)?;
        }
        let (summary, mtime_ms) = (row.version.summary(), row.mtime_ms);
        remember(&mut row, rev, summary, mtime_ms);
        self.rows.save(&mut row)?;
        self.above.insert(path.to_owned(), self.once_told(&row));
        Ok(true)
    }

    fn offer(&mut self, rev: Rev, row: &Row, what: Offered) -> bool {
        let cursor = self.cursor(rev, &row.path);
        cursor <= *self.span.after || (self.take)(Offer { cursor, row, what })
    }

    fn cursor(&self, rev: Rev, path: &str) -> Cursor {
        Cursor { rev: rev.0, path: Some((self.span.to_wire)(path)) }
    }

    /// A delete that follows another has no `prior`, so it spares whatever the host has made since.
    fn what(&self, row: &Row) -> Offered {
        if !row.version.is_deleted() {
            return Offered::Version;
        }
        Offered::Delete { prior: self.likeliest(row, |_| true) }
    }

    /// The host ignores a file whose bytes it has, so a change of mode alone needs a delete first.
    fn clearing_prior(&self, row: &Row) -> Option<Hash> {
        let Version::File { mode, .. } = row.version else { return None };
        self.likeliest(row, |other| {
            matches!(other, Summary::File { mode: other, .. } if *other != mode)
                && other.equals_but_for_mode(&row.version.summary())
        })
    }

    /// Of the versions that the host may hold and that `fits` picks, the last that its cursor passed.
    fn likeliest(&self, row: &Row, fits: impl Fn(&Summary) -> bool) -> Option<Hash> {
        let is_passed =
            |past: &Past| past.origin == Origin::Host || past.rev.0 <= self.span.after.rev;
        let fitting = self.host.may_know(row).iter().filter(|past| fits(&past.summary));
        fitting.max_by_key(|past| is_passed(past))?.summary.digest()
    }

    fn above(&mut self, path: &str) -> Result<Above> {
        if let Some(&known) = self.above.get(path) {
            return Ok(known);
        }
        let state = match self.rows.get(path)? {
            None => Above::Dir,
            Some(row) if self.host.has(&row) => self.once_told(&row),
            Some(row) if self.host.may_hold_symlink(&row, row.rev <= self.rows.seen_rev()) => {
                Above::Perilous
            }
            Some(_) => Above::Unsure,
        };
        self.above.insert(path.to_owned(), state);
        Ok(state)
    }

    fn once_told(&self, row: &Row) -> Above {
        match row.version {
            Version::Dir { .. } => Above::Dir,
            _ if self.host.may_hold_symlink(row, true) => Above::Closed,
            _ => Above::Unsure,
        }
    }
}

/// Notes an offer that the row's own rev does not stand for. False if it is known already.
fn remember(row: &mut Row, rev: Rev, summary: Summary, mtime_ms: i64) -> bool {
    let offer = Past { rev, until: row.rev, origin: Origin::Unknown, summary, mtime_ms };
    let is_new = row.past.last() != Some(&offer);
    row.past.extend(is_new.then_some(offer));
    is_new
}
