//! Starting and finishing attempts, and the generation that each runs in.

use std::time::Duration;

use super::entry::BY_PHASE;
use super::list::{Id, List};
use super::time::Arrival;
use super::{Clock, Draining, End, Phase, Sched, Schedule, Ticket, Time};

/// The running tasks of one generation, oldest first.
#[derive(Default)]
pub struct Cohort {
    pub generation: u64,
    count: usize,
    tasks: List<BY_PHASE>,
}

impl<T> Sched<T> {
    /// Starts tasks while rule 2 and the rate allow.
    #[inline]
    pub(super) fn start_all(&mut self, clock: &mut impl Clock) {
        let mut awaited = false;
        while self.running < self.limit
            && self.backlog.queued + self.backlog.blocked > 0
            && !self.is_held(clock)
            && let Some(id) = self.next_to_start(clock)
        {
            awaited = self.bucket.as_mut().is_some_and(|bucket| !bucket.take(clock.now()));
            if awaited {
                break;
            }
            if self.backlog.entries[id].phase == Phase::Blocked {
                self.backlog.entries[id].since = clock.now();
                self.accepted(id);
            }
            self.backlog.remove(id);
            self.start(id, Phase::Running, clock);
            self.note(id);
        }
        if let Some(bucket) = &mut self.bucket {
            bucket.awaited = awaited;
        }
    }

    #[inline(always)]
    pub(super) fn start(&mut self, id: Id, phase: Phase, clock: &mut impl Clock) {
        let entry = &mut self.backlog.entries[id];
        (entry.phase, entry.order) = (phase, self.current.generation);
        entry.time_start(&mut self.wait_times, self.sampler.last, clock);
        if phase == Phase::Running {
            self.running += 1;
            self.backlog.classes[usize::from(entry.class)].running += 1;
        } else {
            self.caller_running += 1;
        }
        if let Some(key) = entry.key {
            entry.holds_key = true;
            self.backlog.hold_key(key);
        }
        self.current.count += 1;
        self.current.tasks.push_back(&mut self.backlog.entries, id);
    }

    /// Ends a running task and forgets it. `keep` gets its load.
    #[inline]
    pub fn finish<R>(
        &mut self,
        ticket: Ticket,
        end: End,
        clock: &mut impl Clock,
        keep: impl FnOnce(T) -> R,
    ) -> R {
        self.stop_running(ticket.id(), clock);
        self.end(ticket.id(), end, true);
        let kept = self.backlog.entries.remove(ticket.id(), |entry| keep(entry.load));
        self.settle(clock);
        kept
    }

    /// Whether finishing this task would free a worker for a plain task, and change nothing else.
    #[inline]
    pub(super) fn may_relay(&self, ticket: Ticket) -> bool {
        let entry = &self.backlog.entries[ticket.id()];
        self.backlog.queued + self.backlog.blocked == 0
            && self.running <= self.limit
            && (entry.phase, entry.class, entry.key) == (Phase::Running, 0, None)
            && entry.generation() == self.current.generation
    }

    /// Finishes one task and starts another, in the same entry.
    #[inline]
    pub(super) fn relay(
        &mut self,
        ticket: Ticket,
        next: Arrival,
        clock: &mut impl Clock,
    ) -> Ticket {
        if self.current.tasks.tail() != Some(ticket.id()) {
            self.current.tasks.remove(&mut self.backlog.entries, ticket.id());
            self.current.tasks.push_back(&mut self.backlog.entries, ticket.id());
        }
        let entry = &mut self.backlog.entries[ticket.id()];
        entry.time_stop(&mut self.run_times, clock);
        self.totals.succeeded += 1;
        self.totals.accepted += 1;
        self.version = self.version.wrapping_add(1);
        (entry.version, entry.arrived, entry.sample) = (self.version, next.at, next.sample);
        entry.time_start(&mut self.wait_times, self.sampler.last, clock);
        Ticket::new(ticket.id(), self.version)
    }

    /// Sends a running task back to wait: for `backoff` if the attempt counts as one, else only
    /// for its turn, with its `queue_timeout` still counting. Its key's other tasks stay behind it.
    pub fn retry(&mut self, ticket: Ticket, backoff: Option<Duration>, clock: &mut impl Clock) {
        self.stop_running(ticket.id(), clock);
        self.totals.retried += 1;
        let entry = &mut self.backlog.entries[ticket.id()];
        match backoff {
            Some(backoff) => {
                entry.attempts = entry.attempt();
                self.schedule(ticket.id(), clock.now() + backoff);
            }
            None => self.backlog.put_back(ticket.id(), clock.now()),
        }
        self.abandon_if_paused();
        self.settle(clock);
    }

    #[inline]
    fn stop_running(&mut self, id: Id, clock: &mut impl Clock) {
        let entry = &self.backlog.entries[id];
        let class = &mut self.backlog.classes[usize::from(entry.class)];
        if let Some(nanos) = entry.time_stop(&mut self.run_times, clock)
            && self.config.schedule == Schedule::Weighted
            && entry.phase == Phase::Running
        {
            // A microsecond on top, so that tasks too short to measure are shared by weight too.
            class.served +=
                (nanos + 1000) as f64 * f64::from(entry.sample) / f64::from(class.weight);
        }
        if entry.phase == Phase::Running {
            self.running -= 1;
            class.running -= 1;
        } else {
            self.caller_running -= 1;
        }
        if entry.generation() == self.current.generation {
            self.current.count -= 1;
            self.current.tasks.remove(&mut self.backlog.entries, id);
        } else {
            self.leave_old_generation(id);
        }
        if !self.waits.is_empty() {
            self.waits.stopped_running(id);
        }
    }

    #[cold]
    fn leave_old_generation(&mut self, id: Id) {
        let generation = self.backlog.entries[id].generation();
        let index = self.draining.partition_point(|cohort| cohort.generation < generation);
        let cohort = &mut self.draining[index];
        cohort.count -= 1;
        cohort.tasks.remove(&mut self.backlog.entries, id);
        if cohort.count == 0 {
            self.draining.remove(index);
            self.drained.push(generation);
        }
    }

    pub(super) fn begin_generation(&mut self) {
        let next = Cohort { generation: self.current.generation + 1, ..Cohort::default() };
        let old = std::mem::replace(&mut self.current, next);
        if old.count == 0 { self.drained.push(old.generation) } else { self.draining.push(old) }
    }

    /// How many running tasks started in the current generation.
    pub fn running_in_current(&self) -> usize {
        self.current.count
    }

    /// The next old generation whose last task has stopped.
    #[inline]
    pub fn next_drained(&mut self) -> Option<u64> {
        self.drained.pop()
    }

    pub fn running_tickets(&self) -> Vec<Ticket> {
        let running = self
            .backlog
            .entries
            .iter()
            .filter(|(_, entry)| matches!(entry.phase, Phase::Running | Phase::CallerRunning));
        running.map(|(id, entry)| Ticket::new(id, entry.version)).collect()
    }

    pub(super) fn draining(&self, now: Time) -> Vec<Draining> {
        let describe = |cohort: &Cohort| {
            let oldest = now.since(self.backlog.entries[cohort.tasks.head()?].since);
            Some(Draining { generation: cohort.generation, running: cohort.count, oldest })
        };
        self.draining.iter().filter_map(describe).collect()
    }
}
