//! What a pool achieved at its present size and at the one before, while it was saturated.

use std::time::Duration;

use crate::Stats;

/// Each second's weight in the one after, so that the last ten or so count.
const MEMORY: f64 = 0.9;
/// After this long the load may have changed too much to compare the two sizes.
const COMPARABLE: Duration = Duration::from_secs(900);

/// A pool's pace at one size.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Pace {
    pub workers: usize,
    pub seconds: f64,
    pub attempts: f64,
    pub run_seconds: f64,
}

impl Pace {
    pub fn per_second(&self) -> f64 {
        self.attempts / self.seconds
    }

    pub fn run(&self) -> f64 {
        self.run_seconds / self.attempts
    }

    fn is_telling(&self) -> bool {
        self.seconds >= 2.5 && self.attempts >= 10.0
    }
}

#[derive(Debug, Default)]
pub struct Trend {
    before: Option<Pace>,
    now: Pace,
    since_resize: Duration,
}

impl Trend {
    pub fn observe(&mut self, earlier: &Stats, later: &Stats, elapsed: Duration) {
        // With idle workers, throughput measures the demand and not the pool.
        let saturated = |stats: &Stats| stats.running == stats.workers && stats.workers > 0;
        let telling = earlier.workers == later.workers && saturated(earlier) && saturated(later);
        let run = later.run.since(&earlier.run);
        let (attempts, run_seconds) = (run.count() as f64, run.sum().as_secs_f64());
        let pace =
            Pace { workers: later.workers, seconds: elapsed.as_secs_f64(), attempts, run_seconds };
        self.add(pace, telling);
    }

    fn add(&mut self, pace: Pace, telling: bool) {
        self.since_resize += Duration::from_secs_f64(pace.seconds);
        if pace.workers != self.now.workers {
            self.before = Some(self.now).filter(Pace::is_telling).or(self.before);
            self.now = Pace { workers: pace.workers, ..Pace::default() };
            self.since_resize = Duration::ZERO;
        } else if self.since_resize > COMPARABLE {
            self.before = None;
        }
        if telling {
            self.now.seconds = self.now.seconds * MEMORY + pace.seconds;
            self.now.attempts = self.now.attempts * MEMORY + pace.attempts;
            self.now.run_seconds = self.now.run_seconds * MEMORY + pace.run_seconds;
        }
    }

    /// The paces before and after a grow that went into run time and not into throughput.
    pub fn futile_grow(&self) -> Option<(Pace, Pace)> {
        let (before, now) = (self.before?, Some(self.now).filter(Pace::is_telling)?);
        let grew = now.workers as f64 / before.workers as f64 - 1.0;
        let gained = now.per_second() / before.per_second() - 1.0;
        let futile = grew >= 0.25 && gained < (grew / 4.0).min(0.2);
        (futile && now.run() > before.run() * 1.2).then_some((before, now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Saturated stretches, each of so many seconds at a size and a throughput.
    fn is_futile(stretches: &[(u32, usize, f64)]) -> bool {
        let mut trend = Trend::default();
        for &(seconds, workers, attempts) in stretches {
            let pace = Pace { workers, seconds: 1.0, attempts, run_seconds: workers as f64 };
            (0..seconds).for_each(|_| trend.add(pace, true));
        }
        trend.futile_grow().is_some()
    }

    #[test]
    fn a_grow_is_futile_only_if_throughput_stays_behind() {
        assert!(is_futile(&[(5, 4, 40.0), (5, 16, 42.0)]));
        assert!(is_futile(&[(5, 4, 40.0), (1, 8, 40.0), (5, 16, 30.0)]));
        assert!(!is_futile(&[(5, 4, 40.0), (5, 16, 120.0)]));
        assert!(!is_futile(&[(5, 16, 40.0), (5, 4, 5.0)]));
    }

    #[test]
    fn nothing_is_said_on_too_little_or_too_old_evidence() {
        assert!(!is_futile(&[(5, 4, 40.0), (1, 16, 40.0)]));
        assert!(!is_futile(&[(1, 4, 40.0), (5, 16, 40.0)]));
        assert!(!is_futile(&[(5, 4, 40.0), (1000, 16, 40.0)]));
    }
}
