//! Tasks that have waited for their turn in another pool.
//!
//! Their keys' limits were applied there. Here such a task counts against its key once it runs. It
//! is not kept waiting by the key, and does not use the key's turn.
//!
//! One that goes to another downstream passes this one's cap and hold, and waits outside the queue.
//! `workers`, the rate and all other owners bind it. Where it and a queued task could both have a
//! worker, the two take turns.

use std::collections::VecDeque;
use std::time::Duration;

use super::entry::{Phase, Ticket};
use super::limits::DOWNSTREAM_OWNER;
use super::list::Id;
use super::state::Sched;
use super::tuning::ADAPTIVE_OWNER;

/// What is known of a task that passes the downstream's limits. It is small, since it is part of
/// every [`Request`](super::Request).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Pass {
    /// How long it has waited elsewhere.
    pub waited_millis: u32,
    /// The tasks that wait there behind it.
    pub behind: u16,
    /// Only it can end its own downstream's hold, so no adaptive limit stops it.
    pub is_probe: bool,
}

#[derive(Default)]
pub struct Passing {
    /// They start in this order, so their submitter sends one at a time.
    pub waiting: VecDeque<(Id, Pass)>,
    /// Whether one of them has started since a queued task last did.
    pub went_last: bool,
}

impl Passing {
    /// Takes a task out, and says whether it was here.
    pub fn remove(&mut self, id: Id) -> bool {
        let place = self.waiting.iter().position(|(other, _)| *other == id);
        place.and_then(|place| self.waiting.remove(place)).is_some()
    }

    /// The tasks that wait here, and behind these.
    pub fn demand(&self) -> usize {
        self.waiting.iter().map(|(_, pass)| 1 + usize::from(pass.behind)).sum()
    }
}

impl<T> Sched<T> {
    /// Accepts a new task that is to pass the downstream's limits.
    #[cold]
    pub(super) fn join_passing(&mut self, id: Id, pass: Pass) {
        self.backlog.totals_of(id).accepted += 1;
        let entry = &mut self.backlog.entries[id];
        entry.phase = Phase::Queued;
        entry.arrived = self.now - Duration::from_millis(pass.waited_millis.into());
        self.passing.waiting.push_back((id, pass));
        self.settle();
    }

    /// Starts a new task whatever the limits are.
    #[cold]
    pub(super) fn start_regardless(&mut self, id: Id) {
        self.backlog.totals_of(id).accepted += 1;
        self.start_from_elsewhere(id);
    }

    /// Takes one of the key's places, and one of its starts if it has any left.
    fn start_from_elsewhere(&mut self, id: Id) {
        // This is neither the key's turn nor the probe of a hold on it.
        let key = self.backlog.entries[id].key.take();
        self.start(id, Phase::Running);
        let Some(key) = key else { return };
        let entry = &mut self.backlog.entries[id];
        (entry.key, entry.holds_key) = (Some(key), true);
        let hash = self.backlog.hash_of(key);
        self.backlog.rules.rates.spend_if_ready(hash, self.now);
        self.backlog.occupy_key_out_of_turn(key);
    }

    /// Starts the oldest if it may start, and says whether it did.
    #[cold]
    pub(super) fn start_passing(&mut self) -> bool {
        let (Some(&(id, pass)), now) = (self.passing.waiting.front(), self.now) else {
            return false;
        };
        let binds =
            |owner: &str| owner != DOWNSTREAM_OWNER && !(pass.is_probe && owner == ADAPTIVE_OWNER);
        if self.running >= self.config.workers || !self.limits.allow(binds, self.running, now) {
            return false;
        }
        if let Some(lease) = self.lease.as_mut().filter(|lease| !lease.allows(now)) {
            lease.set_awaited(true, now);
            return false;
        }
        if let Some(bucket) = &mut self.bucket
            && !bucket.take(now)
        {
            bucket.awaited = true;
            return false;
        }
        self.lease.iter_mut().for_each(|lease| lease.spend(now));
        self.passing.waiting.pop_front();
        self.passing.went_last = true;
        self.start_from_elsewhere(id);
        self.note(id);
        true
    }

    /// Whether no owner but the tuner keeps one of them waiting.
    pub(super) fn is_only_tuner_against_passing(&self) -> bool {
        let allow = |binds: fn(&str) -> bool| self.limits.allow(binds, self.running, self.now);
        self.passing_count() > 0
            && !allow(|owner| owner == ADAPTIVE_OWNER)
            && allow(|owner| owner != ADAPTIVE_OWNER && owner != DOWNSTREAM_OWNER)
    }

    /// Whether the others that have places of this running task's key fill its `per_key`.
    pub fn is_over_per_key(&self, ticket: Ticket) -> bool {
        self.entry(ticket).and_then(|entry| entry.key).is_some_and(|key| {
            let key = &self.backlog.keys[key];
            self.backlog.rules.is_at_cap(key.hash, key.holders.saturating_sub(1))
        })
    }
}
