//! Ends tasks that never ran, without using up the stack. Dropping a task's future may cancel
//! another task, whose future may do the same, and so on along a chain of any length.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use super::dispatcher::Dispatcher;
use super::error::Error;
use super::runtime::thread_local;
use super::work::Work;

/// How many ends may be under way inside each other. A deeper one waits for the outermost.
const DEEPEST: u32 = 16;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    static PUT_OFF: RefCell<Vec<(Arc<Dispatcher>, Work, Error)>> = const { RefCell::new(Vec::new()) };
}

/// Drops a task's code and delivers its outcome.
pub fn end(pool: &Arc<Dispatcher>, work: Work, error: Error) {
    let depth = DEPTH.with(Cell::get);
    // A thread that is ending may have dropped its list.
    if depth >= DEEPEST && PUT_OFF.try_with(|_| ()).is_ok() {
        return PUT_OFF.with(|list| list.borrow_mut().push((pool.clone(), work, error)));
    }
    DEPTH.with(|now| now.set(depth + 1));
    work.fail(error.into());
    pool.delivered();
    while depth == 0
        && let Ok(Some((pool, work, error))) = PUT_OFF.try_with(|list| list.borrow_mut().pop())
    {
        end(&pool, work, error);
    }
    DEPTH.with(|now| now.set(depth));
}
