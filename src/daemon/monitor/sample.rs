//! A pool's figures at one instant, and the rates between two of those.

use std::time::{Duration, Instant};

use crate::daemon::wire::{Latency, Recent, Setbacks};
use crate::{Histogram, Stats};

/// The time between two samples.
pub const PERIOD: Duration = Duration::from_secs(1);

pub struct Sample {
    pub at: Instant,
    pub stats: Stats,
    /// The attempts that have timed out.
    pub timeouts: u64,
}

impl Sample {
    /// The time since the sample before, if it is so long that the daemon cannot have been running.
    pub fn freeze_since(&self, last: &Self) -> Option<Duration> {
        Some(self.at - last.at).filter(|gap| *gap > 2 * PERIOD)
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
