//! The keys of a pool that make its [`Config`], which the library and the daemon have in common.

use std::collections::BTreeMap;

use super::change::{Change, compare};
use super::de::keys;
use super::error::{Fault, check_name};
use super::values::{Count, Places, RateValue, Tries, WaitTime, Workers};
use crate::sched::HoldBy;
use crate::{Config, KeyLimits, Schedule, WhenFull};

keys! {
    pub(super) struct SchedulingKeys {
        /// Tasks that may run at once, or "4x" for four a core. 0 pauses the pool, which still accepts.
        workers: Workers,
        /// Starts no task, but still accepts, and keeps its size and processes. Default false.
        paused: Option<bool>,
        /// The pool finds its own limit, from min_workers to workers. Default false.
        adaptive: Option<bool>,
        /// The lowest limit that an adaptive pool chooses, unless workers is lower. Default 1.
        min_workers: Option<Count<1, { Config::MAX_WORKERS }>>,
        /// Tasks that may wait for a worker. Default 1024.
        queue: Option<Places<0>>,
        /// What a submit does when the queue is full. Default "block".
        when_full: Option<WhenFullName>,
        /// Which waiting task starts next. Default "fifo", or "priority" if classes gives ranks.
        schedule: Option<ScheduleName>,
        /// Each class's rank (higher first) or share of the workers. "default" is 1 unless listed.
        classes: Option<BTreeMap<String, Count<1, 1_000_000>>>,
        /// Under "priority", tasks that waited this long get one start in four. Default "30s".
        promote_after: Option<WaitTime>,
        /// Tasks with one key that may run at once. Default: no cap.
        per_key: Option<Count<1, { Config::MAX_WORKERS }>>,
        /// Tasks with one key that may wait for a worker, within queue. Default: no cap.
        queue_per_key: Option<Places<0>>,
        /// How often tasks with one key may start, retries included. Default: no limit.
        rate_per_key: Option<RateValue>,
        /// Starts that an idle key may save up under rate_per_key. Default 1.
        burst_per_key: Option<Places<1>>,
        /// Limits for single keys, in place of those for all.
        keys: Option<BTreeMap<String, KeyTable>>,
        /// Keys take turns and share the room although they have no limit. Default false.
        fair_keys: Option<bool>,
        /// What a 429 or a Retry-After holds, in the daemon. Default "pool".
        hold_by: Option<HoldByName>,
        /// How often tasks may start, retries included. Default: no limit.
        rate: Option<RateValue>,
        /// Starts that an idle pool may save up under rate. Default 1.
        burst: Option<Places<1>>,
        /// The longest wait for room. Default "5s" in the daemon, none in the library.
        submit_timeout: Option<WaitTime>,
        /// The longest wait for a worker, after which a task expires. Default: none.
        queue_timeout: Option<WaitTime>,
        /// The longest attempt. Default: none, but "30s" for url.
        timeout: Option<WaitTime>,
        /// Further attempts after a failure. Default 0.
        retries: Option<Tries>,
        /// The wait before each retry, which doubles from min to max.
        backoff: Option<BackoffTable>,
        /// Submitters that may wait for room at once. Default: half of max_connections in the
        /// daemon, 10000 in the library.
        pub max_waiters: Option<Places<0>>,
        /// Tasks that may be delayed or backing off. Default 100000.
        max_scheduled: Option<Places<1>>,
    }

    #[serde(rename = "KeyLimits")]
    struct KeyTable {
        /// This key's tasks that may run at once.
        per_key: Option<Count<1, { Config::MAX_WORKERS }>>,
        /// This key's tasks that may wait for a worker.
        queue_per_key: Option<Places<0>>,
        /// How often this key's tasks may start.
        rate_per_key: Option<RateValue>,
        /// Starts that this key may save up.
        burst_per_key: Option<Places<1>>,
    }

    #[serde(rename = "Backoff")]
    struct BackoffTable {
        /// The shortest wait. Default "1s".
        min: Option<WaitTime>,
        /// The longest wait. Default "5m".
        max: Option<WaitTime>,
    }
}

#[derive(serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename = "WhenFull", rename_all = "kebab-case")]
enum WhenFullName {
    /// Wait for room, within submit_timeout.
    Block,
    /// Refuse the task.
    Reject,
    /// Evict the oldest task of the lowest class.
    DropOldest,
    /// Run the task at once, on the submitter's time and outside workers.
    CallerRuns,
}

#[derive(serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename = "Schedule", rename_all = "kebab-case")]
enum ScheduleName {
    /// The oldest task.
    Fifo,
    /// The oldest task of the highest class.
    Priority,
    /// A task of a class that holds less than its share of the workers.
    Weighted,
}

#[derive(serde::Deserialize)]
#[cfg_attr(feature = "daemon", derive(schemars::JsonSchema))]
#[serde(rename = "HoldBy", rename_all = "kebab-case")]
enum HoldByName {
    /// Every task of the pool.
    Pool,
    /// Only the tasks with the key of the one that was refused.
    Key,
}

impl KeyTable {
    fn limits(&self) -> KeyLimits {
        KeyLimits {
            per_key: self.per_key.as_ref().map(|cap| cap.0),
            queue_per_key: self.queue_per_key.as_ref().map(|cap| cap.0),
            rate_per_key: self.rate_per_key.as_ref().map(|rate| rate.0),
            burst_per_key: self.burst_per_key.as_ref().map(|burst| burst.0 as u32),
        }
    }
}

pub(super) fn check(table: &SchedulingKeys) -> Result<Config, Fault> {
    let mut config = Config::new(table.workers.0).paused(table.paused.unwrap_or(false));
    macro_rules! copy {
        ($($key:ident $(as $ty:ty)?),*) => {$(
            if let Some(value) = &table.$key {
                config = config.$key(value.0 $(as $ty)?);
            }
        )*};
    }
    copy!(queue, promote_after, per_key, rate, burst as u32, retries as u32);
    copy!(submit_timeout, queue_timeout, timeout, max_waiters, max_scheduled);
    copy!(queue_per_key, rate_per_key, burst_per_key as u32);
    config.keys =
        table.keys.iter().flatten().map(|(key, own)| (key.clone(), own.limits())).collect();
    config.fair_keys = table.fair_keys == Some(true);
    config.hold_by = match table.hold_by {
        Some(HoldByName::Pool) | None => HoldBy::Pool,
        Some(HoldByName::Key) => HoldBy::Key,
    };
    copy!(min_workers);
    config.adaptive = table.adaptive.unwrap_or(false);
    config.when_full = match table.when_full {
        Some(WhenFullName::Block) | None => WhenFull::Block,
        Some(WhenFullName::Reject) => WhenFull::Reject,
        Some(WhenFullName::DropOldest) => WhenFull::DropOldest,
        Some(WhenFullName::CallerRuns) => WhenFull::CallerRuns,
    };
    config.schedule = match table.schedule {
        // Whoever ranks classes expects the ranks to count.
        None if table.classes.iter().flatten().any(|(_, rank)| rank.0 != 1) => Schedule::Priority,
        Some(ScheduleName::Fifo) | None => Schedule::Fifo,
        Some(ScheduleName::Priority) => Schedule::Priority,
        Some(ScheduleName::Weighted) => Schedule::Weighted,
    };
    for (name, weight) in table.classes.iter().flatten() {
        check_name(name, name).map_err(|fault| fault.under("classes"))?;
        config.classes.insert(name.clone(), weight.0 as u32);
    }
    if let Some(BackoffTable { min, max }) = &table.backoff {
        // The end that is left out gives way to the one that is given.
        let (min, max) = (min.as_ref().map(|span| span.0), max.as_ref().map(|span| span.0));
        let usual = config.backoff;
        config.backoff.min = min.unwrap_or(usual.min.min(max.unwrap_or(usual.max)));
        config.backoff.max = max.unwrap_or(usual.max.max(config.backoff.min));
    }
    config.check().map_err(|invalid| Fault::new(invalid.key, invalid.problem))?;
    Ok(config)
}

/// Defines what has to name every key. Those after the semicolon are too long to show.
macro_rules! for_each_key {
    ($($key:ident),+; $($hidden:ident),+) => {
        pub(super) fn diff(old: &Config, new: &Config) -> Vec<Change> {
            compare!(old, new, Config { shown: $($key),+; hidden: $($hidden),+; })
        }

        /// `config` with the values that `other` has for `keys`.
        pub(super) fn with_keys(config: &Config, other: &Config, keys: &[&str]) -> Config {
            let from = |key| if keys.contains(&key) { other } else { config };
            Config {
                $($key: Clone::clone(&from(stringify!($key)).$key),)+
                $($hidden: Clone::clone(&from(stringify!($hidden)).$hidden),)+
            }
        }
    };
}

for_each_key! {
    adaptive, min_workers,
    workers, paused, queue, when_full, schedule, classes, promote_after, per_key, rate, burst,
    submit_timeout, queue_timeout, timeout, retries, backoff, max_waiters, max_scheduled,
    queue_per_key, rate_per_key, burst_per_key, fair_keys, hold_by;
    keys
}
