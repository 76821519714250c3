//! Which tasks a list, a count or a bulk action is about.

use std::ops::AddAssign;

use crate::daemon::task::{Scope, StateName, Task, Term, Timestamp};

/// A set of states. The default has them all.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct States(u8);

impl States {
    pub const UNFINISHED: Self =
        Self::of(&[StateName::Scheduled, StateName::Queued, StateName::Running]);
    /// Those from which a task can be retried.
    pub const UNSUCCESSFUL: Self = {
        use StateName::*;
        Self::of(&[Failed, Cancelled, Dropped, Expired])
    };

    pub const fn of(states: &[StateName]) -> Self {
        match states {
            [] => Self(0),
            [first, rest @ ..] => Self(1 << *first as u8 | Self::of(rest).0),
        }
    }

    pub fn has(self, state: StateName) -> bool {
        self.0 & Self::of(&[state]).0 != 0
    }

    pub fn iter(self) -> impl Iterator<Item = StateName> {
        StateName::ALL.into_iter().filter(move |state| self.has(*state))
    }

    pub fn has_unfinished(self) -> bool {
        self.0 & Self::UNFINISHED.0 != 0
    }

    pub fn has_final(self) -> bool {
        self.0 & !Self::UNFINISHED.0 != 0
    }
}

impl Default for States {
    fn default() -> Self {
        Self::of(&StateName::ALL)
    }
}

/// A task matches if it meets every condition that is given.
#[derive(Clone, Default)]
pub struct Filter {
    pub pool: Option<String>,
    pub states: States,
    pub label: Option<String>,
    pub key: Option<String>,
    /// A task's time is that of its end, or of its acceptance until it has ended.
    pub since: Option<Timestamp>,
    /// The first moment that is left out.
    pub until: Option<Timestamp>,
    pub scope: Scope,
}

impl Filter {
    pub fn terms(&self) -> impl Iterator<Item = Term<'_>> {
        let label = self.label.as_deref().map(Term::Label);
        let caller = self.scope.caller.as_deref().map(Term::Caller);
        [label, self.key.as_deref().map(Term::Key), caller].into_iter().flatten()
    }

    pub fn has_pool(&self, pool: &str) -> bool {
        self.pool.as_deref().is_none_or(|only| only == pool) && self.scope.has_pool(pool)
    }

    pub fn has_times(&self) -> bool {
        self.since.or(self.until).is_some()
    }

    /// Whether the task meets the conditions that no change of its state affects.
    pub fn may_match(&self, task: &Task) -> bool {
        let has = |term| task.options.terms().any(|own| own == term);
        self.has_pool(&task.pool) && self.terms().all(has)
    }

    pub fn has_time_of(&self, task: &Task) -> bool {
        let time = task.end().map_or(task.accepted_at, |(_, at)| at);
        self.since.is_none_or(|since| since <= time) && self.until.is_none_or(|until| time < until)
    }

    pub fn matches(&self, task: &Task) -> bool {
        self.states.has(task.state.name()) && self.has_time_of(task) && self.may_match(task)
    }
}

/// How many tasks are in each state.
#[derive(Clone, Copy, Default)]
pub struct Count {
    by_state: [u64; StateName::ALL.len()],
    /// Whether the counting was given up early, so that there may be more.
    pub is_partial: bool,
}

impl Count {
    pub fn add(&mut self, state: StateName, tasks: u64) {
        self.by_state[state as usize] += tasks;
    }

    pub fn of(&self, state: StateName) -> u64 {
        self.by_state[state as usize]
    }

    pub fn total(&self) -> u64 {
        self.by_state.iter().sum()
    }
}

impl AddAssign for Count {
    fn add_assign(&mut self, other: Self) {
        StateName::ALL.into_iter().for_each(|state| self.add(state, other.of(state)));
        self.is_partial = self.is_partial || other.is_partial;
    }
}
