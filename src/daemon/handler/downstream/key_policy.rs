//! The rules for refusals under `hold_by = "key"`. They do no I/O, and are told the time.
//!
//! A refusal holds its key, and is no sign of an outage unless several keys in a row are newly
//! refused. docs/keys.md states the rules.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::call::Call;
use super::excuses::{Excuses, SharedRoom};
use super::policy::THRESHOLD;

/// A key's pause doubles with each round of refusals and halves with each answer, within these.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_secs(5);

/// The keys that are remembered. Forgetting one lifts no hold, since the pool keeps those.
pub const MAX_KEYS: usize = 16 * 1024;

#[derive(Default)]
pub struct KeyPolicy {
    refused: HashMap<Box<str>, RefusedKey>,
    newly_refused_in_a_row: usize,
    room: SharedRoom,
}

struct RefusedKey {
    cause: String,
    pause: Duration,
    /// When the pause last grew. Calls that began earlier belong to that round.
    paused_at: Instant,
    held_until: Instant,
    /// Among this key's tasks alone, since other keys' successes say nothing about them.
    excuses: Excuses,
}

/// What follows from one refusal.
#[derive(Debug, PartialEq)]
pub struct Ruling {
    pub hold: Duration,
    /// The task goes back to the queue at no cost.
    pub excused: bool,
    /// The pool's rules must hear of it.
    pub is_outage: bool,
    /// The key was not known to be refused.
    pub is_news: bool,
}

impl KeyPolicy {
    pub fn refused(
        &mut self,
        key: &str,
        call: &Call,
        (asked, cause): (Option<Duration>, String),
        now: Instant,
    ) -> Ruling {
        let is_news = !self.refused.contains_key(key);
        if is_news && self.refused.len() >= MAX_KEYS {
            self.refused = HashMap::new();
        }
        self.room.make(self.refused.values_mut().map(|state| &mut state.excuses));
        self.newly_refused_in_a_row += usize::from(is_news);
        let state = self.refused.entry(key.into()).or_insert_with(|| RefusedKey {
            cause: String::new(),
            pause: MIN_PAUSE,
            paused_at: now,
            held_until: now,
            excuses: Excuses::default(),
        });
        if call.began > state.paused_at {
            (state.pause, state.paused_at) = ((2 * state.pause).clamp(MIN_PAUSE, MAX_PAUSE), now);
        }
        let hold = asked.filter(|asked| !asked.is_zero()).unwrap_or(state.pause);
        if now + hold >= state.held_until {
            (state.held_until, state.cause) = (now + hold, cause);
        }
        Ruling {
            hold,
            excused: state.excuses.excuse_refusal(call.task, now),
            is_outage: self.newly_refused_in_a_row >= THRESHOLD,
            is_news,
        }
    }

    pub fn answered(&mut self, key: Option<&str>, call: &Call, now: Instant) {
        self.newly_refused_in_a_row = 0;
        let Some((key, state)) = key.and_then(|key| Some((key, self.refused.get_mut(key)?))) else {
            return;
        };
        state.excuses.answered(call.task, call.began, now);
        state.pause /= 2;
        if state.held_until <= now && !state.excuses.has_refused() {
            self.refused.remove(key);
        }
    }

    /// What is left of the hold that refusals have put on this key.
    pub fn hold_left(&self, key: &str, now: Instant) -> Duration {
        self.refused.get(key).map_or(Duration::ZERO, |state| state.held_until - now)
    }

    /// The keys whose holds have not run out.
    pub fn held_keys(&self, now: Instant) -> impl Iterator<Item = &str> {
        self.refused.iter().filter(move |(_, state)| state.held_until > now).map(|(key, _)| &**key)
    }

    /// Why this key was last held, if that hold has not run out.
    pub fn cause(&self, key: &str, now: Instant) -> Option<&str> {
        self.refused.get(key).filter(|state| state.held_until > now).map(|state| &*state.cause)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::daemon::handler::downstream::call::Signal;

    struct Calls(KeyPolicy, Instant);

    impl Calls {
        fn new() -> Self {
            Self(KeyPolicy::default(), Instant::now())
        }

        fn call(&mut self, task: u64) -> Call {
            self.1 += Duration::from_secs(1);
            let (began, signal) = (self.1, Signal::Answered);
            Call {
                task,
                began,
                signal,
                repeatable: false,
                workers: 8,
                running: 1,
                alone: false,
                adaptive: false,
            }
        }

        fn refuse(&mut self, key: &str, task: u64) -> Ruling {
            let call = self.call(task);
            self.0.refused(key, &call, (None, "429".into()), self.1)
        }

        fn answer(&mut self, key: &str, task: u64) {
            let call = self.call(task);
            self.0.answered(Some(key), &call, self.1);
        }
    }

    #[test]
    fn a_key_that_is_always_refused_backs_off_and_neither_fails_nor_makes_an_outage() {
        let mut calls = Calls::new();
        let holds = Vec::from_iter((0..100).map(|round| {
            calls.answer("good", 1000 + round);
            let ruling = calls.refuse("bad", 1);
            assert!(ruling.excused && !ruling.is_outage);
            ruling.hold.as_millis()
        }));
        assert_eq!(holds[..8], [100, 200, 400, 800, 1600, 3200, 5000, 5000]);
    }

    #[test]
    fn five_keys_in_a_row_make_an_outage_but_not_again_once_the_downstream_has_answered() {
        let mut calls = Calls::new();
        let round = |calls: &mut Calls| {
            ["a", "b", "c", "d", "e", "a"].map(|key| calls.refuse(key, 1).is_outage)
        };
        assert_eq!(round(&mut calls), [false, false, false, false, true, true]);
        calls.answer("good", 2);
        assert_eq!(round(&mut calls), [false; 6]);
    }

    #[test]
    fn a_task_that_is_refused_while_its_key_succeeds_spends_its_attempts() {
        let mut calls = Calls::new();
        let excused = (0..20).take_while(|round| {
            calls.answer("key", 1000 + round);
            calls.refuse("key", 1).excused
        });
        assert_eq!(excused.count(), 10);
    }

    #[test]
    fn the_tasks_that_all_keys_remember_together_are_bounded() {
        let mut calls = Calls::new();
        calls.refuse("first", 0);
        (1..20_000).for_each(|task| _ = calls.refuse(["a", "b"][task as usize % 2], task));
        assert!(!calls.0.refused["first"].excuses.has_refused());
    }

    #[test]
    fn a_key_is_forgotten_once_its_refused_tasks_are_answered() {
        let mut calls = Calls::new();
        calls.refuse("key", 1);
        calls.answer("key", 1);
        assert!(calls.0.refused.is_empty());
    }
}
