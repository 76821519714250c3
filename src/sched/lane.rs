//! A short cut for the commonest task: no class, key or delay, in a first-in-first-out pool that
//! no clock governs.
//!
//! The lane is the tail of the queue, kept as a bare deque. Its tasks have no entry yet, and a
//! worker that finishes one passes its own entry on to the next. The scheduler knows nothing of
//! them, so before any call to it, other than those made here and `finish`, the lane must be
//! [emptied](Lane::empty_into) into it. That leaves it just as if each task had been submitted to it.

use std::collections::VecDeque;

use super::time::{Arrival, STRIDE};
use super::{Clock, Phase, Sched, Schedule, Ticket, WhenFull};

/// The most tasks that may wait in a pool whose lane is in use, which bounds the cost of emptying it.
const LONGEST: usize = 1 << 14;
/// The same, until tasks arrive so fast that the scheduler's own cost matters.
const LONGEST_WHEN_SLOW: usize = 32;

/// `L` is a task's load, and `W` whatever wakes a submitter.
pub struct Lane<L, W> {
    tasks: VecDeque<L>,
    /// One for each task. Apart, so that each deque's items travel in registers.
    arrivals: VecDeque<Arrival>,
    /// Submitters that wait for room. The first `invited` have been given it, and have no `W` left.
    waiters: VecDeque<(Waiter, Option<W>)>,
    invited: usize,
    waiters_made: u64,
    open: bool,
}

/// Names a submitter that waits in the lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Waiter(u64);

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Offer {
    /// [`Lane::push`] the task.
    Room,
    /// [`Lane::wait`], or ask the scheduler.
    Full,
    AskScheduler,
}

impl<L, W> Default for Lane<L, W> {
    fn default() -> Self {
        let (tasks, arrivals, waiters) = Default::default();
        Self { tasks, arrivals, waiters, invited: 0, waiters_made: 0, open: false }
    }
}

impl<L, W> Lane<L, W> {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.open
    }

    #[inline]
    pub fn offer<T>(&mut self, sched: &Sched<T>) -> Offer {
        self.open = self.open || sched.suits_lane();
        let longest = if sched.is_busy() { LONGEST } else { LONGEST_WHEN_SLOW };
        if !self.open || self.tasks.len() + sched.backlog.queued >= longest {
            Offer::AskScheduler
        } else if self.room(sched) > self.waiters.len() {
            Offer::Room
        } else if sched.is_busy()
            && sched.config.when_full == WhenFull::Block
            && sched.config.submit_timeout.is_none()
            && self.waiters.len() + sched.backlog.blocked + sched.caller_running
                < sched.config.max_waiters
        {
            Offer::Full
        } else {
            Offer::AskScheduler
        }
    }

    #[inline]
    fn room<T>(&self, sched: &Sched<T>) -> usize {
        (sched.config.queue + sched.free_workers())
            .saturating_sub(sched.backlog.queued + self.tasks.len())
    }

    #[inline]
    pub fn push<T>(&mut self, sched: &mut Sched<T>, load: L, clock: &mut impl Clock) {
        let arrival = sched.arrival(clock, |estimate, now| {
            let latest = self.arrivals.iter_mut().rev().take(STRIDE.into());
            latest
                .take_while(|arrival| arrival.is_estimate(estimate))
                .for_each(|arrival| arrival.at = now);
        });
        self.tasks.push_back(load);
        self.arrivals.push_back(arrival);
    }

    /// Submitters that are given room together get it in order, but their tasks queue in the order
    /// in which they come back for it.
    pub fn wait(&mut self, wake: W) -> Waiter {
        self.waiters_made += 1;
        self.waiters.push_back((Waiter(self.waiters_made), Some(wake)));
        Waiter(self.waiters_made)
    }

    /// Gives room to the next submitter, if there is any.
    #[inline]
    pub fn invite<T>(&mut self, sched: &Sched<T>) -> Option<W> {
        if self.invited == self.waiters.len() || self.room(sched) <= self.invited {
            return None;
        }
        self.invited += 1;
        self.waiters[self.invited - 1].1.take()
    }

    /// Whether this submitter was given room. If so it waits no more, and must `push`.
    pub fn come_back(&mut self, waiter: Waiter) -> bool {
        let invited = self
            .waiters
            .binary_search_by_key(&waiter, |(waiter, _)| *waiter)
            .ok()
            .filter(|place| *place < self.invited);
        invited
            .inspect(|place| {
                self.waiters.remove(*place);
                self.invited -= 1;
            })
            .is_some()
    }

    /// Tasks that a free worker could start now.
    #[inline]
    pub fn startable<T>(&self, sched: &Sched<T>) -> usize {
        self.tasks.len().min(sched.free_workers())
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<(L, Arrival)> {
        Some((self.tasks.pop_front()?, self.arrivals.pop_front()?))
    }

    /// Starts the first task, with this as its entry's load. One must be [startable](Self::startable).
    pub fn start<T>(
        &mut self,
        sched: &mut Sched<T>,
        load: T,
        clock: &mut impl Clock,
    ) -> (Ticket, L) {
        let (task, arrival) = self.pop().expect("a startable task");
        (sched.enter(load, arrival, clock), task)
    }

    /// Ends a running task as succeeded and starts the first task in its entry, unless the next
    /// start is not the lane's to make.
    #[inline]
    pub fn relay<T>(
        &mut self,
        sched: &mut Sched<T>,
        ticket: Ticket,
        clock: &mut impl Clock,
    ) -> Option<(Ticket, L)> {
        if !sched.may_relay(ticket) {
            return None;
        }
        let (task, arrival) = self.pop()?;
        Some((sched.relay(ticket, arrival, clock), task))
    }

    /// Closes the lane and gives its tasks entries, with `enter` to make each one's load. Returns
    /// the submitters that waited, in order; each must now be submitted, to wait for room.
    pub fn empty_into<T>(
        &mut self,
        sched: &mut Sched<T>,
        clock: &mut impl Clock,
        mut enter: impl FnMut(Ticket, L, &mut T),
        vacant: impl Fn() -> T,
    ) -> impl Iterator<Item = (Waiter, Option<W>)> {
        (self.open, self.invited) = (false, 0);
        for (task, arrival) in self.tasks.drain(..).zip(self.arrivals.drain(..)) {
            let ticket = sched.enter(vacant(), arrival, clock);
            let entry = &mut sched.backlog.entries[ticket.id()];
            enter(ticket, task, &mut entry.load);
            if entry.phase == Phase::Running {
                sched.note(ticket.id());
            }
        }
        self.waiters.drain(..)
    }
}

impl<T> Sched<T> {
    /// Nothing but a finish can change what starts next, and that is always the oldest.
    fn suits_lane(&self) -> bool {
        let config = &self.config;
        !self.closed
            && self.limit > 0
            && (config.schedule == Schedule::Fifo || self.backlog.classes.len() == 1)
            && (config.per_key.is_none()
                && config.queue_timeout.is_none()
                && self.bucket.is_none()
                && self.held_until.is_none())
            && (self.scheduled.is_empty() && self.waits.is_empty())
    }

    /// Tasks arrive faster than a clock is worth reading.
    #[inline]
    pub fn is_busy(&self) -> bool {
        self.sampler.is_sampling()
    }

    #[cfg(test)]
    pub fn pin_busy(&mut self) {
        self.sampler.pinned = true;
    }

    #[inline]
    fn free_workers(&self) -> usize {
        self.limit.saturating_sub(self.running)
    }

    /// Gives a task from the lane an entry.
    fn enter(&mut self, load: T, arrival: Arrival, clock: &mut impl Clock) -> Ticket {
        let ticket = self.insert(0, None, load, arrival);
        self.totals.accepted += 1;
        if self.running < self.limit {
            self.start(ticket.id(), Phase::Running, clock);
        } else {
            self.backlog.push(ticket.id(), Phase::Queued);
        }
        ticket
    }
}

#[cfg(test)]
mod tests;
