//! The handle to a submitted task.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::cell::ResultSource;
use super::context;
use super::dispatcher::Dispatcher;
use super::error::Error;
use super::options::TaskBuilder;
use super::stuck::poll_own;
use crate::sched::{Ticket, Until};

/// An accepted task. Await it for the task's value, or for the reason that there is none.
///
/// Dropping it detaches the task, which still runs. Closing the pool, or a swap, does not affect it.
pub struct Task<T> {
    result: Arc<dyn ResultSource<T>>,
    /// The pool lives for as long as the task is unfinished.
    pool: Weak<Dispatcher>,
    ticket: Ticket,
    /// A task of the same pool has awaited it.
    nested: bool,
    cancel_on_drop: bool,
    resume_panic: bool,
}

impl<T> Task<T> {
    #[inline]
    pub(super) fn new(
        result: Arc<dyn ResultSource<T>>,
        ticket: Ticket,
        options: &TaskBuilder,
    ) -> Self {
        let (pool, resume_panic) = (Arc::downgrade(options.dispatcher()), options.resume_panic);
        Self { result, pool, ticket, nested: false, cancel_on_drop: false, resume_panic }
    }

    /// Makes dropping this handle [`cancel`](Self::cancel) the task rather than detach it.
    #[must_use = "dropping the handle cancels the task"]
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancel_on_drop = true;
        self
    }

    /// Waits for the task's end, and leaves its result in the handle. Dropping this cancels the
    /// task, as dropping a submit withdraws it.
    pub(super) async fn finished(self) -> Self {
        let mut task = self.cancel_on_drop();
        poll_fn(|cx| task.poll_finished(cx)).await;
        task
    }

    fn poll_finished(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        poll_own(self.ticket.pool, cx, |cx| {
            let budget = ready!(coop::poll_proceed(cx));
            let polled = self.result.poll_finished(cx.waker());
            if polled.is_ready() {
                budget.made_progress();
            } else if let Some(parent) = context::parent_in(self.ticket.pool)
                && let Some(pool) = self.pool.upgrade()
            {
                let parent = (parent, cx.waker().clone());
                self.nested = true;
                pool.turn(|state, effects| {
                    state.wait_for(parent, self.ticket, Until::Ended, effects)
                });
                return polled;
            }
            self.leave_parent();
            polled
        })
    }

    /// The task of the same pool that awaited this one, if any, no longer does.
    #[inline]
    fn leave_parent(&mut self) {
        if std::mem::take(&mut self.nested)
            && let Some(pool) = self.pool.upgrade()
        {
            pool.turn(|state, effects| state.stop_waiting_for(self.ticket, effects));
        }
    }

    /// A task whose pool is gone has ended, with or without a result.
    fn take(&self) -> Result<T, Error> {
        let result = self.result.take().ok_or(Error::Cancelled)?;
        result.map_err(|failure| failure.into_error(self.resume_panic))
    }

    /// Ends the task with [`Error::Cancelled`], and says whether it was still unfinished.
    ///
    /// A waiting task frees its place at once. A running future is dropped at its next `.await`,
    /// and gives its value after all if it finishes first. A running closure cannot be stopped:
    /// its handle ends now, but it keeps its worker until it returns.
    pub fn cancel(&self) -> bool {
        self.pool.upgrade().is_some_and(|pool| pool.cancel(self.ticket))
    }

    /// Whether awaiting the task would return at once.
    pub fn is_finished(&self) -> bool {
        self.result.is_finished()
    }

    /// Names the task to [`Pool::state`](crate::Pool::state) and
    /// [`Pool::cancel`](crate::Pool::cancel), even after this handle is dropped.
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Blocks a thread outside the runtime until the task ends.
    ///
    /// # Panics
    ///
    /// If called from async code.
    pub fn wait(self) -> Result<T, Error> {
        match self.pool.upgrade() {
            Some(pool) => context::blocked(|| pool.executor.handle().block_on(self)),
            None => self.take(),
        }
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.poll_finished(cx).map(|()| self.take())
    }
}

impl<T> Drop for Task<T> {
    #[inline]
    fn drop(&mut self) {
        self.leave_parent();
        if self.cancel_on_drop && !self.is_finished() {
            self.cancel();
        }
    }
}

impl<T> std::fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task").field("finished", &self.is_finished()).finish_non_exhaustive()
    }
}
