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
    /// The pool finds its own limit, from `min_workers` to `workers`, by how its tasks' run times and
    /// [failures](crate::Feedback) change with the number that run at once. Default false.
    pub adaptive: bool,
    /// The lowest limit that an adaptive pool chooses, unless `workers` is lower. Default 1.
    pub min_workers: usize,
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
    /// Tasks with one key that may wait for a worker, within `queue`. Past it, `when_full` applies
    /// to that key alone. Default: no cap.
    pub queue_per_key: Option<usize>,
    /// How often tasks with one key may start, retries included. Default: no limit.
    pub rate_per_key: Option<Rate>,
    /// Starts that an idle key may save up under `rate_per_key`. Default 1.
    pub burst_per_key: u32,
    /// Limits for single keys, in place of those four. They apply to keys that are given as text.
    pub keys: BTreeMap<String, KeyLimits>,
    /// Keys take turns and share the room although they have no limit. Any limit on keys implies it.
    pub fair_keys: bool,
    /// What the daemon holds when a downstream asks for a pause.
    pub(crate) hold_by: HoldBy,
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

/// One key's limits, for [`Config::key`]. Each one that is left out is as for every other key.
///
/// ```
/// use hotpool::{Config, KeyLimits, Rate};
///
/// let acme = KeyLimits::default().per_key(20).rate_per_key(Rate::per_second(100));
/// let config = Config::new(64).per_key(4).queue_per_key(100).key("acme", acme);
/// assert!(config.check().is_ok());
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Default)]
#[non_exhaustive]
pub struct KeyLimits {
    /// Its tasks that may run at once.
    pub per_key: Option<usize>,
    /// Its tasks that may wait for a worker.
    pub queue_per_key: Option<usize>,
    /// How often its tasks may start.
    pub rate_per_key: Option<Rate>,
    /// Starts that it may save up.
    pub burst_per_key: Option<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum HoldBy {
    #[default]
    Pool,
    Key,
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
    /// newcomer's. With nothing to evict, refuse. Where keys have limits, the task is the oldest of
    /// the key with the most queued.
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

    pub(crate) fn starts_per_second(&self) -> f64 {
        self.starts / self.per.as_secs_f64()
    }

    fn is_valid(&self) -> bool {
        self.starts.is_normal() && self.starts > 0.0 && !self.per.is_zero()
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

fn check_range(
    key: &'static str,
    value: usize,
    least: usize,
    most: usize,
) -> Result<(), InvalidConfig> {
    match (least..=most).contains(&value) {
        true => Ok(()),
        false => {
            Err(InvalidConfig { key, problem: format!("is {value}, expected {least} to {most}") })
        }
    }
}

impl KeyLimits {
    setters! {
        per_key: usize => Some,
        queue_per_key: usize => Some,
        rate_per_key: Rate => Some,
        burst_per_key: u32 => Some,
    }

    pub(crate) fn or(&self, other: &Self) -> Self {
        Self {
            per_key: self.per_key.or(other.per_key),
            queue_per_key: self.queue_per_key.or(other.queue_per_key),
            rate_per_key: self.rate_per_key.or(other.rate_per_key),
            burst_per_key: self.burst_per_key.or(other.burst_per_key),
        }
    }

    fn check(&self) -> Result<(), InvalidConfig> {
        check_range("per_key", self.per_key.unwrap_or(1), 1, Config::MAX_WORKERS)?;
        check_range("queue_per_key", self.queue_per_key.unwrap_or(0), 0, Config::MAX_QUEUE)?;
        let burst = self.burst_per_key.unwrap_or(1) as usize;
        check_range("burst_per_key", burst, 1, Config::MAX_QUEUE)?;
        match self.rate_per_key.is_none_or(|rate| rate.is_valid()) {
            true => Ok(()),
            false => Err(InvalidConfig { key: "rate_per_key", problem: "is not above 0".into() }),
        }
    }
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
            adaptive: false,
            min_workers: 1,
            queue: 1024,
            when_full: WhenFull::default(),
            schedule: Schedule::default(),
            classes: BTreeMap::new(),
            promote_after: Duration::from_secs(30),
            per_key: None,
            queue_per_key: None,
            rate_per_key: None,
            burst_per_key: 1,
            keys: BTreeMap::new(),
            fair_keys: false,
            hold_by: HoldBy::Pool,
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
        adaptive: bool => std::convert::identity,
        min_workers: usize => std::convert::identity,
        queue: usize => std::convert::identity,
        when_full: WhenFull => std::convert::identity,
        schedule: Schedule => std::convert::identity,
        promote_after: Duration => std::convert::identity,
        per_key: usize => Some,
        queue_per_key: usize => Some,
        rate_per_key: Rate => Some,
        burst_per_key: u32 => std::convert::identity,
        fair_keys: bool => std::convert::identity,
        rate: Rate => Some,
        burst: u32 => std::convert::identity,
        submit_timeout: Duration => Some,
        queue_timeout: Duration => Some,
        timeout: Duration => Some,
        retries: u32 => std::convert::identity,
        max_waiters: usize => std::convert::identity,
        max_scheduled: usize => std::convert::identity,
    }

    /// Adds a class, with its rank or share, to [`classes`](#structfield.classes). Ranks and shares
    /// count only under a [`schedule`](Self::schedule) other than the default.
    #[must_use]
    pub fn class(mut self, name: impl Into<String>, weight: u32) -> Self {
        self.classes.insert(name.into(), weight);
        self
    }

    /// Adds a key, with its own limits, to [`keys`](#structfield.keys).
    #[must_use]
    pub fn key(mut self, name: impl Into<String>, limits: KeyLimits) -> Self {
        self.keys.insert(name.into(), limits);
        self
    }

    /// The limits of the keys that `keys` does not name.
    pub(crate) fn common_key_limits(&self) -> KeyLimits {
        let Self { per_key, queue_per_key, rate_per_key, burst_per_key, .. } = *self;
        KeyLimits { per_key, queue_per_key, rate_per_key, burst_per_key: Some(burst_per_key) }
    }

    /// Whether any setting asks for keys to be kept apart.
    pub(crate) fn is_fair_to_keys(&self) -> bool {
        self.fair_keys
            || self.hold_by == HoldBy::Key
            || self.per_key.or(self.queue_per_key).is_some()
            || self.rate_per_key.is_some()
            || !self.keys.is_empty()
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
            ("min_workers", self.min_workers, 1, Self::MAX_WORKERS),
            ("queue", self.queue, 0, Self::MAX_QUEUE),
            ("burst", self.burst as usize, 1, Self::MAX_QUEUE),
            ("max_waiters", self.max_waiters, 0, Self::MAX_QUEUE),
            ("max_scheduled", self.max_scheduled, 1, Self::MAX_QUEUE),
        ] {
            check_range(key, value, least, most)?;
        }
        self.common_key_limits().check()?;
        for (name, limits) in &self.keys {
            limits
                .check()
                .or_else(|why| invalid("keys", format!("names {name:?}, whose {why}")))?;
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
        if self.rate.is_some_and(|rate| !rate.is_valid()) {
            return invalid("rate", "is not above 0; to pause the pool, set paused".into());
        }
        if self.backoff.min > self.backoff.max {
            let Backoff { min, max } = self.backoff;
            return invalid("backoff", format!("has min {min:?} above max {max:?}"));
        }
        Ok(())
    }
}
