//! Whether what a sync did is right, by the ledger.

use store::{Rev, path};

use super::exemption::Exemption::{self, *};
use super::ledger::{Claim, Claims, Ledger};
use super::sandbox::Sandbox;
use super::tree::{Entry, PATHS, Path, Shape, Tree, is_below};

/// The error says what the rules did wrong.
pub type Outcome<T = ()> = Result<T, String>;

/// A claim on another path that leaves `path`, which was `old`, no choice but to be as in `tree`.
fn forcing(claims: &Claims, tree: &Tree, path: Path, old: Shape) -> Option<Claim> {
    let forces = |other: Path| match tree.shape(path) {
        Shape::Gone => is_below(path, other) && tree.shape(other).is_leaf(),
        Shape::Dir { .. } => !old.is_dir() && is_below(other, path),
        _ => false,
    };
    let forcing = claims.iter().filter(|(other, _)| forces(other)).map(|(_, claim)| *claim);
    forcing.min_by_key(|claim| *claim == Claim::Stale)
}

fn mark_sent(claims: &mut Claims, path: Path) {
    claims.entry(path).and_modify(|claim| *claim = Claim::Sent);
}

impl Ledger {
    /// Judges what a push of `entries` did to the sandbox.
    pub fn judge_push(&mut self, entries: &[Entry], old: &Tree, new: &Tree) -> Outcome {
        for (path, was, _) in old.changes_to(new) {
            self.judge_sandbox_change(path, was, entries, new)?;
        }
        for entry in entries {
            let (path, is) = (entry.path, new.shape(entry.path));
            let is_news = self.host.get(path) == Some(&Claim::Made);
            if is_news || is == entry.shape {
                mark_sent(&mut self.host, path);
            }
            if entry.shape == Shape::Gone && is.is_dir() {
                self.remnants.insert(path);
                if entry.prior == is.digest() {
                    self.sandbox.entry(path).and_modify(|claim| *claim = Claim::Implied);
                }
            }
            if entry.shape == Shape::Gone {
                let excuse = self.excuse_for_sparing(entry, old.shape(path));
                if let Some(excuse) = excuse.filter(|_| is != Shape::Gone) {
                    self.sandbox.entry(path).or_insert(Claim::Excused(excuse));
                } else if forcing(&self.host, new, path, is).is_some() {
                    self.may_keep_copies |= excuse.is_some();
                }
            }
            if is == entry.shape {
                mark_sent(&mut self.sandbox, path);
            } else if is_news && self.is_like_echo(entry, entries) {
                self.host.remove(path);
                self.exemptions.insert(MoveLikeEcho);
                self.may_keep_copies = true;
                self.sandbox.insert(path, Claim::Excused(MoveLikeEcho));
            }
        }
        Ok(())
    }

    fn judge_sandbox_change(
        &mut self,
        path: Path,
        was: Shape,
        entries: &[Entry],
        tree: &Tree,
    ) -> Outcome {
        let (is, entry) = (tree.shape(path), entries.iter().find(|entry| entry.path == path));
        let is_forced = forcing(&self.host, tree, path, was).is_some();
        let is_unread = self.window.read.get(path) == Some(&false);
        match self.host.get(path) {
            Some(Claim::Excused(excuse)) => drop(self.exemptions.insert(*excuse)),
            None if !is_forced => {
                return Err(format!("a push changed {path}, which the host had not"));
            }
            _ => {}
        }
        let claim = self.sandbox.remove(path);
        if is.is_dir() && entry.is_none() && claim.is_some() {
            // It may have the mode that a command last gave it.
            self.sandbox.insert(path, Claim::Implied);
        }
        self.may_keep_copies |= was.is_leaf() && matches!(claim, Some(Claim::Excused(_)));
        if claim != Some(Claim::Made) || was == Shape::Gone {
            return Ok(());
        }
        self.may_keep_copies = true;
        if is == Shape::Gone {
            let is_moved =
                |from: &Entry| entries.iter().any(|to| (to.rev, to.shape) == (from.rev, was));
            if entry.is_some_and(|entry| entry.prior == was.digest() || is_moved(entry)) {
                self.exemptions.insert(SameVersionDeleted);
                return Ok(());
            } else if !is_forced && is_unread {
                self.exemptions.insert(UnreadWindow);
                for dir in path::ancestors(path).filter(|dir| tree.0.contains_key(dir)) {
                    self.sandbox.entry(dir).or_insert(Claim::Excused(UnreadWindow));
                }
            } else if !is_forced {
                return Err(format!("a delete removed {path}, which the host never had"));
            }
        }
        self.losers.extend((was.is_leaf() && !was.has_bytes_of(is)).then_some((path, was)));
        Ok(())
    }

    /// Why the daemon may leave `version`, though the host had it and has deleted it.
    fn excuse_for_sparing(&self, delete: &Entry, version: Shape) -> Option<Exemption> {
        let is_unproved =
            self.window.read.contains_key(delete.path) && delete.prior != version.digest();
        let mut older = self.history.iter().filter(|(path, _)| *path == delete.path);
        if self.offered_deletes.contains(delete.path)
            && older.clone().any(|(_, node)| node.shape == version)
        {
            Some(DeleteLikeEcho)
        } else if is_unproved && older.any(|(_, node)| node.shape.digest() == delete.prior) {
            Some(DeleteOfOlderVersion)
        } else if is_unproved && !self.window.is_confirmed {
            Some(UnconfirmedPull)
        } else {
            self.is_host_new.then_some(ForgottenDelete)
        }
    }

    fn is_like_echo(&self, entry: &Entry, block: &[Entry]) -> bool {
        let version = (entry.path, entry.shape, entry.time);
        self.history.iter().any(|(path, node)| (*path, node.shape, node.time) == version)
            && !block.iter().any(|other| (other.rev, other.shape) == (entry.rev, Shape::Gone))
    }

    /// Judges what `entry` did to the host, for which its path led to `real`.
    pub fn judge_pull(
        &mut self,
        (entry, real): (&Entry, Path),
        old: &Tree,
        new: &Tree,
        sandbox: &Tree,
    ) -> Outcome {
        // It goes ahead of what is below it, and comes again in its own place.
        let is_early = entry.rev % Rev::STEP != 0;
        let is_implied = is_early || self.remnants.remove(entry.path);
        if is_implied && self.sandbox.keys().any(|path| is_below(path, entry.path)) {
            let claim = self.sandbox.entry(entry.path).or_insert(Claim::Implied);
            *claim = if *claim == Claim::Sent { Claim::Implied } else { *claim };
        }
        if real != entry.path && entry.shape != Shape::Gone {
            self.misplaced.insert(entry.path);
        }
        if real != entry.path && (entry.shape != Shape::Gone || old != new) {
            let link = path::ancestors(entry.path).find(|it| old.shape(it) == Shape::Symlink);
            if link.and_then(|link| self.host.get(link)) != Some(&Claim::Made) {
                return Err(format!("a pull of {} went through a symlink", entry.path));
            }
            self.exemptions.insert(UnpushedSymlink);
            old.changes_to(new).for_each(|(path, ..)| self.note_host_edit(path));
        }
        for (path, was, is) in old.changes_to(new).filter(|_| real == entry.path) {
            if is.is_dir() && path != entry.path {
                if !self.host.contains_key(path) {
                    return Err(format!("the host had to make up {path}"));
                }
                self.exemptions.insert(MadeUpParent);
                self.host.insert(path, Claim::Made);
                continue;
            }
            let excuse = self.judge_host_change(path, was, new, sandbox)?;
            self.exemptions.extend(excuse);
        }
        if !is_early {
            self.window.read.insert(entry.path, true);
            if entry.shape == sandbox.shape(entry.path) {
                mark_sent(&mut self.sandbox, entry.path);
            }
        }
        Ok(())
    }

    fn judge_host_change(
        &mut self,
        path: Path,
        was: Shape,
        tree: &Tree,
        sandbox: &Tree,
    ) -> Outcome<Option<Exemption>> {
        let causes = self.sandbox.get(path).copied().into_iter().chain(forcing(
            &self.sandbox,
            tree,
            path,
            was,
        ));
        let cause = causes.min_by_key(|claim| *claim == Claim::Stale);
        Ok(match (cause, self.host.remove(path)) {
            (None, _) => return Err(format!("a pull changed {path}, which no command had")),
            (Some(Claim::Stale), _) if was == Shape::Gone => Some(ForgottenDelete),
            (Some(Claim::Stale), _) if self.lacked_cursor => Some(HostWithoutCursor),
            (Some(Claim::Stale), _) if self.left_out.contains(&path) => Some(LeftOutOfRefill),
            (Some(Claim::Stale), _) => return Err(format!("a stale {path} beat the host's")),
            (Some(Claim::Excused(excuse)), _) => Some(excuse),
            _ if was == Shape::Gone => None,
            (_, Some(Claim::Made)) => Some(UnpushedEdit),
            (_, Some(Claim::Sent)) if was != sandbox.shape(path) && was.is_leaf() => {
                return Err(format!("a pull overwrote {path}, which the host had pushed"));
            }
            _ => None,
        })
    }

    pub fn judge_recovery(&self, sandbox: &Sandbox) -> Outcome {
        let is_kept = |loser| sandbox.recovery.iter().any(|copy| (copy.0, copy.1) == loser);
        match self.losers.iter().find(|loser| !is_kept(**loser)) {
            Some((path, _)) => Err(format!("the loser of a conflict at {path} is not in recovery")),
            None => Ok(()),
        }
    }

    /// Judges the state in which syncs have nothing more to send.
    pub fn judge_end(&self, host: &Tree, sandbox: &Sandbox) -> Outcome {
        for path in PATHS.into_iter().filter(|path| sandbox.tree.shape(path) != host.shape(path)) {
            let is_misplaced = self.misplaced.iter().any(|it| *it == path || is_below(it, path));
            let is_remnant = sandbox.is_bare_remnant(path) && host.shape(path) == Shape::Gone;
            if !is_misplaced && !is_remnant {
                return Err(format!("the sides differ at {path}"));
            }
        }
        match sandbox.recovery.first().filter(|_| !self.may_keep_copies) {
            Some((path, ..)) => Err(format!("{path} is in recovery, with no conflict")),
            None => Ok(()),
        }
    }
}
