//! Which worker a process is.

use serde::{Deserialize, Serialize};

/// A worker's `argv[0]` is this and its name.
pub const TITLE_PREFIX: &str = "computerd: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    Mountd,
    Execd,
    Rpcd,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Mountd, Self::Execd, Self::Rpcd];

    pub fn name(self) -> &'static str {
        match self {
            Self::Mountd => "mountd",
            Self::Execd => "execd",
            Self::Rpcd => "rpcd",
        }
    }

    /// The worker that this process was started as, if any.
    pub fn of_this_process() -> Option<Self> {
        let title = std::env::args_os().next()?;
        let name = title.to_str()?.strip_prefix(TITLE_PREFIX)?;
        Self::ALL.into_iter().find(|role| role.name() == name)
    }
}
