//! Moves the limit in force to a target, and gathers the calls that show its effect.

use super::measure::{Call, GRAIN, Pace};
use super::step;
use super::window::{Tally, Window};

/// The fewest calls that show a jump in run time.
pub const FEWEST: f64 = 4.0;
/// The least change from the usual run time that is acted on.
pub const CHANGE: f64 = 0.3;

#[derive(Debug, Default)]
pub struct Gauge {
    /// The limit falls to `target` at once, and rises to it by one for each answer.
    pub limit: usize,
    target: usize,
    /// Since when no more than the limit have been running, and the calls since that took effect.
    steady_since: Option<f64>,
    pub tally: Tally,
    /// When the last call ended.
    last_end: Option<f64>,
    pub pace: Pace,
}

impl Gauge {
    pub fn new(limit: usize) -> Self {
        Self { limit, target: limit, ..Self::default() }
    }

    /// Begins a new tally, under this limit.
    pub fn aim_at(&mut self, target: usize) {
        self.steady_since.take_if(|_| target != self.target);
        (self.target, self.limit) = (target, self.limit.min(target));
        self.tally = Tally::default();
    }

    pub fn rise_at_once(&mut self) {
        self.limit = self.target;
    }

    /// Counts calls from now on, as if the limit had just taken effect.
    pub fn skip_lag(&mut self, now: f64) {
        self.steady_since = Some(now - self.pace.lag());
    }

    /// Takes in a call, with the size of its crowd if any, and says whether the limit had taken effect.
    pub fn measure(&mut self, call: &Call, crowd: usize, is_cut: bool) -> bool {
        let gap = call.now - self.last_end.replace(call.now).unwrap_or(call.now);
        // After a jump the lag is in doubt, and a call from before the cut may far outlast it.
        let is_old = is_cut && call.now - call.took + GRAIN < self.steady_since.unwrap_or(call.now);
        if !call.failed {
            // While the pool drains to a lower limit, its long calls are the ones that end.
            if call.running <= self.limit && !is_old {
                self.pace.add(call);
                self.pace.add_to_lag(call);
            }
            // A limit that rises call by call meets a hard bound with few calls too many.
            if self.limit < self.target && 2 * call.running >= self.limit {
                (self.limit, self.steady_since) = (self.limit + 1, None);
            }
        }
        if call.running > self.limit {
            self.steady_since = None;
            return false;
        }
        let seconds = call.now - *self.steady_since.get_or_insert(call.now);
        let is_steady = seconds >= self.pace.lag() && !is_old;
        if is_steady {
            self.tally.add(call, crowd, self.target);
            self.tally.watch(gap);
        }
        is_steady
    }

    /// Whether the calls under the limit in force bear out a jump in run time. A queue slows the
    /// short calls too, which more long ones in the mix do not.
    pub fn is_slower_than(&self, before: Option<Window>) -> bool {
        let (Some(before), window) = (before, self.tally.window()) else { return false };
        window.answered() >= self.pace.enough().max(FEWEST)
            && window.slower_than(&before, self.pace.variance()).at_least(2.0) > CHANGE
            && window.short_log_time() - before.short_log_time() > CHANGE
    }

    pub fn is_measured(&self, now: f64, error: f64) -> bool {
        self.steady_since
            .is_some_and(|since| step::is_measured(&self.tally, now - since, &self.pace, error))
    }
}
