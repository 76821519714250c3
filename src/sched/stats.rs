//! What a pool reports about itself.

use std::collections::BTreeMap;
use std::time::Duration;

use super::adaptive::AdaptiveStats;
use super::entry::End;
use super::histogram::Histogram;

/// A pool at one instant. The gauges and counters are exact and agree with each other:
/// `totals.accepted == totals.ended() + scheduled + queued + running + caller_running`.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Stats {
    /// The current generation, from 1.
    pub generation: u64,
    /// The setting of that name, which `limit` never passes.
    pub workers: usize,
    /// The limit on `running` that is in force: `workers`, or the lowest cap below it.
    pub limit: usize,
    /// The [owner](crate::Pool::limiter) of that cap, or `None` if the limit is `workers`.
    pub limited_by: Option<&'static str>,
    /// What the pool has found, if it is [adaptive](crate::Config::adaptive).
    pub adaptive: Option<AdaptiveStats>,
    /// Tasks that hold a worker, in all generations. Above `workers` for a while after a shrink.
    pub running: usize,
    /// Tasks that wait for a worker.
    pub queued: usize,
    /// Tasks that are delayed or backing off.
    pub scheduled: usize,
    /// Submitters that wait for room. Their tasks are not accepted yet.
    pub blocked: usize,
    /// Tasks that run outside the limit, under `caller-runs`.
    pub caller_running: usize,
    /// Workers that tower services under `backpressure` keep for a request that has yet to come.
    pub reserved: usize,
    /// What is left of a [hold](crate::Pool::hold).
    pub held_for: Option<Duration>,
    /// The [owner](crate::Pool::limiter) of that hold.
    pub held_by: Option<&'static str>,
    /// Old generations that still have running tasks, oldest first.
    pub draining: Vec<Draining>,
    /// Counters since the pool was built.
    pub totals: Totals,
    /// From submit, or the end of a delay or backoff, to the first poll.
    pub wait: Histogram,
    /// From the first poll to the end, for each attempt.
    pub run: Histogram,
    /// Each class that the settings name or that still has tasks, `default` among them.
    pub classes: BTreeMap<String, ClassStats>,
}

/// One class's part of a pool's [`Stats`].
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct ClassStats {
    /// Its tasks that hold a worker.
    pub running: usize,
    /// Its tasks that wait for a worker.
    pub queued: usize,
    /// Its counters. They may start again if the settings drop the class and later bring it back.
    pub totals: Totals,
    /// As [`Stats::wait`].
    pub wait: Histogram,
    /// As [`Stats::run`].
    pub run: Histogram,
}

/// The keys that stand out in a pool, from [`Pool::keys`](crate::Pool::keys).
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct KeyReport {
    /// Those with the most tasks and blocked submitters, the busiest first.
    pub busiest: Vec<KeyStats>,
    /// Those that are held, the longest hold first.
    pub held: Vec<KeyStats>,
    /// How many keys have a task or a blocked submitter.
    pub active_count: usize,
    /// How many keys are held.
    pub held_count: usize,
    /// How many keys' balances under the pool's `rate_per_key` are remembered.
    pub balance_count: usize,
}

/// One key's part of a pool's [`Stats`].
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyStats {
    /// Its text, if a task gave that with [`named_key`](crate::TaskBuilder::named_key).
    pub name: Option<String>,
    /// Its tasks that run.
    pub running: usize,
    /// Its tasks that wait for a worker.
    pub queued: usize,
    /// Its tasks that are delayed or backing off.
    pub scheduled: usize,
    /// Its submitters that wait for room.
    pub blocked: usize,
    /// Its `queue_per_key`.
    pub queue: Option<usize>,
    /// What is left of its [hold](crate::Pool::hold_key).
    pub held_for: Option<Duration>,
    /// What would keep its next task from a free worker: `hold`, `per_key` or `rate_per_key`.
    pub waits_for: Option<&'static str>,
}

/// What the scheduler counts and times for each class.
#[derive(Clone, Default)]
#[repr(C)]
pub struct Tally {
    pub wait: Histogram,
    pub run: Histogram,
    pub totals: Totals,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        self.wait.add(&other.wait);
        self.run.add(&other.run);
        self.totals.add(&other.totals);
    }
}

/// An old generation whose last tasks still run.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Draining {
    /// Its number.
    pub generation: u64,
    /// Its running tasks.
    pub running: usize,
    /// How long the oldest of them has run.
    pub oldest: Duration,
}

/// Counters since the pool was built. Swaps do not reset them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// Tasks that the pool took.
    pub accepted: u64,
    /// Submits that it refused.
    pub rejected: Rejected,
    /// Tasks that returned a value.
    pub succeeded: u64,
    /// Tasks that panicked, timed out or used up their retries, and errors that the pool can see:
    /// those of a `try_map` or of a service behind the layer.
    pub failed: u64,
    /// Tasks that were cancelled.
    pub cancelled: u64,
    /// Tasks evicted under `drop-oldest`.
    pub dropped: u64,
    /// Tasks that waited past `queue_timeout`.
    pub expired: u64,
    /// Attempts after which the task went back to wait.
    pub retried: u64,
    /// Accepted tasks that started outside the limit, under `caller-runs`.
    pub caller_runs: u64,
}

/// Refused submits, by reason.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rejected {
    /// With [`Error::Full`](crate::Error::Full) or [`Error::KeyFull`](crate::Error::KeyFull).
    pub full: u64,
    /// With [`Error::SubmitTimeout`](crate::Error::SubmitTimeout).
    pub submit_timeout: u64,
    /// With [`Error::Closed`](crate::Error::Closed).
    pub closed: u64,
    /// With [`Error::UnknownClass`](crate::Error::UnknownClass).
    pub unknown_class: u64,
    /// With [`Error::Deadlock`](crate::Error::Deadlock).
    pub deadlock: u64,
    /// By one of the daemon's gates, while the pool was held or paused.
    pub held: u64,
}

impl Rejected {
    /// Refusals for any reason.
    pub fn total(&self) -> u64 {
        self.full
            + self.submit_timeout
            + self.closed
            + self.unknown_class
            + self.deadlock
            + self.held
    }
}

impl Totals {
    /// Accepted tasks that have reached their outcome.
    pub fn ended(&self) -> u64 {
        self.succeeded + self.failed + self.cancelled + self.dropped + self.expired
    }

    pub(crate) fn add(&mut self, other: &Totals) {
        self.combine(other, |own, other| *own += other);
    }

    pub(crate) fn subtract(&mut self, other: &Totals) {
        self.combine(other, |own, other| *own -= other);
    }

    fn combine(&mut self, other: &Totals, change: fn(&mut u64, &u64)) {
        let Totals {
            accepted,
            rejected,
            succeeded,
            failed,
            cancelled,
            dropped,
            expired,
            retried,
            caller_runs,
        } = other;
        let Rejected { full, submit_timeout, closed, unknown_class, deadlock, held } = rejected;
        change(&mut self.accepted, accepted);
        change(&mut self.succeeded, succeeded);
        change(&mut self.failed, failed);
        change(&mut self.cancelled, cancelled);
        change(&mut self.dropped, dropped);
        change(&mut self.expired, expired);
        change(&mut self.retried, retried);
        change(&mut self.caller_runs, caller_runs);
        change(&mut self.rejected.full, full);
        change(&mut self.rejected.submit_timeout, submit_timeout);
        change(&mut self.rejected.closed, closed);
        change(&mut self.rejected.unknown_class, unknown_class);
        change(&mut self.rejected.deadlock, deadlock);
        change(&mut self.rejected.held, held);
    }

    #[inline]
    pub(crate) fn count(&mut self, end: End, accepted: bool) {
        *match end {
            End::Succeeded => &mut self.succeeded,
            End::Failed => &mut self.failed,
            End::Dropped => &mut self.dropped,
            End::Expired => &mut self.expired,
            End::Cancelled | End::Deadlock if accepted => &mut self.cancelled,
            // A submitter that gave up waiting was neither accepted nor refused.
            End::Cancelled => return,
            End::Deadlock => &mut self.rejected.deadlock,
            End::Full | End::KeyFull(_) => &mut self.rejected.full,
            End::SubmitTimeout => &mut self.rejected.submit_timeout,
            End::Closed => &mut self.rejected.closed,
            End::UnknownClass => &mut self.rejected.unknown_class,
        } += 1;
    }
}
