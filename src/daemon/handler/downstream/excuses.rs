//! Which tasks are let off a bad call, and for how long.
//!
//! This memory only makes bad tasks fail. Losing it, or meeting a task for the first time on
//! another machine, sends nothing twice that must be sent once.

use std::collections::HashMap;
use std::time::{Duration, Instant};

/// A task is to blame once it has been refused this often, over this long, while others succeed.
const REFUSALS: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(15);

/// The failures in an outage that cost a task no retry.
const FREE_FAILURES: u32 = 3;

/// The tasks that are remembered. So many in trouble at once are not bad tasks.
const MAX_TASKS: usize = 16 * 1024;

#[derive(Default)]
pub struct Excuses {
    refused: HashMap<u64, Refusals>,
    failed: HashMap<u64, u32>,
    /// When a task was last refused for the first time, or was taken after a refusal. Both suggest
    /// that the downstream is refusing tasks because it is busy.
    last_busy: Option<Instant>,
    /// Whether a call that began since then has succeeded.
    others_succeed: bool,
}

struct Refusals {
    since: Instant,
    while_others_succeeded: u32,
}

impl Excuses {
    /// Notes that the downstream took a task, in a call that began at `began`.
    pub fn answered(&mut self, task: u64, began: Instant, now: Instant) {
        self.failed.remove(&task);
        if self.refused.remove(&task).is_some() {
            (self.last_busy, self.others_succeed) = (Some(now), false);
        } else if self.last_busy.is_some_and(|busy| began >= busy) {
            self.others_succeed = true;
        }
    }

    /// Notes a refusal, and says whether the task is let off.
    pub fn excuse_refusal(&mut self, task: u64, now: Instant) -> bool {
        let Some(refusals) = self.refused.get_mut(&task) else {
            make_room(&mut self.refused);
            self.refused.insert(task, Refusals { since: now, while_others_succeeded: 0 });
            (self.last_busy, self.others_succeed) = (Some(now), false);
            return true;
        };
        refusals.while_others_succeeded += u32::from(self.others_succeed);
        !self.others_succeed
            || refusals.while_others_succeeded < REFUSALS
            || now - refusals.since < PATIENCE
    }

    /// Notes a failure in an outage, and says whether the task is let off.
    pub fn excuse_failure(&mut self, task: u64) -> bool {
        make_room(&mut self.failed);
        let failures = self.failed.entry(task).or_default();
        *failures = failures.saturating_add(1);
        *failures <= FREE_FAILURES
    }
}

fn make_room<T>(tasks: &mut HashMap<u64, T>) {
    if tasks.len() >= MAX_TASKS {
        *tasks = HashMap::new();
    }
}
