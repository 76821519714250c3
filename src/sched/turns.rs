//! Whose turn it is to start a task.
//!
//! A key with a waiting task stands in the turns of that task's class. What keeps it from starting
//! is mostly found only as its turn comes, so that lower limits visit no key.

use super::backlog::{Backlog, Candidate, Class};
use super::keys::Stands;
use super::list::Id;
use super::time::Time;

/// The most keys that one call wakes or forgets. A reload can make a million due at once.
const BATCH: usize = 256;

impl<T> Backlog<T> {
    /// The task of this class that goes next. Call [`vet_turns`](Self::vet_turns) first.
    #[inline]
    pub fn candidate(&self, class: &Class) -> Option<Candidate> {
        if !self.rules.take_turns() {
            return class.queued.head().or(class.blocked.head()).map(|id| self.at(id));
        }
        let keyed = class.turns.head().and_then(|key| {
            Some(Candidate { id: self.keys[key].line.head()?, order: self.keys[key].turn })
        });
        match (class.keyless.head().map(|id| self.at(id)), keyed) {
            (Some(keyless), Some(keyed)) if keyless.order < keyed.order => Some(keyless),
            (keyless, keyed) => keyed.or(keyless),
        }
    }

    /// Sets keys aside until the one at the head of each class's turns may start a task.
    #[inline]
    pub fn vet_turns(&mut self, now: Time) {
        if self.rules.take_turns() {
            self.skip_hindered_keys(now);
        }
    }

    fn skip_hindered_keys(&mut self, now: Time) {
        loop {
            let more_are_due = self.wake_keys(now);
            for class in 0..self.classes.len() {
                while let Some(key) = self.classes[class].turns.head()
                    && let Some(obstacle) = self.obstacle(key, now)
                {
                    self.move_key(key, obstacle);
                }
            }
            if !more_are_due || self.classes.iter().any(|class| class.turns.head().is_some()) {
                return;
            }
        }
    }

    fn obstacle(&self, key: Id, now: Time) -> Option<Stands> {
        self.rules.obstacle(self.keys[key].hash, self.keys[key].holders, now)
    }

    /// Whether its key lets this waiting task start now.
    pub fn key_allows(&self, id: Id, now: Time) -> bool {
        self.entries[id].key.filter(|_| self.rules.take_turns()).is_none_or(|key| {
            self.keys[key].line.head() == Some(id) && self.obstacle(key, now).is_none()
        })
    }

    /// The task that lies this far, from 0 to 1, along those queued in the class of `first` that
    /// have not been tried and that their keys let start.
    #[cold]
    pub fn further_back(&mut self, first: Id, depth: f64, now: Time) -> Option<Id> {
        let queued = &self.classes[usize::from(self.entries[first].class)].queued;
        let mut allowed = Vec::from_iter(queued.iter(&mut self.entries));
        allowed.retain(|id| {
            let entry = &self.entries[*id];
            entry.attempts == 0 && !entry.put_back && self.key_allows(*id, now)
        });
        let last = allowed.len().checked_sub(1)?;
        Some(allowed[last.min((depth * last as f64).round() as usize)])
    }

    /// One of the key's tasks starts.
    pub fn start_key(&mut self, key: Id, now: Time) {
        let state = &mut self.keys[key];
        self.rules.rates.spend(state.hash, state.awaited_rate, now);
        self.rules.holds.spend_probe(state.hash);
        state.awaited_rate &= state.line.head().is_some();
        self.occupy_key(key);
    }

    /// Takes one of the key's places, and sends the key to the back of the turns.
    pub fn occupy_key(&mut self, key: Id) {
        self.key_holders += 1;
        self.keys[key].holders += 1;
        self.rejoin_turns(key);
    }

    /// Takes one of the key's places for a task that did not wait in its line.
    #[cfg(feature = "daemon")]
    pub fn occupy_key_out_of_turn(&mut self, key: Id) {
        self.key_holders += 1;
        let state = &mut self.keys[key];
        state.holders += 1;
        state.keeps_turn |= matches!(state.stands, Stands::InTurns(_));
        self.place_key(key);
    }

    pub fn release_key(&mut self, key: Id) {
        self.key_holders -= 1;
        self.keys[key].holders -= 1;
        self.place_key(key);
    }

    /// Has a key looked at afresh, if it waits for a time that may no longer be right.
    pub fn rouse(&mut self, key: Id) {
        if matches!(self.keys[key].stands, Stands::Throttled(_) | Stands::Asleep(_)) {
            self.rejoin_turns(key);
        }
    }

    pub fn has_sleeping_keys(&self) -> bool {
        !self.asleep.is_empty() || !self.throttled.is_empty()
    }

    /// Whether [`key_deadline`](Self::key_deadline) can be `Some`.
    #[inline]
    pub fn has_key_deadline(&self) -> bool {
        self.rules.take_turns() || self.rules.rates.remembered() > 0 || self.has_sleeping_keys()
    }

    /// When a key must next be woken or forgotten.
    pub fn key_deadline(&self) -> Option<Time> {
        let forget = [self.rules.holds.first(), self.rules.rates.next_to_forget()];
        forget.into_iter().flatten().map(|(at, _)| at).chain(self.next_to_wake().unzip().0).min()
    }

    pub fn tick_keys(&mut self, now: Time) {
        self.wake_keys(now);
        for _ in 0..BATCH {
            let is_due = |(at, _): &(Time, u64)| *at <= now;
            if let Some((_, hash)) = self.rules.holds.first().filter(is_due) {
                self.rules.holds.remove(hash);
            } else if let Some((_, hash)) = self.rules.rates.next_to_forget().filter(is_due) {
                self.rules.rates.forget(hash);
            } else {
                return;
            }
        }
    }

    fn next_to_wake(&self) -> Option<(Time, Id)> {
        let throttled = self.throttled.first();
        let throttled =
            throttled.map(|(spent, key)| (self.rules.rates.allows_start_at(*spent), *key));
        throttled.into_iter().chain(self.asleep.first().copied()).min()
    }

    /// True if more may be due.
    fn wake_keys(&mut self, now: Time) -> bool {
        for _ in 0..BATCH {
            let Some((_, key)) = self.next_to_wake().filter(|(at, _)| *at <= now) else {
                return false;
            };
            self.keys[key].awaited_rate = true;
            self.rejoin_turns(key);
        }
        true
    }

    fn rejoin_turns(&mut self, key: Id) {
        self.move_key(key, Stands::Nowhere);
        self.place_key(key);
    }

    /// Puts a key where its line and its holders say.
    pub fn place_key(&mut self, key: Id) {
        let state = &self.keys[key];
        let stands = match (state.line.head(), state.stands) {
            (None, _) => Stands::Nowhere,
            (_, Stands::Throttled(_) | Stands::Asleep(_)) => return,
            _ if self.rules.is_at_cap(state.hash, state.holders) => Stands::AtCap,
            (Some(head), _) => Stands::InTurns(self.entries[head].class),
        };
        self.move_key(key, stands);
    }

    fn move_key(&mut self, key: Id, to: Stands) {
        let from = std::mem::replace(&mut self.keys[key].stands, to);
        if from == to {
            return;
        }
        match from {
            Stands::Nowhere => {}
            Stands::AtCap => self.at_cap.remove(&mut self.keys, key),
            Stands::Throttled(spent) => _ = self.throttled.remove(&(spent, key)),
            Stands::Asleep(until) => _ = self.asleep.remove(&(until, key)),
            Stands::InTurns(class) => {
                self.classes[usize::from(class)].turns.remove(&mut self.keys, key)
            }
        }
        match to {
            Stands::Nowhere => self.keys[key].keeps_turn = false,
            Stands::AtCap => self.at_cap.push_back(&mut self.keys, key),
            Stands::Throttled(spent) => _ = self.throttled.insert((spent, key)),
            Stands::Asleep(until) => _ = self.asleep.insert((until, key)),
            // It goes first once the keys that were ahead of it have had their turns.
            Stands::InTurns(class) if self.keys[key].keeps_turn => {
                let turns = &mut self.classes[usize::from(class)].turns;
                match turns.head().is_some_and(|head| self.keys[head].turn < self.keys[key].turn) {
                    true => turns.push_back(&mut self.keys, key),
                    false => turns.push_front(&mut self.keys, key),
                }
            }
            Stands::InTurns(class) => {
                self.keys[key].turn = self.next_order();
                self.classes[usize::from(class)].turns.push_back(&mut self.keys, key);
            }
        }
    }
}
