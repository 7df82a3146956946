//! The record of a push that is being applied, from which a later process finishes it.

use serde::{Deserialize, Serialize};

use super::db::Index;
use crate::error::Result;
use crate::step::Step;

const STEPS_PER_PAGE: usize = 1024;

/// Stored as JSON, like the steps: changing either changes the format.
#[derive(Serialize, Deserialize)]
pub struct Intent {
    /// Names its directory in `recovery/`.
    pub id: String,
    /// Names the one for copies in doubt.
    pub doubts: String,
    /// What `Ledger::host` becomes once every step is done.
    pub host: serde_json::Value,
}

/// With the name of the staged file or symlink that it puts in place, if any.
pub type StagedStep = (Step, Option<String>);

impl Index {
    pub(crate) fn record_intent(&self, intent: &Intent, steps: &[StagedStep]) -> Result<()> {
        for page in steps.chunks(STEPS_PER_PAGE) {
            let page = serde_json::to_vec(page)?;
            self.db.prepare_cached("INSERT INTO steps VALUES (?)")?.execute([page])?;
        }
        self.set_state("intent", Some(intent))
    }

    pub(crate) fn intent(&self) -> Result<Option<(Intent, Vec<StagedStep>)>> {
        let Some(intent) = self.state("intent")? else { return Ok(None) };
        let mut steps = Vec::new();
        let mut select = self.db.prepare("SELECT page FROM steps ORDER BY rowid")?;
        for page in select.query_map([], |row| row.get::<_, Vec<u8>>(0))? {
            steps.extend(serde_json::from_slice::<Vec<_>>(&page?)?);
        }
        Ok(Some((intent, steps)))
    }

    pub(crate) fn may_have_intent(&self) -> bool {
        !matches!(self.raw_state("intent"), Ok(None))
    }

    pub(crate) fn clear_intent(&self) -> Result<()> {
        self.db.prepare_cached("DELETE FROM steps")?.execute([])?;
        self.set_state("intent", None::<&Intent>)
    }
}
