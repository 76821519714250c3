//! Notices that a pool's tasks take far longer than they used to.

use std::time::Duration;

use super::sample::Sample;

/// Each second's weight in the one after, so that the last ten minutes or so are what is usual.
const MEMORY: f64 = 0.998;
/// The attempts that it takes to know what is usual.
const MIN_ATTEMPTS: f64 = 10.0;

/// A slowdown is a rise by this factor, and by this many seconds.
const FACTOR: f64 = 2.0;
const MIN_RISE: f64 = 0.01;

/// A slowdown that has lasted this long is the new usual.
const LONGEST: Duration = Duration::from_secs(3600);

/// Run times, in seconds.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Slowdown {
    pub usual: f64,
    pub now: f64,
}

/// A pool's usual run time, learnt while it is healthy.
#[derive(Debug, Default)]
pub struct Baseline {
    attempts: f64,
    run_seconds: f64,
    slow_for: Duration,
}

impl Baseline {
    pub fn usual(&self) -> Option<f64> {
        (self.attempts >= MIN_ATTEMPTS).then(|| self.run_seconds / self.attempts)
    }

    /// How long the present slowdown has lasted.
    pub fn slow_for(&self) -> Duration {
        self.slow_for
    }

    /// Takes in a sample, given the recent ones before it, the oldest first.
    pub fn observe(&mut self, earlier: &[Sample], now: &Sample) {
        let Some(last) = earlier.last() else { return };
        if self.slowdown(earlier, now).is_some() {
            self.slow_for += now.at - last.at;
            if self.slow_for > LONGEST {
                *self = Self::default();
            }
            return;
        }
        self.slow_for = Duration::ZERO;
        let run = now.stats.run.since(&last.stats.run);
        let bad = |sample: &Sample| sample.stats.totals.failed + sample.stats.totals.retried;
        // Refusals and errors come back quickly, and would make healthy calls look slow.
        if run.count() > 2 * bad(now).saturating_sub(bad(last)) {
            let kept = if self.attempts > 10.0 * MIN_ATTEMPTS { MEMORY } else { 1.0 };
            self.attempts = self.attempts * kept + run.count() as f64;
            self.run_seconds = self.run_seconds * kept + run.sum().as_secs_f64();
        }
    }

    pub fn slowdown(&self, earlier: &[Sample], now: &Sample) -> Option<Slowdown> {
        let usual = self.usual()?;
        let ended_since = |sample: &Sample| now.stats.run.since(&sample.stats.run);
        // The latest attempts that are enough to judge by: the window's mean lags for its length.
        let latest = earlier.iter().rev().map(ended_since).find(|run| run.count() >= 20);
        let run =
            latest.or_else(|| earlier.first().map(ended_since).filter(|run| run.count() >= 5));
        let mean = run.and_then(|run| run.mean()).unwrap_or_default().as_secs_f64();

        // Attempts that have not ended are in no mean, but workers that stay busy while few end
        // show how long they take at least.
        let (mut busy, mut at_least) = (now.stats.running, 0.0_f64);
        for sample in earlier.iter().rev() {
            busy = busy.min(sample.stats.running);
            let attempts = ended_since(sample).count() as f64 + busy as f64;
            at_least = at_least.max(busy as f64 * (now.at - sample.at).as_secs_f64() / attempts);
        }
        let now = if at_least > 2.0 * FACTOR * usual { mean.max(at_least) } else { mean };
        (now >= FACTOR * usual && now - usual >= MIN_RISE).then_some(Slowdown { usual, now })
    }
}
