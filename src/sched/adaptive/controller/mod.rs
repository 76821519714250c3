//! Chooses a limit from the calls that end. It does no I/O, and is told the time, in seconds.
//!
//! The *level* is its best guess, and the *limit* is what is in force: the level, or in a trial a
//! little under or over it. Logarithms of run times are compared throughout, as in `measure`.

mod cuts;

use self::cuts::{Cause, Cut};
use super::bursts::{Burst, Holds, respite};
use super::crowd::Crowd;
use super::failures::{Failures, Finding};
use super::gauge::{CHANGE, FEWEST, Gauge};
use super::measure::{Call, duration};
use super::overdue::Overdue;
use super::reason::{Comparison, LimitReason};
use super::step;
use super::trials::{Bounds, NARROW, Trials, Turn, Verdict, WIDE};
use super::window::Window;

/// The first level, if the bounds allow it.
const START: f64 = 6.0;
/// A rise in run time that ends a climb without waiting for a measurement.
const CLIMB_JUMP: f64 = 1.0;
/// The standard error to which a step of a climb is measured before the climb ends. A rough one is
/// enough to go on by, if it shows no more than this rise.
const CLIMB_ERROR: f64 = 0.1;
const ROUGH_ERROR: f64 = 0.3;
const ROUGH_RISE: f64 = 0.1;
/// A climb that ended on a thin step is repeated once, to this error.
const RETAKE_ERROR: f64 = 0.15;
/// The seconds for which a climb's first step is watched, so that a brief burst is no demand.
const FIRST_STEP: f64 = 0.25;
/// A climb that follows a trial begins this far above it.
const LEAP: f64 = 1.5;
/// A turn is given up once calls are this many times as quick as those that it was planned for.
const STALE: f64 = 6.0;
/// A rise in run time that cuts the level at once.
const JUMP: f64 = 0.6;
/// A call that is this much slower than the usual does not show that the downstream is well.
const SLOW: f64 = 1.0;
/// How far trials move the level before that is given as the reason for it.
const NEWS: f64 = 0.25;
/// The width of the trials after a climb, and after a guess.
const AFTER_CLIMB: f64 = 0.15;
const AFTER_GUESS: f64 = 0.3;
/// Crowds can be too brief for the turns of a trial. After so many with none, a climb takes its place.
const UNTRIED_CROWDS: u32 = 16;

#[derive(Debug, Clone, Copy)]
enum Phase {
    /// Measures a level that was not its own choice, and may be far too high.
    Inherited,
    /// Doubles the level while run time stays. It keeps the quickest step so far, and the last.
    Climb { steps: Option<(Window, Window)> },
    /// Runs at the level for a turn.
    Rest { turn: Turn },
    /// Runs under and over the level, for a turn each.
    Trial { turn: Turn, first: Option<Window> },
    /// Runs far under the level that it had, to see if that helps.
    Cut(Cut),
    /// Gives up a worker for each failure, while a burst of them lasts.
    Shed { burst: Burst, answered_in_a_row: usize },
}

#[derive(Debug)]
pub struct Controller {
    bounds: Bounds,
    level: f64,
    /// The highest level that has lately run without a burst of failures, or 0 before any has.
    proven: f64,
    phase: Phase,
    gauge: Gauge,
    /// Recent calls that met no queue at the downstream.
    usual: Option<Window>,
    failures: Failures,
    holds: Holds,
    overdue: Overdue,
    crowd: Crowd,
    trials: Trials,
    no_trial_before: f64,
    /// The last climb ended on too few calls, and is being repeated.
    is_retake: bool,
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
        let is_inherited = level > bounds.clamp(START);
        let mut gauge = Gauge::new(level as usize);
        if is_inherited {
            gauge.skip_lag(0.0);
        }
        Self {
            bounds,
            level,
            proven: 0.0,
            phase: if is_inherited { Phase::Inherited } else { Phase::Climb { steps: None } },
            gauge,
            usual: None,
            failures: Failures::new(),
            holds: Holds::default(),
            overdue: Overdue::default(),
            crowd: Crowd::default(),
            trials: Trials::new(),
            no_trial_before: 0.0,
            is_retake: false,
            reason: if is_inherited { LimitReason::Inherited } else { LimitReason::Starting },
            moved_at: None,
            explained: level,
        }
    }

    pub fn limit(&self) -> usize {
        (self.gauge.limit + self.aside()).max(self.overdue.opening).min(self.bounds.max as usize)
    }

    pub fn level(&self) -> usize {
        self.level.round() as usize
    }

    /// Whether a turn of a trial is running. Only a call ends one, so in an idle pool it lapses.
    pub fn is_on_trial(&self, now: f64) -> bool {
        matches!(self.phase, Phase::Trial { turn, .. } if now < turn.until + self.lag())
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
        self.gauge.pace.lag()
    }

    pub fn set_bounds(&mut self, min: usize, max: usize, now: f64) {
        let old = std::mem::replace(&mut self.bounds, Bounds { min: min as f64, max: max as f64 });
        if old == self.bounds {
            return;
        }
        let was_held_down = self.level.round() >= old.max && self.bounds.max > old.max;
        let was_held_up = self.level.round() <= old.min && self.level > self.bounds.clamp(START);
        self.move_to(self.level, LimitReason::Edited, now);
        self.gauge.limit = self.gauge.limit.max(min);
        match self.phase {
            Phase::Cut(_) | Phase::Shed { .. } | Phase::Inherited => {
                self.enter(self.phase, self.level)
            }
            _ if was_held_up && !was_held_down => self.enter(Phase::Inherited, self.level),
            Phase::Rest { .. } | Phase::Trial { .. } if !was_held_down => self.rest(now),
            _ => self.enter(Phase::Climb { steps: None }, self.level),
        }
    }

    /// The pool starts nothing until then. If a failure brought that, it counts as a burst.
    pub fn held(&mut self, until: f64, now: f64) {
        if until < self.holds.until {
            // The hold was shortened or lifted.
            self.holds.until = until;
            if let Phase::Shed { burst, .. } = &mut self.phase {
                burst.last_at = burst.last_at.min(until);
            }
        }
        if until > now
            && let Some(burst) = self.holds.take_cause()
        {
            self.holds.until = until;
            self.failures.doubt_usual();
            self.shed(Burst { last_at: until, ..burst }, now);
        }
    }

    /// A task left without a worker, while so many ran and the limit let no more start.
    pub fn turned_away(&mut self, running: usize) {
        self.crowd.gather(running.saturating_sub(self.aside()));
    }

    pub fn observe(&mut self, call: &Call) {
        let crowd = self.crowd.leave();
        // A held pool empties, which does not mean that a call in it failed among fewer.
        let least = match call.failed {
            true if call.now < self.holds.until => self.gauge.limit,
            true => 1,
            false => crowd.max(1),
        };
        let call = &Call { running: call.running.saturating_sub(self.aside()).max(least), ..*call };
        let is_slow = self.usual.is_some_and(|usual| call.log_time() - usual.log_time() > SLOW);
        // A call that hung while others were answered does not show that there were too many.
        if self.overdue.observe(call, self.lag(), self.jump() <= JUMP && !is_slow) && call.failed {
            return;
        }
        let on_trial =
            self.proven > 0.0 && call.running.min(self.gauge.limit) as f64 > self.proven.round();
        self.holds.observe(call, self.gauge.limit, on_trial);
        match self.failures.observe(call, self.level, self.bounds.min, on_trial) {
            Finding::Nothing => {}
            Finding::Burst => return self.shed(Burst::new(call, on_trial), call.now),
            Finding::Unrelated { level } => {
                self.move_to(level, LimitReason::FailingAnyway, call.now);
                self.proven = self.level;
                return self.restart(AFTER_GUESS, call.now);
            }
        }
        let is_steady = self.gauge.measure(call, crowd, matches!(self.phase, Phase::Cut(_)));
        let is_low = matches!(self.phase, Phase::Trial { turn, .. } if !turn.is_high);
        if is_steady && (is_low || self.proven == 0.0) {
            self.failures.learn(call);
        }
        self.advance(call);
    }

    /// Takes in a failed call that says nothing of the load. It may still show that calls hang.
    pub fn observe_unrelated(&mut self, call: &Call) {
        self.crowd.leave();
        self.overdue.observe(call, self.lag(), false);
    }

    /// How far recent run time is above the usual.
    fn jump(&self) -> f64 {
        self.usual.map_or(0.0, |usual| self.gauge.pace.log_time() - usual.log_time())
    }

    fn advance(&mut self, call: &Call) {
        let (now, running, recent) = (call.now, call.running as f64, self.gauge.pace.log_time());
        let jump = self.jump();
        let error = if self.is_retake { RETAKE_ERROR } else { ROUGH_ERROR };
        if matches!(self.phase, Phase::Climb { steps: None }) {
            self.usual.take_if(|usual| step::is_thin(usual, &self.gauge.pace));
        }
        match self.phase {
            Phase::Climb { steps: Some((_, last)) }
                if recent - last.log_time() > CLIMB_JUMP
                    && running > 1.2 * last.running()
                    && self.gauge.is_slower_than(Some(last)) =>
            {
                let slow = recent.max(self.gauge.tally.so_far.log_time());
                let cause = Cause::Climb { last, width: AFTER_GUESS };
                let cut = self.new_cut(cause, running, slow, now);
                let times =
                    Comparison { fewer: last.summary(), more: (call.running, duration(slow)) };
                self.move_to(last.running(), LimitReason::lowered(times), now);
                self.enter(Phase::Cut(cut), self.level);
            }
            Phase::Climb { steps } if self.gauge.is_measured(now, error) => self.climb(steps, now),

            Phase::Trial { turn, .. }
                if turn.is_high
                    && jump > JUMP + 2.0 * self.trials.width()
                    && self.gauge.is_slower_than(self.usual) =>
            {
                self.trials.abort();
                self.rest(now);
            }
            Phase::Rest { .. }
            | Phase::Climb { steps: None }
            | Phase::Trial { turn: Turn { is_high: false, .. }, .. }
                if jump > JUMP
                    && running > 1.5 * self.bounds.min
                    && self.gauge.is_slower_than(self.usual) =>
            {
                self.cut_for_jump(running, recent, now);
            }
            Phase::Rest { .. } | Phase::Trial { .. }
                if self.crowd.gone >= UNTRIED_CROWDS
                    && self.level < self.bounds.max
                    && now >= self.no_trial_before =>
            {
                self.enter(Phase::Climb { steps: None }, self.level);
            }
            Phase::Trial { turn, first } if now >= turn.until => self.end_turn(turn, first, now),
            // The turn was planned for calls that have become far quicker.
            Phase::Rest { turn } | Phase::Trial { turn, .. }
                if turn.lag > STALE * self.lag() && turn.until - now > 0.5 =>
            {
                self.restart(AFTER_GUESS, now);
            }
            Phase::Rest { turn }
                if now >= turn.until && self.gauge.tally.so_far.calls() >= FEWEST =>
            {
                self.end_rest(now);
            }

            Phase::Inherited if self.gauge.is_measured(now, CLIMB_ERROR) => {
                self.halve(&self.gauge.tally.window(), LimitReason::Halved, now);
            }
            Phase::Cut(cut) => self.follow_cut(cut, call),

            Phase::Shed { burst, answered_in_a_row } => {
                let answered_in_a_row = if call.failed { 0 } else { answered_in_a_row + 1 };
                self.phase = Phase::Shed { burst, answered_in_a_row };
                let is_quiet =
                    self.failures.have_stopped() || answered_in_a_row >= 4 * self.gauge.limit;
                if is_quiet && now - burst.last_at >= self.lag() {
                    self.end_shed(burst, now);
                }
            }
            _ => {}
        }
    }

    fn enter(&mut self, phase: Phase, limit: f64) {
        self.phase = phase;
        self.gauge.aim_at(self.bounds.clamp(limit).round() as usize);
    }

    fn move_to(&mut self, level: f64, reason: LimitReason, now: f64) {
        let before = self.level();
        self.level = self.bounds.clamp(level);
        if matches!(reason, LimitReason::Slowdown { .. } | LimitReason::Failures { .. }) {
            self.trials.fall_from(self.proven, self.usual);
        }
        // The small steps of trials would soon hide the reason for a large move.
        let is_small = matches!(self.phase, Phase::Trial { .. })
            && matches!(
                reason,
                LimitReason::Room(_)
                    | LimitReason::Queueing(_)
                    | LimitReason::Busy
                    | LimitReason::Worse { .. }
            )
            && (self.level / self.explained).ln().abs() < NEWS;
        if self.level() != before && !is_small {
            (self.reason, self.moved_at, self.explained) = (reason, Some(now), self.level);
        }
    }

    fn climb(&mut self, steps: Option<(Window, Window)>, now: f64) {
        let (step, pace) = (self.gauge.tally.window(), &self.gauge.pace);
        // A pool may have filled up because its downstream slowed, which its usual calls show.
        let before = self.usual.filter(|it| it.running() < step.running()).unwrap_or(step);
        let (quickest, last) = steps.unwrap_or((before, before));
        let quickest =
            if step.slower_than(&quickest, pace.variance()).rise < 0.0 { step } else { quickest };
        let (rise, is_sure) = step::rise(&step, &last, &quickest, pace);
        let is_brief = steps.is_none() && step.seconds < FIRST_STEP;
        if is_brief
            || step::can_wait(&step, pace)
            || step::hides_long_calls(&step, &quickest, pace) && !is_sure
            || rise > ROUGH_RISE && !self.gauge.is_measured(now, CLIMB_ERROR)
        {
            return;
        }
        let times = compare(&last, &step);
        self.trials.excess(&step, pace);
        self.proven = self.level;
        let usual = self.usual.replace(last);
        if is_sure && step.is_full() {
            // A crowd that comes at once finds no queue before it, so it waits half as long.
            let queueing = if step.is_crowded() { 2.0 * rise } else { rise };
            let level = (step.running() / queueing.exp()).max(0.9 * last.running());
            self.trials.wall = step.running();
            // If even the first step had no room, the best level may be far lower.
            let had_room = last.running() > 1.05 * quickest.running()
                || rise < 0.8 * (step.running() / last.running()).ln();
            let width = if had_room { AFTER_CLIMB } else { WIDE };
            let cause = Cause::Climb { last, width };
            let cut = self.new_cut(cause, step.running(), step.log_time(), now);
            self.move_to(level.min(self.level), LimitReason::lowered(times), now);
            if rise > JUMP && step.running() > 1.2 * self.level {
                self.enter(Phase::Cut(cut), self.level);
            } else {
                self.end_climb(&last, width, now);
            }
        } else if self.level >= self.bounds.max {
            self.restart(NARROW, now);
        } else if step.is_full() {
            self.move_to(2.0 * self.level, LimitReason::raised(times), now);
            // No queue slows calls by more than their number grew, so the downstream has changed.
            let crowding = (step.running() / quickest.running()).ln().max(0.0);
            let has_changed = step.log_time() - quickest.log_time() > crowding + CHANGE;
            let quickest = if has_changed { step } else { quickest };
            self.enter(Phase::Climb { steps: Some((quickest, step)) }, self.level);
        } else {
            // The climb goes on when there are more tasks.
            let rise = |usual: &Window| step.slower_than(usual, pace.variance()).at_least(2.0);
            self.usual = usual.filter(|usual| rise(usual) > CHANGE / 2.0).or(Some(step));
            self.gauge.skip_lag(now);
            self.enter(Phase::Climb { steps: None }, self.level);
        }
    }

    /// The first steps of a pool see only its quickest calls, so what they show is checked once more.
    fn end_climb(&mut self, last: &Window, width: f64, now: f64) {
        self.is_retake = !self.is_retake && step::is_thin(last, &self.gauge.pace);
        if self.is_retake {
            self.trials.forget_best();
            self.usual = None;
            self.enter(Phase::Climb { steps: None }, self.level);
        } else {
            self.restart(width, now);
        }
    }

    fn restart(&mut self, width: f64, now: f64) {
        self.trials.restart(width);
        self.crowd.gone = 0;
        self.rest(now);
    }

    fn rest(&mut self, now: f64) {
        let (turn, _) = self.trials.turn(now, self.level, self.bounds, &self.gauge.pace);
        self.enter(Phase::Rest { turn }, self.level);
    }

    fn end_rest(&mut self, now: f64) {
        let window = self.gauge.tally.window();
        if window.answered() >= self.gauge.pace.enough() {
            self.proven = self.level;
            let change =
                window.slower_than(self.usual.get_or_insert(window), self.gauge.pace.variance());
            if change.rise.abs() > CHANGE + 2.0 * change.error {
                self.trials.hurry();
            }
        }
        self.begin_round(now);
    }

    /// Begins a trial if one is due, and there are tasks enough for its lower limit to matter.
    fn begin_round(&mut self, now: f64) {
        let (turn, is_due) = self.trials.turn(now, self.level, self.bounds, &self.gauge.pace);
        let (low, _) = self.trials.limits(self.level, self.bounds);
        let has_demand =
            self.gauge.tally.so_far.running() >= 0.9 * low || self.gauge.tally.so_far.is_full();
        if is_due && has_demand && now >= self.no_trial_before {
            self.begin_turn(turn, None);
        } else {
            self.enter(Phase::Rest { turn }, self.level);
        }
    }

    fn begin_turn(&mut self, turn: Turn, first: Option<Window>) {
        let (low, high) = self.trials.limits(self.level, self.bounds);
        self.enter(Phase::Trial { turn, first }, if turn.is_high { high } else { low });
    }

    fn end_turn(&mut self, turn: Turn, first: Option<Window>, now: f64) {
        let window = self.gauge.tally.window();
        match first {
            None if now < turn.until + turn.length / 2.0 => {
                let next = Turn { until: turn.until + turn.length, is_high: !turn.is_high, ..turn };
                return self.begin_turn(next, Some(window));
            }
            // The pool stood idle or was held, and has missed the second turn.
            None => {}
            Some(first) if turn.is_high => return self.judge_trial(&first, &window, now),
            Some(first) => return self.judge_trial(&window, &first, now),
        }
        self.begin_round(now);
    }

    fn judge_trial(&mut self, fewer: &Window, more: &Window, now: f64) {
        // After an overload, the pool may have spent all of the lower turn in draining.
        let stand_in = self.usual.filter(|it| {
            fewer.answered() < self.gauge.pace.enough() / 2.0 && it.running() < more.running()
        });
        let fewer = &stand_in.unwrap_or(*fewer);
        let judged = self.trials.judge((fewer, more), self.level, self.bounds, &self.gauge.pace);
        let Some(Verdict { level, elasticity, has_opened }) = judged else {
            return self.begin_round(now);
        };
        self.crowd.gone = 0;
        let reason = if level > self.level { LimitReason::raised } else { LimitReason::lowered };
        self.move_to(level, reason(compare(fewer, more)), now);
        self.proven = self.level.min(more.running());
        let is_quicker =
            |usual: Window| fewer.slower_than(&usual, self.gauge.pace.variance()).rise < 0.0;
        if fewer.answered() >= self.gauge.pace.enough()
            && (elasticity < 0.75 || self.usual.is_none_or(is_quicker))
        {
            self.usual = Some(*fewer);
        }
        if has_opened && self.level < self.bounds.max {
            self.move_to(LEAP * more.running(), LimitReason::raised(compare(fewer, more)), now);
            self.enter(Phase::Climb { steps: Some((*fewer, *more)) }, self.level);
        } else {
            self.begin_round(now);
        }
    }

    /// Lowers the limit to under the calls that were running at a failure.
    fn shed(&mut self, latest: Burst, now: f64) {
        let burst = match self.phase {
            Phase::Shed { burst, .. } => {
                Burst { last_at: latest.last_at.max(burst.last_at), ..burst }
            }
            _ => latest,
        };
        let level = latest.running.saturating_sub(1).min(self.gauge.limit) as f64;
        self.move_to(level, LimitReason::Failures { running: burst.running }, now);
        self.enter(Phase::Shed { burst, answered_in_a_row: 0 }, self.level);
    }

    fn end_shed(&mut self, burst: Burst, now: f64) {
        // Failures that went on far under the proven level were not the trial's.
        if burst.on_trial && 2.0 * self.level > self.proven {
            self.level = self.bounds.clamp(self.level.max(self.proven));
            let seconds = burst.seconds(now, self.lag());
            self.no_trial_before = now + respite(seconds, self.trials.has_fallen(self.level));
            self.trials.back_off(seconds);
            self.trials.wall = f64::INFINITY;
            self.rest(now);
        } else if self.level < 0.7 * burst.running as f64 {
            self.no_trial_before = now;
            self.enter(Phase::Climb { steps: None }, self.level);
        } else {
            self.trials.wall = self.level + 1.0;
            self.restart(NARROW, now);
        }
        (self.proven, self.crowd.gone) = (self.level, 0);
    }
}

fn compare(fewer: &Window, more: &Window) -> Comparison {
    Comparison { fewer: fewer.summary(), more: more.summary() }
}
