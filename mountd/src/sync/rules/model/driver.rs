//! How the host pushes and pulls, one block or batch at a time.

use ipc::workspace::{Cursor, SessionId};
use store::Table;

use super::exemption::Exemption;
use super::host_tree::cursor;
use super::judge::Outcome;
use super::sandbox::Window;
use super::tree::{Edit, Entry, PATHS};
use super::world::{Lost, Size, World, checked};

impl World {
    /// Begins a call, on a new connection if the last was cut.
    fn call(&mut self) -> SessionId {
        let applied = checked(self.sandbox.catch_up(self.secret));
        *self.session.get_or_insert_with(|| {
            self.ledger.window.is_connected = false;
            if applied < self.host.pushed {
                self.host.pushed = Cursor::default();
            }
            // The rules remember only the latest, so two numbers serve, and more states coincide.
            SessionId(self.sandbox.rules.connection.session.map_or(0, |last| 1 - last.0))
        })
    }

    fn print(&self, call: &str, end: &Cursor, entries: &[Entry]) {
        if self.prints_messages {
            let entries: Vec<_> = entries.iter().map(Entry::to_string).collect();
            println!(
                "    {call} to {}{}: {}",
                end.rev,
                end.path.as_deref().unwrap_or_default(),
                entries.join(", ")
            );
        }
    }

    fn lose(&mut self, lost: Lost, at: Lost) -> bool {
        self.session.take_if(|_| lost == at);
        lost == at
    }

    /// Whether there were entries to send.
    pub fn push(&mut self, size: Size, lost: Lost) -> Outcome<bool> {
        self.call();
        let target = *self.push_target.get_or_insert(self.host.rev);
        if self.host.pushed >= Cursor::through(target) {
            self.push_target = None;
            return Ok(false);
        }
        let mut entries = self.host.changes(target);
        let mut end = Cursor::through(target);
        if entries.len() > size.limit() {
            entries.truncate(1);
            end = cursor(entries[0].rev, entries[0].path);
            if self.host.last_rev(entries[0].path) != Some(end.rev) {
                self.give_up(Exemption::SkippedByAlias);
                return Ok(true);
            }
        }
        if self.lose(lost, Lost::Request) {
            return Ok(true);
        }
        for (path, link) in self.host.aliases(&end) {
            if entries.iter().all(|entry| entry.path != link) {
                self.ledger.note_alias(path);
            }
        }
        self.send(&end, &entries)?;
        if end.path.is_none() {
            self.ledger.is_host_new = false;
            self.ledger.left_out =
                PATHS.into_iter().filter(|path| self.host.last_rev(path) > Some(target)).collect();
        }
        if !self.lose(lost, Lost::Answer) {
            self.push_target.take_if(|_| end.path.is_none());
            self.host.pushed = end;
        }
        Ok(true)
    }

    fn send(&mut self, end: &Cursor, entries: &[Entry]) -> Outcome {
        let session = self.call();
        self.print("push", end, entries);
        self.ledger.note_push(entries);
        if entries.is_empty() {
            checked(self.sandbox.push(session, end, entries));
            return Ok(());
        }
        self.settle();
        checked(self.sandbox.push(session, end, entries));
        let old = std::mem::replace(&mut self.settled, self.sandbox.tree.clone());
        self.ledger.judge_push(entries, &old, &self.settled)
    }

    fn fetch(&mut self, through: Option<u64>, pack: Option<usize>) -> Outcome<Window> {
        let caller = (self.secret, self.call());
        self.settle();
        let window = checked(self.sandbox.fetch(caller, &self.fetched, through, pack));
        self.print("fetch", &window.end, &window.entries);
        let mut last = self.fetched.clone();
        for next in window.entries.iter().map(|entry| cursor(entry.rev, entry.path)) {
            if next <= last || next > window.end {
                return Err(format!("a window is out of order: {:?}", window.entries));
            }
            last = next;
        }
        self.ledger.note_window(&window.entries, pack.is_some() || window.applied.path.is_some());
        Ok(window)
    }

    /// Asks for the window of a pull after a command. False if the host gives up on it.
    fn open_stream(&mut self, lost: Lost) -> Outcome<bool> {
        let mut window = self.fetch(None, None)?;
        if self.lose(lost, Lost::Answer) {
            return Ok(false);
        }
        if window.applied.rev < self.host.pushed.rev {
            self.host.pushed = Cursor::default();
            window = self.fetch(None, None)?;
        }
        // It does so while its push cursor is in the middle of a rev.
        let goes_on = window.applied >= Cursor::through(self.host.pushed.rev);
        self.stream = goes_on.then_some((window.entries, window.end, window.applied));
        Ok(goes_on)
    }

    pub fn race(&mut self, edit: Edit) -> Outcome {
        let (Edit::Write(path) | Edit::Delete(path)) = edit else { unreachable!() };
        if !self.open_stream(Lost::No)? {
            return Ok(());
        }
        self.command(edit);
        self.note_commands();
        let (entries, ..) = self.stream.as_mut().unwrap();
        checked(self.sandbox.substitute(entries, path));
        let claim = self.ledger.sandbox.get(path).copied();
        self.pull(Size::All, Lost::No)?;
        // The daemon cannot be sure of what it sent, and offers the path again.
        self.ledger.sandbox.extend(claim.map(|claim| (path, claim)));
        Ok(())
    }

    /// Whether there were entries to apply.
    pub fn pull(&mut self, size: Size, lost: Lost) -> Outcome<bool> {
        if self.stream.is_none() && !self.open_stream(lost)? {
            return Ok(true);
        }
        let (mut entries, end, mut applied) = self.stream.take().unwrap();
        let rest = entries.split_off(entries.len().min(size.limit()));
        if let Some(last) = entries.last() {
            self.fetched = cursor(last.rev, last.path);
            self.apply(&entries, &mut applied, lost)?;
        }
        if entries.len() == size.limit() {
            self.stream = Some((rest, end, applied));
        } else {
            self.fetched = end.max(self.fetched.clone());
        }
        Ok(!entries.is_empty())
    }

    pub fn fix_pull_target(&mut self, lost: Lost) -> Outcome {
        self.call();
        self.settle();
        let target = self.sandbox.rows.rev().0;
        self.fetch(Some(target), Some(usize::MAX))?;
        self.pull_target = (!self.lose(lost, Lost::Answer)).then_some(target);
        Ok(())
    }

    pub fn pull_block(&mut self, size: Size, is_pack: bool, lost: Lost) -> Outcome {
        if self.pull_target.is_none() {
            self.fix_pull_target(Lost::No)?;
        }
        let target = Cursor::through(self.pull_target.unwrap());
        if self.fetched < target {
            let Window { mut entries, mut end, mut applied } =
                self.fetch(Some(target.rev), is_pack.then_some(size.limit()))?;
            if self.lose(lost, Lost::Answer) {
                return Ok(());
            }
            if !is_pack && entries.len() >= size.limit() {
                entries.truncate(1);
                end = cursor(entries[0].rev, entries[0].path);
            }
            self.fetched = end;
            self.apply(&entries, &mut applied, lost)?;
        }
        self.pull_target.take_if(|_| self.fetched >= target);
        Ok(())
    }

    /// Applies a batch, and moves the push cursor past it if there was nothing else to push.
    fn apply(&mut self, batch: &[Entry], applied: &mut Cursor, lost: Lost) -> Outcome {
        let (start, is_clean) = (self.host.rev, self.host.has_nothing_to_push());
        let own_through = if is_clean { start } else { u64::MAX };
        let mut refused = vec![];
        for entry in batch {
            if !self.apply_entry(entry, own_through)? {
                refused.push(entry);
            }
        }
        refused.sort_by_key(|entry| usize::MAX - entry.path.len());
        for entry in refused {
            if self.host.is_empty_dir(entry.path) {
                self.apply_entry(entry, own_through)?;
            }
        }
        let is_due = is_clean && *applied >= self.host.pushed && self.host.rev > start;
        if is_due && self.session.is_some() && !self.lose(lost, Lost::Ack) {
            let end = Cursor::through(self.host.rev);
            self.send(&end, &[])?;
            if !self.lose(lost, Lost::AckAnswer) {
                (self.host.pushed, *applied) = (end.clone(), end);
            }
        }
        Ok(())
    }

    fn apply_entry(&mut self, entry: &Entry, own_through: u64) -> Outcome<bool> {
        let (old, real) = (self.host.tree.clone(), self.host.resolve(entry.path));
        let is_done = self.host.apply(entry, own_through);
        let pulled = (entry, real.unwrap_or(entry.path));
        self.ledger.judge_pull(pulled, &old, &self.host.tree, &self.sandbox.tree)?;
        Ok(is_done)
    }
}
