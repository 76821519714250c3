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

#[repr(C)]
pub struct Workers {
    /// Workers that have been woken or spawned to look for a task.
    called: u32,
    /// Workers that will look for a task soon, from a run queue that any thread can take them from,
    /// less those that batches have tasks for. An open batch may know of more, so it can be negative.
    yielded: i32,
    /// Tasks that started in this turn, and that no worker has been found for yet.
    unserved: u32,
    other_threads: u32,
    parked: Vec<WorkerId>,
    all: Slab<Known>,
}

struct Known {
    waker: Waker,
    is_parked: bool,
}

impl Workers {
    pub fn new(other_threads: usize) -> Self {
        Self {
            called: 0,
            yielded: 0,
            unserved: 0,
            other_threads: other_threads as u32,
            parked: Vec::new(),
            all: Slab::new(),
        }
    }

    /// Takes on a worker that was spawned.
    pub fn join(&mut self, waker: Waker) -> WorkerId {
        WorkerId(self.all.insert(Known { waker, is_parked: false }) as u32)
    }

    pub fn leave(&mut self, id: WorkerId) -> Waker {
        self.all.remove(id.0 as usize).waker
    }

    pub fn waker(&self, id: WorkerId) -> Waker {
        self.all[id.0 as usize].waker.clone()
    }

    /// Notes that tokio has polled a worker that had yielded.
    #[inline]
    pub fn come_back(&mut self) {
        self.yielded -= 1;
    }

    /// Notes that tokio has polled a worker that was parked or is new. False if it is still parked,
    /// and only something left over from an earlier task woke it.
    #[inline]
    pub fn answer_call(&mut self, id: WorkerId) -> bool {
        let was_called = !self.all[id.0 as usize].is_parked;
        self.called -= u32::from(was_called);
        was_called
    }

    #[inline]
    pub fn task_started(&mut self) {
        self.unserved += 1;
    }

    /// Notes that a worker will come back for a task after the runtime's other tasks.
    #[inline]
    pub fn step_aside(&mut self) {
        self.yielded += 1;
        self.unserved = self.unserved.saturating_sub(1);
    }

    /// Whether so many tasks will each get a worker that has yielded, and none has been called.
    #[inline]
    pub fn have_yielded_for(&self, tasks: usize) -> bool {
        self.called == 0 && i64::from(self.yielded) >= tasks as i64
    }

    /// Leaves so many of the workers that have yielded to a batch.
    #[inline]
    pub fn set_aside(&mut self, workers: usize) {
        self.yielded -= workers as i32;
    }

    #[inline]
    pub fn put_back(&mut self, workers: usize) {
        self.yielded += workers as i32;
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
        self.all[id.0 as usize].is_parked = true;
        self.parked.push(id);
        true
    }

    /// Whether every worker that is coming may be stranded.
    #[inline]
    pub fn may_all_be_stranded(&self) -> bool {
        self.yielded <= 0 && self.called <= self.other_threads
    }

    /// Calls a worker for each task that started in this turn, unless so many are coming that all
    /// `ready` tasks would be served even with some of them stranded.
    #[inline]
    pub fn call_for(&mut self, ready: usize, effects: &mut Effects) {
        if self.unserved > 0 {
            let lacking = (ready as u32 + self.other_threads)
                .saturating_sub(self.called)
                .saturating_add_signed(-self.yielded);
            for _ in 0..std::mem::take(&mut self.unserved).min(lacking) {
                self.call(effects);
            }
        }
    }

    pub fn call(&mut self, effects: &mut Effects) {
        self.called += 1;
        match self.parked.pop() {
            Some(id) => {
                self.all[id.0 as usize].is_parked = false;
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
