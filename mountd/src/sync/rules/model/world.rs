//! A host and a sandbox, and all that can happen to them.

use std::rc::Rc;

use ipc::workspace::{Cursor, SessionId};
use store::Table;

use super::exemption::Exemption;
use super::host_tree::HostTree;
use super::judge::Outcome;
use super::ledger::{Claims, Ledger};
use super::sandbox::Sandbox;
use super::tree::{Edit, Entry, PATHS, Tree};

/// Syncs that it may take to agree, and then to find nothing more to send.
const ROUNDS: usize = 5;
/// The host's times and bytes are numbered from here, and those of commands from 1.
const HOST_TIMES: u8 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Host(Edit),
    Command(Edit),
    /// A command puts an ignored file in `a`.
    Ignored,
    /// The daemon records what commands did, as it does for an open `/api/changes`.
    Settle,
    /// The daemon drops the rows of deleted paths.
    Forget,
    /// One block of a push.
    Push(Size, Lost),
    /// One batch of the pull that follows a command. Only the first asks for a window.
    Pull(Size, Lost),
    /// A whole pull, in which a command writes or deletes a file after its entry has been chosen.
    Race(Edit),
    /// One block of `Workspace.pull()`.
    Block(Size, Lost),
    Pack(Size, Lost),
    /// `Workspace.pull()` fixes its end, as for `sync: "defer"`.
    Defer(Lost),
    Cut,
    Restart,
    NewSecret,
    NewHost,
    LoseIndex,
    Backup,
    Restore,
}

/// How many entries go in a batch or block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    All,
    One,
}

/// The message at which the connection is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    No,
    Request,
    Answer,
    /// The empty push that follows what was pulled.
    Ack,
    AckAnswer,
}

impl Size {
    pub fn limit(self) -> usize {
        if self == Self::One { 1 } else { usize::MAX }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub host: HostTree,
    pub fetched: Cursor,
    /// The ends of operations that were begun and not finished.
    pub push_target: Option<u64>,
    pub pull_target: Option<u64>,
    /// What is left of a pull: its entries, its end, and the push cursor that the daemon reported.
    pub stream: Option<(Vec<Entry>, Cursor, Cursor)>,
    pub session: Option<SessionId>,

    pub sandbox: Sandbox,
    /// The sandbox's tree as the ledger last saw it.
    pub settled: Tree,
    backup: Option<Rc<(Sandbox, Claims)>>,
    pub secret: &'static str,
    starts: u64,
    host_edits: u8,
    command_edits: u8,
    pub ledger: Ledger,
    /// Nothing that follows can be judged.
    is_void: bool,
    pub prints_messages: bool,
}

pub fn checked<T>(result: store::Result<T>) -> T {
    result.expect("a table in memory")
}

impl World {
    pub fn new() -> Self {
        let sandbox = Sandbox::new();
        let mut world = Self {
            host: HostTree::new(HOST_TIMES - 1),
            fetched: Cursor::default(),
            push_target: None,
            pull_target: None,
            stream: None,
            session: None,

            settled: sandbox.tree.clone(),
            sandbox,
            backup: None,
            secret: "first",
            starts: 0,
            host_edits: 0,
            command_edits: 0,
            ledger: Ledger::default(),
            is_void: false,
            prints_messages: false,
        };
        world.start();
        world
    }

    /// A window's entries are fixed, so what commands do during a pull may as well come after it.
    pub fn allows(&self, action: Action) -> bool {
        match action {
            _ if self.is_void => false,
            Action::Pull(_, Lost::Answer) => self.stream.is_none(),
            Action::Host(_) | Action::Pull(..) | Action::Cut => true,
            _ if self.stream.is_some() => false,
            Action::Backup => self.backup.is_none(),
            Action::Restore => self.backup.is_some(),
            Action::Defer(_) => self.pull_target.is_none(),
            _ => true,
        }
    }

    pub fn act(&mut self, action: Action) -> Outcome {
        match action {
            Action::Host(edit) => self.edit_host(edit),
            Action::Command(edit) => self.command(edit),
            Action::Race(edit) => self.race(edit)?,
            Action::Ignored => self.sandbox.add_ignored_file(),
            Action::Settle => self.settle(),
            Action::Forget => self.sandbox.forget(),
            Action::Push(size, lost) => drop(self.push(size, lost)?),
            Action::Pull(size, lost) => drop(self.pull(size, lost)?),
            Action::Block(size, lost) => self.pull_block(size, false, lost)?,
            Action::Pack(size, lost) => self.pull_block(size, true, lost)?,
            Action::Defer(lost) => self.fix_pull_target(lost)?,
            Action::Cut => (self.session, self.stream) = (None, None),
            Action::Restart => self.start(),
            Action::NewSecret => {
                self.secret = if self.secret == "first" { "second" } else { "first" };
                self.note_commands();
                self.start_after_loss(&self.ledger.sandbox.clone());
            }
            Action::NewHost => {
                if self.sandbox.rules.highest.rev == 0 && self.fetched.rev > 0 {
                    self.give_up(Exemption::UnprovedHost);
                }
                self.note_commands();
                (self.host, self.fetched) =
                    (HostTree::new(HOST_TIMES + self.host_edits), Cursor::default());
                self.host_edits += 1;
                (self.push_target, self.pull_target, self.session) = (None, None, None);
                self.ledger.note_new_host(&self.sandbox.tree);
            }
            Action::LoseIndex => {
                self.note_commands();
                (self.sandbox.rows, self.sandbox.rules) = Default::default();
                self.start_after_loss(&self.ledger.sandbox.clone());
            }
            Action::Backup => {
                self.start();
                self.backup = Some(Rc::new((self.sandbox.clone(), self.ledger.sandbox.clone())));
            }
            Action::Restore => {
                let (sandbox, mut unsent) = Rc::unwrap_or_clone(self.backup.take().unwrap());
                if self.fetched.rev > sandbox.rows.seen_rev().0 {
                    unsent.clear();
                }
                (self.settled, self.sandbox) = (sandbox.tree.clone(), sandbox);
                self.ledger.losers.clear();
                self.start_after_loss(&unsent);
            }
        }
        self.ledger.judge_recovery(&self.sandbox)
    }

    pub fn give_up(&mut self, excuse: Exemption) {
        self.ledger.exemptions.insert(excuse);
        self.is_void = true;
    }

    fn edit_host(&mut self, edit: Edit) {
        let (rev, time) = (self.host.rev, HOST_TIMES + self.host_edits);
        let calls = self.host.tree.calls(edit, time);
        self.host_edits += u8::from(!calls.is_empty());
        calls.into_iter().for_each(|call| self.host.call(call, time));
        for path in PATHS.into_iter().filter(|path| self.host.last_rev(path) > Some(rev)) {
            self.ledger.note_host_edit(path);
        }
    }

    pub fn command(&mut self, edit: Edit) {
        let calls = self.sandbox.tree.calls(edit, self.command_edits + 1);
        self.command_edits += u8::from(!calls.is_empty());
        calls.into_iter().for_each(|call| self.sandbox.call(call, self.command_edits));
    }

    pub fn note_commands(&mut self) {
        if self.settled != self.sandbox.tree {
            self.ledger.note_commands(&self.settled, &self.sandbox.tree);
            self.settled = self.sandbox.tree.clone();
        }
    }

    pub fn settle(&mut self) {
        self.note_commands();
        checked(self.sandbox.settle());
    }

    fn start(&mut self) {
        self.note_commands();
        (self.starts, self.session) = (self.starts + 1, None);
        checked(self.sandbox.start(self.starts * 1000));
    }

    fn start_after_loss(&mut self, unsent: &Claims) {
        self.ledger.note_loss(&self.host.tree, &self.sandbox.tree, unsent, self.fetched.rev > 0);
        self.start();
    }

    /// Syncs with no cut until nothing is left to send, or `is_known` to end well from there.
    pub fn converge(&mut self, mut is_known: impl FnMut(&Self) -> bool) -> Outcome {
        if self.stream.is_some() {
            self.pull(Size::All, Lost::No)?;
        }
        for _ in 0..ROUNDS {
            if self.is_void || is_known(self) {
                return Ok(());
            }
            let is_resumed = self.push_target.is_some();
            let was_busy = self.push(Size::All, Lost::No)? | self.pull(Size::All, Lost::No)?;
            self.ledger.judge_recovery(&self.sandbox)?;
            let is_waiting = self.host.pushed < Cursor::through(self.host.rev);
            if !is_resumed && !was_busy && !is_waiting {
                return self.ledger.judge_end(&self.host.tree, &self.sandbox);
            }
        }
        Err("syncs do not come to an end".into())
    }
}
