//! Chooses a limit from the calls that end. It does no I/O, and is told the time, in seconds.
//!
//! The *level* is its best guess, and the *limit* is what is in force: the level, or in a trial a
//! little under or over it. Logarithms of run times are compared throughout, as in `measure`.

use super::failures::{Failures, Finding};
use super::measure::{Call, Pace, Window, duration};
use super::reason::{Comparison, LimitReason};
use super::trials::{Bounds, NARROW, Trials, Turn, WIDE};

/// The first level, if the bounds allow it.
const START: f64 = 6.0;
/// A rise in run time that ends a climb, and one that ends it without waiting for a measurement.
const CLIMB_RISE: f64 = 0.08;
const CLIMB_JUMP: f64 = 1.0;
/// The standard error to which each step of a climb is measured.
const CLIMB_ERROR: f64 = 0.1;
/// A change from the usual run time that brings the next trial forward, and a rise that cuts the
/// level at once, by at most this factor.
const CHANGE: f64 = 0.3;
const JUMP: f64 = 0.6;
const DEEPEST_CUT: f64 = 10.0;
/// The elasticity which shows that a cut helped.
const HELPED: f64 = 0.2;
/// How far trials move the level before that is given as the reason for it.
const NEWS: f64 = 0.25;
/// The width of the trials after a climb, and after a guess.
const AFTER_CLIMB: f64 = 0.15;
const AFTER_GUESS: f64 = 0.3;
/// After a trial that brought failures, none runs for this many times as long as they lasted, up to
/// so many seconds. They last long where each is answered with a Retry-After.
const RESPITE: f64 = 20.0;
const LONGEST_RESPITE: f64 = 600.0;

#[derive(Debug, Clone, Copy)]
enum Phase {
    /// Doubles the level while run time stays. It keeps the quickest step so far, and the last.
    Climb { steps: Option<(Window, Window)> },
    /// Runs at the level for a turn.
    Rest { until: f64 },
    /// Runs under and over the level, for a turn each.
    Trial { turn: Turn, first: Option<Window> },
    /// Run time jumped to `slow` with so many running, and `level` was cut to see if that helps.
    Cut { level: f64, running: f64, slow: f64 },
    /// Gives up a worker for each failure, while a burst of them lasts.
    Shed { burst: Burst, answered_in_a_row: usize },
}

#[derive(Debug, Clone, Copy)]
struct Burst {
    /// The calls that were running as it began, and whether that was more than is proven.
    running: usize,
    on_trial: bool,
    first_at: f64,
    last_at: f64,
}

#[derive(Debug)]
pub struct Controller {
    bounds: Bounds,
    level: f64,
    /// The highest level that has lately run without a burst of failures, or 0 before any has.
    proven: f64,
    /// The limit falls to `target` at once, and rises to it by one for each answer.
    limit: usize,
    target: usize,
    phase: Phase,
    /// Since when no more than the limit have been running, and the calls since that took effect.
    steady_since: Option<f64>,
    window: Window,
    pace: Pace,
    /// The run time with no queue at the downstream, of late.
    usual: Option<f64>,
    failures: Failures,
    trials: Trials,
    no_trial_before: f64,
    /// The last move that was news, and the level that it led to.
    reason: LimitReason,
    moved_at: Option<f64>,
    explained: f64,
}

impl Controller {
    /// For a pool that has so many tasks running already. `min` is from 1 to `max`.
    pub fn new(min: usize, max: usize, running: usize) -> Self {
        let bounds = Bounds { min: min as f64, max: max as f64 };
        let level = bounds.clamp(START.max(running as f64));
        Self {
            bounds,
            level,
            proven: 0.0,
            limit: level as usize,
            target: level as usize,
            phase: Phase::Climb { steps: None },
            steady_since: None,
            window: Window::default(),
            pace: Pace::default(),
            usual: None,
            failures: Failures::new(),
            trials: Trials::new(),
            no_trial_before: 0.0,
            reason: LimitReason::Starting,
            moved_at: None,
            explained: level,
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    pub fn level(&self) -> usize {
        self.level.round() as usize
    }

    /// Why the level last moved, and when.
    pub fn last_move(&self) -> (LimitReason, Option<f64>) {
        (self.reason, self.moved_at)
    }

    /// Where recent trials pointed, from -1 (down) to 1 (up), whether or not the bounds gave way.
    pub fn pull(&self) -> f64 {
        self.trials.pull
    }

    pub fn lag(&self) -> f64 {
        self.pace.lag()
    }

    pub fn set_bounds(&mut self, min: usize, max: usize, now: f64) {
        let old = std::mem::replace(&mut self.bounds, Bounds { min: min as f64, max: max as f64 });
        if old == self.bounds {
            return;
        }
        let was_held_down = self.level.round() >= old.max && self.bounds.max > old.max;
        self.move_to(self.level, LimitReason::Edited, now);
        self.limit = self.limit.max(min);
        match self.phase {
            Phase::Rest { .. } | Phase::Trial { .. } if !was_held_down => self.rest(now),
            Phase::Cut { .. } | Phase::Shed { .. } => self.enter(self.phase, self.level),
            _ => self.enter(Phase::Climb { steps: None }, self.level),
        }
    }

    /// Lets one more task start beside these, of which none has ended for a long time.
    pub fn stalled(&mut self, running: usize, now: f64) {
        self.move_to(self.level.max(running as f64 + 1.0), LimitReason::Stalled, now);
        match self.phase {
            Phase::Climb { .. } => self.enter(self.phase, self.level),
            _ => self.rest(now),
        }
        self.limit = self.target;
    }

    pub fn observe(&mut self, call: &Call) {
        let on_trial =
            self.proven > 0.0 && call.running.min(self.limit) as f64 > self.proven.round();
        match self.failures.observe(call, self.level, self.bounds.min, on_trial) {
            Finding::Nothing => {}
            Finding::Burst => return self.shed(call, on_trial),
            Finding::Unrelated { level } => {
                self.move_to(level, LimitReason::FailingAnyway, call.now);
                self.proven = self.level;
                return self.restart(AFTER_GUESS, call.now);
            }
        }
        self.measure(call);
        self.advance(call);
    }

    fn measure(&mut self, call: &Call) {
        if !call.failed {
            // While the pool drains to a lower limit, its long calls are the ones that end.
            let is_skewed = call.running > self.limit && !matches!(self.phase, Phase::Cut { .. });
            if !is_skewed {
                self.pace.add(call);
            }
            // A limit that rises call by call meets a hard bound with few calls too many.
            if self.limit < self.target && 2 * call.running >= self.limit {
                (self.limit, self.steady_since) = (self.limit + 1, None);
            }
        }
        if call.running > self.limit {
            self.steady_since = None;
        } else if call.now - *self.steady_since.get_or_insert(call.now) >= self.pace.lag() {
            self.window.add(call);
            if self.proven == 0.0
                || matches!(self.phase, Phase::Trial { turn, .. } if !turn.is_high)
            {
                self.failures.learn(call);
            }
        }
    }

    fn advance(&mut self, call: &Call) {
        let (now, running, recent) = (call.now, call.running as f64, self.pace.log_time());
        let jump = self.usual.map_or(0.0, |usual| recent - usual);
        match self.phase {
            Phase::Climb { steps: Some((_, last)) }
                if recent - last.log_time() > CLIMB_JUMP && running > 1.2 * last.running() =>
            {
                let more = (call.running, duration(recent));
                let reason = LimitReason::Queueing(Comparison { fewer: last.summary(), more });
                self.move_to(last.running(), reason, now);
                self.restart(AFTER_GUESS, now);
            }
            Phase::Climb { steps } if self.is_measured(now, CLIMB_ERROR) => self.climb(steps, now),

            Phase::Trial { turn, .. }
                if turn.is_high && jump > JUMP + 2.0 * self.trials.width() =>
            {
                self.trials.scale_width(0.5);
                self.rest(now);
            }
            Phase::Rest { .. }
            | Phase::Climb { steps: None }
            | Phase::Trial { turn: Turn { is_high: false, .. }, .. }
                if jump > JUMP && running > 1.5 * self.bounds.min && self.window_is_slow() =>
            {
                self.cut(self.level, running, now);
            }
            Phase::Trial { turn, first } if now >= turn.until => self.end_turn(turn, first, now),
            // The second case is a turn that was planned for calls which have become far quicker.
            Phase::Rest { until } if now >= until || until - now > 1.0 + 100.0 * self.lag() => {
                self.end_rest(now);
            }

            // The calls from before a cut go on to show how large the jump was.
            Phase::Cut { level, running, slow }
                if self.window.calls() == 0.0 && recent > slow + 0.05 =>
            {
                self.cut(level, running, now);
            }
            Phase::Cut { level, running, slow }
                if self.is_measured(now, CLIMB_ERROR.max((running / self.level).ln() / 8.0)) =>
            {
                self.judge_cut(level, running, slow, now);
            }

            Phase::Shed { burst, answered_in_a_row } => {
                let answered_in_a_row = if call.failed { 0 } else { answered_in_a_row + 1 };
                self.phase = Phase::Shed { burst, answered_in_a_row };
                let is_quiet = self.failures.have_stopped() || answered_in_a_row >= 4 * self.limit;
                if is_quiet && now - burst.last_at >= self.lag() {
                    self.end_shed(burst, now);
                }
            }
            _ => {}
        }
    }

    /// Whether the calls under the limit in force bear out a jump in run time.
    fn window_is_slow(&self) -> bool {
        let surely = || self.window.log_time() - 2.0 * self.pace.error(&self.window);
        self.window.answered > 0.0 && self.usual.is_some_and(|usual| surely() - usual > CHANGE)
    }

    /// Whether the window gives the run time under the limit in force, within this standard error.
    fn is_measured(&self, now: f64, error: f64) -> bool {
        self.window.answered >= self.pace.enough().max(6.0)
            && self.pace.error(&self.window) < error
            && self.steady_since.is_some_and(|since| now - since >= (2.0 * self.lag()).max(0.1))
    }

    fn enter(&mut self, phase: Phase, limit: f64) {
        let target = self.bounds.clamp(limit).round() as usize;
        self.steady_since.take_if(|_| target != self.target);
        (self.phase, self.target, self.limit) = (phase, target, self.limit.min(target));
        self.window = Window::default();
    }

    fn move_to(&mut self, level: f64, reason: LimitReason, now: f64) {
        let before = self.level();
        self.level = self.bounds.clamp(level);
        // The small steps of trials would soon hide the reason for a large move.
        let is_small = matches!(self.phase, Phase::Trial { .. })
            && matches!(reason, LimitReason::Room(_) | LimitReason::Queueing(_))
            && (self.level / self.explained).ln().abs() < NEWS;
        if self.level() != before && !is_small {
            (self.reason, self.moved_at, self.explained) = (reason, Some(now), self.level);
        }
    }

    fn climb(&mut self, steps: Option<(Window, Window)>, now: f64) {
        let step = self.window;
        let (quickest, last) = steps.unwrap_or((step, step));
        let quickest = if step.log_time() < quickest.log_time() { step } else { quickest };
        let base = (quickest.log_time() + last.log_time()) / 2.0;
        let (rise, times) =
            (step.worse_than(&last).max(step.log_time() - base), compare(&last, &step));
        self.trials.note_best(&step, &self.pace);
        self.proven = self.level;
        let usual = self.usual.replace(base);
        if rise > CLIMB_RISE + 2.0 * self.pace.error(&step).hypot(self.pace.error(&quickest)) {
            let level = (step.running() / rise.exp()).max(0.9 * last.running());
            self.move_to(level.min(self.level), LimitReason::Queueing(times), now);
            // If even the first step had no room, the best level may be far lower.
            let had_room = last.running() > 1.2 * quickest.running()
                || rise < 0.8 * (step.running() / last.running()).ln();
            self.restart(if had_room { AFTER_CLIMB } else { WIDE }, now);
        } else if self.level >= self.bounds.max {
            self.restart(NARROW, now);
        } else if step.running() >= 0.9 * self.level.floor() {
            self.move_to(2.0 * self.level, LimitReason::Room(times), now);
            self.enter(Phase::Climb { steps: Some((quickest, step)) }, self.level);
        } else {
            // The climb goes on when there are more tasks.
            self.usual = usual.map(|usual| usual.min(base + CHANGE / 2.0)).or(self.usual);
            self.enter(Phase::Climb { steps: None }, self.level);
        }
    }

    fn restart(&mut self, width: f64, now: f64) {
        self.trials.restart(width);
        self.rest(now);
    }

    fn rest(&mut self, now: f64) {
        let (turn, _) = self.trials.turn(now, self.level, self.bounds, &self.pace);
        self.enter(Phase::Rest { until: turn.until }, self.level);
    }

    fn end_rest(&mut self, now: f64) {
        let window = self.window;
        if window.answered >= self.pace.enough() {
            self.proven = self.level;
            let change = window.log_time() - *self.usual.get_or_insert(window.log_time());
            if change.abs() > CHANGE + 3.0 * self.pace.error(&window) {
                self.trials.hurry();
            }
        }
        self.begin_round(now);
    }

    /// Begins a trial if one is due, and there are tasks enough for its lower limit to matter.
    fn begin_round(&mut self, now: f64) {
        let (turn, is_due) = self.trials.turn(now, self.level, self.bounds, &self.pace);
        let (low, _) = self.trials.limits(self.level, self.bounds);
        let has_demand = self.window.running() >= 0.9 * low;
        if is_due && has_demand && now >= self.no_trial_before {
            self.begin_turn(turn, None);
        } else {
            self.enter(Phase::Rest { until: turn.until }, self.level);
        }
    }

    fn begin_turn(&mut self, turn: Turn, first: Option<Window>) {
        let (low, high) = self.trials.limits(self.level, self.bounds);
        self.enter(Phase::Trial { turn, first }, if turn.is_high { high } else { low });
    }

    fn end_turn(&mut self, turn: Turn, first: Option<Window>, now: f64) {
        let window = self.window;
        match first {
            None if now < turn.until + turn.length / 2.0 => {
                let next = Turn { until: turn.until + turn.length, is_high: !turn.is_high, ..turn };
                return self.begin_turn(next, Some(window));
            }
            // The pool stood idle or was held, and has missed the second turn.
            None => {}
            Some(first) if turn.is_high => self.judge_trial(&first, &window, now),
            Some(first) => self.judge_trial(&window, &first, now),
        }
        self.begin_round(now);
    }

    fn judge_trial(&mut self, fewer: &Window, more: &Window, now: f64) {
        let judged = self.trials.judge((fewer, more), self.level, self.bounds, &self.pace);
        let Some((level, elasticity)) = judged else { return };
        let reason = if level > self.level { LimitReason::Room } else { LimitReason::Queueing };
        self.move_to(level, reason(compare(fewer, more)), now);
        self.proven = self.level;
        let usual = self.usual.get_or_insert(fewer.log_time());
        if elasticity < 0.75 || fewer.log_time() < *usual {
            let weight = (fewer.answered / self.pace.enough() / 6.0).min(0.5);
            *usual += weight * (fewer.log_time() - *usual);
        }
    }

    /// If a queue is all of the jump, Little's law says how many tasks the downstream now serves.
    fn cut(&mut self, level: f64, running: f64, now: f64) {
        let (usual, slow) = (self.usual.unwrap_or_default(), self.pace.log_time());
        let reason = LimitReason::Slowdown { from: duration(usual), to: duration(slow) };
        self.move_to(running / (slow - usual).exp().min(DEEPEST_CUT), reason, now);
        self.enter(Phase::Cut { level, running, slow }, self.level);
    }

    fn judge_cut(&mut self, level: f64, running: f64, slow: f64, now: f64) {
        let step = self.window;
        let (fall, gap) = (slow - step.log_time(), (running / step.running()).ln());
        self.usual = Some(step.log_time());
        if fall <= HELPED * gap {
            let more = (running as usize, duration(slow));
            let times = Comparison { fewer: step.summary(), more };
            self.move_to(level, LimitReason::SlowAnyway(times), now);
            self.enter(Phase::Climb { steps: Some((step, step)) }, self.level);
            self.limit = self.target;
        } else if fall > 1.3 * gap {
            // The downstream had collapsed, so the size of the jump made the cut too deep.
            self.enter(Phase::Climb { steps: None }, self.level);
        } else {
            self.level = self.bounds.clamp((running / fall.exp()).min(level).max(self.level));
            self.restart(AFTER_GUESS, now);
        }
    }

    /// Lowers the limit to the calls that are still running.
    fn shed(&mut self, call: &Call, on_trial: bool) {
        let Call { now, running, .. } = *call;
        let burst = match self.phase {
            Phase::Shed { burst, .. } => Burst { last_at: now, ..burst },
            _ => Burst { running, on_trial, first_at: now, last_at: now },
        };
        let level = running.saturating_sub(1).min(self.limit) as f64;
        self.move_to(level, LimitReason::Failures { running: burst.running }, now);
        self.enter(Phase::Shed { burst, answered_in_a_row: 0 }, self.level);
    }

    fn end_shed(&mut self, burst: Burst, now: f64) {
        if burst.on_trial {
            self.level = self.bounds.clamp(self.level.max(self.proven));
            self.no_trial_before = now + (RESPITE * (now - burst.first_at)).min(LONGEST_RESPITE);
            self.trials.back_off();
            self.rest(now);
        } else if self.level < 0.7 * burst.running as f64 {
            self.enter(Phase::Climb { steps: None }, self.level);
        } else {
            self.restart(NARROW, now);
        }
        self.proven = self.level;
    }
}

fn compare(fewer: &Window, more: &Window) -> Comparison {
    Comparison { fewer: fewer.summary(), more: more.summary() }
}
