//! Who gets in.

use std::time::Duration;

use super::entry::Entry;
use super::list::{Id, Links};
use super::time::{Arrival, STRIDE, Stamp};
use super::{Clock, End, Phase, Sched, Schedule, Ticket, Time, WhenFull};

/// What a submitter asks for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request<'a> {
    pub class: Option<&'a str>,
    /// The key's hash.
    pub key: Option<u64>,
    pub delay: Option<Duration>,
}

/// What a submitter will do about a full queue.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Whatever `when_full` says.
    AsConfigured,
    /// Neither wait nor run the task itself.
    None,
    /// Wait, whatever `when_full` says.
    Wait,
}

impl<T> Sched<T> {
    /// Takes a task, blocks it or refuses it. The caller reads the new task's phase itself.
    #[inline]
    pub fn submit(
        &mut self,
        request: &Request,
        patience: Patience,
        load: T,
        clock: &mut impl Clock,
    ) -> Result<Ticket, End> {
        let class = self.screen(request).inspect_err(|end| self.totals.count(*end, false))?;
        let arrival = self.exact_if_needed(clock);
        let ticket = self.insert(class, request.key, load, arrival);
        let id = ticket.id();
        if let Some(delay) = request.delay {
            self.totals.accepted += 1;
            self.schedule(id, clock.now() + delay);
        } else if self.running >= self.limit && self.backlog.queued < self.config.queue {
            // These two shortcuts do what the last branch would.
            self.totals.accepted += 1;
            self.backlog.push(id, Phase::Queued);
        } else if self.running < self.limit
            && self.backlog.queued + self.backlog.blocked == 0
            && self.is_plain(request)
        {
            self.totals.accepted += 1;
            self.start(id, Phase::Running, clock);
        } else {
            self.backlog.push(id, Phase::Blocked);
            self.settle(clock);
            if self.backlog.entries[id].phase == Phase::Blocked {
                self.overflow(id, patience, clock);
            }
        }
        Ok(ticket)
    }

    /// Takes back a task that was accepted before this pool existed, whatever the bounds.
    pub fn restore(
        &mut self,
        request: &Request,
        attempts: u32,
        waited: Duration,
        load: T,
        clock: &mut impl Clock,
    ) -> Ticket {
        let class = request.class.map_or(0, |name| self.backlog.class_or_new(name));
        self.stop_sampling(clock.now());
        // Expiry looks at the head of a class's queue, so the queue must stay in order of age.
        let ahead = self.backlog.classes[usize::from(class)].queued.tail();
        let ahead = ahead.map(|id| &self.backlog.entries[id]);
        let at = (clock.now() - waited)
            .max(ahead.map_or(Time(i64::MIN), |ahead| ahead.since.max(ahead.arrived)));
        let ticket = self.insert(class, request.key, load, Arrival { at, sample: 1 });
        self.totals.accepted += 1;
        let entry = &mut self.backlog.entries[ticket.id()];
        entry.attempts = attempts;
        match request.delay {
            Some(delay) => {
                if let Some(key) = entry.key.filter(|_| attempts > 0) {
                    entry.holds_key = true;
                    self.backlog.hold_key(key);
                }
                self.schedule(ticket.id(), clock.now() + delay);
            }
            None => self.backlog.push(ticket.id(), Phase::Queued),
        }
        self.settle(clock);
        ticket
    }

    /// The task's class, unless it is refused whatever room the queue has.
    #[inline]
    fn screen(&self, request: &Request) -> Result<u16, End> {
        if self.closed {
            return Err(End::Closed);
        }
        let class = request.class.map_or(Some(0), |name| self.backlog.listed_class(name));
        let class = class.ok_or(End::UnknownClass)?;
        // Tasks that fall due join the queue even if it is full, so delaying one counts those too.
        let overflow =
            request.delay.map_or(0, |_| self.backlog.queued.saturating_sub(self.config.queue));
        if self.scheduled.len() + overflow >= self.config.max_scheduled {
            return Err(End::Full);
        }
        Ok(class)
    }

    #[inline]
    fn is_plain(&self, request: &Request) -> bool {
        request.key.is_none() && self.bucket.is_none() && self.held_until.is_none()
    }

    #[inline]
    pub(super) fn insert(
        &mut self,
        class: u16,
        key: Option<u64>,
        load: T,
        arrival: Arrival,
    ) -> Ticket {
        let Arrival { at: since, sample } = arrival;
        self.version = self.version.wrapping_add(1);
        self.backlog.classes[usize::from(class)].tasks += 1;
        let (version, key) = (self.version, key.map(|hash| self.backlog.join_key(hash)));
        let entry = || Entry {
            load,
            phase: Phase::Blocked,
            version,
            class,
            key,
            attempts: 0,
            order: 0,
            arrived: since,
            since,
            sample,
            holds_key: false,
            put_back: false,
            links: [Links::NEW; 2],
        };
        Ticket::new(self.backlog.entries.insert(entry), self.version)
    }

    /// A new task's arrival. `redate` does for the lane what `redate_skipped` does for the queue.
    #[inline]
    pub(super) fn arrival(
        &mut self,
        clock: &mut impl Clock,
        redate: impl FnOnce(Time, Time),
    ) -> Arrival {
        let sample = match self.sampler.stamp(clock) {
            Stamp::Skipped => 0,
            Stamp::Timed(sample) => sample,
            Stamp::AfterLull { began } => {
                self.redate_skipped(began, clock.now());
                redate(began, clock.now());
                1
            }
        };
        Arrival { at: self.sampler.last, sample }
    }

    #[inline]
    fn exact_if_needed(&mut self, clock: &mut impl Clock) -> Arrival {
        let arrival = self.arrival(clock, |_, _| {});
        let exact = self.has_timeouts || self.config.schedule == Schedule::Priority;
        Arrival { at: if exact { clock.now() } else { arrival.at }, ..arrival }
    }

    pub(super) fn stop_sampling(&mut self, now: Time) {
        self.redate_skipped(self.sampler.last, now);
        self.sampler.stop();
    }

    /// The last few untimed tasks arrived at some time after `estimate`. Dating them now keeps a
    /// timeout that is set later from ending them early.
    fn redate_skipped(&mut self, estimate: Time, now: Time) {
        let entries = &mut self.backlog.entries;
        for list in self.backlog.classes.iter().flat_map(|class| [&class.queued, &class.blocked]) {
            let mut next = list.tail();
            for _ in 0..STRIDE {
                let Some(id) =
                    next.filter(|id| entries[*id].sample == 0 && entries[*id].since == estimate)
                else {
                    break;
                };
                (entries[id].arrived, entries[id].since) = (now, now);
                next = list.before(entries, id);
            }
        }
    }

    /// Applies `when_full` to a new task that found no room.
    fn overflow(&mut self, id: Id, patience: Patience, clock: &mut impl Clock) {
        let may_wait = patience != Patience::None
            && self.backlog.blocked + self.caller_running <= self.config.max_waiters;
        match if patience == Patience::Wait { WhenFull::Block } else { self.config.when_full } {
            WhenFull::CallerRuns if may_wait && self.caller_may_run(id, clock) => {
                self.backlog.remove(id);
                self.totals.accepted += 1;
                self.totals.caller_runs += 1;
                self.start(id, Phase::CallerRunning, clock);
            }
            WhenFull::Block | WhenFull::CallerRuns if may_wait => {}
            WhenFull::DropOldest
                if let Some(victim) = self.next_to_evict(self.backlog.entries[id].class) =>
            {
                self.end_waiting(victim, End::Dropped);
                self.admit(id, clock);
            }
            _ => self.end_waiting(id, End::Full),
        }
    }

    /// `caller-runs` is an exception to `workers` alone. A pause, a hold, a key and the rate bind.
    fn caller_may_run(&mut self, id: Id, clock: &mut impl Clock) -> bool {
        self.config.workers > 0
            && self.limits.cap().is_none()
            && !self.is_held(clock)
            && self.backlog.key_allows(id)
            && self.bucket.as_mut().is_none_or(|bucket| bucket.take(clock.now()))
    }

    /// Moves a blocked task into the queue.
    pub(super) fn admit(&mut self, id: Id, clock: &mut impl Clock) {
        self.backlog.admit(id);
        self.backlog.entries[id].since = clock.now();
        self.accepted(id);
        self.note(id);
    }

    #[inline]
    pub(super) fn accepted(&mut self, id: Id) {
        self.totals.accepted += 1;
        if !self.waits.is_empty() {
            self.waits.accepted(id);
        }
    }
}
