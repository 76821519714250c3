//! When to call another worker.
//!
//! Calling a worker for each task that starts would cost a spawn for each, so one is called at a
//! time. A worker that takes a task and leaves others behind calls the next before it runs its own,
//! so that however long its own takes, the others do not wait for it.
//!
//! Very short tasks run faster on one core than on two, which would pass the queue back and forth
//! between their caches. So while one thread gets through them at that pace, the called worker
//! stands by, and steps in within microseconds of the pace dropping.

use std::time::{Duration, Instant};

use super::context;

/// How long a worker that stands by waits between looks.
const WINDOW: Duration = Duration::from_micros(15);
/// Tasks in one window from which one core beats two.
const PACE: u64 = 20;
/// Windows in a row in which tasks may only arrive, at that pace, before the worker steps in.
const FILLING: u8 = 6;

/// Workers that are on their way to the tasks that can start.
#[derive(Default)]
pub struct Coming {
    counts: [usize; 3],
    /// The thread that last handed over or took a task.
    sprinter: usize,
    progress: Progress,
}

/// How many tasks have been handed to the pool, and taken by workers.
#[derive(Clone, Copy, Default)]
struct Progress {
    entered: u64,
    left: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Call {
    /// It runs as soon as the thread that called it awaits something, as if it were spawned, and
    /// may be stuck until then; see [`context`].
    Perhaps,
    /// It is in a queue that any thread can take it from.
    Surely,
    StandingBy,
}

impl Coming {
    /// The worker to call, if any, when so many tasks can start.
    #[inline]
    pub fn call_for(&mut self, startable: usize) -> Option<Call> {
        let [perhaps, surely, standing_by] = self.counts;
        if startable <= perhaps || surely > 0 || (standing_by > 0 && perhaps > 0) {
            return None;
        }
        Some(self.expect(if startable == 1 || standing_by > 0 {
            Call::Perhaps
        } else {
            Call::Surely
        }))
    }

    /// The same, for a worker that has taken a task, and so may be long busy.
    #[inline]
    pub fn call_before_running(&mut self, startable: usize) -> Option<Call> {
        self.progress.left += 1;
        self.sprinter = context::thread();
        let [_, surely, standing_by] = self.counts;
        (startable > 0 && surely + standing_by == 0).then(|| self.expect(Call::Surely))
    }

    #[inline]
    pub fn count_task(&mut self) {
        self.progress.entered += 1;
        self.sprinter = context::thread();
    }

    #[inline]
    pub fn expect(&mut self, call: Call) -> Call {
        self.counts[call as usize] += 1;
        call
    }

    #[inline]
    pub fn arrive(&mut self, call: Call) {
        self.counts[call as usize] -= 1;
    }

    #[inline]
    pub fn stands_by(&self) -> bool {
        self.counts[Call::StandingBy as usize] > 0
    }
}

/// What a worker that stands by saw at its last look.
pub struct Lookout {
    seen: Progress,
    filling: u8,
}

impl Lookout {
    /// Whether a worker that has just come to a busy pool should leave the tasks to another thread.
    /// If so it stands by for a window, and has a `lookout`, unless another does already.
    pub fn should_keep_out(lookout: &mut Option<Self>, coming: &Coming) -> bool {
        let (last, progress) = (lookout.take(), coming.progress);
        if coming.sprinter == context::thread() {
            return false;
        }
        if coming.stands_by() {
            return true;
        }
        let filling = match last {
            Some(last) if progress.left - last.seen.left < PACE => {
                if progress.entered - last.seen.entered < PACE || last.filling == FILLING {
                    return false;
                }
                last.filling + 1
            }
            _ => 0,
        };
        *lookout = Some(Self { seen: progress, filling });
        true
    }

    /// No timer is this fine, and the thread stays out of the sprinter's way while it spins.
    pub fn pass_window() {
        let began = Instant::now();
        while began.elapsed() < WINDOW {
            // Seldom read, since the two threads may share one core.
            (0..64).for_each(|_| std::hint::spin_loop());
        }
    }
}
