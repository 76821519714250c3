//! What this thread is doing for a pool just now.

use std::cell::{Cell, RefCell};

use super::panic::{Failure, catch};
use super::runtime::thread_local;
use crate::sched::Ticket;

/// The task whose code is running, and how.
#[derive(Clone, Copy)]
pub struct Current {
    pub ticket: Ticket,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Polled,
    /// Polled in order to learn what it waits for; see [`stuck`](super::stuck).
    Questioned,
    /// A closure on a blocking thread. The pool cannot learn what that waits for.
    Closure,
    /// A closure inside one of the pool's own blocking calls, which waits for one thing only.
    Blocked,
}

thread_local! {
    static CURRENT: Cell<Option<Current>> = const { Cell::new(None) };
    /// The tasks in whose code the current one is polled in place, outermost first.
    static AROUND: RefCell<Vec<Ticket>> = const { RefCell::new(Vec::new()) };
    static WOKE: Cell<bool> = const { Cell::new(false) };
}

impl Current {
    /// Runs part of the task's own code, and catches its panic.
    #[inline]
    pub fn enter<R>(self, code: impl FnOnce() -> R) -> Result<R, Failure> {
        let outer = CURRENT.with(|current| current.replace(Some(self)));
        if let Some(outer) = outer {
            with_around(|around| around.push(outer.ticket));
        }
        let result = catch(code);
        if outer.is_some() {
            with_around(Vec::pop);
        }
        CURRENT.with(|current| current.set(outer));
        result
    }
}

/// `None` on a thread that is ending, and has dropped the list.
#[cold]
fn with_around<R>(change: impl FnOnce(&mut Vec<Ticket>) -> R) -> Option<R> {
    AROUND.try_with(|around| change(&mut around.borrow_mut())).ok()
}

/// The innermost task of this pool whose code is calling, even through tasks of other pools.
pub fn enclosing_in(pool: u32) -> Option<Ticket> {
    let is_ours = |task: &Ticket| task.pool == pool;
    let around = || with_around(|around| around.iter().copied().rfind(is_ours))?;
    Some(current()?.ticket).filter(is_ours).or_else(around)
}

#[inline]
pub fn current() -> Option<Current> {
    CURRENT.with(Cell::get)
}

/// The task of this pool whose code is calling, if its waits can be followed.
#[inline]
pub fn parent_in(pool: u32) -> Option<Current> {
    current().filter(|current| current.ticket.pool == pool && current.mode != Mode::Closure)
}

/// Runs a call that blocks this thread on one task of a pool.
pub fn blocked<R>(call: impl FnOnce() -> R) -> R {
    match current().filter(|current| current.mode == Mode::Closure) {
        // `enter` catches a panic, which `into_error` resumes rather than return.
        Some(closure) => Current { mode: Mode::Blocked, ..closure }
            .enter(call)
            .unwrap_or_else(|panic| unreachable!("{}", panic.into_error(true))),
        None => call(),
    }
}

/// Notes whether this thread has woken a tokio task for a pool since tokio last polled it anew, and
/// returns the earlier note.
#[inline]
pub fn replace_woke(woke: bool) -> bool {
    WOKE.with(|note| note.replace(woke))
}
