//! Compares a pool's run times with its usual ones, as the controller does, for the daemon's advice.

use super::window::Tally;
use crate::sched::histogram::Histogram;

/// A slowdown is a rise of this much, as a logarithm, after so many standard errors are taken off.
const RISE: f64 = 0.3;
const SURE: f64 = 3.0;
/// The seconds that it takes to see a pool's long tasks too.
const YOUNG: f64 = 30.0;

/// The run times of a pool while it was healthy.
#[derive(Debug, Default)]
pub struct UsualTimes(Tally);

impl UsualTimes {
    /// Takes in the attempts of so many seconds, and keeps this share of the earlier ones.
    pub fn add(&mut self, times: &Histogram, seconds: f64, kept: f64) {
        self.0.fade(kept);
        self.0.watch(seconds);
        for (bound, count) in times.buckets().filter(|(_, count)| *count > 0) {
            self.0.add_answers(bound.as_secs_f64(), count as f64);
        }
    }

    /// Whether the pool is so new that its long tasks may not have ended in their due share.
    fn is_young(&self) -> bool {
        self.0.so_far.seconds < YOUNG
    }

    /// Whether busy workers may only have long tasks that a new pool has yet to see end. That is so
    /// while some of the attempts that ended `lately` still took less than `quick` seconds.
    pub fn may_have_unseen_long_tasks(&self, lately: &Histogram, quick: f64) -> bool {
        let has_quick = lately.quantile(0.1).is_some_and(|time| time.as_secs_f64() < quick);
        self.is_young() && lately.count() >= 5 && has_quick
    }

    /// How many seconds the task on a busy worker typically takes, which is mostly a long one.
    pub fn lag(&self) -> f64 {
        self.0.so_far.lag()
    }

    /// Whether these attempts were slower than chance, or the luck of the mix, can explain.
    pub fn are_exceeded_by(&self, times: &Histogram) -> bool {
        let (usual, mut recent) = (self.0.window(), Self::default());
        recent.add(times, 0.0, 0.0);
        let recent = recent.0.window();
        recent.slower_than(&usual, usual.variance()).at_least(SURE) > RISE
            && (!self.is_young() || recent.short_log_time() - usual.short_log_time() > RISE)
    }
}
