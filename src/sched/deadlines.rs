//! What happens because time passes.

use std::time::Duration;

use super::backlog::Class;
use super::entry::{BY_PHASE, End, Phase};
use super::list::{Id, List};
use super::state::Sched;
use super::time::Time;

impl<T> Sched<T> {
    /// When [`tick`](Self::tick) must next be called.
    #[inline(always)]
    pub fn deadline(&self) -> Option<Time> {
        let timeless = self.config.queue_timeout.is_none()
            && self.config.submit_timeout.is_none()
            && self.scheduled.is_empty()
            && self.held_until.is_none()
            && self.bucket.is_none()
            && self.lease.is_none()
            && !self.backlog.has_key_deadline()
            && self.tuner.is_none()
            && self.waits.look_again.is_none();
        if timeless { None } else { self.earliest_deadline() }
    }

    #[inline(never)]
    fn earliest_deadline(&self) -> Option<Time> {
        let deadlines = [
            self.held_until,
            #[cfg(feature = "daemon")]
            self.limits.hold_past_downstream(self.now).filter(|_| self.passing_count() > 0),
            self.waits.look_again,
            self.backlog.key_deadline(),
            self.look_due(),
            self.scheduled.first_key_value().map(|((due, _), _)| *due),
            self.bucket.as_ref().and_then(|bucket| bucket.due()),
            self.lease.as_ref().and_then(|lease| lease.due()),
            self.first_to_expire().map(|(at, _)| at),
            self.first_to_give_up().map(|(at, _)| at),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self) {
        let now = self.now;
        self.held_until = self.held_until.filter(|until| *until > now);
        while let Some(first) = self.scheduled.first_entry().filter(|first| first.key().0 <= now) {
            // It was accepted earlier, so it needs no room.
            let id = first.remove();
            let entry = &mut self.backlog.entries[id];
            (entry.arrived, entry.since) = (now, now);
            entry.key.into_iter().for_each(|key| self.backlog.keys[key].scheduled -= 1);
            self.backlog.push(id, Phase::Queued);
        }
        self.backlog.tick_keys(now);
        self.abandon_if_stalled();
        self.look_at_running();
        if self.waits.look_again.take_if(|at| *at <= now).is_some() {
            self.end_key_deadlocks();
        }
        self.settle();
        while let Some((_, id)) = self.first_to_give_up().filter(|(at, _)| *at <= now) {
            self.end_waiting(id, End::SubmitTimeout);
        }
    }

    #[inline]
    pub(super) fn is_held(&self) -> bool {
        self.held_until.is_some_and(|until| until > self.now)
    }

    pub(super) fn schedule(&mut self, id: Id, due: Time) {
        let order = self.backlog.next_order();
        let entry = &mut self.backlog.entries[id];
        (entry.phase, entry.since, entry.order) = (Phase::Scheduled, due, order);
        entry.key.into_iter().for_each(|key| self.backlog.keys[key].scheduled += 1);
        self.scheduled.insert((due, order), id);
    }

    pub(super) fn expire(&mut self) {
        while let Some((_, id)) = self.first_to_expire().filter(|(at, _)| *at <= self.now) {
            self.end_waiting(id, End::Expired);
        }
    }

    fn first_to_expire(&self) -> Option<(Time, Id)> {
        let limit = self.config.queue_timeout?;
        let put_back = self.backlog.put_back.first().map(|(since, id)| (*since + limit, *id));
        self.first_to_time_out(|class| &class.queued, limit).into_iter().chain(put_back).min()
    }

    fn first_to_give_up(&self) -> Option<(Time, Id)> {
        self.first_to_time_out(|class| &class.blocked, self.config.submit_timeout?)
    }

    fn first_to_time_out(
        &self,
        list: fn(&Class) -> &List<BY_PHASE>,
        limit: Duration,
    ) -> Option<(Time, Id)> {
        let heads = self.backlog.classes.iter().filter_map(|class| list(class).head());
        heads.map(|id| (self.backlog.entries[id].since + limit, id)).min()
    }
}
