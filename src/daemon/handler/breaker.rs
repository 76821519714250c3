//! Decides what an attempt's outcome means for its task and for its pool.
//!
//! A run of failures is an outage: the pool is held, and probes with one task at a time. A task
//! that was never handed over goes back to the queue at no cost, so that the backlog survives. One
//! that was may have had its effect, so it is pardoned only if the pool has `retries`. And a few bad
//! tasks look just like an outage, so it is pardoned only a few times, and then it spends them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::{Config, Pool, Verdict};

use super::{Outcome, lock};

/// Failures in a row that make an outage.
const RUN: u32 = 5;

/// The pause between probes is a tenth of the outage's age, within these.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// The pause between tries of a command that cannot be started.
const RESTART_PAUSE: Duration = Duration::from_millis(500);

/// What a task may be pardoned in all, and the price of each kind of failure: 3 probes that the
/// downstream failed on, or 99 replies with `Retry-After`.
const PARDON: u32 = 99;
const PROBE_PRICE: u32 = 33;
const HOLD_PRICE: u32 = 1;

/// Tasks whose pardons are remembered. So many failing at once are not bad tasks.
const MAX_PARDONED: usize = 16 * 1024;

/// The shortest time between two log lines about holds that keep recurring.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

/// One pool's view of its downstream. It outlives generations, and owns the pool's hold and cap.
#[derive(Default)]
pub struct Breaker(Mutex<State>);

impl Breaker {
    /// Gives the verdict on an attempt of task `id`, and holds or releases the pool to match.
    pub fn settle(&self, pool: &Pool, id: &str, outcome: &Outcome) -> Verdict {
        let mut state = lock(&self.0);
        if *outcome == Outcome::Succeeded && state.is_calm() {
            return Verdict::Succeeded;
        }
        let (now, before) = (Instant::now(), state.limits());
        let elsewhere = state.backlog_elsewhere;
        let alone = || {
            let stats = pool.stats();
            !elsewhere && stats.queued + stats.scheduled == 0 && stats.running <= 1
        };
        let verdict = state.settle(id, outcome, &pool.config(), now, alone);
        state.apply(pool, before, now);
        verdict
    }

    /// Says whether tasks wait in a shared backlog, where the pool cannot see them.
    pub fn set_backlog_elsewhere(&self, waiting: bool) {
        lock(&self.0).backlog_elsewhere = waiting;
    }

    /// Why the pool is held or probing, if it is.
    pub fn reason(&self) -> Option<String> {
        lock(&self.0).reason(Instant::now())
    }

    /// Forgets what was learnt about a handler that has been replaced.
    pub fn reset(&self, pool: &Pool) {
        let mut state = lock(&self.0);
        let before = state.limits();
        *state = State { stopped: state.stopped, ..State::default() };
        state.apply(pool, before, Instant::now());
    }
}

#[derive(Default)]
struct State {
    /// Failures since the downstream last showed that it works.
    run: u32,
    outage: Option<Outage>,
    /// A pause that was asked for, and why. Unlike an outage, a success does not end it.
    pause: Option<(Instant, String)>,
    pardoned: HashMap<String, Pardons>,
    /// The last task that could not be handed over.
    last_unsent: String,
    logged: Option<Instant>,
    stopped: bool,
    backlog_elsewhere: bool,
}

/// What one task has been let off.
#[derive(Default)]
struct Pardons {
    /// How much of [`PARDON`].
    used: u32,
    /// When it first could not be handed over. Noted only under a `queue_timeout`.
    unsent_since: Option<Instant>,
}

struct Outage {
    since: Instant,
    next_probe: Instant,
    cause: String,
}

/// What the pool is told.
#[derive(PartialEq, Clone, Copy)]
struct Limits {
    held_until: Option<Instant>,
    probing: bool,
}

impl State {
    fn is_calm(&self) -> bool {
        self.run == 0 && self.pause.is_none() && self.pardoned.is_empty()
    }

    /// `alone` says whether the task is the only one that the pool has.
    fn settle(
        &mut self,
        id: &str,
        outcome: &Outcome,
        config: &Config,
        now: Instant,
        alone: impl Fn() -> bool,
    ) -> Verdict {
        self.pause.take_if(|(until, _)| *until <= now);
        let mut answered = |verdict| {
            (self.run, self.outage) = (0, None);
            self.pardoned.remove(id);
            verdict
        };
        let pardoned = match outcome {
            Outcome::Succeeded => return answered(Verdict::Succeeded),
            Outcome::Fatal(_) => return answered(Verdict::Failed),
            Outcome::Retry(_) => return answered(Verdict::Retry),
            Outcome::Stopped => false,
            Outcome::Unstarted | Outcome::Retired => true,
            Outcome::Starved(pause, cause) => {
                self.pause_for(*pause, now, cause.clone());
                true
            }
            Outcome::Hold(pause, cause) => {
                let pardoned = self.pardon(id, HOLD_PRICE);
                self.pause_for(*pause, now, format!("{cause} with Retry-After"));
                pardoned
            }
            // A start fails at once, so it needs no probe, which a long task would drag out.
            Outcome::Unstartable(cause) => {
                let alone = alone();
                if self.count_unsent(id, alone) {
                    self.pause_for(RESTART_PAUSE, now, cause.clone());
                }
                !alone || self.run >= RUN
            }
            Outcome::Unreachable(cause) => {
                let alone = alone();
                if self.count_unsent(id, alone) {
                    self.probe_later(cause, now);
                }
                !alone || self.run >= RUN
            }
            // With no backlog to protect, a task's own retries and backoff are enough.
            Outcome::Unavailable(_) if alone() => {
                (self.run, self.outage) = (0, None);
                false
            }
            Outcome::Unavailable(cause) => {
                if self.count() {
                    self.probe_later(cause, now);
                }
                self.outage.is_some() && config.retries > 0 && self.pardon(id, PROBE_PRICE)
            }
        };
        let unsent = matches!(
            outcome,
            Outcome::Unreachable(_) | Outcome::Unstartable(_) | Outcome::Starved(..)
        );
        let put_back = pardoned && unsent;
        if !put_back && let Some(pardons) = self.pardoned.get_mut(id) {
            pardons.unsent_since = None;
        }
        match config.queue_timeout {
            // Each return to the queue restarts the pool's own clock.
            Some(limit) if put_back && self.unsent_for(id, now) >= limit => {
                self.pardoned.remove(id);
                Verdict::Failed
            }
            _ if pardoned => Verdict::Requeue,
            _ => Verdict::Retry,
        }
    }

    /// Counts a failure, and says whether it is part of an outage.
    fn count(&mut self) -> bool {
        self.run = self.run.saturating_add(1);
        self.run >= RUN
    }

    /// The same for a task that was not handed over. One that is alone counts once, so that it
    /// spends its retries, and whoever tries a wrong address gets an answer.
    fn count_unsent(&mut self, id: &str, alone: bool) -> bool {
        let again = self.last_unsent == id;
        id.clone_into(&mut self.last_unsent);
        !(alone && again && self.run < RUN) && self.count()
    }

    fn probe_later(&mut self, cause: &str, now: Instant) {
        let since = self.outage.as_ref().map_or(now, |outage| outage.since);
        let next_probe = now + ((now - since) / 10).clamp(MIN_PAUSE, MAX_PAUSE);
        self.outage = Some(Outage { since, next_probe, cause: cause.to_owned() });
    }

    fn pardons(&mut self, id: &str) -> &mut Pardons {
        if self.pardoned.len() >= MAX_PARDONED {
            self.pardoned = HashMap::new();
        }
        self.pardoned.entry(id.to_owned()).or_default()
    }

    fn pardon(&mut self, id: &str, price: u32) -> bool {
        let used = &mut self.pardons(id).used;
        *used = used.saturating_add(price);
        *used <= PARDON
    }

    fn unsent_for(&mut self, id: &str, now: Instant) -> Duration {
        now - *self.pardons(id).unsent_since.get_or_insert(now)
    }

    fn pause_for(&mut self, pause: Duration, now: Instant, cause: String) {
        let until = now + pause.max(MIN_PAUSE);
        if self.pause.as_ref().is_none_or(|(earlier, _)| *earlier < until) {
            self.pause = Some((until, cause));
        }
    }

    fn limits(&self) -> Limits {
        let pause = self.pause.as_ref().map(|(until, _)| *until);
        let probe = self.outage.as_ref().map(|outage| outage.next_probe);
        Limits { held_until: pause.max(probe), probing: probe.is_some() }
    }

    fn reason(&self, now: Instant) -> Option<String> {
        match (&self.pause, &self.outage) {
            (Some((until, cause)), _) if *until > now => Some(cause.clone()),
            (_, Some(Outage { cause, .. })) => Some(format!(
                "{cause}; probing with one task at a time after {} failures",
                self.run
            )),
            _ => None,
        }
    }

    fn apply(&mut self, pool: &Pool, before: Limits, now: Instant) {
        let (limits, name) = (self.limits(), pool.name());
        if limits.held_until != before.held_until {
            pool.hold(limits.held_until.map_or(Duration::ZERO, |until| until - now));
        }
        if limits.probing != before.probing && !self.stopped {
            pool.cap(limits.probing.then_some(1));
        }

        let quiet = self.logged.is_none_or(|logged| now - logged > LOG_INTERVAL);
        if before.probing && !limits.probing {
            tracing::info!(pool = name, "{name}: no longer held");
        } else if (limits.probing && !before.probing || limits != before && quiet)
            && let Some(reason) = self.reason(now)
        {
            tracing::warn!(pool = name, "{name}: held: {reason}");
            self.logged = Some(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Works through `tasks` tasks on one worker, in simulated time, with 3 retries and no backoff.
    /// Returns the tasks that failed and the time taken.
    fn simulate(tasks: u32, downstream: impl Fn(u32, Duration) -> Outcome) -> (Vec<u32>, Duration) {
        let (mut state, mut failed) = (State::default(), Vec::new());
        let mut queue: VecDeque<_> = (0..tasks).map(|task| (task, 0)).collect();
        let (config, start) = (Config::new(1).retries(3), Instant::now());
        let mut now = start;
        while let Some((task, retries)) = queue.pop_front() {
            now = now.max(state.limits().held_until.unwrap_or(now));
            assert!(now - start < 48 * HOUR, "the pool is held for good");
            let outcome = downstream(task, now - start);
            match state.settle(&task.to_string(), &outcome, &config, now, || queue.is_empty()) {
                Verdict::Succeeded => {}
                Verdict::Requeue => queue.push_back((task, retries)),
                Verdict::Retry if retries < 3 => queue.push_back((task, retries + 1)),
                _ => failed.push(task),
            }
        }
        assert!(!state.limits().probing, "an empty pool is still probing");
        (failed, now - start)
    }

    fn fails_if(condition: bool, failure: fn(String) -> Outcome) -> Outcome {
        if condition { failure("failure".into()) } else { Outcome::Succeeded }
    }

    #[test]
    fn a_backlog_survives_an_outage_of_a_day() {
        for (tasks, failure) in
            [(10_000, Outcome::Unavailable as fn(_) -> _), (3, Outcome::Unreachable)]
        {
            let (failed, took) = simulate(tasks, |_, time| fails_if(time < 24 * HOUR, failure));
            assert!(failed.is_empty(), "{failed:?}");
            assert!(took <= 24 * HOUR + MAX_PAUSE);
        }
    }

    #[test]
    fn a_lone_task_spends_its_retries_and_holds_nothing() {
        for failure in [Outcome::Unavailable, Outcome::Unreachable, Outcome::Unstartable] {
            assert_eq!(simulate(1, |_, _| fails_if(true, failure)), (vec![0], Duration::ZERO));
        }
    }

    #[test]
    fn bad_tasks_fail_and_the_rest_go_on() {
        let (mut failed, took) = simulate(100, |task, _| fails_if(task < 8, Outcome::Unavailable));
        failed.sort_unstable();
        assert_eq!(failed, [0, 1, 2, 3, 4, 5, 6, 7]);
        assert!(took < Duration::from_secs(30), "{took:?}");
    }

    #[test]
    fn retry_after_costs_no_retry_until_one_task_draws_it_without_end() {
        let second = Duration::from_secs(1);
        let busy = |_: String| Outcome::Hold(Duration::from_secs(1), "busy".into());
        assert_eq!(
            simulate(1, |_, time| fails_if(time < 60 * second, busy)),
            (vec![], 60 * second)
        );
        assert_eq!(simulate(1, |_, _| fails_if(true, busy)).0, [0]);
    }

    #[test]
    fn neither_a_success_nor_a_shorter_pause_cuts_a_pause_short() {
        let (mut state, now) = (State::default(), Instant::now());
        let hold = |pause| Outcome::Hold(pause, "busy".into());
        for outcome in [hold(HOUR), hold(Duration::ZERO), Outcome::Succeeded] {
            state.settle("1", &outcome, &Config::new(1), now, || false);
            assert_eq!(state.limits().held_until, Some(now + HOUR));
        }
        assert_eq!(state.reason(now).unwrap(), "busy with Retry-After");
        assert_eq!(state.reason(now + HOUR), None);
    }
}
