//! Chooses a limit from the calls that end. It does no I/O, and is told the time, in seconds.
//!
//! The *level* is its best guess, and the *limit* is what is in force: the level, or in a trial a
//! little under or over it. Logarithms of run times are compared throughout, as in `measure`.

use super::failures::{Failures, Finding};
use super::measure::{Call, Pace, duration};
use super::reason::{Comparison, LimitReason};
use super::step;
use super::trials::{Bounds, NARROW, Trials, Turn, Verdict, WIDE};
use super::window::{Tally, Window};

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
/// The fewest calls that show a jump in run time.
const FEWEST: f64 = 4.0;
/// A turn is given up once calls are this many times as quick as those that it was planned for.
const STALE: f64 = 6.0;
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
/// The same factor for a pool that is far under its earlier level.
const RESPITE_AFTER_FALL: f64 = 4.0;
/// A pool that runs nothing for so many seconds after a failure was held by it.
const HELD: f64 = 0.5;

#[derive(Debug, Clone, Copy)]
enum Phase {
    /// Doubles the level while run time stays. It keeps the quickest step so far, and the last.
    Climb { steps: Option<(Window, Window)> },
    /// Runs at the level for a turn.
    Rest { turn: Turn },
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

impl Burst {
    fn new(call: &Call, on_trial: bool) -> Self {
        Self { running: call.running, on_trial, first_at: call.now, last_at: call.now }
    }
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
    tally: Tally,
    /// When the last call ended.
    last_end: Option<f64>,
    pace: Pace,
    /// Recent calls that met no queue at the downstream.
    usual: Option<Window>,
    failures: Failures,
    /// A failure in a full pool or on trial, until a call that began after it has ended.
    suspect: Option<Burst>,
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
        Self {
            bounds,
            level,
            proven: 0.0,
            limit: level as usize,
            target: level as usize,
            phase: Phase::Climb { steps: None },
            steady_since: None,
            tally: Tally::default(),
            last_end: None,
            pace: Pace::default(),
            usual: None,
            failures: Failures::new(),
            suspect: None,
            trials: Trials::new(),
            no_trial_before: 0.0,
            is_retake: false,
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
        self.notice_hold(call, on_trial);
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
        let gap = call.now - self.last_end.replace(call.now).unwrap_or(call.now);
        if !call.failed {
            // While the pool drains to a lower limit, its long calls are the ones that end.
            if call.running <= self.limit {
                self.pace.add(call);
                self.pace.add_to_lag(call);
            } else if matches!(self.phase, Phase::Cut { .. }) {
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
            self.tally.add(call, self.target);
            self.tally.watch(gap);
            if self.proven == 0.0
                || matches!(self.phase, Phase::Trial { turn, .. } if !turn.is_high)
            {
                self.failures.learn(call);
            }
        }
    }

    fn advance(&mut self, call: &Call) {
        let (now, running, recent) = (call.now, call.running as f64, self.pace.log_time());
        let jump = self.usual.map_or(0.0, |usual| recent - usual.log_time());
        let error = if self.is_retake { RETAKE_ERROR } else { ROUGH_ERROR };
        if matches!(self.phase, Phase::Climb { steps: None }) {
            self.usual.take_if(|usual| step::is_thin(usual, &self.pace));
        }
        match self.phase {
            Phase::Climb { steps: Some((_, last)) }
                if recent - last.log_time() > CLIMB_JUMP
                    && running > 1.2 * last.running()
                    && self.is_slower_than(Some(last)) =>
            {
                let more = (call.running, duration(recent));
                let reason = LimitReason::Queueing(Comparison { fewer: last.summary(), more });
                self.move_to(last.running(), reason, now);
                self.end_climb(&last, AFTER_GUESS, now);
            }
            Phase::Climb { steps } if self.is_measured(now, error) => self.climb(steps, now),

            Phase::Trial { turn, .. }
                if turn.is_high
                    && jump > JUMP + 2.0 * self.trials.width()
                    && self.is_slower_than(self.usual) =>
            {
                self.trials.abort();
                self.rest(now);
            }
            Phase::Rest { .. }
            | Phase::Climb { steps: None }
            | Phase::Trial { turn: Turn { is_high: false, .. }, .. }
                if jump > JUMP
                    && running > 1.5 * self.bounds.min
                    && self.is_slower_than(self.usual) =>
            {
                self.cut(self.level, running, now);
            }
            Phase::Trial { turn, first } if now >= turn.until => self.end_turn(turn, first, now),
            // The turn was planned for calls that have become far quicker.
            Phase::Rest { turn } | Phase::Trial { turn, .. }
                if turn.lag > STALE * self.lag() && turn.until - now > 0.5 =>
            {
                self.restart(AFTER_GUESS, now);
            }
            Phase::Rest { turn } if now >= turn.until && self.tally.so_far.calls() >= FEWEST => {
                self.end_rest(now);
            }

            // The calls from before a cut go on to show how large the jump was.
            Phase::Cut { level, running, slow }
                if self.tally.so_far.calls() == 0.0 && recent > slow + 0.05 =>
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

    /// Whether the calls under the limit in force bear out a jump in run time. A queue slows the
    /// short calls too, which more long ones in the mix do not.
    fn is_slower_than(&self, before: Option<Window>) -> bool {
        let (Some(before), window) = (before, self.tally.window()) else { return false };
        window.answered() >= self.pace.enough().max(FEWEST)
            && window.slower_than(&before, self.pace.variance()).at_least(2.0) > CHANGE
            && window.short_log_time() - before.short_log_time() > CHANGE
    }

    fn is_measured(&self, now: f64, error: f64) -> bool {
        self.steady_since
            .is_some_and(|since| step::is_measured(&self.tally, now - since, &self.pace, error))
    }

    fn enter(&mut self, phase: Phase, limit: f64) {
        let target = self.bounds.clamp(limit).round() as usize;
        self.steady_since.take_if(|_| target != self.target);
        (self.phase, self.target, self.limit) = (phase, target, self.limit.min(target));
        self.tally = Tally::default();
    }

    fn move_to(&mut self, level: f64, reason: LimitReason, now: f64) {
        let before = self.level();
        self.level = self.bounds.clamp(level);
        if matches!(reason, LimitReason::Slowdown { .. } | LimitReason::Failures { .. }) {
            self.trials.home = self.trials.home.max(self.proven);
        }
        // The small steps of trials would soon hide the reason for a large move.
        let is_small = matches!(self.phase, Phase::Trial { .. })
            && matches!(reason, LimitReason::Room(_) | LimitReason::Queueing(_))
            && (self.level / self.explained).ln().abs() < NEWS;
        if self.level() != before && !is_small {
            (self.reason, self.moved_at, self.explained) = (reason, Some(now), self.level);
        }
    }

    fn climb(&mut self, steps: Option<(Window, Window)>, now: f64) {
        let (step, pace) = (self.tally.window(), &self.pace);
        // A pool may have filled up because its downstream slowed, which its usual calls show.
        let before = self.usual.filter(|it| it.running() < step.running()).unwrap_or(step);
        let (quickest, last) = steps.unwrap_or((before, before));
        let quickest =
            if step.slower_than(&quickest, pace.variance()).rise < 0.0 { step } else { quickest };
        let (rise, is_sure) = step::rise(&step, &last, &quickest, pace);
        let is_brief = steps.is_none() && step.seconds < FIRST_STEP;
        if is_brief
            || step::can_wait(&step, pace)
            || rise > ROUGH_RISE && !self.is_measured(now, CLIMB_ERROR)
        {
            return;
        }
        let times = compare(&last, &step);
        self.trials.excess(&step, pace);
        self.proven = self.level;
        let usual = self.usual.replace(last);
        if is_sure && step.is_full() {
            let level = (step.running() / rise.exp()).max(0.9 * last.running());
            self.move_to(level.min(self.level), LimitReason::Queueing(times), now);
            self.trials.wall = step.running();
            // If even the first step had no room, the best level may be far lower.
            let had_room = last.running() > 1.05 * quickest.running()
                || rise < 0.8 * (step.running() / last.running()).ln();
            self.end_climb(&last, if had_room { AFTER_CLIMB } else { WIDE }, now);
        } else if self.level >= self.bounds.max {
            self.restart(NARROW, now);
        } else if step.is_full() {
            self.move_to(2.0 * self.level, LimitReason::Room(times), now);
            self.enter(Phase::Climb { steps: Some((quickest, step)) }, self.level);
        } else {
            // The climb goes on when there are more tasks.
            let rise = |usual: &Window| step.slower_than(usual, pace.variance()).at_least(2.0);
            self.usual = usual.filter(|usual| rise(usual) > CHANGE / 2.0).or(Some(step));
            self.steady_since = Some(now - self.lag());
            self.enter(Phase::Climb { steps: None }, self.level);
        }
    }

    /// The first steps of a pool see only its quickest calls, so what they show is checked once more.
    fn end_climb(&mut self, last: &Window, width: f64, now: f64) {
        self.is_retake = !self.is_retake && step::is_thin(last, &self.pace);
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
        self.rest(now);
    }

    fn rest(&mut self, now: f64) {
        let (turn, _) = self.trials.turn(now, self.level, self.bounds, &self.pace);
        self.enter(Phase::Rest { turn }, self.level);
    }

    fn end_rest(&mut self, now: f64) {
        let window = self.tally.window();
        if window.answered() >= self.pace.enough() {
            self.proven = self.level;
            let change = window.slower_than(self.usual.get_or_insert(window), self.pace.variance());
            if change.rise.abs() > CHANGE + 2.0 * change.error {
                self.trials.hurry();
            }
        }
        self.begin_round(now);
    }

    /// Begins a trial if one is due, and there are tasks enough for its lower limit to matter.
    fn begin_round(&mut self, now: f64) {
        let (turn, is_due) = self.trials.turn(now, self.level, self.bounds, &self.pace);
        let (low, _) = self.trials.limits(self.level, self.bounds);
        let has_demand = self.tally.so_far.running() >= 0.9 * low || self.tally.so_far.is_full();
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
        let window = self.tally.window();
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
            fewer.answered() < self.pace.enough() / 2.0 && it.running() < more.running()
        });
        let fewer = &stand_in.unwrap_or(*fewer);
        let judged = self.trials.judge((fewer, more), self.level, self.bounds, &self.pace);
        let Some(Verdict { level, elasticity, has_opened }) = judged else {
            return self.begin_round(now);
        };
        let reason = if level > self.level { LimitReason::Room } else { LimitReason::Queueing };
        self.move_to(level, reason(compare(fewer, more)), now);
        self.proven = self.level.min(more.running());
        let is_quicker = |usual: Window| fewer.slower_than(&usual, self.pace.variance()).rise < 0.0;
        if fewer.answered() >= self.pace.enough()
            && (elasticity < 0.75 || self.usual.is_none_or(is_quicker))
        {
            self.usual = Some(*fewer);
        }
        if has_opened && self.level < self.bounds.max {
            self.move_to(LEAP * more.running(), LimitReason::Room(compare(fewer, more)), now);
            self.enter(Phase::Climb { steps: Some((*fewer, *more)) }, self.level);
        } else {
            self.begin_round(now);
        }
    }

    /// If a queue is all of the jump, Little's law says how many tasks the downstream now serves.
    fn cut(&mut self, level: f64, running: f64, now: f64) {
        let (usual, slow) = (self.usual.map_or(0.0, |it| it.log_time()), self.pace.log_time());
        // The calls after the cut are expected to be as quick as before.
        self.usual.inspect(|usual| self.pace.set_lag(usual.lag()));
        let reason = LimitReason::Slowdown { from: duration(usual), to: duration(slow) };
        self.move_to(running / (slow - usual).exp().min(DEEPEST_CUT), reason, now);
        self.enter(Phase::Cut { level, running, slow }, self.level);
    }

    fn judge_cut(&mut self, level: f64, running: f64, slow: f64, now: f64) {
        let step = self.tally.window();
        let (fall, gap) = (slow - step.log_time(), (running / step.running()).ln());
        self.usual = Some(step);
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

    /// One refusal with a Retry-After stops the pool before there can be a burst, so it counts as one.
    fn notice_hold(&mut self, call: &Call, on_trial: bool) {
        let began = call.now - call.took;
        if let Some(burst) = self.suspect.take_if(|it| began >= it.first_at)
            && self.last_end.is_some_and(|end| began - end > HELD)
        {
            self.failures.doubt_usual();
            let burst = if let Phase::Shed { burst, .. } = self.phase { burst } else { burst };
            let level = self.level.min(burst.running as f64 - 1.0);
            self.move_to(level, LimitReason::Failures { running: burst.running }, call.now);
            self.enter(Phase::Shed { burst, answered_in_a_row: 0 }, self.level);
        }
        if call.failed && (on_trial || call.running >= self.limit) {
            self.suspect.get_or_insert(Burst::new(call, on_trial));
        }
    }

    /// Lowers the limit to the calls that are still running.
    fn shed(&mut self, call: &Call, on_trial: bool) {
        let Call { now, running, .. } = *call;
        let burst = match self.phase {
            Phase::Shed { burst, .. } => Burst { last_at: now, ..burst },
            _ => Burst::new(call, on_trial),
        };
        let level = running.saturating_sub(1).min(self.limit) as f64;
        self.move_to(level, LimitReason::Failures { running: burst.running }, now);
        self.enter(Phase::Shed { burst, answered_in_a_row: 0 }, self.level);
    }

    fn end_shed(&mut self, burst: Burst, now: f64) {
        if burst.on_trial {
            self.level = self.bounds.clamp(self.level.max(self.proven));
            let respite =
                if self.trials.has_fallen(self.level) { RESPITE_AFTER_FALL } else { RESPITE };
            self.no_trial_before = now + (respite * (now - burst.first_at)).min(LONGEST_RESPITE);
            self.trials.back_off(now - burst.first_at);
            self.trials.wall = f64::INFINITY;
            self.rest(now);
        } else if self.level < 0.7 * burst.running as f64 {
            self.no_trial_before = now;
            self.enter(Phase::Climb { steps: None }, self.level);
        } else {
            self.trials.wall = self.level + 1.0;
            self.restart(NARROW, now);
        }
        self.proven = self.level;
    }
}

fn compare(fewer: &Window, more: &Window) -> Comparison {
    Comparison { fewer: fewer.summary(), more: more.summary() }
}
