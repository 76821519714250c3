//! The scheduler's state, and the steps that every operation shares.

use std::collections::{BTreeMap, VecDeque};
use std::hash::RandomState;
use std::time::Duration;

use super::adaptive::Tuner;
use super::backlog::Backlog;
use super::cohort::Cohorts;
use super::entry::{End, Entry, Phase, Ticket};
use super::lease::Lease;
use super::limits::Limits;
use super::list::Id;
use super::order::ClassOrder;
use super::rate::TokenBucket;
use super::settings::Config;
use super::time::Time;
use super::waits::Waits;

// The fields that every task writes come first, so that they share few cache lines.
#[repr(C)]
pub struct Sched<T> {
    pub(super) now: Time,
    pub(super) running: usize,
    pub(super) version: u32,
    /// The number that this pool's tickets carry.
    pub(super) pool: u32,
    pub(super) changes: VecDeque<Ticket>,
    pub(super) backlog: Backlog<T>,
    pub(super) config: Config,
    /// What [`Config::is_plain`] says of it.
    pub(super) is_plain: bool,
    /// The lower of `config.workers` and the lowest cap.
    pub(super) limit: usize,
    pub(super) limits: Limits,
    pub(super) held_until: Option<Time>,
    pub(super) probe_depth: Option<f64>,
    pub(super) bucket: Option<TokenBucket>,
    /// Present while the pool is adaptive.
    pub(super) tuner: Option<Box<Tuner>>,
    pub(super) lease: Option<Box<Lease>>,
    pub(super) caller_running: usize,
    pub(super) closed: bool,
    /// Set once it is closed for good, to the longest hold that its backlog still waits out.
    pub(super) shut_down: Option<Duration>,
    pub(super) scheduled: BTreeMap<(Time, u64), Id>,
    pub(super) waits: Waits,
    #[cfg(feature = "daemon")]
    pub(super) passing: super::passing::Passing,
    pub(super) start_order: ClassOrder,
    pub(super) admit_order: ClassOrder,
    pub(super) cohorts: Cohorts,
    /// What the wall clock read at time 0, in seconds.
    pub(super) epoch: f64,
}

impl<T> Sched<T> {
    /// `pool` tells this scheduler's tickets from those of others.
    pub fn new(config: Config, pool: u32) -> Self {
        let now = Time::default();
        Self {
            now,
            running: 0,
            version: 0,
            pool,
            changes: VecDeque::new(),
            backlog: Backlog::new(&config),
            limit: if config.paused { 0 } else { config.workers },
            is_plain: config.is_plain(),
            limits: Limits::new(config.paused),
            held_until: None,
            probe_depth: None,
            lease: None,
            bucket: TokenBucket::carry_over(None, &config, now),
            tuner: None,
            epoch: 0.0,
            caller_running: 0,
            closed: false,
            shut_down: None,
            scheduled: BTreeMap::new(),
            waits: Waits::default(),
            #[cfg(feature = "daemon")]
            passing: Default::default(),
            start_order: ClassOrder::default(),
            admit_order: ClassOrder::default(),
            cohorts: Cohorts::new(),
            config,
        }
    }

    /// What the keys of requests must be hashed with, to agree with those that the settings name.
    pub fn key_hasher(&self) -> RandomState {
        self.backlog.rules.hasher.clone()
    }

    /// Sets the time for the calls that follow. It never goes back.
    #[inline]
    pub fn set_time(&mut self, now: Time) {
        self.now = self.now.max(now);
    }

    #[inline]
    pub fn now(&self) -> Time {
        self.now
    }

    pub(super) fn end_waiting(&mut self, id: Id, end: End) {
        #[cfg(feature = "daemon")]
        if self.passing.remove(id) {
            self.end(id, end, true);
            return self.note(id);
        }
        let entry = &mut self.backlog.entries[id];
        let accepted = entry.phase != Phase::Blocked;
        if entry.phase == Phase::Scheduled {
            self.scheduled.remove(&(entry.since, entry.order));
            entry.key.into_iter().for_each(|key| self.backlog.keys[key].scheduled -= 1);
        } else {
            self.backlog.remove(id);
            self.note_turned_away();
        }
        self.end(id, end, accepted);
        self.note(id);
    }

    /// The one way out, for a task that is in no list any more (rule 1).
    #[inline(always)]
    pub(super) fn end(&mut self, id: Id, end: End, accepted: bool) {
        let entry = &mut self.backlog.entries[id];
        entry.phase = Phase::Ended(end);
        let class = &mut self.backlog.classes[usize::from(entry.class)];
        class.tasks -= 1;
        class.tally.totals.count(end, accepted);
        if let Some(key) = entry.key {
            if entry.holds_key {
                self.backlog.release_key(key);
            }
            self.backlog.leave_key(key);
        }
        if !self.waits.is_empty() {
            self.waits.resolved(id);
        }
    }

    #[inline]
    pub(super) fn ticket(&self, id: Id) -> Ticket {
        Ticket { pool: self.pool, id, version: self.backlog.entries[id].version }
    }

    #[inline]
    pub(super) fn note(&mut self, id: Id) {
        self.changes.push_back(self.ticket(id));
    }

    /// The next task that was admitted, started or ended while it waited. One that did two of
    /// these comes twice, and one that was released meanwhile may still come.
    #[inline]
    pub fn next_change(&mut self) -> Option<Ticket> {
        self.changes.pop_front()
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    #[inline]
    pub fn entry(&self, ticket: Ticket) -> Option<&Entry<T>> {
        let entry = self.backlog.entries.get(ticket.id);
        entry.filter(|entry| entry.version == ticket.version && ticket.pool == self.pool)
    }

    #[inline]
    pub fn entry_mut(&mut self, ticket: Ticket) -> Option<&mut Entry<T>> {
        let entry = self.backlog.entries.get_mut(ticket.id);
        entry.filter(|entry| entry.version == ticket.version && ticket.pool == self.pool)
    }

    /// Forgets a task that has ended.
    #[inline(always)]
    pub fn release(&mut self, ticket: Ticket) -> T {
        self.backlog.entries.remove(ticket.id).load
    }

    /// No accepted task is unfinished.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running + self.caller_running + self.waiting() == 0
    }

    /// Accepted tasks that do not run.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.backlog.queued + self.scheduled.len() + self.passing_count()
    }

    /// Whether a task that passes the downstream's limits waits only for the adaptive one.
    pub(super) fn passing_waits_for_tuner(&self) -> bool {
        #[cfg(feature = "daemon")]
        return self.is_only_tuner_against_passing();
        #[cfg(not(feature = "daemon"))]
        false
    }

    /// The tasks that wait outside the queue, to pass the downstream's limits.
    #[inline]
    pub(super) fn passing_count(&self) -> usize {
        #[cfg(feature = "daemon")]
        return self.passing.waiting.len();
        #[cfg(not(feature = "daemon"))]
        0
    }
}
