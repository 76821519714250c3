//! Who gets in.

use std::time::Duration;

use super::entry::{End, Entry, KeyLimit, Phase, Ticket};
use super::list::Id;
use super::settings::WhenFull;
use super::state::Sched;
use super::time::Time;

/// What a submitter asks for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request<'a> {
    pub class: Option<&'a str>,
    /// The key's hash.
    pub key: Option<u64>,
    /// The key's text, for reports.
    pub key_name: Option<&'a str>,
    pub delay: Option<Duration>,
    pub patience: Patience,
}

/// What a submitter will do about a busy pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Patience {
    /// Whatever `when_full` says.
    #[default]
    AsConfigured,
    /// Take a free worker, or nothing.
    NoQueue,
    /// Neither wait for room nor run the task itself.
    NoWait,
    /// Wait for room, whatever `when_full` says.
    Wait,
    /// Join the queue even if it is full.
    BeyondQueue,
    /// Wait outside the queue, and outside the downstream's cap and hold; see `passing.rs`.
    #[cfg(feature = "daemon")]
    PastDownstream(super::passing::Pass),
    /// Start at once, since another pool has applied the limits; see `passing.rs`.
    #[cfg(feature = "daemon")]
    Regardless,
}

impl<T> Sched<T> {
    /// Takes a task, blocks it or refuses it. The caller reads the new task's phase itself.
    #[inline(always)]
    pub fn submit(&mut self, request: &Request, load: T) -> Result<Ticket, End> {
        let class = self.screen(request)?;
        let id = self.insert(class, request, load, self.now);
        let ticket = Ticket { pool: self.pool, id, version: self.version };
        self.place(id, request);
        Ok(ticket)
    }

    #[inline]
    pub(super) fn place(&mut self, id: Id, request: &Request) {
        let patience = request.patience;
        #[cfg(feature = "daemon")]
        match patience {
            Patience::PastDownstream(pass) => return self.join_passing(id, pass),
            Patience::Regardless => return self.start_regardless(id),
            _ => {}
        }
        if let Some(delay) = request.delay {
            self.backlog.totals_of(id).accepted += 1;
            self.schedule(id, self.now + delay);
        } else if request.key.is_some()
            && self.config.when_full == WhenFull::Reject
            && matches!(patience, Patience::AsConfigured | Patience::NoWait)
            && self.backlog.has_share_of_queue(id, &self.config)
        {
            self.backlog.push(id, Phase::Blocked);
            self.start_or_end(id, End::KeyFull(KeyLimit::QueueShare));
            self.settle();
        } else if self.running >= self.limit
            && self.backlog.room_taken() < self.config.queue
            && !self.backlog.is_key_full(id)
            && patience != Patience::NoQueue
        {
            // This branch and the next do what the last would, in fewer steps.
            self.backlog.totals_of(id).accepted += 1;
            self.backlog.push(id, Phase::Queued);
        } else if self.running < self.limit
            && self.backlog.queued + self.backlog.blocked == 0
            && request.key.is_none()
            && self.bucket.is_none()
            && self.lease.is_none()
            && self.held_until.is_none()
        {
            self.backlog.totals_of(id).accepted += 1;
            self.start(id, Phase::Running);
        } else {
            self.contend(id, patience);
        }
    }

    /// Lets a new task compete with the blocked submitters for a worker or a place.
    #[inline(never)]
    fn contend(&mut self, id: Id, patience: Patience) {
        self.backlog.push(id, Phase::Blocked);
        if patience == Patience::NoQueue {
            self.start_or_end(id, End::Full);
        }
        self.settle();
        if self.backlog.entries[id].phase == Phase::Blocked {
            self.overflow(id, patience);
        }
    }

    /// Refuses a blocked task, unless it can have a worker now.
    fn start_or_end(&mut self, id: Id, refusal: End) {
        self.start_all();
        if self.backlog.entries[id].phase == Phase::Blocked {
            self.end_waiting(id, refusal);
        }
    }

    /// Takes back a task that was accepted before this pool existed, whatever the bounds.
    pub fn restore(
        &mut self,
        request: &Request,
        attempts: u32,
        waited: Duration,
        load: T,
    ) -> Ticket {
        let class = request.class.map_or(0, |name| self.backlog.class_or_new(name));
        let arrived = self.backlog.in_order_of_age(class, self.now - waited);
        let id = self.insert(class, request, load, arrived);
        self.backlog.totals_of(id).accepted += 1;
        let entry = &mut self.backlog.entries[id];
        entry.attempts = attempts;
        match request.delay {
            Some(delay) => {
                if let Some(key) = entry.key.filter(|_| attempts > 0) {
                    entry.holds_key = true;
                    self.backlog.occupy_key(key);
                }
                self.schedule(id, self.now + delay);
            }
            None => self.backlog.push(id, Phase::Queued),
        }
        self.abandon_if_stalled();
        self.settle();
        self.ticket(id)
    }

    /// The task's class, unless it is refused whatever room the queue has. Counts a refusal.
    #[inline]
    fn screen(&mut self, request: &Request) -> Result<u16, End> {
        let class = request.class.map_or(Some(0), |name| self.backlog.listed_class(name));
        // Tasks that fall due join the queue even if it is full, as those `beyond_queue` do, so one
        // bound covers all that are outside it.
        let outside = request.delay.is_some() || request.patience == Patience::BeyondQueue;
        let excess =
            if outside { self.backlog.queued.saturating_sub(self.config.queue) } else { 0 };
        let too_many = self.scheduled.len() + excess >= self.config.max_scheduled;
        let cannot_start = request.delay.is_some() && request.patience == Patience::NoQueue;
        let refusal = match class {
            _ if self.closed => End::Closed,
            None => End::UnknownClass,
            #[cfg(feature = "daemon")]
            Some(class) if matches!(request.patience, Patience::PastDownstream(_)) => {
                return Ok(class);
            }
            Some(_) if too_many || cannot_start => End::Full,
            Some(_)
                if request
                    .key
                    .is_some_and(|key| self.has_scheduled_share(key, excess, outside)) =>
            {
                End::KeyFull(KeyLimit::Scheduled)
            }
            Some(class) => return Ok(class),
        };
        let tally = match class {
            Some(class) => &mut self.backlog.classes[usize::from(class)].tally,
            None => &mut self.backlog.classless,
        };
        tally.totals.count(refusal, false);
        Err(refusal)
    }

    /// Whether a key has as many of the places under `max_scheduled` as are free (rule 6). `excess`
    /// is what the queue takes of them.
    fn has_scheduled_share(&self, hash: u64, excess: usize, outside: bool) -> bool {
        let rules = &self.backlog.rules;
        let Some(key) = self.backlog.key_of(hash).filter(|_| rules.fair) else { return false };
        let key = &self.backlog.keys[key];
        let queued = if outside { key.line.queued_count as usize } else { 0 };
        let beyond = match rules.limits(hash).queue_per_key {
            Some(cap) => queued.saturating_sub(cap),
            None => queued.min(excess),
        };
        key.scheduled as usize + beyond >= self.config.max_scheduled - self.scheduled.len() - excess
    }

    #[inline(always)]
    fn insert(&mut self, class: u16, request: &Request, load: T, arrived: Time) -> Id {
        self.version = self.version.wrapping_add(1);
        self.backlog.classes[usize::from(class)].tasks += 1;
        let key = request.key.map(|hash| self.backlog.join_key(hash, request.key_name));
        self.backlog.entries.insert(Entry::new(load, self.version, class, key, arrived))
    }

    /// Applies `when_full` to a new task that found no room.
    fn overflow(&mut self, id: Id, patience: Patience) {
        // Both counts leave out the newcomer.
        let free = (self.config.max_waiters + 1)
            .saturating_sub(self.backlog.blocked + self.caller_running);
        let key = self.backlog.entries[id].key.filter(|_| self.backlog.rules.fair);
        let own = key.map_or(0, |key| self.backlog.keys[key].line.blocked_count as usize - 1);
        let would_wait = patience != Patience::NoWait && free > 0;
        let may_wait = would_wait && own < free;
        match if patience == Patience::Wait { WhenFull::Block } else { self.config.when_full } {
            _ if patience == Patience::BeyondQueue => self.admit(id),
            WhenFull::CallerRuns if may_wait && self.caller_may_run(id) => {
                self.backlog.remove(id);
                self.accept(id);
                self.backlog.totals_of(id).caller_runs += 1;
                self.start(id, Phase::CallerRunning);
            }
            WhenFull::Block | WhenFull::CallerRuns if may_wait => {}
            WhenFull::Block | WhenFull::CallerRuns if would_wait => {
                self.end_waiting(id, End::KeyFull(KeyLimit::Waiters));
            }
            WhenFull::DropOldest if let Some(victim) = self.backlog.next_to_evict(id) => {
                self.end_waiting(victim, End::Dropped);
                self.admit(id);
                // The key that lost a task may now be below its `queue_per_key`.
                self.settle();
            }
            _ if self.backlog.is_key_full(id) => {
                self.end_waiting(id, End::KeyFull(KeyLimit::Queue))
            }
            _ => self.end_waiting(id, End::Full),
        }
    }

    /// `caller-runs` is an exception to `workers` alone. A pause, a hold, a key and the rate bind.
    fn caller_may_run(&mut self, id: Id) -> bool {
        self.config.workers > 0
            && self.limits.cap().is_none()
            && !self.is_held()
            && self.backlog.key_allows(id, self.now)
            && self.bucket.as_mut().is_none_or(|bucket| bucket.take(self.now))
    }

    /// Moves a blocked task into the queue.
    pub(super) fn admit(&mut self, id: Id) {
        self.backlog.admit(id);
        self.accept(id);
        self.note(id);
    }

    /// Counts a blocked task as accepted, and starts its `queue_timeout`.
    pub(super) fn accept(&mut self, id: Id) {
        self.backlog.entries[id].since = self.now;
        self.backlog.totals_of(id).accepted += 1;
        if !self.waits.is_empty() {
            self.waits.accepted(id);
            // The task may have taken the last of its key's room, for which a child waits.
            self.waits.changed |= self.backlog.entries[id].key.is_some();
        }
    }
}
