//! How the owner of a [`Lease`] renews it, and learns what the pool could use.

use std::time::Duration;

use super::lease::Lease;
use super::limits::{DOWNSTREAM_OWNER, OwnerId};
use super::rate::TokenBucket;
use super::settings::{Config, Rate};
use super::state::Sched;

/// A lease that has not been granted this long after it was first needed counts as lost.
const FIRST_GRANT: Duration = Duration::from_secs(5);

/// The rate of a lease.
#[derive(Clone, Copy)]
pub struct Allowed {
    /// `None` for any rate.
    pub per_second: Option<f64>,
    /// The part of a start that it begins with, if the lease had no rate until now.
    pub balance: f64,
}

/// A pool as the owner of its lease sees it.
#[derive(Default)]
pub struct Headroom {
    /// The tasks that could run but for this owner.
    pub limit: usize,
    pub running: usize,
    pub waiting: usize,
    /// Counts the starts under the lease.
    pub started: u64,
    /// The starts that the lease allows now, or soon.
    pub starts: usize,
}

impl<T> Sched<T> {
    /// Sets this owner's cap. With `allowed`, tasks also keep to that, and none starts after `left`.
    pub fn lease(
        &mut self,
        owner: OwnerId,
        cap: Option<usize>,
        allowed: Option<Allowed>,
        left: Duration,
    ) {
        let (old, now) = (self.lease.take(), self.now);
        self.lease = allowed.map(|Allowed { per_second, balance }| {
            let lapses = match left {
                Duration::ZERO => old.as_ref().map_or(now + FIRST_GRANT, |old| old.lapses),
                _ => now + left,
            };
            let (old, started) = old.map_or((None, 0), |old| (old.bucket, old.started));
            let rate = per_second.filter(|rate| *rate > 0.0).map(Rate::per_second);
            let is_new = old.is_none();
            let mut bucket = TokenBucket::carry_over(old, &Config { rate, ..Config::new(1) }, now);
            bucket.as_mut().filter(|_| is_new).map(|full| full.adjust(balance - 1.0));
            let until = if per_second == Some(0.0) { now } else { now + left };
            Box::new(Lease { owner, until, lapses, bucket, started })
        });
        self.cap(owner, cap);
    }

    pub fn has_lost_lease(&self) -> bool {
        self.lease.as_ref().is_some_and(|lease| lease.lapses <= self.now)
    }

    pub fn headroom(&self, owner: OwnerId, soon: Duration) -> Headroom {
        let room = |binds: fn(&str) -> bool| self.limits.room(binds, Some(owner), self.now);
        // Beyond the downstream's limits, only the tasks that pass those can use more workers.
        let passing = self.passing.demand();
        let past_downstream = room(|owner| owner != DOWNSTREAM_OWNER).min(self.running + passing);
        let starts = match self.lease.as_deref() {
            Some(Lease { until, .. }) if *until <= self.now => 0,
            Some(Lease { bucket: Some(bucket), .. }) => bucket.starts_within(self.now, soon),
            _ => usize::MAX,
        };
        Headroom {
            limit: room(|_| true).max(past_downstream).min(self.config.workers),
            running: self.running,
            waiting: self.backlog.queued + self.backlog.blocked + passing,
            started: self.lease.as_ref().map_or(0, |lease| lease.started),
            starts,
        }
    }
}
