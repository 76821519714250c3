//! The rules for failures and timeouts under `hold_by = "key"`. They do no I/O, and are told the
//! time.
//!
//! A key whose tasks fail in a row is held and probed, as a pool would be. The pool's rules hear of
//! failures only while several keys have them. docs/keys.md states the rules.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use super::call::Call;
use super::excuses::{Excuses, SharedRoom};
use super::key_policy::MAX_KEYS;
use super::policy::{THRESHOLD, probe_gap};

/// Failures of several keys that lie this close together are the pool's.
const TOGETHER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct KeyFailures {
    failing: HashMap<Box<str>, FailingKey>,
    /// The last few keys to fail while they were not held, and when, the latest last.
    latest: VecDeque<(Box<str>, Instant)>,
    room: SharedRoom,
}

#[derive(Default)]
struct FailingKey {
    /// The tasks that have failed since its last answer. One task's retries are no outage.
    in_a_row: Vec<u64>,
    hold: Option<Hold>,
    /// Calls that began before its last hold began, was renewed or ended say nothing new.
    changed_at: Option<Instant>,
    excuses: Excuses,
}

struct Hold {
    cause: String,
    failed_probes: usize,
}

/// What follows from one failure.
#[derive(Debug, Default, PartialEq)]
pub struct Ruling {
    /// The key is held, and may probe after this long.
    pub probe_after: Option<Duration>,
    /// It was not held before.
    pub is_news: bool,
    /// The task goes back to the queue at no cost.
    pub excused: bool,
}

impl KeyFailures {
    pub fn failed(&mut self, key: &str, call: &Call, cause: &str, now: Instant) -> Ruling {
        if self.failing.len() >= MAX_KEYS && !self.failing.contains_key(key) {
            // A hold that is forgotten runs out by itself.
            self.failing = HashMap::new();
        }
        self.room.make(self.failing.values_mut().map(|state| &mut state.excuses));
        let (state, mut ruling) = (self.failing.entry(key.into()).or_default(), Ruling::default());
        let is_blamed = call.repeatable && state.excuses.blame_failure(call.task, now);
        let is_fresh = Some(call.began) >= state.changed_at;
        if let Some(hold) = state.hold.as_mut().filter(|_| is_fresh) {
            hold.failed_probes += usize::from(!is_blamed);
            let gap = probe_gap(hold.failed_probes, call);
            ruling.probe_after = Some(gap.saturating_sub(now - call.began));
        } else if is_fresh && !is_blamed && !state.in_a_row.contains(&call.task) {
            state.in_a_row.push(call.task);
            if state.in_a_row.len() >= THRESHOLD {
                state.hold = Some(Hold { cause: format!("{cause}; probing"), failed_probes: 0 });
                (ruling.probe_after, ruling.is_news) = (Some(probe_gap(0, call)), true);
            }
        }
        state.changed_at = ruling.probe_after.map(|_| now).or(state.changed_at);
        if state.hold.is_some() {
            ruling.excused =
                call.repeatable && !is_blamed && state.excuses.excuse_failure(call.task, now);
        } else {
            self.latest.retain(|(other, _)| **other != *key);
            self.latest.push_back((key.into(), now));
            self.latest.drain(..self.latest.len().saturating_sub(THRESHOLD));
        }
        ruling
    }

    /// Takes in a call that did not fail, and says whether that ends its key's hold.
    pub fn passed(&mut self, key: &str, call: &Call, is_answer: bool, now: Instant) -> bool {
        let Some(state) = self.failing.get_mut(key) else { return false };
        if is_answer {
            state.excuses.answered(call.task, call.began, now);
        }
        if Some(call.began) < state.changed_at {
            return false;
        }
        state.in_a_row.clear();
        state.hold.take().inspect(|_| state.changed_at = Some(now)).is_some()
    }

    /// Whether a failure of this key says something of the downstream as a whole.
    pub fn concerns_pool(&self, key: &str, now: Instant) -> bool {
        let others = self.latest.iter().filter(|(it, at)| **it != *key && now - *at < TOGETHER);
        others.count() + 1 >= THRESHOLD && self.cause(key).is_none()
    }

    /// Forgets the failures of the keys that are not held.
    pub fn only_held(mut self) -> Self {
        self.failing.retain(|_, state| state.hold.is_some());
        self.latest.clear();
        self
    }

    pub fn held_keys(&self) -> impl Iterator<Item = &str> {
        self.failing.iter().filter(|(_, state)| state.hold.is_some()).map(|(key, _)| &**key)
    }

    /// Why this key is held, if it is.
    pub fn cause(&self, key: &str) -> Option<&str> {
        Some(&self.failing.get(key)?.hold.as_ref()?.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::handler::downstream::call::Signal;

    /// A call of a task with no retries, which takes no time.
    fn call(task: u64, began: Instant) -> Call {
        let (signal, workers, running) = (Signal::Failed, 8, 1);
        Call {
            task,
            began,
            signal,
            workers,
            running,
            repeatable: false,
            alone: false,
            adaptive: false,
        }
    }

    #[test]
    fn a_key_that_always_fails_is_probed_ever_more_seldom_until_it_is_answered() {
        let (mut keys, start) = (KeyFailures::default(), Instant::now());
        let at = |step| start + Duration::from_millis(step);
        let mut fail = |task, began| keys.failed("a", &call(task, at(began)), "500", at(task));
        let pauses = Vec::from_iter((0..8).map(|n| Some(fail(n, n).probe_after?.as_millis())));
        assert_eq!(pauses, [None, None, None, None, Some(250), Some(1000), Some(2000), Some(4000)]);
        assert_eq!(fail(8, 0), Ruling::default());
        assert!(!keys.concerns_pool("a", at(9)) && !keys.passed("a", &call(9, at(0)), true, at(9)));
        assert!(keys.passed("a", &call(10, at(10)), true, at(10)) && keys.cause("a").is_none());
    }

    #[test]
    fn failures_concern_the_pool_only_while_five_keys_have_them() {
        let (mut keys, now) = (KeyFailures::default(), Instant::now());
        let concerns = ["a", "b", "a", "c", "d", "e", "a"].map(|key| {
            keys.failed(key, &call(1, now), "500", now);
            keys.concerns_pool(key, now)
        });
        assert_eq!(concerns, [false, false, false, false, false, true, true]);
        assert!(!keys.concerns_pool("a", now + TOGETHER));
    }
}
