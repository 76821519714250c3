//! The handle to a submitted task.

use std::cell::Cell;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker, ready};

use super::context;
use super::half::Half;
use super::node::result_of;
use super::runtime::Mutex;
use super::shared::{Shared, State, Turn};
use crate::Error;
use crate::sched::{Ticket, Until};

enum Content<T> {
    Awaited(Option<Waker>),
    Filled(Result<T, Error>),
    Taken,
}

/// Where a task's result waits for its handle.
pub struct Slot<T> {
    content: Mutex<Content<T>>,
    /// A task in the lane gets its ticket late. Read under the pool's lock, which empties the lane.
    ticket: AtomicU64,
}

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self { content: Mutex::new(Content::Awaited(None)), ticket: AtomicU64::new(0) }
    }
}

impl<T> Slot<T> {
    #[inline]
    pub fn set_ticket(&self, ticket: Ticket) {
        self.ticket.store(ticket.0, Ordering::Relaxed);
    }

    fn ticket(&self) -> Ticket {
        Ticket(self.ticket.load(Ordering::Relaxed))
    }

    /// The first result stands. Says whether it woke somebody.
    pub fn fill(&self, result: Result<T, Error>) -> bool {
        let mut content = self.content.lock();
        let Content::Awaited(waker) = &mut *content else { return false };
        let waker = waker.take();
        *content = Content::Filled(result);
        drop(content);
        waker.map(Waker::wake).is_some()
    }

    /// The result of a task whose pool is gone, and which has therefore ended.
    fn take(&self) -> Result<T, Error> {
        match self.poll(&Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => result,
            Poll::Pending => Err(Error::Cancelled),
        }
    }

    fn poll(&self, cx: &Context<'_>) -> Poll<Result<T, Error>> {
        let mut content = self.content.lock();
        match std::mem::replace(&mut *content, Content::Taken) {
            Content::Filled(result) => Poll::Ready(result),
            Content::Awaited(known) => {
                let waker = known
                    .filter(|known| known.will_wake(cx.waker()))
                    .unwrap_or_else(|| cx.waker().clone());
                *content = Content::Awaited(Some(waker));
                Poll::Pending
            }
            Content::Taken => panic!("a Task was polled after it gave its result"),
        }
    }
}

pub trait HasSlot<T>: Send + Sync {
    fn slot(&self) -> &Slot<T>;
}

impl<T: Send> HasSlot<T> for Slot<T> {
    fn slot(&self) -> &Slot<T> {
        self
    }
}

/// An accepted task. Await it for the task's value, or for the reason that there is none.
///
/// Dropping it detaches the task, which still runs. Closing the pool, or a swap, does not affect it.
pub struct Task<T> {
    result: Half<dyn HasSlot<T>>,
    /// The pool lives for as long as the task is unfinished.
    pool: Weak<Shared>,
    /// A task of the same pool has awaited it.
    nested: bool,
    cancel_on_drop: bool,
}

thread_local! {
    /// The pool of the handle that this thread dropped last. Passing it on to the next handle saves
    /// two atomic operations on a counter that every submitter shares.
    static SPARE: Cell<Weak<Shared>> = const { Cell::new(Weak::new()) };
}

impl<T> Task<T> {
    #[inline(always)]
    pub(super) fn new(result: Half<impl HasSlot<T> + 'static>, shared: &Arc<Shared>) -> Self {
        let spare =
            SPARE.try_with(Cell::take).ok().filter(|spare| spare.as_ptr() == Arc::as_ptr(shared));
        let pool = spare.unwrap_or_else(|| Arc::downgrade(shared));
        Self { result: result_of(result), pool, nested: false, cancel_on_drop: false }
    }

    pub(super) fn cancel_on_drop(mut self) -> Self {
        self.cancel_on_drop = true;
        self
    }

    /// Waits for the task's end, and leaves its result in the handle. Dropping this cancels the
    /// task, as dropping a submit withdraws it.
    pub(super) async fn finished(self) -> Self {
        let mut task = self.cancel_on_drop();
        let result = (&mut task).await;
        *task.result.slot().content.lock() = Content::Filled(result);
        task
    }

    /// Takes a turn of the pool's lock, where the task's ticket is sure to be known.
    #[cold]
    fn in_pool<R>(
        &self,
        act: impl FnOnce(&Shared, &mut State, Ticket, &mut Turn) -> R,
    ) -> Option<R> {
        let shared = self.pool.upgrade()?;
        Some(shared.with(|state, turn| act(&shared, state, self.result.slot().ticket(), turn)))
    }

    /// The task of the same pool that awaited this one, if any, no longer does.
    #[inline]
    fn leave_parent(&mut self) {
        if std::mem::take(&mut self.nested) {
            self.in_pool(|_, state, ticket, _| state.sched.stop_waiting_for(ticket));
        }
    }

    /// Ends the task with [`Error::Cancelled`], and says whether it was still unfinished.
    ///
    /// A waiting task frees its place at once. A running future is dropped at its next `.await`,
    /// and gives its value after all if it finishes first. A running closure cannot be stopped:
    /// its handle ends now, but it keeps its worker until it returns.
    pub fn cancel(&self) -> bool {
        self.in_pool(|shared, state, ticket, turn| state.cancel(shared, ticket, turn)) == Some(true)
    }

    /// Whether awaiting the task would return at once.
    pub fn is_finished(&self) -> bool {
        !matches!(*self.result.slot().content.lock(), Content::Awaited(_))
    }

    /// Names the task to [`Pool::state`](crate::Pool::state) and
    /// [`Pool::cancel`](crate::Pool::cancel), even after this handle is dropped.
    pub fn ticket(&self) -> Ticket {
        self.in_pool(|_, _, ticket, _| ticket).unwrap_or_else(|| self.result.slot().ticket())
    }

    /// Blocks a thread outside the runtime until the task ends.
    ///
    /// # Panics
    ///
    /// If called from async code.
    pub fn wait(self) -> Result<T, Error> {
        match self.pool.upgrade() {
            Some(shared) => shared.executor.handle().block_on(self),
            None => self.result.slot().take(),
        }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        let result = self.result.slot().poll(cx);
        if result.is_ready() {
            budget.made_progress();
            self.nested = false;
        } else if let Some(parent) = context::calling_task(self.pool.as_ptr()) {
            self.nested = true;
            self.in_pool(|_, state, ticket, turn| {
                state.sched.wait_for(parent, ticket, Until::Ended, &mut turn.now)
            });
        } else {
            self.leave_parent();
        }
        result
    }
}

impl<T> Drop for Task<T> {
    #[inline]
    fn drop(&mut self) {
        self.leave_parent();
        if self.cancel_on_drop && !self.is_finished() {
            self.cancel();
        }
        let _ = SPARE.try_with(|spare| spare.set(std::mem::take(&mut self.pool)));
    }
}

impl<T> std::fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task").field("finished", &self.is_finished()).finish()
    }
}
