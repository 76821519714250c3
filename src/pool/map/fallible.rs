//! An item whose value may be an error. Only a job can have a value and still count as failed.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{Either, select};
use tracing::instrument::Instrumented;

use crate::pool::cell::TaskCell;
use crate::pool::dispatcher::Dispatcher;
use crate::pool::error::Error;
use crate::pool::job::{Attempt, Job, Verdict};
use crate::pool::panic::{Failure, catch, contain};
use crate::sched::Feedback;

pub type IsError<T> = fn(&T) -> bool;

pub struct Fallible<F: Future> {
    pub future: Option<Instrumented<F>>,
    pub is_error: IsError<F::Output>,
    pub result: Option<Result<F::Output, Failure>>,
    pub cell: Arc<TaskCell<(), F::Output>>,
}

impl<F: Future<Output: Send> + Send + 'static> Job for Fallible<F> {
    async fn attempt(&mut self, attempt: &Attempt) -> Verdict {
        let mut future = pin!(self.future.take().expect("never retried"));
        let caught = poll_fn(|cx| -> Poll<Result<_, Failure>> {
            catch(|| future.as_mut().poll(cx))?.map(Ok)
        });
        if let Either::Left((result, _)) = select(caught, pin!(attempt.stopped())).await
            && let Ok(value) = self.result.insert(result)
        {
            if !(self.is_error)(value) {
                return Verdict::Succeeded;
            }
            // An item's own error is an answer, and no sign of overload.
            if let Some(pool) = Dispatcher::of(attempt.ticket) {
                pool.report(attempt.ticket, Feedback::Answered, Duration::ZERO);
            }
        }
        Verdict::Failed
    }

    fn ended(self, outcome: Result<(), Error>) {
        contain(|| drop(self.future));
        let error = outcome.err().unwrap_or(Error::Failed);
        self.cell.fill(self.result.unwrap_or_else(|| Err(error.into())));
    }
}
