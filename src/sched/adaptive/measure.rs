//! What is measured of calls. Times are in seconds.
//!
//! Run times are averaged as logarithms, so that a few stragglers cannot outweigh the other calls.
//! A difference between two such averages is a ratio: 0.1 is about 10%, and 0.7 is twice.

use std::time::Duration;

/// Added to each run time, since differences below it are noise and the logarithm of 0 is no number.
const GRAIN: f64 = 1e-4;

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
    times: f64,
    squares: f64,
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
        self.answered += 1.0;
        self.log_times += time.ln();
        self.times += time;
        self.squares += time * time;
    }

    pub fn calls(&self) -> f64 {
        self.answered + self.failed
    }

    pub fn log_time(&self) -> f64 {
        self.log_times / self.answered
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
        // Where quick calls never queue and slow ones do, only the plain mean shows it.
        let mean = |it: &Self| (it.times / it.answered).ln();
        let variance = |it: &Self| (it.squares / it.times.powi(2) - 1.0 / it.answered).max(0.0);
        let by_mean = mean(self) - mean(other) - (variance(self) + variance(other)).sqrt();
        let slower = by_mean.max(self.log_time() - other.log_time());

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
}

impl Pace {
    pub fn add(&mut self, call: &Call) {
        let log_time = (call.took + GRAIN).ln();
        if self.calls > 0.0 {
            let variance = (log_time - self.last).powi(2) / 2.0;
            self.variance += (variance - self.variance) / self.calls.min(500.0);
        }
        (self.calls, self.last) = (self.calls + 1.0, log_time);
        // This many calls keep the average's own noise under 7%.
        let memory = 8.0 + 100.0 * self.variance;
        self.log_time += (log_time - self.log_time) / self.calls.min(memory);
    }

    pub fn log_time(&self) -> f64 {
        self.log_time
    }

    /// How long calls take to show a change of limit. The longer ones decide that.
    pub fn lag(&self) -> f64 {
        (self.log_time + (2.0 * self.variance).min(3.3)).exp()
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
