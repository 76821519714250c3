//! The rules for keys, from the ledger alone.

use std::collections::BTreeSet;

use super::ledger::{KEYS, Known, World};
use crate::sched::rate::TIMER_SLACK;
use crate::sched::room::KEPT_ONE_IN;
use crate::sched::{KeyLimit, KeyLimits, Patience, Phase, Schedule, WhenFull};

type Key = Option<&'static str>;

/// The starts that the highest rate earns while a timer is late, and a little for rounding.
const SLACK: f64 = 0.05;

impl World {
    pub fn limits(&self, key: Key) -> KeyLimits {
        let Some(key) = key else { return KeyLimits::default() };
        let (own, config) = (self.config.keys.get(key).copied().unwrap_or_default(), &self.config);
        KeyLimits {
            per_key: own.per_key.or(config.per_key),
            queue_per_key: own.queue_per_key.or(config.queue_per_key),
            rate_per_key: own.rate_per_key.or(config.rate_per_key),
            burst_per_key: own.burst_per_key.or(Some(config.burst_per_key)),
        }
    }

    pub fn is_fair(&self) -> bool {
        let common = self.limits(Some("a key with no limits of its own"));
        let has_limit = KeyLimits { burst_per_key: None, ..common } != KeyLimits::default();
        has_limit || self.config.fair_keys || !self.config.keys.is_empty()
    }

    pub fn keys_take_turns(&self) -> bool {
        self.is_fair() || self.keys.values().any(|key| key.held_until > self.now)
    }

    fn count_of(&self, key: Key, phase: Phase) -> usize {
        self.tasks.values().filter(|task| task.key == key && task.phase == phase).count()
    }

    pub fn is_key_full(&self, key: Key) -> bool {
        self.limits(key).queue_per_key.is_some_and(|cap| self.count_of(key, Phase::Queued) >= cap)
    }

    fn over_cap(&self, key: Key) -> Option<usize> {
        Some(self.count_of(key, Phase::Queued).saturating_sub(self.limits(key).queue_per_key?))
    }

    fn free_places(&self) -> usize {
        let over_caps: usize = KEYS.iter().filter_map(|key| self.over_cap(Some(key))).sum();
        self.config.queue.saturating_sub(self.count(Phase::Queued) - over_caps)
    }

    pub fn is_queue_full(&self) -> bool {
        self.free_places() == 0
    }

    /// Rule 6: whether a new task of this key must be refused one of the queue's last places.
    pub fn has_queue_share(&self, key: Key, patience: Patience) -> bool {
        let (free, limits) = (self.free_places(), self.limits(key));
        self.config.when_full == WhenFull::Reject
            && matches!(patience, Patience::AsConfigured | Patience::NoWait)
            && (limits.queue_per_key.is_some() || limits.rate_per_key.is_some())
            && free < self.config.queue / KEPT_ONE_IN
            && self.count_of(key, Phase::Queued) >= free
    }

    /// Whether the key could start a task if it owed so many fewer starts than the ledger says.
    fn key_allows(&self, key: Key, slack: f64) -> bool {
        let Some(state) = key.map(|key| &self.keys[key]) else { return true };
        let limits = self.limits(key);
        let holders = self.tasks.values().filter(|task| task.holds_key && task.key == key);
        let credit = f64::from(limits.burst_per_key.unwrap() - 1);
        limits.per_key.is_none_or(|cap| holders.count() < cap)
            && state.held_until <= self.now
            && (limits.rate_per_key.is_none() || state.owed - slack <= credit)
    }

    pub fn key_must_allow(&self, task: &Known) -> bool {
        self.key_allows(task.key, -1e-6)
    }

    /// Rule 5, and that no key starts twice while another waits for its turn.
    pub fn judge_key_start(&mut self, number: usize, phase: Phase) {
        let Some(key) = self.tasks[&number].key else { return };
        assert!(self.key_allows(Some(key), SLACK), "rule 5");
        for other in KEYS {
            let is_passed = other != key && phase == Phase::Running && self.awaits_turn(other);
            let passed_by = &mut self.keys.get_mut(other).unwrap().passed_by;
            assert!(!is_passed || passed_by.insert(key), "out of turn");
        }
        let has_rate = self.limits(Some(key)).rate_per_key.is_some();
        let state = self.keys.get_mut(key).unwrap();
        state.passed_by.clear();
        if has_rate {
            state.owed = state.owed.max(0.0) + 1.0;
        }
    }

    /// Whether this key waits for nothing but its turn, with no classes to come into it.
    fn awaits_turn(&self, key: &'static str) -> bool {
        let classes = BTreeSet::from_iter(self.tasks.values().map(|task| task.class));
        self.keys_take_turns()
            && !self.probing
            && classes.len() == 1
            && self
                .tasks
                .values()
                .any(|task| task.key == Some(key) && task.waits() && self.key_must_allow(task))
    }

    /// Whether no submitter of this task's key has been blocked for longer.
    pub fn is_first_blocked(&self, number: usize) -> bool {
        let task = &self.tasks[&number];
        !self.tasks.range(..number).any(|(_, other)| {
            other.phase == Phase::Blocked
                && other.key == task.key
                && (task.key.is_some() || other.class == task.class)
        })
    }

    /// Rule 6, for a task that takes a free place in the queue.
    pub fn judge_admission(&self, number: usize) {
        let task = &self.tasks[&number];
        assert!(!self.is_queue_full(), "over queue");
        assert!(!self.is_key_full(task.key), "over queue_per_key");
        if !self.is_fair() {
            return;
        }
        assert!(self.is_first_blocked(number), "admitted ahead of its key");
        let claim = |number: usize| (self.count_of(self.tasks[&number].key, Phase::Queued), number);
        for (other_number, other) in &self.tasks {
            let competes = other.phase == Phase::Blocked
                && !self.is_key_full(other.key)
                && self.is_first_blocked(*other_number)
                && (self.config.schedule != Schedule::Priority || other.class == task.class);
            assert!(!competes || claim(number) <= claim(*other_number), "another key had less");
        }
    }

    /// Rule 6, for a task that has been evicted and is no longer in the ledger.
    pub fn judge_eviction(&self, number: usize, victim: &Known, newcomer: &Known) {
        let may_evict = |task: &Known| self.ranks[task.class] <= self.ranks[newcomer.class];
        let queued = |key: Key| {
            self.tasks
                .iter()
                .filter(move |(_, task)| task.phase == Phase::Queued && task.key == key)
        };
        let length = |key: Key| {
            let counted = queued(key).filter(|(_, task)| key.is_some() || may_evict(task));
            counted.count() + usize::from(key == victim.key)
        };
        let older = queued(victim.key).any(|(other, task)| *other < number && !task.rejoined);
        assert!(victim.key.is_none() || victim.rejoined || !older, "not its key's oldest");
        if self.limits(newcomer.key).queue_per_key.is_some_and(|cap| length(newcomer.key) >= cap) {
            return assert_eq!(victim.key, newcomer.key, "a full key evicted another");
        }
        for key in KEYS.map(Some).into_iter().chain([None]) {
            let is_open = key.is_none() || queued(key).all(|(_, task)| may_evict(task));
            assert!(!is_open || length(key) <= length(victim.key), "another key was longer");
        }
    }

    /// Rule 6: whether a submitter of this key must be refused a place under `max_waiters`, beside
    /// those in the ledger less `newcomers`.
    pub fn has_waiters_share(&self, key: Key, newcomers: usize) -> bool {
        let taken = self.count(Phase::Blocked) + self.count(Phase::CallerRunning) - newcomers;
        let free = self.config.max_waiters.saturating_sub(taken);
        key.is_some() && self.is_fair() && self.count_of(key, Phase::Blocked) - newcomers >= free
    }

    /// The same for `max_scheduled`.
    pub fn has_scheduled_share(&self, key: Key, delayed: bool, patience: Patience) -> bool {
        let (mut own, mut taken) =
            (self.count_of(key, Phase::Scheduled), self.count(Phase::Scheduled));
        if delayed || patience == Patience::BeyondQueue {
            let excess = self.count(Phase::Queued).saturating_sub(self.config.queue);
            own += self.over_cap(key).unwrap_or(excess.min(self.count_of(key, Phase::Queued)));
            taken += excess;
        }
        key.is_some() && self.is_fair() && own + taken >= self.config.max_scheduled
    }

    pub fn is_at(&self, key: Key, limit: KeyLimit) -> bool {
        match limit {
            KeyLimit::Queue => self.is_key_full(key),
            KeyLimit::QueueShare => self.has_queue_share(key, Patience::AsConfigured),
            KeyLimit::Waiters => self.has_waiters_share(key, 0),
            KeyLimit::Scheduled => false,
        }
    }

    /// The report on keys is true, and nothing is remembered for longer than it matters.
    pub fn check_keys(&mut self) {
        for key in KEYS {
            if !self.awaits_turn(key) {
                self.keys.get_mut(key).unwrap().passed_by.clear();
            }
        }
        let report = self.sched.keys(KEYS.len());
        let active = BTreeSet::from_iter(self.tasks.values().filter_map(|task| task.key));
        let held = KEYS.into_iter().filter(|key| self.keys[key].held_until > self.now);
        for (listed, count, expected) in [
            (&report.busiest, report.active_count, active),
            (&report.held, report.held_count, held.collect()),
        ] {
            let names = BTreeSet::from_iter(listed.iter().filter_map(|key| key.name.as_deref()));
            assert_eq!((count, names), (expected.len(), expected));
        }
        for stats in &report.busiest {
            let key = KEYS.into_iter().find(|key| stats.name.as_deref() == Some(key));
            assert_eq!(
                [stats.queued, stats.scheduled, stats.blocked],
                [Phase::Queued, Phase::Scheduled, Phase::Blocked].map(|at| self.count_of(key, at))
            );
            let running = self.tasks.values().filter(|task| task.key == key && task.runs());
            assert_eq!(stats.running, running.count());
        }
        let tasks =
            report.busiest.iter().map(|key| key.running + key.queued + key.scheduled + key.blocked);
        assert!(tasks.rev().is_sorted(), "not the busiest first");
        let owing = self.keys.values().filter(|key| key.owed > -SLACK).count();
        let forgets_soon = self.sched.deadline().is_some_and(|due| due <= self.now + TIMER_SLACK);
        assert!(report.balance_count <= owing || forgets_soon, "a full balance is remembered");
    }
}
