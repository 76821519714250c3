//! Starting and finishing attempts.

use std::time::Duration;

use super::backlog::{Candidate, Class};
use super::entry::{End, Phase, Ticket};
use super::list::Id;
use super::order::{Choice, ClassOrder};
use super::settings::Schedule;
use super::state::Sched;
use super::time::Time;

/// The generation, the limit and the end of any hold.
pub type Terms = (u64, usize, Option<Time>);

impl<T> Sched<T> {
    /// Restores rule 3.
    #[inline]
    pub(super) fn settle(&mut self) {
        loop {
            self.start_all();
            while self.backlog.blocked > 0
                && self.backlog.room_taken() < self.config.queue
                && let Some(id) = self.next_to_admit()
            {
                self.admit(id);
            }
            if self.waits.is_empty() {
                return;
            }
            if self.apply_tuned_limit() {
                continue;
            }
            if std::mem::take(&mut self.waits.changed) && !self.waits.suspect_keys.is_empty() {
                self.end_key_deadlocks();
                continue;
            }
            let Some(id) = self.deadlocked() else { return };
            self.end_waiting(id, End::Deadlock);
        }
    }

    /// Starts tasks while rule 2 and the rate allow.
    #[inline]
    pub(super) fn start_all(&mut self) {
        if self.config.queue_timeout.is_some() {
            self.expire();
        }
        #[cfg(feature = "daemon")]
        if self.passing_count() > 0 && !self.passing.went_last {
            self.start_passing();
        }
        let (mut awaited, mut lease_awaited) = (false, false);
        while self.running < self.limit
            && self.backlog.queued + self.backlog.blocked > 0
            && !self.is_held()
            && let Some((id, choice)) = self.next_to_start()
        {
            lease_awaited = self.lease.as_ref().is_some_and(|lease| !lease.allows(self.now));
            if lease_awaited {
                break;
            }
            awaited = self.bucket.as_mut().is_some_and(|bucket| !bucket.take(self.now));
            if awaited {
                break;
            }
            if let Some(lease) = &mut self.lease {
                lease.spend(self.now);
            }
            let probe =
                self.probe_depth.and_then(|depth| self.backlog.further_back(id, depth, self.now));
            let id = probe.unwrap_or(id);
            if let Some(choice) = choice {
                self.start_order.started(choice);
            }
            if self.backlog.entries[id].phase == Phase::Blocked {
                self.accept(id);
            }
            self.backlog.remove(id);
            self.start(id, Phase::Running);
            self.note(id);
            #[cfg(feature = "daemon")]
            if self.passing.went_last {
                self.passing.went_last = false;
            }
        }
        if let Some(bucket) = &mut self.bucket {
            bucket.awaited = awaited;
        }
        if let Some(lease) = &mut self.lease {
            lease.set_awaited(lease_awaited, self.now);
        }
        #[cfg(feature = "daemon")]
        while self.passing_count() > 0 && self.start_passing() {}
    }

    /// The waiting task that should take a free worker, and the choice of its class if any was made.
    #[inline]
    fn next_to_start(&mut self) -> Option<(Id, Option<Choice>)> {
        self.backlog.vet_turns(self.now);
        match &self.backlog.classes[..] {
            [only] => Some((self.backlog.candidate(only)?.id, None)),
            _ => self.choose_class(),
        }
    }

    fn choose_class(&self) -> Option<(Id, Option<Choice>)> {
        let backlog = &self.backlog;
        let candidate = |class: &Class| backlog.candidate(class);
        let others = backlog.classes.iter().filter(|class| candidate(class).is_none());
        let workers = self.limit - others.map(|class| class.running).sum::<usize>();
        let choice =
            self.start_order.choose(&self.config, self.now, workers, backlog.heads(candidate))?;
        Some((candidate(&backlog.classes[choice.class])?.id, Some(choice)))
    }

    /// The blocked submitter that should take a free place in the queue.
    fn next_to_admit(&mut self) -> Option<Id> {
        let backlog = &self.backlog;
        let fair = backlog.rules.fair;
        let next_of = |class: &Class| match fair {
            true => backlog.best_claim(class).map(|claim| claim.task),
            false => class.blocked.head(),
        };
        let first = |class: &Class| -> Option<Candidate> { Some(backlog.at(next_of(class)?)) };
        let heads = backlog.heads(first);
        let class = if self.config.schedule == Schedule::Priority {
            let choice = self.admit_order.choose(&self.config, self.now, self.limit, heads)?;
            self.admit_order.started(choice);
            choice.class
        } else if fair {
            let claims = backlog.classes.iter().filter_map(|class| backlog.best_claim(class));
            return claims.min().map(|claim| claim.task);
        } else {
            ClassOrder::first_in(heads)?.class
        };
        next_of(&backlog.classes[class])
    }

    /// Gives a worker to a task that is in no list.
    #[inline]
    pub(super) fn start(&mut self, id: Id, phase: Phase) {
        let entry = &mut self.backlog.entries[id];
        (entry.phase, entry.order) = (phase, self.cohorts.current.generation);
        entry.place = Some(self.cohorts.current.tasks.insert((id, self.now)));
        if phase == Phase::Running {
            self.running += 1;
            self.backlog.classes[usize::from(entry.class)].running += 1;
        } else {
            self.caller_running += 1;
        }
        if let Some(key) = entry.key {
            entry.holds_key = true;
            self.backlog.start_key(key, self.now);
        }
    }

    /// The code of a task that has its worker is about to run. Its wait ends and its run begins.
    #[inline]
    pub fn begin(&mut self, ticket: Ticket) {
        self.begin_at(ticket, self.now);
    }

    /// The same, told afterwards. Told twice in one attempt, it does nothing more.
    #[inline]
    pub fn begin_at(&mut self, ticket: Ticket, at: Time) {
        let entry = &mut self.backlog.entries[ticket.id];
        if !entry.begun {
            let tally = &mut self.backlog.classes[usize::from(entry.class)].tally;
            tally.wait.record(at.nanos_since(entry.arrived));
            (entry.arrived, entry.begun) = (at, true);
        }
    }

    /// Leaves the time that a task has had its worker so far out of its wait.
    #[cfg(feature = "tower")]
    pub fn forget_wait(&mut self, ticket: Ticket) {
        self.backlog.entries[ticket.id].arrived = self.now;
    }

    /// Whether this task has had its worker for so long, without beginning, that the `rate` or an
    /// adaptive limit has given its place to another. All such tasks could otherwise begin at once.
    #[cfg(feature = "tower")]
    pub fn has_outdated_start(&self, ticket: Ticket) -> bool {
        /// Any task may begin this late on a busy runtime.
        const USUAL_DELAY: Duration = Duration::from_millis(50);
        let is_current = |entry: &&super::entry::Entry<T>| {
            entry.is_running() && entry.generation() == self.cohorts.current.generation
        };
        let Some(place) = self.entry(ticket).filter(is_current).and_then(|entry| entry.place)
        else {
            return false;
        };
        let age = self.now.since(self.cohorts.current.tasks[place].1);
        let starts_since =
            self.config.rate.map_or(0.0, |rate| rate.starts_per_second()) * age.as_secs_f64();
        (age > USUAL_DELAY && starts_since > 1.0) || self.is_uncounted(ticket)
    }

    /// Whether an adaptive limit no longer counts this running task.
    pub fn is_uncounted(&self, ticket: Ticket) -> bool {
        self.tuner.as_ref().is_some_and(|tuner| tuner.is_uncounted(ticket.id))
    }

    /// Whether the limit in force leaves no worker free.
    pub fn is_at_limit(&self) -> bool {
        self.running >= self.limit
    }

    /// All that decides whether a task which has its worker would get it again.
    pub fn terms(&self) -> Terms {
        (self.cohorts.current.generation, self.limit, self.held_until)
    }

    /// Whether this task has a worker that the present [`terms`](Self::terms) would not give it.
    pub fn has_outdated_worker(&self, ticket: Ticket) -> bool {
        self.entry(ticket).filter(|entry| entry.is_running()).is_some_and(|entry| {
            entry.generation() != self.cohorts.current.generation
                || self.running > self.limit
                || self.is_held()
        })
    }

    /// Takes some time out of what will count as a running task's run time.
    #[cfg(feature = "daemon")]
    pub fn discount(&mut self, ticket: Ticket, time: Duration) {
        let now = self.now;
        if let Some(entry) = self.entry_mut(ticket) {
            entry.arrived = now.min(entry.arrived + time);
        }
    }

    /// Ends a running task and forgets it.
    #[inline(always)]
    pub fn finish(&mut self, ticket: Ticket, end: End) -> T {
        self.end_running(ticket.id, end);
        self.release(ticket)
    }

    /// The same, told afterwards. The time since does not count as the task's run time.
    #[inline(always)]
    pub fn finish_at(&mut self, ticket: Ticket, end: End, at: Time) -> T {
        self.set_time(at);
        self.backlog.entries[ticket.id].arrived.0 += self.now.0 - at.0;
        self.finish(ticket, end)
    }

    fn end_running(&mut self, id: Id, end: End) {
        self.stop_running(id, Some(end));
        self.end(id, end, true);
        self.settle();
    }

    /// Sends a running task back to wait: for `backoff` if the attempt counts as one, else only
    /// for its turn, with its `queue_timeout` still counting. Its key's other tasks stay behind it.
    pub fn retry(&mut self, ticket: Ticket, backoff: Option<Duration>) {
        self.stop_running(ticket.id, backoff.map(|_| End::Failed));
        self.backlog.totals_of(ticket.id).retried += 1;
        let entry = &mut self.backlog.entries[ticket.id];
        match backoff {
            Some(backoff) => {
                entry.attempts = entry.attempt();
                self.schedule(ticket.id, self.now + backoff);
            }
            None => self.backlog.put_back(ticket.id, self.now),
        }
        self.abandon_if_stalled();
        self.settle();
    }

    /// `end` is how the attempt went, unless its task is put back.
    #[inline(always)]
    fn stop_running(&mut self, id: Id, end: Option<End>) {
        if self.tuner.is_some() {
            self.tune_by_end(id, end);
        }
        let entry = &mut self.backlog.entries[id];
        let class = &mut self.backlog.classes[usize::from(entry.class)];
        if std::mem::take(&mut entry.begun) {
            class.tally.run.record(self.now.nanos_since(entry.arrived));
            if self.config.schedule == Schedule::Weighted && entry.phase == Phase::Running {
                let ran = self.now.since(entry.arrived);
                self.start_order.charge(entry.class.into(), class.weight, ran);
            }
        }
        if entry.phase == Phase::Running {
            self.running -= 1;
            class.running -= 1;
        } else {
            self.caller_running -= 1;
        }
        self.cohorts.leave(entry.generation(), entry.place.take().expect("a running task"));
        if !self.waits.is_empty() {
            self.waits.stopped_running(id);
        }
    }

    /// How many running tasks started in the current generation.
    pub fn running_in_current(&self) -> usize {
        self.cohorts.current.tasks.len()
    }

    /// The next old generation whose last task has stopped.
    #[inline]
    pub fn next_drained(&mut self) -> Option<u64> {
        self.cohorts.drained.pop()
    }

    pub fn running_tickets(&self) -> Vec<Ticket> {
        self.cohorts.tasks().map(|id| self.ticket(id)).collect()
    }
}
