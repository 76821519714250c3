//! The deadlocks that tasks cause by waiting for other tasks of the same pool.
//!
//! A parent that waits for a child may be waiting for a timeout too, or may have moved on. So a
//! pattern of waits that looks like a deadlock only makes the scheduler ask about each parent in it,
//! and a child ends with [`End::Deadlock`] once all are found to be stuck.

use std::collections::BTreeSet;
use std::time::Duration;

use super::entry::{End, Phase, Ticket};
use super::list::Id;
use super::state::Sched;
use super::waits::{Finding, Until};

impl<T> Sched<T> {
    /// Notes that a running task waits for another. With `only`, it can do nothing else meanwhile.
    pub fn wait_for(&mut self, parent: Ticket, child: Ticket, until: Until, only: bool) {
        let Some(waiter) = self.entry(parent).filter(|waiter| waiter.is_running()) else { return };
        let awaited = self.entry(child).filter(|child| !matches!(child.phase, Phase::Ended(_)));
        let Some(awaited) = awaited else {
            // Its outcome is on its way, and will wake the parent.
            self.waits.findings.remove(&parent.id);
            return;
        };
        // A child that has started may itself be waiting for a place in its parent's key.
        let key = match awaited.is_running() {
            true => waiter.key.filter(|_| self.waits.children.contains_key(&child.id)),
            false => awaited.key.filter(|key| self.may_need_place(*key, until)),
        };
        self.waits.add(parent.id, child.id, until);
        if only {
            self.waits.findings.insert(parent.id, Finding::Stuck(self.now));
        }
        if let Some(key) = key {
            self.end_deadlock_of(self.backlog.hash_of(key));
        }
        self.settle();
    }

    /// The parent of this task no longer waits for it.
    pub fn stop_waiting_for(&mut self, child: Ticket) {
        if self.entry(child).is_some() {
            self.waits.forget_child(child.id);
        }
    }

    /// The next running task that must be [questioned](Self::question).
    #[inline]
    pub fn next_to_ask(&mut self) -> Option<Ticket> {
        self.waits.to_ask.pop().map(|id| self.ticket(id))
    }

    /// If this running task has been asked, forgets the children that it waited for and returns
    /// them. The caller notes anew those that it still waits for, and then [answers](Self::answer).
    pub fn question(&mut self, parent: Ticket) -> Option<Vec<Ticket>> {
        let asked = self.waits.findings.get(&parent.id) == Some(&Finding::Asked);
        let children = asked.then(|| self.waits.forget_children(parent.id))?;
        Some(children.into_iter().map(|id| self.ticket(id)).collect())
    }

    /// Says after how long this running task counts as stuck, or with `None` that something other
    /// than a child can wake it.
    pub fn answer(&mut self, parent: Ticket, stuck_after: Option<Duration>) {
        if let Some(finding @ Finding::Asked) = self.waits.findings.get_mut(&parent.id) {
            *finding = stuck_after.map_or(Finding::Free, |after| Finding::Stuck(self.now + after));
        }
        self.end_key_deadlocks();
        self.settle();
    }

    /// This running task has been woken, so its answer no longer holds.
    pub fn retract(&mut self, parent: Ticket) {
        self.waits.findings.remove(&parent.id);
        self.end_key_deadlocks();
        self.settle();
    }

    /// This task, the one that waits for it, and so on.
    pub fn with_parents(&self, task: Ticket) -> Vec<Ticket> {
        let mut chain = vec![task];
        let mut id = task.id;
        while let Some((parent, _)) = self.waits.parents.get(&id)
            && !chain.contains(&self.ticket(*parent))
        {
            id = *parent;
            chain.push(self.ticket(id));
        }
        chain
    }

    /// Notes that this running task waits for the pool's other tasks to end.
    pub fn await_others(&mut self, task: Ticket) {
        self.waits.awaiting_others.push(task);
        self.apply_tuned_limit();
        self.settle();
    }

    /// Undoes one call of [`await_others`](Self::await_others), or with `None` all. Says whether any
    /// is left.
    pub fn stop_awaiting_others(&mut self, task: Option<Ticket>) -> bool {
        let awaiting = &mut self.waits.awaiting_others;
        match task {
            Some(task) => _ = awaiting.extract_if(.., |other| *other == task).next(),
            None => awaiting.clear(),
        }
        self.apply_tuned_limit();
        !self.waits.awaiting_others.is_empty()
    }

    /// The running tasks that wait for the others, and all that wait for one of those.
    pub fn behind_others(&self) -> BTreeSet<Ticket> {
        let awaiting = self.waits.awaiting_others.iter().filter(|task| self.runs(**task));
        awaiting.flat_map(|task| self.with_parents(*task)).collect()
    }

    /// If no task can get further until one that awaits the others or one of `idle` does, returns
    /// the waiting children that the other running tasks are stuck on. It may ask about those.
    pub fn stuck_on(&mut self, idle: &BTreeSet<Ticket>) -> Option<Vec<Ticket>> {
        let running = self.running + self.caller_running;
        if running > self.waits.awaiting_others.len() + idle.len() + self.waits.children.len() {
            return None;
        }
        let idle = idle.iter().copied().filter(|task| self.runs(*task));
        let passive = BTreeSet::from_iter(idle.chain(self.behind_others()).map(|task| task.id));
        let parents = self.waits.children.keys().copied().filter(|id| !passive.contains(id));
        let parents = Vec::from_iter(parents);
        if passive.len() + parents.len() < running
            || (self.has_more_to_start() && self.running < self.limit)
            || !self.waits.all_stuck(parents.iter().copied(), self.now)
        {
            return None;
        }
        let children = parents.iter().flat_map(|parent| &self.waits.children[parent]);
        let waiting = children.filter(|child| !self.backlog.entries[**child].is_running());
        Some(waiting.map(|child| self.ticket(*child)).collect())
    }

    fn runs(&self, task: Ticket) -> bool {
        self.entry(task).is_some_and(|entry| entry.is_running())
    }

    /// Whether a free worker would have a task to start, now or in time.
    fn has_more_to_start(&mut self) -> bool {
        self.backlog.vet_turns(self.now);
        let backlog = &self.backlog;
        backlog.classes.iter().any(|class| backlog.candidate(class).is_some())
            || (backlog.queued > 0 && backlog.has_sleeping_keys())
            || !self.scheduled.is_empty()
    }

    /// How many accepted tasks have not ended.
    pub fn unfinished(&self) -> usize {
        self.running + self.caller_running + self.waiting()
    }

    fn is_waiting(&self, id: Id) -> bool {
        matches!(self.backlog.entries[id].phase, Phase::Blocked | Phase::Queued)
    }

    pub(super) fn end_key_deadlocks(&mut self) {
        for hash in std::mem::take(&mut self.waits.suspect_keys) {
            self.end_deadlock_of(hash);
        }
    }

    /// Ends a child if all the holders of this key wait for nothing but a place in that key.
    fn end_deadlock_of(&mut self, hash: u64) {
        let cap = self.backlog.rules.limits(hash).per_key;
        let Some((key, cap)) = self.backlog.key_of(hash).zip(cap) else { return };
        let holders = self.waits.children.keys().copied();
        let holders = holders.filter(|id| self.backlog.entries[*id].key == Some(key));
        let may_need = |(child, (_, until)): (&Id, &(Id, Until))| {
            self.waits_in(*child, key) && self.may_need_place(key, *until)
        };
        if holders.clone().count() < cap || !self.waits.parents.iter().any(may_need) {
            return;
        }
        let (parents, victims): (Vec<_>, Vec<_>) =
            holders.filter_map(|holder| self.waits_only_for(holder, key)).unzip();
        self.waits.suspect_keys.insert(hash);
        if victims.len() >= cap && self.waits.all_stuck(parents.concat(), self.now) {
            self.end_waiting(victims[0], End::Deadlock);
        }
    }

    fn waits_in(&self, child: Id, key: Id) -> bool {
        self.is_waiting(child) && self.backlog.entries[child].key == Some(key)
    }

    /// Room in the queue may still come from other keys, but neither a place in a key nor room under
    /// its `queue_per_key` can.
    fn may_need_place(&self, key: Id, until: Until) -> bool {
        let limits = self.backlog.rules.limits(self.backlog.hash_of(key));
        until == Until::Ended || limits.queue_per_key.is_some()
    }

    /// Whether this child's parent cannot go on until a task has had a place in this key. A child
    /// that its parent only wants accepted needs none while its key has room.
    fn needs_place(&self, child: Id, key: Id) -> bool {
        self.waits_in(child, key)
            && (self.waits.parents[&child].1 == Until::Ended || self.backlog.is_key_full(child))
    }

    /// If every chain of waits from this holder ends at a task that needs a place in this key,
    /// returns the running tasks along those chains and the task at the end of one.
    fn waits_only_for(&self, holder: Id, key: Id) -> Option<(Vec<Id>, Id)> {
        let (mut parents, mut last, mut unvisited) = (Vec::new(), None, vec![holder]);
        while let Some(id) = unvisited.pop() {
            match self.waits.children.get(&id) {
                Some(children) => {
                    parents.push(id);
                    // A task has one parent, so only a chain back to the holder can be a circle.
                    unvisited.extend(children.iter().filter(|child| **child != holder));
                }
                None if self.needs_place(id, key) => last = Some(id),
                None => return None,
            }
        }
        Some((parents, last?))
    }

    /// A task to give up on, if every running task is stuck waiting for another and none can start.
    #[cold]
    pub(super) fn deadlocked(&mut self) -> Option<Id> {
        let all_wait = self.waits.children.len() == self.running + self.caller_running;
        // A pause, like `rate`, a hold or a cap, only puts a start off.
        let workers = self.config.workers;
        if !all_wait || workers == 0 || (self.running < workers && self.could_start()) {
            return None;
        }
        let victim = self.waits.parents.keys().copied().find(|child| self.is_waiting(*child))?;
        let parents = Vec::from_iter(self.waits.children.keys().copied());
        self.waits.all_stuck(parents, self.now).then_some(victim)
    }

    /// While every running task waits: whether a free worker has a task to start, or will have one
    /// that frees a key or ends a wait.
    fn could_start(&mut self) -> bool {
        self.backlog.vet_turns(self.now);
        let Self { backlog, waits, .. } = &*self;
        let running_holders = waits.children.keys().filter(|id| backlog.entries[**id].holds_key);
        backlog.classes.iter().any(|class| backlog.candidate(class).is_some())
            || backlog.has_sleeping_keys()
            || backlog.key_holders > running_holders.count()
            || waits.parents.keys().any(|child| backlog.entries[*child].phase == Phase::Scheduled)
    }
}
