//! A controller on the scheduler's clock, with what else an adaptive pool keeps.

use std::collections::HashSet;
use std::time::Duration;

use super::blame::{Blame, Feedback};
use super::controller::Controller;
use super::measure::Call;
use super::overdue::Running;
use super::reason::LimitReason;
use crate::sched::limits::OwnerId;
use crate::sched::list::Id;
use crate::sched::settings::Config;
use crate::sched::time::Time;

/// What an [adaptive](crate::Config::adaptive) pool has found.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct AdaptiveStats {
    /// The best limit, as far as the pool knows. [`Stats::limit`](crate::Stats::limit) steps a little
    /// under and over it now and then, to measure.
    pub limit: usize,
    /// The running tasks that are not counted against it, since they go on while others are quick, as
    /// streams do. So many more may run, up to `workers`.
    pub uncounted: usize,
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
}

/// `workers` wins over `min_workers`, so that no shrink is ever refused.
fn bounds(config: &Config) -> (usize, usize) {
    let max = config.workers.max(1);
    (config.min_workers.min(max), max)
}

impl Tuner {
    pub fn new(owner: OwnerId, config: &Config, running: usize, epoch: f64) -> Self {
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
        let at_lowest = ended.running.max(self.limit()) <= self.min + self.uncounted();
        let (now, took) = (self.seconds(now), ended.took.as_secs_f64());
        let call = Call { now, took, running: ended.running, failed: true };
        match self.blame.judge(ended.feedback, ended.key, at_lowest) {
            Some(failed) => self.controller.observe(&Call { failed, ..call }),
            None => self.controller.observe_unrelated(&call),
        }
    }

    /// A task left without a worker, while so many ran.
    pub fn turned_away(&mut self, running: usize) {
        if running >= self.limit() {
            self.controller.turned_away(running);
        }
    }

    /// The running tasks that do not count against the limit.
    pub fn uncounted(&self) -> usize {
        self.controller.aside()
    }

    pub fn is_uncounted(&self, id: Id) -> bool {
        self.controller.is_aside(id.index())
    }

    /// This task's attempt is over.
    pub fn forget(&mut self, id: Id) {
        self.controller.forget(id.index());
        self.reported.remove(&id);
    }

    /// The pool starts nothing until then, which is `now` if it is not held.
    pub fn held(&mut self, until: Time, now: Time) {
        self.controller.held(self.seconds(until), self.seconds(now));
    }

    /// When [`Self::look`] should next be called.
    pub fn look_due(&self) -> Time {
        Time(((self.controller.look_due() - self.epoch).max(0.0) * 1e9) as i64)
    }

    /// Takes in the running tasks, each with whether it has begun, and when it did or else got its
    /// worker. `is_wanted` if nothing but this limit keeps a task waiting.
    pub fn look(
        &mut self,
        tasks: impl Iterator<Item = (Id, bool, Time)>,
        is_wanted: bool,
        now: Time,
    ) {
        let running = Vec::from_iter(tasks.map(|(id, has_begun, at)| Running {
            id: id.index(),
            began: self.seconds(at),
            is_idle: !has_begun || self.reported.contains(&id),
        }));
        self.controller.look(&running, is_wanted, self.seconds(now));
    }

    pub fn stats(&self, now: Time) -> AdaptiveStats {
        let (limit, pull) = (self.controller.level(), self.controller.pull());
        let (reason, moved_at) = self.controller.last_move();
        AdaptiveStats {
            limit,
            uncounted: self.uncounted(),
            is_on_trial: self.controller.is_on_trial(self.seconds(now)),
            reason,
            moved_ago: moved_at
                .map(|at| Duration::from_secs_f64((self.seconds(now) - at).max(0.0))),
            wants_more: limit == self.max && pull > 0.5,
            wants_fewer: limit == self.min && limit > 1 && pull < -0.5,
        }
    }
}
