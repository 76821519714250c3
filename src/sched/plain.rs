//! When the scheduler can be told late that a task has been submitted, has begun or has ended.

use super::admit::{Patience, Request};
use super::entry::{Entry, Ticket};
use super::settings::{Config, WhenFull};
use super::state::Sched;
use super::time::Time;

impl Config {
    /// Whether tasks start in the order of their arrival, as workers come free, and by nothing else.
    pub(super) fn is_plain(&self) -> bool {
        // A setting that is not named here must be at its default, so a new one is not plain.
        let any = Config {
            queue: self.queue,
            when_full: self.when_full,
            max_waiters: self.max_waiters,
            timeout: self.timeout,
            retries: self.retries,
            backoff: self.backoff,
            ..Config::new(self.workers)
        };
        *self == any
    }
}

impl Request<'_> {
    /// Whether it simply joins the end of a queue that has room.
    #[inline]
    pub fn is_plain(&self) -> bool {
        use Patience::{AsConfigured, NoWait, Wait};
        matches!(
            self,
            Request {
                class: None,
                key: None,
                key_name: _,
                delay: None,
                patience: AsConfigured | NoWait | Wait
            }
        )
    }
}

impl<T> Sched<T> {
    /// Whether tasks are queued, and all that follows from a task's end is that the oldest starts.
    #[inline]
    pub fn has_plain_backlog(&self) -> bool {
        self.is_plain
            && self.backlog.queued > 0
            && self.passing_count() == 0
            && self.backlog.keys.len() == 0
            && self.deadline().is_none()
            && self.waits.is_empty()
            && self.waits.awaiting_others.is_empty()
            && !self.closed
    }

    /// Whether this request would be accepted or kept waiting, at no other task's cost. Then an end
    /// that has yet to be told can change only how long it waits.
    #[inline]
    pub fn would_only_wait(&self, request: &Request) -> bool {
        let blocks = match request.patience {
            Patience::AsConfigured => self.config.when_full == WhenFull::Block,
            patience => patience == Patience::Wait,
        };
        let may_wait = self.backlog.blocked + self.caller_running < self.config.max_waiters;
        request.is_plain()
            && self.has_plain_backlog()
            && (self.backlog.queued < self.config.queue || (blocks && may_wait))
    }

    /// How many [plain](Request::is_plain) requests are sure to be accepted, as long as nothing but
    /// the ends of tasks comes between.
    #[inline]
    pub fn plain_room(&self) -> usize {
        let is_sure = self.has_plain_backlog() && self.backlog.blocked == 0;
        if is_sure { self.config.queue.saturating_sub(self.backlog.queued) } else { 0 }
    }

    /// A ticket for a task to come. It counts for nothing until it is used or released.
    #[inline]
    pub fn issue_ticket(&mut self, load: T) -> Ticket {
        self.version = self.version.wrapping_add(1);
        let id = self.backlog.entries.insert(Entry::new(load, self.version, 0, None, self.now));
        self.ticket(id)
    }

    /// Takes a plain task that came at this time, within [`plain_room`](Self::plain_room).
    #[inline]
    pub fn submit_with(&mut self, ticket: Ticket, at: Time) {
        self.set_time(at);
        let arrived = self.backlog.in_order_of_age(0, at);
        let entry = &mut self.backlog.entries[ticket.id];
        (entry.arrived, entry.since) = (arrived, arrived);
        self.backlog.classes[0].tasks += 1;
        self.place(ticket.id, &Request::default());
    }
}
