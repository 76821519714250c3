//! Notices that a pool's tasks take far longer than they used to.

use std::time::{Duration, Instant};

use super::sample::{PERIOD, Sample};
use crate::sched::UsualTimes;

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
    times: UsualTimes,
    slow_for: Duration,
    /// How long attempts have been running with none ending, as of the last sample.
    stuck_for: Duration,
    /// The length of the daemon's last freeze, and when the attempts that it stretched were over.
    freeze: Option<(Duration, Instant)>,
}

impl Baseline {
    pub fn usual(&self) -> Option<f64> {
        (self.attempts >= MIN_ATTEMPTS).then(|| self.run_seconds / self.attempts)
    }

    /// How long the present slowdown has lasted.
    pub fn slow_for(&self) -> Duration {
        self.slow_for
    }

    /// The length of a freeze of the daemon itself that distorts the times in these samples.
    pub fn freeze(&self, earlier: &[Sample], now: &Sample) -> Option<Duration> {
        let distorting = self.freeze.filter(|_| self.undistorted(earlier).len() < earlier.len());
        now.freeze_since(earlier.last()?).or(distorting.map(|(length, _)| length))
    }

    fn undistorted<'a>(&self, samples: &'a [Sample]) -> &'a [Sample] {
        let is_distorted = |sample: &Sample| self.freeze.is_some_and(|(_, over)| sample.at < over);
        &samples[samples.partition_point(is_distorted)..]
    }

    /// How long attempts have been running with none ending.
    pub fn stuck_for(&self, last: &Sample, now: &Sample) -> Duration {
        let none_ended = now.stats.run.count() == last.stats.run.count();
        match none_ended && last.at_work().min(now.at_work()) > 0 {
            true if now.freeze_since(last).is_some() => self.stuck_for,
            true => self.stuck_for + (now.at - last.at),
            false => Duration::ZERO,
        }
    }

    /// Takes in a sample, given the recent ones before it, the oldest first.
    pub fn observe(&mut self, earlier: &[Sample], now: &Sample) {
        let Some(last) = earlier.last() else { return };
        self.learn(earlier, last, now);
        self.stuck_for = self.stuck_for(last, now);
    }

    fn learn(&mut self, earlier: &[Sample], last: &Sample, now: &Sample) {
        if let Some(length) = now.freeze_since(last) {
            // Attempts that are far longer than the freeze are hardly stretched by it.
            let rest = Duration::from_secs_f64(self.usual().unwrap_or_default()).min(length);
            self.freeze = Some((length, now.at + rest.max(PERIOD / 2)));
        }
        if self.undistorted(earlier).is_empty() {
            return;
        }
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
            self.times.add(&run, (now.at - last.at).as_secs_f64(), kept);
        }
    }

    pub fn slowdown(&self, earlier: &[Sample], now: &Sample) -> Option<Slowdown> {
        let (usual, earlier) = (self.usual()?, self.undistorted(earlier));
        let last = earlier.last().filter(|last| now.freeze_since(last).is_none())?;
        let ended_since = |sample: &Sample| now.stats.run.since(&sample.stats.run);
        // The latest attempts that are enough to judge by: the window's mean lags for its length.
        let latest = earlier.iter().rev().map(ended_since).find(|run| run.count() >= 20);
        let run =
            latest.or_else(|| earlier.first().map(ended_since).filter(|run| run.count() >= 5));
        // A mean also rises when a few more long tasks happen to end.
        let slow = run.as_ref().filter(|run| self.times.are_exceeded_by(run));
        let mean = slow.and_then(|run| run.mean()).unwrap_or_default().as_secs_f64();
        if slow.is_none()
            && self.times.may_have_unseen_long_tasks(&ended_since(last), FACTOR * usual)
        {
            return None;
        }

        // Attempts that have not ended are in no mean, but workers that stay busy while few end
        // show how long they take at least.
        let (mut busy, mut at_least) = (now.at_work(), self.stuck_for(last, now).as_secs_f64());
        for sample in earlier.iter().rev() {
            busy = busy.min(sample.at_work());
            if busy == 0 {
                break;
            }
            let (ended, elapsed) = (ended_since(sample), (now.at - sample.at).as_secs_f64());
            let if_always_busy = busy as f64 * elapsed / (ended.count() as f64 + busy as f64);
            // Workers that are busy at every sample may be idle in between. Only the attempts that
            // ended, and those that must have run throughout, are proof.
            let throughout = (busy as u64).saturating_sub(ended.count()) as f64;
            let proven = (ended.sum().as_secs_f64() + throughout * elapsed)
                / (ended.count() as f64 + throughout);
            at_least = at_least.max(if_always_busy.min(proven));
        }
        // Every worker may well have one of the pool's long tasks.
        let now =
            if at_least > 2.0 * FACTOR * self.times.lag() { mean.max(at_least) } else { mean };
        (now >= FACTOR * usual && now - usual >= MIN_RISE).then_some(Slowdown { usual, now })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Stats;

    struct Watched {
        baseline: Baseline,
        samples: Vec<Sample>,
    }

    impl Watched {
        fn new() -> Self {
            let first =
                Sample { at: Instant::now(), stats: Stats::default(), timeouts: 0, idle: 0 };
            Self { baseline: Baseline::default(), samples: vec![first] }
        }

        /// A pool that has run a 200 ms task on each worker each second, in step with the samples.
        fn healthy(running: usize) -> Self {
            let mut pool = Self::new();
            for _ in 0..60 {
                assert_eq!(pool.after(1, running, &vec![200; running]), None);
            }
            pool
        }

        /// Takes a sample some seconds on, by when attempts of these milliseconds have ended.
        fn after(&mut self, seconds: u64, running: usize, ended: &[u64]) -> Option<Slowdown> {
            let last = self.samples.last().unwrap();
            let mut stats = Stats { running, ..last.stats.clone() };
            ended.iter().for_each(|millis| stats.run.record(millis * 1_000_000));
            let now =
                Sample { at: last.at + Duration::from_secs(seconds), stats, timeouts: 0, idle: 0 };
            let earlier = &self.samples[self.samples.len().saturating_sub(10)..];
            let slowdown = self.baseline.slowdown(earlier, &now);
            self.baseline.observe(earlier, &now);
            self.samples.push(now);
            slowdown
        }
    }

    #[test]
    fn quick_tasks_that_are_running_at_every_sample_are_no_slowdown() {
        for running in [1, 4] {
            let usual = Watched::healthy(running).baseline.usual().unwrap();
            assert!((usual - 0.2).abs() < 0.001, "{usual}");
        }
    }

    /// Follows a pool whose calls take 20 ms, or 2 s for this share, and all `factor` times as long
    /// after a minute. Returns the seconds in which a slowdown was named.
    fn mixed(seed: u64, long_share: f64, factor: u64) -> Vec<u64> {
        let (mut pool, mut rng) = (Watched::new(), fastrand::Rng::with_seed(seed));
        let mut running = Vec::new();
        let mut is_named = |second: &u64| {
            let factor = if *second < 60 { 1 } else { factor };
            running.extend((0..50).map(|call| {
                let took = factor * if rng.f64() < long_share { 2000 } else { 20 };
                (1000 * second + 20 * call + took, took)
            }));
            let ended = running.extract_if(.., |(end, _)| *end <= 1000 * (second + 1));
            let ended = Vec::from_iter(ended.map(|(_, took)| took));
            pool.after(1, running.len(), &ended).is_some()
        };
        (0..90).filter(|second| is_named(second)).collect()
    }

    #[test]
    fn a_steady_mix_of_short_and_long_tasks_is_no_slowdown() {
        for (seed, long_share) in (0..30).zip([0.02, 0.1, 0.5].repeat(10)) {
            assert_eq!(mixed(seed, long_share, 1), [0; 0], "{seed}");
        }
    }

    #[test]
    fn a_slowdown_of_mixed_tasks_is_named() {
        for seed in 0..10 {
            let named = mixed(seed, 0.1, 5);
            assert!(named.len() >= 15 && named[0] >= 60, "{seed}: {named:?}");
        }
    }

    #[test]
    fn a_freeze_of_the_daemon_is_no_slowdown_and_hides_no_later_hang() {
        for (at_waking, just_after) in [(4, 0), (0, 4)] {
            let mut pool = Watched::healthy(4);
            assert_eq!(pool.after(35, 4, &vec![35_000; at_waking]), None);
            assert_eq!(pool.after(1, 4, &vec![35_000; just_after]), None);
            assert_eq!(pool.after(1, 4, &[200; 4]), None);
            let (now, earlier) = pool.samples.split_last().unwrap();
            assert_eq!(pool.baseline.freeze(earlier, now), Some(Duration::from_secs(35)));
            assert!(pool.baseline.usual().unwrap() < 0.21);
            assert!(pool.after(1, 4, &[]).is_some());
        }
    }

    #[test]
    fn a_fifty_fold_slowdown_is_named_at_once_and_throughout() {
        let mut pool = Watched::healthy(1);
        for second in 1..=40 {
            let ended: &[u64] = if second % 10 == 0 { &[10_000] } else { &[] };
            assert!(pool.after(1, 1, ended).is_some(), "{second}");
        }
    }

    #[test]
    fn a_new_pool_does_not_take_its_first_slow_calls_for_its_long_tasks() {
        for (healthy_seconds, period) in [(1, 2), (3, 3), (3, 5), (8, 3)] {
            let mut pool = Watched::new();
            for _ in 0..healthy_seconds {
                assert_eq!(pool.after(1, 10, &[50; 190]), None);
            }
            for second in 1..=20 {
                let ended = vec![1000 * period; if second % period == 0 { 16 } else { 0 }];
                assert!(pool.after(1, 16, &ended).is_some(), "{healthy_seconds} {period} {second}");
            }
        }
    }

    #[test]
    fn a_hang_is_given_its_whole_length() {
        let mut pool = Watched::healthy(4);
        for second in 1..=80 {
            assert_eq!(pool.after(1, 4, &[]).unwrap().now, f64::from(second));
        }
    }
}
