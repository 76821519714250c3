//! What an operator does to a pool: swaps, caps, holds, closing and cancelling.

use std::time::Duration;

use super::entry::{End, Ticket};
use super::keys::Hold;
use super::limits::OwnerId;
use super::list::Id;
use super::rate::TokenBucket;
use super::settings::{Config, HoldBy};
use super::state::Sched;

impl<T> Sched<T> {
    /// Begins the next generation. It visits no waiting task, except to start, admit or end it.
    pub fn reconfigure(&mut self, config: Config) {
        self.cohorts.begin_generation();
        self.backlog.reconfigure(&config, self.now);
        if (self.config.hold_by, config.hold_by) == (HoldBy::Key, HoldBy::Pool) {
            self.forget_key_holds();
        }
        self.bucket = TokenBucket::carry_over(self.bucket.take(), &config, self.now);
        self.limits.paused = config.paused;
        (self.is_plain, self.config) = (config.is_plain(), config);
        self.configure_tuner();
        self.apply_limits();
    }

    /// Makes a new owner of a cap and a hold, which outlive swaps.
    pub fn add_owner(&mut self, name: &'static str) -> OwnerId {
        self.limits.add(name)
    }

    /// Lifts this owner's cap and hold for good.
    pub fn remove_owner(&mut self, owner: OwnerId) {
        self.limits.remove(owner);
        self.lease.take_if(|lease| lease.owner == owner);
        self.apply_limits();
    }

    /// Sets or lifts this owner's limit below `workers`.
    pub fn cap(&mut self, owner: OwnerId, cap: Option<usize>) {
        self.limits.set_cap(owner, cap);
        self.apply_limits();
    }

    /// Starts nothing until `duration` has passed, in place of this owner's earlier hold.
    pub fn hold(&mut self, owner: OwnerId, duration: Duration) {
        self.limits.set_hold(owner, Some(self.now + duration));
        self.apply_limits();
    }

    /// Starts none of this key's tasks until `duration` has passed, in place of its earlier hold.
    pub fn hold_key(
        &mut self,
        hash: u64,
        name: Option<&str>,
        duration: Duration,
        probe_after: Option<Duration>,
    ) {
        let key = self.backlog.key_of(hash);
        let name = name.or_else(|| self.backlog.keys[key?].name.as_deref()).map(Box::from);
        let hold = Hold { name, probe_at: probe_after.map(|after| self.now + after) };
        match duration {
            Duration::ZERO => _ = self.backlog.rules.holds.remove(hash),
            _ => self.backlog.rules.holds.set(hash, self.now + duration, hold),
        }
        key.into_iter().for_each(|key| self.backlog.rouse(key));
        self.apply_limits();
    }

    #[cfg(feature = "daemon")]
    pub fn lift_key_holds(&mut self) {
        self.forget_key_holds();
        self.settle();
    }

    fn forget_key_holds(&mut self) {
        self.backlog.rules.holds = Default::default();
        for (_, key) in self.backlog.asleep.clone() {
            self.backlog.rouse(key);
        }
    }

    /// Makes each start take the task that lies this far, from 0 to 1, along the untried, if any.
    #[cfg(any(test, feature = "daemon"))]
    pub fn probe_at(&mut self, owner: OwnerId, depth: Option<f64>) {
        self.limits.set_probe_depth(owner, depth);
        self.probe_depth = self.limits.probe_depth();
    }

    /// Says whether this owner's cap leaves room for just one probe, which no adaptive limit stops.
    #[cfg(feature = "daemon")]
    pub fn set_probing(&mut self, owner: OwnerId, is_probing: bool) {
        self.limits.set_probing(owner, is_probing);
        self.apply_limits();
    }

    /// Says how many tasks of each key run in another pool, and count against `per_key` here.
    #[cfg(feature = "daemon")]
    pub fn set_running_elsewhere(&mut self, by_key: impl Iterator<Item = (u64, usize)>) {
        let counts = &mut self.backlog.rules.running_elsewhere;
        *counts = Default::default();
        by_key.for_each(|(hash, running)| *counts.entry(hash).or_default() += running);
        for key in Vec::from_iter(self.backlog.at_cap.iter(&mut self.backlog.keys)) {
            self.backlog.place_key(key);
        }
        self.settle();
    }

    fn apply_limits(&mut self) {
        self.probe_depth = self.limits.probe_depth();
        self.limit = self.limits.lowest(self.config.workers);
        self.held_until = self.limits.hold(self.now).map(|(until, _)| until);
        self.tune_by_hold();
        self.abandon_if_stalled();
        self.settle();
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
        self.closed = self.is_shut_down();
    }

    pub fn is_closed(&self) -> bool {
        self.closed
    }

    /// Closes for good. From now on a limit of 0, or a hold with more than `longest_hold` left,
    /// cancels the backlog, and such a hold on a key cancels that key's queued tasks.
    pub fn shut_down(&mut self, longest_hold: Duration) {
        self.shut_down = Some(longest_hold.min(self.shut_down.unwrap_or(Duration::MAX)));
        self.close();
        self.abandon_if_stalled();
    }

    #[inline]
    pub fn is_shut_down(&self) -> bool {
        self.shut_down.is_some()
    }

    /// A paused pool must not run its backlog, and one that is shut down must not wait for ever.
    pub(super) fn abandon_if_stalled(&mut self) {
        let Some(longest_hold) = self.shut_down else { return };
        if self.limit == 0 || self.held_until.is_some_and(|until| until > self.now + longest_hold) {
            self.abandon();
        }
        let holds = self.backlog.rules.holds.latest();
        let too_long = holds.take_while(|(until, _)| *until > self.now + longest_hold);
        let keys: Vec<Id> = too_long.filter_map(|(_, hash)| self.backlog.key_of(hash)).collect();
        for key in keys {
            let queued = &self.backlog.keys[key].line.queued;
            for id in Vec::from_iter(queued.iter(&mut self.backlog.entries)) {
                self.end_waiting(id, End::Cancelled);
            }
        }
    }

    /// Cancels every queued and scheduled task.
    pub fn abandon(&mut self) {
        for class in 0..self.backlog.classes.len() {
            while let Some(id) = self.backlog.classes[class].queued.head() {
                self.end_waiting(id, End::Cancelled);
            }
        }
        #[cfg(feature = "daemon")]
        while let Some(&(id, _)) = self.passing.waiting.front() {
            self.end_waiting(id, End::Cancelled);
        }
        while let Some((_, &id)) = self.scheduled.first_key_value() {
            self.end_waiting(id, End::Cancelled);
        }
    }

    /// Ends a blocked, queued or scheduled task.
    pub fn cancel(&mut self, ticket: Ticket) {
        self.end_waiting(ticket.id, End::Cancelled);
        self.settle();
    }
}
