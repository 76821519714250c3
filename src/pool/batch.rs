//! Batches, by which the workers on one thread get through a backlog with few turns of the lock.
//!
//! Each turn moves the scheduler's memory to the core that takes it, which costs more than a brief
//! task does. So a turn may open a batch for its thread: it lends that some tasks which the scheduler
//! has started, and the workers there take those and write down their ends without the pool's lock.
//! The batch decides nothing. Closing it tells the scheduler what happened and returns what is left.
//!
//! 1. A turn that could tell the difference closes every batch first; see [`Dispatcher::turn`].
//! 2. A worker that has yielded is on its way for each task that is lent and each end that is written
//!    down. One that finds no task closes every batch, so the last of them leaves nothing behind.
//!
//! [`Dispatcher::turn`]: super::dispatcher::Dispatcher::turn

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::effects::Effects;
use super::runtime::{Mutex, OwnCacheLines, thread_number};
use super::state::{DispatchState, Holder};
use super::work::{WaitingFuture, Work};
use super::workers::WorkerId;
use crate::sched::{End, Ticket, Time};

/// Another thread closes a batch that is older, since a long poll may be holding up its tasks.
const LONGEST_OPEN: Duration = Duration::from_micros(200);

/// A future that the scheduler has started, and that has yet to meet a worker.
pub struct Lent {
    pub ticket: Ticket,
    pub future: Arc<dyn WaitingFuture>,
    /// The pool's `timeout` in the task's generation.
    pub timeout: Option<Duration>,
}

/// How a task's last attempt went.
#[derive(Clone, Copy)]
pub struct Finished {
    pub ticket: Ticket,
    pub end: End,
    pub began: Time,
    pub at: Time,
}

enum Event {
    Taken(Ticket, WorkerId, Time),
    Finished(Finished),
}

#[derive(Default)]
struct Batch {
    is_open: bool,
    lent: VecDeque<Lent>,
    events: Vec<Event>,
}

/// A batch for each of the runtime's threads. Two threads may share one, which only costs time.
#[derive(Clone)]
pub struct Batches(Arc<[OwnCacheLines<Mutex<Batch>>]>);

impl Batches {
    /// With no other threads there is nothing to gain, and so there are none.
    pub fn new(other_threads: usize) -> Self {
        let count = if other_threads == 0 { 0 } else { other_threads + 1 };
        Self((0..count).map(|_| OwnCacheLines(Mutex::new(Batch::default()))).collect())
    }

    /// Which is the calling thread's.
    #[inline]
    pub fn own(&self) -> Option<usize> {
        thread_number().checked_rem(self.0.len() as u32).map(|index| index as usize)
    }

    /// The oldest task that is lent to this thread, for a worker that has yielded.
    #[inline]
    pub fn take(&self, worker: WorkerId, now: Time) -> Option<Lent> {
        let mut batch = self.0[self.own()?].0.lock();
        let lent = batch.lent.pop_front()?;
        batch.events.push(Event::Taken(lent.ticket, worker, now));
        Some(lent)
    }

    /// False if this thread has no open batch. Otherwise the worker must yield.
    #[inline]
    pub fn finish(&self, finished: Finished) -> bool {
        let Some(own) = self.own() else { return false };
        let mut batch = self.0[own].0.lock();
        if batch.is_open {
            batch.events.push(Event::Finished(finished));
        }
        batch.is_open
    }
}

/// The pool's account of its batches.
pub struct OpenBatches {
    /// Each open batch and when it was opened, oldest first.
    open: Vec<(usize, Time)>,
    /// The latest task whose submitter waits for the worker itself, and must get that without delay.
    pub last_awaited: Option<Ticket>,
    all: Batches,
}

impl OpenBatches {
    pub fn new(all: Batches) -> Self {
        Self { open: Vec::new(), last_awaited: None, all }
    }
}

impl DispatchState {
    /// Opens this thread's batch with up to `most` tasks, if the pool is in a state for that.
    #[inline]
    pub fn open_batch(&mut self, own: usize, most: usize) {
        let awaited = self.batches.last_awaited.and_then(|ticket| self.sched.entry(ticket));
        if !self.sched.has_plain_backlog()
            || awaited.is_some_and(|entry| !entry.is_running())
            || !self.workers.have_yielded_for(self.ready.len())
        {
            return;
        }
        self.batches.open.push((own, self.sched.now()));
        let mut batch = self.batches.all.0[own].0.lock();
        batch.is_open = true;
        while batch.lent.len() < most
            && let Some(&ticket) = self.ready.front()
            && let Some(entry) = self.sched.entry_mut(ticket)
            && let Some(future) = entry.load.lend()
        {
            let generation = entry.generation();
            let timeout = self.generation(generation).config.timeout;
            batch.lent.push_back(Lent { ticket, future, timeout });
            self.ready.pop_front();
        }
        self.workers.set_aside(batch.lent.len());
    }

    #[inline]
    pub fn close_batches(&mut self, effects: &mut Effects) {
        while let Some((index, _)) = self.batches.open.pop() {
            self.close_batch(index, effects);
        }
    }

    /// Closes this thread's batch and any that is too old. Returns how many workers they had use for.
    #[inline]
    pub fn close_due_batches(&mut self, own: usize, effects: &mut Effects) -> usize {
        let (mut workers, now) = (0, self.sched.now());
        let is_due = |&(index, opened): &(usize, Time)| index == own || opened + LONGEST_OPEN < now;
        while let Some(place) = self.batches.open.iter().rposition(is_due) {
            let (index, _) = self.batches.open.remove(place);
            workers += self.close_batch(index, effects);
        }
        workers
    }

    #[inline(never)]
    fn close_batch(&mut self, index: usize, effects: &mut Effects) -> usize {
        let batches = self.batches.all.clone();
        let mut batch = batches.0[index].0.lock();
        let mut workers = batch.lent.len();
        self.workers.put_back(workers);
        while let Some(Lent { ticket, future, .. }) = batch.lent.pop_back() {
            let entry = self.sched.entry_mut(ticket).expect("nothing ends a task that is lent");
            entry.load = Holder::Pool(Work::Future(future));
            self.ready.push_front(ticket);
        }
        batch.is_open = false;
        for event in batch.events.drain(..) {
            match event {
                // If it ended on another thread, the scheduler may have heard of that already.
                Event::Taken(ticket, worker, at) => {
                    if let Some(entry) = self.sched.entry_mut(ticket) {
                        entry.load = Holder::Worker(worker);
                        self.sched.begin_at(ticket, at);
                    }
                }
                Event::Finished(finished) => {
                    self.finish(finished, effects);
                    self.workers.step_aside();
                    workers += 1;
                }
            }
        }
        workers
    }

    /// Ends a task that a worker has run. Its beginning may still lie in another thread's batch.
    #[inline(always)]
    pub fn finish(&mut self, Finished { ticket, end, began, at }: Finished, effects: &mut Effects) {
        // The worker would otherwise park, only to be called again at the end of the turn.
        if self.sched.waiting() == 0 {
            self.close_inbox(effects);
        }
        self.sched.begin_at(ticket, began);
        self.sched.finish_at(ticket, end, at);
        self.dispatch(effects);
    }
}

#[cfg(all(test, not(feature = "model")))]
mod tests {
    use super::*;
    use crate::sched::OwnerId;
    use crate::{Config, Pool};

    #[test]
    fn tasks_lent_to_a_thread_that_is_held_up_go_back_to_the_front_of_the_line() {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).build().unwrap();
        let _inside = runtime.enter();
        let pool = Pool::new(Config::new(3)).unwrap();
        pool.cap(Some(0));
        let tickets = [(); 4].map(|()| pool.try_submit(async {}).unwrap().ticket());
        // It all happens in one turn, so that no worker comes between.
        pool.dispatcher().turn(|state, effects| {
            state.sched.cap(OwnerId::BUILT_IN, None);
            state.dispatch(effects);
            state.workers.put_back(3);
            state.open_batch(0, 2);
            state.close_due_batches(1, effects);
            assert_eq!(state.ready, &tickets[2..3]);
            state.sched.set_time(state.sched.now() + 2 * LONGEST_OPEN);
            state.close_due_batches(1, effects);
            assert_eq!(state.ready, &tickets[..3]);
            state.workers.set_aside(3);
            state.cancel_all_waiting(effects);
        });
    }
}
