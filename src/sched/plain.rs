//! When the scheduler can be told late that a task has begun or ended.

use super::admit::{Patience, Request};
use super::settings::{Config, WhenFull};
use super::state::Sched;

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

impl<T> Sched<T> {
    /// Whether tasks are queued, and all that follows from a task's end is that the oldest starts.
    #[inline]
    pub fn has_plain_backlog(&self) -> bool {
        self.is_plain
            && self.backlog.queued > 0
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
        let Request { class: None, key: None, key_name: _, delay: None, patience } = request else {
            return false;
        };
        let blocks = match patience {
            Patience::AsConfigured => self.config.when_full == WhenFull::Block,
            Patience::Wait => true,
            Patience::NoWait => false,
            _ => return false,
        };
        let may_wait = self.backlog.blocked + self.caller_running < self.config.max_waiters;
        self.has_plain_backlog()
            && (self.backlog.queued < self.config.queue || (blocks && may_wait))
    }
}
