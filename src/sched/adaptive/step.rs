//! A step of a climb or a cut: when it has been measured, and what it shows.

use super::measure::Pace;
use super::window::{Tally, Window};

/// A step lasts this many lags, and up to so many more where run times vary.
const LAGS: f64 = 1.9;
const SPREAD_LAGS: f64 = 1.5;
/// A rise in run time that ends a climb, and the standard errors by which it must be exceeded.
const RISE: f64 = 0.08;
const SURE: f64 = 1.8;
/// A step is thin if it has fewer calls than this, and a larger standard error than that.
const THIN_CALLS: f64 = 40.0;
const THIN_ERROR: f64 = 0.2;
/// A pool's first calls are its quickest, until about so many have ended.
const FIRST_CALLS: f64 = 300.0;
/// A step goes on, for up to so many lags, while its short calls have slowed by this much and its
/// calls account for less than this share of the workers' time.
const HIDDEN_LAGS: f64 = 100.0;
const HIDDEN_RISE: f64 = 0.05;
const HIDDEN_SHARE: f64 = 0.75;

/// Whether a step of so many seconds gives the run time under its limit, within this standard error.
pub fn is_measured(tally: &Tally, seconds: f64, pace: &Pace, error: f64) -> bool {
    let has_lasted = |lags: f64| seconds >= (lags * pace.lag()).max(0.1);
    let answered = tally.so_far.answered();
    let is_known = answered >= pace.enough().max(6.0)
        && pace.error(answered) < error
        && has_lasted(LAGS + SPREAD_LAGS * pace.variance().min(1.0));
    !tally.so_far.has_part_of_crowd()
        && (is_known || has_lasted(LAGS) && tally.window().has_both_kinds(error))
}

/// Whether a step had too few calls to go by, now that more is known of their spread.
pub fn is_thin(step: &Window, pace: &Pace) -> bool {
    step.answered() < THIN_CALLS && pace.error(step.answered()) > THIN_ERROR
}

/// Whether a thin step should go on, since its pool has workers to spare. It then gives a usual run
/// time that a later slowdown can be told from.
pub fn can_wait(step: &Window, pace: &Pace) -> bool {
    !step.is_full() && is_thin(step, pace) && pace.calls() > FIRST_CALLS
}

/// Whether a step should go on, since a queue may be growing among long calls that it has not seen.
pub fn hides_long_calls(step: &Window, quickest: &Window, pace: &Pace) -> bool {
    step.is_full()
        && step.seconds < HIDDEN_LAGS * pace.lag()
        && step.short_log_time() - quickest.short_log_time() > HIDDEN_RISE
        && step.share_of_time() < HIDDEN_SHARE
}

/// The rise in run time that a step of a climb brought, and whether that is beyond doubt. Small
/// rises add up, so half of that since the quickest step counts too.
pub fn rise(step: &Window, last: &Window, quickest: &Window, pace: &Pace) -> (f64, bool) {
    let (own, in_all) =
        (step.worse_than(last, pace.variance()), step.slower_than(quickest, pace.variance()));
    let at_least =
        |sure| own.at_least(sure).max(own.at_least(sure).midpoint(in_all.at_least(sure)));
    (at_least(0.0), at_least(SURE) > RISE)
}
