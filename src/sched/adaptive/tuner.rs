//! A controller on the scheduler's clock, with what else an adaptive pool keeps.

use std::collections::HashSet;
use std::time::Duration;

use super::blame::{Blame, Feedback};
use super::controller::Controller;
use super::measure::Call;
use super::reason::LimitReason;
use crate::sched::limits::OwnerId;
use crate::sched::list::Id;
use crate::sched::settings::Config;
use crate::sched::time::Time;

/// A full pool in which nothing has started or ended for this long, and for so many lags, gets one
/// more worker. The wait doubles each time.
const STALL: Duration = Duration::from_secs(5);
const STALL_LAGS: f64 = 20.0;

/// What an [adaptive](crate::Config::adaptive) pool has found.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdaptiveStats {
    /// The best limit, as far as the pool knows. [`Stats::limit`](crate::Stats::limit) steps a little
    /// under and over it now and then, to measure.
    pub limit: usize,
    /// The pool is taking such a step now.
    pub is_on_trial: bool,
    /// Why it last moved, leaving out the small steps that follow trials.
    pub reason: LimitReason,
    /// How long ago that was.
    pub moved_ago: Option<Duration>,
    /// It is at `workers`, and would rise if it could.
    pub wants_more: bool,
    /// It is at a `min_workers` above 1, and would fall if it could.
    pub wants_fewer: bool,
}

/// A task's call, as it ends.
pub struct Ended {
    pub feedback: Feedback,
    pub key: Option<u64>,
    pub took: Duration,
    /// The tasks that are running, this one included.
    pub running: usize,
}

pub struct Tuner {
    pub owner: OwnerId,
    /// The running tasks that have given their feedback.
    pub reported: HashSet<Id>,
    /// Tasks wait in a backlog that the scheduler cannot see.
    pub backlog_elsewhere: bool,
    controller: Controller,
    blame: Blame,
    min: usize,
    max: usize,
    /// What the wall clock read, in seconds, at the scheduler's time 0.
    epoch: f64,
    /// When a task last started or ended, as far as is known, and the stalls since one ended.
    busy_at: Time,
    stalls: u32,
}

/// `workers` wins over `min_workers`, so that no shrink is ever refused.
fn bounds(config: &Config) -> (usize, usize) {
    let max = config.workers.max(1);
    (config.min_workers.min(max), max)
}

impl Tuner {
    pub fn new(owner: OwnerId, config: &Config, running: usize, epoch: f64, now: Time) -> Self {
        let (min, max) = bounds(config);
        Self {
            owner,
            reported: HashSet::new(),
            backlog_elsewhere: false,
            controller: Controller::new(min, max, running),
            blame: Blame::default(),
            min,
            max,
            epoch,
            busy_at: now,
            stalls: 0,
        }
    }

    fn seconds(&self, time: Time) -> f64 {
        self.epoch + time.0 as f64 / 1e9
    }

    pub fn limit(&self) -> usize {
        self.controller.limit()
    }

    /// A pause by `workers = 0` keeps what has been learnt.
    pub fn reconfigure(&mut self, config: &Config, now: Time) {
        if config.workers > 0 {
            (self.min, self.max) = bounds(config);
            self.controller.set_bounds(self.min, self.max, self.seconds(now));
        }
    }

    pub fn observe(&mut self, ended: &Ended, now: Time) {
        (self.busy_at, self.stalls) = (now, 0);
        let at_lowest = ended.running <= self.min && self.limit() <= self.min;
        if let Some(failed) = self.blame.judge(ended.feedback, ended.key, at_lowest) {
            let (now, took) = (self.seconds(now), ended.took.as_secs_f64());
            self.controller.observe(&Call { now, took, running: ended.running, failed });
        }
    }

    /// When a pool that stays full counts as stalled.
    pub fn stall_due(&self) -> Time {
        let patience = STALL.max(Duration::from_secs_f64(STALL_LAGS * self.controller.lag()));
        self.busy_at + patience.saturating_mul(2u32.saturating_pow(self.stalls))
    }

    /// Adds a worker if a full pool, whose newest task started then, has stalled.
    pub fn check_stall(&mut self, newest: Time, running: usize, now: Time) {
        self.busy_at = self.busy_at.max(newest);
        if now >= self.stall_due() {
            (self.busy_at, self.stalls) = (now, self.stalls + 1);
            self.controller.stalled(running, self.seconds(now));
        }
    }

    pub fn stats(&self, now: Time) -> AdaptiveStats {
        let (limit, pull) = (self.controller.level(), self.controller.pull());
        let (reason, moved_at) = self.controller.last_move();
        AdaptiveStats {
            limit,
            is_on_trial: self.controller.is_on_trial(self.seconds(now)),
            reason,
            moved_ago: moved_at
                .map(|at| Duration::from_secs_f64((self.seconds(now) - at).max(0.0))),
            wants_more: limit == self.max && pull > 0.5,
            wants_fewer: limit == self.min && limit > 1 && pull < -0.5,
        }
    }
}
