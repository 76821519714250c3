//! Cuts: a far lower level, which is kept only if calls are quicker under it.

use super::super::gauge::FEWEST;
use super::super::measure::{Call, GRAIN, duration};
use super::super::overdue::Running;
use super::super::reason::{Comparison, LimitReason};
use super::super::step;
use super::super::window::Window;
use super::{AFTER_GUESS, CLIMB_ERROR, Controller, JUMP, Phase};

/// A jump in run time cuts the level by at most this factor.
const DEEPEST_CUT: f64 = 10.0;
/// The elasticities which show that a cut helped, that all of what it took away had only queued,
/// and that the downstream had collapsed.
const HELPED: f64 = 0.2;
const QUEUED: f64 = 0.7;
const COLLAPSED: f64 = 1.3;
/// The standard errors by which the first calls after a cut show that it did not help.
const SURE: f64 = 3.0;
/// A rise in run time, of about fivefold, that is taken for a change in the downstream itself.
const FAR_SLOWER: f64 = 1.6;

#[derive(Debug, Clone, Copy)]
pub(super) enum Cause {
    /// Run time jumped from this.
    Jump { usual: f64 },
    /// A climb ended on a steep rise, which may be a change in the downstream instead.
    Climb { last: Window, width: f64 },
    /// Nothing is known of the level that the pool came with. `is_first` until a halving has helped.
    Halving { is_first: bool },
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Cut {
    cause: Cause,
    /// The level before it, the calls that were running, and their run time.
    level: f64,
    running: f64,
    slow: f64,
    /// The variance of run times before it.
    variance: f64,
    at: f64,
    /// How many calls from before it have been answered since, and the sum of their run times.
    drained: (f64, f64),
}

impl Controller {
    /// Takes in the calls that are running, which is due at [`Self::look_due`]. `is_wanted` if
    /// nothing but this limit keeps a task waiting.
    pub fn look(&mut self, running: &[Running], is_wanted: bool, now: f64) {
        let sight = self.overdue.look(running, (self.lag(), self.usual_lag()), now);
        let (counted, is_wanted) =
            (sight.counted as f64, std::mem::take(&mut self.crowd.is_news) || is_wanted);
        match (self.phase, sight.age) {
            (Phase::Cut(cut), _) if 2.0 * sight.set_aside as f64 >= cut.running => {
                self.move_to(cut.level, LimitReason::Overtaken, now);
                self.enter(Phase::Climb { steps: None }, self.level);
                self.gauge.rise_at_once();
            }
            (Phase::Cut(_) | Phase::Shed { .. }, _) => {}
            (_, Some(age)) if counted >= FEWEST.max(1.5 * self.bounds.min) => {
                self.cut_for_jump(counted, (age + GRAIN).ln(), now);
            }
            _ => {}
        }
        let is_full = running.len() >= self.limit() && (running.len() as f64) < self.bounds.max;
        if is_wanted && is_full && self.overdue.take_stall(self.lag(), now) {
            self.overdue.opening = running.len() + 1;
            // A new pool whose workers have all sunk into long calls has nothing else to rise by.
            if !self.overdue.trusts_ages && matches!(self.phase, Phase::Climb { .. }) {
                self.move_to(counted + 1.0, LimitReason::Stalled, now);
                self.enter(self.phase, self.level);
                self.gauge.rise_at_once();
            }
        }
    }

    pub fn look_due(&self) -> f64 {
        self.overdue.due(self.usual_lag())
    }

    /// The first slow calls to end lengthen the lag, which would hide how late the others are.
    fn usual_lag(&self) -> f64 {
        let usual = self.usual.filter(|usual| !step::is_thin(usual, &self.gauge.pace));
        usual.map_or(self.lag(), |usual| usual.lag().min(self.lag()))
    }

    /// The call with this number is no longer running.
    pub fn forget(&mut self, id: usize) {
        self.overdue.forget(id);
    }

    /// The running calls that do not count against the level.
    pub fn aside(&self) -> usize {
        self.overdue.aside()
    }

    pub fn is_aside(&self, id: usize) -> bool {
        self.overdue.is_aside(id)
    }

    pub(super) fn cut_for_jump(&mut self, running: f64, slow: f64, now: f64) {
        let Some(usual) = self.usual else { return };
        // The calls after the cut are expected to be as quick as before.
        self.gauge.pace.set_lag(usual.lag());
        let cut = self.new_cut(Cause::Jump { usual: usual.log_time() }, running, slow, now);
        self.deepen(cut, now);
    }

    pub(super) fn new_cut(&self, cause: Cause, running: f64, slow: f64, at: f64) -> Cut {
        let (level, variance) = (self.level, self.gauge.pace.variance());
        Cut { cause, level, running, slow, variance, at, drained: (0.0, 0.0) }
    }

    /// If a queue is all of a jump, Little's law says how many tasks the downstream now serves.
    fn deepen(&mut self, cut: Cut, now: f64) {
        if let Cause::Jump { usual } = cut.cause {
            let reason = LimitReason::Slowdown { from: duration(usual), to: duration(cut.slow) };
            let level = cut.running / (cut.slow - usual).exp().min(DEEPEST_CUT);
            self.move_to(level.min(self.level), reason, now);
            if matches!(self.reason, LimitReason::Slowdown { .. }) {
                self.reason = reason;
            }
        }
        self.enter(Phase::Cut(cut), self.level);
    }

    /// Tries half as many at once as in this window.
    pub(super) fn halve(&mut self, window: &Window, reason: LimitReason, now: f64) {
        let cause = Cause::Halving { is_first: reason == LimitReason::Halved };
        let cut = self.new_cut(cause, window.running(), window.log_time(), now);
        self.move_to(window.running() / 2.0, reason, now);
        self.enter(Phase::Cut(cut), self.level);
    }

    /// Takes in a call that ended during a cut.
    pub(super) fn follow_cut(&mut self, mut cut: Cut, call: &Call) {
        let (now, so_far) = (call.now, self.gauge.tally.so_far);
        if so_far.calls() == 0.0 && !matches!(cut.cause, Cause::Halving { .. }) {
            // The calls from before a cut go on to show how large the jump was. They are the longer
            // ones, by as much as run times vary.
            if !call.failed && now - call.took < cut.at {
                cut.drained = (cut.drained.0 + 1.0, cut.drained.1 + call.log_time());
                let slow = cut.drained.1 / cut.drained.0 - 2.0 * cut.variance;
                self.deepen(Cut { slow: slow.max(cut.slow), ..cut }, now);
            }
            return;
        }
        let gap = (cut.running / self.level).ln();
        // Slow calls at a low level take long to gather, so a clear answer is taken from a few.
        let fall = cut.slow - so_far.log_time();
        let is_futile = self.is_slower_by(&so_far, FAR_SLOWER)
            && fall <= HELPED * gap
            && fall.max(0.0) + SURE * (cut.variance / so_far.answered()).sqrt() < QUEUED * gap;
        if is_futile || self.gauge.is_measured(now, CLIMB_ERROR.max(gap / 8.0)) {
            self.judge_cut(cut, now);
        }
    }

    /// A smaller rise that a cut leaves may be the queue of other pools, which have yet to cut.
    fn is_slower_by(&self, step: &Window, rise: f64) -> bool {
        self.usual.is_some_and(|usual| step.log_time() - usual.log_time() > rise)
    }

    fn judge_cut(&mut self, cut: Cut, now: f64) {
        let step = self.gauge.tally.window();
        let (fall, gap) = (cut.slow - step.log_time(), (cut.running / step.running()).ln());
        let more = (cut.running.round() as usize, duration(cut.slow));
        let times = Comparison { fewer: step.summary(), more };
        let futile = LimitReason::SlowAnyway { running: times.fewer.0, took: times.fewer.1 };
        let has_helped = fall > HELPED * gap;
        // Little's law again, now that the run time with no queue is known.
        let served = (cut.running / fall.exp()).min(cut.level).max(self.level);
        let may_still_queue = fall > QUEUED * gap
            && self.level > self.bounds.min
            && match cut.cause {
                Cause::Jump { usual } => step.log_time() - usual > JUMP,
                _ => true,
            };
        match cut.cause {
            Cause::Climb { last, width } if has_helped => return self.end_climb(&last, width, now),
            Cause::Halving { .. } | Cause::Jump { .. } if may_still_queue => {
                return self.halve(&step, LimitReason::lowered(times), now);
            }
            Cause::Halving { is_first } if has_helped || !is_first => {
                self.move_to(served, futile, now);
                self.reason = if has_helped { LimitReason::lowered(times) } else { self.reason };
                self.restart(AFTER_GUESS / 2.0, now);
            }
            _ if !has_helped => {
                self.gauge.pace.set_lag(step.lag().max(self.lag()));
                // Both levels have been measured then, so the climb goes on above them.
                let level = if self.is_slower_by(&step, DEEPEST_CUT.ln()) {
                    2.0 * cut.running
                } else {
                    cut.level
                };
                self.move_to(level.max(cut.level), futile, now);
                self.enter(Phase::Climb { steps: Some((step, step)) }, self.level);
                self.gauge.rise_at_once();
            }
            // The size of the jump made the cut too deep.
            _ if fall > COLLAPSED * gap => self.enter(Phase::Climb { steps: None }, self.level),
            _ => {
                self.level = self.bounds.clamp(served);
                self.restart(AFTER_GUESS, now);
            }
        }
        self.usual = Some(step);
    }
}
