//! Decides who is admitted and who runs next. No I/O, no clock, no user code.
//!
//! [`Sched`] outlives the pool's generations: a swap hands it new settings and moves no task.
//! After each call:
//!
//! 1. Each accepted task is scheduled, queued or running, or has ended exactly once.
//! 2. No task has started while `running` was at the limit, except under `caller-runs`.
//! 3. No worker is free while a task could start, and no submitter is blocked while there is room.
//! 4. Tasks of one class, and under `per_key` of one key, start in their order of arrival.
//!
//! Its user learns of every phase that changed from [`Sched::next_change`].

mod admit;
mod backlog;
mod deadlines;
mod entry;
mod histogram;
mod lane;
mod limits;
mod list;
mod nested;
mod order;
mod rate;
mod running;
mod settings;
#[cfg(test)]
mod simulation;
mod stats;
mod time;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

pub use admit::{Patience, Request};
pub use entry::{End, Entry, Phase, Ticket};
pub use histogram::Histogram;
pub use lane::{Lane, Offer, Waiter};
pub use limits::OwnerId;
pub use nested::Until;
pub use settings::{Backoff, Config, DEFAULT_CLASS, InvalidConfig, Rate, Schedule, WhenFull};
pub use stats::{Draining, Rejected, Stats, Totals};
pub use time::{Clock, Time};

use backlog::Backlog;
use list::Id;

pub struct Sched<T> {
    running: usize,
    caller_running: usize,
    /// The lower of `config.workers` and the lowest cap.
    limit: usize,
    limits: limits::Limits,
    closed: bool,
    /// Closed for good.
    shut_down: bool,
    has_timeouts: bool,
    version: u32,
    backlog: Backlog<T>,
    scheduled: BTreeMap<(Time, u64), Id>,
    current: running::Cohort,
    /// Old generations that have running tasks, oldest first.
    draining: Vec<running::Cohort>,
    drained: Vec<u64>,
    bucket: Option<rate::Bucket>,
    held_until: Option<Time>,
    /// The `served` of the class that last started a task under `weighted`.
    served: f64,
    waits: nested::Waits,
    changes: VecDeque<Ticket>,
    sampler: time::Sampler,
    totals: Totals,
    wait_times: Histogram,
    run_times: Histogram,
    config: Config,
}

impl<T> Sched<T> {
    pub fn new(config: Config, clock: &mut impl Clock) -> Self {
        let mut sched = Self {
            running: 0,
            caller_running: 0,
            limit: 0,
            limits: limits::Limits::new(),
            closed: false,
            shut_down: false,
            has_timeouts: false,
            version: 0,
            backlog: Backlog::new(),
            scheduled: BTreeMap::new(),
            current: running::Cohort::default(),
            draining: Vec::new(),
            drained: Vec::new(),
            bucket: None,
            held_until: None,
            served: 0.0,
            waits: nested::Waits::default(),
            changes: VecDeque::new(),
            sampler: time::Sampler::default(),
            totals: Totals::default(),
            wait_times: Histogram::default(),
            run_times: Histogram::default(),
            config: Config::new(0),
        };
        sched.reconfigure(config, clock);
        sched.drained.clear();
        sched
    }

    /// Begins the next generation. It visits no waiting task, except to start, admit or end it.
    pub fn reconfigure(&mut self, config: Config, clock: &mut impl Clock) {
        self.stop_sampling(clock.now());
        self.begin_generation();
        self.backlog.reconfigure(&config);
        self.bucket = rate::Bucket::carry_over(self.bucket.take(), &config, clock.now());
        self.has_timeouts = config.queue_timeout.or(config.submit_timeout).is_some();
        self.config = config;
        self.abandon_if_paused();
        self.apply_limits(clock);
    }

    /// Makes a new owner of a cap and a hold, which outlive swaps.
    pub fn add_owner(&mut self, name: &'static str) -> OwnerId {
        self.limits.add(name)
    }

    /// Lifts this owner's cap and hold for good.
    pub fn remove_owner(&mut self, owner: OwnerId, clock: &mut impl Clock) {
        self.limits.remove(owner);
        self.apply_limits(clock);
    }

    /// Sets or lifts this owner's limit below `workers`.
    pub fn cap(&mut self, owner: OwnerId, cap: Option<usize>, clock: &mut impl Clock) {
        self.limits.set_cap(owner, cap);
        self.apply_limits(clock);
    }

    /// Starts nothing until `duration` has passed, in place of this owner's earlier hold.
    pub fn hold(&mut self, owner: OwnerId, duration: Duration, clock: &mut impl Clock) {
        self.limits.set_hold(owner, Some(clock.now() + duration));
        self.apply_limits(clock);
    }

    /// Starts tasks from this far along their class's queue, from 0 to 1.
    pub fn probe_at(&mut self, owner: OwnerId, place: Option<f64>) {
        self.limits.set_probe_at(owner, place);
    }

    fn apply_limits(&mut self, clock: &mut impl Clock) {
        self.limit = self.config.workers.min(self.limits.cap().map_or(usize::MAX, |(cap, _)| cap));
        self.held_until = self.limits.hold(clock.now()).map(|(until, _)| until);
        self.settle(clock);
    }

    /// Refuses new tasks and blocked submitters. Accepted tasks go on.
    pub fn close(&mut self) {
        self.closed = true;
        for class in 0..self.backlog.classes.len() {
            while let Some(id) = self.backlog.classes[class].blocked.head() {
                self.end_waiting(id, End::Closed);
            }
        }
    }

    pub fn reopen(&mut self) {
        self.closed = self.shut_down;
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Closes for good.
    pub fn shut_down(&mut self) {
        self.shut_down = true;
        self.close();
        self.abandon_if_paused();
    }

    /// Shuts down a pool that nobody is left to lift a cap from.
    pub fn orphan(&mut self) {
        self.config.workers = self.limit;
        self.shut_down();
    }

    /// A paused pool must not run its backlog, and one that is shut down must not wait for ever.
    fn abandon_if_paused(&mut self) {
        if self.shut_down && self.config.workers == 0 {
            self.abandon();
        }
    }

    /// Cancels every queued and scheduled task.
    pub fn abandon(&mut self) {
        for class in 0..self.backlog.classes.len() {
            while let Some(id) = self.backlog.classes[class].queued.head() {
                self.end_waiting(id, End::Cancelled);
            }
        }
        while let Some((_, &id)) = self.scheduled.first_key_value() {
            self.end_waiting(id, End::Cancelled);
        }
    }

    /// Ends a blocked, queued or scheduled task.
    pub fn cancel(&mut self, ticket: Ticket, clock: &mut impl Clock) {
        self.end_waiting(ticket.id(), End::Cancelled);
        self.settle(clock);
    }

    /// Restores rule 3.
    #[inline]
    fn settle(&mut self, clock: &mut impl Clock) {
        loop {
            if self.has_timeouts {
                self.expire(clock);
            }
            self.start_all(clock);
            while self.backlog.blocked > 0
                && self.backlog.queued < self.config.queue
                && let Some(id) = self.next_to_admit(clock)
            {
                self.admit(id, clock);
            }
            if self.waits.is_empty() {
                return;
            }
            let Some(id) = self.deadlocked() else { return };
            self.end_waiting(id, End::Deadlock);
        }
    }

    fn end_waiting(&mut self, id: Id, end: End) {
        let entry = &mut self.backlog.entries[id];
        let accepted = entry.phase != Phase::Blocked;
        if entry.phase == Phase::Scheduled {
            self.scheduled.remove(&(entry.since, entry.order));
        } else {
            self.backlog.remove(id);
        }
        self.end(id, end, accepted);
        self.note(id);
    }

    /// The one way out, for a task that is in no list any more (rule 1).
    #[inline]
    fn end(&mut self, id: Id, end: End, accepted: bool) {
        let entry = &mut self.backlog.entries[id];
        entry.phase = Phase::Ended(end);
        self.backlog.classes[usize::from(entry.class)].tasks -= 1;
        if let Some(key) = entry.key {
            if entry.holds_key {
                self.backlog.release_key(key);
            }
            self.backlog.leave_key(key);
        }
        self.totals.count(end, accepted);
        if !self.waits.is_empty() {
            self.waits.ended(id);
        }
    }

    #[inline]
    fn note(&mut self, id: Id) {
        self.changes.push_back(Ticket::new(id, self.backlog.entries[id].version));
    }

    #[inline]
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// The next task that was admitted, started or ended while it waited. One that did two of
    /// these comes twice, and one that was released meanwhile may still come.
    #[inline]
    pub fn next_change(&mut self) -> Option<Ticket> {
        self.changes.pop_front()
    }

    #[inline]
    pub fn entry(&self, ticket: Ticket) -> Option<&Entry<T>> {
        self.backlog.entries.get(ticket.id()).filter(|entry| entry.version == ticket.version())
    }

    #[inline]
    pub fn entry_mut(&mut self, ticket: Ticket) -> Option<&mut Entry<T>> {
        self.entry(ticket)?;
        Some(&mut self.backlog.entries[ticket.id()])
    }

    /// Forgets a task that has ended.
    #[inline]
    pub fn release(&mut self, ticket: Ticket) -> T {
        self.backlog.entries.remove(ticket.id(), |entry| entry.load)
    }

    /// No accepted task is unfinished.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.running + self.caller_running + self.waiting() == 0
    }

    /// Shut down and idle, so no deadline matters any more.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.shut_down && self.is_idle()
    }

    /// Accepted tasks that do not run.
    #[inline]
    pub fn waiting(&self) -> usize {
        self.backlog.queued + self.scheduled.len()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    pub fn stats(&self, clock: &mut impl Clock) -> Stats {
        let now = clock.now();
        let hold = self.limits.hold(now);
        let cap = self.limits.cap().filter(|(cap, _)| *cap < self.config.workers);
        Stats {
            generation: self.current.generation,
            workers: self.config.workers,
            limit: self.limit,
            limited_by: cap.map(|(_, owner)| owner),
            running: self.running,
            queued: self.backlog.queued,
            scheduled: self.scheduled.len(),
            blocked: self.backlog.blocked,
            caller_running: self.caller_running,
            held_for: hold.map(|(until, _)| until.since(now)),
            held_by: hold.map(|(_, owner)| owner),
            draining: self.draining(now),
            totals: self.totals,
            wait: self.wait_times.clone(),
            run: self.run_times.clone(),
        }
    }
}
