//! Tasks that make their own attempts and keep their own results.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::Notify;

use super::error::Error;
use super::generation::Generation;
use super::panic::Failure;
use super::stuck::poll_own;
use crate::sched::{Config, Ticket};

/// A task that can be tried more than once, cleans up before it stops, and records its own
/// outcome. While it waits it costs only its own size, since its future is built as it starts.
///
/// Most programs need only [`Pool::submit`](crate::Pool::submit) and its relatives. Hand a job to
/// the pool with [`Reservation::submit_job`](crate::Reservation::submit_job).
pub trait Job: Send + 'static {
    /// Makes one attempt. A cancel or a timeout does not drop this future: it should watch
    /// [`Attempt::stopped`], and it keeps its worker until it returns. A panic ends the task.
    fn attempt(&mut self, attempt: &Attempt) -> impl Future<Output = Verdict> + Send;

    /// How long the next attempt may take before it is told to stop. `configured` is the task's own
    /// `timeout`, or else the pool's. A job that times its own work returns `None`.
    fn timeout(&self, configured: Option<Duration>) -> Option<Duration> {
        configured
    }

    /// The task is about to wait again, for `delay` and then for a worker. `attempts` counts those
    /// that have used up a retry.
    fn retrying(&mut self, attempts: u32, delay: Duration) {
        let _ = (attempts, delay);
    }

    /// Called exactly once, whether or not the task ever ran, and after its place or worker is
    /// free. It runs on whichever thread ended the task, so it must be quick.
    fn ended(self, outcome: Result<(), Error>);
}

/// How an attempt went.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The task is done.
    Succeeded,
    /// It failed, and another attempt would too.
    Failed,
    /// It failed. Try again after a backoff, if `retries` allows.
    Retry,
    /// It failed. Try again after this delay, whatever `retries` and `backoff` say.
    RetryAfter(Duration),
    /// It was not at fault. Queue it again, at the cost of no retry. Its `queue_timeout` counts on
    /// as if it had never left the queue, so a task that is put back for ever expires.
    Requeue,
}

/// Why an attempt should stop.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    /// The task was cancelled. Unless the attempt succeeds, it ends as [`Error::Cancelled`].
    Cancelled,
    /// `timeout` has passed. [`Verdict::Retry`] still leads to a retry.
    TimedOut,
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Cancelled => Error::Cancelled,
            Stop::TimedOut => Error::TimedOut,
        }
    }
}

/// What a [`Job`] is told about the attempt that it makes.
pub struct Attempt {
    number: u32,
    generation: Arc<Generation>,
    pub(super) ticket: Ticket,
    stop: OnceLock<Stop>,
    stopping: Notify,
}

impl Attempt {
    pub(super) fn new(number: u32, generation: Arc<Generation>, ticket: Ticket) -> Self {
        Self { number, generation, ticket, stop: OnceLock::new(), stopping: Notify::new() }
    }

    /// Which attempt this is, from 1. [`Verdict::Requeue`] does not advance it.
    pub fn number(&self) -> u32 {
        self.number
    }

    /// The generation that the attempt started in.
    pub fn generation(&self) -> u64 {
        self.generation.number
    }

    /// That generation's settings.
    pub fn config(&self) -> &Config {
        &self.generation.config
    }

    /// That generation's resources, if it has some of this type. No swap drops them before the
    /// attempt has returned.
    pub fn resources<R: 'static>(&self) -> Option<&R> {
        self.generation.resources.as_ref()?.downcast_ref()
    }

    /// Resolves once the attempt should stop.
    pub async fn stopped(&self) -> Stop {
        loop {
            let mut stopping = pin!(self.stopping.notified());
            match self.stop.get() {
                Some(stop) => return *stop,
                None => {
                    poll_fn(|cx| poll_own(self.ticket.pool, cx, |cx| stopping.as_mut().poll(cx)))
                        .await
                }
            }
        }
    }

    pub(super) fn stop_reason(&self) -> Option<Stop> {
        self.stop.get().copied()
    }

    pub(super) fn stop(&self, reason: Stop) {
        if self.stop.set(reason).is_ok() {
            self.stopping.notify_waiters();
        }
    }
}

impl std::fmt::Debug for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("generation", &self.generation())
            .finish()
    }
}

pub type BoxedJob = Box<dyn DynJob>;
pub type Attempting<'a> = Pin<Box<dyn Future<Output = Verdict> + Send + 'a>>;

pub trait DynJob: Send {
    /// The limit on the next attempt, given the pool's `timeout`.
    fn timeout(&self, pools: Option<Duration>) -> Option<Duration>;
    fn attempt<'a>(&'a mut self, attempt: &'a Attempt) -> Attempting<'a>;
    fn retrying(&mut self, attempts: u32, delay: Duration);
    fn ended(self: Box<Self>, outcome: Result<(), Failure>);
}

/// `T` is `()` for a task with no timeout of its own, which then takes no room for one.
struct Erased<J, T>(J, T);

pub fn boxed(job: impl Job, timeout: Option<Duration>) -> BoxedJob {
    match timeout {
        Some(timeout) => Box::new(Erased(job, timeout)),
        None => Box::new(Erased(job, ())),
    }
}

impl<J: Job, T: Send + 'static> DynJob for Erased<J, T> {
    fn timeout(&self, pools: Option<Duration>) -> Option<Duration> {
        self.0.timeout((&self.1 as &dyn std::any::Any).downcast_ref().copied().or(pools))
    }

    fn attempt<'a>(&'a mut self, attempt: &'a Attempt) -> Attempting<'a> {
        Box::pin(self.0.attempt(attempt))
    }

    fn retrying(&mut self, attempts: u32, delay: Duration) {
        self.0.retrying(attempts, delay);
    }

    fn ended(self: Box<Self>, outcome: Result<(), Failure>) {
        self.0.ended(outcome.map_err(|failure| failure.into_error(false)));
    }
}
