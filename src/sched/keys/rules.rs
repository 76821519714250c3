//! Each key's limits, rate balance and hold. All of these outlive the key's tasks.

use std::hash::{BuildHasher, RandomState};

use super::expiring::ByHash;
use super::holds::Holds;
use super::key::Stands;
use super::rates::{KeyRates, Ready};
use crate::sched::settings::{Config, KeyLimits};
use crate::sched::time::Time;

#[derive(Default)]
pub struct KeyRules {
    /// The settings ask for keys to be kept apart.
    pub fair: bool,
    pub common: KeyLimits,
    /// The keys that the settings name, with the common limit wherever they have none.
    pub named: ByHash<KeyLimits>,
    /// Their hashes in the order of their names, which keeps hashes out of the order of the turns.
    in_order: Vec<u64>,
    pub rates: KeyRates,
    pub holds: Holds,
    /// The tasks of each key that another pool runs, which count against `per_key` too.
    pub running_elsewhere: ByHash<usize>,
    pub hasher: RandomState,
}

impl KeyRules {
    /// Returns the keys that were or are named, or `None` if no limit has changed.
    pub fn reconfigure(&mut self, config: &Config, now: Time) -> Option<Vec<u64>> {
        self.fair = config.is_fair_to_keys();
        let common = config.common_key_limits();
        let named = config.keys.iter();
        let named = named.map(|(name, own)| (self.hasher.hash_one(name), own.or(&common)));
        let named = ByHash::from_iter(named);
        if (&common, &named) == (&self.common, &self.named) {
            return None;
        }
        self.rates.reconfigure(&common, &named, now);
        (self.common, self.named) = (common, named);
        let in_order = config.keys.keys().map(|name| self.hasher.hash_one(name)).collect();
        Some([std::mem::replace(&mut self.in_order, in_order), self.in_order.clone()].concat())
    }

    /// Whether keys take turns. Otherwise, a task's key does not affect when it starts.
    #[inline]
    pub fn take_turns(&self) -> bool {
        self.fair || self.holds.len() > 0
    }

    pub fn limits(&self, hash: u64) -> &KeyLimits {
        self.named.get(&hash).unwrap_or(&self.common)
    }

    pub fn queue_cap(&self, hash: u64) -> usize {
        self.limits(hash).queue_per_key.unwrap_or(usize::MAX)
    }

    pub fn is_at_cap(&self, hash: u64, holders: u32) -> bool {
        let elsewhere = || self.running_elsewhere.get(&hash).unwrap_or(&0);
        self.limits(hash).per_key.is_some_and(|cap| holders as usize + elsewhere() >= cap)
    }

    /// What keeps a key from starting a task now, if anything does.
    pub fn obstacle(&self, hash: u64, holders: u32, now: Time) -> Option<Stands> {
        if self.is_at_cap(hash, holders) {
            return Some(Stands::AtCap);
        }
        let held_until = self.holds.next_start(hash, now).filter(|at| *at > now);
        held_until.map(Stands::Asleep).or(match self.rates.ready(hash, now) {
            Ready::Now => None,
            Ready::After(spent) => Some(Stands::Throttled(spent)),
            Ready::At(at) => Some(Stands::Asleep(at)),
        })
    }
}
