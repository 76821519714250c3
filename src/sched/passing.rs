//! Tasks that the downstream's cap and hold are not meant for, since they go to another.
//!
//! They have no key, and wait outside the queue. `workers`, the rate and all other owners bind them.
//! Where they and the queued tasks could both have a worker, the two take turns.

use std::collections::VecDeque;
use std::time::Duration;

use super::entry::Phase;
use super::list::Id;
use super::state::Sched;

#[derive(Default)]
pub struct Passing {
    /// Oldest first. Their submitter bounds their number.
    pub waiting: VecDeque<Id>,
    /// Whether one of them has started since a queued task last did.
    pub went_last: bool,
}

impl Passing {
    /// Takes a task out, and says whether it was here.
    pub fn remove(&mut self, id: Id) -> bool {
        let place = self.waiting.iter().position(|other| *other == id);
        place.and_then(|place| self.waiting.remove(place)).is_some()
    }
}

impl<T> Sched<T> {
    /// Accepts a new task, which has `waited` elsewhere already.
    #[cold]
    pub(super) fn join_passing(&mut self, id: Id, waited: Duration) {
        self.backlog.totals_of(id).accepted += 1;
        let entry = &mut self.backlog.entries[id];
        (entry.phase, entry.arrived) = (Phase::Queued, self.now - waited);
        self.passing.waiting.push_back(id);
        self.settle();
    }

    /// Starts the oldest if it may start, and says whether it did.
    #[cold]
    pub(super) fn start_passing(&mut self) -> bool {
        let (Some(&id), now) = (self.passing.waiting.front(), self.now) else { return false };
        if self.running >= self.config.workers
            || !self.limits.allow_past_downstream(self.running, now)
        {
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
        self.start(id, Phase::Running);
        self.note(id);
        true
    }
}
