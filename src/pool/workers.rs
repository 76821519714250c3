//! The pool's account of its workers: which are parked, and how many are on their way.
//!
//! Each task that starts gets a worker called for it, as each would get a spawn. Workers take the
//! tasks oldest first, whichever they were called for. A called worker can be stranded, though:
//! tokio keeps the task that a thread woke last where no other thread can steal it. So each of the
//! runtime's other threads may hold up one worker for as long as that thread is busy.

use std::task::Waker;

use slab::Slab;

use super::effects::Effects;

/// Waking a worker costs far less than spawning one, so a pool keeps as many parked as it may run
/// tasks, up to this many.
const MOST_PARKED: usize = 4096;

#[derive(Clone, Copy)]
pub struct WorkerId(u32);

#[derive(Clone, Copy, PartialEq)]
enum Activity {
    Parked,
    Called,
    /// It is in a run queue that any thread can take it from.
    Yielded,
    Busy,
}

#[repr(C)]
pub struct Workers {
    /// Workers that are called, spawned or have yielded, and so will look for a task soon.
    coming: u32,
    yielded: u32,
    /// Tasks that started in this turn, and that no worker has been found for yet.
    unserved: u32,
    parked: Vec<WorkerId>,
    all: Slab<(Waker, Activity)>,
    other_threads: u32,
}

impl Workers {
    pub fn new(other_threads: usize) -> Self {
        Self {
            coming: 0,
            yielded: 0,
            unserved: 0,
            parked: Vec::new(),
            all: Slab::new(),
            other_threads: other_threads as u32,
        }
    }

    /// Takes on a worker that was spawned.
    pub fn join(&mut self, waker: Waker) -> WorkerId {
        WorkerId(self.all.insert((waker, Activity::Called)) as u32)
    }

    pub fn leave(&mut self, id: WorkerId) -> Waker {
        self.all.remove(id.0 as usize).0
    }

    pub fn waker(&self, id: WorkerId) -> Waker {
        self.all[id.0 as usize].0.clone()
    }

    #[inline]
    fn activity(&mut self, id: WorkerId) -> &mut Activity {
        &mut self.all[id.0 as usize].1
    }

    /// Notes that tokio has polled a worker that had no task. False if it is still parked, and only
    /// something left over from an earlier task woke it.
    #[inline]
    pub fn arrive(&mut self, id: WorkerId) -> bool {
        let before = *self.activity(id);
        if before == Activity::Parked {
            return false;
        }
        self.coming -= 1;
        self.yielded -= u32::from(before == Activity::Yielded);
        *self.activity(id) = Activity::Busy;
        true
    }

    #[inline]
    pub fn task_started(&mut self) {
        self.unserved += 1;
    }

    #[inline]
    pub fn task_taken(&mut self) {
        self.unserved = self.unserved.saturating_sub(1);
    }

    /// Notes that this worker will come back for a task after the runtime's other tasks.
    #[inline]
    pub fn step_aside(&mut self, id: WorkerId) {
        *self.activity(id) = Activity::Yielded;
        self.coming += 1;
        self.yielded += 1;
        self.task_taken();
    }

    fn most_parked(&self, limit: usize) -> usize {
        limit.min(MOST_PARKED) + self.other_threads as usize
    }

    /// Calls the parked workers that a pool with this limit has no use for, so that they end.
    pub fn shrink_to(&mut self, limit: usize, effects: &mut Effects) {
        while self.parked.len() > self.most_parked(limit) {
            self.call(effects);
        }
    }

    /// False if enough are parked already.
    pub fn park(&mut self, id: WorkerId, limit: usize) -> bool {
        if self.parked.len() >= self.most_parked(limit) {
            return false;
        }
        *self.activity(id) = Activity::Parked;
        self.parked.push(id);
        true
    }

    /// Whether every worker that is coming may be stranded.
    #[inline]
    pub fn may_all_be_stranded(&self) -> bool {
        self.yielded == 0 && self.coming <= self.other_threads
    }

    /// Calls a worker for each task that started in this turn, unless so many are coming that all
    /// `ready` tasks would be served even with some of them stranded.
    #[inline]
    pub fn call_for(&mut self, ready: usize, effects: &mut Effects) {
        if self.unserved > 0 {
            let lacking = (ready as u32 + self.other_threads).saturating_sub(self.coming);
            for _ in 0..std::mem::take(&mut self.unserved).min(lacking) {
                self.call(effects);
            }
        }
    }

    pub fn call(&mut self, effects: &mut Effects) {
        self.coming += 1;
        match self.parked.pop() {
            Some(id) => {
                *self.activity(id) = Activity::Called;
                effects.wake(self.waker(id));
            }
            None => effects.workers_to_spawn += 1,
        }
    }

    /// Calls the parked workers, so that they end.
    pub fn dismiss(&mut self, effects: &mut Effects) {
        while !self.parked.is_empty() {
            self.call(effects);
        }
    }
}
