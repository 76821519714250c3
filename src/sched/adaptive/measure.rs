//! What is measured of calls. Times are in seconds.
//!
//! Run times are averaged as logarithms, so that a few stragglers cannot outweigh the other calls.
//! A difference between two such averages is a ratio: 0.1 is about 10%, and 0.7 is twice.

use std::time::Duration;

/// Added to each run time, since differences below it are noise and the logarithm of 0 is no number.
const GRAIN: f64 = 1e-4;
/// The most that one call, and that the lag, is taken to be above the typical run time.
const STRAGGLER: f64 = 4.5;
const LONGEST_LAG: f64 = 3.5;

/// A call that has ended.
#[derive(Debug, Clone, Copy)]
pub struct Call {
    /// When it ended, on the wall clock.
    pub now: f64,
    pub took: f64,
    /// The calls that were running then, this one included.
    pub running: usize,
    /// It was refused, failed or timed out.
    pub failed: bool,
}

/// The run time whose logarithm this is.
pub fn duration(log_time: f64) -> Duration {
    Duration::from_secs_f64((log_time.exp() - GRAIN).max(0.0))
}

/// The calls that ended under one limit.
#[derive(Debug, Clone, Copy, Default)]
pub struct Window {
    pub answered: f64,
    pub failed: f64,
    log_times: f64,
    /// Sums of the time, and of its square, multiplied by rising powers of its logarithm.
    times: [f64; 2],
    squares: [f64; 3],
    running: f64,
}

impl Window {
    pub fn add(&mut self, call: &Call) {
        self.running += call.running as f64;
        if call.failed {
            self.failed += 1.0;
            return;
        }
        let time = call.took + GRAIN;
        let log = time.ln();
        self.answered += 1.0;
        self.log_times += log;
        let ([a, b], [c, d, e], square) = (self.times, self.squares, time * time);
        self.times = [a + time, b + time * log];
        self.squares = [c + square, d + square * log, e + square * log * log];
    }

    pub fn calls(&self) -> f64 {
        self.answered + self.failed
    }

    pub fn log_time(&self) -> f64 {
        self.log_times / self.answered
    }

    /// Like [`Self::log_time`], but each call counts by its length. With the variance of that.
    fn weighted(&self) -> (f64, f64) {
        let ([time, log_time], [square, log_square, log_log_square]) = (self.times, self.squares);
        let mean = log_time / time;
        let spread = log_log_square - 2.0 * mean * log_square + mean * mean * square;
        (mean, spread.max(0.0) / (time * time))
    }

    /// How many ran at once, on average.
    pub fn running(&self) -> f64 {
        self.running / self.calls()
    }

    /// How many ran at once and how long they took, for people.
    pub fn summary(&self) -> (usize, Duration) {
        (self.running().round() as usize, duration(self.log_time()))
    }

    /// How much worse these calls fared than the others, as the logarithm of a ratio.
    pub fn worse_than(&self, other: &Self) -> f64 {
        // Where quick calls never queue and slow ones do, only the slow ones show it.
        let ((ours, our_variance), (theirs, their_variance)) = (self.weighted(), other.weighted());
        let by_slow = ours - theirs - 1.5 * (our_variance + their_variance).sqrt();
        let slower = by_slow.max(self.log_time() - other.log_time());

        // Failures count double, but only those that chance does not explain.
        let tries = |it: &Self| (it.calls() / it.answered).ln();
        let variance = |it: &Self| it.failed / it.calls() / it.answered;
        let failing = tries(self) - tries(other);
        let is_clear = failing > 2.0 * (variance(self) + variance(other)).sqrt();
        slower + if is_clear { 2.0 * failing } else { 0.0 }
    }
}

/// The length and the spread of recent answered calls.
#[derive(Debug, Default)]
pub struct Pace {
    calls: f64,
    last: f64,
    log_time: f64,
    /// Taken from each call's difference from the one before, so that a change of pace is no spread.
    variance: f64,
    /// The means of each call's length over the typical one, and of that times its logarithm.
    tail: (f64, f64),
}

impl Pace {
    pub fn add(&mut self, call: &Call) {
        let log_time = (call.took + GRAIN).ln();
        if self.calls == 0.0 {
            // The first calls to end are the quickest, so the spread starts from a guess.
            (self.variance, self.tail) = (0.3, (1.0, 0.0));
        } else {
            let weight = 1.0 / (self.calls + 3.0).min(500.0);
            self.variance += weight * ((log_time - self.last).powi(2) / 2.0 - self.variance);
            let above = (log_time - self.log_time).min(STRAGGLER);
            self.tail.0 += weight * (above.exp() - self.tail.0);
            self.tail.1 += weight * (above.exp() * above - self.tail.1);
        }
        (self.calls, self.last) = (self.calls + 1.0, log_time);
        // This many calls keep the average's own noise under 7%.
        let memory = 8.0 + 100.0 * self.variance;
        self.log_time += (log_time - self.log_time) / self.calls.min(memory);
    }

    pub fn log_time(&self) -> f64 {
        self.log_time
    }

    /// How long calls take to show a change of limit: the typical run time, if each call counts by
    /// its length. It is a second before any has been answered.
    pub fn lag(&self) -> f64 {
        (self.log_time + (self.tail.1 / self.tail.0.max(f64::EPSILON)).clamp(0.0, LONGEST_LAG))
            .exp()
    }

    /// The fewest calls whose average means anything.
    pub fn enough(&self) -> f64 {
        3.0 + 8.0 * self.variance
    }

    /// The standard error of a window's [`Window::log_time`].
    pub fn error(&self, window: &Window) -> f64 {
        (self.variance / window.answered).sqrt()
    }
}
