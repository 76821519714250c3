//! What a user of the scheduler would know of it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;

use crate::sched::{Config, OwnerId, Patience, Phase, Sched, Ticket, Time, Totals};

pub const CLASSES: [&str; 4] = ["default", "urgent", "bulk", "rare"];
pub const KEYS: [&str; 3] = ["a", "b", "c"];
pub const OWNERS: [&str; 2] = ["program", "other"];
pub const LONGEST_HOLD: Duration = Duration::from_millis(400);
pub const TICK: Duration = Duration::from_millis(100);

pub struct Known {
    pub ticket: Ticket,
    pub phase: Phase,
    pub class: &'static str,
    pub key: Option<&'static str>,
    pub patience: Patience,
    /// It has been scheduled, or got in ahead of blocked submitters by evicting or going beyond the queue, so its place is
    /// not that of its submit.
    pub rejoined: bool,
    pub holds_key: bool,
    pub arrived: Time,
    /// When its timeout began to count; while scheduled, when it is due.
    pub since: Time,
    pub generation: u64,
}

impl Known {
    pub fn waits(&self) -> bool {
        matches!(self.phase, Phase::Blocked | Phase::Queued)
    }

    pub fn runs(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::CallerRunning)
    }
}

pub struct KnownKey {
    pub held_until: Time,
    /// The starts that it has yet to earn back. Below 0, it has had a full balance for a while.
    pub owed: f64,
    /// The keys that have started a task while it has been waiting for its turn.
    pub passed_by: BTreeSet<&'static str>,
}

impl Default for KnownKey {
    fn default() -> Self {
        Self { held_until: Time(0), owed: f64::NEG_INFINITY, passed_by: BTreeSet::new() }
    }
}

pub struct World {
    pub random: Rng,
    pub sched: Sched<usize>,
    pub now: Time,
    pub config: Config,
    pub generation: u64,
    /// Each owner, its cap and the end of its hold.
    pub owners: [(OwnerId, Option<usize>, Time); 2],
    /// Without classes, the turns of the keys alone decide the order.
    pub uses_classes: bool,
    pub probing: bool,
    /// Starts by rank since an overdue task last went ahead of a higher class.
    pub since_promotion: u32,
    /// Starts in a row that passed over an overdue task that could have started.
    pub passed_over: u32,
    pub closed: bool,
    pub shut_down: bool,
    /// The last rank that each class had.
    pub ranks: BTreeMap<&'static str, u32>,
    /// Unfinished tasks, by order of submit.
    pub tasks: BTreeMap<usize, Known>,
    pub keys: BTreeMap<&'static str, KnownKey>,
    pub submitted: usize,
    pub totals: Totals,
    /// The most starts that the rate can have saved up.
    pub allowance: f64,
    /// When a task last started, or the settings changed.
    pub last_start: Time,
    pub seen: BTreeSet<String>,
}

impl World {
    pub fn per_second(&self) -> f64 {
        self.config.rate.map_or(0.0, |rate| rate.starts)
    }

    pub fn count(&self, phase: Phase) -> usize {
        self.tasks.values().filter(|task| task.phase == phase).count()
    }

    pub fn limit(&self) -> usize {
        self.owners.iter().filter_map(|(_, cap, _)| *cap).fold(self.config.workers, usize::min)
    }

    pub fn held_until(&self) -> Time {
        self.owners[0].2.max(self.owners[1].2)
    }
}
