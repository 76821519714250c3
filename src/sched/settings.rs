//! What a pool may do: its limits and policies.

use std::collections::BTreeMap;
use std::time::Duration;

/// The class of a task that names none. Every pool has it.
pub const DEFAULT_CLASS: &str = "default";

/// A pool's settings. Each one can change while tasks run, with
/// [`Pool::reconfigure`](crate::Pool::reconfigure).
///
/// ```
/// use hotpool::{Config, Schedule, WhenFull};
///
/// let config = Config::new(8)
///     .queue(256)
///     .when_full(WhenFull::Reject)
///     .schedule(Schedule::Priority)
///     .class("urgent", 8);
/// assert_eq!(config.workers, 8);
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// Tasks that may run at once. With 0 the pool is paused, and still accepts.
    pub workers: usize,
    /// Starts no task, as with 0 workers, but keeps the size. Default false.
    pub paused: bool,
    /// Tasks that may wait for a worker. Default 1024; with 0 a task is accepted only as it starts.
    pub queue: usize,
    /// What a submit does when the queue is full. Default [`WhenFull::Block`].
    pub when_full: WhenFull,
    /// Which waiting task starts next. Default [`Schedule::Fifo`].
    pub schedule: Schedule,
    /// Each class's rank (higher first) or share of the workers. `default` is 1 unless listed.
    pub classes: BTreeMap<String, u32>,
    /// Under [`Schedule::Priority`], a task that has waited this long is overdue. Default 30 s.
    pub promote_after: Duration,
    /// Tasks with one key that may run at once. Default: no cap.
    pub per_key: Option<usize>,
    /// How often tasks may start, retries included. Default: no limit.
    pub rate: Option<Rate>,
    /// Starts that an idle pool may save up under `rate`. Default 1.
    pub burst: u32,
    /// The longest wait for room in the queue. Default: none.
    pub submit_timeout: Option<Duration>,
    /// The longest wait for a worker, after which a task expires. Default: none.
    pub queue_timeout: Option<Duration>,
    /// The longest attempt. Default: none.
    pub timeout: Option<Duration>,
    /// Further attempts after a failure, for tasks that can be tried again. Default 0.
    pub retries: u32,
    /// The wait before each retry. Default 1 s to 5 min.
    pub backoff: Backoff,
    /// Submitters that may wait for room, or run their own task, at once; one more is refused.
    /// Default 10,000.
    pub max_waiters: usize,
    /// Tasks that may be delayed, backing off or [beyond the queue](crate::TaskBuilder::beyond_queue)
    /// before new ones are refused. Default 100,000.
    pub max_scheduled: usize,
}

/// What a submit does when the queue is full.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum WhenFull {
    /// Wait for room, first come first served, within `submit_timeout` and `max_waiters`.
    #[default]
    Block,
    /// Refuse the task with [`Error::Full`](crate::Error::Full).
    Reject,
    /// Evict the oldest task of the lowest class, but never one of a higher class than the
    /// newcomer's. With nothing to evict, refuse.
    DropOldest,
    /// Run the task at once on the submitter's time, outside `workers`. While the pool is paused
    /// or held, or `per_key` or `rate` forbids the start, wait as under `Block`.
    CallerRuns,
}

impl WhenFull {
    /// The name, as in `pool.toml`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Block => "block",
            Self::Reject => "reject",
            Self::DropOldest => "drop-oldest",
            Self::CallerRuns => "caller-runs",
        }
    }
}

/// Which waiting task starts next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Schedule {
    /// The oldest.
    #[default]
    Fifo,
    /// The oldest of the highest class. Tasks that have waited for `promote_after` go ahead of it,
    /// but for at most one start in four.
    Priority,
    /// One of a class that holds less than its share of the workers. An unused share is lent out.
    Weighted,
}

/// A number of starts in a period.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rate {
    /// Starts in each period. Above 0.
    pub starts: f64,
    /// The period.
    pub per: Duration,
}

impl Rate {
    /// So many starts a second.
    pub fn per_second(starts: impl Into<f64>) -> Self {
        Self { starts: starts.into(), per: Duration::from_secs(1) }
    }

    /// So many starts a minute, evenly spread.
    pub fn per_minute(starts: impl Into<f64>) -> Self {
        Self { starts: starts.into(), per: Duration::from_secs(60) }
    }

    /// So many starts an hour, evenly spread.
    pub fn per_hour(starts: impl Into<f64>) -> Self {
        Self { starts: starts.into(), per: Duration::from_secs(3600) }
    }
}

/// The wait before a retry: about `min` at first, doubling up to `max`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    /// The shortest wait.
    pub min: Duration,
    /// The longest wait.
    pub max: Duration,
}

impl Default for Backoff {
    fn default() -> Self {
        Self { min: Duration::from_secs(1), max: Duration::from_secs(300) }
    }
}

impl Backoff {
    /// The wait after the given failed attempt, counted from 1. `jitter` is a random number from
    /// 0 to 1, which spreads the wait over the upper half of its range.
    pub fn delay(&self, attempt: u32, jitter: f64) -> Duration {
        let doubled = self.min.saturating_mul(2u32.saturating_pow(attempt));
        let longest = doubled.min(self.max);
        let spread = longest.saturating_sub(self.min).min(longest / 2);
        longest - spread.mul_f64(jitter.clamp(0.0, 1.0))
    }
}

/// A setting that no pool can run with.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{key} {problem}")]
#[non_exhaustive]
pub struct InvalidConfig {
    /// The setting's name, as in `pool.toml`.
    pub key: &'static str,
    /// What is wrong with it, such as `is 0, expected 1 or more`.
    pub problem: String,
}

macro_rules! setters {
    ($($name:ident: $ty:ty => $wrap:expr),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($name), "`](#structfield.", stringify!($name), ").")]
        #[must_use]
        pub fn $name(mut self, $name: $ty) -> Self {
            self.$name = $wrap($name);
            self
        }
    )*};
}

impl Config {
    /// The most `workers` that a pool may have.
    pub const MAX_WORKERS: usize = 1_000_000;
    /// The largest `queue`, `max_waiters` and `max_scheduled`.
    pub const MAX_QUEUE: usize = 1_000_000_000;
    /// The most classes that a pool may name.
    pub const MAX_CLASSES: usize = 64;

    /// A pool of so many workers, with the default for everything else.
    pub fn new(workers: usize) -> Self {
        Self {
            workers,
            paused: false,
            queue: 1024,
            when_full: WhenFull::default(),
            schedule: Schedule::default(),
            classes: BTreeMap::new(),
            promote_after: Duration::from_secs(30),
            per_key: None,
            rate: None,
            burst: 1,
            submit_timeout: None,
            queue_timeout: None,
            timeout: None,
            retries: 0,
            backoff: Backoff::default(),
            max_waiters: 10_000,
            max_scheduled: 100_000,
        }
    }

    setters! {
        workers: usize => std::convert::identity,
        paused: bool => std::convert::identity,
        queue: usize => std::convert::identity,
        when_full: WhenFull => std::convert::identity,
        schedule: Schedule => std::convert::identity,
        promote_after: Duration => std::convert::identity,
        per_key: usize => Some,
        rate: Rate => Some,
        burst: u32 => std::convert::identity,
        submit_timeout: Duration => Some,
        queue_timeout: Duration => Some,
        timeout: Duration => Some,
        retries: u32 => std::convert::identity,
        max_waiters: usize => std::convert::identity,
        max_scheduled: usize => std::convert::identity,
    }

    /// Adds a class, with its rank or share, to [`classes`](#structfield.classes).
    #[must_use]
    pub fn class(mut self, name: impl Into<String>, weight: u32) -> Self {
        self.classes.insert(name.into(), weight);
        self
    }

    /// Sets [`backoff`](#structfield.backoff).
    #[must_use]
    pub fn backoff(mut self, min: Duration, max: Duration) -> Self {
        self.backoff = Backoff { min, max };
        self
    }

    /// Whether these settings let no task start, by `paused` or by 0 `workers`.
    pub fn is_paused(&self) -> bool {
        self.paused || self.workers == 0
    }

    /// The backoff before the next attempt of a task whose attempts so far have all failed, or
    /// `None` if `retries` allows no other. `jitter` is as in [`Backoff::delay`].
    pub(crate) fn retry_delay(&self, attempts_made: u32, jitter: f64) -> Option<Duration> {
        (attempts_made <= self.retries).then(|| self.backoff.delay(attempts_made, jitter))
    }

    /// Whether a pool can run with these settings. A config that passes is never refused by
    /// [`Pool::reconfigure`](crate::Pool::reconfigure).
    pub fn check(&self) -> Result<(), InvalidConfig> {
        let invalid = |key, problem| Err(InvalidConfig { key, problem });
        for (key, value, least, most) in [
            ("workers", self.workers, 0, Self::MAX_WORKERS),
            ("queue", self.queue, 0, Self::MAX_QUEUE),
            ("per_key", self.per_key.unwrap_or(1), 1, Self::MAX_WORKERS),
            ("burst", self.burst as usize, 1, Self::MAX_QUEUE),
            ("max_waiters", self.max_waiters, 0, Self::MAX_QUEUE),
            ("max_scheduled", self.max_scheduled, 1, Self::MAX_QUEUE),
        ] {
            if !(least..=most).contains(&value) {
                return invalid(key, format!("is {value}, expected {least} to {most}"));
            }
        }
        for (key, limit) in [("queue_timeout", self.queue_timeout), ("timeout", self.timeout)] {
            if limit == Some(Duration::ZERO) {
                return invalid(
                    key,
                    "is 0, which no task can meet; leave it out for no limit".into(),
                );
            }
        }
        if self.classes.len() > Self::MAX_CLASSES {
            let (count, most) = (self.classes.len(), Self::MAX_CLASSES);
            return invalid("classes", format!("has {count} entries, expected at most {most}"));
        }
        if let Some((name, _)) = self.classes.iter().find(|(_, weight)| **weight == 0) {
            return invalid("classes", format!("gives {name:?} 0, expected 1 or more"));
        }
        if self
            .rate
            .is_some_and(|rate| !rate.starts.is_normal() || rate.starts < 0.0 || rate.per.is_zero())
        {
            return invalid("rate", "is not above 0; to pause the pool, set paused".into());
        }
        if self.backoff.min > self.backoff.max {
            let Backoff { min, max } = self.backoff;
            return invalid("backoff", format!("has min {min:?} above max {max:?}"));
        }
        Ok(())
    }
}
