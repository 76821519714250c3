//! The handle to a submitted task.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker, ready};

use super::context;
use super::runtime::Mutex;
use super::shared::Shared;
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
        self.ticket.store(ticket.to_bits(), Ordering::Relaxed);
    }

    fn ticket(&self) -> Ticket {
        Ticket::from_bits(self.ticket.load(Ordering::Relaxed))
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
    result: Arc<dyn HasSlot<T>>,
    shared: Arc<Shared>,
    /// A task of the same pool has awaited it.
    nested: bool,
}

impl<T> Task<T> {
    #[inline]
    pub(super) fn new(result: Arc<dyn HasSlot<T>>, shared: &Arc<Shared>) -> Self {
        Self { result, shared: shared.clone(), nested: false }
    }

    /// Waits for the task's end, and leaves its result in the handle. Dropping this cancels the
    /// task, as dropping a submit withdraws it.
    pub(super) async fn finished(self) -> Self {
        let mut task = CancelOnDrop(self);
        let result = (&mut task.0).await;
        *task.0.result.slot().content.lock() = Content::Filled(result);
        Self::new(task.0.result.clone(), &task.0.shared)
    }

    /// The task of the same pool that awaited this one, if any, no longer does.
    #[inline]
    fn leave_parent(&mut self) {
        if std::mem::take(&mut self.nested) {
            self.shared.with(|state, _| state.sched.stop_waiting_for(self.result.slot().ticket()));
        }
    }

    /// Ends the task with [`Error::Cancelled`], and says whether it was still unfinished.
    ///
    /// A waiting task frees its place at once. A running future is dropped at its next `.await`,
    /// and gives its value after all if it finishes first. A running closure cannot be stopped:
    /// its handle ends now, but it keeps its worker until it returns.
    pub fn cancel(&self) -> bool {
        self.shared
            .with(|state, turn| state.cancel(&self.shared, self.result.slot().ticket(), turn))
    }

    /// Whether awaiting the task would return at once.
    pub fn is_finished(&self) -> bool {
        !matches!(*self.result.slot().content.lock(), Content::Awaited(_))
    }

    /// Names the task to [`Pool::state`](crate::Pool::state) and
    /// [`Pool::cancel`](crate::Pool::cancel), even after this handle is dropped.
    pub fn ticket(&self) -> Ticket {
        self.shared.with(|_, _| self.result.slot().ticket())
    }

    /// Blocks a thread outside the runtime until the task ends.
    ///
    /// # Panics
    ///
    /// If called from async code.
    pub fn wait(self) -> Result<T, Error> {
        self.shared.executor.handle().clone().block_on(self)
    }
}

pub struct CancelOnDrop<T>(pub Task<T>);

impl<T> Drop for CancelOnDrop<T> {
    fn drop(&mut self) {
        if !self.0.is_finished() {
            self.0.cancel();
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
        } else if let Some(parent) = context::calling_task(&self.shared) {
            self.nested = true;
            self.shared.with(|state, turn| {
                state.sched.wait_for(
                    parent,
                    self.result.slot().ticket(),
                    Until::Ended,
                    &mut turn.now,
                )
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
    }
}

impl<T> std::fmt::Debug for Task<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Task")
            .field("pool", &self.shared.name)
            .field("finished", &self.is_finished())
            .finish()
    }
}
