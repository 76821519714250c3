//! What is measured of calls. Times are in seconds.
//!
//! Run times are averaged as logarithms, so that a few stragglers cannot outweigh the other calls.
//! A difference between two such averages is a ratio: 0.1 is about 10%, and 0.7 is twice.

use std::time::Duration;

/// Added to each run time, since differences below it are noise and the logarithm of 0 is no number.
pub const GRAIN: f64 = 1e-4;
/// The lag is an average over this many lags of every worker's time. One call is taken to last at
/// most so many lags, and counts for at most this share.
const LAG_MEMORY: f64 = 2.0;
const STRAGGLER: f64 = 6.0;
const MOST_WEIGHT: f64 = 0.3;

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

impl Call {
    pub fn log_time(&self) -> f64 {
        (self.took + GRAIN).ln()
    }
}

/// The run time whose logarithm this is.
pub fn duration(log_time: f64) -> Duration {
    Duration::from_secs_f64((log_time.exp() - GRAIN).max(0.0))
}

/// The length and the spread of recent answered calls.
#[derive(Debug, Default)]
pub struct Pace {
    calls: f64,
    last: f64,
    log_time: f64,
    /// Taken from each call's difference from the one before, so that a change of pace is no spread.
    variance: f64,
    lag: Option<f64>,
}

impl Pace {
    pub fn add(&mut self, call: &Call) {
        let log_time = call.log_time();
        if self.calls == 0.0 {
            // The first calls to end are the quickest, so the spread starts from a guess.
            self.variance = 0.3;
        } else {
            let weight = 1.0 / (self.calls + 3.0).min(500.0);
            self.variance += weight * ((log_time - self.last).powi(2) / 2.0 - self.variance);
        }
        (self.calls, self.last) = (self.calls + 1.0, log_time);
        // This many calls keep the average's own noise under 7%.
        let memory = 8.0 + 100.0 * self.variance;
        self.log_time += (log_time - self.log_time) / self.calls.min(memory);
    }

    pub fn set_lag(&mut self, lag: f64) {
        self.lag = Some(lag);
    }

    /// Weighs a call by the time for which it kept a worker, so a flurry of short ones counts little.
    pub fn add_to_lag(&mut self, call: &Call) {
        let lag = self.lag.get_or_insert(call.took + GRAIN);
        let lags = ((call.took + GRAIN) / *lag).min(STRAGGLER);
        let weight = (lags / (LAG_MEMORY * call.running as f64)).min(MOST_WEIGHT);
        *lag *= 1.0 + weight * (lags - 1.0);
    }

    /// How many calls it has taken in.
    pub fn calls(&self) -> f64 {
        self.calls
    }

    pub fn log_time(&self) -> f64 {
        self.log_time
    }

    /// How long calls take to show a change of limit: the mean run time, if each call counts by
    /// its length. It is a second before any has been answered.
    pub fn lag(&self) -> f64 {
        self.lag.unwrap_or(1.0)
    }

    /// The variance of the logarithms of the run times.
    pub fn variance(&self) -> f64 {
        self.variance
    }

    /// The fewest calls whose average means anything.
    pub fn enough(&self) -> f64 {
        3.0 + 8.0 * self.variance
    }

    /// The standard error of the average of so many calls.
    pub fn error(&self, calls: f64) -> f64 {
        (self.variance / calls).sqrt()
    }
}
