//! What an operator does to a pool: swaps, caps, holds, closing and cancelling.

use std::time::Duration;

use super::entry::{End, Ticket};
use super::limits::OwnerId;
use super::rate::TokenBucket;
use super::settings::Config;
use super::state::Sched;

impl<T> Sched<T> {
    /// Begins the next generation. It visits no waiting task, except to start, admit or end it.
    pub fn reconfigure(&mut self, config: Config) {
        self.cohorts.begin_generation();
        self.backlog.reconfigure(&config);
        self.bucket = TokenBucket::carry_over(self.bucket.take(), &config, self.now);
        self.limits.paused = config.paused;
        self.config = config;
        self.apply_limits();
    }

    /// Makes a new owner of a cap and a hold, which outlive swaps.
    pub fn add_owner(&mut self, name: &'static str) -> OwnerId {
        self.limits.add(name)
    }

    /// Lifts this owner's cap and hold for good.
    pub fn remove_owner(&mut self, owner: OwnerId) {
        self.limits.remove(owner);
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

    /// Makes each start take the task that lies this far, from 0 to 1, along the untried, if any.
    #[cfg(any(test, feature = "daemon"))]
    pub fn probe_at(&mut self, owner: OwnerId, depth: Option<f64>) {
        self.limits.set_probe_depth(owner, depth);
        self.probe_depth = self.limits.probe_depth();
    }

    fn apply_limits(&mut self) {
        self.probe_depth = self.limits.probe_depth();
        self.limit = self.config.workers.min(self.limits.cap().map_or(usize::MAX, |(cap, _)| cap));
        self.held_until = self.limits.hold(self.now).map(|(until, _)| until);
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
    /// cancels the backlog.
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
    pub fn cancel(&mut self, ticket: Ticket) {
        self.end_waiting(ticket.id, End::Cancelled);
        self.settle();
    }
}
