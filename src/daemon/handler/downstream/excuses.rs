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

/// A task that fails is to blame once others have succeeded between its failures: once, or twice if
/// the pool was held meanwhile, since an outage may let one call through.
const PROOF: u32 = 2;

/// The tasks that are remembered. So many in trouble at once are not bad tasks.
const MAX_TASKS: usize = 16 * 1024;

#[derive(Default)]
pub struct Excuses {
    refused: HashMap<u64, Refusals>,
    failed: HashMap<u64, Failures>,
    /// When the latest call that was answered began.
    last_answered: Option<Instant>,
    /// When a task that had failed was last answered, which shows that failures can pass.
    last_redeemed: Option<Instant>,
    /// When a task last failed in a hold.
    last_outage: Option<Instant>,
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

struct Failures {
    last: Instant,
    in_outages: u32,
    evidence: u32,
}

impl Excuses {
    /// Notes that the downstream took a task, in a call that began at `began`.
    pub fn answered(&mut self, task: u64, began: Instant, now: Instant) {
        self.last_answered = self.last_answered.max(Some(began));
        if self.failed.remove(&task).is_some() {
            self.last_redeemed = Some(now);
        }
        if self.refused.remove(&task).is_some() {
            (self.last_busy, self.others_succeed) = (Some(now), false);
        } else if self.last_busy.is_some_and(|busy| began >= busy) {
            self.others_succeed = true;
        }
    }

    /// Whether the task has been refused before, and others have succeeded since.
    pub fn is_singled_out(&self, task: u64) -> bool {
        self.others_succeed && self.refused.contains_key(&task)
    }

    /// Whether any task has been refused, and not been answered since.
    pub fn has_refused(&self) -> bool {
        !self.refused.is_empty()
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

    /// Notes a failure, and says whether the task is to blame for it.
    pub fn blame_failure(&mut self, task: u64, now: Instant) -> bool {
        make_room(&mut self.failed);
        let first = Failures { last: now, in_outages: 0, evidence: 0 };
        let failures = self.failed.entry(task).or_insert(first);
        let last = Some(std::mem::replace(&mut failures.last, now));
        if self.last_redeemed >= last {
            failures.evidence = 0;
        } else if self.last_answered >= last && failures.evidence < PROOF {
            failures.evidence += if self.last_outage >= last { 1 } else { PROOF };
        }
        failures.evidence >= PROOF
    }

    /// Notes that the failure just seen came in an outage, and says whether the task is let off.
    pub fn excuse_failure(&mut self, task: u64, now: Instant) -> bool {
        self.last_outage = Some(now);
        self.failed.get_mut(&task).is_some_and(|failures| {
            failures.in_outages = failures.in_outages.saturating_add(1);
            failures.in_outages <= FREE_FAILURES
        })
    }
}

/// Bounds what the excuses of many keys remember together.
#[derive(Default)]
pub struct SharedRoom {
    bad_calls: usize,
}

impl SharedRoom {
    /// Call it for each bad call, which may add a task to one of `all`.
    pub fn make<'a>(&mut self, all: impl Iterator<Item = &'a mut Excuses>) {
        self.bad_calls += 1;
        if self.bad_calls > MAX_TASKS {
            all.for_each(|excuses| *excuses = Excuses::default());
            self.bad_calls = 0;
        }
    }
}

fn make_room<T>(tasks: &mut HashMap<u64, T>) {
    if tasks.len() >= MAX_TASKS {
        *tasks = HashMap::new();
    }
}
