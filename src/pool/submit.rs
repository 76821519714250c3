//! The ways to give a pool a task that then runs by itself.

use std::sync::Arc;

use tracing::Span;

use super::blocking::Blocking;
use super::cell::TaskCell;
use super::context;
use super::error::{Error, Refused};
use super::handle::Pool;
use super::job;
use super::options::TaskBuilder;
use super::retrying::Retrying;
use super::submitter::{Submitter, Want};
use super::submitting::Submit;
use super::task::Task;
use super::work::{Work, future_cell};
use crate::sched::{Patience, Ticket};

impl Pool {
    /// Waits for room only, and returns the task's handle; dropping the handle detaches the task.
    /// A full pool follows `when_full`; a closed one refuses. Dropping this while it waits
    /// withdraws the task.
    #[inline]
    pub fn submit<F>(
        &self,
        future: F,
    ) -> impl Future<Output = Result<Task<F::Output>, Error>> + Send
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.task().submit(future)
    }

    /// Like [`submit`](Self::submit), but never waits, so it works on any thread. A pool that is
    /// closed, or full and not set to `drop-oldest`, hands the future back.
    #[inline]
    pub fn try_submit<F>(&self, future: F) -> Result<Task<F::Output>, Refused<F>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.task().try_submit(future)
    }

    /// Like [`submit`](Self::submit), for a closure that blocks or burns CPU. It holds its worker
    /// until it really returns, even if it is cancelled, timed out or detached.
    pub async fn submit_blocking<T: Send + 'static>(
        &self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        self.task().submit_blocking(closure).await
    }
}

impl TaskBuilder<'_> {
    /// Waits for room only, and leaves the task to run by itself, in the caller's tracing span.
    /// Under `caller-runs` a full pool makes this wait for the task's end.
    #[inline]
    pub fn submit<F>(self, future: F) -> impl Future<Output = Result<Task<F::Output>, Error>> + Send
    where
        F: Future<Output: Send> + Send + 'static,
    {
        Submit::new(self, |timeout| {
            let cell = future_cell(future, timeout);
            (Work::Future(cell.clone()), cell)
        })
    }

    /// Like [`submit`](Self::submit), but never waits and never runs the task itself, so it works
    /// on any thread. A refusal hands the future back.
    #[inline]
    pub fn try_submit<F>(self, future: F) -> Result<Task<F::Output>, Refused<F>>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        let cell = future_cell(future, self.timeout);
        let mut work = Some(Work::Future(cell.clone()));
        let request = self.if_full(Patience::NoWait).request;
        match Submitter::new(self.dispatcher(), None).at_once(&request, Want::HandOver(&mut work)) {
            Ok(grant) => Ok(Task::new(cell, grant.start.ticket, &self)),
            Err(error) => {
                Err(Refused { error, future: cell.take_code().expect("no worker took it").future })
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
        context::blocked(|| self.dispatcher().executor.handle().block_on(self.submit(future)))
    }

    /// Submits a closure that blocks or burns CPU. It runs on one of tokio's blocking threads, and
    /// holds its worker until it really returns, even if it is cancelled, timed out or detached.
    pub async fn submit_blocking<T: Send + 'static>(
        self,
        closure: impl FnOnce() -> T + Send + 'static,
    ) -> Result<Task<T>, Error> {
        let cell = Arc::new(TaskCell::new(()));
        let job = Blocking::new(closure, cell.clone());
        Submit::new(self, |timeout| (Work::Job(job::boxed(job, timeout)), cell)).await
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
        let cell = Arc::new(TaskCell::new(()));
        let job = Retrying {
            make,
            worth_retrying,
            span: Span::current(),
            last: None,
            cell: cell.clone(),
        };
        Submit::new(self, |timeout| (Work::Job(job::boxed(job, timeout)), cell)).await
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
        let pool = self.dispatcher().clone();
        let unfinished = pool.callbacks.room().await;
        let task = Self { resume_panic: false, ..self }.submit(future).await?;
        let (ticket, span) = (task.ticket(), Span::current());
        self.dispatcher().executor.spawn(async move {
            let result = task.await;
            pool.callbacks.call(move || span.in_scope(|| callback(result))).await;
            drop(unfinished);
        });
        Ok(ticket)
    }
}
