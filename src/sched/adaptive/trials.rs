//! Trials of a limit a little under and a little over the level: when they run, how far apart their
//! limits are, and where their result points.
//!
//! A trial measures elasticity: the rise in run time over the rise in tasks at once, both as
//! logarithms. By Little's law it is 0 while the downstream has room, and 1 once more tasks only
//! queue. Throughput over latency is highest where it is about a half.

use super::measure::Pace;
use super::window::{Change, Window};

/// The elasticity that the level is steered to.
const AIM: f64 = 0.45;
/// A pool that is one of several on a downstream causes only its share of the queue there, and may
/// measure no more. So while run time is above the best that it has seen, it aims lower, down to
/// this, and rises more slowly.
const LOWEST_AIM: f64 = 0.1;
const AIM_FALL: f64 = 2.0;
const RISE_DAMPING: f64 = 0.5;
/// It aims no lower than this many standard errors, which it could not tell from 0.
const MEASURABLE: f64 = 1.0;
/// The standard errors by which a window may be quick by luck.
const LUCK: f64 = 3.0;
/// Run time this much above the best still counts as the best.
const SLACK: f64 = 0.1;
/// What each trial adds to the best run time, so that a lasting change is accepted in the end.
const FORGETTING: f64 = 0.0013;
/// What each trial adds to the level. It favours the smaller of two pools, which evens them out.
/// Small levels go without, since it would lift them past a whole number.
const FAIRNESS: f64 = 0.05;
/// How much less a noisy trial moves the level.
const DISTRUST: f64 = 2.0;
/// The power of that distrust which is left out in judging whether trials keep pointing one way.
const STEADY: f64 = 0.5;
/// Once trials lean this far one way, the level moves past their limits, by these factors.
const LEAPING: f64 = 0.7;
const LEAP_UP: f64 = 1.5;
const LEAP_DOWN: f64 = 2.0;

/// An elasticity that is this low, by so many standard errors, shows room beyond doubt.
const ROOM: f64 = 0.35;
const ROOM_SURE: f64 = 2.5;
/// The same for a pool that is held far under its earlier level, and so expects room to return.
const ROOM_SURE_AFTER_FALL: f64 = 1.0;
/// What each trial leaves of that earlier level, so that a lasting loss is accepted in the end.
const HOME_FADING: f64 = 0.995;
/// It is forgotten once the level is back at this share of it, or once calls are so much quicker than
/// they were there that fewer at once do as much.
const HOME_REACHED: f64 = 0.7;
const HOME_QUICKER: f64 = 0.6;
/// A trial that overloads the downstream leaves less, and less again the longer that its failures
/// last: about a third after so many seconds.
const HOME_OVERLOADED: f64 = 0.95;
const HOME_PATIENCE: f64 = 45.0;

/// The bounds on how far a trial's limits are from the level, as a logarithm.
pub const NARROW: f64 = 0.05;
pub const WIDE: f64 = 0.4;
/// The width grows while trials keep pointing up, or down, and otherwise shrinks.
const WIDEN_UP: f64 = 1.7;
const WIDEN_DOWN: f64 = 2.3;
const NARROW_BY: f64 = 0.6;
/// It stays above this many standard errors of a trial.
const NOISY_WIDTH: f64 = 0.85;
/// A trial that moves the level by this share of its width is followed by another at once.
const RESTLESS: f64 = 0.6;
/// The most rounds from one trial to the next, while the level stays and while trials bring failures.
const CALM_PERIOD: u64 = 4;
const FAILING_PERIOD: u64 = 16;

/// A turn lasts at least this many seconds, this many lags, and this many times enough calls.
const SHORTEST_TURN: f64 = 0.25;
const TURN_LAGS: f64 = 3.0;
const TURN_CALLS: f64 = 3.0;

/// The lowest and the highest limit.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Bounds {
    pub min: f64,
    pub max: f64,
}

impl Bounds {
    pub fn clamp(self, level: f64) -> f64 {
        level.clamp(self.min, self.max)
    }
}

/// Half of a round, in which the limit stays the same.
#[derive(Debug, Clone, Copy)]
pub struct Turn {
    pub until: f64,
    pub length: f64,
    /// The lag that it was planned for.
    pub lag: f64,
    /// Whether its limit is the higher one, if the round has a trial.
    pub is_high: bool,
}

/// What a trial showed.
pub struct Verdict {
    pub level: f64,
    pub elasticity: f64,
    /// There is room where tasks used to queue, so the best level may be far higher.
    pub has_opened: bool,
}

#[derive(Debug)]
pub struct Trials {
    width: f64,
    /// The rounds from one trial to the next.
    period: u64,
    /// Recent moves of the level, in widths.
    lean: f64,
    /// Where recent trials pointed, from -1 (down) to 1 (up), whether or not the level could follow.
    pub pull: f64,
    /// The quickest calls yet, and how much slower they are taken to be for their age.
    best: Option<(Window, f64)>,
    /// The tasks at once with which the downstream last showed a queue.
    pub wall: f64,
    /// The level before the last cut, and the usual run time then.
    home: f64,
    home_time: f64,
}

impl Trials {
    pub fn new() -> Self {
        Self {
            width: NARROW,
            period: 1,
            lean: 0.0,
            pull: 0.0,
            best: None,
            wall: 0.0,
            home: 0.0,
            home_time: 0.0,
        }
    }

    /// Begins anew, since the level has jumped.
    pub fn restart(&mut self, width: f64) {
        *self = Self { width, period: 1, lean: 0.0, pull: 0.0, ..*self };
    }

    /// The level is cut from this one, under which these calls were usual.
    pub fn fall_from(&mut self, level: f64, usual: Option<Window>) {
        if level > self.home {
            self.home = level;
            self.home_time = usual.map_or(f64::NEG_INFINITY, |usual| usual.log_time());
        }
    }

    /// Makes trials narrow and rarer, since the last one brought failures for so many seconds.
    pub fn back_off(&mut self, seconds: f64) {
        self.home *= HOME_OVERLOADED * (-seconds / HOME_PATIENCE).exp();
        let period = (4 * self.period).min(FAILING_PERIOD);
        self.restart(NARROW);
        self.period = period;
    }

    /// Makes the next trial narrower, since run time jumped in this one and it will not be judged.
    pub fn abort(&mut self) {
        self.scale_width(0.5);
        self.home *= HOME_OVERLOADED;
    }

    /// Whether the level is far under where it was, in which case every round has a trial.
    pub fn has_fallen(&self, level: f64) -> bool {
        2.0 * level < self.home
    }

    pub fn forget_best(&mut self) {
        self.best = None;
    }

    pub fn hurry(&mut self) {
        self.period = 1;
    }

    pub fn width(&self) -> f64 {
        self.width
    }

    fn scale_width(&mut self, factor: f64) {
        self.width = (self.width * factor).clamp(NARROW, WIDE);
    }

    /// The two limits of a trial.
    pub fn limits(&self, level: f64, bounds: Bounds) -> (f64, f64) {
        let low = (level / self.width.exp()).round().min(level.min(bounds.max - 1.0).floor());
        let high = (level * self.width.exp()).round().max(level.floor() + 1.0);
        // Only a trial that reaches the wall can show that it has gone.
        let reach = if self.has_fallen(level) { self.wall.min(1.6 * level).round() } else { 0.0 };
        (bounds.clamp(low), bounds.clamp(high.max(reach)))
    }

    /// The turn that `now` is in, and whether a trial begins with it.
    ///
    /// Both follow from the wall clock, with lengths that are powers of two. So pools with like
    /// tasks rise and fall together, on any machines, and each measures the effect of them all.
    pub fn turn(&self, now: f64, level: f64, bounds: Bounds, pace: &Pace) -> (Turn, bool) {
        let (lag, (low, high)) = (pace.lag(), self.limits(level, bounds));
        let gathering = TURN_CALLS * pace.enough() * lag.min(3.0 * pace.log_time().exp()) / level;
        let length = (TURN_LAGS * lag).max(lag + gathering).max(SHORTEST_TURN).log2().ceil().exp2();
        let (number, into) = ((now / length) as u64, (now / length).fract());
        // With few workers even one more or less is a large step, and so a costly trial.
        let is_costly = high > 1.6 * low && self.width < WIDE / 2.0 && self.period == CALM_PERIOD;
        let period = if self.has_fallen(level) && self.period <= CALM_PERIOD {
            1
        } else {
            self.period * if is_costly { 2 } else { 1 }
        };
        let is_due = number.is_multiple_of(2 * period);
        // A random order keeps a steady drift in run time from passing for an effect.
        let is_high = fastrand::Rng::with_seed(number).bool();
        let turn = Turn { until: (number + 1) as f64 * length, length, lag, is_high };
        (turn, is_due && into < 1.0 / 3.0 && low < high)
    }

    /// Takes in calls that may have been the quickest yet, and says how much slower they surely were.
    pub fn excess(&mut self, window: &Window, pace: &Pace) -> f64 {
        let (best, age) = self.best.get_or_insert((*window, 0.0));
        *age += FORGETTING;
        let change = window.slower_than(best, pace.variance());
        // Each window has the larger part of the error, the fewer of the calls it has.
        let calls = window.answered() + best.answered();
        let luck = |it: &Window| LUCK * change.error * (1.0 - it.answered() / calls).sqrt();
        let above = change.rise - *age - luck(best);
        if above + luck(window) < 0.0 && window.answered() >= pace.enough() {
            self.best = Some((*window, 0.0));
        }
        (above - SLACK - change.error).clamp(0.0, 1.0)
    }

    /// Judges a trial, unless it had too few tasks to show anything.
    pub fn judge(
        &mut self,
        (fewer, more): (&Window, &Window),
        level: f64,
        bounds: Bounds,
        pace: &Pace,
    ) -> Option<Verdict> {
        let (low, high) = self.limits(level, bounds);
        let (span, gap) = ((high / low).ln(), (more.running() / fewer.running()).ln());
        if fewer.answered().min(more.answered()) < 2.0 || gap <= span / 4.0 {
            self.scale_width(1.2);
            return None;
        }
        let Change { rise, error: noise } = more.worse_than(fewer, pace.variance());
        let excess = self.excess(fewer, pace);
        let aim = (AIM * (-AIM_FALL * excess).exp())
            .max(LOWEST_AIM)
            .max((MEASURABLE * noise / gap).min(AIM));
        let elasticity = rise / gap;
        let pull = (1.0 - elasticity / aim).clamp(-1.0, 1.0);
        self.pull += (pull - self.pull) / 4.0;
        let pull = pull.min(pull / (1.0 + RISE_DAMPING * excess));

        let sure = if self.has_fallen(level) { ROOM_SURE_AFTER_FALL } else { ROOM_SURE };
        let has_room = (rise + sure * noise) / gap < ROOM && excess == 0.0 && more.is_full();
        let is_expected = self.has_fallen(level) || self.lean > LEAPING;
        let has_opened = has_room && is_expected && more.running() >= 0.97 * self.wall;
        if elasticity > aim {
            self.wall = more.running();
        }
        let is_outdated = self.home_time - fewer.log_time() > HOME_QUICKER;
        self.home *=
            if is_outdated || level > HOME_REACHED * self.home { 0.0 } else { HOME_FADING };

        // A full pull moves the level by half of the way between the two limits.
        let trust = 1.0 / (1.0 + DISTRUST * (noise / gap).powi(2));
        let step = trust * pull * span / 2.0;
        // A level that the bounds hold is not travelling, however the trials point.
        let is_held = bounds.clamp(level * step.exp()) == level;
        let step = if is_held { 0.0 } else { step };
        self.adjust(step / trust.powf(STEADY) / (span / 2.0), span / 2.0, noise);
        let step = match self.lean {
            lean if lean > LEAPING && step > 0.0 => step * LEAP_UP,
            lean if lean < -LEAPING && step < 0.0 => step * LEAP_DOWN,
            _ => step,
        };
        let level = level * step.exp() + if level > 8.0 { FAIRNESS } else { 0.0 };
        Some(Verdict { level, elasticity, has_opened })
    }

    /// Chooses the next trial's width and time, after one of this width moved the level so many.
    fn adjust(&mut self, moved: f64, width: f64, noise: f64) {
        // With few workers, trials point up and down by turns around the best whole number.
        let reversed = self.lean * moved < 0.0 && width > 1.5 * NARROW;
        self.lean += (moved - self.lean) / 2.0;
        let is_travelling = self.lean.abs() > 0.5 && self.lean * moved > 0.0;
        let next = match is_travelling {
            true => width * if moved > 0.0 { WIDEN_UP } else { WIDEN_DOWN },
            false => (self.width * NARROW_BY).max(NOISY_WIDTH * noise),
        };
        self.width = next.clamp(NARROW, WIDE);
        // Where one trial says little, it takes many.
        let is_restless = is_travelling || moved.abs() > RESTLESS && !reversed || noise > width;
        self.period = if is_restless { 1 } else { (2 * self.period).min(CALM_PERIOD) };
    }
}
