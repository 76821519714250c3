//! Tasks that wait for other tasks of the same pool, and the deadlocks that they can cause.

use std::collections::{BTreeMap, BTreeSet};

use super::list::Id;
use super::{Clock, End, Phase, Sched, Ticket};

/// What a running task waits for another to do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    Accepted,
    Ended,
}

#[derive(Default)]
pub struct Waits {
    children: BTreeMap<Id, BTreeSet<Id>>,
    parents: BTreeMap<Id, (Id, Until)>,
}

impl Waits {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.parents.is_empty()
    }

    fn forget_child(&mut self, child: Id) {
        if let Some((parent, _)) = self.parents.remove(&child)
            && let Some(children) = self.children.get_mut(&parent)
        {
            children.remove(&child);
            if children.is_empty() {
                self.children.remove(&parent);
            }
        }
    }

    #[cold]
    pub fn accepted(&mut self, id: Id) {
        if self.parents.get(&id).is_some_and(|(_, until)| *until == Until::Accepted) {
            self.forget_child(id);
        }
    }

    #[cold]
    pub fn stopped_running(&mut self, id: Id) {
        for child in self.children.remove(&id).unwrap_or_default() {
            self.parents.remove(&child);
        }
    }

    #[cold]
    pub fn ended(&mut self, id: Id) {
        self.forget_child(id);
    }
}

impl<T> Sched<T> {
    /// Notes that a running task waits for another, which ends with [`End::Deadlock`] if that wait
    /// could never end.
    pub fn wait_for(
        &mut self,
        parent: Ticket,
        child: Ticket,
        until: Until,
        clock: &mut impl Clock,
    ) {
        let (Some(waiter), Some(awaited)) = (self.entry(parent), self.entry(child)) else { return };
        if !matches!(waiter.phase, Phase::Running | Phase::CallerRunning)
            || matches!(awaited.phase, Phase::Ended(_))
        {
            return;
        }
        let shared_key = awaited.key.filter(|key| waiter.key == Some(*key));
        self.waits.forget_child(child.id());
        self.waits.parents.insert(child.id(), (parent.id(), until));
        self.waits.children.entry(parent.id()).or_default().insert(child.id());

        // Room in the queue may still come from other keys; a place in this key cannot.
        if let (Some(key), Some(cap), Until::Ended) = (shared_key, self.config.per_key, until) {
            let entries = &self.backlog.entries;
            let waiting = self.waits.children.keys().filter(|id| entries[**id].key == Some(key));
            if self.is_waiting(child.id())
                && waiting.count() >= cap
                && !self.waits_on_started(parent.id())
                && self.holders_that_wait_for(key) >= cap
            {
                self.end_waiting(child.id(), End::Deadlock);
            }
        }
        self.settle(clock);
    }

    /// The parent of this task no longer waits for it.
    pub fn stop_waiting_for(&mut self, child: Ticket) {
        if self.entry(child).is_some() {
            self.waits.forget_child(child.id());
        }
    }

    fn is_waiting(&self, id: Id) -> bool {
        matches!(self.backlog.entries[id].phase, Phase::Blocked | Phase::Queued)
    }

    fn waits_on_started(&self, parent: Id) -> bool {
        self.waits.children[&parent].iter().any(|child| !self.is_waiting(*child))
    }

    /// How many of a key's running tasks wait, directly or through others, for a place in that key.
    fn holders_that_wait_for(&self, key: Id) -> usize {
        let has_key = |id: &Id| self.backlog.entries[*id].key == Some(key);
        let needs_place = |child: &Id| {
            has_key(child) && self.is_waiting(*child) && self.waits.parents[child].1 == Until::Ended
        };
        let mut stuck = BTreeSet::new();
        for (parent, children) in &self.waits.children {
            let mut next = children.iter().any(needs_place).then_some(*parent);
            while let Some(id) = next.filter(|id| stuck.insert(*id)) {
                next = self.waits.parents.get(&id).map(|(parent, _)| *parent);
            }
        }
        stuck.into_iter().filter(has_key).count()
    }

    /// A task to give up on, if every running task waits for another and none can start.
    #[cold]
    pub(super) fn deadlocked(&mut self) -> Option<Id> {
        let all_wait = self.waits.children.len() == self.running + self.caller_running;
        // A pause, like `rate`, a hold or a probe, only puts a start off.
        let workers = self.config.workers;
        if !all_wait || workers == 0 || (self.running < workers && self.could_start()) {
            return None;
        }
        self.waits.parents.keys().copied().find(|child| self.is_waiting(*child))
    }

    /// While every running task waits: whether a free worker has a task to start, or will have one
    /// that frees a key or ends a wait.
    fn could_start(&mut self) -> bool {
        self.backlog.skip_capped_keys();
        let Self { backlog, waits, .. } = &*self;
        let running_holders = waits.children.keys().filter(|id| backlog.entries[**id].holds_key);
        backlog.classes.iter().any(|class| backlog.candidate(class).is_some())
            || backlog.key_holders > running_holders.count()
            || waits.parents.keys().any(|child| backlog.entries[*child].phase == Phase::Scheduled)
    }
}
