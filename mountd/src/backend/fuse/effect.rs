//! What the kernel has to hear of one change that the store has made.

use ipc::witness::Action;
use store::tree::Stat;

use super::arena::NodeId;
use super::nodes::NodeName;
use super::notices::Notice;

/// A change in a directory that the kernel knows.
pub struct Effect {
    pub name: NodeName,
    pub action: Action,
    /// What had the name before, and its node if the kernel knows it.
    pub old: Option<(Stat, Option<NodeId>)>,
    /// `None` if the witness cannot reach it.
    pub path: Option<String>,
    /// The node lives on, under the name of the next effect.
    pub is_departure: bool,
}

impl Effect {
    /// The kernel would forget a removed directory before the replay could hold on to it.
    pub fn waits_for_replay(&self) -> bool {
        self.action == Action::RemoveDir && !self.is_departure
    }

    pub fn notices(&self) -> impl Iterator<Item = Notice> {
        let name = self.name.clone();
        let about_name = match self.old {
            None => Some(Notice::Expired(name)),
            Some(_) if self.is_departure => Some(Notice::Expired(name)),
            Some(_) if self.action == Action::ChangeMode => None,
            Some((old, Some(id))) if !old.is_dir() && old.links == 1 => {
                Some(Notice::Deleted(name, id))
            }
            Some(_) => Some(Notice::Detached(name)),
        };
        about_name.into_iter().chain(self.old.and_then(|(_, id)| id).map(Notice::NewAttributes))
    }
}
