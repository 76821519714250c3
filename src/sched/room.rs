//! How keys share the room in the queue.
//!
//! Where the settings keep keys apart, the tasks without a key count together as one more key,
//! which has no limits of its own.

use std::cmp::Reverse;

use super::backlog::{Backlog, Class};
use super::keys::Claim;
use super::list::Id;
use super::settings::{Config, HoldBy, KeyLimits};

/// One in so many places of the queue is kept for keys that have few. The simulation's queue is
/// short, and must have such places too.
pub const KEPT_ONE_IN: usize = if cfg!(test) { 2 } else { 10 };

impl<T> Backlog<T> {
    /// The queued tasks that count against `queue`. Delays, retries and reloads can take a key past
    /// its `queue_per_key`, and what it has beyond that takes no other key's room.
    #[inline]
    pub fn room_taken(&self) -> usize {
        self.queued - self.over_caps
    }

    /// Whether this task's key has as many queued tasks as `queue_per_key` allows.
    #[inline]
    pub fn is_key_full(&self, id: Id) -> bool {
        self.entries[id].key.is_some_and(|key| {
            self.keys[key].line.queued_count as usize >= self.rules.queue_cap(self.keys[key].hash)
        })
    }

    /// Whether the queue is down to the places that it keeps, and this task's key, which is below
    /// any `queue_per_key`, has as many as are free. Only a key that is capped, or that a rate or a
    /// hold can stall, is kept from them.
    pub fn has_share_of_queue(&self, id: Id, config: &Config) -> bool {
        let Some(key) = self.entries[id].key.map(|key| &self.keys[key]) else { return false };
        let KeyLimits { queue_per_key: cap, rate_per_key, .. } = self.rules.limits(key.hash);
        let free = config.queue.saturating_sub(self.room_taken());
        (cap.is_some() || rate_per_key.is_some() || config.hold_by == HoldBy::Key)
            && (1..config.queue / KEPT_ONE_IN).contains(&free)
            && (free..cap.unwrap_or(usize::MAX)).contains(&(key.line.queued_count as usize))
    }

    /// The blocked submitter of this class with the best claim to a place.
    pub fn best_claim(&self, class: &Class) -> Option<Claim> {
        let keyless = class.keyless.blocked.head().map(|task| {
            let queued = self.classes.iter().map(|class| class.keyless.queued_count).sum();
            Claim { queued, order: self.entries[task].order, task }
        });
        keyless.into_iter().chain(class.claims.first().copied()).min()
    }

    /// The queued task that this newcomer evicts under `drop-oldest`.
    pub fn next_to_evict(&self, newcomer: Id) -> Option<Id> {
        let weight = |id: Id| self.classes[usize::from(self.entries[id].class)].weight;
        let lowest_first = |id: &Id| (weight(*id), self.entries[*id].order);
        let classes = self.classes.iter().filter(|class| class.weight <= weight(newcomer));
        if !self.rules.fair {
            return classes.filter_map(|class| class.queued.head()).min_by_key(lowest_first);
        }
        let oldest_of = |key: Id| {
            let line = &self.keys[key].line;
            Some((line.queued_count, line.queued.head()?))
        };
        let own_key = self.entries[newcomer].key;
        let own = own_key.and_then(oldest_of).filter(|(_, id)| weight(*id) <= weight(newcomer));
        if self.is_key_full(newcomer) {
            return own.map(|(_, id)| id);
        }
        let keyless = classes.clone().filter_map(|class| class.keyless.queued.head());
        let keyless = keyless
            .min_by_key(lowest_first)
            .map(|id| (classes.clone().map(|class| class.keyless.queued_count).sum(), id));
        let longest = classes.filter_map(|class| oldest_of(class.longest.highest()?));
        let victim = longest.chain(keyless).chain(own).min_by_key(|(queued, id)| {
            (Reverse(*queued), self.entries[*id].key != own_key, lowest_first(id))
        });
        victim.map(|(_, id)| id)
    }

    /// Ranks a key by its queued tasks, and makes or withdraws its claim to another place.
    pub fn rank_key(&mut self, key: Id) {
        let state = &mut self.keys[key];
        let (cap, queued) = (self.rules.queue_cap(state.hash), state.line.queued_count);
        let first = state.line.blocked.head().filter(|_| (queued as usize) < cap);
        let claim = first.map(|task| {
            (self.entries[task].class, Claim { queued, order: self.entries[task].order, task })
        });
        let old_claim = std::mem::replace(&mut state.claim, claim);
        let class = state.line.queued.head().map_or(0, |oldest| self.entries[oldest].class);
        let (old_class, was_queued) = std::mem::replace(&mut state.ranked, (class, queued));
        if old_claim != claim {
            if let Some((class, claim)) = old_claim {
                self.classes[usize::from(class)].claims.remove(&claim);
            }
            if let Some((class, claim)) = claim {
                self.classes[usize::from(class)].claims.insert(claim);
            }
        }
        if (old_class, was_queued) != (class, queued) {
            self.classes[usize::from(old_class)].longest.remove(&mut self.keys, key, was_queued);
            self.classes[usize::from(class)].longest.insert(&mut self.keys, key, queued);
            self.over_caps += (queued as usize).saturating_sub(cap);
            self.over_caps -= (was_queued as usize).saturating_sub(cap);
        }
    }

    /// Applies new values of `queue_per_key`. It visits the blocked submitters, and no queued task.
    pub fn recount_room(&mut self) {
        let common = self.rules.common.queue_per_key.unwrap_or(usize::MAX);
        self.over_caps = self.classes.iter().map(|class| class.longest.excess_over(common)).sum();
        for hash in self.rules.named.keys() {
            let queued = self.key_of(*hash).map_or(0, |key| self.keys[key].line.queued_count);
            self.over_caps += (queued as usize).saturating_sub(self.rules.queue_cap(*hash));
            self.over_caps -= (queued as usize).saturating_sub(common);
        }
        for class in 0..self.classes.len() {
            for id in Vec::from_iter(self.classes[class].blocked.iter(&mut self.entries)) {
                self.entries[id].key.into_iter().for_each(|key| self.rank_key(key));
            }
        }
    }
}
