//! The ways to give a pool a task.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use tracing::Span;

use super::blocking::Blocking;
use super::claim::{Claim, Want};
use super::half::Half;
use super::node::Node;
use super::retrying::Retrying;
use super::shared::{Load, Shared};
use super::task::{HasSlot, Slot};
use super::work::Work;
use super::{Refused, Reservation, callback, express, job};
use crate::sched::{Offer, Patience, Request, Ticket};
use crate::{Error, Task};

/// Options for one task, from [`Pool::task`](crate::Pool::task), and the ways to submit it.
///
/// Each way refuses a task with [`Error::Closed`] once the pool is closed, and follows `when_full`
/// when it is full. Dropping a submit that still waits for room withdraws its task, which never runs.
#[derive(Clone, Copy)]
#[must_use = "nothing is submitted yet"]
pub struct TaskBuilder<'a> {
    shared: &'a Arc<Shared>,
    request: Request<'a>,
    timeout: Option<Duration>,
    patience: Patience,
}

impl<'a> TaskBuilder<'a> {
    #[inline]
    pub(super) fn new(shared: &'a Arc<Shared>) -> Self {
        Self {
            shared,
            request: Request::default(),
            timeout: None,
            patience: Patience::AsConfigured,
        }
    }

    /// Puts the task in a class. One that the pool's settings do not name is refused at submit.
    pub fn class(mut self, class: &'a str) -> Self {
        self.request.class = Some(class);
        self
    }

    /// Gives the task a key, for `per_key`. Keys are told apart by their hash, so use one type
    /// throughout: `&str` and `String` agree, but `1u32` and `1u64` differ.
    pub fn key(mut self, key: impl Hash) -> Self {
        self.request.key = Some(self.shared.keys.hash_one(key));
        self
    }

    /// Limits each attempt to this long, in place of the pool's `timeout`.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Keeps the task out of the queue for this long. A delayed task needs no room in the queue,
    /// and counts against `max_scheduled` instead.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.request.delay = (!delay.is_zero()).then_some(delay);
        self
    }

    /// Waits for room as under `block`, whatever `when_full` says. For a bulk producer that paces
    /// itself and shares a pool with callers that must fail fast.
    pub fn wait_for_room(mut self) -> Self {
        self.patience = Patience::Wait;
        self
    }

    /// Waits for a worker, then polls `future` in place and returns its value. So the future may
    /// borrow, and need not be `Send`. Dropping this cancels the task and frees its place or worker.
    #[inline]
    pub async fn run<F: Future>(self, future: F) -> Result<F::Output, Error> {
        let mut claim = Claim::new(self.shared);
        let grant = claim.wait(&self.request, self.patience, Want::Worker).await?;
        claim.run_here(grant.ticket, self.timeout.or(grant.timeout), future).await
    }

    /// Waits for room only, and leaves the task to run by itself, in the caller's tracing span.
    /// Under `caller-runs` a full pool makes this wait for the task's end.
    #[inline]
    pub async fn submit<F>(self, future: F) -> Result<Task<F::Output>, Error>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        if self.is_plain() {
            return submit_plain(self.shared, self.patience, future).await;
        }
        let (node, runner) = Node::pair(future, self.timeout);
        self.submit_work(Work::Future(runner), node, Claim::new(self.shared)).await
    }

    /// Like [`submit`](Self::submit), but never waits and never runs the task itself, so it works
    /// on any thread. A refusal hands the future back.
    #[inline]
    pub fn try_submit<F>(self, future: F) -> Result<Task<F::Output>, Refused<F>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let (node, runner) = Node::pair(future, self.timeout);
        let left_over = if self.is_plain() {
            self.shared.offer(runner).map(|(runner, _)| runner)
        } else {
            Some(runner)
        };
        let Some(runner) = left_over else { return Ok(Task::new(node, self.shared)) };
        let mut work = Some(Work::Future(runner));
        match self.at_once(Want::HandOver(&mut work)) {
            Ok(ticket) => {
                node.slot().set_ticket(ticket);
                Ok(Task::new(node, self.shared))
            }
            Err(error) => {
                drop(work);
                Err(Refused { error, future: Node::take_back(node) })
            }
        }
    }

    /// Like [`submit`](Self::submit), for a thread outside the runtime, which it blocks while it
    /// waits for room. [`Task::wait`] gets the result.
    ///
    /// # Panics
    ///
    /// If called from async code.
    pub fn submit_from_thread<F>(self, future: F) -> Result<Task<F::Output>, Error>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.shared.executor.handle().block_on(self.submit(future))
    }

    /// Submits a closure that blocks or burns CPU. It runs on one of tokio's blocking threads, and
    /// holds its worker until it really returns, even if it is cancelled, timed out or detached.
    pub async fn submit_blocking<T: Send + 'static>(
        self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        let (slot, theirs) = Half::pair(Slot::default);
        self.submit_job(Blocking::new(closure, theirs), slot).await
    }

    /// Submits a task that is tried again after an `Err` or a timeout, up to `retries` times, and
    /// holds no worker while it backs off. Its value is that of its last attempt.
    pub async fn submit_retrying<F, T, E>(
        self,
        make: impl FnMut() -> F + Send + 'static,
    ) -> Result<Task<Result<T, E>>, Error>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        self.submit_retrying_if(make, |_| true).await
    }

    /// Like [`submit_retrying`](Self::submit_retrying), for only the errors that are worth it.
    pub async fn submit_retrying_if<F, T, E>(
        self,
        make: impl FnMut() -> F + Send + 'static,
        worth_retrying: impl FnMut(&E) -> bool + Send + 'static,
    ) -> Result<Task<Result<T, E>>, Error>
    where
        F: Future<Output = Result<T, E>> + Send + 'static,
        T: Send + 'static,
        E: Send + 'static,
    {
        let (slot, theirs) = Half::pair(Slot::default);
        let job =
            Retrying { make, worth_retrying, span: Span::current(), last: None, slot: theirs };
        self.submit_job(job, slot).await
    }

    /// Like [`submit`](Self::submit), but gives the outcome to `callback`, which a refused task
    /// does not call. Callbacks run on blocking threads, 64 at a time, so a slow one delays no
    /// task; once 10,000 are behind, this waits for them. A shutdown waits for them too.
    pub async fn submit_then<F>(
        self,
        future: F,
        callback: impl FnOnce(Result<F::Output, Error>) + Send + 'static,
    ) -> Result<Ticket, Error>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let unfinished = self.shared.callbacks.room().await;
        let task = self.submit(future).await?;
        let ticket = task.ticket();
        callback::call_after(self.shared, task, unfinished, callback);
        Ok(ticket)
    }

    /// Waits for room, and has the task accepted before its code is ready.
    pub async fn reserve(self) -> Result<Reservation, Error> {
        let mut claim = Claim::new(self.shared);
        let grant = claim.wait(&self.request, self.patience, Want::Place).await?;
        claim.keep();
        Ok(Reservation::new(self.shared, grant.ticket, self.timeout, grant.caller_runs))
    }

    /// Like [`reserve`](Self::reserve), but refuses with [`Error::Full`] rather than wait or start
    /// outside the limit.
    pub fn try_reserve(self) -> Result<Reservation, Error> {
        Ok(Reservation::new(self.shared, self.at_once(Want::Place)?, self.timeout, false))
    }

    /// Takes back a task that an earlier pool had accepted, such as one read from a database. It
    /// is never refused: not by a full or closed pool, nor for its class. It has used `attempts`
    /// already, and `waited` counts towards `queue_timeout`. Restore tasks oldest first.
    pub fn restore(self, attempts: u32, waited: Duration) -> Reservation {
        let load = Load::Submitter(None);
        let ticket = self.shared.with(|state, turn| {
            state.sched.restore(&self.request, attempts, waited, load, &mut turn.now)
        });
        Reservation::new(self.shared, ticket, self.timeout, false)
    }

    #[inline]
    fn at_once(&self, mut want: Want<'_>) -> Result<Ticket, Error> {
        let mut claim = Claim::new(self.shared);
        let Poll::Ready(grant) =
            claim.poll(Waker::noop(), &self.request, Patience::None, &mut want)
        else {
            unreachable!("a submitter with no patience is never blocked")
        };
        claim.keep();
        Ok(grant?.ticket)
    }

    /// The task may take the lane.
    #[inline]
    fn is_plain(&self) -> bool {
        matches!(
            (self.request, self.timeout),
            (Request { class: None, key: None, delay: None }, None)
        )
    }

    async fn submit_job<T: Send + 'static>(
        &self,
        job: impl job::Job,
        slot: Half<Slot<T>>,
    ) -> Result<Task<T>, Error> {
        self.submit_work(Work::Job(job::boxed(job, self.timeout)), slot, Claim::new(self.shared))
            .await
    }

    #[inline]
    async fn submit_work<T>(
        &self,
        work: Work,
        result: Half<impl HasSlot<T> + 'static>,
        mut claim: Claim<'_>,
    ) -> Result<Task<T>, Error> {
        let mut work = Some(work);
        let ticket =
            claim.wait(&self.request, self.patience, Want::HandOver(&mut work)).await?.ticket;
        result.slot().set_ticket(ticket);
        let task = Task::new(result, self.shared);
        let Some(work) = work else { return Ok(task) };
        // Under `caller-runs` the task gets a worker outside the limit, and its caller waits.
        claim.keep();
        self.shared.with(|state, turn| state.hand_over(ticket, work, turn));
        Ok(task.finished().await)
    }
}

/// Submits a task with no options, by the lane if that is open.
#[inline]
pub async fn submit_plain<F>(
    shared: &Arc<Shared>,
    patience: Patience,
    future: F,
) -> Result<Task<F::Output>, Error>
where
    F: Future<Output: Send> + Send + 'static,
{
    tokio::task::coop::consume_budget().await;
    let (node, runner) = Node::pair(future, None);
    let left_over = match shared.offer(runner) {
        None => return Ok(Task::new(node, shared)),
        Some((runner, Offer::Full)) => express::wait_for_room(shared, runner).await,
        Some((runner, _)) => Some((runner, Claim::new(shared))),
    };
    let Some((runner, claim)) = left_over else { return Ok(Task::new(node, shared)) };
    TaskBuilder { patience, ..TaskBuilder::new(shared) }
        .submit_work(Work::Future(runner), node, claim)
        .await
}

impl std::fmt::Debug for TaskBuilder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Request { class, delay, .. } = self.request;
        f.debug_struct("TaskBuilder")
            .field("class", &class)
            .field("delay", &delay)
            .field("timeout", &self.timeout)
            .finish()
    }
}
