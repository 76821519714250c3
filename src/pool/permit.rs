//! A worker that its owner holds for as long as it likes.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::dispatcher::Dispatcher;
use super::error::Error;
use super::handle::Pool;
use super::options::TaskBuilder;
use super::panic::{Failure, contain, end_of};
use super::stuck::poll_own;
use super::submitter::{Grant, Submitter, Want};
use super::watch::Watch;
use crate::sched::{End, Feedback, Patience, Ticket};

/// One of a pool's workers, held until this is dropped. It borrows nothing, so it can go with a
/// connection, a response's body or a spawned task.
///
/// It counts as a running task, which succeeds unless it is [marked](Self::fail) or dropped by a
/// panic. The pool cannot take it back: `timeout`, a cancel and the end of a grace period reach only
/// what is passed to [`run`](Self::run).
#[must_use = "dropping a permit frees its worker"]
pub struct Permit {
    submitter: Submitter<Arc<Dispatcher>>,
    ticket: Ticket,
    watch: Watch,
    resume_panic: bool,
}

impl Permit {
    fn new(
        mut submitter: Submitter<Arc<Dispatcher>>,
        grant: &Grant,
        options: &TaskBuilder,
    ) -> Self {
        submitter.end = End::Succeeded;
        // No real waker matches this one, so the first poll of a run registers its own.
        let watch = grant.watch(options.timeout, Waker::noop());
        Self { submitter, ticket: grant.start.ticket, watch, resume_panic: options.resume_panic }
    }

    /// Makes the task count as failed.
    pub fn fail(&mut self) {
        self.submitter.end = End::Failed;
    }

    /// Tells an adaptive pool how the task's call went; see [`Pool::report`].
    pub fn report(&self, feedback: Feedback) {
        self.report_without(feedback, Duration::ZERO);
    }

    /// As [`report`](Self::report), for a call that spent `idle` of its time on something else.
    pub(crate) fn report_without(&self, feedback: Feedback, idle: Duration) {
        self.submitter.pool().report(self.ticket, feedback, idle);
    }

    /// Takes some time out of what will count as the task's run time.
    #[cfg(feature = "daemon")]
    pub(crate) fn discount(&self, time: Duration) {
        self.submitter.pool().turn(|state, _| state.sched.discount(self.ticket, time));
    }

    /// Whether the key's other tasks fill its `per_key`.
    #[cfg(feature = "daemon")]
    pub(crate) fn is_over_per_key(&self) -> bool {
        self.submitter.pool().turn(|state, _| state.sched.is_over_per_key(self.ticket))
    }

    /// Names the task to [`Pool::state`] and [`Pool::cancel`].
    pub fn ticket(&self) -> Ticket {
        self.ticket
    }

    /// Makes the task count as cancelled, unless [`succeed`](Self::succeed) follows.
    #[cfg(feature = "daemon")]
    pub(crate) fn set_aside(mut self) -> Self {
        self.submitter.end = End::Cancelled;
        self
    }

    /// Makes the task count as succeeded.
    #[cfg(feature = "daemon")]
    pub(crate) fn succeed(&mut self) {
        self.submitter.end = End::Succeeded;
    }

    /// Polls a future as [`Pool::run`] would, and keeps the worker afterwards. `timeout` counts from
    /// when the permit was granted. An error, or dropping this, becomes the task's outcome.
    pub async fn run<F: Future>(&mut self, future: F) -> Result<F::Output, Error> {
        let before = std::mem::replace(&mut self.submitter.end, End::Cancelled);
        let mut future = pin!(Some(future));
        let outcome =
            poll_fn(|cx| poll_own(self.ticket.pool, cx, |cx| self.poll(future.as_mut(), cx))).await;
        contain(|| future.set(None));
        self.submitter.end = if outcome.is_ok() { before } else { end_of(&outcome) };
        outcome.map_err(|failure| failure.into_error(self.resume_panic))
    }

    fn poll<F: Future>(
        &mut self,
        future: Pin<&mut Option<F>>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<F::Output, Failure>> {
        let mut future = future.as_pin_mut().expect("dropped only at its end");
        let polled = self.watch.poll(self.submitter.pool(), cx, |cx| future.as_mut().poll(cx));
        if polled.is_pending() {
            self.submitter.note_pending(cx.waker());
        }
        polled
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.fail();
        }
    }
}

impl std::fmt::Debug for Permit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Permit").field("ticket", &self.ticket).finish_non_exhaustive()
    }
}

impl TaskBuilder<'_> {
    /// Waits for a worker as [`run`](Self::run) does, and hands it over. Dropping this while it
    /// waits withdraws the task.
    pub async fn acquire(self) -> Result<Permit, Error> {
        self.acquire_through(Submitter::new(self.dispatcher().clone(), None)).await
    }

    /// The same for a submitter that may have its place or worker already.
    pub(super) async fn acquire_through(
        self,
        mut submitter: Submitter<Arc<Dispatcher>>,
    ) -> Result<Permit, Error> {
        let grant = submitter.wait(&self.request, Want::Worker).await?;
        Ok(Permit::new(submitter, &grant, &self))
    }

    /// As [`acquire`](Self::acquire), and calls `accepted` once the task has a place.
    #[cfg(feature = "daemon")]
    pub(crate) async fn acquire_noting(self, accepted: impl FnOnce()) -> Result<Permit, Error> {
        let mut submitter = Submitter::new(self.dispatcher().clone(), None);
        submitter.wait(&self.request, Want::Place).await?;
        accepted();
        let grant = submitter.wait(&self.request, Want::Worker).await?;
        Ok(Permit::new(submitter, &grant, &self))
    }

    /// As [`acquire`](Self::acquire), for a task that the downstream's cap and hold are not meant
    /// for. It takes no room in the queue, and does not wait for its key.
    #[cfg(feature = "daemon")]
    pub(crate) async fn acquire_past_downstream(
        mut self,
        pass: crate::sched::Pass,
    ) -> Result<Permit, Error> {
        self.request.patience = Patience::PastDownstream(pass);
        self.acquire().await
    }

    /// A worker at once, for a task to which another pool has applied the limits.
    #[cfg(feature = "daemon")]
    pub(crate) fn acquire_regardless(self) -> Result<Permit, Error> {
        self.acquire_at_once(Patience::Regardless)
    }

    /// A worker if the task can start at once, and otherwise [`Error::Full`]. It never gets ahead
    /// of a task whose turn it is, and works on any thread.
    pub fn try_acquire(self) -> Result<Permit, Error> {
        self.acquire_at_once(Patience::NoQueue)
    }

    fn acquire_at_once(mut self, patience: Patience) -> Result<Permit, Error> {
        self.request.patience = patience;
        let mut submitter = Submitter::new(self.dispatcher().clone(), None);
        let grant = submitter.at_once(&self.request, Want::Worker)?;
        Ok(Permit::new(submitter, &grant, &self))
    }
}

impl Pool {
    /// Waits for a worker, and hands it over; see [`TaskBuilder::acquire`].
    pub async fn acquire(&self) -> Result<Permit, Error> {
        self.task().acquire().await
    }

    /// A worker if one is free at once; see [`TaskBuilder::try_acquire`].
    pub fn try_acquire(&self) -> Result<Permit, Error> {
        self.task().try_acquire()
    }
}
