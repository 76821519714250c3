//! The handle to a submitted task.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use tokio::task::coop;

use super::cell::ResultSource;
use super::context;
use super::dispatcher::Dispatcher;
use super::error::Error;
use super::options::TaskBuilder;
use super::panic::Failure;
use super::stuck::poll_own;
use crate::sched::{Ticket, Until};

/// An accepted task. Await it for the task's value, or for the reason that there is none.
///
/// Dropping it detaches the task, which still runs. Closing the pool, or a swap, does not affect it.
pub struct Task<T> {
    result: Arc<dyn ResultSource<T>>,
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
        let resume_panic = options.resume_panic;
        Self { result, ticket, nested: false, cancel_on_drop: false, resume_panic }
    }

    /// Makes dropping this handle [`cancel`](Self::cancel) the task rather than detach it.
    #[must_use = "dropping the handle cancels the task"]
    pub fn cancel_on_drop(mut self) -> Self {
        self.cancel_on_drop = true;
        self
    }

    /// Waits for the task's end. Its result goes to `result`, or else stays in the handle.
    #[inline]
    pub(super) fn poll_finished(
        &mut self,
        cx: &mut Context<'_>,
        result: Option<&mut Option<Result<T, Failure>>>,
    ) -> Poll<()> {
        poll_own(self.ticket.pool, cx, |cx| {
            let budget = ready!(coop::poll_proceed(cx));
            let polled = self.result.poll(cx.waker(), result);
            if polled.is_ready() {
                budget.made_progress();
            } else if let Some(parent) = context::parent_in(self.ticket.pool)
                && let Some(pool) = Dispatcher::of(self.ticket)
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
        if std::mem::take(&mut self.nested) {
            stop_waiting_for(self.ticket);
        }
    }

    /// A task whose pool is gone has ended, with or without a result.
    #[inline]
    fn outcome(&self, result: Option<Result<T, Failure>>) -> Result<T, Error> {
        result.ok_or(Error::Cancelled)?.map_err(|failure| failure.into_error(self.resume_panic))
    }

    /// Ends the task with [`Error::Cancelled`], and says whether it was still unfinished.
    ///
    /// A waiting task frees its place at once. A running future is dropped at its next `.await`,
    /// and gives its value after all if it finishes first. A running closure cannot be stopped:
    /// its handle ends now, but it keeps its worker until it returns.
    pub fn cancel(&self) -> bool {
        Dispatcher::of(self.ticket).is_some_and(|pool| pool.cancel(self.ticket))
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
        if let Some(pool) = Dispatcher::of(self.ticket) {
            return context::blocked(|| pool.executor.handle().block_on(self));
        }
        let mut result = None;
        _ = self.result.poll(Waker::noop(), Some(&mut result));
        self.outcome(result)
    }
}

#[cold]
fn stop_waiting_for(ticket: Ticket) {
    if let Some(pool) = Dispatcher::of(ticket) {
        pool.turn(|state, effects| state.stop_waiting_for(ticket, effects));
    }
}

impl<T> Future for Task<T> {
    type Output = Result<T, Error>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut result = None;
        self.poll_finished(cx, Some(&mut result)).map(|()| self.outcome(result))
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
