//! The rules for a downstream in trouble. They do no I/O, and are told the time.
//!
//! docs/outages.md states the same rules under the same numbers.
//!
//! 1. A call that was not taken costs its task nothing. The limit drops to the calls that are still
//!    running; with none, the pool pauses. It rests there if a rise draws `Retry-After` again.
//! 2. A call that failed costs its task an attempt. Five failures among fewer than 20 answers halve
//!    the limit for a while, unless the pool is adaptive. A call that hung beside quick answers is
//!    not counted.
//! 3. Five failures in a row, or five pauses, hold the pool. It probes with one task at a time,
//!    and does not wait for a probe that has run for a minute.
//! 4. A probe that is answered ends the hold. The limit starts at 1, and each answer adds one.
//! 5. If failures go on at a quarter of the limit, or between probes that succeed, load is not
//!    their cause: the limit is lifted, and rules 2 and 3 wait for four times as many.
//! 6. A task that is refused, or fails, again and again while others succeed is no sign of an
//!    outage, and spends its attempts.

use std::time::{Duration, Instant};

use super::call::{Call, Signal};
use super::capacity::Capacity;
use super::excuses::Excuses;

/// The bad calls that rules 2 and 3 wait for, and the most that rule 5 makes of that.
pub const THRESHOLD: usize = 5;
const MAX_THRESHOLD: usize = 80;
/// Rule 2 counts failures until this many calls have been answered.
const WINDOW: usize = 20;
/// This many answers in a row show that failures have stopped.
const CLEAN_STREAK: usize = 100;
/// A call that fails after so many times as long as an answer takes has hung.
const HUNG: u32 = 20;
/// The least time for which rule 5 raises the threshold.
const TOLERANCE: Duration = Duration::from_secs(30);

/// The pause of rule 1 doubles with each refusal and halves with each answer, within these.
const MIN_PAUSE: Duration = Duration::from_millis(20);
const MAX_PAUSE: Duration = Duration::from_secs(2);
/// The pause after a refusal that rule 6 blames on the task.
const BAD_TASK_PAUSE: Duration = Duration::from_millis(100);
/// For this long after a refusal, the limit grows by one a round instead of doubling.
const CAUTION: Duration = Duration::from_secs(1);

/// The milliseconds from one failed probe to the next; the last repeats. With `retries = 0` each
/// costs a task, and these make 66 in the first hour.
const PROBE_GAPS: [u64; 8] = [250, 1000, 2000, 4000, 8000, 16_000, 32_000, 59_000];
/// The longest gap where a probe costs no task.
pub const MAX_FREE_GAP: Duration = Duration::from_secs(5);
/// How long a probe runs before another starts beside it. With no `timeout`, one may never end.
pub const PROBE_PATIENCE: Duration = Duration::from_secs(60);

/// A halved limit stays for the first of these, and four times as long after each relapse.
const MIN_STAY: Duration = Duration::from_secs(1);
const MAX_STAY: Duration = Duration::from_secs(60);
/// Trouble that comes this soon after the last is a relapse.
const RELAPSE: Duration = Duration::from_secs(120);

/// The pause between tries of a command that cannot be started.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// The time from a call that failed to the next probe, after so many probes have failed.
pub fn probe_gap(failed_probes: usize, call: &Call) -> Duration {
    let gap = Duration::from_millis(PROBE_GAPS[failed_probes.min(PROBE_GAPS.len() - 1)]);
    if call.repeatable { gap.min(MAX_FREE_GAP) } else { gap }
}

/// What the pool may do.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Limits {
    pub cap: Option<usize>,
    pub paused_until: Option<Instant>,
    /// How far along the untried tasks the next is taken, from 0 to 1, if not the backlog's head.
    pub probe_at: Option<f64>,
    /// The cap leaves room for just one probe.
    pub is_probing: bool,
}

#[derive(Default)]
pub struct Policy {
    cap: Option<usize>,
    /// The calls that have run since before the last hold ended. They may hang, so `cap` leaves them
    /// out, and no other call takes the place of one that ends.
    outlasting: usize,
    hold: Option<Hold>,
    ceiling: Option<Ceiling>,
    /// The end of a pause that the rules chose, and of one that was asked for.
    resume_at: Option<Instant>,
    asked_until: Option<Instant>,
    stall: Option<Stall>,
    excuses: Excuses,
    capacity: Capacity,

    /// The pause of rule 1, and how many have come in a row.
    pause: Duration,
    pauses: usize,
    /// Or the end of the pause that it asked for.
    last_refusal: Option<Instant>,
    /// The answers since the limit last grew cautiously.
    credit: usize,

    /// The tasks that have failed since the last answer. One task's retries are no outage.
    failed_in_a_row: Vec<u64>,
    answered_in_a_row: usize,
    /// When the call that was last answered began, and how long it took.
    last_answer: Option<(Instant, Duration)>,
    /// Rule 2's count, of the calls that began since `window_began`.
    failures: usize,
    answers: usize,
    window_began: Option<Instant>,
    /// How often rule 5 has raised the threshold, and when it last did.
    false_alarms: u32,
    last_false_alarm: Option<Instant>,

    last_trouble: Option<Instant>,
    stay: Duration,
    /// Whether no call has been answered since the probe that ended the last hold.
    only_probe_answered: bool,
    recovered_at: Option<Instant>,
    /// Where in the backlog the last probe came from, and whether tasks are still taken there.
    probe_at: Option<f64>,
    keep_place: bool,
    probes_placed: u32,

    /// Whether the downstream has ever replied, and the last tasks that were failed until it had.
    has_replied: bool,
    unsent: Vec<u64>,
}

struct Hold {
    since: Instant,
    /// The calls that were running when it began.
    width: usize,
    /// Those of them that have yet to end. A probe does not wait for them.
    older: usize,
    /// The probes that have run for too long to be waited for, and any calls beside them. It holds
    /// until the next call ends.
    overdue: usize,
    by_failures: bool,
    failed_probes: usize,
}

impl Hold {
    /// The calls that a probe may run beside.
    fn not_awaited(&self) -> usize {
        self.older.max(self.overdue)
    }
}

/// The time for which no call has ended.
struct Stall {
    since: Instant,
    patience: Duration,
    workers: usize,
    /// In a hold, the calls that were left running as it began.
    running: usize,
}

/// A limit that holds for a while, since a higher one brought failures.
#[derive(Clone, Copy)]
struct Ceiling {
    limit: usize,
    since: Instant,
    /// The halvings in a row that came although many calls were answered.
    mild_cuts: u32,
}

impl Policy {
    /// Takes in a call, and says whether its task goes back to the queue at no cost.
    pub fn settle(&mut self, call: &Call, now: Instant) -> bool {
        self.has_replied |=
            matches!(call.signal, Signal::Answered | Signal::Refused(_) | Signal::Failed);
        let (workers, running) = (call.workers, call.running.saturating_sub(1));
        self.stall = Some(Stall { since: now, patience: MIN_STAY, workers, running });
        self.ended(call.began);
        if let Some(hold) = &mut self.hold {
            hold.overdue = 0;
            // A call may have ended just as it was counted.
            hold.older = hold.older.min(running);
        }
        if self.cap.is_none() {
            self.outlasting = 0;
        }
        if call.signal != Signal::Answered {
            self.outlasting = self.outlasting.min(running);
        }
        match call.signal {
            Signal::Answered => {
                self.answered(call, now);
                false
            }
            Signal::Failed if call.repeatable && self.excuses.blame_failure(call.task, now) => {
                false
            }
            Signal::Failed => {
                self.failed(call, now);
                self.hold.is_some()
                    && call.repeatable
                    && self.excuses.excuse_failure(call.task, now)
            }
            Signal::Refused(pause) => {
                if let Some(pause) = pause {
                    let others = running - self.outlasting;
                    self.capacity.refused(others, self.cap.unwrap_or(workers), pause, now);
                    self.ask_pause(pause, now);
                }
                self.not_taken(call, now);
                self.excuses.excuse_refusal(call.task, now)
            }
            Signal::Unreachable | Signal::Unstartable if self.looks_misconfigured(call) => false,
            Signal::Unreachable => {
                self.not_taken(call, now);
                true
            }
            // A start fails at once, so it needs no probe, which a long task would drag out.
            Signal::Unstartable => {
                self.ask_pause(RESTART_PAUSE, now);
                true
            }
            Signal::Starved(pause) => {
                self.ask_pause(pause, now);
                true
            }
        }
    }

    /// Takes away the room that was left for a call that was not waited for. It began, or was last
    /// settled, at `since`. [`settle`](Self::settle) includes this.
    pub fn ended(&mut self, since: Instant) {
        if let Some(hold) = &mut self.hold {
            hold.older = hold.older.saturating_sub(usize::from(since < hold.since));
            hold.overdue = hold.overdue.saturating_sub(1);
        }
        if Some(since) < self.recovered_at {
            self.outlasting = self.outlasting.saturating_sub(1);
        }
    }

    /// Adds one to a limit under which no call ends, so that a few long tasks cannot keep the others
    /// waiting. The wait for the next step doubles.
    pub fn tick(&mut self, now: Instant) {
        let is_paused = self.limits().paused_until.is_some_and(|until| until > now);
        let is_resting = self.ceiling.is_some() || self.capacity.ceiling(now).is_some();
        let Some(stall) = &mut self.stall else { return };
        if is_paused {
            stall.since = now;
        } else if let Some(hold) = &mut self.hold {
            let patience = stall.patience.max(PROBE_PATIENCE);
            if now - stall.since >= patience {
                (stall.since, stall.patience) = (now, 2 * patience);
                hold.overdue = (hold.not_awaited() + 1).max(stall.running);
            }
        } else if let Some(cap) = self.cap
            && now - stall.since >= if is_resting { MAX_STAY } else { stall.patience }
        {
            (stall.since, stall.patience) = (now, (2 * stall.patience).min(MAX_STAY));
            self.cap = Some(cap + 1).filter(|cap| *cap < stall.workers);
            self.ceiling.take_if(|_| self.cap.is_none());
        }
    }

    /// Makes a hold's next probe due, beside the calls that are `running`.
    pub fn probe_now(&mut self, running: usize) {
        if let Some(hold) = &mut self.hold {
            (hold.overdue, self.resume_at) = (running, None);
        }
    }

    /// The same for a handler that was restarted, which also ends a pause that was asked for.
    pub fn restarted(&mut self, running: usize) {
        self.asked_until = None;
        self.probe_now(running);
    }

    /// Takes in that the `health` address has come back, which makes the next probe due.
    pub fn health_returned(&mut self) {
        // No call has ended for a while only because none was allowed to start.
        self.probe_now(0);
    }

    pub fn limits(&self) -> Limits {
        let probe_at = self.probe_at.filter(|_| self.hold.is_some() || self.keep_place);
        let cap = self.hold.as_ref().map(|hold| hold.not_awaited() + 1);
        let cap = cap.or(self.cap.map(|cap| cap + self.outlasting));
        let paused_until = self.resume_at.max(self.asked_until);
        Limits { cap, paused_until, probe_at, is_probing: self.is_probing() }
    }

    /// How much longer the limit stays at its ceiling, if it is there.
    pub fn rest_left(&self, now: Instant) -> Option<Duration> {
        let cap = self.cap.filter(|_| self.hold.is_none())?;
        self.ceilings(now).filter(|(limit, _)| cap >= *limit).map(|(_, end)| end - now).max()
    }

    /// The limits that are not to be passed for now, each with the time at which that ends.
    fn ceilings(&self, now: Instant) -> impl Iterator<Item = (usize, Instant)> {
        let halved = self.ceiling.map(|ceiling| (ceiling.limit, self.end_of(&ceiling)));
        halved.filter(|(_, end)| now < *end).into_iter().chain(self.capacity.ceiling(now))
    }

    fn end_of(&self, ceiling: &Ceiling) -> Instant {
        ceiling.since + self.last_answer.map_or(self.stay, |(_, took)| self.stay.max(5 * took))
    }

    /// Whether the pool is held by rule 3.
    pub fn is_probing(&self) -> bool {
        self.hold.is_some()
    }

    /// Whether a pause that was asked for still lasts.
    pub fn is_asked_to_pause(&self, now: Instant) -> bool {
        self.asked_until.is_some_and(|until| until > now)
    }

    /// Whoever tries a wrong address or program with a single task should get an error, so the
    /// first four such tasks spend their attempts.
    fn looks_misconfigured(&mut self, call: &Call) -> bool {
        if self.has_replied || !call.alone || self.hold.is_some() {
            return false;
        }
        if !self.unsent.contains(&call.task) && self.unsent.len() < THRESHOLD - 1 {
            self.unsent.push(call.task);
        }
        self.unsent.contains(&call.task)
    }

    fn ask_pause(&mut self, pause: Duration, now: Instant) {
        self.asked_until = self.asked_until.max(Some(now + pause.max(MIN_PAUSE)));
    }

    fn answered(&mut self, call: &Call, now: Instant) {
        self.excuses.answered(call.task, call.began, now);
        self.last_answer = Some((call.began, now - call.began));
        // A call from before the hold says nothing about the downstream as it is now.
        if self.hold.as_ref().is_some_and(|hold| call.began < hold.since) {
            return;
        }
        (self.pause, self.pauses) = (self.pause / 2, 0);
        self.failed_in_a_row.clear();
        if let Some(hold) = self.hold.take() {
            return self.recover(&hold, call, now);
        }
        self.only_probe_answered = false;
        self.answered_in_a_row += 1;
        self.answers += usize::from(Some(call.began) >= self.window_began);
        let clean = self.answered_in_a_row >= CLEAN_STREAK;
        self.keep_place &= !clean;
        if clean && self.last_false_alarm.is_some_and(|last| now - last >= TOLERANCE) {
            self.false_alarms = 0;
        }
        // Under a ceiling, the question is whether failures have stopped altogether.
        if clean || self.answers >= WINDOW && self.ceiling.is_none() {
            (self.failures, self.answers) = (0, 0);
        }
        self.grow(call, now);
    }

    /// Rule 4.
    fn grow(&mut self, call: &Call, now: Instant) {
        // The calls that end in a pause are those that the downstream had room for, and no more.
        let Some(cap) = self.cap.filter(|_| !self.is_asked_to_pause(now)) else { return };
        let took = now - call.began;
        self.ceiling = self.ceiling.filter(|ceiling| now < self.end_of(ceiling));
        let cautious = self.last_refusal.is_some_and(|at| now - at < CAUTION.max(2 * took));
        self.credit += 1;
        if (call.adaptive || self.ceilings(now).all(|(limit, _)| cap < limit))
            && (!cautious || self.credit >= cap.max(10))
        {
            (self.cap, self.credit) = (Some(cap + 1), 0);
        }
        if self.cap >= Some(call.workers) {
            (self.cap, self.ceiling) = (None, None);
        }
    }

    /// Rule 1.
    fn not_taken(&mut self, call: &Call, now: Instant) {
        self.last_refusal = self.asked_until.max(Some(now));
        if std::mem::take(&mut self.answered_in_a_row) > 0 && self.keep_place {
            // As the backlog shrinks, one share of it moves up into the bad tasks ahead.
            self.probe_at = self.probe_at.map(|place| place + 0.03).filter(|place| *place < 1.0);
        }
        let others = call.running.saturating_sub(1 + self.outlasting);
        self.cap = Some(self.cap.map_or(others, |cap| cap.min(others)).max(1));
        let is_probe = self.hold.as_ref().is_some_and(|hold| call.began >= hold.since);
        let is_outlasting = Some(call.began) < self.recovered_at && self.outlasting > 0;
        if !is_probe && (others > 0 || is_outlasting || self.hold.is_some()) {
            return;
        }
        let is_refusal = matches!(call.signal, Signal::Refused(_));
        if !is_probe && is_refusal && self.excuses.is_singled_out(call.task) {
            // Tasks that have not been tried go first.
            (self.probe_at, self.keep_place) = (Some(0.0), true);
            self.resume_at = Some(now + BAD_TASK_PAUSE);
            return;
        }
        self.pause = (self.pause * 2).clamp(MIN_PAUSE, MAX_PAUSE);
        self.resume_at = Some(now + self.pause);
        self.pauses += 1;
        if is_probe {
            self.move_probe(self.probe_at != Some(1.0));
        } else if self.pauses >= THRESHOLD {
            self.begin_hold(call, false, now);
        }
    }

    /// Rules 2 and 3.
    fn failed(&mut self, call: &Call, now: Instant) {
        if let Some(hold) = &mut self.hold {
            // A task that got its worker just before the hold may make its call just after. That
            // is no probe, since none starts until the pause is over.
            if call.began >= hold.since && Some(call.began) >= self.resume_at {
                hold.failed_probes += 1;
                self.resume_at = Some(call.began + probe_gap(hold.failed_probes, call));
                let newest = hold.failed_probes % if call.repeatable { 2 } else { 4 } == 0;
                self.move_probe(newest);
            }
            return;
        }
        if Some(call.began) < self.recovered_at || self.failed_in_a_row.contains(&call.task) {
            return;
        }
        (self.answered_in_a_row, self.keep_place) = (0, false);
        // A call that hung while a later one was answered quickly did not suffer from load. If such
        // calls fill the limit, only they can end, so that five in a row are no outage either.
        let hung_alone = self
            .last_answer
            .is_some_and(|(began, took)| began > call.began && now - call.began > HUNG * took);
        let leaves_no_room =
            call.adaptive || self.cap.is_some_and(|cap| call.running > cap + self.outlasting);
        if !hung_alone || !leaves_no_room {
            self.failed_in_a_row.push(call.task);
        }
        self.failures += usize::from(!hung_alone && Some(call.began) >= self.window_began);
        if self.failed_in_a_row.len() >= self.threshold() {
            self.resume_at = Some(now + Duration::from_millis(PROBE_GAPS[0]));
            self.begin_hold(call, true, now);
        } else if self.failures >= self.threshold() {
            let mild = self.failures <= 2 * self.answers;
            let mild_cuts = if mild { self.ceiling.map_or(0, |old| old.mild_cuts) + 1 } else { 0 };
            if mild_cuts > 2 || self.cap == Some(1) {
                self.false_alarm(now);
            } else {
                self.halve(self.width(call), mild_cuts, now);
                if !call.adaptive {
                    self.cap = self.ceiling.map(|ceiling| ceiling.limit);
                }
            }
        }
    }

    fn threshold(&self) -> usize {
        (THRESHOLD << (2 * self.false_alarms)).min(MAX_THRESHOLD)
    }

    fn width(&self, call: &Call) -> usize {
        // A call from before the limit was lowered met the load that there was then.
        let cap = self.cap.filter(|_| Some(call.began) >= self.window_began);
        cap.map_or(call.running, |cap| cap.min(call.running))
    }

    fn is_relapse(&self, now: Instant) -> bool {
        self.last_trouble.is_some_and(|last| now - last < RELAPSE)
    }

    fn halve(&mut self, width: usize, mild_cuts: u32, now: Instant) {
        let stay = if self.is_relapse(now) { 4 * self.stay } else { MIN_STAY };
        (self.stay, self.last_trouble) = (stay.clamp(MIN_STAY, MAX_STAY), Some(now));
        self.ceiling = Some(Ceiling { limit: (width / 2).max(1), since: now, mild_cuts });
        self.begin_window(now);
    }

    /// Rule 5.
    fn false_alarm(&mut self, now: Instant) {
        self.false_alarms += u32::from(self.threshold() < MAX_THRESHOLD);
        self.last_false_alarm = Some(now);
        (self.ceiling, self.last_trouble) = (None, None);
        self.begin_window(now);
    }

    fn begin_window(&mut self, now: Instant) {
        (self.failures, self.answers, self.window_began) = (0, 0, Some(now));
    }

    fn begin_hold(&mut self, call: &Call, by_failures: bool, now: Instant) {
        let width = self.width(call);
        let older = call.running.saturating_sub(1);
        self.hold =
            Some(Hold { since: now, width, older, overdue: 0, by_failures, failed_probes: 0 });
        // The head of the backlog may be a run of bad tasks, so probes come from elsewhere: from
        // where the last one was answered if the head is still bad, and otherwise the newest.
        if !self.only_probe_answered {
            self.move_probe(by_failures);
        }
    }

    /// Steps of the golden ratio spread any number of probes evenly.
    fn move_probe(&mut self, newest: bool) {
        self.probes_placed = self.probes_placed.wrapping_add(u32::from(!newest));
        let spread = (f64::from(self.probes_placed) * 0.618_034).fract();
        self.probe_at = Some(if newest { 1.0 } else { spread });
    }

    /// Rule 4, as a probe is answered.
    fn recover(&mut self, hold: &Hold, call: &Call, now: Instant) {
        let head_is_bad = std::mem::replace(&mut self.only_probe_answered, true);
        (self.cap, self.resume_at, self.recovered_at) = (Some(1), None, Some(now));
        self.outlasting = call.running.saturating_sub(1);
        self.begin_window(now);
        if hold.failed_probes > 1 {
            self.false_alarms = 0;
        }
        if !hold.by_failures {
            // Refused tasks stay in the backlog, so the only way past them is round them.
            self.keep_place = head_is_bad;
        } else if head_is_bad && hold.failed_probes == 0 {
            self.false_alarm(now);
            // Tasks that all fail bring no answers to raise the limit.
            self.cap = None;
        } else if hold.width > 1 && self.is_relapse(hold.since) {
            self.last_trouble = Some(now);
            let mild_cuts = self.ceiling.filter(|_| hold.failed_probes <= 1);
            self.halve(hold.width, mild_cuts.map_or(0, |old| old.mild_cuts), now);
        } else {
            (self.ceiling, self.stay, self.last_trouble) = (None, MIN_STAY, Some(now));
        }
    }
}
