//! How the owner of a [`Lease`] renews it, and learns what the pool could use.

use std::time::Duration;

use super::lease::Lease;
use super::limits::OwnerId;
use super::rate::TokenBucket;
use super::settings::{Config, Rate};
use super::state::Sched;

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
            let (old, started) = old.map_or((None, 0), |old| (old.bucket, old.started));
            let rate = per_second.filter(|rate| *rate > 0.0).map(Rate::per_second);
            let is_new = old.is_none();
            let mut bucket = TokenBucket::carry_over(old, &Config { rate, ..Config::new(1) }, now);
            bucket.as_mut().filter(|_| is_new).map(|full| full.adjust(balance - 1.0));
            let until = if per_second == Some(0.0) { now } else { now + left };
            Box::new(Lease { owner, until, bucket, started })
        });
        self.cap(owner, cap);
    }

    pub fn headroom(&self, owner: OwnerId, soon: Duration) -> Headroom {
        let limit = self.config.workers.min(self.limits.cap_beside(owner).unwrap_or(usize::MAX));
        let starts = match self.lease.as_deref() {
            Some(Lease { until, .. }) if *until <= self.now => 0,
            Some(Lease { bucket: Some(bucket), .. }) => bucket.starts_within(self.now, soon),
            _ => usize::MAX,
        };
        Headroom {
            limit: if self.is_held() { 0 } else { limit },
            running: self.running,
            waiting: self.backlog.queued + self.backlog.blocked + self.passing_count(),
            started: self.lease.as_ref().map_or(0, |lease| lease.started),
            starts,
        }
    }
}
