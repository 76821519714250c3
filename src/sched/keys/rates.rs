//! Each key's balance of starts under `rate_per_key`.
//!
//! A [`Meter`] counts the starts that any one key has earned since the pool began. A key only
//! remembers the [`Mark`] up to which it has spent them. So a new rate changes the meter and visits
//! no key, and a key whose mark the meter has passed has a full balance and can be forgotten.

use std::time::Duration;

use super::expiring::{ByHash, Expiring};
use crate::sched::rate::TIMER_SLACK;
use crate::sched::settings::{Config, KeyLimits};
use crate::sched::time::Time;

/// A reading of a meter, in billionths of a start.
pub type Mark = i128;

const START: Mark = 1_000_000_000;

/// Any higher rate is as good as none, and this one cannot overflow a mark.
const MAX_PER_SECOND: f64 = 1e12;

#[derive(Default)]
struct Meter {
    /// 0 while there is no rate.
    per_second: f64,
    /// How far beyond the meter a key may have spent, and still start a task.
    credit: Mark,
    level: Mark,
    at: Time,
}

impl Meter {
    fn new(limits: &KeyLimits, level: Mark, at: Time) -> Self {
        let per_second = limits.rate_per_key.map_or(0.0, |rate| rate.starts_per_second());
        let credit = Mark::from(limits.burst_per_key.unwrap_or(1) - 1) * START;
        Self { per_second: per_second.min(MAX_PER_SECOND), credit, level, at }
    }

    fn earned_in(&self, span: Duration) -> Mark {
        (span.as_nanos() as f64 * self.per_second) as Mark
    }

    fn read(&self, now: Time) -> Mark {
        self.level + self.earned_in(now.since(self.at))
    }

    fn reaches(&self, mark: Mark) -> Time {
        let nanos = (mark - self.level) as f64 / self.per_second;
        self.at + Duration::from_nanos(nanos.round() as u64)
    }

    fn allows_start_at(&self, spent: Mark) -> Time {
        self.reaches(spent - self.credit)
    }

    /// The mark after one more start. A key that was waiting makes up for a late timer.
    fn spend(&self, spent: Option<Mark>, awaited: bool, now: Time) -> Mark {
        let (level, slack) = (self.read(now), if awaited { TIMER_SLACK } else { Duration::ZERO });
        spent.map_or(level, |spent| spent.max(level - self.earned_in(slack))) + START
    }
}

/// When a key's rate lets it start a task.
#[derive(Clone, Copy, PartialEq)]
pub enum Ready {
    Now,
    /// When [`KeyRates::allows_start_at`] says, which a reload may change.
    After(Mark),
    /// The key has a rate of its own.
    At(Time),
}

#[derive(Default)]
pub struct KeyRates {
    common: Meter,
    spent: Expiring<Mark>,
    /// The keys that the settings give a rate or a burst of their own.
    own: ByHash<(Meter, Mark)>,
}

impl KeyRates {
    /// Every key keeps what it owes, so a reload grants no extra burst.
    pub fn reconfigure(&mut self, common: &KeyLimits, named: &ByHash<KeyLimits>, now: Time) {
        let mut level = self.common.read(now);
        let owed = |spent: Mark, level: Mark| (spent - level).max(0);
        let mut old_own = ByHash::from_iter(
            self.own.drain().map(|(hash, (meter, spent))| (hash, owed(spent, meter.read(now)))),
        );
        let rate_of = |limits: &KeyLimits| (limits.rate_per_key, limits.burst_per_key);
        for (hash, limits) in named {
            if limits.rate_per_key.is_some() && rate_of(limits) != rate_of(common) {
                let in_common = self.spent.remove(*hash).map_or(0, |spent| owed(spent, level));
                let spent = old_own.remove(hash).unwrap_or(in_common);
                self.own.insert(*hash, (Meter::new(limits, 0, now), spent));
            }
        }
        if common.rate_per_key.is_some() {
            old_own.into_iter().for_each(|(hash, owed)| self.spent.set(hash, level + owed, ()));
        } else {
            // This passes every mark, since no key owes more than the largest burst.
            level += 2 * Config::MAX_QUEUE as Mark * START;
        }
        self.common = Meter::new(common, level, now);
    }

    pub fn ready(&self, hash: u64, now: Time) -> Ready {
        let (at, wait) = if let Some((meter, spent)) = self.own.get(&hash) {
            let at = meter.allows_start_at(*spent);
            (at, Ready::At(at))
        } else if let Some((spent, ())) = self.spent.get(hash) {
            (self.allows_start_at(*spent), Ready::After(*spent))
        } else {
            return Ready::Now;
        };
        if at > now { wait } else { Ready::Now }
    }

    pub fn allows_start_at(&self, spent: Mark) -> Time {
        self.common.allows_start_at(spent)
    }

    pub fn spend(&mut self, hash: u64, awaited: bool, now: Time) {
        if let Some((meter, spent)) = self.own.get_mut(&hash) {
            *spent = meter.spend(Some(*spent), awaited, now);
        } else if self.common.per_second > 0.0 {
            let spent = self.spent.get(hash).map(|(spent, ())| *spent);
            self.spent.set(hash, self.common.spend(spent, awaited, now), ());
        }
    }

    /// Spends a start if the key has one, and so leaves no debt.
    #[cfg(feature = "daemon")]
    pub fn spend_if_ready(&mut self, hash: u64, now: Time) {
        if matches!(self.ready(hash, now), Ready::Now) {
            self.spend(hash, false, now);
        }
    }

    /// The keys whose balance is remembered, apart from those with a rate of their own.
    #[inline]
    pub fn remembered(&self) -> usize {
        self.spent.len()
    }

    /// The next key to have a full balance again, and when that need no longer be remembered.
    pub fn next_to_forget(&self) -> Option<(Time, u64)> {
        self.spent.first().map(|(spent, hash)| (self.common.reaches(spent) + TIMER_SLACK, hash))
    }

    pub fn forget(&mut self, hash: u64) {
        self.spent.remove(hash);
    }
}
