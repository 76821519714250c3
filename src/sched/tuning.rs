//! Tells an adaptive pool's tuner of each attempt, and applies its limit as a cap.

use std::time::Duration;

use super::adaptive::{Ended, Feedback, Tuner};
use super::entry::{End, Phase, Ticket};
use super::list::Id;
use super::state::Sched;
use super::time::Time;

/// The name under which an adaptive pool limits itself.
pub const ADAPTIVE_OWNER: &str = "adaptive";

impl<T> Sched<T> {
    /// Says what the wall clock read, in seconds, at time 0. Adaptive pools keep in step by it.
    pub fn with_epoch(mut self, epoch: f64) -> Self {
        self.epoch = epoch;
        self.configure_tuner();
        self
    }

    /// Makes, updates or drops the tuner, as the settings ask.
    pub(super) fn configure_tuner(&mut self) {
        match &mut self.tuner {
            Some(tuner) if self.config.adaptive => tuner.reconfigure(&self.config, self.now),
            Some(tuner) => {
                self.limits.remove(tuner.owner);
                self.tuner = None;
            }
            None if self.config.adaptive => {
                let owner = self.limits.add(ADAPTIVE_OWNER);
                let tuner = Tuner::new(owner, &self.config, self.running, self.epoch);
                self.tuner = Some(Box::new(tuner));
            }
            None => {}
        }
        self.apply_tuned_limit();
    }

    /// Takes a running task's own word on its call. Only the first in an attempt counts. `idle` is
    /// the part of its run time that was not the downstream's.
    pub fn report(&mut self, ticket: Ticket, feedback: Feedback, idle: Duration) {
        if self.entry(ticket).is_some_and(|entry| entry.begun)
            && self.tuner.as_mut().is_some_and(|tuner| tuner.reported.insert(ticket.id))
        {
            self.tune(ticket.id, feedback, idle);
            self.settle();
        }
    }

    /// Says whether tasks wait where the scheduler cannot see them.
    #[cfg(feature = "daemon")]
    pub fn set_backlog_elsewhere(&mut self, waiting: bool) {
        self.tuner.iter_mut().for_each(|tuner| tuner.backlog_elsewhere = waiting);
    }

    /// Takes the end of an attempt as its feedback, if it gave none. With no `end` it was put back.
    #[inline(never)]
    pub(super) fn tune_by_end(&mut self, id: Id, end: Option<End>) {
        if self.tuner.as_ref().is_some_and(|tuner| !tuner.reported.contains(&id)) {
            let feedback = match end {
                Some(End::Succeeded) => Feedback::Answered,
                Some(End::Failed) => Feedback::Overloaded,
                _ => Feedback::Unrelated,
            };
            self.tune(id, feedback, Duration::ZERO);
        }
        self.tuner.iter_mut().for_each(|tuner| tuner.forget(id));
        self.apply_tuned_limit();
    }

    fn tune(&mut self, id: Id, feedback: Feedback, idle: Duration) {
        let (entry, running) = (&self.backlog.entries[id], self.calling().max(1));
        let Some(tuner) = &mut self.tuner else { return };
        if !entry.begun || entry.phase != Phase::Running {
            return;
        }
        // A worker whose next task is on its way from elsewhere is as good as busy.
        let is_fetching = tuner.backlog_elsewhere
            && self.bucket.is_none()
            && feedback == Feedback::Answered
            && self.limit >= tuner.limit();
        let running = if is_fetching { running.max(tuner.limit()) } else { running };
        let key = entry.key.map(|key| self.backlog.hash_of(key));
        let took = self.now.since(entry.arrived).saturating_sub(idle);
        tuner.observe(&Ended { feedback, key, took, running }, self.now);
        self.tune_by_hold();
    }

    /// Tells the tuner of a hold, which may begin just before or just after the failure that brings it.
    pub(super) fn tune_by_hold(&mut self) {
        if let Some(tuner) = &mut self.tuner {
            tuner.held(self.held_until.unwrap_or(self.now).max(self.now), self.now);
            self.apply_tuned_limit();
        }
    }

    /// Tells the tuner that a task found no worker and does not wait for one, or may not.
    pub fn note_turned_away(&mut self) {
        if self.tuner.is_some() && !self.is_held() {
            let running = self.calling();
            self.tuner.iter_mut().for_each(|tuner| tuner.turned_away(running));
        }
    }

    /// The running tasks, but for those that wait for others of this pool. Those put no load on a
    /// downstream, and would keep their children from starting if they counted.
    fn calling(&self) -> usize {
        self.running.saturating_sub(self.waits.waiters())
    }

    /// Brings the limit up to date, and says whether it rose. The caller settles.
    pub(super) fn apply_tuned_limit(&mut self) -> bool {
        let Some(tuner) = &self.tuner else { return false };
        let (cap, before) = (tuner.limit() + self.waits.waiters(), self.limit);
        self.limits.set_cap(tuner.owner, Some(cap).filter(|cap| *cap < self.config.workers));
        self.limit = self.limits.lowest(self.config.workers);
        self.limit > before
    }

    /// When the tuner should next see how long the running tasks have taken.
    pub(super) fn look_due(&self) -> Option<Time> {
        let tuner = self.tuner.as_ref().filter(|tuner| self.running > tuner.uncounted());
        tuner.map(|tuner| tuner.look_due())
    }

    pub(super) fn look_at_running(&mut self) {
        if self.look_due().is_none_or(|due| due > self.now) {
            return;
        }
        let (is_held, is_passing) = (self.is_held(), self.passing_waits_for_tuner());
        let Some(tuner) = &mut self.tuner else { return };
        let is_waiting = self.backlog.queued + self.backlog.blocked > 0 || tuner.backlog_elsewhere;
        let is_limited = self.limits.cap().is_some_and(|(_, owner)| owner == ADAPTIVE_OWNER);
        let calls = self.cohorts.starts().filter_map(|(id, granted)| {
            let entry = &self.backlog.entries[id];
            let is_call = entry.phase == Phase::Running && !self.waits.children.contains_key(&id);
            is_call.then_some((id, entry.begun, if entry.begun { entry.arrived } else { granted }))
        });
        tuner.look(calls, (is_waiting && is_limited && !is_held) || is_passing, self.now);
        self.apply_tuned_limit();
    }
}
