//! A pool's figures at one instant, and the rates between two of those.

use std::time::{Duration, Instant};

use crate::daemon::wire::{Latency, Recent, Setbacks};
use crate::{Histogram, Stats};

/// The time between two samples.
pub const PERIOD: Duration = Duration::from_secs(1);

/// A recent change of `workers`, which may have changed the run time.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Resize {
    Unmeasured,
    /// With the mean run time since.
    Measured(Duration),
}

pub struct Sample {
    pub at: Instant,
    pub stats: Stats,
    /// The attempts that have timed out.
    pub timeouts: u64,
    /// The running requests that wait for their clients, or are endless streams.
    pub idle: usize,
}

impl Sample {
    /// The running attempts whose time says something of the downstream.
    pub fn at_work(&self) -> usize {
        self.stats.running.saturating_sub(self.idle)
    }

    /// The time since the sample before, if it is so long that the daemon cannot have been running.
    pub fn freeze_since(&self, last: &Self) -> Option<Duration> {
        Some(self.at - last.at).filter(|gap| *gap > 2 * PERIOD)
    }

    /// What is known of the pool's present size, if one of these recent samples had another.
    pub fn resize_within(&self, earlier: &[Self]) -> Option<Resize> {
        let last_other = earlier.iter().rposition(|it| it.stats.workers != self.stats.workers)?;
        let run = earlier.get(last_other + 1).map(|first| self.stats.run.since(&first.stats.run));
        // The first to end are the quick ones, and those that began at the old size.
        let run = run.filter(|run| run.count() >= 2 * self.stats.limit as u64);
        Some(run.and_then(|run| run.mean()).map_or(Resize::Unmeasured, Resize::Measured))
    }

    /// The setbacks up to now, less the `earlier` ones.
    pub fn setbacks(&self, earlier: Setbacks) -> Setbacks {
        let totals = &self.stats.totals;
        Setbacks {
            rejected: totals.rejected.total().saturating_sub(earlier.rejected),
            failed: totals.failed.saturating_sub(earlier.failed),
            dropped: totals.dropped.saturating_sub(earlier.dropped),
            expired: totals.expired.saturating_sub(earlier.expired),
            retried: totals.retried.saturating_sub(earlier.retried),
        }
    }

    pub fn since(&self, earlier: &Self) -> Recent {
        let window_seconds = self.at.duration_since(earlier.at).as_secs_f64();
        // One task in a pool's first millisecond is not a thousand a second.
        let rate = |count: fn(&Self) -> u64| {
            let more = count(self).saturating_sub(count(earlier));
            more as f64 / window_seconds.max(PERIOD.as_secs_f64())
        };
        Recent {
            window_seconds,
            accepted_per_second: rate(|sample| sample.stats.totals.accepted),
            rejected_per_second: rate(|sample| sample.stats.totals.rejected.total()),
            ended_per_second: rate(|sample| sample.stats.totals.ended()),
            failed_per_second: rate(|sample| sample.stats.totals.failed),
            timed_out_per_second: rate(|sample| sample.timeouts),
            wait: latency(&self.stats.wait.since(&earlier.stats.wait)),
            run: latency(&self.stats.run.since(&earlier.stats.run)),
        }
    }
}

pub fn latency(times: &Histogram) -> Option<Latency> {
    Some(Latency {
        mean_seconds: times.mean()?.as_secs_f64(),
        p50_seconds: times.quantile(0.5)?.as_secs_f64(),
        p99_seconds: times.quantile(0.99)?.as_secs_f64(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_time_after_a_resize_is_measured_only_by_the_attempts_since() {
        let (mut run, mut samples) = (Histogram::default(), Vec::new());
        // Each second's workers, the attempts that ended in it, and their run time.
        let found = [(2, 99, 100), (8, 9, 150), (8, 9, 400), (8, 9, 400)].map(|second| {
            let (workers, attempts, millis): (usize, u32, u64) = second;
            (0..attempts).for_each(|_| run.record(millis * 1_000_000));
            let stats = Stats { workers, limit: workers, run: run.clone(), ..Stats::default() };
            let now = Sample { at: Instant::now(), stats, timeouts: 0, idle: 0 };
            (now.resize_within(&samples), samples.push(now)).0
        });
        let (early, measured) = (Some(Resize::Unmeasured), Duration::from_millis(400));
        assert_eq!(found, [None, early, early, Some(Resize::Measured(measured))]);
    }
}
