//! What happens because time passes.

use std::time::Duration;

use super::backlog::Class;
use super::entry::BY_PHASE;
use super::list::{Id, List};
use super::{Clock, End, Phase, Sched, Time};

impl<T> Sched<T> {
    /// When [`tick`](Self::tick) must next be called.
    #[inline]
    pub fn deadline(&self) -> Option<Time> {
        let timeless = !self.has_timeouts
            && self.scheduled.is_empty()
            && self.held_until.is_none()
            && self.bucket.is_none();
        if timeless { None } else { self.earliest_deadline() }
    }

    fn earliest_deadline(&self) -> Option<Time> {
        let deadlines = [
            self.held_until,
            self.scheduled.first_key_value().map(|((due, _), _)| *due),
            self.bucket.as_ref().and_then(|bucket| bucket.due()),
            self.first_to_expire().map(|(at, _)| at),
            self.first_to_time_out(|class| &class.blocked, self.config.submit_timeout)
                .map(|(at, _)| at),
        ];
        deadlines.into_iter().flatten().min()
    }

    pub fn tick(&mut self, clock: &mut impl Clock) {
        let now = clock.now();
        self.held_until = self.held_until.filter(|until| *until > now);
        while let Some(first) = self.scheduled.first_entry().filter(|first| first.key().0 <= now) {
            let id = first.remove();
            self.requeue(id, now);
        }
        self.settle(clock);
        while let Some((at, id)) =
            self.first_to_time_out(|class| &class.blocked, self.config.submit_timeout)
            && at <= now
        {
            self.end_waiting(id, End::SubmitTimeout);
        }
    }

    #[inline]
    pub(super) fn is_held(&self, clock: &mut impl Clock) -> bool {
        self.held_until.is_some_and(|until| until > clock.now())
    }

    pub(super) fn schedule(&mut self, id: Id, due: Time) {
        let order = self.backlog.next_order();
        let entry = &mut self.backlog.entries[id];
        (entry.phase, entry.since, entry.order) = (Phase::Scheduled, due, order);
        self.scheduled.insert((due, order), id);
    }

    /// Queues a task that was accepted earlier, so it needs no room.
    pub(super) fn requeue(&mut self, id: Id, now: Time) {
        let entry = &mut self.backlog.entries[id];
        (entry.arrived, entry.since) = (now, now);
        self.backlog.push(id, Phase::Queued);
    }

    pub(super) fn expire(&mut self, clock: &mut impl Clock) {
        while let Some((at, id)) = self.first_to_expire()
            && at <= clock.now()
        {
            self.end_waiting(id, End::Expired);
        }
    }

    fn first_to_expire(&self) -> Option<(Time, Id)> {
        let limit = self.config.queue_timeout?;
        let put_back = self.backlog.put_back.first().map(|(since, id)| (*since + limit, *id));
        let in_order = self.first_to_time_out(|class| &class.queued, Some(limit));
        in_order.into_iter().chain(put_back).min()
    }

    fn first_to_time_out(
        &self,
        list: fn(&Class) -> &List<BY_PHASE>,
        limit: Option<Duration>,
    ) -> Option<(Time, Id)> {
        let limit = limit?;
        let heads = self.backlog.classes.iter().filter_map(|class| list(class).head());
        heads.map(|id| (self.backlog.entries[id].since + limit, id)).min()
    }
}
