//! What this thread is doing for a pool just now.
//!
//! tokio keeps the task that a thread woke or spawned last in a slot that no other thread steals
//! from. If the thread then runs a task that burns CPU, the woken one waits beside an idle core.
//! So before a pool's task runs on a thread that woke something, an empty task is spawned to push
//! the woken one out of that slot.

use std::cell::Cell;

use super::runtime::thread_local;
use super::shared::Shared;
use crate::sched::Ticket;

/// A running task, and the address of its pool.
#[derive(Clone, Copy)]
pub struct Current {
    pool: usize,
    ticket: Ticket,
}

thread_local! {
    /// The pool whose task runs, or 0, and that task. Apart, so that each is written and read whole.
static POOL: Cell<usize> = const { Cell::new(0) };
static TASK: Cell<Ticket> = const { Cell::new(Ticket(0)) };
    static WOKE: Cell<bool> = const { Cell::new(false) };
}

impl Current {
    #[inline]
    pub fn new(pool: &Shared, ticket: Ticket) -> Self {
        Self { pool: std::ptr::from_ref(pool).addr(), ticket }
    }

    /// Runs part of the task's own code, and catches its panic.
    #[inline]
    pub fn enter<R>(self, code: impl FnOnce() -> R) -> std::thread::Result<R> {
        let outer = (
            POOL.with(|pool| pool.replace(self.pool)),
            TASK.with(|task| task.replace(self.ticket)),
        );
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(code));
        POOL.with(|pool| pool.set(outer.0));
        TASK.with(|task| task.set(outer.1));
        result
    }
}

/// The task of this pool whose code is calling, if any.
#[inline]
pub fn calling_task(pool: *const Shared) -> Option<Ticket> {
    (POOL.with(Cell::get) == pool.addr()).then(|| TASK.with(Cell::get))
}

/// This thread has just woken or spawned a tokio task.
#[inline]
pub fn woke(pool: &Shared) {
    WOKE.with(|woke| woke.set(true));
    if POOL.with(Cell::get) != 0 {
        free_woken(pool);
    }
}

/// Lets other threads take what this one woke.
#[inline]
pub fn free_woken(pool: &Shared) {
    if WOKE.with(Cell::take) && pool.executor.has_threads() {
        pool.executor.spawn(async {});
    }
}

/// tokio has polled anew, so whatever this thread woke earlier has had its turn.
#[inline]
pub fn resumed() {
    WOKE.with(|woke| woke.set(false));
}

/// Tells this thread from others. Never 0.
#[inline]
pub fn thread() -> usize {
    WOKE.with(|woke| std::ptr::from_ref(woke).addr())
}
