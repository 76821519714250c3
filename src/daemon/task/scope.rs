//! Which tasks somebody may see.

use std::collections::BTreeSet;

use super::model::Task;

/// The default has every task.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scope {
    /// Only the tasks of these pools.
    pub pools: Option<BTreeSet<String>>,
    /// Only the tasks that were submitted with the token of this name.
    pub caller: Option<String>,
}

impl Scope {
    pub fn has_pool(&self, pool: &str) -> bool {
        self.pools.as_ref().is_none_or(|pools| pools.contains(pool))
    }

    pub fn has(&self, task: &Task) -> bool {
        self.has_pool(&task.pool) && (self.caller.is_none() || self.caller == task.options.caller)
    }
}
